"""Mixtures: the sum is checked, and nothing is evaluated off the simplex."""

import numpy as np
import pytest

import mesoloop as ml

SPACE = ml.Space(a=ml.Real(0, 100), b=ml.Real(10, 30), c=ml.Real(0, 50), heat=ml.Real(0, 1)).adding_up("abc", 100)
CENTER = {"a": 60, "b": 20, "c": 20, "heat": 0.5}


def test_wrong_sum_is_named():
    assert SPACE.find_violation(CENTER | {"a": 60.5}) is None
    assert SPACE.find_violation(CENTER | {"a": 62}) == "a + b + c is 102, but the mixture's total is 100"


@pytest.mark.parametrize(("a", "expected"), [(75, (15, 10)), (25, (30, 45)), (90, (10, 0))])
def test_other_parts_are_scaled_in_proportion_within_their_bounds(a, expected):
    design = SPACE.vary_design(CENTER, {"a": a})
    assert (design["b"], design["c"]) == pytest.approx(expected)


def test_levels_span_the_feasible_range():
    assert SPACE.get_levels("a", 3) == pytest.approx([20, 55, 90])
    assert SPACE.find_violation(SPACE.vary_design(CENTER, {"a": 10}))


def test_pool_keeps_only_designs_that_add_up():
    assert SPACE.among([CENTER, CENTER | {"a": 70}]).size == 1


def test_proposal_with_a_wrong_sum_is_refused():
    class IgnoresMixture:
        def propose(self, space, trials, n, rng):
            return [CENTER | {"a": 70}]

    with pytest.raises(ml.InputError, match=r"a \+ b \+ c is 110"):
        ml.Campaign(SPACE, ml.Minimize("y"), strategy=IgnoresMixture()).ask()


def test_explanations_stay_on_the_simplex(monkeypatch):
    campaign = ml.Campaign(SPACE, ml.Minimize("y"), strategy="maximin")
    campaign.run(lambda design, seed: design["a"] - 50, 20, confirmations=0)
    surrogate = campaign.best().posterior.surrogates["y"]
    compute_mean = surrogate.predict_latent_mean
    totals = []

    def record_totals(points):
        totals.append(points[:, :3] @ [100, 20, 50] + 10)
        return compute_mean(points)

    monkeypatch.setattr(surrogate, "predict_latent_mean", record_totals)
    shapley = campaign.explain()["y"].shapley
    np.testing.assert_allclose(np.hstack(totals), 100)
    expected = [design["a"] - 50 for design in shapley.designs]
    np.testing.assert_allclose(shapley.base + shapley.values.sum(axis=1), expected, atol=0.5)
    levels, means = shapley.partial_dependence["a"]
    np.testing.assert_allclose(means, np.array(levels) - 50, atol=0.5)
