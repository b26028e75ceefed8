"""Fits to problems with an analytic solution."""

import numpy as np
import pytest

import mesoloop as ml

SPACE = ml.Space(x=ml.Real(0, 4), y=ml.Real(0, 4))


def add_noise(function, relative_error=0.02):
    def evaluate(design, seed):
        rng = np.random.default_rng(seed)
        values = function(design["x"], design["y"])
        return {
            name: ml.Estimate(value * (1 + relative_error * rng.normal()), relative_error * value)
            for name, value in values.items()
        }

    return evaluate


def fit_targets(function, targets, trials=16, relative_error=0.02, **options):
    return ml.Campaign(SPACE, ml.Match(targets), **options).run(add_noise(function, relative_error), trials)


def compute_outputs(x, y):
    return {"p": np.exp(x - 0.3 * y), "q": 1 + y + 0.2 * x * y}


@pytest.mark.parametrize(("strategy", "trials"), [("auto", 16), ("grid", 36)])
def test_unique_solution_is_confirmed_without_warnings(strategy, trials):
    fit = fit_targets(compute_outputs, compute_outputs(1.3, 2.6), trials, strategy=strategy)
    for name, expected in ("x", 1.3), ("y", 2.6):
        assert abs(fit.design[name] - expected) < 3.5 * fit.errors[name] < 0.2
    assert fit.confirmed["q"].value == pytest.approx(compute_outputs(1.3, 2.6)["q"], rel=0.05)
    assert fit.warnings == []


def test_exact_outputs_give_a_precise_answer():
    fit = ml.Campaign(SPACE, ml.Match(compute_outputs(1.3, 2.6))).run(
        lambda design, seed: compute_outputs(**design), 16
    )
    assert fit.design == pytest.approx({"x": 1.3, "y": 2.6}, abs=0.003)


@pytest.mark.slow
def test_intervals_cover_the_true_solution():
    fits = [
        fit_targets(compute_outputs, compute_outputs(1.3, 2.6), relative_error=0.1, seed=seed) for seed in range(60)
    ]
    for name, expected in ("x", 1.3), ("y", 2.6):
        coverage = np.mean([fit.intervals[name][0] <= expected <= fit.intervals[name][1] for fit in fits])
        assert coverage > 0.95 - 3 * np.sqrt(0.95 * 0.05 / 60)


@pytest.mark.parametrize(
    ("function", "targets", "warning"),
    [
        (lambda x, y: {"p": 1 + x, "q": 1 + y, "r": 1 + x + y}, {"p": 2, "q": 2, "r": 6}, "targets conflict"),
        (lambda x, y: {"p": 1 + x, "q": 1 + y}, {"p": 7, "q": 2}, "lies on the upper bound of x"),
        (lambda x, y: {"p": 1 + x + y, "q": (1 + x + y) ** 2}, {"p": 5, "q": 25}, "x and y trade off"),
        (lambda x, y: {"p": 1 + x}, {"p": 3}, "do not determine y"),
        (lambda x, y: {"p": 1.0, "q": 1.0}, {"p": 1, "q": 1}, "predicts left-out trials poorly"),
    ],
)
def test_ill_posed_problem_gives_a_warning(function, targets, warning):
    assert any(warning in line for line in fit_targets(function, targets).warnings)


def test_fully_censored_output_is_reported_as_untested():
    campaign = ml.Campaign(SPACE, ml.Match({"p": 2, "q": 0.01}))
    fit = campaign.run(lambda design, seed: {"p": 1 + design["x"], "q": ml.Estimate(0.1, bound="upper")}, 8)
    assert any("for q has too few distinct values" in line for line in fit.warnings)
    assert not any("poorly" in line for line in fit.warnings)


def test_fit_to_thousands_of_trials_is_accurate():
    campaign = ml.Campaign(SPACE, ml.Match(compute_outputs(1.3, 2.6)), strategy="random")
    fit = campaign.run(add_noise(compute_outputs), 3000, batch=3000)
    assert fit.design == pytest.approx({"x": 1.3, "y": 2.6}, abs=0.02)


def test_confirmation_that_contradicts_the_prediction_is_reported():
    calls = []

    def evaluate_with_late_shift(design, seed):
        calls.append(seed)
        return add_noise(lambda x, y: compute_outputs(x + (len(calls) > 12), y))(design, seed)

    fit = ml.Campaign(SPACE, ml.Match(compute_outputs(1.3, 2.6))).run(evaluate_with_late_shift, 12)
    assert len(set(calls)) == 14
    assert any("contradict the fit" in line for line in fit.warnings)


