"""Contract tests that every strategy must pass, and tests of individual strategies."""

import numpy as np
import pytest

import mesoloop as ml
from mesoloop.learn.strategies import NAMES, create_strategy
from mesoloop.learn.strategies.base import collect_proposals, require_trial_budget
from mesoloop.learn.trial import State

BALANCED_SEQUENCE = ml.Sequence("01", counts={"0": 4, "1": 4})
SPACES = {
    "numbers": ml.Space(x=ml.Real(0.01, 10, log=True), n=ml.Integer(1, 9), solvent=ml.Choice(["a", "b"])),
    "sequence": ml.Space(sequence=BALANCED_SEQUENCE),
    "mixed": ml.Space(sequence=ml.Sequence("ABC", (3, 5), reversible=True), arms=ml.Choice([2, 3])),
    "pool": ml.Space.of_pool({"x": index / 7, "n": index**2 % 11} for index in range(40)),
}


OPTIMIZERS = [name for name in NAMES if name != "kriging-believer"]
CASES = [(name, goal) for name in OPTIMIZERS for goal in (ml.Match(y=3), ml.Maximize("y"))]
CASES += [(name, ml.Learn("y")) for name in ("auto", "kriging-believer")]


def compute_score(design):
    return sum(sum(map(ord, value[:3])) % 5 if isinstance(value, str) else value for value in design.values())


def create_trials(space, count, error):
    """Return `count` trials, of which 60% are done, 20% failed and 20% pending."""
    trials = []
    for number, design in enumerate(
        space.decode(space.sample_unevaluated(space.encode([]), count, np.random.default_rng(1)))
    ):
        state = [State.DONE, State.DONE, State.DONE, State.FAILED, State.PENDING][number % 5]
        outputs = {"y": ml.Estimate(compute_score(design), error)} if state is State.DONE else {}
        trials.append(ml.Trial(number, design, number, state=state, outputs=outputs))
    return trials


@pytest.mark.parametrize(
    ("name", "goal"), CASES, ids=lambda part: part if isinstance(part, str) else type(part).__name__
)
@pytest.mark.parametrize(("count", "error"), [(0, None), (15, None), (15, 0.1)])
@pytest.mark.parametrize("space_name", SPACES)
def test_proposals_are_valid_and_depend_only_on_the_arguments(name, goal, count, error, space_name):
    space = SPACES[space_name]
    strategy = create_strategy(name, goal)
    trials = create_trials(space, count, error)
    if (name, space_name) in {("exhaustive", "numbers"), ("grid", "pool")}:
        with pytest.raises(ml.InputError, match="Use"):
            strategy.propose(space, trials, 4, np.random.default_rng(0))
        return
    first, second = (strategy.propose(space, trials, 4, np.random.default_rng(0)) for _ in range(2))
    assert first == second
    assert len(first) == 4
    for design in first:
        assert space.is_feasible(design)
        assert set(map(type, design.values())) <= {float, int, str}
    if not error and not space.continuous:  # a deterministic design is evaluated once
        designs = first + [trial.design for trial in trials]
        assert len({tuple(design.values()) for design in designs}) == len(designs)


@pytest.mark.parametrize(
    ("name", "goal"), CASES, ids=lambda part: part if isinstance(part, str) else type(part).__name__
)
def test_proposals_satisfy_constraints_and_fixed_values(name, goal):
    """No earlier trial has the fixed value, and some violate the constraint."""
    variables = {"a": ml.Integer(0, 9), "b": ml.Real(0, 9, step=0.5), "level": ml.Fidelity({"low": 1, "high": 5})}
    trials = create_trials(ml.Space(**variables, batch=ml.Choice(["old"])), 15, None)
    space = ml.Space(**variables, batch=ml.Choice(["old", "new"])).with_constraints(["a * b <= 12", "a + b >= 4"])
    subspace = space.with_fixed({"batch": "new"})
    designs = collect_proposals(create_strategy(name, goal), subspace, trials, 4, np.random.default_rng(0))
    assert len(designs) == 4
    for design in designs:
        assert design["batch"] == "new"
        assert design["a"] * design["b"] <= 12
        assert design["a"] + design["b"] >= 4
        assert name == "auto" or design["level"] == "high"


def test_proposal_that_ignores_a_fixed_value_is_refused():
    class IgnoresFixedValues:
        def propose(self, space, trials, n, rng):
            return [{"x": 0.5}]

    campaign = ml.Campaign(ml.Space(x=ml.Real(0, 1)), ml.Minimize("y"), strategy=IgnoresFixedValues())
    with pytest.raises(ml.InputError, match=r"x is fixed at 0\.2"):
        campaign.ask(fixed={"x": 0.2})


def test_trials_of_a_related_task_inform_the_first_proposal():
    campaign = ml.Campaign(ml.Space(x=ml.Real(0, 1), batch=ml.Choice(["old", "new"])), ml.Minimize("y"))
    for trial in campaign.ask_batch(10, fixed={"batch": "old"}):
        campaign.tell(trial, (trial.design["x"] - 0.3) ** 2)
    assert campaign.ask(fixed={"batch": "new"}).design == {"x": pytest.approx(0.3, abs=0.05), "batch": "new"}


