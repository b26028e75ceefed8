"""Numeric variables that must add up to a total, such as the percentages of a formulation."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from mesoloop.core.errors import InputError, require_integer, require_number
from mesoloop.learn.space.constraints.clauses import Clause, CountClause, LinearClause
from mesoloop.learn.space.variables import FloatArray, Points, Real

_SUM_TOLERANCE = 0.01  # fraction of `free_total`; weighed amounts never add up exactly
_MIN_WEIGHT = 1e-12  # lets a part at its lower bound grow when no other part can


@dataclass(frozen=True)
class Mixture:
    """The constraint that `parts` add up to `total`, and that at most `max_parts` of them are not zero.

    Attributes:
        columns: The column of each part in an encoded point.
        widths: `high - low` of each part.
        free_total: `total` minus the sum of the parts' lower bounds.
        tolerance: The difference from `total` that a measured design may have.
    """

    parts: list[str]
    total: float
    max_parts: int | None
    columns: list[int]
    widths: FloatArray
    free_total: float
    tolerance: float

    @classmethod
    def from_variables(
        cls, variables: Mapping[str, Any], spans: Mapping[str, slice], total: float, max_parts: int | None
    ) -> Mixture:
        """Return the mixture of all `variables`. Raise `InputError` if they cannot add up to `total`."""
        parts = list(variables)
        if len(parts) < 2 or not all(isinstance(part, Real) and not part.log for part in variables.values()):
            raise InputError(
                f"The parts {parts} do not form a mixture. Name two or more Real or Integer variables without log."
            )
        low, high = np.array([(part.low, part.high) for part in variables.values()], float).T
        if not low.sum() < require_number("The total", total) < high.sum():
            raise InputError(
                f"The parts {' + '.join(parts)} add up to between {low.sum():g} and {high.sum():g}, "
                f"so not to {total:g}."
            )
        if max_parts is not None:
            max_parts = require_integer("max_parts", max_parts, at_least=1)
        free_total = total - low.sum()
        is_discrete = all(part.spacing for part in variables.values())
        tolerance = free_total * (1e-12 if is_discrete else _SUM_TOLERANCE * (1 + 1e-9))
        return cls(parts, total, max_parts, [spans[name].start for name in parts], high - low, free_total, tolerance)

    def list_clauses(self) -> list[Clause]:
        """Return the sum and the limit on the number of parts as clauses."""
        text = f"{' + '.join(self.parts)} = {self.total:g}"
        clauses: list[Clause] = [LinearClause(text, dict.fromkeys(self.parts, 1.0), "==", self.total, self.tolerance)]
        if self.max_parts:
            text = f"at most {self.max_parts} of {', '.join(self.parts)}"
            clauses.append(CountClause(text, frozenset(self.parts), self.max_parts))
        return clauses

    def find_violation(self, design: Mapping[str, Any]) -> str | None:
        """Return a message if the parts of `design` do not add up to `total` within the tolerance."""
        actual_total = sum(design[part] for part in self.parts)
        if abs(actual_total - self.total) <= self.tolerance:
            return None
        return f"{' + '.join(self.parts)} is {actual_total:.6g}, but the mixture's total is {self.total:g}"

    def rebalance_points(self, points: Points, is_fixed: NDArray[np.bool]) -> Points:
        """Scale the parts that are not fixed, in proportion and within their bounds, until all parts add up.

        `is_fixed` is a mask that broadcasts to `points`. Where the fixed parts make `total` unreachable, the other
        parts end at their bounds.
        """
        amounts = points[:, self.columns] * self.widths
        weights = np.maximum(amounts, _MIN_WEIGHT * self.widths)
        is_free = ~np.broadcast_to(is_fixed, points.shape)[:, self.columns]
        for _ in self.parts:  # each pass but the last saturates at least one part
            remainder = np.maximum(self.free_total - (amounts * ~is_free).sum(axis=1, keepdims=True), 0)
            free_weight = (weights * is_free).sum(axis=1, keepdims=True)
            scaled = weights * remainder / np.where(free_weight > 0, free_weight, 1)
            is_saturated = is_free & (scaled > self.widths)
            amounts = np.where(is_free, np.minimum(scaled, self.widths), amounts)
            if not is_saturated.any():
                break
            is_free &= ~is_saturated
        rebalanced = points.copy()
        rebalanced[:, self.columns] = amounts / self.widths
        return rebalanced
