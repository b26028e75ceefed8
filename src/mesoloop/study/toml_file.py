"""Read the top-level tables of a study file."""

import os
import sys
import tomllib
from pathlib import Path
from typing import Any

from mesoloop.core.errors import InputError
from mesoloop.core.settings import resolve_keys

MAX_FILE_BYTES = 1_000_000
MAX_NESTING_DEPTH = 20
_TABLE_NAMES = "model", "design", "mixture", "condition", "goal", "run"
_REPEATABLE_TABLE_NAMES = "mixture", "condition"


def parse_toml(text: str) -> dict[str, Any]:
    """Parse `text`, and refuse values that are nested or sized beyond what the settings can validate and store."""
    nesting_error = InputError(f"tables and lists are nested past the limit of {MAX_NESTING_DEPTH} levels.")
    integer_error = InputError(f"an integer is past the limit of {sys.float_info.max:.4g}.")
    try:
        document = tomllib.loads(text)
    except RecursionError:
        raise nesting_error from None
    except tomllib.TOMLDecodeError:
        raise
    except ValueError:
        raise integer_error from None
    values: list[Any] = [document]
    for _ in range(MAX_NESTING_DEPTH):
        containers = [value for value in values if isinstance(value, dict | list)]
        values = []
        for container in containers:
            values += container.values() if isinstance(container, dict) else container
        if any(isinstance(value, int) and abs(value) > sys.float_info.max for value in values):
            raise integer_error
    if values:
        raise nesting_error
    return document


def read_tables(path: str | os.PathLike[str]) -> tuple[Path, dict[str, Any]]:
    """Return the path of the study file that `path` names, and its top-level tables by name."""
    path = Path(path) / "study.toml" if Path(path).is_dir() else Path(path)
    try:
        if path.stat().st_size > MAX_FILE_BYTES:
            raise InputError(f"it is larger than the limit of {MAX_FILE_BYTES:,} bytes for a study file.")
        tables = resolve_keys(parse_toml(path.read_text("utf-8-sig")), _TABLE_NAMES, "table")
        for name, table in tables.items():
            is_repeated = name in _REPEATABLE_TABLE_NAMES and isinstance(table, list)
            if not all(isinstance(item, dict) for item in (table if is_repeated else [table])):
                raise InputError(f"'{name}' must be a table, under a line [{name}].")
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from error
    except UnicodeDecodeError as error:
        raise InputError(f"{path} is not UTF-8 text. Save it with that encoding.") from error
    except tomllib.TOMLDecodeError as error:
        hint = "Text needs straight quotes, numbers a decimal point, and comments a #."
        if "{{" in "".join(error.doc.split("\n")[error.lineno - 1 : error.lineno]):
            hint = 'An expression needs straight quotes, as in a = "{{ 2 * b }}".'
        raise InputError(f"{path} is not valid TOML: {error}. {hint}") from error
    except InputError as error:
        raise InputError(f"{path}: {error}") from error
    return path, tables
