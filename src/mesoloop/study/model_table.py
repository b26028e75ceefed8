"""The model of a study file, and the variables and conditions that complete its settings."""

from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

from mesoloop.campaign.conditions import MAX_CONDITIONS, Condition, require_valid_conditions
from mesoloop.core.errors import InputError, resolve_name
from mesoloop.core.expressions import has_templates
from mesoloop.core.settings import resolve_keys
from mesoloop.core.user_code import is_reference
from mesoloop.learn.space.space import Space
from mesoloop.learn.space.study_tables import read_variable
from mesoloop.models import create_class_loader
from mesoloop.models.base.expression_model import ExpressionModel, select_expressions
from mesoloop.models.base.model import Model
from mesoloop.study.goal_table import read_targets, read_texts


@dataclass(frozen=True)
class ModelTable:
    """The table [model], which may be incomplete without a design and a condition.

    Attributes:
        name: The name of the model.
        template: The model with its settings as they are written.
    """

    name: str
    template: ExpressionModel

    @classmethod
    def from_tables(cls, path: Path, tables: Mapping[str, Any]) -> Self:
        """Read [model] from a study file's `tables`. File settings are relative to the file `path`."""
        settings = resolve_keys(tables.get("model", {}), ["name"], "key in [model]", keep_unknown=True)
        run_settings = resolve_keys(tables.get("run", {}), ["device"], "key in [run]", keep_unknown=True)
        if "device" in run_settings:
            settings = {"device": run_settings["device"]} | settings
        if "name" not in settings:
            raise InputError('The table [model] needs a name, as in name = "pluronic".')
        name = str(settings.pop("name")).strip()
        load_class = create_class_loader(name, path.parent)
        model_class = load_class()
        settings = resolve_keys(settings, model_class.model_fields, "key in [model]", keep_unknown=True)
        template = ExpressionModel(load_class=load_class, settings=settings, base_directory=path.parent.absolute())
        return cls(model_class.__name__ if is_reference(name) else name.lower(), template)

    @property
    def model_class(self) -> type[Model]:
        return self.template.load_class()

    @property
    def expressions(self) -> dict[str, Any]:
        """The settings that contain an expression."""
        return select_expressions(self.model_class, self.template.settings)

    def read_variables(self, table: Mapping[str, Any]) -> Space | None:
        """Return the space that the table [design] declares, or None if it is empty."""
        entries = resolve_keys(table, self.model_class.model_fields, "variable in [design]", keep_unknown=True)
        if shared_names := [name for name in entries if name in self.template.settings]:
            raise InputError(f"'{shared_names[0]}' is fixed in [model] and varied in [design]. Remove one of them.")
        if any(name.lower() == "constraints" for name in entries):
            raise InputError("constraints belongs in [goal], not in [design].")
        is_integer = self.model_class.is_integer
        variables = {name: read_variable(name, entry, is_integer(name)) for name, entry in entries.items()}
        return Space(**variables) if variables else None

    def with_inputs(self, space: Space | None, conditions: Collection[Condition]) -> Self:
        """Return the table for a study with `space` and `conditions`. Refuse an unknown or unused name."""
        variables = list(space or ())
        require_valid_conditions(list(conditions), variables)
        names = self.template.find_expression_names([*variables, *(key for item in conditions for key in item.values)])
        for condition in conditions:
            names |= condition.find_expression_names(variables)
        if self.model_class.model_config["extra"] != "allow":
            valid_names = [*self.model_class.model_fields, *sorted(names)]
            for name in variables:
                _require_used_name(name, valid_names, "variable in [design]")
            for condition in conditions:
                with add_condition_context(condition):
                    for name in condition.values:
                        _require_used_name(name, valid_names, "key")
        return self.with_auxiliary_names(names, variables)

    def with_auxiliary_names(self, names: Collection[str], variables: Collection[str]) -> Self:
        """Return the table for a study whose expressions use `names`."""
        update = {"auxiliary_names": frozenset(names), "variables": tuple(variables)}
        return replace(self, template=self.template.model_copy(update=update))

    def create_base_model(self, space: Space | None, condition: Condition | None) -> Model:
        """Return the model under `condition`, with only those variables set, to their centers, that expressions use."""
        center = space.center if space and self.template.auxiliary_names else {}
        values = {name: value for name, value in center.items() if name in self.template.auxiliary_names}
        with add_condition_context(condition):
            return self.template.with_design(condition.apply(values) if condition else values)

    def compute_identity(self, base_model: Model, space: Space, condition: Condition | None) -> dict[str, Any]:
        """Return the settings and files that the results depend on, with the text of each expression as its value."""
        template = self.template
        condition_values = condition.values if condition else {}
        varied_names = space.keys() & (self.model_class.model_fields.keys() | template.auxiliary_names)
        identity = {name: value for name, value in base_model.get_identity().items() if name not in varied_names}
        evaluated_settings = base_model.model_dump(mode="json")
        for name, value in (template.settings | condition_values).items():
            is_expression = has_templates(value) if name in condition_values else name in self.expressions
            if name in identity and is_expression:
                is_digest = identity[name] != evaluated_settings.get(name)
                identity[name] = [value, identity[name]] if is_digest else value
            elif name in template.auxiliary_names:
                identity.setdefault(name, value)
        return identity


