"""Aggregation number, critical micelle concentration, radius and shape, over one frame or many."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any, SupportsFloat

import numpy as np

from mesoloop.analysis.aggregates import AggregateFinder, Aggregates, FrameAnalysis
from mesoloop.analysis.frames import require_frames
from mesoloop.analysis.micelle_threshold import compute_micelle_threshold, compute_submicellar_fractions
from mesoloop.core.artifacts import EstimateDict, Plot
from mesoloop.core.errors import require_number
from mesoloop.core.estimate import Estimate
from mesoloop.core.figures import Figure, Plottable
from mesoloop.core.time_series import (
    MIN_INDEPENDENT_SAMPLES,
    correlation_time,
    draw_block_weights,
    equilibration,
    estimate_by_jackknife,
    mean_of,
)
from mesoloop.system.system import FloatArray, IntArray, System

SHAPE_NAMES = ("rg", "asphericity", "acylindricity", "anisotropy")
SIZE_NAMES = ("aggregation", "rg")
MIN_MICELLAR_FRACTION = 0.1
NO_MICELLES_WARNING = "no micelles: the CMC is above the concentration"
_MAX_SPANNING_FRACTION = 0.1  # of frames, for the remaining frames to represent the run
_MIN_CONTACT_Z_SCORE = 3  # of the excess of contacts over random placement
_BOOTSTRAP_RESAMPLES = 40
_RANDOM_CONTACTS_NOTE = " (random contacts, not micelles)"


@dataclass(frozen=True, repr=False)
class SizeDistribution(Plottable):
    """The number and weight fractions of the aggregates at each size, from 1 chain to the largest observed.

    `plot()` returns a Plotly figure, and `show()` displays it.
    """

    sizes: IntArray
    number: FloatArray
    weight: FloatArray
    is_random: bool = False  # the contacts do not significantly exceed those of randomly placed chains

    def __repr__(self) -> str:
        return (
            f"<SizeDistribution max_size={self.sizes[-1]}, number_average={self.sizes @ self.number:.4g}, "
            f"weight_average={self.sizes @ self.weight:.4g}, is_random={self.is_random}>"
        )

    def to_plot(self) -> Plot:
        """Return both distributions as a `Plot`."""
        title = "Aggregate size distribution" + (_RANDOM_CONTACTS_NOTE if self.is_random else "")
        fractions = {"by number": self.number, "by weight": self.weight}
        return Plot(title, "chains", "fraction", self.sizes, fractions, log="y")

    def build_figure(self) -> Figure:
        return self.to_plot().build_figure()


class MicelleAnalysis:
    """The aggregation number, critical micelle concentration (CMC), radius and shape of micelles.

    Call `add` for each frame, then `estimates`, `distribution` or `plots`. `AggregateFinder` defines an aggregate.
    Aggregates count as micelles only if the chains make significantly more contacts than they would if they were
    placed at random. Otherwise every chain counts as a unimer. In every method, `skip` is the minimum number of
    initial frames to discard.

    Args:
        topology: A system with the bead types, masses, and bonds or molecule numbers of the frames.
        core: The bead types that make contacts.
        distance: The maximum distance between two core beads in contact [length].
        contacts: The minimum number of contacts that joins two chains.
        length_unit: The factor that converts the radius of gyration, for example to nm.

    Raises:
        InputError: `core` is empty or has an unknown type, `distance` exceeds half the box, or a number is invalid.

    Example:
        >>> frame = System(20, [[1 + 0.5 * index, 1, 1] for index in range(9)] + [[9, 9, 9]], "B")
        >>> analysis = MicelleAnalysis(frame, core="B")
        >>> analysis.add(frame)
        <Aggregates count=2, unimers=1, max_size=9, spanning=0>
        >>> analysis.estimates()["aggregation"]
        Estimate(8.2)
    """

    def __init__(
        self,
        topology: System,
        core: Iterable[str] | str,
        distance: float = 1.0,
        contacts: int = 1,
        length_unit: float = 1.0,
    ) -> None:
        self._finder = AggregateFinder(topology, core, distance, contacts)
        self._length_unit = require_number("The length unit", length_unit, above=0)
        # Every series ends at the latest frame. Those that a restored checkpoint lacks start after the first frame.
        self._series: dict[str, list[float]] = {}
        self._counts: list[FloatArray] = []  # for each frame, the number of aggregates of each size
        self._percents: list[FloatArray] = []  # for each frame, the weight percent of the system at each size

    def __len__(self) -> int:
        return len(self._counts)

    def __repr__(self) -> str:
        return f"<MicelleAnalysis frames={len(self)}, chains={self.chains}>"

    def state_dict(self) -> dict[str, Any]:
        """Return the accumulated data, for a checkpoint."""
        return {
            "_series": {name: list(values) for name, values in self._series.items()},
            "_counts": list(self._counts),
            "_percents": list(self._percents),
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Replace the accumulated data with `state`, a result of `state_dict`."""
        self._series = {name: list(values) for name, values in state["_series"].items()}
        self._counts = list(state["_counts"])
        self._percents = list(state["_percents"])

    @property
    def chains(self) -> int:
        """The number of chains."""
        return self._finder.chains

    def add(self, frame: System) -> Aggregates:
        """Accumulate `frame`, which must have the beads of the topology, and return its aggregates."""
        return self.record_frame(self._finder.analyze_frame(frame))

    def record_frame(self, frame_analysis: FrameAnalysis) -> Aggregates:
        """Accumulate a result of `AggregateFinder.analyze_frame`, and return its aggregates."""
        aggregates = frame_analysis.aggregates
        sizes = aggregates.sizes
        values: dict[str, SupportsFloat] = {
            "aggregation": sizes @ sizes / sizes.sum(),
            "contact_ratio": frame_analysis.contact_ratio,
            "null_variance": frame_analysis.null_variance,
        }
        for prefix, groups in ("", aggregates), ("chain_", frame_analysis.single_chains):
            values |= {prefix + name: np.average(getattr(groups, name), weights=groups.masses) for name in SHAPE_NAMES}
        for name, value in values.items():
            self._series.setdefault(name, []).append(float(value))
        self._counts.append(np.bincount(sizes - 1).astype(float))
        self._percents.append(np.bincount(sizes - 1, aggregates.masses).astype(float) * 100 / aggregates.total_mass)
        return aggregates

    @property
    def has_contact_statistics(self) -> bool:
        """Whether any frame has contact statistics, which format 1 checkpoints can lack."""
        return "contact_ratio" in self._series

    def get_counts(self, start: int) -> FloatArray:
        """Return the (frames, sizes) numbers of contact clusters, from the frame `start` on."""
        return _stack_padded(self._counts[start:])

    def plots(self, skip: int = 0) -> list[Plot]:
        """Return plots of the size distribution and of the aggregation number in each frame."""
        distribution = self.distribution(skip)
        title = "Aggregation number time series" + (_RANDOM_CONTACTS_NOTE if distribution.is_random else "")
        return [distribution.to_plot(), Plot.from_series(title, "aggregation", self._series["aggregation"])]

    def find_start_frame(self, skip: int = 0) -> int:
        """Return the first frame of the averages: `skip`, or the end of the aggregation number's transient if later."""
        require_frames(len(self), skip)
        return max(skip, equilibration(self._series["aggregation"]))

    def distribution(self, skip: int = 0) -> SizeDistribution:
        """Return the size distribution of the contact clusters, whether or not they are micelles."""
        start = self.find_start_frame(skip)
        number = self.get_counts(start).sum(axis=0)
        weight = _stack_padded(self._percents[start:]).sum(axis=0)
        sizes = np.arange(1, len(number) + 1)
        is_random = self.has_contact_statistics and not self._is_associating(start)
        return SizeDistribution(sizes, number / number.sum(), weight / weight.sum(), is_random)

    def estimates(self, skip: int = 0) -> dict[str, Estimate]:
        """Estimate the CMC and the weight averages over all aggregates, unimers included.

        Returns:
            `cmc` [wt%], `rg` [length times `length_unit`], `aggregation` [chains], `asphericity`, `acylindricity`,
            `anisotropy` and `unimer_concentration` [wt%]. The CMC is a bound if there are no micelles or no free
            chains.

        Raises:
            InputError: No frame remains after `skip`.
        """
        start = self.find_start_frame(skip)
        aggregation_series = self._get_series("aggregation", start)
        if self._is_associating(start):
            prefix = ""
            percents = _stack_padded(self._percents[start:])
            cmc = _estimate_cmc(self.get_counts(start), percents, self.chains)
            unimers = _estimate_unimers(percents, self.chains)
            aggregation = mean_of(aggregation_series, 0)
        else:
            prefix = "chain_"
            ratio = self._get_series("contact_ratio", start).mean()
            warning = (
                f"{NO_MICELLES_WARNING}; the cores make no significant excess of contacts "
                f"({ratio:.2f} times those of randomly placed chains)"
            )
            cmc = Estimate(self._percents[start].sum(), bound="lower", warning=warning)
            unimers = mean_of(np.full_like(aggregation_series, cmc.value), 0)
            aggregation = mean_of(np.ones_like(aggregation_series), 0)
        shapes = {name: _estimate_shape(self._get_series(prefix + name, start)) for name in SHAPE_NAMES}
        rg = shapes.pop("rg") * self._length_unit
        estimates = EstimateDict(cmc=cmc, rg=rg, aggregation=aggregation, **shapes, unimer_concentration=unimers)

        change_count = np.count_nonzero(np.diff(aggregation_series))
        if aggregation.value > 1 and (change_count < MIN_INDEPENDENT_SAMPLES or cmc.bound == "upper"):
            estimates |= _apply_coalescence_errors(estimates, micelle_count=self.chains / aggregation.value)
        return estimates

    def _get_series(self, name: str, start: int) -> FloatArray:
        return np.array(self._series[name][start - len(self) :])

    def _is_associating(self, start: int) -> bool:
        """Return whether the chains make significantly more contacts than they would under random placement."""
        ratios = self._get_series("contact_ratio", start)
        independent_frame_count = len(ratios) / correlation_time(ratios) if np.ptp(ratios) else 1
        null_error = math.sqrt(self._get_series("null_variance", start).mean() / independent_frame_count)
        return bool(ratios.mean() > 1 + _MIN_CONTACT_Z_SCORE * null_error)


