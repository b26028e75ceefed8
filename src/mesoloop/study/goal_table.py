"""The table [goal] of a study file."""

from collections.abc import Collection, Mapping
from typing import Any, Literal

from pydantic import Field, PositiveFloat

from mesoloop.core.errors import InputError, resolve_name
from mesoloop.core.settings import Settings, resolve_keys
from mesoloop.learn.objectives import goals
from mesoloop.learn.objectives.goals import Learn, Match, Maximize, Minimize, Objective, Target
from mesoloop.learn.trial import MAX_TRIALS
from mesoloop.models.base.model import Output


class _LearnSettings(Settings):
    learn: str | list[str]
    accuracy: float | None = None
    test_points: int = Field(0, ge=0, le=MAX_TRIALS)


class _TargetSettings(Settings):
    value: float
    log: bool | None = None
    scale: PositiveFloat | None = None
    bound: Literal["lower", "upper"] | None = None


GOAL_KEYS = "match", "minimize", "maximize", *_LearnSettings.model_fields, "constraints", "conditions"


def read_goal(table: dict[str, Any], outputs: Mapping[str, Output], condition_names: Collection[str]) -> Objective:
    """Return the objective in `table`, which has resolved keys, and neither `constraints` nor `conditions`.

    `outputs` are the declared outputs, or empty if there are none.
    """

    def read_outputs(key: str) -> list[str]:
        names = read_texts(table, key, f'{key} = "rg"')
        return [resolve_name("output in [goal]", name, outputs) if outputs else name for name in names]

    if table.keys() <= _LearnSettings.model_fields.keys():
        settings = _LearnSettings.read(table, "[goal]")
        return Learn(read_outputs("learn"), accuracy=settings.accuracy, test_points=settings.test_points)
    if table.keys() <= {"maximize", "minimize"}:
        maximized, minimized = read_outputs("maximize"), read_outputs("minimize")
        if len(maximized) + len(minimized) != 1:
            return goals.Pareto(maximize=maximized, minimize=minimized)
        return Maximize(*maximized) if maximized else Minimize(*minimized)
    if len(table) > 1:
        key = "match" if "match" in table else next(key for key in table if key in _LearnSettings.model_fields)
        other_key = next(other for other in table if other != key and (key == "match" or other.endswith("imize")))
        first_key, second_key = sorted([key, other_key], key=list(table).index)
        raise InputError(f"[goal] has both {first_key} and {second_key}. Keep one.")
    return Match(read_targets(_flatten_conditions(table["match"], condition_names), outputs, "[goal]"))


def read_texts(table: Mapping[str, Any], key: str, example: str) -> list[str]:
    """Return the entry `key` of [goal], which is absent, a string or a list of strings."""
    entry = table.get(key, [])
    texts = entry if isinstance(entry, list) else [entry]
    if not all(isinstance(text, str) for text in texts):
        raise InputError(f"{key} in [goal] must be text or a list of texts, as in {example}.")
    return texts


def read_targets(entry: Any, outputs: Mapping[str, Output], location: str) -> dict[str, Target]:
    """Return the targets in the value of `match`. `location` names it in error messages."""
    if not isinstance(entry, dict):
        raise InputError("match must give a value for each output, as in match = { rg = 2.28 }.")
    targets = {}
    for name, value in resolve_keys(entry, outputs or entry, f"output in {location}").items():
        table = value if isinstance(value, dict) else {"value": value}
        settings = _TargetSettings.read(table, f"the target for {name} in {location}")
        is_logarithmic = outputs.get(name, Output()).by_ratio if settings.log is None else settings.log
        if is_logarithmic and settings.value <= 0:
            raise InputError(f"In {location}, the target for {name} is compared by ratio, so it must be above 0.")
        targets[name] = Target(settings.value, is_logarithmic, settings.scale, settings.bound)
    return targets


def _flatten_conditions(entry: Any, condition_names: Collection[str]) -> Any:
    """Undo TOML's nesting of an unquoted key such as L64.cmc."""
    if not isinstance(entry, dict):
        return entry
    lowercase_names = set(map(str.lower, condition_names))
    flattened: dict[str, Any] = {}
    for key, value in entry.items():
        if key.lower() in lowercase_names and isinstance(value, dict):
            flattened |= {f"{key}.{output}": target for output, target in value.items()}
        else:
            flattened[key] = value
    return flattened
