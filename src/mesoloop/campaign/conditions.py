"""Conditions under which each design is evaluated, and the mapping between their outputs and a trial's."""

import copy
import json
import math
import unicodedata
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, Self

from mesoloop.core.errors import InputError, escape_text
from mesoloop.core.estimate import Estimate
from mesoloop.core.expressions import find_template_names, has_templates, render_templates
from mesoloop.learn.objectives.goals import Match, Objective, Target, get_targets
from mesoloop.learn.space.space import Design
from mesoloop.learn.trial import Evaluation, State, Trial

MAX_CONDITIONS = 200
MAX_NAME_LENGTH = 100


class Condition:
    """One of the conditions under which a campaign evaluates each design, such as a temperature or a polymer grade.

    Its outputs are named "name.output". If the goal and the constraints use none of them, the condition is left out
    of the search and is simulated at the answer; see `Campaign.predict_conditions`.

    Args:
        name: The name of the condition.
        match: A number or a `Target`, by the output's name without the prefix.
        **values: Values that are added to the design for `evaluate`. A string may contain `{{ }}` expressions of the
            design variables and of the other values.

    Raises:
        InputError: `name` is blank or not text, a target is not a number, or a value is not JSON data.

    Example:
        >>> import mesoloop as ml
        >>> conditions = [
        ...     ml.Condition("cold", temperature=20, match={"y": 3}),
        ...     ml.Condition("hot", temperature=60, match={"y": 7}),
        ... ]
        >>> campaign = ml.Campaign(ml.Space(a=ml.Real(0, 2), b=ml.Real(0, 0.3)), conditions=conditions)
        >>> fit = campaign.run(lambda design, seed: design["a"] + design["b"] * design["temperature"], trials=8)
        >>> round(fit.design["a"], 1), round(fit.design["b"], 2)
        (1.0, 0.1)
    """

    def __init__(self, name: str, match: Mapping[str, float | Target] | None = None, **values: Any) -> None:
        self.name = " ".join(unicodedata.normalize("NFC", name).split()) if isinstance(name, str) else ""
        if not 0 < len(self.name) <= MAX_NAME_LENGTH or not self.name.isprintable():
            raise InputError(
                f"A condition's name must be printable text of 1 to {MAX_NAME_LENGTH} characters, not {name!r:.200}."
            )
        if not isinstance(match, Mapping | None):
            raise InputError(f"match of the condition '{self.name}' must be a dict like {{'rg': 2.28}}, not {match!r}.")
        self.targets = Match(match).targets if match else {}
        try:
            self.values: dict[str, Any] = json.loads(json.dumps(values, allow_nan=False, default=_convert_array))
        except TypeError, ValueError:
            raise InputError(
                f"The values of the condition '{self.name}' must be finite numbers, text, lists or tables."
            ) from None
        self._model_identity: dict[str, Any] = {}

    def __repr__(self) -> str:
        values = "".join(f", {name}={value!r}" for name, value in self.values.items())
        return f"Condition({self.name!r}{values}{f', match={self.targets}' if self.targets else ''})"

    def apply(self, design: Design) -> Design:
        """Return `design` together with the condition's values, whose expressions are evaluated."""
        return design | render_templates(self.values, design | self._get_constants())

    def find_expression_names(self, variables: Iterable[str]) -> set[str]:
        """Return the names that the values' expressions use. Raise `InputError` for an unknown name."""
        return find_template_names(self.values, [*variables, *self._get_constants()])

    def with_model_identity(self, identity: dict[str, Any]) -> Self:
        """Return a copy whose description includes `identity`, that of the model under this condition."""
        condition = copy.copy(self)
        condition._model_identity = identity
        return condition

    def describe(self) -> dict[str, Any]:
        """Return what the condition's results depend on, as JSON data. That excludes the targets."""
        return self.values | self._model_identity

    def _get_constants(self) -> dict[str, Any]:
        return {name: value for name, value in self.values.items() if not has_templates(value)}


def _convert_array(value: Any) -> Any:
    if not hasattr(value, "tolist"):
        raise TypeError
    return value.tolist()


def collect_targets(conditions: Iterable[Condition]) -> dict[str, Target]:
    """Return the targets of all `conditions`, by prefixed output name."""
    return {f"{item.name}.{output}": target for item in conditions for output, target in item.targets.items()}


