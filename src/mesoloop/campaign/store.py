"""A campaign's trials in SQLite. Each write is one transaction, and none deletes a trial."""

import json
import math
import sqlite3
import zlib
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from mesoloop.campaign.identity import CONDITIONS_KEY
from mesoloop.core.artifacts import Details
from mesoloop.core.errors import InputError, MesoloopError
from mesoloop.core.estimate import Estimate
from mesoloop.learn.trial import Evaluation, Stage, State, Trial

BASE_FORMAT_VERSION = 2
FORMAT_VERSION = 3  # Adds the table evaluations. A store is upgraded when it first gets conditions.
FILE_NAME = "campaign.sqlite"
LOCK_NAME = "lock"
TRIALS_NAME = "trials"  # The parent of the trial directories.
EVALUATIONS_NAME = "evaluations"  # The locks and records of the trial directories.
TEMPLATE_CACHE_NAME = ".template-files"  # Within TRIALS_NAME.
_BUSY_TIMEOUT_SECONDS = 60
_SCHEMA = f"""
    BEGIN;
    CREATE TABLE identity (name TEXT PRIMARY KEY, value TEXT NOT NULL);
    CREATE TABLE trials (
        number INTEGER NOT NULL, design TEXT NOT NULL, seed INTEGER NOT NULL, stage INTEGER NOT NULL,
        state TEXT NOT NULL, outputs TEXT NOT NULL, failure TEXT, seconds REAL,
        PRIMARY KEY (stage, number)
    );
    CREATE TABLE details (stage INTEGER, number INTEGER, content BLOB NOT NULL, PRIMARY KEY (stage, number));
    PRAGMA user_version = {BASE_FORMAT_VERSION};
    COMMIT;
"""
_EVALUATIONS_SCHEMA = """
    CREATE TABLE evaluations (
        stage INTEGER NOT NULL, number INTEGER NOT NULL, position INTEGER NOT NULL, condition TEXT NOT NULL,
        seed INTEGER NOT NULL, state TEXT NOT NULL, outputs TEXT NOT NULL, failure TEXT, seconds REAL,
        PRIMARY KEY (stage, number, condition)
    )
"""
_DECODING_ERRORS = ValueError, TypeError, KeyError, AttributeError, RecursionError, zlib.error


