"""The answer of a campaign with the goal Learn: the surrogates and their prediction errors."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from mesoloop.learn.objectives import diagnostics, summaries
from mesoloop.learn.objectives.feasibility import ConstrainedAnswer, add_feasibility
from mesoloop.learn.objectives.goals import Learn
from mesoloop.learn.objectives.measured import select_fixed_trials
from mesoloop.learn.objectives.posterior import Posterior, can_fit
from mesoloop.learn.space.space import Design, Space
from mesoloop.learn.surrogates.validation import Validation, compute_relative_rms_error
from mesoloop.learn.trial import Stage, Trial, select_measured_trials, select_uncensored_trials

_CANDIDATE_COUNT = 500
_NOISE_LIMITED_FRACTION = 0.8  # of `accuracy`; with larger stated errors, more trials do not help


@dataclass(frozen=True)
class Learned(ConstrainedAnswer):
    """The accuracy of the surrogates, as `Campaign.best` and `Campaign.run` return it for the goal `Learn`.

    Each error is the fraction sqrt(mean(((predicted - measured) / measured)^2)). For an output that reaches zero or
    changes sign, the divisor is the standard deviation of the measured values instead.

    Attributes:
        design: The design at the center of the space. With constraints on outputs, the nearest feasible one.
        errors: The leave-one-out error, by output.
        test_errors: The error on the test points, by output. It is empty if there are none.
        noise: The part of those errors that the trials' stated errors account for, by output.
        kernels: The name of the selected kernel, by output.
        validation: The cross-validated accuracy of each surrogate.
        warnings: Reasons to distrust the surrogates, and outputs that miss the requested accuracy.
        feasibility: The probability that `design` satisfies the constraints on outputs, or None without any.
        constraint_probabilities: The probability that `design` satisfies each of those constraints, by its text.

    Example:
        >>> import mesoloop as ml
        >>> campaign = ml.Campaign(ml.Space(x=ml.Real(0, 1)), ml.Learn("y"))
        >>> learned = campaign.run(lambda design, seed: 1 + design["x"], trials=5)
        >>> learned.errors["y"] < 0.01
        True
    """

    design: Design
    errors: dict[str, float]
    test_errors: dict[str, float]
    noise: dict[str, float]
    kernels: dict[str, str]
    validation: dict[str, Validation]
    warnings: list[str]
    posterior: Posterior = field(compare=False)

    def __repr__(self) -> str:
        return summaries.summarize_accuracy(self, {}).format_repr("Learned", self.warnings)

    def _repr_html_(self) -> str:
        return summaries.summarize_accuracy(self, {}).render_html(self.warnings)


def evaluate_surrogates(space: Space, goal: Learn, runs: Sequence[Trial]) -> Learned:
    """Fit surrogates to the search trials in `runs`, and score them by leave-one-out and on the test trials."""
    trials = [trial for trial in runs if trial.stage is Stage.SEARCH]
    test_trials = [trial for trial in runs if trial.stage is Stage.TEST]
    posterior = Posterior(space, goal, trials, "best")
    errors = {}
    test_errors = {}
    noise = {}
    for name in goal.outputs:
        surrogate = posterior.surrogates[name]
        errors[name] = surrogate.compute_leave_one_out_error(refit=True)
        noise[name] = _compute_stated_error(select_fixed_trials(posterior.space, trials) or trials, name)
        if tests := select_uncensored_trials(test_trials, name):
            predicted = surrogate.predict_median(space.encode([trial.design for trial in tests]))
            measured = np.array([trial.outputs[name].value for trial in tests])
            test_errors[name] = compute_relative_rms_error(measured, predicted)

    validation = posterior.cross_validate()
    warnings = diagnostics.get_fixed_value_warnings(posterior.space, trials)
    warnings += diagnostics.get_validation_warnings(validation, trials)
    for name, error in errors.items():
        if goal.accuracy and error > goal.accuracy:
            remedy = "more precise trials" if noise[name] > _NOISE_LIMITED_FRACTION * goal.accuracy else "more trials"
            warnings.append(
                f"The leave-one-out error of {name} is {error:.1%}, above the requested accuracy of "
                f"{goal.accuracy:.1%}. Run {remedy}."
            )
    design = _select_central_design(posterior)
    answer = Learned(design, errors, test_errors, noise, posterior.kernels, validation, warnings, posterior)
    return add_feasibility(answer, posterior.feasibility, {})


def _select_central_design(posterior: Posterior) -> Design:
    """Return the center of the space or, with constraints on outputs, the nearest eligible design."""
    space = posterior.space
    if not posterior.goal.constraints:
        return space.center
    center = space.encode([space.center])
    points = np.vstack([center, posterior.sample_candidates(_CANDIDATE_COUNT, np.random.default_rng(0))])
    eligible = points[posterior.feasibility.select_eligible(points)]
    return space.decode(eligible[[space.compute_distances(eligible, center).argmin()]])[0]


def _compute_stated_error(trials: Sequence[Trial], output: str) -> float:
    """Return the relative root mean square of the stated errors of `output`."""
    estimates = [trial.outputs[output] for trial in select_measured_trials(trials, output)]
    values = np.array([estimate.value for estimate in estimates])
    errors = np.array([estimate.error or 0 for estimate in estimates])
    return compute_relative_rms_error(values, values + errors)


def is_accuracy_reached(space: Space, goal: Learn, trials: Sequence[Trial]) -> bool:
    """Return whether `goal.accuracy` is reached, on enough trials that they cannot agree by chance."""
    if not goal.accuracy or not can_fit(goal, trials, 4 * min(len(space), 8) + 4):
        return False

    def compute_max_error(posterior: Posterior, refit: bool = False) -> float:
        return max(posterior.surrogates[name].compute_leave_one_out_error(refit) for name in goal.outputs)

    # Kernel selection and refitting are slow, so cheaper estimates screen the trials first.
    if compute_max_error(Posterior(space, goal, trials)) > 2 * goal.accuracy:
        return False
    posterior = Posterior(space, goal, trials, "best")
    return compute_max_error(posterior) <= goal.accuracy and compute_max_error(posterior, refit=True) <= goal.accuracy
