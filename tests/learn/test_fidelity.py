"""The multi-fidelity surrogate, and the choice of levels."""

import re
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

import mesoloop as ml
from mesoloop.learn.strategies.level_checks import LevelChecks
from mesoloop.learn.surrogates.kernel import create_kernel
from mesoloop.learn.surrogates.surrogate import Surrogate
from mesoloop.learn.trial import State

LEVEL = ml.Fidelity({"low": 0.1, "high": 1})
SPACE = ml.Space(x=ml.Real(0, 1), level=LEVEL)


def create_trials(rows):
    """Return a finished trial for each tuple of x, level and value."""
    return [
        ml.Trial(number, {"x": x, "level": level}, number, state=State.DONE, outputs={"y": ml.Estimate(value)})
        for number, (x, level, value) in enumerate(rows)
    ]


@pytest.mark.parametrize("variable", [ml.Real(0, 1), ml.Sequence("AB", 6)], ids=["real", "sequence"])
def test_kernel_is_consistent_and_has_the_right_gradient(variable):
    rng = np.random.default_rng(0)
    space = ml.Space(level=ml.Fidelity({"low": 1, "medium": 3, "high": 9}), x=variable)
    kernel = create_kernel(space)
    points = space.sample(12, rng)[[*range(12), 0]]
    theta = kernel.prior_mean + 0.5 * rng.normal(size=len(kernel.prior_mean))
    evaluate_kernel = kernel.create_evaluator(points)
    covariance, compute_gradient = evaluate_kernel(theta)

    features = kernel.compute_features(points)
    is_last = kernel.levels.is_last(points)
    last_features = kernel.compute_features(points[is_last])
    assert kernel.compute_covariance(theta, features, features) == pytest.approx(covariance, abs=1e-5)
    assert kernel.compute_covariance(theta, last_features, features) == pytest.approx(covariance[is_last], abs=1e-5)
    assert kernel.compute_variance(theta, features) == pytest.approx(covariance.diagonal(), abs=1e-5)
    assert np.linalg.eigvalsh(covariance).min() > -1e-5

    weights = rng.normal(size=covariance.shape)
    steps = 1e-6 * np.eye(len(theta))
    differences = [np.vdot(weights, evaluate_kernel(theta + step)[0] - covariance) / 1e-6 for step in steps]
    assert compute_gradient(weights) == pytest.approx(differences, abs=1e-3)


@pytest.mark.parametrize(("scale", "offset"), [(1, 0), (1, 1e4), (1e3, 0), (1e-3, 5)])
def test_cheap_level_in_any_unit_resolves_what_four_expensive_trials_cannot(scale, offset):
    def compute_value(x, level):
        return np.sin(9 * x) if level == "high" else scale * (np.sin(9 * x) + 0.3 * x) + offset

    designs = [{"x": x, "level": "low"} for x in np.linspace(0, 1, 13)]
    designs += [{"x": x, "level": "high"} for x in np.linspace(0, 1, 13)[[0, 2, 6, 12]]]
    estimates = [ml.Estimate(compute_value(**design)) for design in designs]
    surrogate = Surrogate(SPACE.encode(designs), estimates, "identity", create_kernel(SPACE))
    x = np.linspace(0.02, 0.98, 20)
    for level, unit in ("high", 1), ("low", scale):
        points = SPACE.encode([{"x": value, "level": level} for value in x])
        assert surrogate.predict_median(points) == pytest.approx(compute_value(x, level), abs=0.1 * unit)
    values, errors = surrogate.predict(points)
    assert (np.abs(values - compute_value(x, "low")) < 3 * errors).all()
    assert len(surrogate.get_parity()[0]) == 4  # only the last level is scored


def evaluate_biased_model(design, seed):
    """The optimum of y is at x = 0.6, and at x = 0.5 for the cheap level."""
    x = design["x"] + (0.1 if design["level"] == "low" else 0)
    return {"y": 1 + 5 * (x - 0.6) ** 2 + (design["level"] == "low"), "z": 1 + 2 * x}


