"""What `plan` prints, and `run` before it starts: the remaining work, warnings, and the expected time and memory."""

import math
import warnings
from collections.abc import Mapping

import numpy as np

from mesoloop.campaign.cluster import Slurm
from mesoloop.campaign.conditions import ConditionSet
from mesoloop.campaign.results import compute_cost
from mesoloop.cli import terminal
from mesoloop.core.errors import escape_text
from mesoloop.core.resources import count_cpus, require_memory
from mesoloop.learn.trial import Stage, State, Trial
from mesoloop.models.base.model import Model
from mesoloop.study import Study

_MAX_TIMED_CONDITIONS = 4
_MAX_CONDITIONS_SHOWN = 12

type Models = Mapping[str | None, Model]  # At the center of the space, by condition; by None without conditions.


def count_threads(study: Study) -> int:
    """Return the largest number of threads that one evaluation uses."""
    return max(getattr(model, "threads", 1) for model in study.create_central_models().values())


def get_worker_count(study: Study) -> int | None:
    """Return `workers` for `Campaign.run`. None selects this process, or all the workers of a cluster."""
    if study.run.scheduler:
        return study.run.workers
    model = study.create_model()
    if model.is_instant:
        return None
    return study.run.workers or model.get_max_workers() or max(1, count_cpus() // count_threads(study))


def print_notes(study: Study) -> None:
    for note in study.notes:
        print(escape_text(note))


def print_forecast(study: Study, runs: list[Trial]) -> float | None:
    """Print the remaining work, check that this machine can run it, and return its estimated seconds, if any."""
    run = study.run
    models = study.create_central_models()
    conditions = ConditionSet(study.conditions, study.goal.required_outputs)
    worker_count = get_worker_count(study) or 1
    finished_trials = [trial for trial in runs if trial.state is not State.PENDING and trial.stage is Stage.SEARCH]
    print_notes(study)
    _print_models(models, conditions)
    evaluation_count = _print_budget(study, finished_trials, len(conditions.searched_names), worker_count)
    _warn_of_targets(study, models, conditions)
    if isinstance(run.scheduler, Slurm) and not (run.scheduler.interface or run.scheduler.host):
        print("Only jobs on this machine can connect. For other nodes, give interface or host in [run.scheduler].")
    if not evaluation_count or run.scheduler:
        return None

    for model in models.values():
        model.check_machine()
    designs = study.space.list_extreme_designs()
    evaluation_bytes = max(study.create_model(design, name).estimate_memory() for design in designs for name in models)
    total_bytes = evaluation_bytes * min(worker_count, evaluation_count)
    require_memory(total_bytes, "Lower workers in [run], or make the system smaller.")
    searched_names: list[str | None] = [*conditions.searched_names] or [None]
    stride = math.ceil(len(searched_names) / _MAX_TIMED_CONDITIONS)
    if not (seconds := float(np.mean([models[name].estimate_seconds() or 0 for name in searched_names[::stride]]))):
        return None

    closing_count = study.goal.count_closing_runs(run.confirmations) * len(searched_names)
    closing_count += (max(run.confirmations, 1) + len(study.space)) * len(conditions.predicted_names)
    round_seconds = seconds * max(1, worker_count / count_cpus())
    search_seconds = min(np.ceil(evaluation_count / worker_count) * round_seconds, 3600 * (run.max_hours or math.inf))
    total_seconds = float(search_seconds + math.ceil(closing_count / worker_count) * round_seconds)
    qualifier = "At least" if any(getattr(model, "precision", None) for model in models.values()) else "About"
    unit = ("evaluation" if conditions else "trial") + (" at the last level" if study.space.fidelity else "")
    times = f"{terminal.format_duration(seconds)} per {unit} and {terminal.format_duration(total_seconds)} in total"
    print(f"{qualifier} {times}, in {total_bytes / 1e9:.2g} GB of memory.", flush=True)
    return total_seconds


def _print_models(models: Models, conditions: ConditionSet) -> None:
    for name, model in list(models.items())[:_MAX_CONDITIONS_SHOWN]:
        prefix = "" if name is None else f"{name} (predicted): " if name in conditions.predicted_names else f"{name}: "
        print(escape_text(f"{prefix}{model.summary()}."))
    if len(models) > _MAX_CONDITIONS_SHOWN:
        print(f"There are {len(models) - _MAX_CONDITIONS_SHOWN} more conditions.")


def _print_budget(study: Study, finished_trials: list[Trial], condition_count: int, worker_count: int) -> float:
    """Print the remaining budget, and return the number of evaluations that it allows at the last fidelity level."""
    run = study.run
    limits = []
    evaluation_count = math.inf
    if run.trials is not None:
        trial_count = max(run.trials - len(finished_trials), 0)
        evaluation_count = trial_count * (condition_count or 1)
        limits.append(f"{trial_count} of {run.trials} trials")
    if run.max_cost is not None:
        cost = max(run.max_cost - compute_cost(study.space, finished_trials), 0)
        level_cost = study.space.get_costs(study.space.encode([study.space.center]))[0]
        evaluation_count = min(evaluation_count, math.ceil(cost / level_cost))
        limits.append(f"{cost:g} of {run.max_cost:g} cost units")
    if run.max_hours is not None:
        limits.append(f"{run.max_hours:g} h of search")
    text = f"{' or '.join(limits)} to run"
    if condition_count:
        quantifier = "up to " if run.adaptive_conditions else ""
        text += f", with {quantifier}{terminal.format_count(condition_count, 'condition')} in each trial"
    resources = "a cluster" if run.scheduler else terminal.format_count(worker_count, "worker")
    print(f"{text[0].upper()}{text[1:]}, on {resources}.", flush=True)
    return evaluation_count


def _warn_of_targets(study: Study, models: Models, conditions: ConditionSet) -> None:
    for name, model in models.items():
        if targets := conditions.select_targets(study.goal, name):
            for message in model.get_target_warnings(study.space.center, targets):
                warnings.warn(message if name is None else f"{name}: {message}", stacklevel=1)
