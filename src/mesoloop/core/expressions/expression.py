"""Parsed expressions and constraints."""

import copy
import functools
import math
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from mesoloop.core.errors import InputError
from mesoloop.core.expressions.parser import parse_expression
from mesoloop.core.expressions.tree import Call, LinearForm, Node, convert_to_float, is_text

_RELATIVE_TOLERANCE = 1e-12  # of the compared values, so that 0.1 + 0.2 <= 0.3 holds
_MAX_QUOTED_LENGTH = 200
_NEGATIONS = {"<": ">=", "<=": ">", ">": "<=", ">=": "<", "==": "!=", "!=": "==", "and": "or", "or": "and"}


class Expression:
    """An arithmetic expression of named values.

    Args:
        text: The expression, in Python's syntax. `^` is a power too.
        names: The valid names. They match in any letter case, and may contain any character.
        allow_unknown: Whether other names are valid too.

    Raises:
        InputError: If `text` has invalid syntax or an unknown name.

    Example:
        >>> Expression("2 * Chain length^2", ["chain length"]).evaluate({"chain length": 3})
        18
    """

    def __init__(self, text: str, names: Collection[str] = (), allow_unknown: bool = False) -> None:
        if not isinstance(text, str):
            raise InputError(f'The {type(self).__name__.lower()} {text!r} must be text, such as "x + y <= 8".')
        self.text = text.strip()
        with self._add_error_context():
            self.root = parse_expression(text, names, allow_unknown)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.text!r})"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Expression) and (self.text, self.root) == (other.text, other.root)

    def __hash__(self) -> int:
        return hash(self.text)

    @property
    def names(self) -> frozenset[str]:
        """The names that the expression uses."""
        return self.root.names

    def evaluate(self, values: Mapping[str, Any]) -> Any:
        """Return the value of the expression. Arrays in `values` broadcast, and may give NaN or infinity.

        Raises:
            InputError: If a value is missing or not a number, or a scalar result is not finite.
        """
        with self._add_error_context():
            result = self.root.evaluate(values)
            if isinstance(result, float) and not math.isfinite(result):
                assignments = ", ".join(f"{name} = {values[name]}" for name in sorted(self.names))
                raise InputError(f"the result is {result} at {assignments}")
        return result.item() if isinstance(result, np.generic) else result

    @contextmanager
    def _add_error_context(self) -> Iterator[None]:
        try:
            with np.errstate(all="ignore"):
                yield
        except InputError as error:
            quoted_text = self.text if len(self.text) <= _MAX_QUOTED_LENGTH else f"{self.text[:_MAX_QUOTED_LENGTH]}..."
            raise InputError(f'In the {type(self).__name__.lower()} "{quoted_text}": {error}.') from None


class Constraint(Expression):
    """A comparison of expressions, or several that are chained or joined by `and`, `or` and `not`.

    The arguments are those of `Expression`.

    Example:
        >>> constraint = Constraint("1 <= resin + solvent <= 8", ["resin", "solvent"])
        >>> constraint.compute_margin({"resin": np.array([2, 7]), "solvent": 3})
        array([ 3., -2.])
    """

    def __init__(self, text: str, names: Collection[str] = (), allow_unknown: bool = False) -> None:
        super().__init__(text, names, allow_unknown)
        with self._add_error_context():
            if not self.names:
                raise InputError("it uses no variable or output")
            self.root: Call = _normalize_condition(self.root, is_negated=False)

    @cached_property
    def clauses(self) -> tuple[Constraint, ...]:
        """The constraints that must all hold: one for each link of a chain and each operand of `and`."""
        if self.root.symbol != "and":
            return (self,)
        clauses: list[Constraint] = []
        for argument in self.root.arguments:
            clause = copy.copy(self)
            vars(clause).update(root=argument)
            clauses += clause.clauses
        return tuple(clauses)

    @property
    def is_equality(self) -> bool:
        """Whether the constraint is one comparison by `==`."""
        return self.root.symbol == "=="

    @property
    def linear_form(self) -> LinearForm | None:
        """The coefficients and the constant term of the margin, if it is linear. For an equality, of right - left."""
        if self.root.symbol not in ("<", "<=", "=="):
            return None
        return Call("-", self.root.arguments[::-1]).compute_linear_form()

    def compute_margin(self, values: Mapping[str, Any]) -> NDArray[np.float64]:
        """Return the signed slack: right - left for `<=`. It is negative where violated, and -inf where undefined."""
        with self._add_error_context():
            return _compute_margin(self.root, values, 0.0)

    def compute_residual(self, values: Mapping[str, Any]) -> NDArray[np.float64]:
        """Return the negative margin, or for an equality of numbers, left - right, which has no kink at zero."""
        with self._add_error_context():
            if self.is_equality:
                left, right = (argument.evaluate(values) for argument in self.root.arguments)
                if not is_text(left) and not is_text(right):
                    difference = convert_to_float(left) - convert_to_float(right)
                    return np.where(np.isnan(difference), np.inf, difference)
            return -_compute_margin(self.root, values, 0.0)

    def is_satisfied(self, values: Mapping[str, Any]) -> NDArray[np.bool]:
        """Return where the constraint holds, up to rounding errors."""
        with self._add_error_context():
            return _compute_margin(self.root, values, _RELATIVE_TOLERANCE) >= 0


def _normalize_condition(node: Node, is_negated: bool) -> Call:
    """Return the equivalent of `node`, or of its negation, without `not`, `>` and `>=`."""
    if isinstance(node, Call) and node.symbol == "not":
        return _normalize_condition(node.arguments[0], not is_negated)
    if not isinstance(node, Call) or node.symbol not in _NEGATIONS:
        raise InputError("it must be a comparison, such as x + y <= 8")
    symbol = _NEGATIONS[node.symbol] if is_negated else node.symbol
    if symbol in ("and", "or"):
        return Call(symbol, tuple(_normalize_condition(argument, is_negated) for argument in node.arguments))
    if symbol in (">", ">="):
        return Call(symbol.replace(">", "<"), node.arguments[::-1])
    return Call(symbol, node.arguments)


def _compute_margin(node: Any, values: Mapping[str, Any], tolerance: float) -> NDArray[np.float64]:
    if node.symbol in ("and", "or"):
        margins = [_compute_margin(argument, values, tolerance) for argument in node.arguments]
        return functools.reduce(np.minimum if node.symbol == "and" else np.maximum, margins)
    left, right = (argument.evaluate(values) for argument in node.arguments)
    if node.symbol in ("==", "!=") and (is_text(left) or is_text(right)):
        return np.where(node.evaluate(values), np.inf, -np.inf)  # no change of a number alters it
    left, right = convert_to_float(left), convert_to_float(right)
    difference = right - left
    allowance = tolerance * np.minimum(np.abs(left), np.abs(right)) if tolerance else 0
    if node.symbol in ("==", "!="):
        difference = np.abs(difference) * (-1 if node.symbol == "==" else 1)
    is_strict = node.symbol in ("<", "!=")
    margin = np.nextafter(difference - allowance, -np.inf) if is_strict and tolerance else difference + allowance
    return np.where(np.isnan(margin), -np.inf, margin)
