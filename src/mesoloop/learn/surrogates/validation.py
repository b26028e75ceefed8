"""Cross-validation of a Gaussian process, with the hyperparameters refitted inside each fold."""

from dataclasses import dataclass

import numpy as np
from scipy import linalg

from mesoloop.learn.space.variables import FloatArray
from mesoloop.learn.surrogates.gaussian_process import GaussianProcess, Indices, compute_outlier_weights

MIN_PREDICTIVE_R2 = 0.3
MIN_DESIGN_COUNT = 3
MAX_HELD_OUT_DESIGNS = 200  # no further fold is fitted once this many designs have been held out
FOLD_COUNT = 8
Z_95 = 1.96


@dataclass(frozen=True)
class Validation:
    """The accuracy with which each trial is predicted by a fit that excludes its design. Bounds are not scored.

    Attributes:
        r2: The cross-validated R2 on `scale`; 0 is no better than the mean. NaN if there are too few values.
        relative_error: The norm of the residuals over the norm of the values, in the output's units.
        coverage: The fraction of the trials inside the 95% intervals of their folds, before calibration.
        scale: The scale that the surrogate is fitted on: "linear", "log" or "shifted log".
    """

    r2: float
    relative_error: float
    coverage: float
    scale: str = "linear"

    @property
    def is_predictive(self) -> bool:
        return self.r2 > MIN_PREDICTIVE_R2

    def format_r2(self) -> str:
        return "too few values" if np.isnan(self.r2) else f"{self.r2:.2f} ({self.scale} scale)"


def describe_validation_failures(validation: dict[str, Validation]) -> list[str]:
    """Return a clause for each reason to distrust surrogates, with the outputs that it concerns."""
    untested = [name for name, score in validation.items() if np.isnan(score.r2)]
    inaccurate = [name for name, score in validation.items() if not score.is_predictive and name not in untested]
    faults = {"predicts left-out trials poorly": inaccurate, "has too few distinct values to be tested": untested}
    return [f"surrogate for {', '.join(names)} {fault}" for fault, names in faults.items() if names]


@dataclass(frozen=True)
class HeldOutPredictions:
    """One entry for each uncensored row that was held out, on the latent scale of the full fit."""

    rows: Indices
    residuals: FloatArray
    variances: FloatArray  # of the noise-free process
    noise: FloatArray

    @property
    def weights(self) -> FloatArray:
        """The weight of each row in a mean square."""
        return compute_outlier_weights(self.noise)


@dataclass(frozen=True)
class Fold:
    """The uncensored rows that are held out, the rows that remain, and the hyperparameters fitted to the latter."""

    test_rows: Indices
    training_rows: Indices
    theta: FloatArray


def split_folds(process: GaussianProcess, fold_count: int) -> list[Fold]:
    """Return random folds with the full fit's hyperparameters; none if the data are too few to be scored.

    Replicates share a fold, since each would otherwise predict the others. Cheap fidelity levels are never held out.
    """
    designs = process.observations.get_design_indices()
    is_scored = process.is_scored
    if len(np.unique(designs[is_scored])) < MIN_DESIGN_COUNT or not np.ptp(process.targets[is_scored]):
        return []
    is_last = process.kernel.levels.is_last(process.points)
    last_designs = np.unique(designs[is_last], return_inverse=True)[1]
    labels = np.full(len(designs), -1)
    labels[is_last] = np.random.default_rng(0).permutation(last_designs.max() + 1)[last_designs] % fold_count
    return [
        Fold(np.flatnonzero((labels == label) & is_scored), np.flatnonzero(labels != label), process.theta)
        for label in np.unique(labels[is_scored])
    ]


def refit_folds(process: GaussianProcess, fold_count: int) -> tuple[list[Fold], HeldOutPredictions | None]:
    """Fit a new process, from the prior, to the training rows of each fold, and predict the fold's test rows."""
    designs = process.observations.get_design_indices()
    # No fold can predict an outlying stated error, which would then pass for a fault of the model.
    is_outlier = compute_outlier_weights(process.stated_variances * (process.observations.errors > 0)) < 1
    outlying_noise = process.stated_variances * is_outlier
    folds = []
    columns = []
    held_out_count = 0
    for fold in split_folds(process, fold_count):
        training = process.observations.select_rows(fold.training_rows)
        refitted = GaussianProcess(training, process.kernel, process.transform, default_unit=process.unit)
        points = process.points[fold.test_rows]
        mean, variance = refitted.predict_latent(points)
        unit_ratio = refitted.unit / process.unit
        residuals = (
            process.targets[fold.test_rows] - (refitted.offset - process.offset) / process.unit - unit_ratio * mean
        )
        noise = np.maximum(unit_ratio**2 * refitted.predict_noise(points), outlying_noise[fold.test_rows])
        columns.append((fold.test_rows, residuals, unit_ratio**2 * variance, noise))
        folds.append(Fold(fold.test_rows, fold.training_rows, refitted.theta))
        held_out_count += len(np.unique(designs[fold.test_rows]))
        if held_out_count >= MAX_HELD_OUT_DESIGNS:
            break
    return folds, HeldOutPredictions(*map(np.concatenate, zip(*columns, strict=True))) if folds else None


