"""The free energy of an aggregate as a function of its size.

At a coupling at which chains are exchanged quickly, the law of mass action gives the chemical potential mu(n) of adding
one chain to n. In a box of any number of chains, with m(n) aggregates of size n and the free volume V_f,

    <m(n + 1)> = <m(n) m(1)> exp(-mu(n)) / V_f.

The average of the product, in place of the product of the averages, is the whole correction for the finite number of
chains, and the number of micelles need not be equilibrated. The coupling scales all excess repulsions, so the
derivative of the free energy in its logarithm is the excess energy. Integration leads to the full coupling.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
from scipy.integrate import simpson

from mesoloop.analysis.micellization.shapes import fit_shape_curves
from mesoloop.analysis.micellization.size_sums import Row
from mesoloop.analysis.micellization.splines import build_spline_basis, fit_mean_curves, pad_sizes
from mesoloop.analysis.newton import fit_poisson_regression
from mesoloop.system.system import FloatArray, IntArray

_ROUGHNESS_PENALTY = 2  # of mu(n), in observations, times the square root of n: mu flattens as n grows
_MAX_EXCLUDED_FRACTION = 0.8  # of a box, by one aggregate
_MIN_SPLIT_CHAIN_COUNT = 32
_SPLIT_FRACTION = 0.75  # of the chains in a box
_ELONGATED_ANISOTROPY = 0.1
_SHAPE_ENERGY_ERROR = 0.2  # per chain of an elongated micelle [kT], from the scatter between runs of P104
_JUNCTION_ENERGY = 2  # assumed, with an error of the same size [kT]
_JUNCTION_LOG_COUPLING = 0.1  # Over a shorter integral, the junctions count in proportion.
_EXTRAPOLATION_FACTOR = 8  # of the largest size in the results to the largest simulated size


@dataclass(frozen=True)
class BoxSums:
    """A table of `Row` sums from one box, and the volume of that box."""

    table: FloatArray
    volume: float

    @property
    def chain_count(self) -> int:
        return self.table.shape[1]

    @property
    def aggregation(self) -> float:
        """The weight-average size of the aggregates other than unimers, or 1 if there are none."""
        sizes = np.arange(2, self.chain_count + 1)
        weights = sizes * self.table[Row.COUNT, 1:]
        return float(weights @ sizes / weights.sum()) if weights.any() else 1

    @property
    def is_split(self) -> bool:
        """Whether the box typically holds more than one micelle."""
        return self.chain_count >= _MIN_SPLIT_CHAIN_COUNT and self.aggregation < _SPLIT_FRACTION * self.chain_count


@dataclass(frozen=True)
class AggregateCurves:
    """Properties of an isolated aggregate. Index k is for k + 1 chains."""

    free_energies: FloatArray  # ln c(n) = n ln c(1) - G(n) in a dilute solution, with c per unit volume [kT]
    excluded_volumes: FloatArray
    shapes: dict[str, FloatArray]  # by SHAPE_NAMES
    max_finite_size: int  # of the aggregates that were observed at the full coupling and did not span the box
    free_energy_errors: FloatArray  # (causes, sizes) independent systematic errors [kT]

    def perturb_free_energies(self, rng: np.random.Generator, scale: float) -> Self:
        """Return the curves with a random draw of the systematic errors, times `scale`, added to the free energies."""
        z_scores = rng.normal(size=len(self.free_energy_errors))
        return replace(self, free_energies=self.free_energies + scale * z_scores @ self.free_energy_errors)


def fit_aggregate_curves(couplings: Sequence[float], boxes_by_coupling: Sequence[Sequence[BoxSums]]) -> AggregateCurves:
    """Return the curves at the last of the ascending `couplings`, from boxes in ascending order of size.

    The boxes at the first coupling must have counts.
    """
    size_count = _EXTRAPOLATION_FACTOR * boxes_by_coupling[-1][-1].chain_count
    sizes = np.arange(1, size_count + 1)
    totals = [np.sum([pad_sizes(box.table, size_count) for box in boxes], axis=0) for boxes in boxes_by_coupling]

    def fit_chain_means(table: FloatArray, row: Row) -> FloatArray:
        return fit_mean_curves(table[row], table[Row.MEASURED_COUNT] * sizes)

    anchor_volumes = sizes * fit_chain_means(totals[0], Row.EXCLUDED_VOLUME)
    chemical_potentials = _fit_chemical_potentials(boxes_by_coupling[0], anchor_volumes)
    free_energies = np.concatenate([[0], np.cumsum(chemical_potentials[:-1])])
    chain_energies = np.array([fit_chain_means(table, Row.EXCESS_ENERGY) for table in totals])
    free_energies += sizes * simpson(chain_energies - chain_energies[:, :1], x=np.log(couplings), axis=0)

    shape_table = totals[-1][Row.SHAPES :]
    shapes = fit_shape_curves(shape_table)
    excluded_volumes = sizes * fit_chain_means(totals[-1], Row.EXCLUDED_VOLUME)
    max_finite_size = int(sizes[shape_table[0] > 0].max(initial=1))

    log_coupling_range = np.log(couplings[-1] / couplings[0])
    junction_counts = _count_junctions(boxes_by_coupling[0][-1], sizes)
    junction_counts *= min(log_coupling_range / _JUNCTION_LOG_COUPLING, 1)
    free_energies += _JUNCTION_ENERGY * junction_counts
    # The shape of an elongated micelle relaxes more slowly than a run, so resampling misses that noise in its energy.
    elongations = np.clip(shapes["anisotropy"] / _ELONGATED_ANISOTROPY, 0, 1) * np.minimum(
        sizes / _MIN_SPLIT_CHAIN_COUNT, 1
    )
    knot_curves = build_spline_basis(shape_table[0], penalty_exponent=0)[0].T  # about one for each box
    shape_errors = _SHAPE_ENERGY_ERROR * log_coupling_range * sizes * elongations * knot_curves
    errors = np.vstack([_JUNCTION_ENERGY * junction_counts, shape_errors])
    return AggregateCurves(free_energies, excluded_volumes, shapes, max_finite_size, errors)


def _count_junctions(largest_anchor_box: BoxSums, sizes: IntArray) -> FloatArray:
    """Return the number of contacts between smaller micelles, as which the first coupling sees each size.

    A prepared micelle that splits there is seen only in that form, which has a lower free energy than the compact one.
    """
    return np.maximum(sizes / largest_anchor_box.aggregation - 1, 0) * largest_anchor_box.is_split


def _fit_chemical_potentials(boxes: Sequence[BoxSums], excluded_volumes: FloatArray) -> FloatArray:
    """Return mu(n) at every size, by Poisson regression of m(n + 1) on m(n) m(1) / V_f."""
    counts = np.zeros(len(excluded_volumes))
    exposures = np.zeros(len(excluded_volumes))
    for box in boxes:
        counts[: box.chain_count - 1] += box.table[Row.COUNT, 1:]
        exposures[: box.chain_count] += box.table[Row.PAIR_COUNT] / _compute_free_volume(box, excluded_volumes)
    basis, roughness = build_spline_basis(counts + exposures, penalty_exponent=0.5)
    if not counts.any():  # Half an event keeps the estimate finite.
        counts[0] = 0.5
    exposures += 1e-6 * counts
    initial_values = np.full(basis.shape[1], np.log(counts.sum() / exposures.sum()))
    return -basis @ fit_poisson_regression(basis, counts, exposures, _ROUGHNESS_PENALTY * roughness, initial_values)


def _compute_free_volume(box: BoxSums, excluded_volumes: FloatArray) -> float:
    """Return the volume that the other aggregates leave to one unimer, if they are placed independently."""
    counts = box.table[Row.COUNT]
    chain_count = len(counts)
    mean_counts = counts * chain_count / max(counts @ np.arange(1, chain_count + 1), 1)
    log_fractions = np.log1p(-np.clip(excluded_volumes[:chain_count] / box.volume, 0, _MAX_EXCLUDED_FRACTION))
    mean_counts[0] = box.table[Row.PAIR_COUNT, 0] / max(counts[0], 1)  # the other unimers, given that there is one
    return box.volume * float(np.exp(mean_counts @ log_fractions))
