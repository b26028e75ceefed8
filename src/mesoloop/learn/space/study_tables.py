"""Read variables and mixtures from the tables [design] and [mixture] of a study file."""

import re
from typing import Any, Literal

from mesoloop.core.errors import InputError
from mesoloop.core.settings import Settings, resolve_keys
from mesoloop.learn.space.sequence import Sequence
from mesoloop.learn.space.space import Space, Variable
from mesoloop.learn.space.variables import Choice, Fidelity, Integer, Real


class _RangeSettings(Settings):
    low: float
    high: float
    type: Literal["real", "integer"] | None = None
    log: bool = False
    step: float | None = None


class _SequenceSettings(Settings):
    alphabet: str | list[str]
    length: int | tuple[int, int] | None = None
    counts: dict[str, int] | None = None
    reversible: bool = False
    type: Literal["sequence"] = "sequence"


class _FidelitySettings(Settings):
    costs: dict[str, Any]
    type: Literal["fidelity"] = "fidelity"


class _MixtureSettings(Settings):
    parts: list[str]
    total: float
    max_parts: int | None = None


def read_variable(name: str, entry: Any, is_integer: bool) -> Variable:
    """Return the variable of the entry `name` in [design]. `is_integer` is whether the model needs an integer."""
    try:
        if name.lower() == "fidelity" and isinstance(entry, list) and len(entry) > 1:
            costs = ", ".join(f"{level} = {10**index}" for index, level in enumerate(entry[:3]))
            raise InputError(
                "with a plain choice, the search would optimize the bias of the cheap levels. Give the relative cost "
                f"of each level, with the most accurate last, as in {name} = {{ costs = {{ {costs} }} }}."
            )
        return _build_variable(entry, is_integer)
    except InputError as error:
        raise InputError(f"{name} in [design]: {error}") from error


def apply_mixtures(space: Space, tables: dict[str, Any] | list[Any]) -> Space:
    """Return `space` with the mixture of a table [mixture], or those of several tables [[mixture]]."""
    for table in tables if isinstance(tables, list) else [tables]:
        mixture = _MixtureSettings.read(table, "[mixture]")
        space = space.adding_up(mixture.parts, mixture.total, mixture.max_parts)
    return space


def _build_variable(entry: Any, is_integer: bool) -> Variable:
    if isinstance(entry, list):
        return Choice(entry)
    if not isinstance(entry, dict):
        raise InputError("write a range as { low = 1, high = 2 } or a choice as a list. A constant belongs in [model].")
    keys = set(map(str.lower, entry))
    if keys & {"alphabet", "length", "counts"}:
        settings = _SequenceSettings.read(entry)
        counts = resolve_keys(settings.counts or {}, settings.alphabet, "letter in counts")
        return Sequence(settings.alphabet, settings.length, counts, settings.reversible)
    if keys & {"costs", "cost"}:
        costs = _FidelitySettings.read(entry).costs
        if any(isinstance(cost, dict) for cost in costs.values()):
            raise InputError('a level with a decimal point needs quotes, as in costs = { "0.5" = 1, "0.1" = 8 }.')
        return Fidelity({_parse_level(level): cost for level, cost in costs.items()})
    bounds = _RangeSettings.read(entry)
    variable_class = Integer if is_integer or bounds.type == "integer" else Real
    return variable_class(bounds.low, bounds.high, bounds.log, bounds.step)


def _parse_level(key: str) -> str | float:
    """Return the number that `key` spells, if any, since a TOML key is always text."""
    if re.fullmatch(r"-?(0|[1-9][0-9_]{0,17})(?<!_)", key):
        return int(key.replace("_", ""))
    return float(key) if re.fullmatch(r"-?[0-9]+(\.[0-9]+(e[-+]?[0-9]{1,2})?|e[-+]?[0-9]{1,2})", key) else key
