"""A model that looks up existing results in a CSV file or an .xlsx workbook."""

import contextlib
import functools
import hashlib
import json
import math
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path
from typing import Any, ClassVar, Self

from pydantic import ConfigDict

from mesoloop.core.errors import InputError
from mesoloop.core.estimate import Estimate
from mesoloop.io.tables import Sheet, read_table_file
from mesoloop.io.tables.measurements import find_measurement_columns, read_measurement
from mesoloop.learn.space.space import Design, Space
from mesoloop.learn.space.table_designs import (
    fold_spelling,
    infer_space,
    is_number_column,
    read_designs,
    unify_spellings,
)
from mesoloop.models.base.model import Output, SnapshotModel

type RowIndex = dict[tuple[Any, ...], list[int]]

_CACHE_SIZE = 4
_DIGEST_LENGTH = 12


class Table(SnapshotModel):
    """The columns `variables` give a row's design, and the other numeric columns its outputs.

    A study chooses only among the rows. If several rows have the design, the seed selects one, as in a noisy run.
    A fidelity variable is a column like any other, or else selects columns through `level_columns`, which gives for
    each output its column at each level.
    """

    model_config = ConfigDict(extra="allow")
    is_instant: ClassVar = True
    snapshot_setting: ClassVar = "file"
    revision: ClassVar = 2  # revision 1 ignored standard deviations and the units of errors

    file: str
    variables: list[str] = []  # noqa: RUF012 (pydantic copies it)
    level_columns: dict[str, dict[str, str]] = {}  # noqa: RUF012

    @classmethod
    def is_text(cls, setting: str) -> bool:
        return setting not in ("variables", "level_columns")  # the look-up parses the text if the column holds numbers

    def capture_snapshot(self) -> bytes:
        return read_table_file(Path(self.file))

    def resolve_paths(self, base_directory: Path) -> Self:
        return self.with_design({"file": str(base_directory.absolute() / self.file)})

    def with_variables(self, names: list[str]) -> Self:
        return self.with_design({"variables": names}) if names else self

    def build_space(self, declared_space: Space | None) -> Space | None:
        sheet = self._get_sheet()
        if declared_space is None and not self.variables:
            raise InputError(f"Add a [design] table, or list the design columns in variables: {sheet.names}.")
        space = declared_space or infer_space(sheet, self.variables)
        if self.level_columns:
            return space.among(self._list_level_designs(space))
        if space.fidelity and not sheet.find_column(space.fidelity):
            raise InputError(
                f"{sheet.path} has no column '{space.fidelity}'. If each level has its own column, name them in "
                'the model\'s level_columns, as in level_columns = { y = { low = "y_low", high = "y_high" } }.'
            )
        designs = read_designs(sheet, space)
        return space.among(designs[row_index] for row_index in self._find_rows())

    def _list_level_designs(self, space: Space) -> list[Design]:
        """Return each row's design at each fidelity level for which the row has a value."""
        if not space.fidelity or self._get_sheet().find_column(space.fidelity):
            raise InputError(
                "level_columns needs a fidelity variable that is not a column of the table. "
                "Add one to [design], as in level = { costs = { low = 1, high = 10 } }."
            )
        row_space = Space(**{name: variable for name, variable in space.items() if name != space.fidelity})
        row_designs = read_designs(self._get_sheet(), row_space)
        designs = []
        for level in space[space.fidelity].select_levels(1):
            columns = self._get_level_outputs(level).values()
            row_indices = [index for index in self._find_rows() if any(column[index] for column in columns)]
            designs += [row_designs[row_index] | {space.fidelity: level} for row_index in row_indices]
        return designs

    def _get_level_outputs(self, level: Any) -> dict[str, list[Estimate | None]]:
        """Return the values of the outputs of `level_columns` at `level`."""
        sheet = self._get_sheet()
        numeric_columns = self._get_output_columns()
        outputs = {}
        for output, column_names in self.level_columns.items():
            by_level = {_parse_number_if_possible(key): name for key, name in column_names.items()}
            column_name = by_level.get(_parse_number_if_possible(level))
            if column_name is None:
                raise InputError(f"level_columns has no column of '{output}' for the level {level!r}. Add one.")
            column = sheet.get_column(column_name)
            if column.name not in numeric_columns:
                raise InputError(f"The column '{column_name}' in level_columns must hold numbers, and be no variable.")
            outputs[output] = numeric_columns[column.name]
        return outputs

    @property
    def outputs(self) -> dict[str, Output]:
        return dict.fromkeys([*self.level_columns, *self._get_output_columns()], Output())

    def get_identity(self) -> dict[str, Any]:
        """Return the filters and a digest of the columns, which ignores the file's path, format and column order."""
        identity = self._filters | {"values": _compute_digest(self._get_sheet(), self._input_names)}
        return identity | ({"level_columns": self.level_columns} if self.level_columns else {})

    def summary(self) -> str:
        return f"Look-up in the {len(self._get_sheet()):,} rows of {Path(self.file).name}"

    def simulate(self, seed: int) -> dict[str, Estimate]:
        if not self._filters:
            raise InputError(f"Specify a design to look up. The columns are {', '.join(self._get_sheet().names)}.")
        row_indices = self._find_rows()
        row_index = row_indices[seed % len(row_indices)]
        columns = self._get_output_columns()
        if self.level_columns:
            settings = self.model_extra or {}
            levels = [value for name, value in settings.items() if name not in self._filters]
            if len(levels) != 1:
                raise InputError("With level_columns, give exactly one setting that is not a column: the level.")
            columns = columns | self._get_level_outputs(levels[0])
        return {name: column[row_index] or Estimate(math.nan) for name, column in columns.items()}

    @property
    def _filters(self) -> dict[str, Any]:
        """The value that a row must have in each of these columns."""
        return {name: value for name, value in (self.model_extra or {}).items() if not self._is_level_setting(name)}

    def _is_level_setting(self, name: str) -> bool:
        return bool(self.level_columns) and self._get_sheet().find_column(name) is None

    @property
    def _input_names(self) -> frozenset[str]:
        return frozenset(name for name in (*self.variables, *self._filters) if not self._is_level_setting(name))

    def _get_sheet(self) -> Sheet:
        return _load_sheet(
            Path(self.file), frozenset((*self.variables, *(self.model_extra or {}))), self.get_snapshot()
        )

    def _get_output_columns(self) -> dict[str, list[Estimate | None]]:
        return _read_outputs(self._get_sheet(), self._input_names)

    def _find_rows(self) -> list[int]:
        """Return the indices of the rows that match the filters."""
        sheet = self._get_sheet()
        if not self._filters:
            return list(range(len(sheet)))
        row_indices = _look_up_rows(sheet, self._filters)
        if not row_indices:
            with contextlib.suppress(InputError):  # the text looks like a number, but its column holds none
                row_indices = _look_up_rows(
                    sheet, {name: _parse_number_if_possible(value) for name, value in self._filters.items()}
                )
        if not row_indices:
            filters = ", ".join(f"{name} = {value}" for name, value in self._filters.items())
            raise InputError(f"{sheet.path} has no row with {filters}.")
        return row_indices


