"""Numeric and categorical variables. Each encodes its values as columns of numbers from 0 to 1."""

import math
import reprlib
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from decimal import Decimal
from functools import cached_property
from numbers import Real as Number
from typing import Any

import numpy as np
from numpy.typing import NDArray

from mesoloop.core.errors import InputError, require_integer, require_number

type Points = NDArray[np.float64]  # (designs, columns)
type FloatArray = NDArray[np.float64]
_MAX_STEP_COUNT = 1e9  # of a real variable; encoded points must tell its values apart
_STEP_TOLERANCE = 1e-6  # fraction of a step
_VALUE_FORMATTER = reprlib.Repr(maxlist=10, maxstring=60)


def _sample_stratified(count: int, rng: np.random.Generator) -> FloatArray:
    """Return one uniform number from each of `count` equal subintervals of [0, 1), in random order."""
    return (rng.permutation(count) + rng.random(count)) / count


@dataclass(frozen=True, repr=False)
class Real:
    """A real-valued design variable.

    Args:
        low: The lower bound, inclusive, in the variable's unit.
        high: The upper bound, inclusive.
        log: Whether to sample and model the variable on a logarithmic scale. `low` must then be positive.
        step: If set, the values are `low`, `low + step` and so on, up to `high`.

    Raises:
        InputError: If `low` is not below `high`, a bound is beyond ±1e150, or `step` exceeds the range.

    Example:
        >>> 0.05 in Real(0.01, 10, log=True)
        True
        >>> Real(0, 1, step=0.1).size
        11
    """

    low: float
    high: float
    log: bool = False
    step: float | None = None
    columns = 1
    MAX_MAGNITUDE = 1e150  # squared differences must not overflow

    def __post_init__(self) -> None:
        require_number("low", self.low, above=0 if self.log else -math.inf)
        if require_number("high", self.high) <= self.low:
            raise InputError(f"low ({self.low}) must be below high ({self.high}).")
        if max(-self.low, self.high) > self.MAX_MAGNITUDE:
            raise InputError(
                f"The range from {self.low:g} to {self.high:g} exceeds the limit of ±{self.MAX_MAGNITUDE:g}. "
                "Narrow it, or use a larger unit."
            )
        if self.step is not None:
            width = self.high - self.low
            step_count = width / require_number("step", self.step, above=0)
            if not 1 - _STEP_TOLERANCE <= step_count <= _MAX_STEP_COUNT:
                raise InputError(
                    f"step ({self.step}) must be from {width / _MAX_STEP_COUNT:g} to {width:g}, the width of the range."
                )

    def __repr__(self) -> str:
        step = "" if self.step is None else f", step={self.step!r}"
        return f"{type(self).__name__}(low={self.low!r}, high={self.high!r}, log={self.log}{step})"

    @property
    def spacing(self) -> float:
        """The distance between neighboring values, or 0 if the variable is continuous."""
        return self.step or 0

    @property
    def size(self) -> float:
        """The number of values."""
        return math.floor((self.high - self.low) / self.spacing + _STEP_TOLERANCE) + 1 if self.spacing else math.inf

    @property
    def max_value(self) -> float:
        """The largest value, which is below `high` if the steps do not reach it."""
        return float(self.snap_values(np.float64(self.high)))

    @cached_property
    def _decimal_count(self) -> int:
        """The number of decimals of `low` and `step`. Rounding to them makes three steps of 0.1 equal 0.3."""
        return max(-int(Decimal(str(number)).as_tuple().exponent) for number in (self.low, self.spacing))

    def snap_values(self, values: Any) -> FloatArray:
        """Return the nearest value of the variable to each of `values`."""
        if self.step:
            values = self.low + self.step * np.clip(np.round((values - self.low) / self.step), 0, self.size - 1)
            if self._decimal_count + math.log10(max(-self.low, self.high)) < 15:
                values = np.round(values, self._decimal_count) + 0.0  # adding 0.0 turns -0.0 into 0.0
        return np.clip(values, self.low, self.high)

    def describe_values(self) -> str:
        """Return the range as text."""
        step = f" in steps of {self.step:g}" if self.step else ""
        return f"{self.low:g} to {self.high:g}{step}" + (", logarithmic" if self.log else "")

    def _transform_values(self, values: Any) -> Any:
        return np.log(values) if self.log else np.asarray(values, float)

    def encode(self, values: Sequence[Any] | FloatArray) -> Points:
        """Return one column, which is 0 at `low` and 1 at `high`."""
        low, high = self._transform_values([self.low, self.high])
        return ((self._transform_values(values) - low) / (high - low))[:, None]

    def decode_array(self, points: Points) -> FloatArray:
        """Return the nearest value to each row of `points`."""
        low, high = self._transform_values([self.low, self.high])
        values = low + points[:, 0] * (high - low)
        if self.log:
            values = np.exp(values)
        elif low < 0:  # zero must stay exact, since a constraint may count nonzero values
            values = np.where(points[:, 0] == -low / (high - low), 0.0, values)
        return self.snap_values(values)

    def decode(self, points: Points) -> list[Any]:
        """Return the result of `decode_array` as a list."""
        return self.decode_array(points).tolist()

    def sample(self, count: int, rng: np.random.Generator) -> Points:
        """Return a stratified random sample of `count` points."""
        points = _sample_stratified(count, rng)[:, None]
        if self.spacing and not self.log:  # half a step beyond each end makes the ends as likely as other values
            points = (points * self.size - 0.5) * self.spacing / (self.high - self.low)
        return self.project_points(points)

    def project_points(self, points: Points) -> Points:
        """Return the nearest valid point to each of `points`."""
        return self.encode(self.decode_array(points)) if self.spacing else np.clip(points, 0, 1)

    def sample_neighbors(self, points: Points, steps: FloatArray, rng: np.random.Generator) -> Points:
        """Displace each point by a normal deviate. `steps` are the standard deviations, as fractions of the range."""
        deviations = np.maximum(steps, 0.4 / self.size)
        return self.project_points(points + (deviations * rng.normal(size=len(points)))[:, None])

    def compute_distances(self, row_points: Points, column_points: Points) -> FloatArray:
        """Return the matrix of squared differences."""
        return (row_points - column_points.T) ** 2

    def select_levels(self, count: int) -> list[Any]:
        """Return up to `count` values that are evenly spaced on the variable's scale."""
        if count >= self.size:
            return self.decode(self.encode(self.low + self.spacing * np.arange(self.size)))
        return list(dict.fromkeys(self.decode(np.linspace(0, 1, count)[:, None])))

    def find_violation(self, value: Any) -> str | None:
        """Return an error message if `value` cannot be encoded. A value outside the range can be."""
        if not isinstance(value, Number) or isinstance(value, bool) or not math.isfinite(value):
            return f"{value!r} is not a number."
        return f"{value} must be above 0, since its range is logarithmic." if self.log and value <= 0 else None

    def __contains__(self, value: Any) -> bool:
        if not isinstance(value, int | float) or not self.low <= value <= self.high:
            return False
        return not self.step or bool(abs(self.snap_values(value) - value) <= _STEP_TOLERANCE * self.step)