def require_valid_conditions(conditions: Sequence[Condition], variables: Collection[str]) -> None:
    """Raise `InputError` for too many conditions, a repeated name, or a value that conflicts with `variables`."""
    if len(conditions) > MAX_CONDITIONS:
        raise InputError(f"{len(conditions):,} conditions are past the limit of {MAX_CONDITIONS}.")
    names = set()
    for condition in conditions:
        if not isinstance(condition, Condition):
            raise InputError(f"conditions must be a list of Condition objects, but it contains {condition!r}.")
        if condition.name.lower() in names:
            raise InputError(f"Two conditions are named '{condition.name}'. Rename one.")
        names.add(condition.name.lower())
        if shared_names := [name for name in variables if name in condition.values]:
            raise InputError(
                f"'{shared_names[0]}' is both a design variable and a key of the condition '{condition.name}'. "
                "Remove one of them."
            )
        try:
            condition.find_expression_names(variables)
        except InputError as error:
            raise InputError(f"The condition '{condition.name}': {error}") from error


class ConditionSet(Mapping[str, Condition]):
    """A campaign's conditions by name, with the outputs that the goal requires of each.

    Attributes:
        searched_names: The conditions that have a required output.
        predicted_names: The other conditions.
    """

    def __init__(self, conditions: Iterable[Condition], required_outputs: Sequence[str]) -> None:
        self._conditions = {condition.name: condition for condition in conditions}
        self._required_outputs: dict[str, list[str]] = {name: [] for name in self._conditions}
        for output in required_outputs if self._conditions else ():
            name, local_output = self.split_output(output)
            if name is None:
                raise InputError(
                    f"The output '{output}' names no condition. Prefix it with one of {', '.join(self)}, "
                    f"as in '{next(iter(self))}.{output.rpartition('.')[2]}'."
                )
            self._required_outputs[name].append(local_output)
        self.searched_names = [name for name in self if self._required_outputs[name]]
        self.predicted_names = [name for name in self if not self._required_outputs[name]]

    def __getitem__(self, name: str) -> Condition:
        return self._conditions[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._conditions)

    def __len__(self) -> int:
        return len(self._conditions)

    def split_output(self, output: str) -> tuple[str | None, str]:
        """Return the condition that prefixes `output`, or None, and the rest. A condition's name may contain dots."""
        prefix = output
        while prefix := prefix.rpartition(".")[0]:
            if prefix in self._conditions:
                return prefix, output[len(prefix) + 1 :]
        return None, output

    def get_required_outputs(self, name: str) -> list[str]:
        """Return the outputs that the goal requires of the condition `name`, without the prefix."""
        return self._required_outputs.get(name, [])

    def select_targets(self, goal: Objective, name: str | None) -> dict[str, Target]:
        """Return the targets of `goal` under the condition `name`, without the prefix; with None, all targets."""
        if name is None:
            return get_targets(goal)
        outputs = self.get_required_outputs(name)
        return {output: target for output in outputs if (target := goal.get_target(f"{name}.{output}"))}

    def list_local_outputs(self) -> list[str]:
        """Return the distinct outputs that the goal requires of any condition, without the prefix."""
        return list(dict.fromkeys(output for outputs in self._required_outputs.values() for output in outputs))

    def merge_evaluations(self, trial: Trial, evaluations: Iterable[Evaluation]) -> Trial:
        """Return `trial` with `evaluations`, and with the state, outputs, failure and seconds that they imply.

        The required outputs of a failed evaluation are NaN, so that the search learns to avoid the design.
        """
        evaluations = tuple(evaluations)
        states = {evaluation.state for evaluation in evaluations}
        if State.PENDING in states:
            return replace(trial, state=State.PENDING, outputs={}, failure=None, seconds=None, evaluations=evaluations)
        outputs: dict[str, Estimate] = {}
        for evaluation in evaluations if State.DONE in states else ():
            missing_estimate = Estimate(math.nan, warning="the evaluation failed")
            estimates = evaluation.outputs or dict.fromkeys(
                self.get_required_outputs(evaluation.condition), missing_estimate
            )
            outputs |= {f"{evaluation.condition}.{name}": estimate for name, estimate in estimates.items()}
        failures = [f"{item.condition}: {item.failure}" for item in evaluations if item.state is State.FAILED]
        return replace(
            trial,
            state=State.DONE if State.DONE in states else State.FAILED,
            outputs=outputs,
            failure=escape_text("; ".join(failures)) or None,
            seconds=sum(evaluation.seconds or 0 for evaluation in evaluations),
            evaluations=evaluations,
        )

    def group_outputs(self, outputs: Mapping[str, Estimate]) -> dict[str, dict[str, Estimate]]:
        """Return the prefixed `outputs` by condition and by their names without the prefix."""
        groups: dict[str, dict[str, Estimate]] = {}
        for output, estimate in outputs.items():
            name, local_output = self.split_output(output)
            if name is not None:
                groups.setdefault(name, {})[local_output] = estimate
        return groups
