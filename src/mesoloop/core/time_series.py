"""Estimates from correlated time series: equilibration, correlation times, means and convergence."""

import math
import time
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from mesoloop.core.errors import InputError, require_number
from mesoloop.core.estimate import Estimate

MIN_INDEPENDENT_SAMPLES = 10  # for a reliable error
DRIFT_WARNING = "unconverged: it is still drifting"
FEW_SAMPLES_WARNING = "unconverged: too few independent samples, so the error bar is rough"
_BOOTSTRAP_BLOCKS = 8
_MAX_JACKKNIFE_BLOCKS = 40
_MAX_LAG_PAIRS = 7  # a longer autocorrelation tail is summed on a coarser series
_MIN_EQUILIBRATION_SAMPLES = 4
_BLOCKS_PER_HALF = 20
_MIN_AREA_RATIO = 8  # of a transient to the largest excursion in the second half of the series
_MIN_DECAYING_AREA_RATIO = 1.5  # the same, for a transient that decays
_MIN_EARLY_AREA_FRACTION = 0.65  # in the first half of an excursion that decays


def correlation_time(series: ArrayLike) -> float:
    """Return the number of samples per independent sample: 1 + 2 times the summed autocorrelation.

    The sum is Geyer's initial monotone sequence, which also detects a weak but slow tail.

    Args:
        series: Equally spaced samples, of shape (samples,).

    Returns:
        The statistical inefficiency [samples], between 1 and the length of `series`.

    Example:
        >>> series = np.repeat(np.random.default_rng(0).normal(size=5000), 4)  # each sample four times
        >>> round(correlation_time(series))
        4
    """
    return _estimate_correlation(np.asarray(series, float))[0]


def _estimate_correlation(series: NDArray[np.float64]) -> tuple[float, int]:
    """Return the correlation time and the number of lags, positive and negative, in its sum."""
    sample_count = len(series)
    if sample_count < 2 or not np.ptp(series):
        return 1.0, 1
    fft_size = 1 << (2 * sample_count - 1).bit_length()
    power = np.abs(np.fft.rfft(series - series.mean(), fft_size)) ** 2
    covariance = np.fft.irfft(power)[: sample_count - sample_count % 2]
    pair_sums = np.minimum.accumulate(covariance.reshape(-1, 2).sum(axis=1) / covariance[0])
    pair_sums = pair_sums[pair_sums > 0]
    if len(pair_sums) > _MAX_LAG_PAIRS:
        # Fast noise biases the monotone sum of a long tail downwards. Averaging adjacent samples suppresses that noise.
        coarse_series = series[sample_count % 2 :].reshape(-1, 2).mean(axis=1)
        tau, lag_count = _estimate_correlation(coarse_series)
        return float(np.clip(2 * tau * coarse_series.var() / series.var(), 1, sample_count)), 2 * lag_count
    lag_count = min(max(4 * len(pair_sums) - 1, 1), sample_count - 1)
    # Subtracting the sample mean lowers every covariance by the variance of that mean.
    mean_correction = (1 - lag_count / (2 * sample_count)) ** -2
    return float(np.clip((2 * pair_sums.sum() - 1) * mean_correction, 1, sample_count)), lag_count


