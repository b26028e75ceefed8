"""The predict command."""

import json
import sys
from pathlib import Path
from typing import Any

from mesoloop.cli import terminal
from mesoloop.cli.assignments import parse_variable_values
from mesoloop.cli.studies import open_started_study
from mesoloop.core.errors import InputError
from mesoloop.io import tables
from mesoloop.learn.objectives.prediction import Prediction, require_valid_values
from mesoloop.learn.objectives.summaries import format_assignments, format_label
from mesoloop.learn.space.space import Design, Space
from mesoloop.learn.space.table_designs import read_designs, require_usable
from mesoloop.study import Study

INTERVAL_FIELDS = "low", "high", "measurement_low", "measurement_high"


def print_predictions(path: Path, assignments: list[str], file: Path | None, as_json: bool) -> None:
    study, campaign = open_started_study(path)
    space = study.space
    fixed_values = parse_variable_values(space, assignments)
    require_valid_values(space, fixed_values)
    if file:
        predictions = campaign.predict(_read_designs(file, space, fixed_values))
        if warning_count := sum(bool(prediction.warning) for prediction in predictions):
            print(f"Warning: {warning_count} of {len(predictions)} rows carry a warning.", file=sys.stderr)
        if as_json:
            print(json.dumps(list(map(_convert_to_json, predictions)), indent=2))
        else:
            _print_csv(study, predictions)
        return

    design = space.vary_design(space.center, fixed_values)
    if defaults := {name: value for name, value in design.items() if name not in fixed_values}:
        print(f"Unset variables take the center of the design space: {format_assignments(defaults)}", file=sys.stderr)
    (prediction,) = campaign.predict([design])
    if prediction.warning:
        print(f"Warning: {prediction.warning}.", file=sys.stderr)
    if as_json:
        print(json.dumps(_convert_to_json(prediction), indent=2))
    else:
        _print_table(study, prediction)


def _read_designs(file: Path, space: Space, fixed_values: Design) -> list[Design]:
    table = tables.Sheet(file, space)
    defaults = space.with_target_fidelity().fixed
    fixed_values = {name: value for name, value in defaults.items() if not table.find_column(name)} | fixed_values
    variables = {name: space[name] for name in space if name not in fixed_values}
    if not variables:
        raise InputError(f"--set gives every variable, so nothing is left to read from {file}.")
    subspace = Space(**variables)
    designs = read_designs(table, subspace)
    require_usable(table, subspace, designs)
    return [{name: (design | fixed_values)[name] for name in space} for design in designs]


def _get_interval_bounds(prediction: Prediction, output: str) -> dict[str, float]:
    bounds = *prediction.intervals[output], *prediction.measurement_intervals[output]
    return dict(zip(INTERVAL_FIELDS, bounds, strict=True))


def _convert_to_json(prediction: Prediction) -> dict[str, dict[str, Any]]:
    return {
        name: estimate.to_json() | _get_interval_bounds(prediction, name)
        for name, estimate in prediction.outputs.items()
    }


def _print_table(study: Study, prediction: Prediction) -> None:
    rows = [("output", "predicted", "95% interval of the mean", "95% interval of a new measurement")]
    for name, estimate in prediction.outputs.items():
        mean = _format_interval(*prediction.intervals[name])
        measurement = _format_interval(*prediction.measurement_intervals[name])
        rows.append((format_label(name, study.output_units), str(estimate), mean, measurement))
    terminal.print_table(rows)


def _format_interval(low: float, high: float) -> str:
    """Format an interval with four significant digits, or with more if the bounds would otherwise look equal."""
    digits = next((count for count in range(4, 10) if f"{low:.{count - 1}g}" != f"{high:.{count - 1}g}"), 10)
    return f"{low:.{digits}g} to {high:.{digits}g}"


def _print_csv(study: Study, predictions: list[Prediction]) -> None:
    header = list(study.space)
    for name in study.goal.required_outputs:
        header += [name, *(f"{name}_{field}" for field in ("error", *INTERVAL_FIELDS))]
    rows = []
    for prediction in predictions:
        row = list(prediction.design.values())
        for name, estimate in prediction.outputs.items():
            row += [estimate.value, estimate.error, *_get_interval_bounds(prediction, name).values()]
        rows.append([*row, prediction.warning])
    tables.write_table(sys.stdout, [*header, "warning"], rows)
