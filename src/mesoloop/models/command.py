"""An external program as a model: render a template directory, run a command in it, and parse its output files."""

import hashlib
import json
import os
import re
import shutil
import stat
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, Self

import psutil
from pydantic import ConfigDict, Field, PositiveFloat

from mesoloop.campaign.store import TEMPLATE_CACHE_NAME
from mesoloop.core.artifacts import Details, Plot, Results
from mesoloop.core.errors import (
    InputError,
    MesoloopError,
    raise_if_run_must_stop,
    resolve_name,
)
from mesoloop.core.estimate import Estimate
from mesoloop.core.trial_checkpoint import trial_folder
from mesoloop.models.base.jobs import run_program, stop_job
from mesoloop.models.base.model import Output, SnapshotModel
from mesoloop.models.base.readers import Column, JsonKey, parse_json_estimate, read_json
from mesoloop.models.base.template import (
    DESIGN_FILE,
    TemplateFile,
    capture_template,
    fill_placeholders,
    find_placeholders,
    get_placeholder_names,
)

if TYPE_CHECKING:
    from mesoloop.models.base.analyses import Analysis

LOG_FILE = "output.log"
RESULTS_FILE = "results.json"
_MARKER_FILE = ".process"  # The job's digest, then the PID and creation time of its process.
_LOG_TAIL_BYTES = 2000


@dataclass(frozen=True)
class _AnalysisOutput:
    """An output of a trajectory analysis. Outputs with equal `analysis` share one pass over the trajectory."""

    analysis: Analysis
    output_name: str


type _Reader = _AnalysisOutput | Column | JsonKey


class Command(SnapshotModel):
    """Runs an external program once for each trial.

    A placeholder `{{name}}`, in the template's text files and in `command`, is replaced by a design variable, by an
    extra setting, by `seed`, or by an expression of those.

    Attributes:
        command: The program and its arguments. They are not passed through a shell.
        template: Path of the directory that is copied for each job.
        measure: The source of each output, by name. By default, the outputs are the keys of results.json.
        timeout_minutes: Wall-time limit of one attempt, in minutes.
        retries: Number of further attempts after a failure.
    """

    model_config = ConfigDict(extra="allow")
    revision: ClassVar[int] = 2
    snapshot_setting: ClassVar = "template"
    placeholder_settings: ClassVar = ("command",)

    command: list[str] = Field(min_length=1)
    template: str | None = None
    measure: dict[str, dict[str, Any]] = {}  # noqa: RUF012 (pydantic copies it)
    timeout_minutes: PositiveFloat | None = None
    retries: int = Field(1, ge=0, le=20)

    @property
    def outputs(self) -> dict[str, Output]:
        return dict.fromkeys(self.measure, Output())

    def resolve_paths(self, base_directory: Path) -> Self:
        if not self.template:
            return self
        return self.with_design({"template": str(base_directory.absolute() / self.template)})

    def capture_snapshot(self) -> dict[Path, TemplateFile]:
        return capture_template(Path(self.template)) if self.template else {}

    def _create_readers(self) -> dict[str, _Reader]:
        return {name: _create_reader(name, measure) for name, measure in self.measure.items()}

    def uses_extra_setting(self, name: str) -> bool:
        if self._mentions_design_file():
            return True
        word = re.compile(rf"(?<!\w){re.escape(name)}(?!\w)", re.IGNORECASE)
        return any(map(word.search, self._list_placeholders()))

    def check(self) -> None:
        self._create_readers()
        names = list(self.model_extra or {})
        unused_names = set(names) - get_placeholder_names(self._list_placeholders(), [*names, "seed"])
        if unused_names and not self._mentions_design_file():
            name = min(unused_names)
            raise InputError(
                f"The command cannot depend on '{name}': neither {{{{{name}}}}} nor {DESIGN_FILE} appears."
            )

    def _list_placeholders(self) -> set[str]:
        placeholders = {source for argument in self.command for source in find_placeholders(argument.encode())}
        return placeholders.union(*(file.placeholders for file in self.get_snapshot().values()))

    def _mentions_design_file(self) -> bool:
        is_in_command = any(DESIGN_FILE in argument for argument in self.command)
        return is_in_command or any(file.mentions_design_file for file in self.get_snapshot().values())

    def check_machine(self) -> None:
        program = self.command[0]
        if not shutil.which(program) and Path(program) not in self.get_snapshot() and "{{" not in program:
            hint = ' Each argument is a separate list item, as in ["lmp", "-in", "in.job"].' if " " in program else ""
            raise InputError(f"command: the program '{program}' is not on the path or in the template.{hint}")

    def get_identity(self) -> dict[str, Any]:
        """Return the settings, with a digest of the template's content in place of its path."""
        digest = hashlib.sha256()
        for path, file in self.get_snapshot().items():
            digest.update(os.fsencode(path.as_posix()) + file.digest)
        settings = self.model_dump(mode="json", exclude={"timeout_minutes", "retries"})
        return settings | {"template": digest.hexdigest()[:12]}

    def summary(self) -> str:
        return f"The command {' '.join(self.command)}"

    def simulate(self, seed: int) -> Results:
        job_digest = hashlib.sha256(json.dumps([self.get_identity(), seed]).encode()).hexdigest()
        trial_directory = trial_folder()
        root = trial_directory or Path(tempfile.mkdtemp(prefix="mesoloop-"))
        cache_directory = (trial_directory.parent if trial_directory else root) / TEMPLATE_CACHE_NAME
        for attempt in range(1, self.retries + 2):
            directory = root / f"attempt-{attempt}"
            try:
                directory = _claim_job_directory(directory, job_digest)
                self._run_command(self._write_inputs(directory, seed, cache_directory), directory)
                results = self._read_outputs(directory)
            except (MesoloopError, OSError) as error:
                raise_if_run_must_stop(error, root)
                cause = f"{error.strerror}: {error.filename}" if isinstance(error, OSError) else str(error).rstrip(".")
                failure = f"{cause}. See {directory}"
            else:
                if not trial_directory:
                    shutil.rmtree(root)
                return results
        raise MesoloopError(failure)

    def _write_inputs(self, directory: Path, seed: int, cache_directory: Path) -> list[str]:
        """Copy the template into `directory`, and return the command's arguments."""
        values = (self.model_extra or {}) | {"seed": seed}
        for path, file in self.get_snapshot().items():
            file.write_copy(directory / path, values, cache_directory)
        (directory / DESIGN_FILE).write_text(json.dumps(values, indent=2, default=str), "utf-8")
        return [fill_placeholders(argument.encode(), values).decode() for argument in self.command]

    def _resolve_program(self, program: str, directory: Path) -> str:
        """Return the job's copy of `program` if the template has one, unless only the one on PATH is executable."""
        file = self.get_snapshot().get(Path(program))
        if not file or not (file.mode & stat.S_IXUSR or os.sep in program or not shutil.which(program)):
            return program
        (directory / program).chmod(file.mode | stat.S_IXUSR)
        return str(directory.absolute() / program)

    def _run_command(self, arguments: list[str], directory: Path) -> None:
        def record_process(process: psutil.Process) -> None:
            with (directory / _MARKER_FILE).open("a") as marker:
                print("", process.pid, process.create_time(), file=marker)

        name = arguments[0]
        arguments = [self._resolve_program(name, directory), *arguments[1:]]
        with (directory / LOG_FILE).open("ab") as log:
            status = run_program(arguments, name, self.timeout_minutes, log, directory, record_process)
        if status:
            raise MesoloopError(f"{name} ended with status {status}: {_find_error_line(directory / LOG_FILE)}")

    def _read_outputs(self, directory: Path) -> Results:
        estimates: dict[str, Estimate] = {}
        if not self.measure:
            values = {name: parse_json_estimate(value) for name, value in read_json(directory / RESULTS_FILE).items()}
            estimates = {name: estimate for name, estimate in values.items() if estimate}
        analysis_results: dict[str, Results] = {}
        for name, reader in self._create_readers().items():
            if isinstance(reader, _AnalysisOutput):
                cache_key = repr(reader.analysis)
                if cache_key not in analysis_results:
                    analysis_results[cache_key] = reader.analysis.analyze_trajectory(directory)
                results = analysis_results[cache_key]
                estimates[name] = results[resolve_name("output of the analysis", reader.output_name, results)]
            else:
                estimates[name] = reader.read_estimate(directory)
        plots: list[Plot] = [plot for results in analysis_results.values() for plot in results.details.plots]
        return Results(estimates, Details(plots))


