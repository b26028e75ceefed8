"""A campaign's bookkeeping: the cached trials of its store, their seeds, and its identity."""

import itertools
import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from mesoloop.campaign.conditions import ConditionSet
from mesoloop.campaign.dispatch import Task
from mesoloop.campaign.identity import Identity, complete_identity, compute_digest, find_conflict, merge_conditions
from mesoloop.campaign.results import UNNAMED_OUTPUT, find_best_trial, find_failure
from mesoloop.campaign.store import Store
from mesoloop.campaign.trial_directory import TrialDirectory
from mesoloop.campaign.workers import Outcome
from mesoloop.core.artifacts import Details
from mesoloop.core.errors import InputError, escape_text
from mesoloop.learn.objectives.goals import Objective, get_targets
from mesoloop.learn.replicates import make_design_key
from mesoloop.learn.space.space import Design, Space
from mesoloop.learn.trial import MAX_TRIALS, Evaluation, Stage, State, Trial

PROPOSAL_STREAM = 0  # The random number stream of proposals. The trial seeds of each stage use stream 1 + stage.
_MAX_SEED = 900_000_000  # The largest seed that LAMMPS accepts.


class TrialRepository:
    """The trials of one campaign. The cache is reloaded whenever another process has written to the store.

    Args:
        space: The design space.
        conditions: The conditions, which may be empty.
        identity: The description of the space, the model, the seed and the conditions.
        results_directory: The directory of the store, or None to keep it in memory.
    """

    def __init__(
        self, space: Space, conditions: ConditionSet, identity: Identity, results_directory: Path | None
    ) -> None:
        self.store = Store(results_directory)
        self.conditions = conditions
        self.identity = identity
        self._space = space
        self._results_directory = results_directory and results_directory.absolute()
        self._trials_by_stage: list[list[Trial]] = []
        self._first_number_by_design: dict[Any, int] = {}
        self._loaded_data_version: int | None = None
        self._adopted_data_version: int | None = None

    def get_trials(self, stage: Stage | None = Stage.SEARCH) -> list[Trial]:
        """Return the trials of `stage` ordered by number, or with None those of all stages."""
        data_version = self.store.get_data_version()
        if data_version != self._loaded_data_version:
            self._trials_by_stage = [[] for _ in Stage]
            self._first_number_by_design = {}
            self._cache_trials(self.store.load_trials())
            self._loaded_data_version = data_version
        return list(itertools.chain(*self._trials_by_stage) if stage is None else self._trials_by_stage[stage])

    def get_goal_runs(self) -> list[Trial]:
        """Return the trials of the stages that a goal uses, which are all but the predictions."""
        return [trial for trial in self.get_trials(None) if trial.stage is not Stage.PREDICTION]

    def get_trial_directory(self, trial: Trial, condition: str | None = None) -> TrialDirectory | None:
        if self._results_directory is None:
            return None
        return TrialDirectory.from_trial(self._results_directory, self.identity, trial, condition)

    def compute_seed(self, stage: Stage, number: int) -> int:
        return int(np.random.default_rng([self.identity["seed"], 1 + stage, number]).integers(1, _MAX_SEED))

    def find_identity_conflict(self, keep_trials: bool) -> InputError | None:
        """Return the error that adding to the stored trials would raise, or None."""
        stored_identity = self.store.get_identity()
        if not stored_identity:
            return None
        trials = self.get_trials(None)
        identities = merge_conditions(complete_identity(stored_identity, self.identity), self.identity, trials)
        return find_conflict(*identities, self._space, trials, keep_trials, self.store.name)

    def store_identity(self, keep_trials: bool) -> None:
        """Replace the stored identity by this one, or raise `InputError` if the stored trials conflict with it."""
        with self.store.acquire_write_lock():
            self._adopt_identity(keep_trials)

    @contextmanager
    def acquire_write_lock(self) -> Iterator[None]:
        """Lock the store, and verify and store the identity if another process may have changed it."""
        with self.store.acquire_write_lock():
            if self.store.get_data_version() != self._adopted_data_version:
                self._adopt_identity(keep_trials=False)
            yield

    def add_trials(
        self, designs: Sequence[Design], stage: Stage, condition_names: Sequence[list[str]] | None = None
    ) -> list[Trial]:
        """Store a pending trial for each design, and return copies. The caller holds the write lock.

        `condition_names` lists the conditions of each trial. The default is all those that the goal uses.
        """
        first_number = len(self.get_trials(stage))
        trials = []
        for index, design in enumerate(designs):
            trial = Trial(first_number + index, design, self.compute_seed(stage, first_number + index), stage)
            names = self.conditions.searched_names if condition_names is None else condition_names[index]
            trials.append(replace(trial, evaluations=tuple(self._create_evaluation(trial, name) for name in names)))
        self.save_trials(trials)
        return [replace(trial, design=dict(trial.design)) for trial in self._trials_by_stage[stage][first_number:]]

    def save_trials(self, trials: list[Trial], details: Details | None = None) -> None:
        """Insert or update `trials`. The caller holds the write lock."""
        self.store.save_trials(trials, details)
        self._cache_trials(trials)

    def import_trials(self, trials: list[Trial]) -> None:
        """Give `trials` their seeds and evaluations, and store them. The caller holds the write lock."""
        require_trial_limit(max((trial.number + 1 for trial in trials), default=0))
        trials = [replace(trial, seed=self.compute_seed(trial.stage, trial.number)) for trial in trials]
        self.save_trials([self._distribute_outputs(trial) for trial in trials])

    def create_tasks(self, trials: Sequence[Trial], goal: Objective) -> list[Task]:
        """Return a task for each unfinished evaluation of the pending `trials`. The caller holds the write lock."""
        tasks = []
        for trial in map(self._update_conditions, trials):
            if not trial.evaluations:
                directory = self.get_trial_directory(trial)
                tasks.append(Task(trial, None, trial.seed, goal.required_outputs, get_targets(goal), directory))
            for evaluation in trial.evaluations:
                if evaluation.state is State.PENDING:
                    name = evaluation.condition
                    outputs = self.conditions.get_required_outputs(name)
                    targets = self.conditions.select_targets(goal, name)
                    directory = self.get_trial_directory(trial, name)
                    tasks.append(Task(trial, self.conditions[name], evaluation.seed, outputs, targets, directory))
        return tasks

    def finish_task(self, task: Task, outcome: Outcome, goal: Objective) -> Trial:
        """Store the outcome of `task`, and return its trial, which may still be pending. The caller holds the lock."""
        if task.condition is None:
            return self.finish_trial(task.trial, outcome, goal)
        name = task.condition.name
        trial = self._get_pending_trial(task.trial)
        evaluations = {evaluation.condition: evaluation for evaluation in trial.evaluations}
        evaluation = _apply_outcome(evaluations[name], outcome, task.required_outputs)
        local_outputs = self.conditions.list_local_outputs()
        if not task.required_outputs and list(evaluation.outputs) == [UNNAMED_OUTPUT] and len(local_outputs) == 1:
            evaluation = replace(evaluation, outputs={local_outputs[0]: evaluation.outputs[UNNAMED_OUTPUT]})
        trial = self.conditions.merge_evaluations(trial, (evaluations | {name: evaluation}).values())
        details = None
        if trial.stage is not Stage.SEARCH and (new_details := _get_details(evaluation, outcome)):
            stored_details = self.store.load_details(trial) or Details()
            plots = [replace(plot, title=f"{name}: {plot.title}") for plot in new_details.plots]
            details = Details(stored_details.plots + plots, stored_details.scene or new_details.scene)
        self.save_trials([trial], details)
        if task.directory:
            task.directory.remove_temporary_files()
        return trial

    def finish_trial(self, trial: Trial, outcome: Outcome, goal: Objective) -> Trial:
        """Store the outcome of a pending trial, and return the finished trial. The caller holds the write lock."""
        trial = self._get_pending_trial(trial)
        required_outputs = list(filter(trial.is_measuring, goal.required_outputs))
        trial = self._distribute_outputs(_apply_outcome(trial, outcome, required_outputs))
        details = _get_details(trial, outcome)
        self.save_trials([trial], details if details and self._should_store_details(trial, goal) else None)
        for directory in self._list_directories(self.identity, trial):
            directory.remove_temporary_files()
        return trial

    def _create_evaluation(self, trial: Trial, name: str) -> Evaluation:
        """Return a pending evaluation whose seed does not depend on the other conditions."""
        rng = np.random.default_rng([trial.seed, int(compute_digest(name), 16)])
        return Evaluation(name, int(rng.integers(1, _MAX_SEED)))

    def _update_conditions(self, trial: Trial) -> Trial:
        """Adapt a pending trial that was created under other conditions, and store it."""
        evaluations = trial.evaluations or tuple(
            self._create_evaluation(trial, name) for name in self.conditions.searched_names
        )
        evaluations = tuple(
            replace(item, state=State.FAILED, failure="the condition was removed")
            if item.state is State.PENDING and item.condition not in self.conditions
            else item
            for item in evaluations
        )
        is_finished = evaluations and all(item.state is not State.PENDING for item in evaluations)
        if evaluations != trial.evaluations or is_finished:
            trial = self.conditions.merge_evaluations(trial, evaluations)
            self.save_trials([trial])
        return trial

    def _distribute_outputs(self, trial: Trial) -> Trial:
        """Return `trial` with evaluations that agree with the outputs that were given for it as a whole."""
        evaluations = {evaluation.condition: evaluation for evaluation in trial.evaluations}
        for name, outputs in self.conditions.group_outputs(trial.outputs).items():
            evaluation = evaluations.get(name) or self._create_evaluation(trial, name)
            if any(math.isfinite(estimate.value) for estimate in outputs.values()):
                evaluations[name] = replace(evaluation, state=State.DONE, outputs=outputs, failure=None)
        if trial.state is State.FAILED:
            evaluations = {
                name: replace(evaluation, state=State.FAILED, outputs={}, failure=trial.failure)
                for name, evaluation in evaluations.items()
            }
        return replace(trial, evaluations=tuple(evaluations.values()))

    def _list_directories(self, identity: Identity, trial: Trial) -> list[TrialDirectory]:
        if self._results_directory is None:
            return []
        names: list[str | None] = [evaluation.condition for evaluation in trial.evaluations]
        return [TrialDirectory.from_trial(self._results_directory, identity, trial, name) for name in names or [None]]

    def _get_pending_trial(self, trial: Trial) -> Trial:
        """Return the stored version of `trial`, which must be pending."""
        stage_trials = self.get_trials(trial.stage)
        if trial.number >= len(stage_trials) or stage_trials[trial.number].seed != trial.seed:
            raise InputError(
                f"Trial {trial.number} does not belong to this campaign. Pass a trial that ask() returned."
            )
        if stage_trials[trial.number].state is not State.PENDING:
            raise InputError(f"Trial {trial.number} already has a result.")
        return stage_trials[trial.number]

    def _should_store_details(self, trial: Trial, goal: Objective) -> bool:
        """Return whether `trial` is a closing run or the best search trial so far. Details are large."""
        if trial.stage is not Stage.SEARCH:
            return True
        return find_best_trial(self._space, goal, [*self.get_trials(), trial]) in (None, trial)

    def _adopt_identity(self, keep_trials: bool) -> None:
        if conflict := self.find_identity_conflict(keep_trials):
            raise conflict
        stored_identity = self.store.get_identity()
        _, identity = merge_conditions(stored_identity, self.identity, [])
        if stored_identity != identity:
            if stored_identity:
                previous_identity = complete_identity(stored_identity, self.identity)
                for trial in self.get_trials(None):
                    if trial.state is not State.DONE:
                        for directory in self._list_directories(previous_identity, trial):
                            directory.record_owner()
            self.store.set_identity(identity)
        self._adopted_data_version = self.store.get_data_version()

    def _cache_trials(self, trials: list[Trial]) -> None:
        for trial in trials:
            if trial.stage is Stage.SEARCH:
                first_number = self._first_number_by_design.setdefault(make_design_key(trial.design), trial.number)
                replicate_of = first_number if first_number < trial.number else None
                if replicate_of != trial.replicate_of:
                    trial = replace(trial, replicate_of=replicate_of)
            self._trials_by_stage[trial.stage][trial.number : trial.number + 1] = [trial]  # Replaces or appends.


def _apply_outcome[Run: (Trial, Evaluation)](run: Run, outcome: Outcome, required_outputs: list[str]) -> Run:
    results = outcome.results
    failure = str(outcome.failure) if results is None else find_failure(results, required_outputs)
    if results is None or failure is not None:
        return replace(run, state=State.FAILED, failure=escape_text(failure or ""), seconds=outcome.seconds)
    return replace(run, state=State.DONE, outputs=dict(results), seconds=outcome.seconds)


def _get_details(run: Trial | Evaluation, outcome: Outcome) -> Details | None:
    """Return the details of a successful run, unless they are empty."""
    details = outcome.results.details if outcome.results is not None and run.state is State.DONE else Details()
    return details if details.plots or details.scene else None


def require_trial_limit(trial_count: int) -> int:
    """Return `trial_count` if it is at most `MAX_TRIALS`, and raise `InputError` otherwise."""
    if trial_count > MAX_TRIALS:
        raise InputError(f"{trial_count:,} trials are past the limit of {MAX_TRIALS:,} in one campaign.")
    return trial_count
