"""Merge a table of results into a campaign's trials. Merging the same table again changes nothing."""

import math
from collections import defaultdict
from dataclasses import dataclass, field, replace
from pathlib import Path

from mesoloop.campaign.result_rows import ResultRow, read_results
from mesoloop.campaign.trial_matching import TrialMatcher, is_same_value
from mesoloop.core.display import render_html_table
from mesoloop.core.errors import InputError, escape_text
from mesoloop.core.estimate import Estimate
from mesoloop.io.tables import Sheet
from mesoloop.learn.space.space import Design, Space
from mesoloop.learn.space.table_designs import require_complete
from mesoloop.learn.trial import State, Trial

_MAX_LISTED_LINES = 5
_NUMBERING_WARNING = (
    "the design is not that of the campaign's trial with this number, so the row was stored as a new trial."
)
_CONFLICT_WARNING = (
    "the run is already stored with another error, bound or extra output, which was kept. Pass --replace to change it."
)
_INFEASIBILITY_WARNING = "the design is infeasible. Such a row informs the fit, but cannot be its answer."


@dataclass(frozen=True, repr=False)
class ImportSummary:
    """The result of `Campaign.tell_file`.

    Attributes:
        new: The number of rows that became a trial's first result.
        changed: The number of rows that filled in or corrected a stored trial.
        known: The number of rows that were already stored.
        blank: The number of rows without a result.
        outside: The number of new or changed rows whose design is outside the variables' ranges.
        columns: The name of each column, and how it was interpreted.
        warnings: Messages about rows that were not used as their author may expect.
        worksheet: The title of the worksheet that was read, or None for a CSV file.
    """

    new: int
    changed: int
    known: int
    blank: int
    outside: int
    columns: list[tuple[str, str]] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    worksheet: str | None = None

    def __repr__(self) -> str:
        return escape_text("\n".join([f"<ImportSummary: {self.format_row_counts()}>", *self.warnings]))

    def _repr_html_(self) -> str:
        caption = " ".join([f"Rows: {self.format_row_counts()}.", *self.warnings])
        return render_html_table(["Column", "Read as"], self.columns, caption)

    def format_row_counts(self) -> str:
        """Return the count of new rows, followed by the other row counts that are not zero."""
        counts = {"changed": self.changed, "already stored": self.known, "still blank": self.blank}
        return ", ".join([f"{self.new} new", *(f"{count} {label}" for label, count in counts.items() if count)])


def merge_results(
    path: Path, space: Space, outputs: list[str], history: list[Trial], overwrite: bool, fixed_values: Design
) -> tuple[list[Trial], ImportSummary]:
    """Return the trials to store, the new ones without seeds, and a summary.

    Each row is one run, so rows with equal designs are replicates. A blank cell never changes a stored value, and
    a filled cell replaces one only with `overwrite`. `fixed_values` are the variables that have no column.
    """
    stored_numbers = {trial.number for trial in history}
    correctable_numbers = {trial.number for trial in history if overwrite and trial.state is not State.PENDING}
    sheet = Sheet(path, [*space, *outputs]).with_constant_columns(fixed_values)
    table = read_results(sheet, space, outputs, correctable_numbers)
    matcher = TrialMatcher(table.rows, space, outputs, history, overwrite)

    trials = []
    new_count = 0
    next_number = len(history)
    lines_by_warning: dict[str, list[str]] = defaultdict(list)
    for row in table.rows:
        line = table.sheet.lines[row.index]
        stored = matcher.trial_by_row.get(row.index)
        if stored is None or stored.state is State.PENDING:
            if row.trial_number in correctable_numbers:
                raise _make_unmatched_correction_error(path, line, row, matcher.has_shifted_numbers)
            require_complete(table.sheet, row.index, space, row.design)
            if stored is None and row.trial_number in stored_numbers and not _is_replicate(row, history):
                lines_by_warning[_NUMBERING_WARNING].append(str(line))
            trial = _overwrite_cells(stored or Trial(next_number, {}, 0), row, outputs)
            if stored is None:
                next_number += 1
            new_count += 1
        else:
            trial = _overwrite_cells(stored, row, outputs)
            filled = _fill_blank_cells(stored, row)
            if not overwrite and stored.state is State.DONE and trial != filled:
                if matcher.uses_campaign_numbers and row.trial_number == stored.number:
                    raise InputError(
                        f"{path}, line {line}: trial {stored.number} already has another result or design. To correct "
                        "it, pass --replace. To add a replicate, leave its trial cell empty."
                    )
                lines_by_warning[_CONFLICT_WARNING].append(str(line))
                trial = filled
        if violation := space.find_violation(trial.design):
            lines_by_warning[_INFEASIBILITY_WARNING].append(f"{line} ({violation})")
        if trial != stored:
            trials.append(trial)

    summary = ImportSummary(
        new=new_count,
        changed=len(trials) - new_count,
        known=len(table.rows) - len(trials),
        blank=table.blank_count,
        outside=sum(not space.contains(trial.design) for trial in trials),
        columns=table.column_roles,
        warnings=[f"{_format_lines(lines)}: {warning}" for warning, lines in lines_by_warning.items()],
        worksheet=table.sheet.worksheet,
    )
    return trials, summary


