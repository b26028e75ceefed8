"""The syntax tree of an expression, and its evaluation on scalars and NumPy arrays.

All arithmetic is in double precision, so the cost of an evaluation is bounded by the size of the tree.
"""

import functools
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from numbers import Integral
from typing import Any

import numpy as np

from mesoloop.core.errors import InputError

type Node = Constant | Name | Call
type LinearForm = tuple[dict[str, float], float]  # the coefficient of each name, and the constant term

_MAX_EXACT_INTEGER = 2**53
_MAX_DECIMALS = 300


@dataclass(frozen=True)
class Function:
    """A function or an operator of the expression language.

    Attributes:
        preserves_integers: Whether integer arguments give an integer, if the result is a whole number.
        returns_integer: Whether the result of one argument is always an integer.
        accepts_text: Whether the arguments are passed without conversion to floating point.
    """

    implementation: Callable[..., Any]
    min_argument_count: int = 1
    max_argument_count: float = 1
    preserves_integers: bool = False
    returns_integer: bool = False
    accepts_text: bool = False


def _make_reduction(operation: Callable[[Any, Any], Any]) -> Function:
    return Function(lambda *arguments: functools.reduce(operation, arguments), 1, math.inf, preserves_integers=True)


def _make_operator(operation: Callable[[Any, Any], Any]) -> Function:
    return Function(operation, 2, 2, preserves_integers=True)


def _round_values(values: Any, decimals: Any = 0) -> Any:
    if np.ndim(decimals) or not abs(decimals) <= _MAX_DECIMALS:
        raise InputError(f"the decimals of round must be one number from -{_MAX_DECIMALS} to {_MAX_DECIMALS}")
    return np.round(values, int(decimals))


def _select_values(condition: Any, if_true: Any, if_false: Any) -> Any:
    if np.ndim(condition):
        return np.where(condition, if_true, if_false)
    return if_true if condition else if_false


def _compare_equal(left: Any, right: Any) -> Any:
    return np.equal(np.asarray(left, object), np.asarray(right, object))


FUNCTIONS = {
    **{
        name: Function(getattr(np, name))
        for name in "sqrt cbrt exp log log2 log10 sin cos tan asin acos atan sinh cosh tanh".split()  # noqa: SIM905
    },
    "ln": Function(np.log),
    "abs": Function(np.abs, preserves_integers=True),
    "floor": Function(np.floor, returns_integer=True),
    "ceil": Function(np.ceil, returns_integer=True),
    "int": Function(np.trunc, returns_integer=True),
    "round": Function(_round_values, 1, 2, preserves_integers=True, returns_integer=True),
    "min": _make_reduction(np.minimum),
    "max": _make_reduction(np.maximum),
    "sum": _make_reduction(np.add),
    "count_nonzero": Function(lambda *arguments: sum((value != 0) * 1 for value in arguments), 1, math.inf),
}
_OPERATORS = {
    "+": _make_reduction(np.add),
    "-": _make_operator(np.subtract),
    "*": _make_operator(np.multiply),
    "/": Function(np.divide),
    "//": _make_operator(np.floor_divide),
    "%": _make_operator(np.mod),
    "**": _make_operator(np.power),
    "<": Function(np.less),
    "<=": Function(np.less_equal),
    ">": Function(np.greater),
    ">=": Function(np.greater_equal),
    "==": Function(_compare_equal, accepts_text=True),
    "!=": Function(lambda left, right: np.logical_not(_compare_equal(left, right)), accepts_text=True),
    "and": _make_reduction(np.logical_and),
    "or": _make_reduction(np.logical_or),
    "not": Function(np.logical_not),
    "if": Function(_select_values, accepts_text=True),
}


@dataclass(frozen=True)
class Constant:
    """A number, a string or a Boolean."""

    value: Any

    @property
    def names(self) -> frozenset[str]:
        return frozenset()

    def evaluate(self, values: Mapping[str, Any]) -> Any:
        return self.value

    def compute_linear_form(self) -> LinearForm | None:
        return None if is_text(self.value) else ({}, float(self.value))


@dataclass(frozen=True)
class Name:
    """A reference to a named value."""

    name: str

    @property
    def names(self) -> frozenset[str]:
        return frozenset([self.name])

    def evaluate(self, values: Mapping[str, Any]) -> Any:
        if self.name not in values:
            raise InputError(f"'{self.name}' has no value")
        return values[self.name]

    def compute_linear_form(self) -> LinearForm | None:
        return {self.name: 1.0}, 0.0


@dataclass(frozen=True)
class Call:
    """The application of a function or an operator to `arguments`."""

    symbol: str
    arguments: tuple[Node, ...]

    @property
    def names(self) -> frozenset[str]:
        return frozenset().union(*(argument.names for argument in self.arguments))

    def evaluate(self, values: Mapping[str, Any]) -> Any:
        function = FUNCTIONS.get(self.symbol) or _OPERATORS[self.symbol]
        arguments = [argument.evaluate(values) for argument in self.arguments]
        if function.accepts_text:
            return function.implementation(*arguments)
        result = function.implementation(*map(convert_to_float, arguments))
        if isinstance(result, np.ndarray) and result.ndim:
            return result
        result = np.asarray(result).item()
        has_integer_type = (function.returns_integer and len(arguments) == 1) or (
            function.preserves_integers and all(isinstance(argument, Integral) for argument in arguments)
        )
        if has_integer_type and isinstance(result, float) and result.is_integer() and abs(result) < _MAX_EXACT_INTEGER:
            return int(result)
        return result

    def compute_linear_form(self) -> LinearForm | None:
        forms = [form for argument in self.arguments if (form := argument.compute_linear_form())]
        if len(forms) < len(self.arguments):
            return None
        match self.symbol, forms:
            case (("+" | "sum"), _):
                return _combine_linear_forms(forms, [1.0] * len(forms))
            case "-", _:
                return _combine_linear_forms(forms, [1.0, -1.0])
            case "*", [(coefficients, factor), other] if not coefficients:
                return _combine_linear_forms([other], [factor])
            case "*", [other, (coefficients, factor)] if not coefficients:
                return _combine_linear_forms([other], [factor])
            case "/", [other, (coefficients, divisor)] if not coefficients and divisor:
                return _combine_linear_forms([other], [1 / divisor])
        return None


def is_text(value: Any) -> bool:
    """Return whether `value` is a string, or an array that contains one."""
    array = np.asarray(value)
    return array.dtype.kind in "UT" or (array.dtype.kind == "O" and any(isinstance(item, str) for item in array.flat))


def convert_to_float(value: Any) -> Any:
    """Return a number or an array of numbers in double precision. Raise `InputError` for any other value."""
    if isinstance(value, np.ndarray) and value.dtype == np.float64:
        return value
    if isinstance(value, float):
        return np.float64(value)
    if value is None or isinstance(value, list | tuple | dict) or is_text(value):
        example = value.flat[0] if isinstance(value, np.ndarray) and value.size else value
        raise InputError(f"{'the text ' * is_text(example)}{str(example)[:60]!r} is not a number")
    try:
        return np.asarray(value, float)
    except TypeError, ValueError, OverflowError:
        raise InputError(f"a value of type {type(value).__name__} is not a number in double precision") from None


def _combine_linear_forms(forms: list[LinearForm], weights: list[float]) -> LinearForm:
    combined: dict[str, float] = {}
    combined_constant = 0.0
    for (coefficients, constant), weight in zip(forms, weights, strict=True):
        combined_constant += weight * constant
        for name, coefficient in coefficients.items():
            combined[name] = combined.get(name, 0.0) + weight * coefficient
    return combined, combined_constant
