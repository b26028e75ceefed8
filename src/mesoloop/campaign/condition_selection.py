"""Select, for each proposed design, the one condition whose result is the most informative about the answer."""

from collections.abc import Sequence

import numpy as np

from mesoloop.campaign.conditions import ConditionSet
from mesoloop.learn.objectives.goals import Objective
from mesoloop.learn.objectives.posterior import Posterior, can_fit
from mesoloop.learn.space.space import Design, Space
from mesoloop.learn.trial import State, Trial


def select_conditions(
    space: Space,
    goal: Objective,
    conditions: ConditionSet,
    trials: Sequence[Trial],
    designs: list[Design],
    rng: np.random.Generator,
) -> list[list[str]]:
    """Return the names of the conditions to run for each of `designs`: all of them in the initial design, then one."""
    from mesoloop.learn.acquisition.output_scores import score_outputs

    initial_count = 2 * min(len(space), 8) + 2
    if not can_fit(goal, trials, initial_count):
        return [conditions.searched_names] * len(designs)
    posterior = Posterior(space, goal, trials)
    outputs_by_condition = {
        name: [f"{name}.{output}" for output in conditions.get_required_outputs(name)]
        for name in conditions.searched_names
    }
    pending_designs = {
        output: [trial.design for trial in trials if trial.state is State.PENDING and trial.is_measuring(output)]
        for output in goal.required_outputs
    }
    selected_names = []
    for design in designs:
        pending_points = {output: space.encode(pending) for output, pending in pending_designs.items()}
        scores = score_outputs(posterior, space.encode([design]), pending_points, rng)
        totals = {name: sum(scores[output][0] for output in outputs) for name, outputs in outputs_by_condition.items()}
        best_name = max(totals, key=totals.__getitem__)
        selected_names.append([best_name])
        for output in outputs_by_condition[best_name]:
            pending_designs[output].append(design)
    return selected_names
