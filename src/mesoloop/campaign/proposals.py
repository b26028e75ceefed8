"""Turn a strategy's proposals into pending trials, within a cost budget."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from mesoloop.campaign.condition_selection import select_conditions
from mesoloop.campaign.repository import PROPOSAL_STREAM, TrialRepository, require_trial_limit
from mesoloop.campaign.results import compute_cost
from mesoloop.learn.objectives.goals import Objective
from mesoloop.learn.space.space import Space
from mesoloop.learn.strategies.base import Strategy, collect_proposals
from mesoloop.learn.trial import Stage, Trial

_COST_TOLERANCE = 1e-9  # relative, for the rounding of a sum of costs


@dataclass(frozen=True)
class Proposer:
    """Adds search trials to `repository`. With `adaptive_conditions`, each runs only its most informative condition."""

    repository: TrialRepository
    space: Space
    goal: Objective
    strategy: Strategy
    adaptive_conditions: bool

    def add_trials(self, count: int, max_cost: float = math.inf) -> list[Trial]:
        """Store up to `count` trials, as long as the search's total cost stays within `max_cost`.

        The caller holds the write lock.
        """
        repository = self.repository
        trials = repository.get_trials()
        require_trial_limit(len(trials) + count)
        rng = np.random.default_rng([repository.identity["seed"], PROPOSAL_STREAM, len(trials)])
        designs = collect_proposals(self.strategy, self.space, trials, count, rng)
        condition_names: Sequence[list[str]] = [repository.conditions.searched_names] * len(designs)
        if self.adaptive_conditions:
            condition_names = select_conditions(self.space, self.goal, repository.conditions, trials, designs, rng)
        if designs and math.isfinite(max_cost):
            costs = self.space.get_costs(self.space.encode(designs)) * [len(names) or 1 for names in condition_names]
            totals = compute_cost(self.space, trials) + np.cumsum(costs)
            designs = designs[: np.count_nonzero(totals <= max_cost * (1 + _COST_TOLERANCE))]
        return repository.add_trials(designs, Stage.SEARCH, condition_names)
