"""The posterior of a goal: a surrogate for each output, and samples of the optimum's location."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Literal

import moocore
import numpy as np
from numpy.typing import NDArray
from scipy import linalg, special

from mesoloop.core.estimate import Estimate
from mesoloop.learn.objectives.feasibility import FeasibilityModel, LatentPredictions
from mesoloop.learn.objectives.goals import Objective, compute_trial_penalty, get_signs
from mesoloop.learn.objectives.measured import MeasuredDesigns, Measurements, NoiseStates, get_noise_states
from mesoloop.learn.replicates import select_informative_trials
from mesoloop.learn.space.space import Space
from mesoloop.learn.space.variables import FloatArray, Points
from mesoloop.learn.surrogates.composite import FORMS, CompositeKernel
from mesoloop.learn.surrogates.kernel import Kernel, create_kernel
from mesoloop.learn.surrogates.surrogate import Surrogate
from mesoloop.learn.surrogates.transforms import Transform
from mesoloop.learn.surrogates.validation import Validation
from mesoloop.learn.trial import State, Trial, select_measured_trials

MIN_TRIALS = 2  # with a value for each output
MAX_FITTED_TRIALS = 1000
_CANDIDATE_COUNT = 400
_MIN_REFINEMENT_ROUNDS = 3
_MAX_REFINEMENT_ROUNDS = 14
_MIN_DISTINCT_OPTIMA = 25
_MAX_COMPOSITE_COLUMNS = 20
_LOG_LIKELIHOOD_TOLERANCE = 3.0  # kernels within it of the best count as equally likely
_QUADRATURE_NODES, _QUADRATURE_WEIGHTS = np.polynomial.hermite_e.hermegauss(7)


def can_fit(goal: Objective, trials: Sequence[Trial], min_count: int = MIN_TRIALS) -> bool:
    """Return whether each required output of `goal` has `min_count` or more measured values."""
    return all(len(select_measured_trials(trials, output)) >= min_count for output in goal.required_outputs)


def _is_successful(goal: Objective, trial: Trial) -> bool:
    """Return whether `trial` is done and has no NaN output. An absent output was not measured, and is no failure."""
    return trial.state is State.DONE and all(
        select_measured_trials([trial], name) for name in goal.required_outputs if name in trial.outputs
    )


def _subsample_trials(space: Space, goal: Objective, trials: list[Trial]) -> list[Trial]:
    """Keep MAX_FITTED_TRIALS, since a fit's cost is cubic: half nearest the best designs, half spread over the rest.

    Selection is by distance, since selection by value would favor trials with favorable noise.
    """
    if len(trials) <= MAX_FITTED_TRIALS:
        return trials
    best_indices = _find_best_trials(goal, trials)
    if not len(best_indices):
        return [trials[index] for index in np.linspace(0, len(trials) - 1, MAX_FITTED_TRIALS).astype(int)]
    points = space.encode([trial.design for trial in trials])
    order = np.argsort(space.compute_distances(points, points[best_indices]).min(axis=1), kind="stable")
    half_count = MAX_FITTED_TRIALS // 2
    distant_indices = order[np.linspace(half_count, len(order) - 1, half_count).astype(int)]
    return [trials[index] for index in sorted([*order[:half_count], *distant_indices])]


def _find_best_trials(goal: Objective, trials: list[Trial]) -> NDArray[np.intp]:
    """Return the indices of the trials with the lowest penalties or on the measured Pareto front; none for Learn."""
    penalties = np.array([compute_trial_penalty(goal, trial) for trial in trials])
    if goal.ranks_designs:
        return np.argsort(penalties)[:10]
    indices = np.flatnonzero(np.isfinite(penalties))
    signs = get_signs(goal)
    if not signs or not len(indices):
        return indices[:0]
    values = [[sign * trials[index].outputs[name].value for name, sign in signs.items()] for index in indices]
    return indices[moocore.is_nondominated(values)][: MAX_FITTED_TRIALS // 4]


def _select_kernel(space: Space, default: Surrogate, estimates: list[Estimate]) -> tuple[str, Surrogate]:
    """Select a kernel as in the telechelic paper, and return its name and the surrogate fitted with it.

    Each hyperparameter costs one unit of log likelihood. Among the kernels that are then about as likely as the best,
    the one with the smallest leave-one-out error is selected.
    """
    kernels: dict[str, Kernel] = {"RBF": create_kernel(space, "rbf")}
    if not space.sequences and not space.fidelity and space.columns <= _MAX_COMPOSITE_COLUMNS:
        kernels |= {form: CompositeKernel(form, space.columns) for form in FORMS}
    transform: Transform = "log" if default.is_logarithmic else "identity"
    surrogates = {"Matern": default}
    for name, kernel in kernels.items():
        surrogates[name] = Surrogate(default.points, estimates, transform, kernel, exact=default.is_exact)
    scores = {name: surrogate.likelihood - len(surrogate.kernel.prior_mean) for name, surrogate in surrogates.items()}
    likely_names = [name for name in scores if scores[name] >= max(scores.values()) - _LOG_LIKELIHOOD_TOLERANCE]
    best_name = min(likely_names, key=lambda name: surrogates[name].compute_leave_one_out_error())
    return best_name, surrogates[best_name]


def factorize_covariance(covariance: FloatArray) -> FloatArray:
    """Return R with R R^T = `covariance` by pivoted Cholesky, since the covariance of nearby points is singular."""
    factor, pivots, rank, _ = linalg.lapack.dpstrf(covariance, lower=True)
    return np.tril(factor)[np.argsort(pivots), :rank]


@dataclass(frozen=True)
class Draws:
    """Functions drawn from the posterior on a set of candidate points, and the optimum of each.

    Attributes:
        outputs: The drawn values by output name, with shape (draws, candidates).
        best_indices: The index of each draw's best candidate.
    """

    candidates: Points
    outputs: dict[str, FloatArray]
    best_indices: NDArray[np.intp]

    @property
    def optima(self) -> Points:
        return self.candidates[self.best_indices]


@dataclass(frozen=True)
class Region:
    """A subset of a space: some of its `points`, and a function that returns a membership mask for any points."""

    points: Points
    contains: Callable[[Points], NDArray[np.bool]]


class Posterior:
    """Surrogates for the required outputs of `goal`, fitted to the `trials` that have ended.

    The attribute `space` is at the last fidelity level, but the surrogates learn from the trials at all levels.

    Args:
        shape: The kernel. With "best", one is selected for each output and named in `kernels`.
        positive: Whether to fit the logarithm of every output.
        noise_states: Whether some outputs are noisy, if runs that are not in `trials` have shown it.
    """

    def __init__(
        self,
        space: Space,
        goal: Objective,
        trials: Sequence[Trial],
        shape: Literal["matern", "rbf", "best"] = "matern",
        positive: bool = False,
        noise_states: NoiseStates | None = None,
    ) -> None:
        self.space = space.with_target_fidelity()
        self.goal = goal.resolve(trials)
        self._ended_trials = [trial for trial in trials if trial.state is not State.PENDING]
        self.trials = _subsample_trials(space, self.goal, self._ended_trials)
        self.evaluated_points = space.encode([trial.design for trial in self.trials])
        self.noise_states = get_noise_states(self.trials, goal.required_outputs) | dict(noise_states or {})
        self.kernel = create_kernel(space, "rbf" if shape == "rbf" else "matern")
        self.surrogates: dict[str, Surrogate] = {}
        self.kernels: dict[str, str] = {}
        for name in goal.required_outputs:
            self._fit_surrogate(name, positive, select_kernel=shape == "best")
        self.feasibility = FeasibilityModel(self.space, goal, self.surrogates, self._ended_trials, self.noise_states)
        labels = [Estimate(1 if _is_successful(goal, trial) else -1) for trial in self.trials]
        has_failures = len(set(labels)) > 1
        self._success_surrogate = (
            Surrogate(self.evaluated_points, labels, "identity", self.kernel) if has_failures else None
        )

    def _fit_surrogate(self, output: str, positive: bool, select_kernel: bool) -> None:
        trials = select_informative_trials(self.trials, output)
        points = self.space.encode([trial.design for trial in trials])
        estimates = [trial.outputs[output] for trial in trials]
        target = self.goal.get_target(output)
        has_log_target = target is not None and target.log and min(estimate.value for estimate in estimates) > 0
        transform: Transform = "log" if has_log_target or positive else "auto"
        is_exact = self.noise_states[output] is False
        surrogate = Surrogate(points, estimates, transform, self.kernel, self.goal.get_sign(output), exact=is_exact)
        if select_kernel:
            self.kernels[output], surrogate = _select_kernel(self.space, surrogate, estimates)
        self.surrogates[output] = surrogate

    @cached_property
    def measured(self) -> MeasuredDesigns:
        """The designs in `space` that have a successful trial. Imported data may lie outside it."""
        return MeasuredDesigns.from_trials(self.space, self.successful_trials)

    @property
    def successful_trials(self) -> list[Trial]:
        """The trials that are done and have no NaN output, including those that the surrogates omit."""
        return [trial for trial in self._ended_trials if _is_successful(self.goal, trial)]

    @cached_property
    def measurements(self) -> dict[str, Measurements]:
        """The measured values by output, including those that the surrogates omit."""
        return {name: Measurements(self.space, self._ended_trials, name) for name in self.surrogates}

    @cached_property
    def _evaluated_points_in_space(self) -> Points:
        return MeasuredDesigns.from_trials(self.space, self.trials).points

    def cross_validate(self) -> dict[str, Validation]:
        """Return the cross-validated accuracy of each output's surrogate."""
        return {name: surrogate.cross_validate() for name, surrogate in self.surrogates.items()}

    def predict_outputs(self, point: Points) -> dict[str, Estimate]:
        """Return each output's median and standard error at one point, which has shape (1, columns)."""
        return {name: Estimate(*np.ravel(surrogate.predict(point))) for name, surrogate in self.surrogates.items()}

    def get_exact_outputs(self, point: Points) -> dict[str, Estimate]:
        """Return the measurements at one point of the outputs that are known to be free of noise."""
        names = [name for name, is_noisy in self.noise_states.items() if is_noisy is False]
        estimates = {name: self.measurements[name].get_exact_estimates(point)[0] for name in names}
        return {name: estimate for name, estimate in estimates.items() if estimate}

    def predict_medians(self, points: Points) -> dict[str, FloatArray]:
        """Return each output's median, which costs much less than its error."""
        return {name: surrogate.predict_median(points) for name, surrogate in self.surrogates.items()}

    def estimate_objectives(self, points: Points, latent: bool = False) -> FloatArray:
        """Return the outputs to minimize and the negatives of those to maximize, with shape (points, objectives).

        A value is the measured one if there is one and the output is not noisy, and else the surrogate's median.
        """
        columns = []
        for name, sign in get_signs(self.goal).items():
            surrogate = self.surrogates[name]
            values = surrogate.predict_latent_mean(points) if latent else surrogate.predict_median(points)
            if not self.noise_states[name]:
                measured = self.measurements[name].get_values(points)
                with np.errstate(invalid="ignore"):  # a value that the surrogate omits may be outside its transform
                    measured = surrogate.to_latent(measured) if latent else measured
                values = np.where(np.isfinite(measured), measured, values)
            columns.append(sign * values)
        return np.column_stack(columns)

    def predict_success(self, points: Points) -> FloatArray:
        """Return the probability that a trial at each point gives all outputs."""
        if self._success_surrogate is None:
            return np.ones(len(points))
        mean, error = self._success_surrogate.predict_plug_in(points)
        return special.ndtr(mean / np.hypot(error, 0.2))

    def predict_feasibility(self, points: Points) -> FloatArray:
        """Return the probability that each point satisfies the goal's constraints on outputs, without calibration."""
        return np.exp(self.feasibility.predict_log_probability(points))

    def compute_log_success_weight(self, points: Points, latents: LatentPredictions | None = None) -> FloatArray:
        """Return the term that accounts for the risk of failure and of infeasibility in a log acquisition value.

        `latents` replaces the surrogates' predictions of the constrained outputs.
        """
        probability = self.predict_success(points)
        log_feasibility = self.feasibility.predict_log_probability(points, latents)
        return 4 * np.log(probability + 1e-12) - 1e9 * (probability < 0.7) + log_feasibility

    def compute_expected_penalty(self, points: Points) -> FloatArray:
        """Return the posterior mean of the penalty, or infinity where a trial would probably fail."""
        nodes = {}
        for name in self.goal.outputs:
            surrogate = self.surrogates[name]
            mean, variance = surrogate.predict_latent(points)
            nodes[name] = surrogate.to_output(mean + np.sqrt(variance) * _QUADRATURE_NODES[:, None])
        # A penalty is a sum over outputs, so all outputs can share one set of quadrature nodes.
        penalties = _QUADRATURE_WEIGHTS @ self.goal.penalty(nodes) / _QUADRATURE_WEIGHTS.sum()
        return self._mask_failures(penalties, points)

    def compute_median_penalty(self, points: Points) -> FloatArray:
        """Return the penalty of the median outputs, or infinity where a trial would probably fail or be infeasible."""
        penalties = self.goal.penalty(
            {name: self.surrogates[name].predict_median(points) for name in self.goal.outputs}
        )
        return self._mask_failures(np.where(self.feasibility.are_medians_feasible(points), penalties, np.inf), points)

    def _mask_failures(self, penalties: FloatArray, points: Points) -> FloatArray:
        return np.where(self.predict_success(points) >= 0.5, penalties, np.inf)

    def sample_candidates(self, count: int, rng: np.random.Generator) -> Points:
        """Return the feasible evaluated points, followed by `count` random points, some of them on the bounds."""
        space = self.space
        points = space.sample(count, rng)
        points[:, space.continuous] = np.clip(0.5 + 1.1 * (points[:, space.continuous] - 0.5), 0, 1)
        return np.vstack([self._evaluated_points_in_space, space.project_points(points)])

    def sample_optima(
        self, count: int, rng: np.random.Generator, region: Region | None = None, calibrate_at: Points | None = None
    ) -> Draws:
        """Thompson-sample `count` optima within `region`, refining the candidates around earlier rounds' optima.

        The point `calibrate_at` is for reported intervals. Each drawn function then gets a random offset that raises
        its variance there to the calibrated one, and refinement continues until it resolves the optima's spread.
        """
        offset_errors = {} if calibrate_at is None else self._compute_offset_errors(calibrate_at)
        space = self.space
        coarse = self.sample_candidates(4 * _CANDIDATE_COUNT, rng)
        if region:
            coarse = np.vstack([region.points, coarse[region.contains(coarse)]])
        promising = coarse[np.argsort(self.compute_median_penalty(coarse))[: _CANDIDATE_COUNT // 4]]
        candidates = np.vstack([promising, coarse[-_CANDIDATE_COUNT:]])
        spacing = min(_CANDIDATE_COUNT ** (-1 / len(space)), 0.5)
        max_round_count = _MAX_REFINEMENT_ROUNDS if offset_errors and space.continuous else _MIN_REFINEMENT_ROUNDS
        for round_index in range(max_round_count):
            optima = self._draw_on_candidates(candidates, _CANDIDATE_COUNT // 2, offset_errors, rng).optima
            if round_index >= _MIN_REFINEMENT_ROUNDS and len(np.unique(optima, axis=0)) >= _MIN_DISTINCT_OPTIMA:
                break
            parents = optima[rng.integers(len(optima), size=_CANDIDATE_COUNT * 3 // 4)]
            steps = spacing * 0.4**round_index * np.exp(rng.uniform(-2, 0.5, (len(parents), 1)))
            deviations = [
                0 if name in space.sequences else optima[:, span].std(axis=0).mean()
                for name, span in space.spans.items()
            ]
            children = space.near(parents, steps + 0.25 * np.array(deviations), rng)
            if region:
                children = children[region.contains(children)]
            candidates = np.vstack([optima, children, coarse[-_CANDIDATE_COUNT // 8 :]])
        return self._draw_on_candidates(candidates, count, offset_errors, rng)

    def _compute_offset_errors(self, point: Points) -> dict[str, float]:
        """Return the latent standard error that calibration adds in quadrature at `point`, by output."""
        errors = {}
        for name, surrogate in self.surrogates.items():
            value, error = surrogate.predict(point)
            excess_variance = (error / surrogate.compute_output_scale(value)) ** 2 - surrogate.predict_latent(point)[1]
            errors[name] = float(np.sqrt(max(excess_variance[0], 0)))
        return errors

    def _draw_on_candidates(
        self, candidates: Points, count: int, offset_errors: dict[str, float], rng: np.random.Generator
    ) -> Draws:
        candidates = np.unique(candidates, axis=0)
        outputs = {}
        for name, surrogate in self.surrogates.items():
            mean, covariance = surrogate.predict_latent(candidates, joint=True)
            covariance += offset_errors.get(name, 0) ** 2
            root = factorize_covariance(covariance)
            outputs[name] = surrogate.to_output(mean + rng.normal(size=(count, root.shape[1])) @ root.T)
        penalties = self._mask_failures(self.goal.penalty(outputs), candidates)
        best_indices = penalties.argmin(axis=1)
        if self.goal.constraints:  # a draw without a feasible candidate selects the smallest violation
            margins = self.feasibility.compute_margins(candidates, outputs)
            feasible_indices = np.where(margins >= 0, penalties, np.inf).argmin(axis=1)
            best_indices = np.where(margins.max(axis=1) >= 0, feasible_indices, margins.argmax(axis=1))
        return Draws(candidates, outputs, best_indices)
