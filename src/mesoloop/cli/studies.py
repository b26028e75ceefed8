"""The commands that work on a study: plan, run, status and report."""

import errno
import math
import sys
import tempfile
import warnings
from collections import Counter, defaultdict
from contextlib import nullcontext
from pathlib import Path
from typing import TYPE_CHECKING

import typer

from mesoloop.campaign.cluster import Cluster
from mesoloop.campaign.results import compute_cost, find_best_trial
from mesoloop.campaign.store import FILE_NAME, Store
from mesoloop.cli import terminal
from mesoloop.cli.forecast import count_threads, get_worker_count, print_forecast, print_notes
from mesoloop.core.errors import InputError, escape_text
from mesoloop.core.progress import track_progress
from mesoloop.learn.objectives.summaries import format_assignments
from mesoloop.learn.trial import Stage, State, Trial
from mesoloop.study import Study, read_study

if TYPE_CHECKING:
    from mesoloop.campaign.campaign import Answer, Campaign

_MAX_CONFIRMATIONS_SHOWN = 4
_MAX_FAILURES_SHOWN = 10


def plan_study(path: Path) -> None:
    study = read_study(path)
    if study.name == "manual":
        print_notes(study)
        print(f"The study is valid. Next: mesoloop ask {path}")
        return
    print_forecast(study, load_stored_trials(study))
    _print_caveats(study)


def run_study(path: Path, keep_trials: bool) -> None:
    study = read_study(path)
    try:
        expected_seconds = print_forecast(study, load_stored_trials(study))
        scheduler = study.run.scheduler
        campaign = study.campaign(keep_trials)
        if conflict := campaign.find_identity_conflict():  # Before any cluster job is submitted.
            raise conflict
        threads = count_threads(study)
        with Cluster(scheduler, study.results, threads) if scheduler else nullcontext() as executor:
            answer = campaign.run(
                study.model.evaluate,
                study.run.trials,
                max_cost=study.run.max_cost,
                max_hours=study.run.max_hours,
                expected_seconds=expected_seconds,
                workers=get_worker_count(study),
                executor=executor,
                batch=study.run.batch,
                confirmations=study.run.confirmations,
                finalists=study.run.finalists,
                on_trial=lambda trial: print(_format_trial(study, trial), file=sys.stderr),
            )
    except KeyboardInterrupt:
        print(f"\nStopped. Finished trials are kept; `mesoloop run {path}` resumes.", file=sys.stderr)
        raise typer.Exit(130) from None
    if answer is None:
        print("\nToo few trials have all the goal's outputs to fit the surrogates. Raise the budget in [run].")
    else:
        _print_answer(study, campaign, answer)
        _write_report(study, campaign, answer)


def open_started_study(path: Path) -> tuple[Study, Campaign]:
    """Return the study and its campaign for reading. Raise `InputError` if it has no trials."""
    study = read_study(path)
    if not load_stored_trials(study):
        raise InputError(f"{study.path} has no trials yet. Start it with `mesoloop run`, or `mesoloop tell`.")
    campaign = study.campaign()
    if conflict := campaign.find_identity_conflict():
        warnings.warn(str(conflict), stacklevel=1)
    return study, campaign


def report_study(path: Path, output: Path | None) -> None:
    study, campaign = open_started_study(path)
    answer = campaign.best()
    _print_answer(study, campaign, answer)
    _write_report(study, campaign, answer, output)


def _write_report(study: Study, campaign: Campaign, answer: Answer, path: Path | None = None) -> None:
    from mesoloop.report.page import write_report

    with track_progress("Writing the report"):
        try:
            path = write_report(study, campaign, answer, path)
        except OSError as error:
            if path or error.errno not in (errno.EACCES, errno.EPERM, errno.EROFS):
                raise
            warnings.warn(f"{study.results} is read-only. Use --output to set the report's path.", stacklevel=1)
            path = write_report(study, campaign, answer, Path(tempfile.mkdtemp(prefix="mesoloop-")) / "report.html")
    print(f"\nReport: {path}")


