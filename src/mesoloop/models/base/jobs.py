"""Run a program or a function in a supervised process, with a timeout. No descendant outlives the job."""

import contextlib
import os
import pickle
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import IO, Any

import psutil

from mesoloop.core import progress, trial_checkpoint
from mesoloop.core.errors import MesoloopError, describe_error, raise_if_run_must_stop
from mesoloop.learn.trial import current_context
from mesoloop.models.base import supervisor

_TERMINATION_TIMEOUT_SECONDS = 10
_STDERR_DESCRIPTOR = 2
_CALL_SCRIPT = f"import sys; sys.path[:] = sys.argv[2:]; from {__name__} import serve_call; serve_call(sys.argv[1])"


def run_program(
    arguments: list[str],
    name: str,
    timeout_minutes: float | None,
    output: IO[bytes] | int,
    working_directory: Path | None = None,
    on_start: Callable[[psutil.Process], None] | None = None,
) -> int:
    """Run `arguments` and return the exit status. `name` identifies the job in the timeout error."""
    with subprocess.Popen(
        [sys.executable, "-P", supervisor.__file__, str(os.getpid()), *arguments],
        cwd=working_directory,
        stdin=subprocess.DEVNULL,
        stdout=output,
        stderr=output,
        start_new_session=True,  # The supervisor must survive a kill of this process group in order to clean up.
    ) as process:
        try:
            if on_start:
                on_start(psutil.Process(process.pid))
            return process.wait(timeout_minutes and 60 * timeout_minutes)
        except subprocess.TimeoutExpired:
            raise MesoloopError(f"{name} ran past timeout_minutes = {timeout_minutes:g}") from None
        finally:
            if process.poll() is None:
                stop_job(process.pid)


def stop_job(pid: int, create_time: float | None = None) -> None:
    """Terminate process `pid` and its descendants. `create_time` distinguishes it from a reused PID."""
    with contextlib.suppress(psutil.Error):
        process = psutil.Process(pid)
        if create_time in (None, process.create_time()) and process.status() != psutil.STATUS_ZOMBIE:
            supervisor.kill_descendants(process)
            process.terminate()
            try:
                process.wait(_TERMINATION_TIMEOUT_SECONDS)
            except psutil.TimeoutExpired:
                process.kill()


def call_with_timeout(function: Callable[[], Any], name: str, timeout_minutes: float) -> Any:
    """Return `function()`, called in a new process that has the current trial directory and context."""
    with tempfile.TemporaryDirectory(prefix="mesoloop-") as directory:
        request = function, trial_checkpoint.current_directory.get(), current_context.get()
        (Path(directory) / "request").write_bytes(pickle.dumps(request))
        arguments = [sys.executable, "-c", _CALL_SCRIPT, directory, *map(str, sys.path)]
        status = run_program(arguments, name, timeout_minutes, _STDERR_DESCRIPTOR)
        if status or not (Path(directory) / "response").exists():
            raise MesoloopError(f"The process of {name} ended with status {status} before it returned a result")
        result, error = pickle.loads((Path(directory) / "response").read_bytes())
    if error:
        raise error
    return result


def serve_call(directory: str) -> None:
    """Entry point of the process that `call_with_timeout` starts."""
    progress.silence_progress()
    function, trial_directory, context = pickle.loads((Path(directory) / "request").read_bytes())
    try:
        with trial_checkpoint.use_trial_directory(trial_directory), current_context.set(context):
            response = pickle.dumps((function(), None))
    except (Exception, SystemExit) as error:
        try:
            raise_if_run_must_stop(error, trial_directory)
            raise MesoloopError(describe_error(error)) from None
        except (MesoloopError, OSError) as portable_error:
            response = pickle.dumps((None, portable_error))
    (Path(directory) / "response").write_bytes(response)
    sys.stdout.flush()
    os._exit(0)  # A thread or a pool that the function left running must not delay its result.