def bound_sizes(estimates: Mapping[str, Estimate], warning: str) -> dict[str, Estimate]:
    """Return `estimates` with the aggregation number and the radius as lower bounds, for the reason `warning`."""
    return dict(estimates) | {
        name: replace(estimates[name], bound="lower", warning=warning)
        for name in SIZE_NAMES
        if not math.isnan(estimates[name].value)
    }


def _apply_coalescence_errors(estimates: Mapping[str, Estimate], micelle_count: float) -> dict[str, Estimate]:
    """Raise the errors to those of random coalescence, for a run in which micelles change only by rare events.

    The number K of micelles that random coalescence leaves has variance K/3. The radius scales as the size^(1/3).
    """
    relative_error = (3 * micelle_count) ** -0.5
    warning = "unconverged: chain exchange is rare, so the micelle sizes may not be equilibrated"
    return {
        name: replace(estimate, error=max(estimate.error, exponent * relative_error * estimate.value), warning=warning)
        for name, exponent in (("cmc", 1), ("aggregation", 1), ("rg", 1 / 3))
        if (estimate := estimates[name]).error is not None
    }


def _stack_padded(rows: list[FloatArray]) -> FloatArray:
    table = np.zeros((len(rows), max(map(len, rows))))
    for table_row, row in zip(table, rows, strict=True):
        table_row[: len(row)] = row
    return table