def test_mostly_censored_output_does_not_bias_the_fit():
    def evaluate_censored(design, seed):
        outputs = add_noise(compute_outputs)(design, seed)
        p = outputs["p"].value
        if not 1 < p < 3:
            outputs["p"] = ml.Estimate(np.clip(p, 1, 3), bound="lower" if p > 3 else "upper")
        return outputs

    targets = compute_outputs(1.3, 2.6)
    fit = ml.Campaign(SPACE, ml.Match(p=ml.Target(targets["p"], log=True), q=targets["q"])).run(evaluate_censored, 18)
    assert fit.design == pytest.approx({"x": 1.3, "y": 2.6}, abs=0.1)


def test_search_avoids_a_region_that_fails():
    def evaluate_unstable(design, seed):
        if design["x"] > 2:
            raise RuntimeError("unstable")
        return add_noise(compute_outputs)(design, seed)

    campaign = ml.Campaign(SPACE, ml.Match(compute_outputs(1.3, 2.6)))
    fit = campaign.run(evaluate_unstable, 22)
    table = campaign.trials()
    assert table.p[table.state == "failed"].isna().all()
    assert (table.state[12:] == "failed").sum() <= 1
    assert fit.design == pytest.approx({"x": 1.3, "y": 2.6}, abs=0.1)


@pytest.mark.parametrize(("goal", "sign"), [(ml.Minimize("z"), 1), (ml.Maximize("z"), -1)])
def test_extremum_of_a_paraboloid_is_located(goal, sign):
    fit = ml.Campaign(SPACE, goal).run(
        lambda design, seed: sign * ((design["x"] - 1) ** 2 + (design["y"] - 3) ** 2), 20
    )
    assert fit.design == pytest.approx({"x": 1, "y": 3}, abs=0.05)


def evaluate_with_detection_limit(design, seed):
    """Return a trace that decays along x and is censored below 0.1, and a size equal to x."""
    trace = 10 ** (1 - 4 * design["x"])
    noise = np.random.default_rng(seed).normal(0, 0.01)
    estimate = ml.Estimate(trace, 0.01 * trace) if trace > 0.1 else ml.Estimate(0.1, bound="upper")
    return {"trace": estimate, "size": ml.Estimate(design["x"] + noise, 0.01)}


def test_target_beyond_the_detection_limit_becomes_a_bound():
    goal = ml.Match(trace=ml.Target(1e-6, log=True), size=0.6)
    fit = ml.Campaign(ml.Space(x=ml.Real(0, 1)), goal).run(evaluate_with_detection_limit, 10)
    assert fit.design["x"] == pytest.approx(0.6, abs=0.03)
    assert str(fit.predicted["trace"]) == "≤ 0.1"
    assert any("cannot resolve the target for trace" in warning for warning in fit.warnings)


@pytest.mark.parametrize(("bound", "best"), [("upper", 0.4), ("lower", 0.25)])
def test_bound_target_is_one_sided(bound, best):
    goal = ml.Match(trace=ml.Target(1, log=True, bound=bound), size=0.4)
    fit = ml.Campaign(ml.Space(x=ml.Real(0, 1)), goal).run(evaluate_with_detection_limit, 12)
    assert fit.design["x"] == pytest.approx(best, abs=0.03)


@pytest.mark.parametrize(("factor", "far_error"), [(1, 100), (50, 50)], ids=["noise", "jump"])
def test_far_designs_with_large_errors_do_not_disturb_the_fit(factor, far_error):
    def evaluate_output(design, seed):
        scale, error = (factor, far_error) if design["x"] > 0.6 else (1, 0.02)
        return ml.Estimate(scale * (1 + design["x"]) + error * np.random.default_rng(seed).normal(), error)

    campaign = ml.Campaign(ml.Space(x=ml.Real(0, 1)), ml.Match(y=1.3))
    fit = campaign.run(evaluate_output, 14, confirmations=0)
    x = np.array([trial.design["x"] for trial in campaign.history()])
    assert (x > 0.6).any()
    assert np.mean(np.abs(x[4:] - 0.3) < 0.05) >= 0.7
    standard_error = 0.02 / 7**0.5
    assert fit.design["x"] == pytest.approx(0.3, abs=3 * standard_error)
    assert np.ptp(fit.intervals["x"]) < 2 * 4 * standard_error
    assert fit.warnings == []
