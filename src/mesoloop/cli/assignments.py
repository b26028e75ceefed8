"""Parse the option --set KEY=VALUE, and apply it to a model."""

import re
import sys
import tomllib
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from mesoloop import models
from mesoloop.campaign.conditions import Condition
from mesoloop.core.errors import InputError, escape_text
from mesoloop.core.settings import resolve_keys
from mesoloop.core.user_code import is_reference
from mesoloop.learn.space.space import Design, Space
from mesoloop.learn.space.variables import Choice
from mesoloop.models.base.model import Model
from mesoloop.study import Study, read_study
from mesoloop.study.model_table import ModelTable
from mesoloop.study.toml_file import parse_toml, read_tables

_SHORT_DECIMAL = re.compile(r"[+-]?(\.\d+|\d+\.)([eE][+-]?\d+)?")  # Such as .2 or 5., which TOML rejects.


def parse_assignments(assignments: list[str]) -> dict[str, str]:
    """Return the unparsed value of each KEY=VALUE in `assignments`, by key."""
    texts = {}
    for assignment in assignments:
        key, separator, text = assignment.partition("=")
        if not key.strip() or not separator:
            raise InputError(f"--set takes KEY=VALUE, as in --set a_BW=35, not '{assignment}'.")
        texts[key.strip()] = text.strip()
    return texts


def parse_toml_value(text: str) -> Any:
    """Parse `text` as a TOML value, or return it as a string if it is not one."""
    try:
        return parse_toml(f"value = {text}")["value"]
    except tomllib.TOMLDecodeError:
        return float(text) if _SHORT_DECIMAL.fullmatch(text) else text


def parse_variable_values(space: Space, assignments: list[str]) -> Design:
    """Return the value of each variable of `space` that `assignments` sets."""
    texts = resolve_keys(parse_assignments(assignments), space, "variable")
    return {name: _parse_variable_value(space, name, text) for name, text in texts.items()}


def load_model(
    source: str, texts: dict[str, str], select_design: Callable[[Study], Design], condition_name: str | None
) -> Model:
    """Return the model that `source` specifies, with the settings in `texts`.

    Args:
        source: A model's name, "file.py:Class", or the path of a study.
        texts: The result of `parse_assignments`.
        select_design: Returns the values of a study's variables. It is called only if `texts` omits one.
        condition_name: The study's condition to apply. The default is its first.
    """
    path, tables = read_tables(source) if _is_study_path(source) else (None, {})
    if path is None or not tables.keys() & {"goal", "condition"}:
        if condition_name is not None:
            raise InputError(f"--condition needs a study with conditions, and {source} has none.")
        if path is None:
            model_class = models.load_model_class(source)
            return model_class.read(_parse_settings(model_class, texts))
        model_table = ModelTable.from_tables(path, tables)
        return model_table.template.with_design(_parse_settings(model_table.model_class, texts))

    study = read_study(path)
    condition = study.get_condition(condition_name)
    if condition and condition_name is None:
        print(f"Using the condition {escape_text(condition.name)}. --condition selects another.", file=sys.stderr)
    input_names = [*study.space, *(condition.values if condition else ())]
    texts = resolve_keys(texts, input_names, "setting", keep_unknown=True)
    settings = _parse_settings(type(study.create_model()), texts)
    if study.space.keys() - settings.keys():
        settings = select_design(study) | settings
    if condition:
        overrides = {name: value for name, value in settings.items() if name in condition.values}
        settings = Condition(condition.name, **condition.values | overrides).apply(settings)
    return study.model.with_design(settings)


def _parse_variable_value(space: Space, name: str, text: str) -> object:
    variable = space[name]
    unquoted = text.strip("\"'")
    if name in space.sequences or (isinstance(variable, Choice) and unquoted in variable):
        return unquoted
    value = parse_toml_value(text)
    if isinstance(value, str):
        with suppress(ValueError):
            return float(value)  # TOML rejects leading zeros, as in "02".
    return value


def _is_study_path(source: str) -> bool:
    if source.lower() in models.NAMES:
        return False
    return Path(source).exists() or (bool(Path(source).suffix) and not is_reference(source))


def _parse_settings(model_class: type[Model], texts: dict[str, str]) -> dict[str, Any]:
    return {
        key: text.strip("\"'") if model_class.is_text(key) else parse_toml_value(text)
        for key, text in model_class.read_known_keys(texts).items()
    }
