"""A test of each cheap fidelity level that needs no surrogate: its correlation with the last level, on shared designs.

The surrogate's prior trusts a cheap level, and the best designs alone are too similar to refute that. So a level that
disagrees with the last one is compared on one very different design, and is ignored if it remains uncorrelated.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from mesoloop.learn.replicates import make_design_key
from mesoloop.learn.space.space import Design, Space
from mesoloop.learn.space.variables import FloatArray
from mesoloop.learn.trial import State, Trial, select_measured_trials

_MAX_AGREEING_DIFFERENCE = 0.4  # root mean square, in standard deviations of the cheap values
_MIN_PAIRS_FOR_CHECK = 2
_MIN_PAIRS_FOR_REJECTION = 4
_MIN_RANGE_FRACTION = 0.5  # of the cheap values, that the shared designs must span
_MIN_SQUARED_CORRELATION = 0.4


@dataclass(frozen=True)
class _Comparison:
    """One output of each trial at a cheap level, and of the same design at the last level, or NaN."""

    designs: list[Design]  # at the last level
    cheap_values: FloatArray
    last_values: FloatArray

    @property
    def pairs(self) -> FloatArray:
        """The cheap and the last-level values of the shared designs, with shape (2, designs)."""
        return np.array([self.cheap_values, self.last_values])[:, np.isfinite(self.last_values)]

    def is_disagreeing(self, min_pair_count: int) -> bool:
        cheap, last = self.pairs
        return len(cheap) >= min_pair_count and bool(
            np.mean((cheap - last) ** 2) > _MAX_AGREEING_DIFFERENCE**2 * self.cheap_values.var()
        )

    def is_uncorrelated(self) -> bool:
        if not self.is_disagreeing(_MIN_PAIRS_FOR_REJECTION):
            return False
        covariance = np.cov(self.pairs)
        return bool(covariance[0, 1] ** 2 <= _MIN_SQUARED_CORRELATION * covariance[0, 0] * covariance[1, 1])

    def list_check_designs(self) -> list[Design]:
        """Return designs that would widen too narrow a range of shared designs, the most different first."""
        if not self.is_disagreeing(_MIN_PAIRS_FOR_CHECK):
            return []
        cheap = self.pairs[0]
        min_range = _MIN_RANGE_FRACTION * np.ptp(self.cheap_values)
        if np.ptp(cheap) >= min_range:
            return []
        ranges = np.maximum(self.cheap_values - cheap.min(), cheap.max() - self.cheap_values)
        return [self.designs[index] for index in np.argsort(-ranges) if ranges[index] >= min_range]


class LevelChecks:
    """The comparison of the cheap levels of `space` with the last one, on the `outputs` of `trials`.

    Attributes:
        rejected_levels: The levels at which each output is absent, or uncorrelated with the last level.
    """

    def __init__(self, space: Space, outputs: Sequence[str], trials: Sequence[Trial]) -> None:
        self._space = space.with_target_fidelity()
        self._trials = trials
        self._comparisons: list[_Comparison] = []
        self.rejected_levels: list[Any] = []
        if not space.fidelity or space.fidelity in space.fixed:
            return
        for level in space[space.fidelity].select_levels(1)[:-1]:
            comparisons = [self._compare_level(space.fidelity, level, output) for output in outputs]
            ended_count = sum(
                trial.design[space.fidelity] == level and trial.state is not State.PENDING for trial in trials
            )
            if ended_count >= _MIN_PAIRS_FOR_REJECTION and all(
                not comparison.designs or comparison.is_uncorrelated() for comparison in comparisons
            ):
                self.rejected_levels.append(level)
            else:
                self._comparisons += comparisons

    def _compare_level(self, fidelity: str, level: Any, output: str) -> _Comparison:
        measured = select_measured_trials(self._trials, output)
        values = {make_design_key(trial.design): trial.outputs[output].value for trial in measured}
        cheap_trials = [trial for trial in measured if trial.design[fidelity] == level]
        designs = [trial.design | {fidelity: self._space.fixed[fidelity]} for trial in cheap_trials]
        return _Comparison(
            designs,
            np.array([trial.outputs[output].value for trial in cheap_trials]),
            np.array([values.get(make_design_key(design), np.nan) for design in designs]),
        )

    def propose_check(self) -> list[Design]:
        """Return one last-level design that tests a disagreeing level, if one is needed and none is pending."""
        states = {make_design_key(trial.design): trial.state for trial in self._trials} if self._comparisons else {}
        for comparison in self._comparisons:
            for design in comparison.list_check_designs():
                state = states.get(make_design_key(design))
                if state is State.PENDING:
                    return []
                if state is None and self._space.is_feasible(design):
                    return [design]
        return []
