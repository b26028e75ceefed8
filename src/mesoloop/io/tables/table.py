"""A table whose cells stay text until a column is requested as numbers."""

import copy
import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path

from mesoloop.core.errors import InputError, make_unknown_name_error
from mesoloop.io.tables.cells import (
    NativeNumber,
    detect_decimal_mark,
    is_locale_dependent,
    is_missing,
    parse_number,
    split_cell_unit,
    split_measurement,
)
from mesoloop.io.tables.csv_file import read_csv_rows
from mesoloop.io.tables.header import get_quantity_key, normalize_name, parse_header
from mesoloop.io.tables.layout import SheetColumn, split_columns
from mesoloop.io.tables.units import is_percentage, is_recognized_unit, is_same_unit
from mesoloop.io.tables.workbook import ZIP_SIGNATURE, read_workbook_rows

MAX_BYTES = 200_000_000


def read_table_file(path: Path) -> bytes:
    """Return the bytes of the file. Raise `InputError` if it is unreadable or larger than `MAX_BYTES`."""
    try:
        if path.stat().st_size > MAX_BYTES:
            raise InputError(f"{path} is larger than the limit of {MAX_BYTES // 10**6} MB for a table.")
        return path.read_bytes()
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from error


class Sheet:
    """The table in a CSV file or an .xlsx workbook.

    Args:
        path: The file. Its content, not its suffix, determines the format.
        expected: The column names that the caller will request. They identify the worksheet, the delimiter and
            the header row.
        content: The file's bytes, if they have already been read.

    Attributes:
        columns: The named columns, in the file's order.
        lines: The line number of each data row.
        worksheet: The title of the worksheet that was read, or None for a CSV file.
    """

    def __init__(self, path: Path, expected: Iterable[str] = (), content: bytes | None = None) -> None:
        self.path = path
        self.expected_names = list(expected)
        self.worksheet: str | None = None
        quantities = set(map(get_quantity_key, self.expected_names))
        if content is None:
            content = read_table_file(path)
        if content.startswith(ZIP_SIGNATURE):
            self.worksheet, rows = read_workbook_rows(path, content, quantities)
        else:
            rows = read_csv_rows(path, content, quantities)
        self.columns, self.lines = split_columns(path, rows, quantities)

    def __len__(self) -> int:
        return len(self.lines)

    @property
    def names(self) -> list[str]:
        return [column.name for column in self.columns]

    def find_column(self, name: str) -> SheetColumn | None:
        """Return the column for `name`, whose letter case, underscores and way of stating a unit may differ.

        Raises:
            InputError: Several columns match, or the only match is in another unit than `name` states.
        """
        expected = parse_header(name)
        matches = [column for column in self.columns if normalize_name(column.name) == normalize_name(name)]
        if not matches and expected.quantity:
            matches = [
                column
                for column in self.columns
                if (column.header.quantity, column.header.statistic) == (expected.quantity, expected.statistic)
            ]
        elif name in self.expected_names and all(column.name in self.expected_names for column in matches):
            matches = [column for column in matches if column.name == name] or matches  # `t` beside `T`

        compatible = [
            column
            for column in matches
            if not expected.unit or not column.header.unit or is_same_unit(column.header.unit, expected.unit)
        ]
        if expected.unit and not expected.has_bracketed_unit and not is_recognized_unit(expected.unit):
            compatible = [column for column in compatible if column.header.unit]  # `Mw` is not `Mw / Mn`
        elif not compatible and len(matches) == 1 and is_recognized_unit(expected.unit):
            raise InputError(
                f"{self.path}: the column {matches[0].name!r} is in {matches[0].header.unit!r}, but {name!r} is "
                "expected. Convert the column, or change the unit in the study."
            )
        # A unit that is not in brackets may be part of the name: `Mw (kDa)` is preferred to `Mw / Mn`.
        unbracketed = [column for column in compatible if column.header.unit and not column.header.has_bracketed_unit]
        if not any(is_recognized_unit(column.header.unit) for column in unbracketed):
            compatible = [column for column in compatible if column not in unbracketed] or compatible
        if len(compatible) > 1:
            raise InputError(f"{self.path} has more than one column that could be '{name}'. Rename one.")
        return compatible[0] if compatible else None

    def get_column(self, name: str) -> SheetColumn:
        """Return the column for `name`, as `find_column` does, but raise `InputError` if there is none."""
        column = self.find_column(name)
        if column is None:
            raise InputError(f"{self.path}: {make_unknown_name_error('column', name, self.names)}")
        return column

    def get_unit(self, column: SheetColumn) -> str:
        """Return the unit that the file states for `column`, or else the unit in the expected name for it."""
        if column.header.unit:
            return column.header.unit
        names = (name for name in self.expected_names if parse_header(name).quantity == column.header.quantity)
        return next((parse_header(name).unit for name in names if self.find_column(name) is column), "")

    def make_cell_error(self, row_index: int, column: str | SheetColumn, cause: str) -> InputError:
        """Return an error that names the file, line and column of a cell."""
        resolved = column if isinstance(column, SheetColumn) else self.find_column(column)
        name = resolved.name if resolved else column
        return InputError(f"{self.path}, line {self.lines[row_index]}, column {name!r}: {cause}")

    def select_rows(self, row_indices: Sequence[int]) -> Sheet:
        """Return a copy that has only the data rows with `row_indices`."""
        subset = copy.copy(self)
        subset._decimal_mark = self._decimal_mark  # the omitted rows may be what determines it
        subset.lines = [self.lines[index] for index in row_indices]
        subset.columns = [
            replace(column, cells=[column.cells[index] for index in row_indices]) for column in self.columns
        ]
        return subset

    def with_constant_columns(self, values: Mapping[str, object]) -> Sheet:
        """Return a copy with a new column for each of `values`. Raise `InputError` if the table has that column."""
        extended = copy.copy(self)
        for name, value in values.items():
            if column := self.find_column(name):
                raise InputError(f"{self.path} has the column {column.name!r}, so {name} cannot also be set.")
            cell = value if isinstance(value, str) else NativeNumber(value)
            extended.columns = [*extended.columns, SheetColumn(name, parse_header(name), [cell] * len(self))]
        return extended

    def read_numbers(self, name: str) -> list[float]:
        """Return the column `name` as numbers, with NaN for missing values."""
        column = self.get_column(name)
        return self.parse_numbers(column, column.cells)[0]

    def parse_numbers(self, column: SheetColumn, texts: Sequence[str]) -> tuple[list[float], str]:
        """Parse one text for each row of `column`, and return the numbers and their unit.

        A cell may repeat the column's unit. In a column without one, all the numbers or none must have a % sign.
        """
        column_unit = self.get_unit(column)
        numbers = []
        first_row_by_unit: dict[str, int] = {}
        for row_index, text in enumerate(texts):
            number, unit = self.parse_quantity(row_index, column, text)
            numbers.append(number)
            if number != 0 and not math.isnan(number):  # zero is the same in every unit
                first_row_by_unit.setdefault(unit, row_index)
        for unit, row_index in first_row_by_unit.items():
            if not unit or is_same_unit(unit, column_unit):
                continue
            cell = repr(texts[row_index][:40])
            if column_unit:
                raise self.make_cell_error(
                    row_index, column, f"{cell} is not a number in the column's unit, {column_unit!r}."
                )
            if not is_percentage(unit):
                raise self.make_cell_error(row_index, column, f"{cell} is not a number. A unit belongs in the header.")
            if "" in first_row_by_unit:
                cause = f"{cell} has a % sign, but line {self.lines[first_row_by_unit['']]} has none."
                raise self.make_cell_error(row_index, column, f"{cause} Write them alike, or put (%) in the header.")
        return numbers, column_unit or next(iter(first_row_by_unit), "")

    def parse_quantity(self, row_index: int, column: SheetColumn, text: str) -> tuple[float, str]:
        """Return the number in `text`, or NaN for a missing value, and the unit that follows it."""
        if is_missing(text):
            return math.nan, ""
        parts = split_cell_unit(text)
        if parts is None:
            is_formula = self.worksheet is not None and column.cells[row_index].startswith("=")
            remedy = " Open and save the workbook, so that its formulas are calculated." if is_formula else ""
            raise self.make_cell_error(row_index, column, f"{column.cells[row_index][:40]!r} is not a number.{remedy}")
        number, unit = parts
        needs_decimal_mark = not isinstance(text, NativeNumber) and is_locale_dependent(number)
        try:
            return parse_number(number, self._decimal_mark if needs_decimal_mark else "."), unit
        except InputError as error:
            raise self.make_cell_error(row_index, column, str(error)) from None

    def has_percent_cells(self, column: SheetColumn) -> bool:
        """Return whether only the cells of `column`, and no name or units row, say that it is in percent."""
        return not self.get_unit(column) and any(split_measurement(cell)[1].endswith("%") for cell in column.cells)

    @cached_property
    def _decimal_mark(self) -> str | None:
        return detect_decimal_mark(cell for column in self.columns for cell in column.cells)
