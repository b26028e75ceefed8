"""The report's sortable table of trials."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from mesoloop.learn.objectives.goals import Objective, is_trial_feasible
from mesoloop.learn.objectives.summaries import format_value
from mesoloop.learn.trial import Stage, Trial
from mesoloop.report.context import ReportContext

type Cell = tuple[str, float | None]  # the text, and the numeric sort key if there is one


@dataclass(frozen=True)
class TrialTable:
    header: list[str]
    rows: list[list[Cell]]


def build_trial_table(context: ReportContext, trials: Sequence[Trial]) -> TrialTable:
    """Return one row per trial, with the goal's outputs before the other outputs."""
    outputs = list(
        dict.fromkeys([*context.goal.required_outputs, *(name for trial in trials for name in trial.outputs)])
    )
    rows = []
    for trial in trials:
        label = str(trial.number) if trial.stage is Stage.SEARCH else f"{trial.stage.name.lower()} {trial.number}"
        cells: list[Cell] = [(label, trial.stage * len(trials) + trial.number)]
        for name in context.space:
            value = trial.design[name]
            cells.append((format_value(value), None if isinstance(value, str) else float(value)))
        for name in outputs:
            estimate = trial.outputs.get(name)
            cells.append((str(estimate), estimate.value) if estimate and math.isfinite(estimate.value) else ("", None))
        cells.append((str(trial.seed), trial.seed))
        cells.append((f"{trial.seconds:.3g}" if trial.seconds else "", trial.seconds))
        cells.append(("; ".join(_list_trial_notes(trial, context.goal)), None))
        rows.append(cells)
    return TrialTable(["trial", *context.space, *map(context.format_label, outputs), "seed", "seconds", "notes"], rows)


def _list_trial_notes(trial: Trial, goal: Objective) -> list[str]:
    notes = [] if trial.replicate_of is None else [f"replicate of trial {trial.replicate_of}"]
    if trial.failure:
        notes.append(f"failed: {trial.failure}")
    elif not trial.outputs:
        notes.append("unfinished")
    elif trial.outputs.keys() >= set(goal.constrained_outputs) and not is_trial_feasible(goal, trial):
        notes.append("infeasible")
    for name, estimate in trial.outputs.items():
        if estimate.warning and name in goal.required_outputs:
            notes.append(f"{name}: {estimate.warning}")
    return notes