@functools.lru_cache(_CACHE_SIZE)
def _load_sheet(path: Path, input_names: frozenset[str], content: bytes) -> Sheet:
    return Sheet(path, sorted(input_names), content)


@functools.lru_cache(_CACHE_SIZE)
def _read_outputs(sheet: Sheet, input_names: frozenset[str]) -> dict[str, list[Estimate | None]]:
    columns = find_measurement_columns(sheet, map(sheet.find_column, input_names))
    return {column.name: read_measurement(sheet, column).estimates for column in columns}


@functools.lru_cache(_CACHE_SIZE)
def _compute_digest(sheet: Sheet, input_names: frozenset[str]) -> str:
    """Hash the outputs as they are read, and every other column as numbers if it parses and else as text."""
    outputs = _read_outputs(sheet, input_names)
    input_columns = {sheet.get_column(name): name for name in input_names}
    entries = []
    for column in sheet.columns:
        values: list[Any] = column.cells
        if column.name in outputs:
            values = [
                estimate and (estimate.value, estimate.error, estimate.bound) for estimate in outputs[column.name]
            ]
        elif is_number_column(sheet, input_columns[column]) if column in input_columns else column.is_numeric:
            with contextlib.suppress(InputError):
                values = sheet.parse_numbers(column, column.cells)[0]
        entries.append(json.dumps([column.name, column.header.unit, values]))
    return hashlib.sha256("\n".join(sorted(entries)).encode()).hexdigest()[:_DIGEST_LENGTH]


def _look_up_rows(sheet: Sheet, filters: dict[str, Any]) -> list[int] | None:
    """Return the indices of the rows that match `filters` exactly, or else of those that match ignoring case."""
    column_types = tuple((name, isinstance(value, str)) for name, value in filters.items())
    exact_matches = _build_index(sheet, column_types, ignore_case=False).get(tuple(filters.values()))
    return exact_matches or _build_index(sheet, column_types, ignore_case=True).get(_fold_key(filters.values()))


@functools.lru_cache(_CACHE_SIZE)
def _build_index(sheet: Sheet, column_types: tuple[tuple[str, bool], ...], ignore_case: bool) -> RowIndex:
    """Group the rows by their values in the columns of `column_types`, each a name and whether it is text."""
    columns = [
        unify_spellings(name, sheet.get_column(name).cells) if is_text else sheet.read_numbers(name)
        for name, is_text in column_types
    ]
    index = defaultdict(list)
    for row_index, values in enumerate(zip(*columns, strict=True)):
        index[_fold_key(values) if ignore_case else values].append(row_index)
    return index


def _fold_key(values: Iterable[Any]) -> tuple[Any, ...]:
    return tuple(fold_spelling(value) if isinstance(value, str) else value for value in values)


def _parse_number_if_possible(value: Any) -> Any:
    try:
        return float(value)
    except TypeError, ValueError:
        return value


MODEL = Table
