"""Arguments that several commands share."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from mesoloop.core.errors import InputError

StudyPath = Annotated[Path, Argument(metavar="STUDY", help="A study file, or a directory with a study.toml.")]
Source = Annotated[
    str, Argument(metavar="MODEL-or-STUDY", help="The name of a model, or a study file or its directory.")
]
Assignments = Annotated[list[str] | None, Option("--set", metavar="KEY=VALUE", help="Set a setting or a variable.")]
ConditionName = Annotated[
    str | None, Option("--condition", metavar="NAME", help="The study's condition. Default: its first.")
]
Curves = Annotated[Path | None, Option(metavar="CSV", help="Write distributions and profiles to this file.")]
AsJson = Annotated[bool, Option("--json", help="Print {name: {value, error, ...}}.")]
KeepTrials = Annotated[bool, Option("--keep-trials", help="Keep the stored trials although the study has changed.")]


def require_safe_output(output: Path | None, study: str | Path) -> None:
    """Refuse an `output` path that would overwrite the `study` file or any campaign's stored work."""
    if output is None:
        return
    from mesoloop.campaign.store import is_store_path

    if is_store_path(output):
        raise InputError(f"{output} is part of a campaign's stored results. Choose another output file.")
    if output.resolve() in (Path(study).resolve(), (Path(study) / "study.toml").resolve()):
        raise InputError(f"{output} is the input of this command. Choose another output file.")
