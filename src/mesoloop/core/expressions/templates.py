"""Replace each `{{ expression }}` in text, and in the nested tables and lists of settings."""

import re
from collections.abc import Collection, Iterator, Mapping
from typing import Any

from mesoloop.core.errors import InputError
from mesoloop.core.expressions.expression import Expression

PLACEHOLDER = re.compile(r"\{\{([^{}\n]*)\}\}")
_UNCLOSED_PLACEHOLDER = re.compile(r"\{\{ *\w[^{}]*+(?!\}\})")


def has_templates(value: Any) -> bool:
    """Return whether a string or a key within `value` has a placeholder, or the start of one."""
    return any(PLACEHOLDER.search(text) or _UNCLOSED_PLACEHOLDER.search(text) for text in _iterate_strings(value))


def find_template_names(value: Any, names: Collection[str]) -> set[str]:
    """Return those of `names` that the placeholders within `value` use.

    Raises:
        InputError: If a placeholder has invalid syntax or an unknown name.
    """
    for text in _iterate_strings(value):
        if match := _UNCLOSED_PLACEHOLDER.search(text):
            raise InputError(f"The expression that starts with {match[0][:60]!r} is not closed. End it with }}}}.")
    sources = [source for text in _iterate_strings(value) for source in PLACEHOLDER.findall(text)]
    return {name for source in sources for name in Expression(source, names).names}


def render_templates(value: Any, values: Mapping[str, Any]) -> Any:
    """Return `value` with its placeholders evaluated. A string that is one placeholder takes the result's type.

    >>> render_templates({"T{{ n }}S": {"count": "{{ 120 // n }}"}}, {"n": 3})
    {'T3S': {'count': 40}}
    """
    if isinstance(value, str):
        match = PLACEHOLDER.fullmatch(value.strip())
        return Expression(match[1], values).evaluate(values) if match else _render_text(value, values)
    if isinstance(value, list | tuple):
        return type(value)(render_templates(item, values) for item in value)
    if not isinstance(value, Mapping):
        return value
    rendered = {}
    for key, item in value.items():
        rendered_key = _render_text(key, values) if isinstance(key, str) else key
        if rendered_key in rendered:
            raise InputError(f"Two keys of one table evaluate to '{rendered_key}'. The second is '{key}'.")
        rendered[rendered_key] = render_templates(item, values)
    return rendered


def _render_text(text: str, values: Mapping[str, Any]) -> str:
    return PLACEHOLDER.sub(lambda match: str(Expression(match[1], values).evaluate(values)), text)


def _iterate_strings(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, Mapping | list | tuple):
        for item in value.items() if isinstance(value, Mapping) else value:
            yield from _iterate_strings(item)
