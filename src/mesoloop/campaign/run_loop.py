"""The loop of `Campaign.run`: the search, then the closing runs that the goal requests, and the predictions."""

import math
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from time import monotonic
from typing import TYPE_CHECKING

import numpy as np

from mesoloop.campaign.condition_predictions import PredictionDesigns, plan_prediction_runs
from mesoloop.campaign.dispatch import Dispatcher, RequestTasks, Task
from mesoloop.campaign.proposals import Proposer
from mesoloop.campaign.repository import PROPOSAL_STREAM, TrialRepository
from mesoloop.core.errors import InputError, MesoloopError
from mesoloop.core.progress import ProgressTask, track_progress
from mesoloop.learn.objectives.closing import ClosingContext
from mesoloop.learn.objectives.posterior import can_fit
from mesoloop.learn.trial import Evaluation, Stage, State, Trial

if TYPE_CHECKING:
    from mesoloop.campaign.campaign import Answer, Campaign

# A run in which no trial has succeeded stops after this many failures, or sooner if all suggest a misspelled goal.
_MAX_INITIAL_FAILURES = 10
_MAX_MISSPELLED_GOAL_FAILURES = 3
_MISSPELLED_GOAL_PATTERN = re.compile(r"Unknown output in the goal .* Did you mean")


@dataclass(frozen=True)
class Budget:
    """The limits of a search. `trial_count` and `cost` include the stored trials, and `seconds` is for this run."""

    trial_count: int
    cost: float = math.inf
    seconds: float = math.inf