def _is_replicate(row: ResultRow, history: list[Trial]) -> bool:
    return row.trial_number is not None and history[row.trial_number].design == row.design


def _make_unmatched_correction_error(path: Path, line: int, row: ResultRow, has_shifted_numbers: bool) -> InputError:
    cause = (
        "the file numbers its trials differently from the campaign"
        if has_shifted_numbers
        else f"trial {row.trial_number} differs in both design and results, or another row already corrects it"
    )
    return InputError(
        f"{path}, line {line}: cannot tell which trial to replace, since {cause}. Use the trial numbers from "
        "`mesoloop export --csv`, and correct a design and a result in two steps. For a new run, leave its trial "
        "cell empty."
    )


def _overwrite_cells(trial: Trial, row: ResultRow, goal_outputs: list[str]) -> Trial:
    """Return `trial` with each cell that `row` gives."""
    design = trial.design | {
        name: value for name, value in row.design.items() if not is_same_value(trial.design.get(name), value)
    }
    outputs = {name: estimate for name, estimate in trial.outputs.items() if name not in row.failed_outputs}
    outputs |= {name: _overwrite_estimate(outputs.get(name), estimate) for name, estimate in row.outputs.items()}
    if outputs.keys() & goal_outputs:
        return replace(trial, design=design, outputs=outputs, failure=None, state=State.DONE)
    if row.failed_outputs:
        failure = row.failure_reason or trial.failure or "marked as failed"
        return replace(trial, design=design, outputs={}, failure=failure, state=State.FAILED)
    return replace(trial, design=design, outputs=outputs if trial.state is State.DONE else trial.outputs)


def _overwrite_estimate(stored: Estimate | None, estimate: Estimate) -> Estimate:
    if stored is None or stored == estimate:
        return estimate
    error = stored.error if estimate.error is None or is_same_value(stored.error, estimate.error) else estimate.error
    if is_same_value(stored.value, estimate.value):
        return replace(stored, error=error, bound=estimate.bound)
    return replace(estimate, error=error)


def _fill_blank_cells(trial: Trial, row: ResultRow) -> Trial:
    """Return `trial` with the outputs and errors that it lacks and `row` gives."""
    outputs = dict(trial.outputs)
    for name, estimate in row.outputs.items():
        stored = outputs.get(name)
        if stored is None or math.isnan(stored.value):
            outputs[name] = estimate
        elif stored.error is None and is_same_value(stored.value, estimate.value):
            outputs[name] = replace(stored, error=estimate.error)
    return replace(trial, outputs=outputs)


def _format_lines(lines: list[str]) -> str:
    omitted_count = len(lines) - _MAX_LISTED_LINES
    suffix = f" and {omitted_count} more" if omitted_count > 0 else ""
    return f"{'Lines' if len(lines) > 1 else 'Line'} {', '.join(lines[:_MAX_LISTED_LINES])}{suffix}"