class Store:
    """The database in `directory`, or in memory without one.

    Any number of processes may read it, and one at a time may write. Nothing is written without the write lock.
    """

    def __init__(self, directory: Path | None) -> None:
        self.name = str(directory or "memory")
        self._lock = FileLock(directory / LOCK_NAME, timeout=0, thread_local=False) if directory else None
        self._has_schema = False
        with self._translate_errors():
            if directory:
                directory.mkdir(parents=True, exist_ok=True)
            self._connection = sqlite3.connect(
                directory / FILE_NAME if directory else ":memory:",
                timeout=_BUSY_TIMEOUT_SECONDS,
                check_same_thread=False,
            )
            self._check_schema()

    def __del__(self) -> None:
        if hasattr(self, "_connection"):
            self._connection.close()

    @contextmanager
    def acquire_write_lock(self) -> Iterator[None]:
        """Hold the writer's lock, which is reentrant. The operating system releases it if the process dies."""
        with self._translate_errors():
            try:
                held_lock = self._lock.acquire() if self._lock else nullcontext()
            except Timeout:
                raise InputError(f"Another process is already running the campaign in {self.name}.") from None
        with held_lock:
            with self._translate_errors():
                if not self._check_schema():
                    self._connection.executescript(_SCHEMA)
            yield

    def get_data_version(self) -> int:
        """Return a number that changes whenever another connection has written."""
        with self._translate_errors():
            return self._connection.execute("PRAGMA data_version").fetchone()[0]

    def get_identity(self) -> dict[str, Any]:
        """Return the space, model, seed and any conditions, or an empty dict for a new store."""
        rows = self._select_rows("SELECT name, value FROM identity")
        try:
            identity = {name: json.loads(value) for name, value in rows}
        except _DECODING_ERRORS:
            raise self._make_corruption_error("the table identity holds invalid JSON") from None
        is_complete = identity.keys() >= {"space", "model", "seed"} and isinstance(identity["space"], dict)
        if not isinstance(identity.get(CONDITIONS_KEY, {}), dict):
            raise self._make_corruption_error("the conditions in the table identity are invalid")
        if not is_complete and rows:
            raise self._make_corruption_error("the table identity lacks the space, the model or the seed")
        return identity

    def set_identity(self, identity: dict[str, Any]) -> None:
        rows = [(name, json.dumps(value)) for name, value in identity.items()]
        with self._translate_errors(), self._connection:
            self._connection.execute("DELETE FROM identity")  # This begins the transaction.
            self._connection.executemany("INSERT INTO identity VALUES (?, ?)", rows)
            if CONDITIONS_KEY in identity and self._get_format_version() < FORMAT_VERSION:
                self._connection.execute(_EVALUATIONS_SCHEMA)
                self._connection.execute(f"PRAGMA user_version = {FORMAT_VERSION}")

    def load_trials(self) -> list[Trial]:
        """Return all trials, ordered by stage and number."""
        rows = self._select_rows(
            "SELECT number, design, seed, stage, state, outputs, failure, seconds FROM trials ORDER BY stage, number"
        )
        identity = self.get_identity()
        if rows and not identity:
            raise self._make_corruption_error("the table identity is empty")
        evaluations = self._load_evaluations() if rows else {}
        trials = []
        counts = Counter[Stage]()
        for row in rows:
            try:
                trial = _decode_trial(row, evaluations.get((row[3], row[0]), []))
                if not trial.design.keys() >= identity["space"].keys():
                    raise ValueError("its design lacks a variable of the space")
                if not all(isinstance(trial.design[name], str | int | float) for name in identity["space"]):
                    raise ValueError("its design has a value that is neither a number nor text")
            except _DECODING_ERRORS as error:
                cause = f"the row of trial {row[0]} in stage {row[3]} is invalid ({error})"
                raise self._make_corruption_error(cause) from None
            if trial.number != counts[trial.stage]:
                raise self._make_corruption_error(
                    f"the row of trial {counts[trial.stage]} in stage {row[3]} is missing"
                )
            counts[trial.stage] += 1
            trials.append(trial)
        return trials

    def save_trials(self, trials: Sequence[Trial], details: Details | None = None) -> None:
        """Insert or update `trials`. `details` belong to the last of them."""
        with self._translate_errors(), self._connection:
            rows = map(_encode_trial, trials)
            self._connection.executemany("INSERT OR REPLACE INTO trials VALUES (?, ?, ?, ?, ?, ?, ?, ?)", rows)
            if evaluation_rows := [row for trial in trials for row in _encode_evaluations(trial)]:
                statement = "INSERT OR REPLACE INTO evaluations VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?)"
                self._connection.executemany(statement, evaluation_rows)
            if details:
                row = int(trials[-1].stage), trials[-1].number, details.to_bytes()
                self._connection.execute("INSERT OR REPLACE INTO details VALUES (?, ?, ?)", row)

    def load_details(self, trial: Trial) -> Details | None:
        query = "SELECT content FROM details WHERE stage = ? AND number = ?"
        rows = self._select_rows(query, int(trial.stage), trial.number)
        try:
            return Details.from_bytes(rows[0][0]) if rows else None
        except _DECODING_ERRORS:
            raise self._make_corruption_error(f"the details of trial {trial.number} are invalid") from None

    def _load_evaluations(self) -> dict[tuple[int, int], list[Evaluation]]:
        """Return the evaluations by the stage and number of their trial."""
        if self._get_format_version() < FORMAT_VERSION:
            return {}
        evaluations = defaultdict(list)
        for stage, number, condition, seed, state, outputs, failure, seconds in self._select_rows(
            "SELECT stage, number, condition, seed, state, outputs, failure, seconds FROM evaluations ORDER BY position"
        ):
            try:
                evaluation = Evaluation(condition, seed, State(state), decode_outputs(outputs), failure, seconds)
            except _DECODING_ERRORS as error:
                cause = f"the evaluation '{condition}' of trial {number} in stage {stage} is invalid ({error})"
                raise self._make_corruption_error(cause) from None
            evaluations[stage, number].append(evaluation)
        return evaluations

    def _get_format_version(self) -> int:
        with self._translate_errors():
            return self._connection.execute("PRAGMA user_version").fetchone()[0]

    def _check_schema(self) -> bool:
        """Return whether the tables exist. Refuse a database of another format."""
        if not self._has_schema:
            version = self._get_format_version()
            if version > FORMAT_VERSION:
                raise InputError(f"{self.name} has store format {version}, which needs a newer mesoloop.")
            if version not in (0, BASE_FORMAT_VERSION, FORMAT_VERSION):
                raise InputError(
                    f"{self.name} has store format {version}, which no release of mesoloop wrote. "
                    "Move that directory away to start again."
                )
            self._has_schema = version != 0
        return self._has_schema

    def _select_rows(self, query: str, *parameters: int) -> list[Any]:
        with self._translate_errors():
            return self._connection.execute(query, parameters).fetchall() if self._check_schema() else []

    @contextmanager
    def _translate_errors(self) -> Iterator[None]:
        try:
            yield
        except (sqlite3.Error, OSError) as error:
            raise MesoloopError(f"Cannot use the results in {self.name}: {error}.") from error

    def _make_corruption_error(self, cause: str) -> InputError:
        return InputError(
            f"{FILE_NAME} in {self.name} is damaged: {cause}. Nothing was changed. Repair the row or restore a backup. "
            "To exclude a trial, set its state to 'failed' and its outputs to '{}'."
        )