@pytest.mark.slow
def test_match_is_for_the_last_level():
    campaign = ml.Campaign(SPACE, ml.Match(z=1.8))
    answer = campaign.run(evaluate_biased_model, trials=18, confirmations=1)
    assert answer.design == {"x": pytest.approx(0.4, abs=0.02), "level": "high"}
    assert set(campaign.trials().level) == {"low", "high"}


@pytest.mark.parametrize("goal", [ml.Learn("y"), ml.Pareto(minimize=["y", "z"])], ids=["learn", "pareto"])
def test_other_goals_use_both_levels_after_a_cheap_initial_design(goal):
    campaign = ml.Campaign(SPACE, goal)
    for _ in range(5):
        for trial in campaign.ask_batch(4):
            campaign.tell(trial, evaluate_biased_model(trial.design, 0))
    levels = campaign.trials().level
    assert set(levels[:4]) == {"low"}
    assert set(levels[12:]) == {"low", "high"}


def test_every_design_of_a_pool_reaches_the_last_level_once():
    space = SPACE.among([{"x": index / 7} for index in range(7)] + [{"x": 1.0, "level": "high"}])
    campaign = ml.Campaign(space, ml.Minimize("y"))
    campaign.run(evaluate_biased_model, trials=40, batch=3, confirmations=0)
    trials = campaign.trials()
    assert not trials.duplicated(["x", "level"]).any()
    assert (trials.level == "high").sum() == 8
    assert all(space.is_feasible(trial.design) for trial in campaign.history())


def test_disagreeing_level_is_checked_on_a_distant_design_and_rejected_if_uncorrelated():
    cheap_rows = [(index / 10, "low", index) for index in range(10)]
    agreeing = create_trials([*cheap_rows, (0.0, "high", 0.2), (0.1, "high", 0.9)])
    assert LevelChecks(SPACE, ["y"], agreeing).propose_check() == []

    rows = [*cheap_rows, (0.0, "high", 20), (0.1, "high", 24)]
    assert LevelChecks(SPACE, ["y"], create_trials(rows)).propose_check() == [{"x": 0.9, "level": "high"}]
    pending = ml.Trial(12, {"x": 0.9, "level": "high"}, 0)
    assert LevelChecks(SPACE, ["y"], [*create_trials(rows), pending]).propose_check() == []

    for check_value, rejected_levels in (40, []), (0, []), (22, ["low"]):
        trials = create_trials([*rows, (0.2, "high", 21), (0.9, "high", check_value)])
        assert LevelChecks(SPACE, ["y"], trials).rejected_levels == rejected_levels
    designs = ml.Campaign(SPACE, ml.Minimize("y")).strategy.propose(SPACE, trials, 5, np.random.default_rng(0))
    assert [design["level"] for design in designs] == ["high"] * 5


@pytest.mark.parametrize("level", ["low", "high"])
def test_fixed_level_is_the_only_one_proposed(level):
    campaign = ml.Campaign(SPACE, ml.Minimize("y"))
    for _ in range(7):
        trial = campaign.ask(fixed={"level": level})
        campaign.tell(trial, evaluate_biased_model(trial.design, 0))
    assert set(campaign.trials().level) == {level}


@pytest.mark.parametrize("is_failing", [True, False], ids=["failure", "absent-output"])
def test_last_level_runs_if_the_cheap_level_lacks_an_output(is_failing):
    trials = create_trials([(index / 4, "low", index) for index in range(5)])
    if is_failing:
        trials = [replace(trial, state=State.FAILED, outputs={}) for trial in trials]
    designs = ml.Campaign(SPACE, ml.Match(y=1, z=1)).strategy.propose(SPACE, trials, 2, np.random.default_rng(0))
    assert [design["level"] for design in designs] == ["high", "high"]


def test_documented_example_runs():
    page = (Path(__file__).parents[2] / "docs" / "fidelity.md").read_text("utf-8")
    namespace = {}
    exec(re.search(r"```python\n(.*?)```", page, re.DOTALL)[1], namespace)
    assert namespace["fit"].design == {"x": pytest.approx(0.6, abs=0.02), "level": "high"}
