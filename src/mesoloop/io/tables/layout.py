"""Locate the header, the units row and the data among the rows of a file."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from mesoloop.core.errors import InputError
from mesoloop.io.tables.cells import NumberedRow, is_failure_marker, is_missing, split_cell_unit, split_measurement
from mesoloop.io.tables.header import Header, get_quantity_key, parse_header
from mesoloop.io.tables.units import is_recognized_unit

HEADER_SEARCH_ROWS = 50
MAX_CELLS = 50_000_000  # named columns times data rows
_TYPE_DETECTION_ROWS = 1000
SUMMARY_LABELS = {"total", "totals", "grand total", "sum", "mean", "average"}


@dataclass(frozen=True, eq=False)
class SheetColumn:
    """A named column of a sheet, with the text of its cell in each data row."""

    name: str  # as the file spells it
    header: Header  # with the unit from the units row, if there is one
    cells: list[str]

    @property
    def is_numeric(self) -> bool:
        return _is_mostly_numeric(self.cells, self.header.unit)


def count_expected_names(cells: Sequence[str], expected_quantities: set[str]) -> int:
    """Return how many of `expected_quantities` the row with `cells` names."""
    return len(expected_quantities.intersection(get_quantity_key(cell) for cell in cells if cell))


def split_columns(
    path: Path, rows: list[NumberedRow], expected_quantities: set[str]
) -> tuple[list[SheetColumn], list[int]]:
    """Return the named columns, and the line number of each data row."""
    if not rows:
        raise InputError(f"{path} is empty.")

    def score_header(row: NumberedRow) -> tuple[int, int]:
        return count_expected_names(row[1], expected_quantities), sum(map(bool, row[1]))

    header_line, names = max(rows[:HEADER_SEARCH_ROWS], key=score_header)
    if all(map(_is_number, filter(None, names))):
        raise InputError(f"{path} has no header. Add a first row with the name of each column.")
    data_rows = [(line, cells) for line, cells in rows if line > header_line and cells != names]
    data_rows = [(line, cells) for line, cells in data_rows if not (cells[0].startswith("#") and not any(cells[1:]))]
    if sum(map(bool, names)) * len(data_rows) > MAX_CELLS:
        raise InputError(f"{path} exceeds the limit of {MAX_CELLS:,} cells for a table.")
    for line, cells in data_rows:
        if any(cells[len(names) :]):
            raise InputError(
                f"{path}, line {line}, has more cells than the header on line {header_line}. "
                "Name every column, and put quotes around a cell that contains the delimiter."
            )

    _require_no_summary_row(path, names, data_rows, expected_quantities)

    units: list[str] = []
    if data_rows and _is_units_row(data_rows[0][1], data_rows[1:_TYPE_DETECTION_ROWS]):
        units = data_rows[0][1]
        data_rows = [(line, cells) for line, cells in data_rows if cells != units]
    columns = []
    for index, name in enumerate(names):
        if not name:
            continue
        header = parse_header(name)
        unit = _get_cell(units, index).strip("()[] ")
        if not is_missing(unit):
            header = replace(header, unit=unit)
        columns.append(SheetColumn(name, header, [_get_cell(cells, index) for _, cells in data_rows]))
    return columns, [line for line, _ in data_rows]


def _require_no_summary_row(
    path: Path, names: list[str], data_rows: list[NumberedRow], expected_quantities: set[str]
) -> None:
    """Refuse a row of totals or means below the data, which would otherwise be read as a data row."""
    if not data_rows or count_expected_names(names[:1], expected_quantities):
        return
    labels = [cells[0].casefold().rstrip(":") for _, cells in data_rows]
    label_counts = Counter(labels)
    for (line, cells), label in zip(data_rows[1:], labels[1:], strict=True):
        if label in SUMMARY_LABELS and label_counts[label] == 1 and any(map(_is_number, cells)):
            raise InputError(f"{path}, line {line}: {cells[0]!r} looks like a summary of the other rows. Delete it.")


def _get_cell(cells: list[str], index: int) -> str:
    return cells[index] if index < len(cells) else ""


def _is_number(cell: str, column_unit: str = "") -> bool:
    parts = split_cell_unit(split_measurement(cell)[1])
    return parts is not None and parts[1] in ("", "%", column_unit)


def _is_mostly_numeric(cells: list[str], unit: str = "") -> bool:
    filled_cells = [cell for cell in cells if not is_missing(cell) and not is_failure_marker(cell)]
    sample = filled_cells[:_TYPE_DETECTION_ROWS]
    return 2 * sum(_is_number(cell, unit) for cell in sample) > len(sample)


def _is_units_row(cells: list[str], following_rows: list[NumberedRow]) -> bool:
    """Return whether `cells` has no number, and above the numeric columns has a unit or at least two labels."""
    if any(_is_number(cell) or is_failure_marker(cell) for cell in cells):
        return False
    labels = [
        cell
        for index, cell in enumerate(cells)
        if not is_missing(cell) and _is_mostly_numeric([_get_cell(row, index) for _, row in following_rows])
    ]
    if any(split_cell_unit(label) and not is_recognized_unit(label) for label in labels):
        return False
    return len(labels) > 1 or any(is_recognized_unit(label) or label[0] in "([" for label in labels)
