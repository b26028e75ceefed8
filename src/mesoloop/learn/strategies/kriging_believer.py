"""The telechelic paper's strategy for Learn: uncertainty sampling, with kriging-believer batches."""

from collections.abc import Sequence

import numpy as np

from mesoloop.core.errors import InputError
from mesoloop.learn.objectives.goals import Objective, get_signs
from mesoloop.learn.objectives.posterior import Posterior, can_fit
from mesoloop.learn.space.space import Design, Space
from mesoloop.learn.strategies.non_adaptive import Maximin
from mesoloop.learn.trial import State, Trial

_CANDIDATE_COUNT = 1000
_INITIAL_TRIALS_PER_VARIABLE = 10


class KrigingBeliever:
    """Select ten maximin designs for each variable, then the designs with the largest sum of latent variances.

    Within a batch, the surrogates are conditioned on their own predictions at the designs that are already selected.
    """

    def __init__(self, goal: Objective) -> None:
        if goal.ranks_designs or get_signs(goal):
            raise InputError('The strategy "kriging-believer" is for the goal learn. For other goals, use "auto".')
        self._goal = goal

    def propose(self, space: Space, trials: Sequence[Trial], n: int, rng: np.random.Generator) -> list[Design]:
        space = space.with_target_fidelity()
        if len(trials) < _INITIAL_TRIALS_PER_VARIABLE * len(space) or not can_fit(self._goal, trials):
            return Maximin().propose(space, trials, n, rng)
        posterior = Posterior(space, self._goal, trials, "best")
        taken = space.encode([trial.design for trial in trials])
        pending = taken[[trial.state is State.PENDING for trial in trials]]
        candidates = space.sample_unevaluated(taken, max(_CANDIDATE_COUNT, 2 * n), rng)
        log_weights = posterior.compute_log_success_weight(candidates)
        selected: list[int] = []
        while len(selected) < min(n, len(candidates)):
            unfinished = np.vstack([pending, candidates[selected]])
            variance = sum(
                surrogate.condition_on_pending(unfinished).predict_latent(candidates)[1]
                for surrogate in posterior.surrogates.values()
            )
            index = int(np.argmax(np.log(variance + 1e-300) + log_weights))
            selected.append(index)
            log_weights[index] = -np.inf
        return space.decode(candidates[selected])


STRATEGIES = {"kriging-believer": KrigingBeliever}
