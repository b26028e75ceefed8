"""Constraints on outputs, for every goal."""

import numpy as np
import pytest
from scipy import special

import mesoloop as ml
from mesoloop.learn.acquisition.output_scores import score_outputs
from mesoloop.learn.objectives.posterior import Posterior

SPACE = ml.Space(x=ml.Real(0, 1))
ERROR = 0.02
GOALS = {
    "maximize": ml.Maximize("gain"),
    "match": ml.Match(gain=1.9),
    "pareto": ml.Pareto(maximize="gain", minimize="size"),
    "learn": ml.Learn("gain"),
}


def evaluate(design, seed):
    rng = np.random.default_rng(seed)
    means = {"gain": 1 + design["x"], "size": design["x"]}
    return {name: ml.Estimate(mean + ERROR * rng.normal(), ERROR) for name, mean in means.items()}


def create_campaign(goal, *constraints, space=SPACE, **options):
    return ml.Campaign(space, goal, constraints=constraints, **options)


@pytest.mark.parametrize("goal_name", GOALS)
def test_search_and_answer_respect_a_noisy_constraint(goal_name):
    campaign = create_campaign(GOALS[goal_name], "size <= 0.4")
    answer = campaign.run(evaluate, 12, confirmations=0)
    assert answer.is_feasible
    assert answer.feasibility >= 0.95
    assert answer.constraint_probabilities == {"size <= 0.4": answer.feasibility}
    assert "is feasible with probability" in repr(answer)
    designs = [member.design for member in getattr(answer, "front", [answer])]
    assert 0.4 - 6 * ERROR < max(design["x"] for design in designs) < 0.4
    assert max(trial.design["x"] for trial in campaign.history()[6:]) < 0.4 + 4 * ERROR


@pytest.mark.parametrize("goal_name", GOALS)
def test_answer_says_that_no_design_is_feasible(goal_name):
    answer = create_campaign(GOALS[goal_name], "size >= 2", "gain > 0").run(evaluate, 7, confirmations=0)
    assert not answer.is_feasible
    assert answer.design["x"] > 0.7
    assert ": No feasible design was found." in repr(answer)
    assert answer.warnings[0].startswith("The constraint size >= 2 holds with probability <1%.")


def test_search_finds_a_small_feasible_region():
    def evaluate_distance(design, seed):
        return {"cost": design["x"] + design["y"], "distance": (design["x"] - 0.8) ** 2 + (design["y"] - 0.7) ** 2}

    space = ml.Space(x=ml.Real(0, 1), y=ml.Real(0, 1))
    fit = create_campaign(ml.Minimize("cost"), "distance <= 0.01", space=space).run(evaluate_distance, 20)
    assert evaluate_distance(fit.design, 0)["distance"] <= 0.01
    assert fit.predicted["cost"].value == pytest.approx(1.5 - 0.1 * 2**0.5, abs=0.01)


@pytest.mark.parametrize(("constraint", "expected"), [("count <= 0", 3), ("count < 0", 2), ("count + n <= 5", 4)])
def test_exact_output_may_lie_on_the_limit(constraint, expected):
    space = ml.Space(n=ml.Integer(0, 7))
    campaign = create_campaign(ml.Maximize("gain"), constraint, space=space, strategy="exhaustive")
    fit = campaign.run(lambda design, seed: {"gain": design["n"], "count": design["n"] - 3}, 8)
    assert fit.design == {"n": expected}
    assert fit.feasibility == 1


def test_probability_of_two_limits_on_one_output_is_joint():
    campaign = create_campaign(ml.Maximize("gain"), "size >= 0.495", "size <= 0.505", strategy="maximin")
    posterior = campaign.run(evaluate, 8, confirmations=0).posterior
    size = posterior.predict_outputs(np.array([[0.5]]))["size"]
    low, high = special.ndtr((np.array([0.495, 0.505]) - size.value) / size.error)
    probability, by_constraint = posterior.feasibility.assess_design({"x": 0.5}, {})
    assert probability == pytest.approx(high - low, abs=0.02)
    assert list(by_constraint.values()) == pytest.approx([1 - low, high], abs=0.02)


def test_confirmation_runs_that_violate_a_constraint_overrule_the_surrogate():
    campaign = create_campaign(ml.Match(gain=1.2), "size <= 0.4")
    assert campaign.run(evaluate, 6, confirmations=0).feasibility > 0.99
    fit = campaign.run(lambda design, seed: evaluate(design, seed) | {"size": ml.Estimate(0.9, 0.001)}, 6)
    assert not fit.is_feasible


def test_constraints_do_not_change_the_original_goal():
    goal = ml.Minimize("cost")
    constrained = goal.with_constraints(["L64.cmc <= 3 * X"], SPACE)
    assert constrained.required_outputs == ["cost", "L64.cmc"]
    assert goal.required_outputs == constrained.outputs == ["cost"]
    assert constrained != goal


@pytest.mark.parametrize(
    ("constraint", "message"), [("size == 1", "equality of the output size"), ("sise < 1", "sise")]
)
def test_invalid_constraint_is_refused(constraint, message):
    with pytest.raises(ml.InputError, match=message):
        ml.Minimize("gain").with_constraints([constraint], SPACE, outputs=["gain", "size"])


def test_least_known_output_scores_highest_until_it_is_pending():
    goal = ml.Match(gain=ml.Target(1.5, scale=1), size=ml.Target(0.5, scale=1))
    campaign = ml.Campaign(SPACE, goal, strategy="maximin")
    for trial in campaign.ask_batch(16):
        campaign.tell(trial, evaluate(trial.design, trial.seed))
    trials = campaign.history()
    for trial in trials[4:]:
        del trial.outputs["size"]
    posterior = Posterior(SPACE, goal, trials)
    point = np.array([[0.5]])
    scores = score_outputs(posterior, point, {}, np.random.default_rng(0))
    assert scores["size"] > 2 * scores["gain"] > 0
    scores = score_outputs(posterior, point, {"size": point.repeat(30, axis=0)}, np.random.default_rng(0))
    assert scores["size"] < scores["gain"]


def test_active_constraint_on_variables_is_named_instead_of_a_trade_off():
    def evaluate_sum(design, seed):
        return ml.Estimate(design["x"] + design["y"] + np.random.default_rng(seed).normal(0, ERROR), ERROR)

    space = ml.Space(x=ml.Real(0, 1), y=ml.Real(0, 1))
    campaign = ml.Campaign(space, ml.Maximize("sum"), constraints=["x + y <= 0.8", "x - y <= 2"])
    warnings = campaign.run(evaluate_sum, 10, confirmations=0).warnings
    assert [warning for warning in warnings if "constraint" in warning or "trade off" in warning] == [
        "The optimum lies on the constraint x + y <= 0.8."
    ]
    (prediction,) = campaign.predict([{"x": 0.7, "y": 0.7}])
    assert 'the constraint "x + y <= 0.8" does not hold' in prediction.warning
