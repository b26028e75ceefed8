"""Ownership of a trial's directory: one model identity, and one live evaluation at a time.

The lock and the record of an unfinished trial lie outside its directory, which holds only the model's own files.
"""

import base64
import contextlib
import itertools
import json
import re
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from mesoloop.campaign.identity import CONDITIONS_KEY, Identity, compute_digest, get_revision, omit_revision
from mesoloop.campaign.store import EVALUATIONS_NAME, TRIALS_NAME, decode_outputs, encode_outputs
from mesoloop.core import trial_checkpoint
from mesoloop.core.artifacts import Details, Results
from mesoloop.core.files import open_atomic
from mesoloop.learn.trial import Trial

_POLL_SECONDS = 0.2
_UNSAFE_CHARACTERS = re.compile(r"[^A-Za-z0-9_-]+")


@dataclass(frozen=True)
class TrialDirectory:
    """The directory of one trial or of one of its evaluations, and the identity of the model that evaluates it.

    Attributes:
        owner: A digest of the model, the design, the seed and the condition. It omits `revision`, since a job's
            restart files do not depend on it, and a checkpoint's key includes it.
    """

    path: Path
    owner: str
    revision: int

    @classmethod
    def from_trial(
        cls, results_directory: Path, identity: Identity, trial: Trial, condition: str | None = None
    ) -> TrialDirectory:
        """Return the directory of `trial`, or of its evaluation under `condition`."""
        name = f"{trial.stage.name.lower()}-{trial.number}"
        inputs = [omit_revision(identity["model"]), trial.design, trial.seed]
        if condition is not None:
            name += f"-{_make_file_name(condition)}"
            inputs.append(identity.get(CONDITIONS_KEY, {}).get(condition))
        return cls(results_directory.absolute() / TRIALS_NAME / name, compute_digest(inputs), get_revision(identity))

    @cached_property
    def _metadata_directory(self) -> Path:
        return self.path.parents[1] / EVALUATIONS_NAME

    def is_locked(self) -> bool:
        if not self._get_metadata_path("lock").exists():
            return False
        try:
            with self._create_lock():
                return False
        except Timeout:
            return True

    @contextmanager
    def acquire_lock(self) -> Iterator[bool]:
        """Wait for any live evaluation to end. Yield False, without the lock, if a later request replaces this one."""
        lock = self._create_lock()
        waiter_path = self._get_metadata_path("waiter")
        token = None
        self._metadata_directory.mkdir(parents=True, exist_ok=True)
        while True:
            try:
                lock.acquire()
                break
            except Timeout:
                if token is None:
                    token = uuid.uuid4().hex
                    with open_atomic(waiter_path) as file:
                        file.write(token.encode())
            time.sleep(_POLL_SECONDS)
            if _read_text(waiter_path) != token:
                yield False
                return
        try:
            yield True
        finally:
            lock.release()

    def load_result(self) -> tuple[Results, float] | None:
        """Return the outputs and seconds of an evaluation that finished after its run had stopped, if there is one."""
        record = self._read_record()
        if record.get("owner") != self.owner or record.get("revision") != self.revision or "outputs" not in record:
            return None
        details = Details.from_bytes(base64.b64decode(record["details"]))
        return Results(decode_outputs(record["outputs"]), details), record["seconds"]

    def save_result(self, results: Results, seconds: float) -> None:
        details = base64.b64encode(results.details.to_bytes()).decode()
        self._write_record(outputs=encode_outputs(results), details=details, seconds=seconds, revision=self.revision)

    def start_evaluation(self) -> float:
        """Take ownership, and return the seconds of the earlier evaluations whose files this one inherits."""
        record = self._read_record()
        previous_owner = record.get("owner", self.owner)
        earlier_seconds = 0.0
        if previous_owner != self.owner:
            self._move_superseded_directory(previous_owner)
            self._write_record()  # Before the next rename, so that a kill cannot leave files under the wrong owner.
            with contextlib.suppress(FileNotFoundError):
                self._get_superseded_path(self.owner).rename(self.path)
        elif "start_time" in record and self.path.exists():
            last_write_time = max(map(_get_modification_time, [self.path, *self.path.rglob("*")]))
            earlier_seconds = record["seconds"] + max(last_write_time - record["start_time"], 0)
        self._write_record(seconds=earlier_seconds, start_time=time.time())
        return earlier_seconds

    def record_owner(self) -> None:
        """Mark existing files as this model's, before the campaign adopts another."""
        if self.path.exists() and not self._read_record():
            self._write_record()

    def get_checkpoint_time(self) -> float:
        return max(map(_get_modification_time, trial_checkpoint.list_checkpoint_files(self.path)), default=0)

    def remove_temporary_files(self) -> None:
        """Remove the checkpoints and the metadata of a trial whose outcome is stored."""
        if self.path.exists():
            for path in trial_checkpoint.list_checkpoint_files(self.path):
                path.unlink(missing_ok=True)
            with contextlib.suppress(OSError):
                self.path.rmdir()
        for extension in "json", "waiter", "lock":
            self._get_metadata_path(extension).unlink(missing_ok=True)

    def _move_superseded_directory(self, owner: str) -> None:
        if self.path.exists():
            suffixes = itertools.chain([owner], (f"{owner}-{index}" for index in itertools.count(2)))
            self.path.rename(next(path for path in map(self._get_superseded_path, suffixes) if not path.exists()))

    def _get_superseded_path(self, suffix: str) -> Path:
        return self.path.with_name(f"{self.path.name}.superseded-{suffix}")

    def _get_metadata_path(self, extension: str) -> Path:
        return self._metadata_directory / f"{self.path.name}.{extension}"

    def _create_lock(self) -> FileLock:
        return FileLock(self._get_metadata_path("lock"), timeout=0)

    def _read_record(self) -> dict[str, Any]:
        try:
            return dict(json.loads(_read_text(self._get_metadata_path("json")) or "{}"))
        except ValueError, TypeError:
            return {"owner": "unknown"}

    def _write_record(self, **fields: Any) -> None:
        path = self._get_metadata_path("json")
        self._metadata_directory.mkdir(exist_ok=True)
        # Without a trial directory a partial write loses nothing, so fast trials skip the fsync.
        with open_atomic(path) if self.path.exists() else path.open("wb") as file:
            file.write(json.dumps({"owner": self.owner} | fields).encode())


def _make_file_name(condition: str) -> str:
    """Return a portable file name that differs for each `condition`."""
    name = _UNSAFE_CHARACTERS.sub("_", condition)
    return name if name == condition else f"{name}-{compute_digest(condition)}"


def _read_text(path: Path) -> str | None:
    try:
        return path.read_text("utf-8")
    except FileNotFoundError:
        return None


def _get_modification_time(path: Path) -> float:
    try:
        return path.stat().st_mtime
    except OSError:
        return 0
