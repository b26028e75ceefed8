"""A trial of one design, and its evaluations under several conditions."""

import math
from collections.abc import Iterable, Mapping
from contextvars import ContextVar
from dataclasses import dataclass, field
from enum import IntEnum, StrEnum
from typing import TYPE_CHECKING

from mesoloop.core.display import render_html_table
from mesoloop.core.estimate import Estimate
from mesoloop.learn.objectives.summaries import format_assignments, format_value
from mesoloop.learn.space.space import Design

if TYPE_CHECKING:
    from mesoloop.learn.objectives.goals import Target

MAX_TRIALS = 100_000


class State(StrEnum):
    """The progress of a trial."""

    PENDING = "pending"
    DONE = "done"
    FAILED = "failed"


class Stage(IntEnum):
    """The purpose of a trial. Only SEARCH trials count towards the budget and are passed to the strategy."""

    SEARCH = 0
    CONFIRMATION = 1  # an independent run of the selected design, excluded from the selection
    FINAL = 2  # a replicate of one of the best designs, used to select among them
    TEST = 3  # a test point, excluded from the surrogates' training data
    PREDICTION = 4  # a run of the conditions without targets, at or near the selected design


@dataclass(frozen=True)
class EvaluationContext:
    """What a model may know about the campaign that calls it. Outside a campaign, both attributes are empty."""

    stage: Stage | None = None
    targets: Mapping[str, Target] = field(default_factory=dict)


NO_CONTEXT = EvaluationContext()
current_context = ContextVar("current_context", default=NO_CONTEXT)


def get_current_stage() -> Stage | None:
    """Return the stage of the trial that is being evaluated, or None outside a campaign's evaluation."""
    return current_context.get().stage


def get_current_targets() -> Mapping[str, Target]:
    """Return the `Match` targets of the running evaluation, by the output's name without a condition's prefix."""
    return current_context.get().targets


@dataclass(frozen=True)
class Evaluation:
    """The run of a trial's design under one condition. The other attributes have the same meaning as in `Trial`.

    Attributes:
        condition: The name of the condition.
        outputs: The measured outputs, by their names without the condition's prefix.
    """

    condition: str
    seed: int
    state: State = State.PENDING
    outputs: dict[str, Estimate] = field(default_factory=dict)
    failure: str | None = None
    seconds: float | None = None


@dataclass(frozen=True)
class Trial:
    """One run of one design, as `Campaign.ask` and `Campaign.history` return it.

    Attributes:
        number: The index within `stage`, from 0, in the order of creation.
        design: The value of each variable.
        seed: The random seed for the evaluation.
        stage: The trial's purpose: the search, a confirmation, a finalist's replicate, a test point or a prediction.
        state: "pending", "done" or "failed".
        outputs: The measured outputs by name. It is empty unless `state` is "done".
        failure: The cause of the failure, if `state` is "failed".
        seconds: The wall time of the evaluation [s].
        replicate_of: For a search trial that repeats a design, the number of the first trial with that design.
        evaluations: In a campaign with conditions, the run under each of them. The trial is pending until all have
            ended, and done if one has succeeded. Its `outputs` are then named "condition.output".

    Example:
        >>> Trial(0, {"gap": 0.25}, seed=7)
        <Trial 0 (search, pending): gap = 0.25; seed 7>
    """

    number: int
    design: Design
    seed: int
    stage: Stage = Stage.SEARCH
    state: State = State.PENDING
    outputs: dict[str, Estimate] = field(default_factory=dict)
    failure: str | None = None
    seconds: float | None = None
    replicate_of: int | None = field(default=None, compare=False)
    evaluations: tuple[Evaluation, ...] = ()

    def is_measuring(self, output: str) -> bool:
        """Return whether the trial runs the condition that `output` belongs to. Without conditions, it always does."""
        return not self.evaluations or any(output.startswith(f"{item.condition}.") for item in self.evaluations)

    def __repr__(self) -> str:
        parts = [format_assignments(self.design), f"seed {self.seed}", format_assignments(self.outputs), self.failure]
        return f"<{self._format_title()}: {'; '.join(filter(None, parts))}>"

    def _repr_html_(self) -> str:
        rows = [(name, "variable", format_value(value)) for name, value in self.design.items()]
        rows += [(name, "output", str(estimate)) for name, estimate in self.outputs.items()]
        caption = f"{self._format_title()}, seed {self.seed}" + (f": {self.failure}" if self.failure else "")
        return render_html_table(("name", "role", "value"), rows, caption)

    def _format_title(self) -> str:
        return f"Trial {self.number} ({Stage(self.stage).name.lower()}, {self.state})"


def select_measured_trials(trials: Iterable[Trial], output: str) -> list[Trial]:
    """Return the trials that have a finite value of `output`."""
    return [trial for trial in trials if output in trial.outputs and math.isfinite(trial.outputs[output].value)]


def select_uncensored_trials(trials: Iterable[Trial], output: str) -> list[Trial]:
    """Return the trials that have a finite value of `output` that is not a bound."""
    return [trial for trial in select_measured_trials(trials, output) if not trial.outputs[output].bound]
