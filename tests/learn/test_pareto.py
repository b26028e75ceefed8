"""The goal Pareto: its acquisition function, its front, and the front's uncertainty."""

import moocore
import numpy as np
import pytest
from scipy.spatial.distance import pdist

import mesoloop as ml
from mesoloop.learn.acquisition.hypervolume import MAX_BOX_COUNT, BoxPartition
from mesoloop.learn.trial import Stage, State

SPACE = ml.Space(x=ml.Real(0, 1), y=ml.Real(0, 1))
GOAL = ml.Pareto(maximize="gain", minimize="cost")


def compute_outputs(design, seed=None):
    """The Pareto set is the line y = 0.3."""
    return {"gain": design["x"], "cost": design["x"] ** 2 + 2 * (design["y"] - 0.3) ** 2}


def add_noise(outputs, seed, error):
    rng = np.random.default_rng(seed)
    return {name: ml.Estimate(value + error * rng.normal(), error) for name, value in outputs.items()}


def compute_exact_improvements(front, points, reference):
    volumes = [moocore.hypervolume(np.vstack([front, point]), ref=reference) for point in points]
    return np.array(volumes) - moocore.hypervolume(front, ref=reference)


@pytest.mark.parametrize("objective_count", range(1, 7))
def test_improvement_by_a_certain_value_is_the_hypervolume_difference(objective_count):
    rng = np.random.default_rng(objective_count)
    reference = np.full(objective_count, 0.95)
    for _ in range(10):
        front = rng.random((12, objective_count)).round(1)  # with ties, dominated points and points past the reference
        points = rng.uniform(-0.2, 1, (10, objective_count))
        actual = BoxPartition.from_front(front, reference, rng).compute_expected_improvement(points, 0 * points)
        np.testing.assert_allclose(actual, compute_exact_improvements(front, points, reference), atol=1e-8)


def test_expected_improvement_matches_monte_carlo():
    rng = np.random.default_rng(0)
    front = rng.dirichlet(np.ones(3), 10)
    mean, deviation = np.array([[0.4, 0.3, 0.5]]), np.array([[0.3, 0.1, 0.2]])
    samples = compute_exact_improvements(front, rng.normal(mean, deviation, (2000, 3)), np.ones(3))
    (actual,) = BoxPartition.from_front(front, np.ones(3), rng).compute_expected_improvement(mean, deviation)
    assert actual == pytest.approx(samples.mean(), abs=4 * samples.std() / len(samples) ** 0.5)


def test_sampled_partition_of_a_large_front_is_unbiased():
    rng = np.random.default_rng(0)
    front = rng.dirichlet(np.ones(6), 80)
    point = np.full((1, 6), 0.08)
    partitions = [BoxPartition.from_front(front, np.ones(6), rng) for _ in range(20)]
    assert all(len(partition.weights) <= MAX_BOX_COUNT < partition.weights.sum() for partition in partitions)
    estimates = [partition.compute_expected_improvement(point, 0 * point)[0] for partition in partitions]
    (expected,) = compute_exact_improvements(front, point, np.ones(6))
    assert np.mean(estimates) == pytest.approx(expected, abs=4 * np.std(estimates) / 20**0.5)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"maximize": "a"}, "two or more outputs"),
        ({"maximize": ["a", "b"], "minimize": "a"}, "'a' is named twice"),
        ({"minimize": list("abcdefg")}, "at most 6 outputs, not 7"),
        ({"maximize": 3, "minimize": "a"}, "names of outputs"),
    ],
)
def test_invalid_goal_is_refused(arguments, message):
    with pytest.raises(ml.InputError, match=message):
        ml.Pareto(**arguments)


def test_front_of_exact_outputs_matches_brute_force():
    table = np.random.default_rng(0).integers(0, 6, (20, 3))  # unpredictable, and with ties
    goal = ml.Pareto(minimize=["a", "b", "c"])
    campaign = ml.Campaign(ml.Space(row=ml.Integer(0, 19)), goal, strategy="exhaustive")
    fit = campaign.run(lambda design, seed: dict(zip("abc", table[design["row"]], strict=True)), 20)
    is_dominated = [((table <= row).all(axis=1) & (table < row).any(axis=1)).any() for row in table]
    assert sorted(member.design["row"] for member in fit.front) == np.flatnonzero(~np.array(is_dominated)).tolist()
    for member in fit.front:
        assert [estimate.value for estimate in member.predicted.values()] == table[member.design["row"]].tolist()
        assert member.probability == 1
    assert fit.ties == []
    assert len(campaign.history(Stage.CONFIRMATION)) == 2  # they show that the outputs are exact


