"""The measured designs among which an answer is selected, and their measured values."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import compress

import numpy as np
from numpy.typing import NDArray

from mesoloop.core.estimate import Estimate, combine_estimates
from mesoloop.learn.replicates import group_by_design, is_noisy
from mesoloop.learn.space.space import Design, Space, make_point_keys, remove_duplicates
from mesoloop.learn.space.variables import FloatArray, Points
from mesoloop.learn.trial import Stage, Trial, select_measured_trials

type NoiseStates = Mapping[str, bool | None]  # the result of `is_noisy`, by output

_FALLBACK_DESIGN_COUNT = 200


def select_training_trials(runs: Iterable[Trial]) -> list[Trial]:
    """Return the runs from which an answer is selected."""
    return [trial for trial in runs if trial.stage not in (Stage.CONFIRMATION, Stage.PREDICTION)]


def select_fixed_trials(space: Space, trials: Iterable[Trial]) -> list[Trial]:
    """Return the trials that have the fixed values of `space`, such as its last fidelity level."""
    return [trial for trial in trials if space.fixed.items() <= trial.design.items()]


def get_noise_states(trials: Sequence[Trial], outputs: Iterable[str]) -> dict[str, bool | None]:
    return {name: is_noisy(trials, name) for name in outputs}


def combine_noise_states(states: NoiseStates) -> bool | None:
    """Return True if any output is noisy, False if none is, and None if that is undetermined."""
    return any(states.values()) or (None if None in states.values() else False)


class Measurements:
    """The measured values of one output, by point."""

    def __init__(self, space: Space, trials: Sequence[Trial], output: str) -> None:
        groups = group_by_design(select_measured_trials(trials, output))
        keys = make_point_keys(space.encode([group[0].design for group in groups]))
        self._replicates = {
            key: [trial.outputs[output] for trial in group] for key, group in zip(keys, groups, strict=True)
        }
        self._means = {key: _average_values(replicates) for key, replicates in self._replicates.items()}

    def get_values(self, points: Points) -> FloatArray:
        """Return the mean measured value at each point, or NaN."""
        return np.array([self._means.get(key, np.nan) for key in make_point_keys(points)])

    def get_exact_estimates(self, points: Points) -> list[Estimate | None]:
        """Return the first measurement at each point, which replicates of an exact output repeat, or None."""
        replicates = map(self._replicates.get, make_point_keys(points))
        return [combine_estimates(estimates[:1]) if estimates else None for estimates in replicates]


def _average_values(estimates: list[Estimate]) -> float:
    """Return the mean value, without rounding errors if all are equal."""
    first = estimates[0].value
    return first + sum(estimate.value - first for estimate in estimates) / len(estimates)


@dataclass(frozen=True)
class MeasuredDesigns:
    """Distinct designs, their points, and the number of trials of each."""

    designs: list[Design]
    points: Points
    run_counts: NDArray[np.intp]

    @classmethod
    def from_trials(cls, space: Space, trials: Sequence[Trial]) -> MeasuredDesigns:
        """Return the designs of `trials` that lie in `space`."""
        return cls._from_groups(
            space, [group for group in group_by_design(trials) if space.is_feasible(group[0].design)]
        )

    @classmethod
    def for_answer(cls, space: Space, trials: Sequence[Trial]) -> MeasuredDesigns:
        """Return `from_trials`, or if that is empty, designs that an answer can name instead.

        With fixed variables or a fidelity, those are unmeasured designs that have the fixed values.
        """
        measured = cls.from_trials(space, trials)
        if measured.designs:
            return measured
        measured = cls._from_groups(space, group_by_design(trials))
        if not space.fixed:
            return measured
        moved = space.decode(space.assign_values(measured.points, space.fixed))
        samples = space.sample(_FALLBACK_DESIGN_COUNT, np.random.default_rng(0))
        points = remove_duplicates(np.vstack([space.encode(list(filter(space.is_feasible, moved))), samples]))
        return cls(space.decode(points), points, np.zeros(len(points), int))

    @classmethod
    def _from_groups(cls, space: Space, groups: list[list[Trial]]) -> MeasuredDesigns:
        designs = [group[0].design for group in groups]
        return cls(designs, space.encode(designs), np.array([len(group) for group in groups], int))

    def select(self, mask: NDArray[np.bool]) -> MeasuredDesigns:
        return MeasuredDesigns(list(compress(self.designs, mask)), self.points[mask], self.run_counts[mask])