@dataclass(frozen=True, repr=False)
class Integer(Real):
    """An integer design variable.

    Args:
        low: The lower bound, inclusive.
        high: The upper bound, inclusive.
        log: Whether to sample and model the variable on a logarithmic scale. `low` must then be positive.
        step: If set, the values are `low`, `low + step` and so on, up to `high`.

    Raises:
        InputError: If a bound or `step` is not an integer within ±1e15, or `low` is not below `high`.

    Example:
        >>> Integer(10, 100).size
        91
    """

    MAX_MAGNITUDE = 1e15  # a float must represent every value exactly

    def __post_init__(self) -> None:
        require_integer("low", self.low)
        require_integer("high", self.high)
        if self.step is not None:
            require_integer("step", self.step)
        super().__post_init__()

    @property
    def spacing(self) -> float:
        return self.step or 1

    def snap_values(self, values: Any) -> FloatArray:
        return np.round(super().snap_values(values))

    def decode(self, points: Points) -> list[Any]:
        return self.decode_array(points).astype(int).tolist()

    def find_violation(self, value: Any) -> str | None:
        return super().find_violation(value) or (f"{value} is not a whole number." if value != round(value) else None)

    def __contains__(self, value: Any) -> bool:
        return super().__contains__(value) and value == round(value)


