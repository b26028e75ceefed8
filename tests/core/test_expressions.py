"""Expressions, constraints and templates."""

import contextlib
import math
import pickle

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from mesoloop import InputError
from mesoloop.core.expressions import Constraint, Expression, find_template_names, has_templates, render_templates
from mesoloop.models.base.template import fill_placeholders, find_placeholders, get_placeholder_names

VALUES = {"n": 3, "x": 0.5, "L64.cmc": 2.5, "pore size": 4, "Tg (°C)": 80.0, "lambda": 2, "2-propanol": 7, "s": "water"}
PROPERTY_SETTINGS = settings(max_examples=80, derandomize=True, deadline=None, database=None)
SOURCES = st.recursive(
    st.sampled_from(["a", "b", "2", "7", "0.25", "1e1"]),
    lambda inner: st.one_of(
        st.builds("{} {} {}".format, inner, st.sampled_from(["+", "-", "*", "/", "//", "%"]), inner),
        st.builds(str.format, st.sampled_from(["({})", "-{}", "abs({})", "({}) ** 2"]), inner),
        st.builds("max({}, {})".format, inner, inner),
        st.builds("({} if a < b else {})".format, inner, inner),
    ),
    max_leaves=6,
)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("2 * n + 1", 7),
        ("n / 3", 1.0),
        ("-n^2", -9),
        ("2^n^2", 512),
        ("2 ** -1", 0.5),
        ("round(L64.CMC * 3.1)", 8),
        ("round(pi, 2)", 3.14),
        ("Pore Size * Tg (°C) \N{MINUS SIGN} `lambda`", 318.0),
        ("2-propanol - 2-n", 2),
        ("Tg + 1", 81.0),
        ("ln(exp(x)) + log10(100)", 2.5),
        ("1 / (n - 3) if n != 3 else 0", 0),
        ("'wet' if s in ['water', 'brine'] else 'dry'", "wet"),
        ("1 < n ≤ 3 and not x > 1", True),
        ("count_nonzero(n, n - 3, x)", 2),
        ("s = \u2018water\u2019", True),
    ],
)
def test_value_and_type(text, expected):
    result = Expression(text, VALUES).evaluate(VALUES)
    assert (result, type(result)) == (expected, type(expected))


@PROPERTY_SETTINGS
@given(SOURCES, st.integers(-9, 9), st.floats(0.1, 9))
def test_scalar_and_array_results_match_python(source, a, b):
    try:
        expected = eval(source, {"a": a, "b": b})
        expression = Expression(source, "ab")
    except ZeroDivisionError, InputError:
        return
    assert expression.evaluate({"a": a, "b": b}) == pytest.approx(expected)
    np.testing.assert_allclose(expression.evaluate({"a": np.full(2, a), "b": np.full(2, b)}), expected)


@PROPERTY_SETTINGS
@given(SOURCES, SOURCES)
def test_linear_form_equals_margin(left, right):
    with contextlib.suppress(InputError):  # no name, or a division by zero
        constraint = Constraint(f"{left} >= {right}", "ab")
        if constraint.linear_form:
            coefficients, constant = constraint.linear_form
            values = {"a": 1.7, "b": -0.3}
            margin = constant + sum(coefficient * values[name] for name, coefficient in coefficients.items())
            assert constraint.compute_margin(values) == pytest.approx(margin, abs=1e-9)