@pytest.mark.parametrize("batch", [1, 4])
def test_search_covers_the_front(batch):
    fit = ml.Campaign(SPACE, GOAL).run(compute_outputs, 20, batch=batch, confirmations=0)
    values = [(-outputs["gain"], outputs["cost"]) for outputs in (compute_outputs(item.design) for item in fit.front)]
    # The true front dominates 2/3 + 0.21 of this box. Twenty random designs reach about 0.83 of that.
    assert moocore.hypervolume(values, ref=[0.1, 1.1]) > 0.94 * (2 / 3 + 0.21)


def test_proposals_avoid_pending_trials():
    campaign = ml.Campaign(SPACE, GOAL)
    for trial in campaign.ask_batch(10):
        campaign.tell(trial, add_noise(compute_outputs(trial.design), trial.seed, 0.01))
    pending_trials = [*campaign.ask_batch(2), campaign.ask(), campaign.ask()]
    assert pdist([[trial.design["x"]] for trial in pending_trials]).min() > 0.04


def test_noisy_front_has_less_selection_bias_than_the_measured_one():
    """The true trade-off is weak, so luck decides much of the measured front."""
    error = 0.3
    biases, measured_biases, is_covered = [], [], []
    for seed in range(4):
        campaign = ml.Campaign(SPACE, GOAL, seed, "random")
        for trial in campaign.ask_batch(40):
            campaign.tell(trial, add_noise(compute_outputs(trial.design), trial.seed, error))
        trials = campaign.history()
        values = np.array([(-trial.outputs["gain"].value, trial.outputs["cost"].value) for trial in trials])
        measured_biases += [
            values[index, 1] - compute_outputs(trials[index].design)["cost"]
            for index in np.flatnonzero(moocore.is_nondominated(values))
        ]
        fit = campaign.best()
        assert min(member.probability for member in fit.front) < 0.8
        assert fit.ties
        for member in fit.front:
            truth = compute_outputs(member.design)
            biases.append(member.predicted["cost"].value - truth["cost"])
            is_covered += [low <= truth[name] <= high for name, (low, high) in member.intervals.items()]
    assert np.mean(measured_biases) < -3 * error / len(measured_biases) ** 0.5
    assert abs(np.mean(biases)) < 3 * error / 40**0.5  # members share the error of their campaign's surrogate
    assert np.mean(is_covered) > 0.85


def test_representative_members_are_confirmed_and_displayed():
    def evaluate(design, seed):
        return add_noise(compute_outputs(design), seed, 0.02)

    campaign = ml.Campaign(SPACE, GOAL)
    fit = campaign.run(evaluate, 12)
    confirmed_designs = [member.design for member in fit.front if member.confirmed]
    assert len(confirmed_designs) == 3
    assert fit.design == fit.select_representatives(3)[0]
    assert all(design in confirmed_designs for design in fit.select_representatives(3))
    assert campaign.run(evaluate, 12) == fit
    assert len(campaign.history(Stage.CONFIRMATION)) == 6
    assert repr(fit).startswith(f"<ParetoFit: The Pareto front of gain and cost has {len(fit.front)} designs")
    assert "P(on the front)" in fit._repr_html_()


def test_objective_of_pure_noise_is_reported():
    campaign = ml.Campaign(SPACE, GOAL, strategy="random")
    for trial in campaign.ask_batch(20):
        campaign.tell(trial, add_noise({"gain": 5 * trial.design["x"], "cost": 1}, trial.seed, 0.1))
    assert "differences in cost are consistent with noise" in campaign.best().warnings[0]


def test_six_objectives():
    centers = np.random.default_rng(0).random((6, 2))

    def evaluate(design, seed):
        distances = np.hypot(*(centers - [design["x"], design["y"]]).T)
        return add_noise(dict(zip("abcdef", distances**2, strict=True)), seed, 0.005)

    fit = ml.Campaign(SPACE, ml.Pareto(minimize=list("abcdef"))).run(evaluate, 12, batch=3, confirmations=0)
    assert len(fit.front) >= 7  # the convex hull of the centers is the Pareto set


@pytest.mark.parametrize("goal", [GOAL, ml.Minimize("cost"), ml.Match(cost=0.3)], ids=["pareto", "minimize", "match"])
def test_answer_is_for_the_last_fidelity_level_without_a_trial_there(goal):
    space = ml.Space(x=ml.Real(0, 1), level=ml.Fidelity({"low": 0.1, "high": 1}))
    trials = [
        ml.Trial(
            index,
            {"x": x, "level": "low"},
            0,
            state=State.DONE,
            outputs=add_noise({"gain": x, "cost": x * x}, index, 0.01),
        )
        for index, x in enumerate(np.linspace(0, 1, 6).tolist())
    ]
    answer = goal.build_answer(space, trials, False)
    assert answer.design["level"] == "high"
    assert any("No trial has level = high" in warning for warning in answer.warnings)