@dataclass(frozen=True, init=False)
class Choice:
    """A categorical design variable. Its values have no order, and are one-hot encoded.

    Args:
        values: Up to 2,000 distinct numbers or strings.

    Raises:
        InputError: If `values` is empty or too long, or has a duplicate or a value of another type.

    Example:
        >>> "water" in Choice(["water", "ethanol"])
        True
    """

    values: tuple[Any, ...]
    MAX_VALUES = 2000

    def __init__(self, values: Iterable[Any]) -> None:
        options = tuple(value.item() if isinstance(value, np.generic) else value for value in values)
        if not options or not all(isinstance(value, str | int | float) for value in options):
            raise InputError(f"A choice needs a list of numbers or strings, not {list(options)}.")
        if len(options) > self.MAX_VALUES:
            raise InputError(f"A choice of {len(options):,} values exceeds the limit of {self.MAX_VALUES:,}.")
        if len(set(options)) < len(options):
            raise InputError(f"The choice {list(options)} lists a value twice. Remove the duplicate.")
        object.__setattr__(self, "values", options)

    @property
    def columns(self) -> int:
        """The number of columns in a point."""
        return len(self.values)

    @property
    def size(self) -> float:
        """The number of values."""
        return len(self.values)

    def __repr__(self) -> str:
        return f"Choice({self.describe_values()})"

    def describe_values(self) -> str:
        """Return the first ten values as text."""
        return _VALUE_FORMATTER.repr(list(self.values))

    def _encode_one_hot(self, indices: Any) -> Points:
        return (np.reshape(indices, (-1, 1)) == np.arange(self.columns)).astype(float)

    def encode(self, values: Sequence[Any]) -> Points:
        """Return a one-hot row for each value. An unknown value gives zeros."""
        indices = {value: index for index, value in enumerate(self.values)}
        return self._encode_one_hot([indices.get(value, -1) for value in values])

    def decode(self, points: Points) -> list[Any]:
        """Return the value with the largest entry in each row of `points`."""
        return [self.values[index] for index in points.argmax(axis=1)]

    def sample(self, count: int, rng: np.random.Generator) -> Points:
        """Return a stratified random sample of `count` points."""
        return self._encode_one_hot((_sample_stratified(count, rng) * self.columns).astype(int))

    def project_points(self, points: Points) -> Points:
        """Return the nearest one-hot row to each of `points`."""
        return self._encode_one_hot(points.argmax(axis=1))

    def sample_neighbors(self, points: Points, steps: FloatArray, rng: np.random.Generator) -> Points:
        """Resample each point with a probability that grows with its entry of `steps`."""
        is_resampled = rng.random(len(points)) < np.maximum(2 * steps, 0.15)
        return np.where(is_resampled[:, None], self.sample(len(points), rng), points)

    def compute_distances(self, row_points: Points, column_points: Points) -> FloatArray:
        """Return a matrix that is 1 where the values differ, and 0 elsewhere."""
        return (row_points.argmax(axis=1)[:, None] != column_points.argmax(axis=1)).astype(float)

    def select_levels(self, count: int) -> list[Any]:
        """Return all values, regardless of `count`."""
        return list(self.values)

    def find_violation(self, value: Any) -> str | None:
        """Return an error message if `value` is not one of `values`."""
        return None if value in self else f"{value!r} is not one of {', '.join(map(str, self.values))}."

    def __contains__(self, value: Any) -> bool:
        return value in self.values


@dataclass(frozen=True, init=False, repr=False)
class Fidelity(Choice):
    """The accuracy level of an evaluation. A search may use any level, and its answer is for the last one.

    Args:
        costs: The relative cost of one evaluation at each level, with the most accurate level last.

    Raises:
        InputError: If there are fewer than two levels, a cost is not positive, or the last level is not the costliest.

    Example:
        >>> Fidelity({"low": 0.1, "high": 1}).target
        'high'
    """

    costs: tuple[float, ...]

    def __init__(self, costs: Mapping[Any, float]) -> None:
        if not isinstance(costs, Mapping) or len(costs) < 2:
            raise InputError(
                f'A fidelity needs the costs of two or more levels, such as {{"low": 0.1, "high": 1}}, not {costs!r}.'
            )
        super().__init__(costs)
        level_costs = tuple(require_number(f"The cost of {level!r}", cost, above=0) for level, cost in costs.items())
        if level_costs[-1] < max(level_costs):
            raise InputError(
                f"The answer is for the last level, {self.target!r}, but "
                f"{self.values[level_costs.index(max(level_costs))]!r} costs more. List the most accurate level last."
            )
        object.__setattr__(self, "costs", level_costs)

    @property
    def target(self) -> Any:
        """The last level, which the answer is for."""
        return self.values[-1]

    def __repr__(self) -> str:
        return f"Fidelity({dict(zip(self.values, self.costs, strict=True))})"

    def describe_values(self) -> str:
        """Return the levels and their costs as text."""
        return ", ".join(f"{level} (cost {cost:g})" for level, cost in zip(self.values, self.costs, strict=True))
