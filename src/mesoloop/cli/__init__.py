"""The `mesoloop` command. Each subcommand imports what it needs when it runs, so that `--help` is quick."""

import codecs
import io
import signal
import sys
import warnings
from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from mesoloop import __version__
from mesoloop.cli.analysis import analyze_app
from mesoloop.cli.options import (
    AsJson,
    Assignments,
    ConditionName,
    Curves,
    KeepTrials,
    Source,
    StudyPath,
    require_safe_output,
)
from mesoloop.core import progress
from mesoloop.core.errors import InputError, MesoloopError, escape_text
from mesoloop.core.user_code import format_user_error
from mesoloop.models import TEMPLATES

app = typer.Typer(
    help="Design polymers and soft materials with simulation in the loop.",
    no_args_is_help=True,
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
)
app.add_typer(analyze_app, name="analyze")


def _print_version(is_requested: bool) -> None:
    if is_requested:
        print(f"mesoloop {__version__}")
        raise typer.Exit


@app.callback()
def _accept_global_options(
    version: Annotated[
        bool, Option("--version", callback=_print_version, is_eager=True, help="Show the version and exit.")
    ] = False,
) -> None:
    """Declare the options that precede the subcommand."""


@app.command("init")
def initialize_study(
    template: Annotated[str, Argument(help=f"One of: {', '.join(TEMPLATES)}.")],
    output_directory: Annotated[Path, Argument(metavar="DIR")] = Path(),
) -> None:
    """Write a commented study file from a template."""
    from mesoloop.cli import simulate

    simulate.copy_template(template, output_directory)


@app.command("simulate")
def simulate_design(
    source: Source,
    assignments: Assignments = None,
    condition: ConditionName = None,
    seed: Annotated[int, Option(min=0, help="The random seed.")] = 1,
    as_json: AsJson = False,
    curves: Curves = None,
) -> None:
    """Evaluate one design."""
    from mesoloop.cli import simulate

    require_safe_output(curves, source)
    simulate.simulate_design(source, assignments or [], condition, seed, as_json, curves)


@app.command("plan")
def plan_study(study: StudyPath) -> None:
    """Validate a study and estimate its time and memory."""
    from mesoloop.cli import studies

    studies.plan_study(study)


@app.command("run")
def run_study(study: StudyPath, keep_trials: KeepTrials = False) -> None:
    """Start, resume or extend a study, and print its answer."""
    from mesoloop.cli import studies

    studies.run_study(study, keep_trials)


@app.command("status")
def show_status(study: StudyPath) -> None:
    """Show a study's progress and its best trial so far."""
    from mesoloop.cli import studies

    studies.print_status(study)


@app.command("report")
def report_study(
    study: StudyPath,
    output: Annotated[
        Path | None, Option("--output", "-o", help="Default: report.html in the results directory.")
    ] = None,
) -> None:
    """Write the answer, trials and surrogates as one HTML file."""
    from mesoloop.cli import studies

    require_safe_output(output, study)
    studies.report_study(study, output)


@app.command("predict")
def predict_outputs(
    study: StudyPath,
    assignments: Assignments = None,
    file: Annotated[Path | None, Option("--csv", help="CSV or .xlsx designs. The result is printed as CSV.")] = None,
    as_json: AsJson = False,
) -> None:
    """Evaluate a study's surrogates, with intervals."""
    from mesoloop.cli import predictions

    predictions.print_predictions(study, assignments or [], file, as_json)


@app.command("ask")
def propose_batch(
    study: StudyPath,
    count: Annotated[
        int | None, Option("--count", "-n", min=1, help="The number of designs. Default: batch in [run], or 5.")
    ] = None,
    file: Annotated[Path | None, Option("--csv", help="Write the batch to this CSV or .xlsx file.")] = None,
    assignments: Annotated[
        list[str] | None, Option("--set", metavar="NAME=VALUE", help="Fix a variable in these designs.")
    ] = None,
    keep_trials: KeepTrials = False,
) -> None:
    """Propose the next designs to measure, as CSV."""
    from mesoloop.cli import ask_tell

    ask_tell.propose_batch(study, count, file, assignments or [], keep_trials)


