"""Copy the results of an earlier, related campaign. Copying them again changes nothing."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

from mesoloop.campaign.results_file import ImportSummary
from mesoloop.campaign.store import encode_outputs
from mesoloop.core.errors import InputError
from mesoloop.learn.objectives.prediction import require_valid_values
from mesoloop.learn.replicates import make_design_key
from mesoloop.learn.space.space import Design, Space
from mesoloop.learn.trial import Stage, State, Trial


def merge_earlier_trials(
    earlier_trials: Sequence[Trial], fixed_values: Design, space: Space, outputs: list[str], history: list[Trial]
) -> tuple[list[Trial], ImportSummary]:
    """Return the successful `earlier_trials` that `history` lacks, as search trials without seeds, and a summary."""
    done_trials = [
        trial
        for trial in earlier_trials
        if trial.state is State.DONE and trial.stage is not Stage.PREDICTION and trial.outputs.keys() & outputs
    ]
    if not done_trials:
        raise InputError(f"No trial of the earlier campaign has any of the goal's outputs: {', '.join(outputs)}.")
    _require_matching_variables(done_trials[0].design, fixed_values, space)
    stored_counts = Counter(map(_make_run_key, history))
    trials: list[Trial] = []
    for earlier in done_trials:
        design = {name: (earlier.design | fixed_values)[name] for name in space}
        require_valid_values(space, design)
        number = len(history) + len(trials)
        trial = Trial(number, design, 0, state=State.DONE, outputs=dict(earlier.outputs), seconds=earlier.seconds)
        stored_counts[_make_run_key(trial)] -= 1
        if stored_counts[_make_run_key(trial)] < 0:
            trials.append(trial)
    outside_count = sum(not space.contains(trial.design) for trial in trials)
    return trials, ImportSummary(len(trials), 0, len(done_trials) - len(trials), 0, outside_count)


def _require_matching_variables(earlier_design: Design, fixed_values: Design, space: Space) -> None:
    for name in earlier_design:
        if name not in space:
            raise InputError(f"The earlier campaign varies '{name}', and this one does not. Add it as a variable.")
        if name in fixed_values:
            raise InputError(f"The earlier campaign varies '{name}', so its trials cannot all be given one value.")
    for name in space:
        if name not in earlier_design | fixed_values:
            raise InputError(
                f"The earlier campaign has no variable '{name}'. Give its value in those trials with "
                f"--set {name}=VALUE, or fixed={{'{name}': VALUE}}."
            )


def _make_run_key(trial: Trial) -> tuple[Any, ...]:
    return make_design_key(trial.design), encode_outputs(trial.outputs)
