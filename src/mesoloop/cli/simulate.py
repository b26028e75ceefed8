"""The commands that need no campaign: init and simulate."""

import contextlib
import sys
from pathlib import Path
from typing import TYPE_CHECKING

from mesoloop import models
from mesoloop.core.errors import InputError, MesoloopError, describe_error, require_integer, resolve_name

if TYPE_CHECKING:
    from mesoloop.learn.space.space import Design
    from mesoloop.study import Study


def copy_template(template: str, output_directory: Path) -> None:
    """Copy the study file of `template` and its auxiliary files. No file is overwritten."""
    template_path = models.TEMPLATES[resolve_name("template", template, models.TEMPLATES)]
    auxiliary_directory = template_path.with_suffix(".files")
    study_path = output_directory / "study.toml"
    sources = {study_path: template_path}
    for source in sorted(auxiliary_directory.rglob("*")):
        if source.is_file() and "__pycache__" not in source.parts:
            sources[output_directory / source.relative_to(auxiliary_directory)] = source
    for destination in sources:
        if destination.exists():
            raise InputError(f"{destination} already exists. Choose another directory.")
    for destination, source in sources.items():
        destination.parent.mkdir(parents=True, exist_ok=True)
        destination.write_bytes(source.read_bytes())
        print(f"Wrote {destination}")
    print(f"Next: mesoloop run {study_path}")


def simulate_design(
    source: str, assignments: list[str], condition_name: str | None, seed: int, as_json: bool, curves_path: Path | None
) -> None:
    """Evaluate the model or study `source` once, and print its outputs."""
    from mesoloop.campaign.results import convert_outputs
    from mesoloop.cli import terminal
    from mesoloop.cli.assignments import load_model, parse_assignments, parse_toml_value

    texts = parse_assignments(assignments)
    seed = require_integer("seed", parse_toml_value(texts.pop("seed", str(seed))), at_least=0)
    with contextlib.redirect_stdout(sys.stderr):  # This includes what a user's function prints.
        model = load_model(source, texts, lambda study: _select_center_design(study, texts), condition_name)
        model.check()
        model.check_machine()
        print(model.summary())
        try:
            outputs = model.simulate(seed)
        except MesoloopError:
            raise
        except Exception as error:
            raise MesoloopError(describe_error(error)) from None
    results = convert_outputs(outputs, [])
    terminal.print_estimates(results, {name: output.unit for name, output in model.outputs.items()}, as_json)
    if curves_path:
        terminal.write_curves(curves_path, results.details.plots)
    if not as_json:
        terminal.print_caveats(model.caveats())


def _select_center_design(study: Study, texts: dict[str, str]) -> Design:
    from mesoloop.core.settings import resolve_keys
    from mesoloop.learn.objectives.summaries import format_assignments

    set_names = resolve_keys(texts, study.space, "setting", keep_unknown=True)
    defaults = {name: value for name, value in study.space.center.items() if name not in set_names}
    print(f"Unset variables take the center of the design space: {format_assignments(defaults)}")
    return study.space.center
