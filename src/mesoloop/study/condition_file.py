"""Conditions and their targets from a CSV file or a workbook of measurements, with one condition in each row."""

import math
import re
from collections.abc import Collection, Iterable, Mapping
from pathlib import Path
from typing import Any

from mesoloop.core.errors import InputError
from mesoloop.core.estimate import Estimate
from mesoloop.io.tables import Sheet
from mesoloop.io.tables.cells import is_missing
from mesoloop.io.tables.header import Statistic, normalize_name
from mesoloop.io.tables.layout import SUMMARY_LABELS, SheetColumn
from mesoloop.io.tables.measurements import read_measurement
from mesoloop.io.tables.units import get_conversion_factor, is_same_unit
from mesoloop.learn.objectives.goals import Target
from mesoloop.models.base.model import Model, Output

_NAME_COLUMNS = "name", "condition", "sample"
_ANNOTATION_COLUMNS = "note", "notes", "comment", "comments", "source", "reference", "doi"
_BOOLEANS = {"true": True, "false": False}


class ConditionFile:
    """The table at `path`. Its columns get their roles from `select_inputs` and `read_targets`.

    Args:
        path: The file.
        model_class: The class whose fields the columns may set.
        expected_names: Further column names, which help to find the header.
        expression_text: The text of the model's expressions. A column's name takes the letter case that it has there.

    Attributes:
        columns: The columns that may be inputs, by their names without the unit.
        inputs: The selected input columns, by the name of the setting or of the value in expressions.
    """

    def __init__(
        self, path: Path, model_class: type[Model], expected_names: Iterable[str], expression_text: str
    ) -> None:
        self._sheet = Sheet(path, [*_NAME_COLUMNS, *model_class.model_fields, *expected_names])
        self._model_class = model_class
        if not len(self._sheet):
            raise InputError(f"{path} has no conditions below its header.")
        self._require_no_summary_row()
        self._name_column = next(filter(None, map(self._sheet.find_column, _NAME_COLUMNS)), None)
        self._roles = {self._name_column: "the name"} if self._name_column else {}
        self.columns = {
            _get_key(column, expression_text): column
            for column in self._sheet.columns
            if column is not self._name_column
            and normalize_name(column.name) not in _ANNOTATION_COLUMNS
            and (column.header.statistic is Statistic.VALUE or not column.header.quantity)
        }
        for name in model_class.model_fields:
            if column := self._sheet.find_column(name):
                self.columns = {key: other for key, other in self.columns.items() if other is not column}
                self.columns[name] = column
        self.inputs: dict[str, SheetColumn] = {}

    def __len__(self) -> int:
        return len(self._sheet)

    @property
    def lines(self) -> list[int]:
        return self._sheet.lines

    def select_inputs(self, names: Iterable[str]) -> None:
        """Make inputs of the columns with these `names` that have no other role."""
        for name in names:
            if name in self.columns and self.columns[name] not in self._roles:
                self.inputs[name] = self.columns[name]
                self._roles[self.columns[name]] = f"the value of {name}"

    def read_values(self) -> list[dict[str, Any]]:
        """Return the filled input cells of each row."""
        columns = {name: self._parse_cells(name, column) for name, column in self.inputs.items()}
        return [
            {name: cells[index] for name, cells in columns.items() if cells[index] is not None}
            for index in range(len(self))
        ]

    def read_names(self) -> list[str]:
        """Return each row's name: from the name column, or else the values of the inputs that vary, joined by "_"."""
        if not self.inputs:
            raise InputError(
                f"{self._sheet.path}: no column is a setting of the model or is used in an expression, so the "
                f"conditions would not differ. The columns are {', '.join(self._sheet.names)}."
            )
        rows = self.read_values()
        varying_names = [name for name in self.inputs if any(row.get(name) != rows[0].get(name) for row in rows)]
        lines_by_name: dict[str, int] = {}
        names = []
        for index, row in enumerate(rows):
            name = self._name_column.cells[index] if self._name_column else ""
            name = name or "_".join(str(row[key]) for key in varying_names or self.inputs if key in row)
            line = self._sheet.lines[index]
            if lines_by_name.setdefault(name.lower(), line) != line:
                raise InputError(
                    f"{self._sheet.path}: lines {lines_by_name[name.lower()]} and {line} are both the condition "
                    f"'{name}'. Merge them into one row, or give them different names in a column 'name'."
                )
            names.append(name)
        return names

    def read_targets(self, names: Collection[str] | None, outputs: Mapping[str, Output]) -> list[dict[str, Target]]:
        """Return each row's targets, for the outputs `names` or by default for those of `outputs` that have a column.

        The stated errors become the targets' scales if every target that is not a bound has one.
        """
        if names is None:
            names = [name for name in outputs if self._sheet.find_column(name) not in (None, *self._roles)]
            if not names:
                hint = f"The model's outputs are {', '.join(outputs)}. " if outputs else ""
                raise InputError(
                    f"{self._sheet.path}: no column is a declared output of the model. {hint}"
                    'List the columns of targets in [goal], as in match = ["rg"].'
                )
        columns = {name: self._read_estimates(name, outputs.get(name, Output())) for name in names}
        estimates = [estimate for column in columns.values() for estimate in column if estimate]
        uses_errors = all(estimate.error for estimate in estimates if not estimate.bound) and any(
            estimate.error for estimate in estimates
        )
        rows: list[dict[str, Target]] = [{} for _ in range(len(self))]
        for name, column in columns.items():
            is_logarithmic = outputs.get(name, Output()).by_ratio
            if any(estimate and estimate.error for estimate in column):
                usage = "scaled by its error" if uses_errors else "errors unused, since some targets have none"
                self._roles[self._sheet.get_column(name)] += f" ({usage})"
            for index, estimate in enumerate(column):
                if estimate is None:
                    continue
                if is_logarithmic and estimate.value <= 0:
                    raise self._sheet.make_cell_error(index, name, "it is compared by ratio, so it must be above 0.")
                scale = estimate.error if uses_errors else None
                if scale and is_logarithmic:
                    scale /= estimate.value
                rows[index][name] = Target(estimate.value, is_logarithmic, scale or None, estimate.bound)
        return rows

    def describe_columns(self) -> str:
        """Return a sentence that gives the role of each column."""
        roles = [f"{column.name!r} is {self._roles.get(column, 'ignored')}" for column in self._sheet.columns]
        return f"In {self._sheet.path.name}, {'; '.join(roles)}."

    def _require_no_summary_row(self) -> None:
        for line, cell in list(zip(self.lines, self._sheet.columns[0].cells, strict=True))[1:]:
            if cell.casefold().rstrip(":") in SUMMARY_LABELS:
                raise InputError(
                    f"{self._sheet.path}, line {line}: {cell!r} looks like a summary of the other rows. Delete it, "
                    "or rename the condition."
                )

    def _read_estimates(self, name: str, output: Output) -> list[Estimate | None]:
        """Return the measurements of the output `name`, converted to its unit."""
        column = self._sheet.get_column(name)
        measurement = read_measurement(self._sheet, column)
        self._roles |= {source: f"the {role}" for source, role in measurement.roles.items()}
        self._roles[column] = f"the target for {name}"
        if not measurement.unit or not output.unit or is_same_unit(measurement.unit, output.unit):
            return measurement.estimates
        factor = get_conversion_factor(measurement.unit, output.unit)
        if factor is None or factor == 1 or "°C" in (measurement.unit, output.unit):
            raise InputError(
                f"{self._sheet.path}: the column {column.name!r} is in {measurement.unit!r}, but the model gives "
                f"{name} in {output.unit!r}. Convert the column."
            )
        self._roles[column] += f", converted to {output.unit}"
        return [
            item and Estimate(factor * item.value, item.error and factor * item.error, bound=item.bound)
            for item in measurement.estimates
        ]

    def _parse_cells(self, name: str, column: SheetColumn) -> list[Any]:
        """Return the value in each cell of an input column, or None where it is missing."""
        if self._model_class.is_text(name) or not column.is_numeric:
            return [None if is_missing(cell) else _BOOLEANS.get(cell.lower(), str(cell)) for cell in column.cells]
        numbers = self._sheet.parse_numbers(column, column.cells)[0]
        return [None if math.isnan(number) else int(number) if number.is_integer() else number for number in numbers]


def _get_key(column: SheetColumn, expression_text: str) -> str:
    """Return the column's name without its unit, as in `temperature` for `temperature (°C)`."""
    name = str(column.name)
    if column.header.unit:
        name = re.sub(rf"(\W+| in ){re.escape(column.header.unit)}\W*$", "", name)
    match = re.search(rf"(?<!\w){re.escape(name.strip())}(?!\w)", expression_text, re.IGNORECASE)
    return match[0] if match and name.strip() not in expression_text else name.strip()