@app.command("tell")
def import_results(
    study: StudyPath,
    file: Annotated[Path, Argument(metavar="FILE")],
    replace: Annotated[bool, Option("--replace", help="Overwrite stored cells with the file's filled cells.")] = False,
    assignments: Annotated[
        list[str] | None, Option("--set", metavar="NAME=VALUE", help="Give a variable that FILE lacks.")
    ] = None,
    keep_trials: KeepTrials = False,
) -> None:
    """Import results from a CSV or .xlsx file, or from another study.

    The interpretation of each column is printed.
    """
    from mesoloop.cli import ask_tell

    ask_tell.import_results(study, file, replace, assignments or [], keep_trials)


@app.command("export")
def export_files(
    source: Source,
    csv: Annotated[Path | None, Option(metavar="FILE", help="Write one row per trial, as CSV or .xlsx.")] = None,
    lammps: Annotated[Path | None, Option(metavar="DIR", help="Write a design as LAMMPS input and data files.")] = None,
    gsd: Annotated[Path | None, Option(metavar="FILE", help="Write a design's beads as GSD.")] = None,
    dump: Annotated[Path | None, Option(metavar="FILE", help="Write a design's beads as a LAMMPS dump.")] = None,
    frames: Annotated[int, Option(min=1, help="The number of frames to simulate for --gsd and --dump.")] = 1,
    trial: Annotated[int | None, Option(help="Export this trial's design instead of the best design.")] = None,
    assignments: Assignments = None,
    condition: ConditionName = None,
    seed: Annotated[int, Option(min=0, max=900_000_000, help="The random seed.")] = 1,
) -> None:
    """Write the trials as CSV, or a design for other programs."""
    from mesoloop.cli import exports

    if not (csv or lammps or gsd or dump):
        raise InputError("export needs at least one of --csv FILE, --lammps DIR, --gsd FILE and --dump FILE.")
    if gsd and gsd.suffix.lower() != ".gsd":
        raise InputError(f"The name of a GSD file must end in .gsd, and {gsd} does not.")
    for path in csv, gsd, dump:
        require_safe_output(path, source)
    if csv:
        exports.export_trials(Path(source), csv)
    trajectory_paths = [path for path in (gsd, dump) if path]
    if lammps or trajectory_paths:
        exports.export_design(source, assignments or [], condition, trial, seed, lammps, trajectory_paths, frames)


def _configure_streams() -> None:
    """Write UTF-8 in an ASCII locale, and in any other escape the characters that its encoding lacks."""
    for stream in sys.stdout, sys.stderr:
        if isinstance(stream, io.TextIOWrapper):
            is_ascii = codecs.lookup(stream.encoding).name == "ascii"
            stream.reconfigure(encoding="utf-8" if is_ascii else None, errors="backslashreplace")


def main() -> None:
    """Run the command line. Invalid input exits with status 2, and any other expected error with status 1."""
    _configure_streams()
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # Handle a scheduler's SIGTERM like Ctrl-C.
    progress.enable_progress_lines()
    warnings.showwarning = lambda message, *_, **__: print(escape_text(f"Warning: {message}"), file=sys.stderr)
    try:
        app()
    except (MesoloopError, OSError, MemoryError) as error:
        if isinstance(error, OSError) and error.filename:
            message = f"{error.filename}: {error.strerror}."
        else:
            message = str(error) or "out of memory."
        print(escape_text(f"Error: {message}"), file=sys.stderr)
        sys.exit(2 if isinstance(error, InputError) else 1)
    except Exception as error:
        if not (cause := format_user_error(error)):
            raise
        sys.exit(escape_text(f"Error: {cause}"))
