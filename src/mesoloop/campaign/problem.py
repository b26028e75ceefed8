"""Combine a space, a goal, conditions and constraints into the problem that a campaign solves."""

from collections.abc import Collection, Iterable, Sequence

from mesoloop.campaign.conditions import Condition, ConditionSet, collect_targets
from mesoloop.core.errors import InputError
from mesoloop.learn.objectives.goals import Match, Objective, get_targets
from mesoloop.learn.space.space import Space


def combine_targets(space: Space, goal: Objective | None, conditions: Sequence[Condition]) -> Objective:
    """Return `goal` with the targets of `conditions` added. Without a goal, return a `Match` of those targets."""
    targets = collect_targets(conditions)
    if goal is None:
        if not targets:
            raise InputError("A campaign needs a goal, such as Match(rg=2.28), or a condition with targets in match.")
        return Match(targets)
    goal_targets = get_targets(goal)
    for name, target in targets.items():
        if not goal_targets:
            raise InputError(
                f"A condition has a target for {name}, but the goal is {goal!r}. Remove the goal, or that target."
            )
        if goal_targets.get(name, target) != target:
            raise InputError(f"The goal and a condition have different targets for {name}. Keep one.")
    if targets.keys() <= goal_targets.keys():
        return goal
    return Match(targets | goal_targets).with_constraints([item.text for item in goal.constraints], space)


def apply_constraints(
    space: Space, goal: Objective, texts: Iterable[str], declared_outputs: Collection[str] = ()
) -> tuple[Space, Objective]:
    """Return `space` with the constraints on variables alone, and `goal` with those that use an output.

    Without `declared_outputs`, any name that is not a variable is taken to be an output.
    """
    space, output_texts = space.absorb_constraints(texts, [*declared_outputs, *goal.outputs])
    return space, goal.with_constraints(output_texts, space, declared_outputs or None)


def create_condition_set(conditions: Sequence[Condition], goal: Objective) -> ConditionSet:
    """Return `conditions` with the outputs that `goal` requires. Refuse a prediction if the answer is no one design."""
    condition_set = ConditionSet(conditions, goal.required_outputs)
    if condition_set.predicted_names and not goal.ranks_designs:
        raise InputError(
            f"The goal uses no output of the condition '{condition_set.predicted_names[0]}', and has no single best "
            "design at which to predict it. Add one of its outputs to the goal, or remove the condition."
        )
    return condition_set
