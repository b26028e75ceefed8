"""The fidelity levels of points, and the affine maps that bring each level's values to the scale of the last level."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from mesoloop.learn.space.space import Space, make_point_keys
from mesoloop.learn.space.variables import FloatArray, Points

_MIN_UNPAIRED_COUNT = 5  # values of each level, to compare their spreads when they share no designs


@dataclass(frozen=True)
class Levels:
    """The fidelity levels, which are one-hot encoded in the columns `span`. The default is a single level.

    The tasks of related campaigns are levels too. The current one counts as the last, and is in the column `last_index`
    of `span`.
    """

    span: slice | None = None
    last_index: int = -1

    @classmethod
    def from_space(cls, space: Space) -> Levels:
        """Return the levels among which a search of `space` chooses: a single one if the fidelity is fixed."""
        return cls(space.spans[space.fidelity] if space.fidelity and space.fidelity not in space.fixed else None)

    @property
    def count(self) -> int:
        return self.span.stop - self.span.start if self.span else 1

    def get_indices(self, points: Points) -> NDArray[np.intp]:
        """Return the index of each point's level."""
        if not self.span:
            return np.zeros(len(points), np.intp)
        return (points[:, self.span].argmax(axis=1) - self.last_index - 1) % self.count

    def is_last(self, points: Points) -> NDArray[np.bool]:
        """Return whether each point is at the last level."""
        return self.get_indices(points) == self.count - 1

    def move_to_last(self, points: Points) -> Points:
        """Return the same designs at the last level."""
        if not self.span:
            return points
        moved = points.copy()
        moved[:, self.span] = np.eye(self.count)[self.last_index]
        return moved

    def fit_alignment(self, points: Points, values: FloatArray) -> tuple[FloatArray, FloatArray]:
        """Return a scale and a shift for each level, so that `scale * value + shift` is comparable to the last level.

        The alignment is coarse. It lets one set of priors serve levels with any offset or unit, and the kernel fits
        the remaining differences.
        """
        scales = np.ones(self.count)
        shifts = np.zeros(self.count)
        is_last = self.is_last(points)
        if is_last.all() or not is_last.any():
            return scales, shifts
        keys = np.array(make_point_keys(self.move_to_last(points)), object)
        last_values = dict(zip(keys[is_last], values[is_last], strict=True))
        indices = self.get_indices(points)
        for index in np.unique(indices[~is_last]):
            unpaired = values[indices == index], values[is_last]
            rows = [row for row in np.flatnonzero(indices == index) if keys[row] in last_values]
            paired = values[rows], np.array([last_values[key] for key in keys[rows]])
            if len(rows) > 1:
                # Promoting the best designs biases the two ratios in opposite directions.
                scales[index] = np.median([1, _compute_spread_ratio(*paired), _compute_spread_ratio(*unpaired)])
            elif min(map(len, unpaired)) >= _MIN_UNPAIRED_COUNT:
                ratio = _compute_spread_ratio(*unpaired)
                scales[index] = ratio if abs(np.log10(ratio)) > 1 else 1  # sampling alone explains a smaller one
            cheap, last = paired if rows else unpaired
            shifts[index] = last.mean() - scales[index] * cheap.mean()
        return scales, shifts


def _compute_spread_ratio(cheap_values: FloatArray, last_values: FloatArray) -> float:
    """Return the ratio of the standard deviations, last over cheap, or 1 if either is 0."""
    return float(last_values.std() / cheap_values.std()) if np.ptp(cheap_values) and np.ptp(last_values) else 1.0