def _create_reader(name: str, measure: dict[str, Any]) -> _Reader:
    """Return the reader of the output `name`, from its entry in the `measure` table."""
    settings = {key.lower(): value for key, value in measure.items()}
    table_name = f"measure.{name}"
    if "analysis" in settings:
        from mesoloop.models.base.analyses import ANALYSES

        analysis_name = resolve_name("analysis", str(settings.pop("analysis")), ANALYSES)
        output_name = str(settings.pop("output", name))
        return _AnalysisOutput(ANALYSES[analysis_name].read(settings, table_name), output_name)
    if "column" in settings:
        return Column.read(settings, table_name)
    return JsonKey.read({"key": name} | settings, table_name)


def _claim_job_directory(directory: Path, job_digest: str) -> Path:
    """Return `directory`, or a sibling if another job owns it. An interrupted job keeps its files to restart from."""
    marker = directory / _MARKER_FILE
    marker_fields = marker.read_text().split() if marker.exists() else []
    owner_digest, *process_fields = marker_fields or [job_digest]
    if owner_digest != job_digest:
        return _claim_job_directory(directory.with_name(f"{directory.name}-{job_digest[:8]}"), job_digest)
    if len(process_fields) == 2:
        pid, create_time = process_fields
        stop_job(int(pid), float(create_time))
    directory.mkdir(exist_ok=True)
    marker.write_text(job_digest)
    return directory


def _find_error_line(log_path: Path) -> str:
    """Return the last line in the log's tail that contains "error", or else its last line."""
    with log_path.open("rb") as log:
        log.seek(max(log_path.stat().st_size - _LOG_TAIL_BYTES, 0))
        lines = [line.strip() for line in log.read().decode(errors="replace").splitlines() if line.strip()]
    error_lines = [line for line in lines if "error" in line.lower()]
    return (error_lines or lines or ["it printed nothing"])[-1][:200]


MODEL = Command
