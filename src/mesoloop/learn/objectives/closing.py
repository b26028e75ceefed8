"""The runs that follow a search: finals, confirmations and tests. Each goal selects its own."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from mesoloop.learn.objectives.measured import combine_noise_states, get_noise_states
from mesoloop.learn.space.space import Design, Space
from mesoloop.learn.trial import Stage, State, Trial

if TYPE_CHECKING:
    from mesoloop.learn.objectives.goals import Minimize, Pareto

DEFAULT_FINALIST_COUNT = 3


@dataclass(frozen=True)
class ClosingContext:
    """The campaign state from which a goal plans its closing runs.

    Attributes:
        space: The design space.
        runs: The trials of all stages.
        confirmation_count: The number of runs of each finalist, and of the answer.
        finalist_count: The maximum number of finalists.
        rng: The random number generator for test designs. It has the same seed in every call.
        get_answer: Returns the result of `Campaign.best`.
    """

    space: Space
    runs: Sequence[Trial]
    confirmation_count: int
    finalist_count: int
    rng: np.random.Generator
    get_answer: Callable[[], Any]


@dataclass(frozen=True)
class ClosingPlan:
    """The next runs of one stage: trials that are already pending, and designs that each need a new trial."""

    stage: Stage
    pending_trials: list[Trial]
    new_designs: list[Design]

    def __len__(self) -> int:
        return len(self.pending_trials) + len(self.new_designs)


def plan_confirmations(context: ClosingContext) -> ClosingPlan:
    """Return the missing confirmation runs of the answer's design."""
    return _plan_replicates(context, Stage.CONFIRMATION, [context.get_answer().design], context.confirmation_count)


def plan_finals(goal: Minimize, context: ClosingContext) -> ClosingPlan:
    """Return the missing runs of the finalists or, once there are none, the confirmations of a noisy output."""
    from mesoloop.learn.objectives.fit import select_finalists

    if not context.confirmation_count:
        return plan_confirmations(context)
    has_noise = combine_noise_states(get_noise_states(context.runs, goal.required_outputs))
    finalists = select_finalists(context.space, goal, context.runs, context.finalist_count)
    if finals := _plan_replicates(context, Stage.FINAL, finalists, context.confirmation_count if has_noise else 1):
        return finals
    run_count = 0 if has_noise is False else context.confirmation_count
    return _plan_replicates(context, Stage.CONFIRMATION, [context.get_answer().design], run_count)


def plan_front_confirmations(goal: Pareto, context: ClosingContext) -> ClosingPlan:
    """Return the missing confirmation runs of the most representative members of a noisy Pareto front."""
    has_noise = combine_noise_states(get_noise_states(context.runs, goal.required_outputs))
    design_count = max(context.finalist_count, 1) if has_noise else 1  # one design suffices to test for noise
    designs = context.get_answer().select_representatives(design_count)
    return _plan_replicates(
        context, Stage.CONFIRMATION, designs, 0 if has_noise is False else context.confirmation_count
    )


def plan_tests(context: ClosingContext, test_count: int) -> ClosingPlan:
    """Return the missing runs of `test_count` space-filling test designs."""
    from mesoloop.learn.strategies.base import sample_space_filling

    space = context.space.with_target_fidelity()
    tests = [trial for trial in context.runs if trial.stage is Stage.TEST]
    points = sample_space_filling(space, space.encode([]), test_count, context.rng)
    pending_trials = [trial for trial in tests if trial.state is State.PENDING]
    return ClosingPlan(Stage.TEST, pending_trials, space.decode(points[len(tests) :]))


def _plan_replicates(context: ClosingContext, stage: Stage, designs: list[Design], run_count: int) -> ClosingPlan:
    """Return the runs that bring `stage` to `run_count` finished trials of each design."""
    pending_trials: list[Trial] = []
    new_designs: list[Design] = []
    for design in designs:
        trials = [trial for trial in context.runs if trial.stage is stage and trial.design == design]
        pending_trials += [trial for trial in trials if trial.state is State.PENDING]
        new_designs += [design] * (run_count - len(trials))
    return ClosingPlan(stage, pending_trials, new_designs)
