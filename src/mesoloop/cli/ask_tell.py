"""The ask and tell commands, for results that are measured outside mesoloop."""

import sys
from pathlib import Path

import numpy as np

from mesoloop.cli import terminal
from mesoloop.cli.assignments import parse_variable_values
from mesoloop.cli.studies import open_started_study
from mesoloop.core.errors import InputError
from mesoloop.io import tables
from mesoloop.learn.space.space import Space
from mesoloop.learn.space.variables import Real
from mesoloop.learn.trial import State, Trial
from mesoloop.study import read_study

_DEFAULT_BATCH_SIZE = 5
_CONSTANT_SUM_TOLERANCE = 0.01  # relative


def propose_batch(path: Path, count: int | None, file: Path | None, assignments: list[str], keep_trials: bool) -> None:
    """Write the next batch. Pending trials come first, so that asking twice gives the same batch."""
    if file and file.exists():
        raise InputError(f"{file} already exists, and may hold results. Choose another name.")
    study = read_study(path)
    fixed_values = parse_variable_values(study.space, assignments)
    space = study.space.with_fixed(fixed_values)
    campaign = study.campaign(keep_trials)
    trials = [trial for trial in campaign.history() if trial.state is State.PENDING and space.is_feasible(trial.design)]
    if trials:
        print(f"{len(trials)} of these designs were proposed earlier and are still pending.", file=sys.stderr)
    missing_count = (count or study.run.batch or _DEFAULT_BATCH_SIZE) - len(trials)
    if missing_count > 0:
        trials += campaign.ask_batch(missing_count, fixed_values)
    if not trials:
        raise InputError("Every design in the space has been evaluated.")
    _warn_of_undeclared_mixture(space, [trial for trial in campaign.history() if trial.outputs])

    result_names = [name + suffix for name in study.goal.required_outputs for suffix in ("", "_error")]
    header = ["trial", *space, *result_names]
    rows = []
    for trial in trials:
        design_values = map(space.round_design(trial.design).get, space)
        rows.append([trial.number, *design_values, *[None] * len(result_names)])
    if study.run.adaptive_conditions:
        header.append("conditions to measure")
        for row, trial in zip(rows, trials, strict=True):
            row.append(", ".join(evaluation.condition for evaluation in trial.evaluations))
    if replicate_count := sum(trial.replicate_of is not None for trial in trials):
        header.append("replicate note" if "note" in map(str.lower, header) else "note")
        for row, trial in zip(rows, trials, strict=True):
            row.append(None if trial.replicate_of is None else f"replicate of trial {trial.replicate_of}")
        print(
            f"{replicate_count} of these are deliberate replicates: the results are noisy, and repeating a design "
            "reduces the error.",
            file=sys.stderr,
        )
    if file:
        tables.save_table(file, header, rows)
        print(f"Wrote {len(rows)} designs to {file}. Fill in the results, then: mesoloop tell {path} {file}")
    else:
        tables.write_table(sys.stdout, header, rows)


def import_results(path: Path, file: Path, replace: bool, assignments: list[str], keep_trials: bool) -> None:
    """Import the results in `file`, a table or another study, and print how each column was interpreted."""
    study = read_study(path)
    fixed_values = parse_variable_values(study.space, assignments)
    if file.is_dir() or file.suffix.lower() == ".toml":
        earlier_study, earlier = open_started_study(file)
        if replace or earlier_study.results.resolve() == study.results.resolve():
            raise InputError(f"{file} is a study. Importing one needs another STUDY, and does not take --replace.")
        summary = study.campaign(keep_trials).tell_campaign(earlier, fixed_values)
    else:
        summary = study.campaign(keep_trials).tell_file(file, replace, fixed_values)
    worksheet = "" if summary.worksheet is None else f", worksheet {summary.worksheet!r}"
    print(f"Read {file}{worksheet}: {summary.format_row_counts()}.")
    if summary.columns:
        terminal.print_table([("Column", "Read as"), *((repr(name), role) for name, role in summary.columns)])
    if summary.outside:
        print(
            f"{summary.outside} of these lie outside the study's ranges. They inform the fit, but cannot be its answer."
        )
    for warning in summary.warnings:
        print(f"Warning: {warning}", file=sys.stderr)


def _warn_of_undeclared_mixture(space: Space, completed_trials: list[Trial]) -> None:
    names = [name for name in space if type(space[name]) is Real]
    design_count = len({tuple(trial.design.values()) for trial in completed_trials})
    if space.is_constrained or not design_count > len(names) > 1:
        return
    totals = np.array([sum(trial.design[name] for name in names) for trial in completed_trials])
    if np.ptp(totals) < _CONSTANT_SUM_TOLERANCE * abs(totals.mean()):
        print(
            f"Warning: in every result so far the variables add up to {totals.mean():.3g}. If they must, "
            "declare it in a table [mixture], with parts and total.",
            file=sys.stderr,
        )
