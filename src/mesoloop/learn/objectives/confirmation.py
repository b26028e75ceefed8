"""Comparison of the confirmation runs with the surrogates' predictions and with the targets."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from mesoloop.core.estimate import Estimate, combine_estimates
from mesoloop.learn.objectives.goals import Target
from mesoloop.learn.objectives.posterior import Posterior
from mesoloop.learn.space.space import Design
from mesoloop.learn.trial import Stage, Trial, select_measured_trials

_MAX_STANDARD_ERRORS = 3
_PREDICTION_TOLERANCE = 0.01  # relative


@dataclass(frozen=True)
class Confirmation:
    """The mean `outputs` of the confirmation runs, and `warnings` where they failed or contradict the predictions."""

    outputs: dict[str, Estimate]
    warnings: list[str]


def get_confirmation_runs(runs: Sequence[Trial], design: Design) -> list[Trial]:
    return [trial for trial in runs if trial.stage is Stage.CONFIRMATION and trial.design == design]


def evaluate_confirmation(
    posterior: Posterior, predicted: Mapping[str, Estimate], runs: Sequence[Trial]
) -> Confirmation:
    """Average the confirmation `runs`, and compare them with the `predicted` outputs."""
    outputs = {}
    warnings = []
    for name, prediction in predicted.items():
        estimates = [trial.outputs[name] for trial in select_measured_trials(runs, name)]
        if not estimates:
            continue
        surrogate = posterior.surrogates[name]
        output_scale = float(surrogate.compute_output_scale(prediction.value))
        inferred_error = output_scale * math.sqrt(surrogate.inferred_noise / len(estimates))
        mean = combine_estimates(estimates)
        if not estimates[0].error and estimates[0].value != prediction.value and mean.error != 0:
            mean = replace(mean, error=max(mean.error or 0, inferred_error))  # a few runs may agree by chance
        outputs[name] = mean
        error = math.hypot(prediction.error or 0, mean.error or 0, inferred_error)
        max_difference = _MAX_STANDARD_ERRORS * error + _PREDICTION_TOLERANCE * abs(prediction.value)
        if _exceeds_difference(mean, prediction.value, max_difference):
            warnings.append(
                f"The confirmation runs contradict the fit: {name} is {mean}, but {prediction} was predicted. "
                "Run more trials."
            )
    warnings += dict.fromkeys(f"A confirmation run failed: {trial.failure}" for trial in runs if trial.failure)
    return Confirmation(outputs, warnings)


def find_missed_targets(targets: Mapping[str, Target], confirmed: Mapping[str, Estimate]) -> list[str]:
    """Return the outputs that miss their target by more than its tolerance and by over three standard errors.

    The surrogate's own error is left out, because a poor surrogate would otherwise excuse any miss.
    """
    return [
        name
        for name, mean in confirmed.items()
        if name in targets
        and abs(targets[name].compute_residual(mean.value)) > targets[name].tolerance
        and _exceeds_difference(mean, targets[name].value, _MAX_STANDARD_ERRORS * (mean.error or 0))
    ]


def _exceeds_difference(estimate: Estimate, value: float, max_difference: float) -> bool:
    """Return whether `estimate` is over `max_difference` from `value`. A bound agrees with any value beyond it."""
    difference = estimate.value - value
    return abs(difference) > max_difference and estimate.bound != ("lower" if difference < 0 else "upper")
