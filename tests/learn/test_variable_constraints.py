"""Steps, constraints on variables, mixtures, fixed variables and fidelity levels."""

import itertools
import json
import math

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import mesoloop as ml
from mesoloop.learn.space.grid import list_grid_designs
from mesoloop.learn.space.study_tables import apply_mixtures, read_variable

NAMES = [f"x{index}" for index in range(30)]
UNIT = ml.Real(0, 1)
SAMPLE_COUNT = 500


def make_space(variable, count):
    return ml.Space(**dict.fromkeys(NAMES[:count], variable))


def decode_values(space, points):
    return np.array([list(design.values()) for design in space.decode(points)])


# Each case: the space, an independent test of feasibility, and the exact mean and standard deviation of x0.
CASES = {
    "triangle": (
        lambda: make_space(UNIT, 2).with_constraints("x0 + x1 <= 0.9"),
        lambda x: x[0] + x[1] <= 0.9,
        (0.3, 0.9 / math.sqrt(18)),
    ),
    "simplex of 30": (
        lambda: make_space(UNIT, 30).with_constraints(f"{' + '.join(NAMES)} <= 1"),
        lambda x: x.sum(axis=0) <= 1,
        (1 / 31, math.sqrt(30 / 32) / 31),
    ),
    "thin slab": (
        lambda: make_space(UNIT, 2).with_constraints("0 <= x0 - x1 <= 1e-6"),
        lambda x: abs(x[0] - x[1] - 5e-7) <= 5e-7 + 1e-12,
        (0.5, 1 / math.sqrt(12)),
    ),
    "small disk": (
        lambda: make_space(UNIT, 2).with_constraints("(x0 - 0.3)^2 + (x1 - 0.6)^2 <= 0.0005^2"),
        lambda x: np.hypot(x[0] - 0.3, x[1] - 0.6) <= 0.0005 * (1 + 1e-9),
        (0.3, 0.00025),
    ),
    "circle": (
        lambda: make_space(ml.Real(-2, 2), 2).with_constraints("x0^2 + x1^2 = 1"),
        lambda x: abs(np.hypot(*x) - 1) < 1e-8,
        (0, math.sqrt(0.5)),
    ),
    "logarithmic": (
        lambda: make_space(ml.Real(1, 1e12, log=True), 2).with_constraints(["x0 <= 10", "x0 + x1 <= 20", "x1 <= 10"]),
        lambda x: x.max(axis=0) <= 10,
        (9 / math.log(10), math.sqrt(49.5 / math.log(10) - (9 / math.log(10)) ** 2)),
    ),
    "nested mixtures": (
        lambda: make_space(UNIT, 6).adding_up(NAMES[:6], 1).adding_up(NAMES[:2], 0.3),
        lambda x: np.isclose(x.sum(axis=0), 1, 1e-9) & np.isclose(x[0] + x[1], 0.3, 1e-9),
        (0.15, 0.3 / math.sqrt(12)),
    ),
    "integer mixture": (
        lambda: make_space(ml.Integer(0, 100), 10).adding_up(NAMES[:10], 100),
        lambda x: x.sum(axis=0) == 100,
        (10, math.sqrt(90)),
    ),
    "3 of 12": (
        lambda: make_space(UNIT, 12).adding_up(NAMES[:12], 1, max_parts=3),
        lambda x: np.isclose(x.sum(axis=0), 1, 1e-9) & (np.count_nonzero(x, axis=0) <= 3),
        (1 / 12, math.sqrt(1 / 24 - 1 / 144)),
    ),
    "1 of 3 with signs": (
        lambda: make_space(ml.Real(-0.7, 0.7), 3).with_constraints("count_nonzero(x0, x1, x2) <= 1"),
        lambda x: np.count_nonzero(x, axis=0) <= 1,
        (0, 0.7 / 3),
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_samples_are_uniform_and_all_candidates_are_feasible(name):
    build_space, is_feasible, (mean, deviation) = CASES[name]
    space = build_space()
    rng = np.random.default_rng(0)
    samples = space.sample(SAMPLE_COUNT, rng)
    neighbors = space.near(samples[:50], np.full(50, 0.2), rng)
    projections = space.project_points(rng.random((50, space.columns)))
    for points in samples, neighbors, projections, space.encode(space.list_extreme_designs()):
        assert is_feasible(decode_values(space, points).T).all()
    assert all(space.is_feasible(space.round_design(design)) for design in space.decode(projections[:5]))
    np.testing.assert_allclose(space.project_points(samples), samples, atol=1e-12)
    assert len(np.unique(samples, axis=0)) > 0.95 * SAMPLE_COUNT

    first = decode_values(space, samples)[:, 0]
    squares = (first - mean) ** 2
    assert abs(first.mean() - mean) < 4 * deviation / math.sqrt(SAMPLE_COUNT)  # standard errors
    assert abs(squares.mean() - deviation**2) < 4 * squares.std() / math.sqrt(SAMPLE_COUNT)


@settings(max_examples=40, derandomize=True, deadline=None, database=None)
@given(
    st.lists(st.integers(-3, 3), min_size=3, max_size=3),
    st.sampled_from(["<", "<=", "==", ">", "!="]),
    st.integers(-6, 12),
    st.sampled_from(["a >= 0", "a * c <= 4", "count_nonzero(a, b, c) <= 1", "s == 'p' or b > 0"]),
)
def test_finite_space_matches_brute_force(coefficients, relation, bound, second_text):
    texts = ["{} * a + {} * b + {} * c {} {}".format(*coefficients, relation, bound), second_text]
    levels = {"a": range(4), "s": "pq", "b": [-1, -0.5, 0, 0.5, 1], "c": [0, 2, 4]}
    space = ml.Space(a=ml.Integer(0, 3), s=ml.Choice("pq"), b=ml.Real(-1, 1, step=0.5), c=ml.Integer(0, 5, step=2))
    functions = {"count_nonzero": lambda *values: np.count_nonzero(values)}
    condition = compile(" and ".join(f"({text})" for text in texts), "", "eval")
    expected = {
        row
        for row in itertools.product(*levels.values())
        if eval(condition, dict(zip(levels, row, strict=True)) | functions)
    }
    if not expected:
        with pytest.raises(ml.InputError, match="No design satisfies"):
            space.with_constraints(texts)
        return
    rng = np.random.default_rng(0)
    unconstrained_points = space.sample(20, rng)
    space = space.with_constraints(texts)
    assert space.size == len(expected)
    assert {tuple(design.values()) for design in space.decode(space.enumerated_points)} == expected
    points = np.vstack([space.sample(20, rng), space.project_points(unconstrained_points)])
    assert {tuple(design.values()) for design in space.decode(points)} <= expected


def test_projection_is_orthogonal():
    space = make_space(UNIT, 3).with_constraints("x0 + x1 + x2 <= 1")
    np.testing.assert_allclose(space.project_points(np.array([[0.9, 0.7, 0.1]])), [[0.6, 0.4, 0]], atol=1e-9)


@pytest.mark.parametrize(
    ("texts", "message"),
    [
        (
            ["x0 + x1 >= 1.5", "x1 + x2 >= 0.1", "x0 <= 0.2"],
            r'satisfies the constraints "x0 \+ x1 >= 1.5" and "x0 <= 0.2" \(',
        ),
        (["x0 <= x1", "x0 * x1 >= 2"], r'was found that satisfies the constraint "x0 \* x1 >= 2" \(x0: 0 to 1;'),
        (["x0 < x1", "x1 < x0"], "No design satisfies"),
        (["count_nonzero(x0, x1) <= 1", "x0 + x1 >= 1.1"], "No design satisfies the constraints .count_nonzero"),
        (["x0 + x3 <= 1"], "unknown name 'x3'"),
        (["solvent != 'watr'"], "Did you mean 'water'"),
        (["solvent + x0 <= 1"], "is not a number"),
        (["chain != 'AA'"], "chain is a sequence"),
    ],
)
def test_invalid_constraints_are_named(texts, message):
    space = ml.Space(**make_space(UNIT, 3), solvent=ml.Choice(["water", "oil"]), chain=ml.Sequence("AB", 2))
    with pytest.raises(ml.InputError, match=message):
        space.with_constraints(texts)


def test_steps_that_cannot_reach_a_total_are_refused():
    with pytest.raises(ml.InputError, match=r'"x0 \+ x1 = 33".*steps of 5'):
        make_space(ml.Real(0, 100, step=5), 2).adding_up(NAMES[:2], 33)


def test_rare_combination_of_ingredients_is_found():
    space = make_space(UNIT, 20).adding_up(NAMES[:20], 1, max_parts=4)
    space = space.with_constraints([f"0.001 <= {name} <= 0.002" for name in NAMES[:3]])
    values = decode_values(space, space.sample(100, np.random.default_rng(0)))
    assert (values[:, :3] >= 0.001).all()
    assert (np.count_nonzero(values, axis=1) == 4).all()
    assert len(set(values.argmax(axis=1))) > 12


def test_sampling_ends_when_an_equality_leaves_few_designs():
    space = ml.Space(n=ml.Integer(0, 2), x=UNIT).with_constraints("n = 2 * x")
    points = space.sample_unevaluated(space.encode([{"n": 1, "x": 0.5}]), 50, np.random.default_rng(0))
    assert {design["n"] for design in space.decode(points)} == {0, 2}


def test_steps_give_decimal_values_with_equal_probability():
    variable = ml.Real(0.1, 0.75, step=0.1)
    expected = [0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7]
    assert variable.select_levels(100) == expected
    assert sorted(variable.decode(variable.sample(14, np.random.default_rng(0)))) == sorted(expected * 2)
    assert 0.1 + 0.2 in variable
    assert 0.25 not in variable
    with pytest.raises(ml.InputError, match=r"step \(2\) must be"):
        ml.Real(0, 1, step=2)


def test_description_changes_only_with_a_step_or_a_fidelity():
    space = make_space(UNIT, 2).adding_up(NAMES[:2], 1).with_constraints("x0 <= 0.6")
    assert space.describe()["x0"] == {"type": "real", "low": 0, "high": 1, "log": False}
    space = ml.Space(x=ml.Real(0, 1, step=0.1), level=ml.Fidelity({100: 1, 1000: 9}))
    assert dict(ml.Space.from_description(json.loads(json.dumps(space.describe())))) == dict(space)


def test_fixed_variable_keeps_the_encoding_and_the_constraints():
    space = ml.Space(**make_space(UNIT, 3), batch=ml.Choice(["old", "new"])).adding_up(NAMES[:3], 1)
    subspace = space.with_fixed({"X0": 0.7, "batch": "New"})
    rng = np.random.default_rng(0)
    outside = space.sample(10, rng)
    points = np.vstack([subspace.sample(10, rng), subspace.near(outside, np.full(10, 0.1), rng)])
    for design in [*subspace.decode(points), subspace.center]:
        assert (design["x0"], design["batch"]) == (0.7, "new")
        assert design["x1"] + design["x2"] == pytest.approx(0.3)
    assert not subspace.are_feasible(outside).any()
    assert [subspace.get_role(name) for name in ("x0", "x1")] == ["fixed", "design"]
    assert subspace.without_fixed() is space
    with pytest.raises(ml.InputError, match=r"x0 fixed at 0\.7; x1 fixed at 0\.6"):
        subspace.with_fixed({"x1": 0.6})
    with pytest.raises(ml.InputError, match="Cannot fix batch at 'next'"):
        space.with_fixed({"batch": "next"})
    with pytest.raises(ml.InputError, match="Cannot fix x0 at 2: its values are 0 to 1"):
        space.with_fixed({"x0": 2})


def test_pool_exists_at_each_level_and_obeys_constraints():
    space = ml.Space(x=UNIT, level=ml.Fidelity({"low": 0.1, "high": 1}))
    pool = space.among([{"x": 0.1}, {"x": 0.2, "level": "low"}, {"x": 0.9}]).with_constraints("x <= 0.5")
    assert pool.get_costs(pool.enumerated_points).tolist() == [0.1, 1, 0.1]
    assert pool.center == {"x": 0.1, "level": "high"}
    assert pool.with_target_fidelity().size == 1
    with pytest.raises(ml.InputError, match=r"No design of the pool has x <= 0\.5 and x >= 0\.3"):
        pool.with_constraints("x >= 0.3")


def test_grid_of_a_mixture_is_the_simplex_lattice():
    space = make_space(ml.Real(0, 100), 3).adding_up(NAMES[:3], 100)
    rows = [tuple(map(round, design.values())) for design in list_grid_designs(space, {"x0": 3, "x1": 3})]
    assert rows == [(0, 0, 100), (0, 50, 50), (0, 100, 0), (50, 0, 50), (50, 50, 0), (100, 0, 0)]


def test_default_grid_covers_a_small_feasible_region():
    designs = list_grid_designs(make_space(UNIT, 3).with_constraints("x0 + x1 + x2 <= 0.01"), {})
    assert 30 <= len(designs) <= 60
    assert all(sum(design.values()) <= 0.01 + 1e-12 for design in designs)


def test_rounded_design_keeps_its_total_and_its_limit():
    space = make_space(ml.Real(0, 100), 3).adding_up(NAMES[:3], 100).with_constraints("3 * x0 <= 50")
    rounded = space.round_design({"x0": 50 / 3, "x1": 125 / 3, "x2": 125 / 3})
    assert rounded == {"x0": 16.66, "x1": 41.67, "x2": 41.67}


def test_study_tables_give_steps_levels_and_several_mixtures():
    part = read_variable("a", {"low": 0, "high": 4, "Step": 2}, is_integer=True)
    tables = [{"parts": ["x0", "x1"], "total": 4}, {"parts": ["x2", "x3"], "total": 4, "max_parts": 1}]
    assert apply_mixtures(make_space(part, 4), tables).size == 3 * 2
    assert read_variable("steps", {"costs": {"100": 1, "1_000": 9}}, is_integer=True).values == (100, 1000)


@pytest.mark.parametrize(
    ("entry", "message"),
    [
        (["quick", "standard"], "bias.*costs = { quick = 1, standard = 10 }"),
        ({"costs": {"standard": 15, "quick": 1}}, "most accurate level last"),
        ({"costs": {"quick": 0, "standard": 1}}, "cost of 'quick' must be above 0"),
        ({"costs": {"quick": 1}}, "two or more levels"),
    ],
)
def test_invalid_fidelity_is_refused(entry, message):
    with pytest.raises(ml.InputError, match=rf"fidelity in \[design\]: .*{message}"):
        read_variable("fidelity", entry, is_integer=False)


def test_space_absorbs_only_the_constraints_on_its_variables():
    texts = ["t <= 0.5", "T <= 300", "pore size (nm) <= t"]
    space, other_texts = ml.Space(t=UNIT).absorb_constraints(texts, outputs=["T"])
    assert ([constraint.text for constraint in space.constraints], other_texts) == (texts[:1], texts[1:])
