"""Keep workers busy with trials, and resubmit those whose worker died."""

import functools
import re
import warnings
from collections import Counter
from collections.abc import Callable, Iterator
from concurrent.futures import FIRST_COMPLETED, BrokenExecutor, CancelledError, Executor, Future, wait
from dataclasses import dataclass
from typing import Any

from mesoloop.campaign.conditions import Condition
from mesoloop.campaign.trial_directory import TrialDirectory
from mesoloop.campaign.workers import Evaluate, InProcessExecutor, Outcome, run_trial
from mesoloop.core.errors import MesoloopError, describe_error
from mesoloop.core.resources import count_cpus
from mesoloop.learn.objectives.goals import Target
from mesoloop.learn.space.space import Design
from mesoloop.learn.trial import EvaluationContext, Stage, Trial

type RequestTasks = Callable[[int, int], list[Task]]  # Takes the numbers of idle and of busy workers.

# Limits on the worker deaths of one trial without a new checkpoint in between.
_MAX_CRASHES = 2
_MAX_KILLS = 30
_EXTERNAL_SIGNAL = re.compile("SIGKILL|SIGTERM")


@dataclass(frozen=True)
class Task:
    """One call of `evaluate`: a trial, or its evaluation under one condition.

    Attributes:
        required_outputs: The outputs that the call must return, without a condition's prefix.
        targets: The goal's targets for those outputs.
    """

    trial: Trial
    condition: Condition | None
    seed: int
    required_outputs: list[str]
    targets: dict[str, Target]
    directory: TrialDirectory | None


class Dispatcher:
    """Runs up to `worker_count` tasks concurrently on `executor`.

    With a `worker_count` of 0, it uses the executor's own `worker_count` if there is one, and else the CPU count.
    """

    def __init__(self, evaluate: Evaluate, executor: Executor, worker_count: int) -> None:
        self._evaluate = evaluate
        self._executor = executor
        self._worker_count = worker_count
        self._death_counts: Counter[tuple[Stage, int, int, float]] = Counter()

    def run_tasks(self, queue: list[Task], request_tasks: RequestTasks) -> Iterator[tuple[Task, Outcome] | None]:
        """Yield outcomes until `queue` is empty and `request_tasks` adds nothing, and None at least once a second."""
        running: dict[Future[Outcome | None], Task] = {}
        while True:
            idle_count = max(self._get_worker_count() - len(running), 0)
            if not queue and idle_count:
                queue = request_tasks(idle_count, len(running))
            for task in queue[:idle_count]:
                running[self._submit_task(task)] = task
            queue = queue[idle_count:]
            if not running:
                return
            wait(running, timeout=1, return_when=FIRST_COMPLETED)
            finished = [future for future in running if future.done()]
            for future in sorted(finished, key=_has_failed):  # Store the results before an error stops the run.
                task = running.pop(future)
                if outcome := self._get_outcome(future, task):
                    yield task, outcome
                else:
                    queue.insert(0, task)
            yield None

    def _get_worker_count(self) -> int:
        return self._worker_count or getattr(self._executor, "worker_count", 0) or count_cpus()

    def _submit_task(self, task: Task) -> Future[Outcome | None]:
        directory = task.directory
        is_locked = directory is not None and directory.is_locked()
        if directory and is_locked:
            message = f"A worker is still evaluating {directory.path.name} for an earlier run. Waiting for it to end."
            warnings.warn(message, stacklevel=1)
        # An evaluation in this process cannot outlive the run, whose write lock already excludes other runs.
        use_lock = is_locked or not isinstance(self._executor, InProcessExecutor)
        evaluate = self._evaluate
        if task.condition:
            evaluate = functools.partial(_evaluate_condition, evaluate, task.condition)
        context = EvaluationContext(task.trial.stage, task.targets)
        arguments = task.trial.design, task.seed, task.required_outputs, directory, use_lock, context
        return self._executor.submit(run_trial, evaluate, *arguments)

    def _get_outcome(self, future: Future[Outcome | None], task: Task) -> Outcome | None:
        """Return the outcome of a finished future, or None if its worker died and the task must be resubmitted."""
        try:
            return future.result()
        except CancelledError:
            raise MesoloopError(
                "The connection to the scheduler was lost. Finished trials are kept; run again to resume."
            ) from None
        except OSError, MesoloopError:
            raise
        except Exception as error:
            if not isinstance(error, BrokenExecutor) and type(error).__name__ != "KilledWorker":
                raise MesoloopError(f"The workers cannot run a trial: {describe_error(error)}") from error
            was_killed = not isinstance(error, BrokenExecutor) or _EXTERNAL_SIGNAL.search(str(error))
        checkpoint_time = task.directory.get_checkpoint_time() if task.directory else 0
        key = task.trial.stage, task.trial.number, task.seed, checkpoint_time
        self._death_counts[key] += 1
        if self._death_counts[key] < (_MAX_KILLS if was_killed else _MAX_CRASHES):
            return None
        cause = "for lack of memory or of time" if was_killed else "by a crash"
        return Outcome(failure=f"its worker died {self._death_counts[key]} times, {cause}")


def _evaluate_condition(evaluate: Evaluate, condition: Condition, design: Design, seed: int) -> Any:
    return evaluate(condition.apply(design), seed)


def _has_failed(future: Future[Outcome | None]) -> bool:
    return future.cancelled() or future.exception() is not None