def is_store_path(path: Path) -> bool:
    """Return whether `path` is, or lies within, a file or directory that a campaign manages."""
    path = path.resolve()
    return any(
        (part.parent / FILE_NAME).exists()
        and (part.name.lower().startswith(FILE_NAME) or part.name.lower() in (LOCK_NAME, TRIALS_NAME, EVALUATIONS_NAME))
        for part in (path, *path.parents)
    )


def encode_outputs(outputs: dict[str, Estimate]) -> str:
    return json.dumps({name: estimate.to_json() for name, estimate in outputs.items()})


def decode_outputs(text: str) -> dict[str, Estimate]:
    """Parse stored outputs, checking only their types. The validation in `Estimate` would dominate `status`."""
    outputs = {}
    for name, fields in json.loads(text).items():
        value, error = fields["value"], fields["error"]
        estimate = object.__new__(Estimate)
        vars(estimate).update(
            fields, value=math.nan if value is None else float(value), error=None if error is None else float(error)
        )
        outputs[name] = estimate
    return outputs


def _encode_trial(trial: Trial) -> tuple[Any, ...]:
    return (
        trial.number,
        json.dumps(trial.design),
        trial.seed,
        int(trial.stage),
        trial.state.value,
        encode_outputs(trial.outputs),
        trial.failure,
        trial.seconds,
    )


def _encode_evaluations(trial: Trial) -> Iterator[tuple[Any, ...]]:
    for position, item in enumerate(trial.evaluations):
        key = int(trial.stage), trial.number, position, item.condition
        yield *key, item.seed, item.state.value, encode_outputs(item.outputs), item.failure, item.seconds


def _decode_trial(row: Sequence[Any], evaluations: list[Evaluation]) -> Trial:
    number, design, seed, stage, state, outputs, failure, seconds = row
    fields = number, json.loads(design), seed, Stage(stage), State(state), decode_outputs(outputs), failure, seconds
    return Trial(*fields, evaluations=tuple(evaluations))
