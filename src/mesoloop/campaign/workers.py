"""Evaluate a trial, in this process or in a worker process on this machine."""

import contextlib
import multiprocessing
import os
import signal
import threading
import time
import uuid
from collections.abc import Callable
from concurrent.futures import BrokenExecutor, Executor, Future
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from mesoloop.campaign.results import convert_outputs
from mesoloop.campaign.trial_directory import TrialDirectory
from mesoloop.core import progress, trial_checkpoint
from mesoloop.core.artifacts import Results
from mesoloop.core.errors import describe_error, raise_if_run_must_stop
from mesoloop.learn.space.space import Design
from mesoloop.learn.trial import NO_CONTEXT, EvaluationContext, current_context

type Evaluate = Callable[[Design, int], Any]

_SINGLE_THREAD_ENVIRONMENT = dict.fromkeys(("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"), "1")
_TOKEN_VARIABLE = "MESOLOOP_WORKER_TOKEN"  # Every descendant of a worker inherits it, even one that detaches.
_MIN_SECONDS_TO_SAVE_RESULT = 1.0
_POLL_SECONDS = 0.5


@dataclass(frozen=True)
class Outcome:
    """The `results` of an evaluation, or else the `failure` message."""

    results: Results | None = None
    failure: str | None = None
    seconds: float | None = None


def run_trial(
    evaluate: Evaluate,
    design: Design,
    seed: int,
    goal_outputs: list[str],
    directory: TrialDirectory | None,
    use_lock: bool = True,
    context: EvaluationContext = NO_CONTEXT,
) -> Outcome | None:
    """Evaluate one trial, in the worker. Return None if a later request for the same trial has replaced this one.

    A Dask worker continues an evaluation after its run has stopped. The resumed run waits for it and takes its result.
    Without `use_lock`, the caller guarantees that no other evaluation of this trial overlaps this one.
    """
    if directory is None:
        return _evaluate_design(evaluate, design, seed, goal_outputs, None, context)
    with directory.acquire_lock() if use_lock else contextlib.nullcontext(True) as is_acquired:
        if not is_acquired:
            return None
        if saved_result := directory.load_result():
            results, seconds = saved_result
            return Outcome(results, seconds=seconds)
        earlier_seconds = directory.start_evaluation()
        outcome = _evaluate_design(evaluate, design, seed, goal_outputs, directory.path, context)
        seconds = earlier_seconds + (outcome.seconds or 0)
        if outcome.results is not None and (seconds > _MIN_SECONDS_TO_SAVE_RESULT or directory.path.exists()):
            directory.save_result(outcome.results, seconds)
        return replace(outcome, seconds=seconds)


def _evaluate_design(
    evaluate: Evaluate,
    design: Design,
    seed: int,
    goal_outputs: list[str],
    trial_directory: Path | None,
    context: EvaluationContext,
) -> Outcome:
    """Call `evaluate`, and return validated estimates or a message. Both can always be pickled and stored."""
    start_time = time.perf_counter()
    try:
        with trial_checkpoint.use_trial_directory(trial_directory), current_context.set(context):
            outcome = Outcome(convert_outputs(evaluate(dict(design), seed), goal_outputs))
    except (Exception, SystemExit) as error:
        raise_if_run_must_stop(error, trial_directory)
        outcome = Outcome(failure=describe_error(error))
    return replace(outcome, seconds=time.perf_counter() - start_time)


class InProcessExecutor(Executor):
    """An executor that runs each task synchronously, in `submit`."""

    def submit(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Future[Any]:
        future: Future[Any] = Future()
        future.set_result(function(*args, **kwargs))
        return future


class _Worker:
    """A process pool of size one, so that its crash affects no other task. `index` selects its GPU."""

    def __init__(self, index: int) -> None:
        import loky

        self._token = uuid.uuid4().hex
        environment = _SINGLE_THREAD_ENVIRONMENT | {"MESOLOOP_WORKER": str(index), _TOKEN_VARIABLE: self._token}
        self.pool = loky.ProcessPoolExecutor(
            1, initializer=_initialize_worker, initargs=(os.getpid(),), env=environment
        )
        self.last_task: Future[Any] | None = None
        self._is_submitting = False

    def submit(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Future[Any]:
        # Ctrl-C can arrive after the pool has queued the task, and before `last_task` refers to it.
        self._is_submitting = True
        self.last_task = self.pool.submit(function, *args, **kwargs)
        self._is_submitting = False
        return self.last_task

    @property
    def is_busy(self) -> bool:
        return self.last_task is not None and not self.last_task.done()

    @property
    def has_failed(self) -> bool:
        return self.last_task is not None and self.last_task.done() and self.last_task.exception() is not None

    def shut_down(self) -> None:
        self.pool.shutdown(kill_workers=self.is_busy or self._is_submitting)
        _kill_processes_with_token(self._token)


class WorkerProcessExecutor(Executor):
    """An executor with one worker process for each running task."""

    def __init__(self) -> None:
        self._workers: dict[int, _Worker] = {}

    def submit(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Future[Any]:
        for index in [index for index, worker in self._workers.items() if worker.has_failed]:
            self._workers.pop(index).shut_down()  # Its descendants may still be writing in the trial directory.
        busy_indices = {index for index, worker in self._workers.items() if worker.is_busy}
        index = min(set(range(len(busy_indices) + 1)) - busy_indices)
        if index not in self._workers:
            self._workers[index] = _Worker(index)
        try:
            return self._workers[index].submit(function, *args, **kwargs)
        except BrokenExecutor:  # It was killed while idle.
            self._workers.pop(index).shut_down()
            return self.submit(function, *args, **kwargs)

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        while self._workers:
            self._workers.popitem()[1].shut_down()


def _kill_processes_with_token(token: str) -> None:
    import psutil

    for process in psutil.process_iter():
        with contextlib.suppress(psutil.Error, OSError):
            if process.pid != os.getpid() and process.environ().get(_TOKEN_VARIABLE) == token:
                for descendant in *process.children(recursive=True), process:
                    with contextlib.suppress(psutil.Error):
                        descendant.kill()


def _initialize_worker(coordinator_pid: int) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The coordinator handles Ctrl-C.
    progress.silence_progress()
    multiprocessing.set_start_method(None, force=True)  # The children of a model's own pool cannot use loky's method.
    token = os.environ[_TOKEN_VARIABLE]

    def exit_with_coordinator() -> None:
        while os.getppid() == coordinator_pid:
            time.sleep(_POLL_SECONDS)
        _kill_processes_with_token(token)
        os._exit(1)

    if os.name == "posix":
        threading.Thread(target=exit_with_coordinator, daemon=True).start()