def predict_folds_without_refit(process: GaussianProcess, fold_count: int) -> HeldOutPredictions | None:
    """Predict each fold at the full fit's hyperparameters, in closed form. The result is optimistic."""
    folds = split_folds(process, fold_count)
    if not folds:
        return None
    groups = [np.delete(np.arange(len(process.targets)), fold.training_rows) for fold in folds]
    residuals, variances = process.compute_held_out_residuals(groups)
    rows = np.concatenate(groups)
    noise = process.stated_variances[rows] + process.inferred_noise
    is_scored = process.is_scored[rows]
    return HeldOutPredictions(rows[is_scored], residuals[is_scored], (variances - noise)[is_scored], noise[is_scored])


def score_predictions(process: GaussianProcess, held_out: HeldOutPredictions | None) -> Validation:
    """Return the scores of the `held_out` predictions. They are NaN if there are none, or all values are equal."""
    if held_out is None or not np.ptp(targets := process.targets[held_out.rows]):
        return Validation(np.nan, np.nan, np.nan, process.transform.name)
    values = process.observations.values[held_out.rows]
    predicted = process.to_output(targets - held_out.residuals)
    mean_square = np.average(held_out.residuals**2, weights=held_out.weights)
    return Validation(
        r2=float(1 - mean_square / _compute_reference_variance(process, targets, held_out.weights)),
        relative_error=float(np.linalg.norm(predicted - values) / np.linalg.norm(values)),
        coverage=float(np.mean(held_out.residuals**2 < Z_95**2 * (held_out.variances + held_out.noise))),
        scale=process.transform.name,
    )


def _compute_reference_variance(
    process: GaussianProcess, targets: FloatArray, weights: FloatArray | None = None
) -> float:
    """Return the denominator of R2 for the held-out `targets`.

    With fidelity levels, only the best designs reach the last one, so their variance understates that of the output.
    """
    variance = float(np.cov(targets, aweights=weights, ddof=0))
    return max(variance, process.targets.var() if process.kernel.levels.count > 1 else 0)


def compute_leave_one_out_error(process: GaussianProcess, folds: list[Fold]) -> float:
    """Return the relative error when each design is predicted from all others, at its fold's hyperparameters.

    Without `folds`, the hyperparameters are those of the full fit. A design's cheap fidelity levels are left out too.
    """
    designs = np.unique(process.kernel.levels.move_to_last(process.points), axis=0, return_inverse=True)[1]
    is_scored = process.is_scored
    fits = [(process.replace_hyperparameters(fold.theta), fold.test_rows) for fold in folds]
    values = []
    predicted = []
    for refitted, test_rows in fits or [(process, np.arange(len(designs)))]:
        groups = [np.flatnonzero(designs == design) for design in np.unique(designs[test_rows])]
        rows = np.concatenate(groups)
        means = process.targets[rows] - refitted.compute_held_out_residuals(groups)[0]
        values.append(process.observations.values[rows][is_scored[rows]])
        predicted.append(process.to_output(means[is_scored[rows]]))
    return compute_relative_rms_error(np.concatenate(values), np.concatenate(predicted))


def compute_learning_curve(process: GaussianProcess, folds: list[Fold], sizes: Indices) -> FloatArray:
    """Return the cross-validated R2 when each fold is conditioned on only its first `sizes` training rows."""
    residuals = []
    for fold in folds:
        covariance = process.compute_observation_covariance(fold.theta)
        training, test = fold.training_rows, fold.test_rows
        factor = linalg.cholesky(covariance[np.ix_(training, training)], lower=True)
        columns = np.column_stack([process.targets[training], covariance[np.ix_(training, test)]])
        whitened = linalg.solve_triangular(factor, columns, lower=True)
        predictions = np.cumsum(whitened[:, :1] * whitened[:, 1:], axis=0)  # row k is conditioned on k + 1 rows
        residuals.append(process.targets[test, None] - predictions[np.minimum(sizes, len(training)) - 1].T)
    targets = process.targets[np.concatenate([fold.test_rows for fold in folds])]
    return 1 - np.mean(np.vstack(residuals) ** 2, axis=0) / _compute_reference_variance(process, targets)


def compute_relative_rms_error(values: FloatArray, predicted: FloatArray) -> float:
    """Return the root mean square of residual / value. If `values` reach zero, divide by their deviation instead."""
    if not len(values):
        return np.nan
    scales = values if (values > 0).all() or (values < 0).all() else values.std() or 1.0
    return float(np.sqrt(np.mean(((predicted - values) / scales) ** 2)))
