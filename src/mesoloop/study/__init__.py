"""Study files: a model, a design space, conditions, a goal and a budget, in TOML."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

from mesoloop.campaign.conditions import Condition
from mesoloop.campaign.problem import apply_constraints, combine_targets, create_condition_set
from mesoloop.core.display import render_html_table
from mesoloop.core.errors import InputError, resolve_name
from mesoloop.core.settings import resolve_keys
from mesoloop.learn.objectives.goals import Objective
from mesoloop.learn.space.space import Design, Space
from mesoloop.learn.space.study_tables import apply_mixtures
from mesoloop.models.base.model import Model, Output
from mesoloop.study.goal_table import GOAL_KEYS, read_goal, read_texts
from mesoloop.study.model_table import ModelTable, add_condition_context, read_condition_file, read_condition_tables
from mesoloop.study.run_settings import RunSettings
from mesoloop.study.toml_file import read_tables

if TYPE_CHECKING:
    from mesoloop.campaign.campaign import Campaign
    from mesoloop.learn.strategies.base import Strategy

_MCTS_STRATEGIES = "mcts", "mcts-forest"
_STRATEGIES_BY_RUN_KEY = {
    "initial_trials": ("auto",),
    "grid": ("grid",),
    "exploration": _MCTS_STRATEGIES,
    "rollouts": _MCTS_STRATEGIES,
}


@dataclass(frozen=True, repr=False)
class Study:
    """A validated study file, as `read_study` returns it.

    Attributes:
        path: The study file.
        name: The name of the model.
        model: The model, with the settings of [model]. With expressions or conditions, `create_model` completes it.
        space: The design space of [design] and [mixture], with the constraints on variables.
        goal: The goal of [goal], with the conditions' targets and the constraints on outputs.
        run: The settings of [run].
        conditions: The conditions of [[condition]] and of the file that [goal] names.
        notes: Sentences on how that file's columns were read.
    """

    path: Path
    name: str
    model: Model
    space: Space
    goal: Objective
    run: RunSettings
    conditions: list[Condition]
    notes: list[str]
    _model_table: ModelTable = field(compare=False)
    _base_models: dict[Condition | None, Model] = field(compare=False)

    def __repr__(self) -> str:
        return f"<Study {str(self.path)!r}: model {self.name}, {self.goal!r} over {', '.join(self.space)}>"

    def _repr_html_(self) -> str:
        rows = [
            ("path", self.path),
            ("model", self.name),
            *((f"setting {name}", value) for name, value in self._model_table.template.settings.items()),
            *((f"variable {name}", variable) for name, variable in self.space.items()),
            *((f"condition {condition.name}", condition.values) for condition in self.conditions),
            ("goal", self.goal),
            ("strategy", self.run.strategy),
            *self.run.model_dump(include={"trials", "max_cost", "max_hours"}, exclude_none=True).items(),
        ]
        return render_html_table(["Study", ""], rows)

    @property
    def results(self) -> Path:
        """The results directory, beside the study file."""
        return self.path.with_suffix(".results")

    @property
    def output_units(self) -> dict[str, str]:
        """The unit of each output that the model declares."""
        return {name: output.unit for name, output in _collect_outputs(self._base_models).items()}

    def campaign(self, keep_trials: bool = False) -> Campaign:
        """Open the campaign in the results directory, or create it.

        Args:
            keep_trials: Whether to keep the stored trials although the model, the space or the seed has changed.

        Returns:
            The stored campaign, with this study's goal and strategy.

        Raises:
            InputError: The stored trials were computed with other settings.
        """
        from mesoloop.campaign.campaign import Campaign

        conditions = [
            condition.with_model_identity(self._model_table.compute_identity(model, self.space, condition))
            for condition, model in self._base_models.items()
            if condition
        ]
        campaign = Campaign(
            self.space,
            self.goal,
            self.run.seed,
            self.create_strategy(),
            self.results,
            self.get_identity(),
            keep_trials,
            conditions=conditions,
            adaptive_conditions=bool(self.run.adaptive_conditions),
        )
        campaign.study = self
        return campaign

    def create_strategy(self) -> Strategy:
        """Create the strategy that [run] selects, and check that it supports the space."""
        from mesoloop.learn.strategies import auto, create_strategy, mcts, non_adaptive

        if self.run.initial_trials:
            return auto.Auto(self.goal, self.run.initial_trials)
        strategy = create_strategy(self.run.strategy, self.goal, self.path.parent)
        if self.run.strategy in _MCTS_STRATEGIES:
            options = self.run.model_dump(include={"exploration", "rollouts"}, exclude_none=True)
            return mcts.MCTS(self.goal, forest=self.run.strategy == "mcts-forest", **options)
        if isinstance(strategy, non_adaptive.Exhaustive):
            strategy.list_designs(self.space)
        if self.run.strategy != "grid":
            return strategy
        levels = resolve_keys(self.run.grid or self._get_default_grid(), self.space, "variable in grid")
        grid = non_adaptive.Grid(levels)
        grid.list_designs(self.space)
        return grid

    def get_condition(self, name: str | None = None) -> Condition | None:
        """Return the condition `name`. By default, return the first condition, or None if the study has none."""
        if name is None:
            return next(iter(self.conditions), None)
        if not self.conditions:
            raise InputError(f"{self.path} has no conditions, so the condition '{name}' does not exist.")
        conditions = {condition.name: condition for condition in self.conditions}
        return conditions[resolve_name("condition", name, conditions)]

    def create_model(self, design: Design | None = None, condition: str | None = None) -> Model:
        """Return the model with all its settings evaluated.

        Args:
            design: The value of each variable. The default is the center of the space.
            condition: The name of a condition. The default is the first.
        """
        design = self.space.center if design is None else design
        selected = self.get_condition(condition)
        return self.model.with_design(selected.apply(design) if selected else design)

    def create_central_models(self) -> dict[str | None, Model]:
        """Return the model at the center of the space, by the name of each condition, or by None without any."""
        center = self.space.center
        names = [condition.name if condition else None for condition in self._base_models]
        return {name: self.create_model(center, name) for name in names}

    def get_identity(self) -> dict[str, Any]:
        """Return what the results depend on, except the varied settings. With conditions, each stores its settings."""
        model = next(iter(self._base_models.values()))
        settings = {} if self.conditions else self._model_table.compute_identity(model, self.space, None)
        return {"name": self.name} | settings | model.compute_code_identity()

    def _get_default_grid(self) -> Mapping[str, Any]:
        """Return the model's default levels if they have the space's variables and lie within their ranges."""
        grid = self._model_table.model_class.default_grid
        if grid.keys() == self.space.keys() and all(level in self.space[name] for name in grid for level in grid[name]):
            return grid
        return {}


def read_study(path: str | os.PathLike[str]) -> Study:
    """Read and validate a study file.

    Args:
        path: A TOML file, or a directory that contains `study.toml`.

    Returns:
        The study, with its `model`, `space`, `goal` and `run` settings. Its `campaign()` opens the stored trials.

    Raises:
        InputError: The file is unreadable or invalid. The message names the file and the key.

    Example:
        >>> from importlib.resources import files
        >>> study = read_study(files("mesoloop.models") / "pluronic.toml")
        >>> list(study.space), study.run.trials
        (['a_AW', 'a_BW'], 20)
    """
    path, tables = read_tables(path)
    try:
        study = _build_study(path, tables)
        _validate_study(study)
    except InputError as error:
        raise InputError(f"{path}: {error}") from error
    return study


def _build_study(path: Path, tables: Mapping[str, Any]) -> Study:
    model_table = ModelTable.from_tables(path, tables)
    declared_space = model_table.read_variables(tables.get("design", {}))
    goal_table = resolve_keys(tables.get("goal", {}), GOAL_KEYS, "key in [goal]")
    constraints = read_texts(goal_table, "constraints", 'constraints = ["rg <= 2"]')
    goal_table.pop("constraints", None)
    conditions = (
        read_condition_tables(model_table, declared_space, tables["condition"]) if "condition" in tables else []
    )
    notes = []
    if "conditions" in goal_table:
        file_name = goal_table.pop("conditions")
        if not isinstance(file_name, str):
            raise InputError('conditions in [goal] must name a file, as in conditions = "measurements.csv".')
        file_conditions, note = read_condition_file(path.parent / file_name, model_table, declared_space, goal_table)
        conditions = file_conditions + conditions
        notes.append(note)

    model_table = model_table.with_inputs(declared_space, conditions)
    keys: list[Condition | None] = [*conditions] or [None]
    base_models = {condition: model_table.create_base_model(declared_space, condition) for condition in keys}
    first_model = next(iter(base_models.values()))
    space = first_model.build_space(declared_space)
    if space is None or not (goal_table or any(condition.targets for condition in conditions)):
        hint = (
            "Give it an objective, or give a condition a match"
            if space and conditions
            else "`mesoloop init` writes an example"
        )
        raise InputError(f"The table [{'goal' if space else 'design'}] is missing or empty. {hint}.")
    space = apply_mixtures(space, tables.get("mixture", []))

    outputs = _collect_outputs(base_models)
    goal = read_goal(goal_table, outputs, [condition.name for condition in conditions]) if goal_table else None
    space, goal = apply_constraints(space, combine_targets(space, goal, conditions), constraints, outputs)
    run = RunSettings.read(tables.get("run", {}), "[run]")
    model = model_table.template if conditions or model_table.expressions else first_model
    space = space.with_fixed(run.fixed or {})
    return Study(path, model_table.name, model, space, goal, run, conditions, notes, model_table, base_models)


def _collect_outputs(models: Mapping[Condition | None, Model]) -> dict[str, Output]:
    """Return the outputs under all conditions, with their prefixes, or nothing unless each model declares its own."""
    outputs: dict[str, Output] = {}
    for condition, model in models.items():
        if not model.outputs:
            return {}
        prefix = f"{condition.name}." if condition else ""
        outputs |= {prefix + name: output for name, output in model.outputs.items()}
    return outputs


def _validate_study(study: Study) -> None:
    """Check the requirements that involve more than one table."""
    run = study.run
    if run.strategy != "auto":  # With the default strategy, `status` avoids this slow import.
        from mesoloop.learn.strategies.base import require_trial_budget

        require_trial_budget(study.create_strategy(), run.trials or 1)
    for key, strategies in _STRATEGIES_BY_RUN_KEY.items():
        if getattr(run, key) is not None and run.strategy not in strategies:
            raise InputError(f'{key} in [run] has no effect without strategy = "{strategies[0]}".')
    if run.adaptive_conditions and not study.conditions:
        raise InputError("adaptive_conditions in [run] has no effect without conditions.")
    create_condition_set(study.conditions, study.goal)
    designs = study.space.list_extreme_designs()
    for condition in study._base_models:
        with add_condition_context(condition):
            for design in designs:
                study.model.with_design(condition.apply(design) if condition else design).check()