@dataclass(kw_only=True)
class RunLoop:
    """One call of `Campaign.run`, with validated arguments. The caller holds the repository's write lock."""

    campaign: Campaign
    repository: TrialRepository
    proposer: Proposer
    dispatcher: Dispatcher
    limit_threads: Callable[[], AbstractContextManager[object]]
    budget: Budget
    batch_size: int | None
    confirmation_count: int
    finalist_count: int
    on_trial: Callable[[Trial], None] | None
    _start_time: float = 0.0
    _is_cost_spent: bool = False

    def run(self, expected_seconds: float | None) -> Answer | None:
        """Run all remaining trials, and return the answer, or None if too few trials succeeded for a fit."""
        goal = self.campaign.goal
        self._start_time = monotonic()
        self._reset_initial_failures()
        trials = self.repository.get_trials()
        pending_trials = [trial for trial in trials if trial.state is State.PENDING]
        remaining_count = max(self.budget.trial_count - (len(trials) - len(pending_trials)), 0)
        total_count = remaining_count + goal.count_closing_runs(self.confirmation_count)
        is_count_known = min(self.budget.cost, self.budget.seconds) == math.inf
        with track_progress("Trials", total_count if is_count_known else None, expected_seconds) as progress:
            self._run_trials(pending_trials, progress, self._request_search_tasks)
            self._require_any_success(max_failures=1)
            if not can_fit(goal, self.repository.get_trials()):
                return None
            while closing_trials := self._request_closing_trials():
                progress.set_remaining(len(closing_trials))
                self._run_trials(closing_trials, progress)
            return self.campaign.best()

    def _reset_initial_failures(self) -> None:
        """Make the runs of a condition pending again if none has succeeded, since the user may have fixed the cause."""
        conditions = self.repository.conditions
        trials = self.repository.get_trials()
        names = [name for name in self._list_searched_conditions() if not _has_success(trials, name)]
        if None in names:
            reset_trials = [replace(trial, state=State.PENDING, failure=None, evaluations=()) for trial in trials]
        else:
            predictions = self.repository.get_trials(Stage.PREDICTION)
            names += [name for name in conditions.predicted_names if not _has_success(predictions, name)]
            reset_trials = []
            for trial in trials + predictions:
                evaluations = tuple(
                    Evaluation(item.condition, item.seed) if item.condition in names and item.failure else item
                    for item in trial.evaluations
                )
                if evaluations != trial.evaluations:
                    reset_trials.append(conditions.merge_evaluations(trial, evaluations))
        self.repository.save_trials(reset_trials)

    def _list_searched_conditions(self) -> list[str | None]:
        """Return the names of the searched conditions, or None to stand for the trials of a campaign without any."""
        return [*self.repository.conditions.searched_names] or [None]

    def _run_trials(
        self, trials: list[Trial], progress: ProgressTask, request_tasks: RequestTasks = lambda *_: []
    ) -> None:
        goal = self.campaign.goal
        for result in self.dispatcher.run_tasks(self.repository.create_tasks(trials, goal), request_tasks):
            if result is None:
                progress.advance(0)
            else:
                trial = self.repository.finish_task(*result, goal)
                progress.advance(1 / (len(trial.evaluations) or 1))
                if self.on_trial and trial.state is not State.PENDING:
                    self.on_trial(trial)
            self._require_any_success(_MAX_INITIAL_FAILURES)

    def _request_search_tasks(self, idle_worker_count: int, busy_worker_count: int) -> list[Task]:
        tasks: list[Task] = []
        # A trial has at most this many tasks. With adaptive conditions it may have fewer, and the loop repeats.
        max_task_count = len(self._list_searched_conditions())
        while len(tasks) < idle_worker_count:
            if self.batch_size is None:
                count = math.ceil((idle_worker_count - len(tasks)) / max_task_count)
            elif busy_worker_count or tasks:
                break
            else:
                count = self.batch_size - len(self.repository.get_trials()) % self.batch_size
            trials = self._add_search_trials(count)
            tasks += self.repository.create_tasks(trials, self.campaign.goal)
            if len(trials) < count:
                break
        return tasks

    def _add_search_trials(self, count: int) -> list[Trial]:
        """Propose up to `count` trials, unless the budget is spent or the goal is satisfied."""
        trials = self.repository.get_trials()
        count = min(count, self.budget.trial_count - len(trials))
        if count <= 0 or self._is_cost_spent or monotonic() - self._start_time >= self.budget.seconds:
            return []
        with self.limit_threads():
            if self.campaign.goal.is_satisfied(self.campaign.space.with_target_fidelity(), trials):
                return []
            new_trials = self.proposer.add_trials(count, self.budget.cost)
        self._is_cost_spent = len(new_trials) < count and math.isfinite(self.budget.cost)
        return new_trials

    def _request_closing_trials(self) -> list[Trial]:
        context = ClosingContext(
            space=self.campaign.space.with_target_fidelity(),
            runs=self.repository.get_goal_runs(),
            confirmation_count=self.confirmation_count,
            finalist_count=self.finalist_count,
            rng=np.random.default_rng([self.campaign.seed, PROPOSAL_STREAM, 0, Stage.TEST]),
            get_answer=self.campaign.best,
        )
        with self.limit_threads():
            plan = self.campaign.goal.plan_closing_runs(context)
        trials = plan.pending_trials + self.repository.add_trials(plan.new_designs, plan.stage)
        if self.repository.conditions.predicted_names and (not trials or plan.stage is Stage.CONFIRMATION):
            trials += self._request_prediction_trials()  # Confirmations do not change the answer's design.
        return trials

    def _request_prediction_trials(self) -> list[Trial]:
        designs = PredictionDesigns.from_answer(self.campaign.space.with_target_fidelity(), self.campaign.best())
        runs = self.repository.get_trials(Stage.PREDICTION)
        names = self.repository.conditions.predicted_names
        plan = plan_prediction_runs(designs, names, runs, max(self.confirmation_count, 1))
        pending_trials = [
            trial
            for trial in runs
            if trial.state is State.PENDING and trial.design in (designs.center, *designs.displaced)
        ]
        return pending_trials + self.repository.add_trials(
            [design for design, _ in plan], Stage.PREDICTION, [names for _, names in plan]
        )

    def _require_any_success(self, max_failures: int) -> None:
        """Raise if, under some condition, no search run has succeeded and at least `max_failures` have failed."""
        trials = self.repository.get_trials()
        for name in self._list_searched_conditions():
            if _has_success(trials, name):
                continue
            failures = [run.failure or "" for run in _iterate_runs(trials, name) if run.state is State.FAILED]
            is_misspelled = all(map(_MISSPELLED_GOAL_PATTERN.match, failures))
            if len(failures) >= min(max_failures, _MAX_MISSPELLED_GOAL_FAILURES if is_misspelled else max_failures):
                error_class = InputError if is_misspelled else MesoloopError
                subject = "trials" if name is None else f"evaluations of the condition '{name}'"
                raise error_class(f"All {len(failures)} {subject} so far have failed. The last: {failures[-1]}")


def _iterate_runs(trials: Sequence[Trial], condition: str | None) -> Iterator[Trial | Evaluation]:
    """Yield the evaluations under `condition`, or with None the trials themselves."""
    if condition is None:
        return iter(trials)
    return (item for trial in trials for item in trial.evaluations if item.condition == condition)


def _has_success(trials: Sequence[Trial], condition: str | None) -> bool:
    return any(run.state is State.DONE for run in _iterate_runs(trials, condition))