def equilibration(series: ArrayLike) -> int:
    """Return the number of initial samples that belong to a transient, at most half of the series.

    The series is averaged in blocks and split into excursions: runs of blocks on one side of the second half's mean.
    Leading excursions are a transient for as long as each has a much larger area than any in the second half, or
    has a somewhat larger area and decays. An excursion that follows an ordinary one is a fluctuation, however large
    it is, and discarding it would bias the mean.

    Args:
        series: Equally spaced samples, of shape (samples,).

    Returns:
        The index of the first equilibrated sample.

    Example:
        >>> equilibration([5] * 10 + [0] * 90)
        10
    """
    values = np.asarray(series, float)
    if len(values) < _MIN_EQUILIBRATION_SAMPLES:
        return 0
    midpoint = len(values) // 2
    deviations = values - values[midpoint:].mean()
    rounding_area = len(values) * np.spacing(np.abs(values[midpoint:]).max())
    reference_area = rounding_area + max(abs(excursion.sum()) for excursion in _split_excursions(deviations[midpoint:]))
    transient_length = 0
    for excursion in _split_excursions(deviations[:midpoint]):
        area = abs(excursion.sum())
        early_area = abs(excursion[: (len(excursion) + 1) // 2].sum())
        is_decaying = early_area > _MIN_EARLY_AREA_FRACTION * area
        if area <= (_MIN_DECAYING_AREA_RATIO if is_decaying else _MIN_AREA_RATIO) * reference_area:
            break
        transient_length += len(excursion)
    return transient_length


def _split_excursions(deviations: NDArray[np.float64]) -> list[NDArray[np.float64]]:
    """Split `deviations` into runs of blocks whose sums have the same sign."""
    block_count = min(_BLOCKS_PER_HALF, len(deviations))
    block_starts = np.arange(block_count) * len(deviations) // block_count
    signs = np.sign(np.add.reduceat(deviations, block_starts))
    return np.split(deviations, block_starts[1:][np.diff(signs) != 0])


def mean_of(series: ArrayLike, start: int | None = None) -> Estimate:
    """Estimate the mean of a correlated time series.

    The error accounts for autocorrelation, for skewness and for its own uncertainty, so that ± 1.96 errors is a
    95% confidence interval.

    Args:
        series: Equally spaced samples, of shape (samples,).
        start: The index of the first sample to average. The default is `equilibration(series)`.

    Returns:
        The mean, with a warning if the series drifts or has fewer than 10 independent samples.

    Raises:
        InputError: `series` is empty, not one-dimensional or not finite.

    Example:
        >>> mean = mean_of(np.random.default_rng(0).normal(3, 1, size=10_000))
        >>> print(f"{mean:.2f}")
        3.01 ± 0.01
    """
    from scipy.special import stdtrit

    all_values = np.asarray(series, float)
    if all_values.ndim != 1 or not len(all_values) or not np.isfinite(all_values).all():
        raise InputError("A series must be a list of one or more finite numbers.")
    transient_length = equilibration(all_values)
    values = all_values[transient_length if start is None else start :]
    sample_count = len(values)
    if sample_count == 1:
        return Estimate(values[0], effective_samples=1)

    tau, lag_count = _estimate_correlation(values)
    student_factor = stdtrit(max(sample_count / lag_count, 4), 0.975) / 1.96
    # A skewed series that misses its rare excursions underestimates both its mean and its variance, so the true
    # interval is asymmetric. This factor approximates its longer side, for two-state and lognormal series.
    # The sampling variance of a Gaussian series' skewness is subtracted, so that symmetric data are hardly affected.
    squared_skewness = max(_estimate_skewness(values) ** 2 - 3 * (1 + tau) / sample_count, 0)
    mean_skewness = math.sqrt(squared_skewness * tau / sample_count)
    skewness_factor = 1 + mean_skewness + mean_skewness**2
    error = student_factor * skewness_factor * math.sqrt(values.var(ddof=1) * tau / sample_count)

    is_transient_unfinished = 0 < len(all_values) - sample_count <= transient_length == len(all_values) // 2
    warning = None
    if is_drifting(values) or (is_transient_unfinished and is_drifting(all_values)):
        warning = DRIFT_WARNING
    elif sample_count / tau < MIN_INDEPENDENT_SAMPLES or sample_count / lag_count < 3:
        warning = FEW_SAMPLES_WARNING
    return Estimate(values.mean(), float(error), sample_count / tau, warning=warning)


def _estimate_skewness(values: NDArray[np.float64]) -> float:
    """Return the skewness, with the two extreme samples winsorized so that one outlier does not determine it."""
    partitioned = np.partition(values, (1, -2))
    winsorized = np.clip(values, partitioned[1], partitioned[-2])
    if not np.ptp(winsorized):
        return 0.0
    scores = (winsorized - winsorized.mean()) / winsorized.std()
    return float(np.mean(scores * scores * scores))


def is_drifting(values: NDArray[np.float64]) -> bool:
    """Return whether the slope of a linear fit is significant, given the autocorrelation of its residuals."""
    from scipy.special import stdtrit

    if len(values) <= 3 or not np.ptp(values):
        return False
    times = np.linspace(-1, 1, len(values))
    slope = times @ (values - values.mean()) / (times @ times)
    residuals = values - slope * times
    tau, lag_count = _estimate_correlation(residuals)
    critical_value = 1.2 * stdtrit(max(len(values) / lag_count, 2), 0.998)
    return bool(slope**2 * (times @ times) > critical_value**2 * residuals.var() * tau)


def estimate_by_jackknife(statistic: Callable[[NDArray[np.float64]], float], frame_count: int) -> Estimate:
    """Estimate a smooth function of time averages. `statistic` takes the frames' weights, which sum to 1.

    The pseudo-values of consecutive blocks are treated as a time series, so the error includes their correlation.
    """
    value, pseudo_values = _compute_pseudo_values(statistic, frame_count)
    return replace(mean_of(pseudo_values, 0), value=float(value))


def estimate_logarithms_by_jackknife(
    statistic: Callable[[NDArray[np.float64]], NDArray[np.float64]], frame_count: int
) -> list[Estimate]:
    """Estimate positive functions of time averages, as `estimate_by_jackknife` does, but through their logarithms.

    A logarithm is nearly symmetric, so its error is not widened for skewness. The estimates have no warnings.
    """
    from scipy.special import stdtrit

    logarithms, pseudo_values = _compute_pseudo_values(lambda weights: np.log(statistic(weights)), frame_count)
    estimates = []
    for logarithm, series in zip(logarithms, pseudo_values.T, strict=True):
        independent_count = len(series) / correlation_time(series)
        student_factor = stdtrit(max(independent_count, 4), 0.975) / 1.96
        relative_error = student_factor * series.std(ddof=1) / math.sqrt(independent_count)
        estimates.append(Estimate(math.exp(logarithm), math.exp(logarithm) * relative_error))
    return estimates


def _compute_pseudo_values(statistic: Callable[[NDArray[np.float64]], Any], frame_count: int) -> tuple[Any, Any]:
    """Return the statistic of all frames, and its jackknife pseudo-values, less that statistic, by block."""
    value = statistic(np.full(frame_count, 1 / frame_count))
    block_count = min(_MAX_JACKKNIFE_BLOCKS, frame_count)
    if block_count == 1:
        return value, np.zeros_like([value])
    block_of_frame = np.arange(frame_count) * block_count // frame_count
    masks = (block_of_frame != block for block in range(block_count))
    return value, (block_count - 1) * (value - np.array([statistic(mask / mask.sum()) for mask in masks]))


def draw_block_weights(frame_count: int, resample_count: int) -> tuple[NDArray[np.float64], float]:
    """Return the (resamples, frames) weights of a block bootstrap, and the factor from their scatter to an error.

    Each row sums to 1. The weights are exponential and never 0, so a resample lacks no value that was observed.
    """
    block_count = min(_BOOTSTRAP_BLOCKS, frame_count)
    block_of_frame = np.arange(frame_count) * block_count // frame_count
    weights = np.random.default_rng(0).exponential(size=(resample_count, block_count))[:, block_of_frame]
    return weights / weights.sum(axis=1, keepdims=True), math.sqrt((block_count + 1) / max(block_count - 1, 1))


def run_until(
    extend: Callable[[float], Mapping[str, Estimate]],
    precision: float,
    max_seconds: float,
    outputs: Iterable[str] | None = None,
    is_sufficient: Callable[[Mapping[str, Estimate]], bool] | None = None,
) -> dict[str, Estimate]:
    """Extend a run until its outputs have no warnings and relative errors of at most `precision`.

    Args:
        extend: Called as `extend(deadline)`. It does more work, stops early if `time.monotonic()` passes `deadline`,
            and returns the estimates from all the work so far.
        precision: The largest acceptable standard error, as a fraction of the value. Bounds and NaN values are exempt.
        max_seconds: The wall-time limit [s].
        outputs: The names of the outputs that must converge. The default is all of them.
        is_sufficient: Returns whether the estimates serve their purpose although they have not converged.

    Returns:
        The last estimates. Those that are unconverged at the time limit have a warning.

    Raises:
        InputError: `precision` or `max_seconds` is not positive.

    Example:
        >>> rng, samples = np.random.default_rng(0), []
        >>> def extend(deadline):
        ...     samples.extend(rng.normal(10, 1, size=100))
        ...     return {"energy": mean_of(samples)}
        >>> run_until(extend, precision=0.005, max_seconds=60)["energy"].error <= 0.05
        True
    """
    deadline = time.monotonic() + require_number("max_seconds", max_seconds, above=0)
    require_number("precision", precision, above=0)
    names = None if outputs is None else list(outputs)
    while True:
        estimates = dict(extend(deadline))
        if is_sufficient and is_sufficient(estimates):
            return estimates
        unconverged = {
            name: estimate
            for name, estimate in estimates.items()
            if (names is None or name in names) and not _is_converged(estimate, precision)
        }
        if not unconverged or time.monotonic() >= deadline:
            timeout_warning = f"the time limit was reached before a precision of {precision * 100:g}%"
            return estimates | {
                name: replace(estimate, warning="; ".join(filter(None, [estimate.warning, timeout_warning])))
                for name, estimate in unconverged.items()
            }


def _is_converged(estimate: Estimate, precision: float) -> bool:
    if estimate.bound or math.isnan(estimate.value):
        return True
    return not estimate.warning and estimate.error is not None and estimate.error <= precision * abs(estimate.value)