def _estimate_shape(series: FloatArray) -> Estimate:
    is_spanning = np.isnan(series)
    if not is_spanning.any():
        return mean_of(series, 0)
    if is_spanning.mean() > _MAX_SPANNING_FRACTION:
        return Estimate(math.nan, warning="an aggregate spans the box, so it has no radius or shape")
    warning = f"an aggregate spans the box in {is_spanning.sum()} of {len(series)} frames, which are left out"
    return replace(mean_of(series[~is_spanning], 0), warning=warning)


def _estimate_unimers(percents: FloatArray, chain_count: int) -> Estimate:
    """Estimate the weight percent in single chains, from a (frames, sizes) table."""
    if np.count_nonzero(np.diff(percents[:, 0])) < MIN_INDEPENDENT_SAMPLES < len(percents):
        limit = max(percents[:, 0].max(), percents[0].sum() / chain_count)
        return Estimate(limit, bound="upper", warning="too few chains leave or enter a micelle to count the unimers")
    return mean_of(percents[:, 0], 0)


def _estimate_cmc(counts: FloatArray, percents: FloatArray, chain_count: int) -> Estimate:
    """Estimate the weight percent outside micelles, from (frames, sizes) tables."""
    frame_count, max_size = counts.shape
    concentration = float(percents[0].sum())

    def compute_free_fractions(mean_counts: FloatArray) -> FloatArray:
        padded_counts = np.pad(mean_counts, (0, min(max_size, chain_count - max_size)))
        return compute_submicellar_fractions(compute_micelle_threshold(padded_counts), max_size)

    free_percent = mean_of(percents @ compute_free_fractions(counts.mean(axis=0)), 0)
    if free_percent.value > (1 - MIN_MICELLAR_FRACTION) * concentration:
        return Estimate(concentration, bound="lower", warning=NO_MICELLES_WARNING)
    one_chain_percent = concentration / chain_count
    if free_percent.value < 0.999 * one_chain_percent:
        return Estimate(one_chain_percent, bound="upper", warning="no free chains: the CMC is below one chain per box")
    if free_percent.error is None:
        return free_percent

    def compute_weighted_cmc(weights: FloatArray) -> float:
        return float(weights @ percents @ compute_free_fractions(weights @ counts))

    # The threshold depends on the distribution, which can increase or reduce the error. Jackknife pseudo-values
    # propagate both effects through the time series; a block bootstrap also captures jumps of the threshold.
    # The jackknife variance is biased upwards and the bootstrap variance downwards, so the error uses their mean.
    frame_weights, error_factor = draw_block_weights(frame_count, _BOOTSTRAP_RESAMPLES)
    bootstrap_error = error_factor * np.std([compute_weighted_cmc(weights) for weights in frame_weights])
    jackknife_error = estimate_by_jackknife(compute_weighted_cmc, frame_count).error or 0
    return replace(free_percent, error=math.hypot(jackknife_error, bootstrap_error) / math.sqrt(2))