@settings(PROPERTY_SETTINGS, max_examples=200)
@given(
    st.lists(st.sampled_from([*"ns09.,()[]'`*^-<=%_ \0é", "if", "else", "not", "in", "min(", "round("])).map("".join)
)
def test_arbitrary_text_gives_a_value_or_an_input_error(text):
    with contextlib.suppress(InputError):
        result = Expression(text, VALUES).evaluate(VALUES)
        assert isinstance(result, str) or math.isfinite(result)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("2 * pore sise", "unknown name 'pore sise'. Did you mean 'pore size'"),
        ("sqr(n)", "unknown function 'sqr'. Did you mean 'sqrt'"),
        ("2 n", "syntax"),
        ("diameter (nm)", "omit its unit"),
        ("2 * (n - 1", "unbalanced"),
        ("1,5 * n", "decimal point"),
        ("sqrt(n, 2)", "sqrt does not take 2 arguments"),
        ("9**9**9", "not a finite number"),
        ("n**9**9", "the result is inf at n = 3"),
        ("round(x, 10**9)", "decimals"),
        ("s * 10**9", "'water' is not a number"),
        ("n.__class__", "unknown name"),
        ("(n).real", "character '.'"),
        ("s[0]", "syntax"),
        ("__import__('os')", "unknown function"),
        pytest.param("-" * 500 + "n", "limit of 120 levels", id="deep"),
        pytest.param("n + " * 2000 + "n", "limit of 5,000 characters", id="long"),
        pytest.param("(0 < " * 50 + "n" + " < 1)" * 50, "nests chained comparisons", id="exponential"),
    ],
)
def test_invalid_expression_is_refused_with_its_cause(text, message):
    with pytest.raises(InputError, match=f'(?s)^In the expression ".*{message}'):
        Expression(text, VALUES).evaluate(VALUES)


def test_margin_is_signed_and_the_tightest_clause_sets_it():
    constraint = pickle.loads(pickle.dumps(Constraint("1 <= sqrt(L64.cmc) < 3", allow_unknown=True)))
    values = {"L64.cmc": np.array([0, 1, 4, 9, 25, -1])}
    assert constraint.names == {"L64.cmc"}
    assert constraint.compute_margin(values).tolist() == [-1, 0, 1, 0, -2, -np.inf]
    assert constraint.is_satisfied(values).tolist() == [False, True, True, False, False, False]
    assert [clause.compute_margin({"L64.cmc": 16}) for clause in constraint.clauses] == [3, -1]


def test_constraint_allows_for_rounding_and_combines_with_choices():
    assert Constraint("a + 0.2 <= 0.3", "a").is_satisfied({"a": 0.1})
    constraint = Constraint("not (s = 'water' and x > 100)", "sx")
    assert constraint.compute_margin({"s": np.array(["water", "oil"]), "x": 120}).tolist() == [-20, np.inf]


@pytest.mark.parametrize(("text", "message"), [("n + 1", "comparison"), ("1 < 2", "no variable"), (3, "must be text")])
def test_constraint_must_compare_a_name(text, message):
    with pytest.raises(InputError, match=message):
        Constraint(text, VALUES)


def test_templates_fill_nested_values_and_keys():
    table = {"T{{ n }}S": {"count": "{{ 20 * n }}", "box": ["{{x}}", 2]}, "label": "{{ s }}-{{ n + 1 }}", "raw": "{n}"}
    assert render_templates(table, VALUES) == {"T3S": {"count": 60, "box": [0.5, 2]}, "label": "water-4", "raw": "{n}"}
    assert find_template_names(table, VALUES) == {"n", "x", "s"}
    assert has_templates({"{{n}}": 1})
    assert not has_templates({"raw": ["{n}", 1]})


@pytest.mark.parametrize("text", ["{{ n }", "T{{ n }}S{{ x"])
def test_unclosed_placeholder_is_refused(text):
    assert has_templates(text)
    with pytest.raises(InputError, match="not closed"):
        find_template_names(text, VALUES)


def test_keys_that_evaluate_alike_are_refused():
    with pytest.raises(InputError, match="Two keys"):
        render_templates({"T3": 1, "T{{ n }}": 2}, VALUES)


def test_job_file_keeps_its_own_braces_and_bytes():
    untouched = b'int a[1][2] = {{1e3, 2}}; {{0}} {{"key": n}} {{ .Name }} {{}} \xff\xe9 '
    text = untouched + b"{{n}} {{ 2 * x }} {{pore size}}"
    assert fill_placeholders(text, VALUES) == untouched + b"3 1.0 4"
    assert get_placeholder_names(find_placeholders(text), VALUES) == {"n", "x", "pore size"}