def _require_used_name(name: str, valid_names: list[str], description: str) -> None:
    try:
        resolve_name(description, name, valid_names)
    except InputError as error:
        raise InputError(f"{error} Any other name must be used in a {{{{ }}}} expression.") from None


@contextmanager
def add_condition_context(condition: Condition | None) -> Iterator[None]:
    """Name `condition`, if there is one, in any `InputError`."""
    try:
        yield
    except InputError as error:
        if condition is None:
            raise
        raise InputError(f"The condition '{condition.name}': {error}") from error


def read_condition_tables(model_table: ModelTable, space: Space | None, tables: Any) -> list[Condition]:
    """Return the conditions of the tables [[condition]]."""
    conditions = []
    match_entries = []
    for number, table in enumerate(tables if isinstance(tables, list) else [tables], 1):
        keys = ["name", "match", *model_table.model_class.model_fields]
        values = resolve_keys(table, keys, f"key in [[condition]] {number}", keep_unknown=True)
        if "name" not in values:
            raise InputError(f'[[condition]] {number} needs a name, as in name = "hot".')
        match_entries.append(values.pop("match", {}))
        conditions.append(Condition(str(values.pop("name")), **values))
    model_table = model_table.with_inputs(space, conditions)
    for condition, entry in zip(conditions, match_entries, strict=True):
        outputs = model_table.create_base_model(space, condition).outputs
        with add_condition_context(condition):
            condition.targets = read_targets(entry, outputs, "match")
    return conditions


def read_condition_file(
    path: Path, model_table: ModelTable, space: Space | None, goal_table: dict[str, Any]
) -> tuple[list[Condition], str]:
    """Return the conditions in the table file `path`, and a sentence on how its columns were read.

    `goal_table` holds the objective's keys of [goal]. A list of column names in its `match` is removed from it.
    """
    from mesoloop.study.condition_file import ConditionFile

    target_names: list[str] | None = None
    if isinstance(goal_table.get("match"), list | str):
        target_names = read_texts(goal_table, "match", 'match = ["rg"]')
        del goal_table["match"]
    elif goal_table.keys() - {"match"}:
        target_names = []
    file = ConditionFile(path, model_table.model_class, target_names or [], str(list(model_table.expressions.values())))
    if len(file) > MAX_CONDITIONS:
        raise InputError(f"{path} has {len(file):,} conditions, past the limit of {MAX_CONDITIONS}.")
    variables = list(space or ())
    target_keys = set(map(str.lower, target_names or []))
    auxiliary_names = model_table.template.find_expression_names([*variables, *file.columns])
    input_names = [*model_table.model_class.model_fields, *sorted(auxiliary_names)]
    file.select_inputs(name for name in input_names if name.lower() not in target_keys)

    first_row = Condition(f"{path.name}, line {file.lines[0]}", **file.read_values()[0])
    model = model_table.with_auxiliary_names(auxiliary_names, variables).create_base_model(space, first_row)
    if target_names and model.outputs:
        target_names = [resolve_name("output in [goal]", name, model.outputs) for name in target_names]
    targets = file.read_targets(target_names, model.outputs)
    file.select_inputs(filter(model.uses_extra_setting, list(file.columns)))
    rows = zip(file.read_names(), targets, file.read_values(), strict=True)
    return [Condition(name, match, **values) for name, match, values in rows], file.describe_columns()
