"""The outputs of a bulk solution, and their errors."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
from scipy.special import ndtr

from mesoloop.analysis.micelle_threshold import compute_micelle_threshold, compute_submicellar_fractions
from mesoloop.analysis.micelles import (
    MIN_MICELLAR_FRACTION,
    NO_MICELLES_WARNING,
    SIZE_NAMES,
    SizeDistribution,
    bound_sizes,
)
from mesoloop.analysis.micellization.bulk import solve_log_densities
from mesoloop.analysis.micellization.free_energy import AggregateCurves
from mesoloop.core.artifacts import Plot
from mesoloop.core.estimate import Estimate
from mesoloop.core.time_series import FEW_SAMPLES_WARNING, draw_block_weights
from mesoloop.system.system import FloatArray

_MAX_EXTRAPOLATED_FRACTION = 0.4  # of the chains, in aggregates larger than any that was observed
_MIN_BOUND_PROBABILITY = 0.5  # that the distribution is extrapolated
_RESAMPLE_COUNT = 40
_MIN_CONVERGED_ROUND_COUNT = 16
# Relative errors of the hard-sphere model of the solution, which the comparison with direct counting supports.
MODEL_ERRORS = {"cmc": 0.1, "unimer_concentration": 0.1, "aggregation": 0.06, "rg": 0.02}
_MIN_VISIBLE_FRACTION = 1e-3  # of the largest weight fraction, for a size to count in the threshold and the plots
_NOMINAL_CHAIN_COUNT = 100  # The threshold is fitted to the counts of a box.


@dataclass(frozen=True)
class BulkSolution:
    """The aggregates of a bulk solution. Index k is for k + 1 chains."""

    curves: AggregateCurves
    log_densities: FloatArray
    concentration: float  # [wt%]

    @property
    def sizes(self) -> FloatArray:
        return np.arange(1.0, len(self.log_densities) + 1)

    @property
    def weight_fractions(self) -> FloatArray:
        weights = self.sizes * np.exp(self.log_densities - self.log_densities.max())
        return weights / weights.sum()

    @property
    def is_extrapolated(self) -> bool:
        """Whether much of the weight is in aggregates larger than any that was observed."""
        return bool(self.weight_fractions[self.curves.max_finite_size :].sum() > _MAX_EXTRAPOLATED_FRACTION)

    def compute_outputs(self, is_truncated: bool = False) -> dict[str, float]:
        """Return the outputs of `MicelleAnalysis.estimates`. `is_truncated` limits the sizes to the observed ones."""
        weights = self.weight_fractions
        indices = np.arange(len(weights)).clip(max=self.curves.max_finite_size - 1 if is_truncated else len(weights))
        counts = _NOMINAL_CHAIN_COUNT * weights / self.sizes
        threshold = compute_micelle_threshold(np.where(weights > _MIN_VISIBLE_FRACTION * weights.max(), counts, 0))
        return {
            "cmc": self.concentration * float(weights @ compute_submicellar_fractions(threshold, len(weights))),
            "aggregation": float(weights @ self.sizes[indices]),
            **{name: float(weights @ values[indices]) for name, values in self.curves.shapes.items()},
            "unimer_concentration": self.concentration * float(weights[0]),
        }

    def create_plots(self) -> list[Plot]:
        weights = self.weight_fractions
        size_count = min(np.flatnonzero(weights > _MIN_VISIBLE_FRACTION * weights.max())[-1] + 1, len(weights))
        numbers = weights / self.sizes
        sizes = np.arange(1, size_count + 1)
        distribution = SizeDistribution(sizes, numbers[:size_count] / numbers.sum(), weights[:size_count])
        observed_sizes = self.sizes[: self.curves.max_finite_size]
        series = {"free energy": self.curves.free_energies[: len(observed_sizes)] / observed_sizes}
        return [distribution.to_plot(), Plot("Free energy per chain", "chains", "kT", observed_sizes, series, log="x")]


def solve_bulk(curves: AggregateCurves, chain_density: float, concentration: float) -> BulkSolution:
    """Return the solution of `chain_density` chains per unit volume, which is `concentration` wt%."""
    return BulkSolution(curves, solve_log_densities(curves, chain_density), concentration)


def estimate_bulk_outputs(
    fit_curves: Callable[[FloatArray], AggregateCurves], round_count: int, chain_density: float, concentration: float
) -> dict[str, Estimate]:
    """Return the outputs of `solve_bulk`, with errors from a block bootstrap over the rounds.

    The outputs jump where rods become more stable than spheres, so their errors cannot be linearized. `fit_curves`
    takes the weights of the rounds, whose mean is 1.
    """
    round_weights, error_factor = draw_block_weights(round_count, _RESAMPLE_COUNT)
    rng = np.random.default_rng(0)
    resamples = []
    for weights in round_weights:
        curves = fit_curves(round_count * weights).perturb_free_energies(rng, 1 / error_factor)
        resamples.append(solve_bulk(curves, chain_density, concentration))

    warning = FEW_SAMPLES_WARNING if round_count < _MIN_CONVERGED_ROUND_COUNT else None
    rod_probability = np.mean([resample.is_extrapolated for resample in resamples])
    is_bound = rod_probability >= _MIN_BOUND_PROBABILITY
    outputs = [resample.compute_outputs(is_truncated=bool(is_bound)) for resample in resamples]
    estimates = {}
    for name in outputs[0]:
        logarithms = np.log(np.maximum([output[name] for output in outputs], 1e-300))
        low, median, high = np.quantile(logarithms, ndtr([-1, 0, 1]))
        value = math.exp(low if is_bound and name in SIZE_NAMES else median)
        estimates[name] = Estimate(value, value * error_factor * float(high - low) / 2, warning=warning)

    if estimates["cmc"].value > (1 - MIN_MICELLAR_FRACTION) * concentration:
        estimates["cmc"] = Estimate(concentration, bound="lower", warning=NO_MICELLES_WARNING)
    if is_bound:
        warning = (
            f"the aggregates grow past the {curves.max_finite_size} chains that were simulated, "
            "as rods or a second phase would"
        )
        estimates |= {name: replace(estimates[name], warning=warning) for name in curves.shapes}
        return bound_sizes(estimates, warning)
    return estimates