def print_status(path: Path) -> None:
    study = read_study(path)
    runs = load_stored_trials(study)
    trials = [trial for trial in runs if trial.stage is Stage.SEARCH]
    counts = Counter(trial.state for trial in trials)
    budget = "" if study.name == "manual" or study.run.trials is None else f" of {study.run.trials}"
    print(
        f"{counts[State.DONE]}{budget} trials done, {counts[State.FAILED]} failed, "
        f"{counts[State.PENDING]} running, interrupted or awaiting results."
    )
    if study.conditions:
        evaluation_counts = Counter(item.state for trial in trials for item in trial.evaluations)
        print(f"Evaluations of conditions: {', '.join(f'{evaluation_counts[state]} {state}' for state in State)}.")
    if study.run.max_cost or study.space.fidelity:
        limit = f" of max_cost = {study.run.max_cost:g}" if study.run.max_cost else ""
        closing_cost = compute_cost(study.space, [trial for trial in runs if trial.stage is not Stage.SEARCH])
        print(
            f"The search has cost {compute_cost(study.space, trials):g}{limit}, and the runs after it {closing_cost:g}."
        )

    if study.goal.ranks_designs and (best_trial := find_best_trial(study.space, study.goal, trials)):
        print("Best single trial so far (`mesoloop report` gives the fitted answer):")
        print(_format_trial(study, best_trial))
    confirmations = [trial for trial in runs if trial.stage is Stage.CONFIRMATION and trial.outputs]
    failures = [trial for trial in runs if trial.failure]
    for title, latest_trials in (
        ("Confirmations", confirmations[-_MAX_CONFIRMATIONS_SHOWN:]),
        ("Latest failures", failures[-_MAX_FAILURES_SHOWN:]),
    ):
        terminal.print_list(title, [_format_trial(study, trial) for trial in latest_trials])


def load_stored_trials(study: Study) -> list[Trial]:
    """Return the trials of all stages, without creating a store or importing the surrogates."""
    return Store(study.results).load_trials() if (study.results / FILE_NAME).exists() else []


def _format_trial(study: Study, trial: Trial) -> str:
    names = study.goal.required_outputs
    if trial.stage is Stage.PREDICTION:
        local_names = {name.rpartition(".")[2] for name in names}
        names = [name for name in trial.outputs if name.rpartition(".")[2] in local_names]
    estimates = {name: trial.outputs[name] for name in names if name in trial.outputs}
    outputs = {
        name: f"none ({estimate.warning})" if math.isnan(estimate.value) else estimate
        for name, estimate in estimates.items()
    }
    label = f"{trial.stage.name.title() if trial.stage else 'Trial'} {trial.number}"
    if trial.replicate_of is not None:
        label += f" (replicate of trial {trial.replicate_of})"
    result = "; ".join(filter(None, [format_assignments(outputs), trial.failure and f"failed: {trial.failure}"]))
    return escape_text(f"{label}: {format_assignments(trial.design)} -> {result}")


def _print_answer(study: Study, campaign: Campaign, answer: Answer) -> None:
    trials = campaign.history()
    done_count = sum(trial.state is State.DONE for trial in trials)
    summary = campaign.summarize_answer(answer, study.output_units)
    print(f"\n{escape_text(summary.headline)}\nThis is from {done_count} trials", end="")
    print(f"; {len(trials) - done_count} more failed or are unfinished." if done_count < len(trials) else ".")
    for rows in summary.tables:
        print()
        terminal.print_table(rows)
    terminal.print_list("Warnings", answer.warnings)
    _print_caveats(study)


def _print_caveats(study: Study) -> None:
    """Print each distinct caveat once, with the conditions that it applies to unless that is all of them."""
    names_by_caveat = defaultdict(list)
    for name, model in study.create_central_models().items():
        for caveat in model.caveats():
            names_by_caveat[caveat].append(name or "")
    terminal.print_caveats(
        f"{', '.join(names)}: {caveat}" if len(names) < len(study.conditions) else caveat
        for caveat, names in names_by_caveat.items()
    )
