"""A model whose settings are complete only once a design and a condition are given."""

from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

from pydantic import PrivateAttr

from mesoloop.core.errors import InputError
from mesoloop.core.estimate import Estimate
from mesoloop.core.expressions import find_template_names, has_templates, render_templates
from mesoloop.models.base.model import Model


class ExpressionModel(Model):
    """A model class with settings that contain `{{ }}` expressions, or that conditions complete.

    `with_design` evaluates the expressions, and returns an instance of that class. An expression may use the names in
    the design and the settings that contain no expression.

    Attributes:
        load_class: A picklable function that returns the model class.
        settings: The settings, with their expressions as text.
        base_directory: The directory against which paths in the settings are resolved, if any.
        auxiliary_names: The names that expressions use, here or in the conditions. They need not be settings.
        variables: The names of the study's design variables.
    """

    load_class: Callable[[], type[Model]]
    settings: dict[str, Any]
    base_directory: Path | None = None
    auxiliary_names: frozenset[str] = frozenset()
    variables: tuple[str, ...] = ()
    _snapshots: dict[Any, Any] = PrivateAttr(default_factory=dict)

    def __repr__(self) -> str:
        settings = ", ".join(f"{name}={value!r}" for name, value in self.settings.items())
        return f"{self.load_class().__name__}({settings})"

    def find_expression_names(self, names: Iterable[str]) -> set[str]:
        """Return the names that the expressions use. Raise `InputError` for any beyond `names` and the constants."""
        return self._find_names(select_expressions(self.load_class(), self.settings), names)

    def with_design(self, design: Mapping[str, Any]) -> Model:  # type: ignore[override]
        model_class = self.load_class()
        design = dict(design)
        overrides = model_class.read_known_keys(design)
        expressions = select_expressions(model_class, self.settings)
        expressions = {name: value for name, value in expressions.items() if name not in overrides}
        auxiliary_names = self.auxiliary_names | self._find_names(expressions, design)
        values = self._get_constants() | design
        settings = self.settings | overrides
        for name, value in expressions.items():
            try:
                settings[name] = render_templates(value, values)
            except InputError as error:
                raise InputError(f"{name} in [model]: {error}") from error
        auxiliary_values = {
            name: settings.pop(name) for name in auxiliary_names - model_class.model_fields.keys() if name in settings
        }
        model = model_class.read(settings, "[model]")
        if self.base_directory:
            model = model.resolve_paths(self.base_directory)
        model = model.with_snapshots(self._snapshots)
        extra_values = {name: value for name, value in auxiliary_values.items() if model.uses_extra_setting(name)}
        model = model.with_design(extra_values) if extra_values else model
        return model.with_variables(
            [name for name in self.variables if name in extra_values or name not in auxiliary_values]
        )

    def simulate(self, seed: int) -> Mapping[str, Estimate | float] | Estimate | float:
        return self.evaluate({}, seed)

    def get_identity(self) -> dict[str, Any]:
        return dict(self.settings)

    def _get_constants(self) -> dict[str, Any]:
        return {name: value for name, value in self.settings.items() if not has_templates(value)}

    def _find_names(self, expressions: Mapping[str, Any], names: Iterable[str]) -> set[str]:
        known_names = list(dict.fromkeys([*names, *self._get_constants()]))
        used_names = set()
        for name, value in expressions.items():
            try:
                used_names |= find_template_names(value, known_names)
            except InputError as error:
                raise InputError(f"{name} in [model]: {error}") from error
        return used_names


def select_expressions(model_class: type[Model], settings: Mapping[str, Any]) -> dict[str, Any]:
    """Return the `settings` that contain an expression, except those whose placeholders the model fills in itself."""
    return {
        name: value
        for name, value in settings.items()
        if name not in model_class.placeholder_settings and has_templates(value)
    }