@pytest.mark.parametrize("name", ["auto", "mcts-forest"])
def test_trials_may_each_lack_an_output(name):
    space = ml.Space(n=ml.Integer(0, 99))
    rng = np.random.default_rng(0)
    trials = [
        ml.Trial(number, {"n": 5 * number}, 0, state=State.DONE, outputs={"yz"[number % 2]: ml.Estimate(rng.normal())})
        for number in range(20)
    ]
    designs = collect_proposals(create_strategy(name, ml.Match(y=1, z=1)), space, trials, 3, rng)
    assert len(designs) == 3


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_search_ends_when_the_space_is_exhausted(name):
    space = ml.Space(sequence=ml.Sequence("01", counts={"0": 2, "1": 3}))
    campaign = ml.Campaign(space, ml.Minimize("y"), strategy=name)
    answer = campaign.run(lambda design, seed: int(design["sequence"], 2), trials=50, batch=4)
    assert sorted(campaign.trials().sequence) == space["sequence"].select_levels(10)
    assert (answer.design, answer.predicted["y"].value, answer.ties) == ({"sequence": "00111"}, 7, [])


@pytest.mark.parametrize("name", ["auto", "mcts", "mcts-forest", "random"])
def test_space_too_large_to_enumerate_is_searched_and_resumed(name, tmp_path):
    space = ml.Space(sequence=ml.Sequence("AB", counts={"A": 32, "B": 32}))
    goal = ml.Maximize("y")

    def run_campaign(trials, path=None):
        campaign = ml.Campaign(space, goal, strategy=name, path=path)
        campaign.run(lambda design, seed: design["sequence"].count("AAB"), trials, confirmations=0)
        return campaign.trials()

    run_campaign(7, tmp_path)
    assert run_campaign(14, tmp_path).sequence.equals(run_campaign(14).sequence)


@pytest.mark.parametrize("name", ["auto", "mcts", "mcts-forest"])
def test_adaptive_strategy_outperforms_random_sampling(name):
    """Random designs score 0 ± 1 here, so the mean of 20 of them has a standard error of 0.22."""
    space = ml.Space(sequence=ml.Sequence("AB", 12))
    weights = np.random.default_rng(0).normal(size=12)
    campaign = ml.Campaign(space, ml.Minimize("y"), strategy=name)
    for _ in range(70 if name != "auto" else 30):
        trial = campaign.ask()
        spins = np.where(np.array(list(trial.design["sequence"])) == "A", 1, -1)
        campaign.tell(trial, spins @ weights / np.linalg.norm(weights))
    assert campaign.trials().y[-20:].mean() < -3 * 0.22


def test_grid_visits_each_point_once_and_then_ends():
    space = ml.Space(x=ml.Real(0, 1), y=ml.Real(0, 10))
    campaign = ml.Campaign(space, ml.Match(z=1), strategy=ml.Grid({"x": 3, "y": [2, 4]}))
    campaign.run(lambda design, seed: design["x"] * design["y"], trials=50)
    assert sorted(campaign.trials()[["x", "y"]].itertuples(index=False)) == [
        (x, y) for x in (0, 0.5, 1) for y in (2, 4)
    ]


@pytest.mark.parametrize("error", [None, 0.05])
@pytest.mark.parametrize("goal", [ml.Match(y=1.1), ml.Maximize("y")], ids=["match", "maximize"])
def test_batch_has_no_near_copies_and_has_replicates_only_for_noisy_outputs(goal, error):
    campaign = ml.Campaign(ml.Space(x=ml.Real(0, 1)), goal)
    for trial in campaign.ask_batch(10):
        noise = np.random.default_rng(trial.seed).normal(0, error or 0)
        campaign.tell(trial, ml.Estimate(1 + trial.design["x"] + noise, error))
    batch = campaign.ask_batch(6) + campaign.ask_batch(2)
    distinct_values = np.unique([trial.design["x"] for trial in batch])
    assert np.diff(distinct_values).min(initial=1) > 0.005
    assert len(batch) == 8
    assert (len(distinct_values) < len(batch)) == bool(error)


def test_budget_above_the_tree_search_limit_is_refused():
    strategy = create_strategy("mcts", ml.Minimize("y"))
    require_trial_budget(strategy, 10_000)
    with pytest.raises(ml.InputError, match="10,001 trials exceed the limit of 10,000"):
        require_trial_budget(strategy, 10_001)


def test_replicates_from_any_strategy_are_labelled(tmp_path):
    class RepeatsDesigns:
        def propose(self, space, trials, n, rng):
            return [{"x": x} for x in (0.2, 0.7, 0.2, 0.7)]

    arguments = ml.Space(x=ml.Real(0, 1)), ml.Minimize("y")
    batch = ml.Campaign(*arguments, strategy=RepeatsDesigns(), path=tmp_path).ask_batch(4)
    assert [trial.replicate_of for trial in batch] == [None, None, 0, 1]
    assert [trial.replicate_of for trial in ml.Campaign(*arguments, path=tmp_path).history()] == [None, None, 0, 1]
