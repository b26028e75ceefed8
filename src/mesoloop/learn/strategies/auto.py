"""The default strategy: a space-filling initial design, then the goal's acquisition function."""

from collections.abc import Sequence

import numpy as np

from mesoloop.learn.objectives.goals import Objective, compute_trial_penalty, get_signs
from mesoloop.learn.objectives.posterior import Posterior, can_fit
from mesoloop.learn.replicates import group_by_design, is_noisy
from mesoloop.learn.space.space import Design, Space, make_point_keys
from mesoloop.learn.space.variables import Points
from mesoloop.learn.strategies.base import count_degrees_of_freedom, merge_near_copies, sample_space_filling
from mesoloop.learn.strategies.level_checks import LevelChecks
from mesoloop.learn.strategies.level_selection import LevelSelector
from mesoloop.learn.surrogates.levels import Levels
from mesoloop.learn.trial import State, Trial

_MAX_INITIAL_COUNT = 18
_POOL_INITIAL_COUNT = 5  # when optimizing in a pool, as a cost in trials at the last fidelity level
_NOISE_PROBE_INTERVAL = 10  # trials; the first probe is due after twice as many
_NOISE_PROBE_MAX_R2 = 0.5


class Auto:
    """Fill the space until surrogates can be fitted, then select points with the acquisition function of `goal`.

    With a fidelity variable, the initial design runs at the cheapest level. After it, the acquisition function selects
    designs for their value at the last level, and `LevelSelector` chooses the level at which each one runs.
    """

    def __init__(self, goal: Objective, initial_count: int | None = None) -> None:
        self._goal = goal
        self._initial_count = initial_count

    def propose(self, space: Space, trials: Sequence[Trial], n: int, rng: np.random.Generator) -> list[Design]:
        goal = self._goal
        target_space = space.with_target_fidelity()
        checks = LevelChecks(space, goal.required_outputs, trials)
        initial_strategy = goal.get_initial_strategy(space, len(trials))
        initial_count = max(self._get_initial_count(space) - len(trials), 0)  # of this batch
        if space.fidelity:
            trials = [trial for trial in trials if trial.design[space.fidelity] not in checks.rejected_levels]
        taken = space.encode([trial.design for trial in trials])
        selector = LevelSelector(space, taken, checks.rejected_levels)
        if initial_strategy:
            designs = initial_strategy.propose(target_space, trials, n, rng)
            if not selector.has_choice:
                return designs
            return space.decode(selector.assign_cheapest_levels(space.encode(designs)))

        noise_states = [is_noisy(trials, name) for name in goal.required_outputs]
        noisy = any(noise_states)
        points = taken[:0]
        probes = checks.propose_check()
        if initial_count + len(probes) < n and can_fit(goal, trials):
            posterior = Posterior(target_space, goal, trials)
            if None in noise_states and not space.continuous and not probes:
                probes = _propose_noise_probe(posterior, trials, n)
            is_pending = [trial.state is State.PENDING for trial in trials]
            pending = np.vstack([taken[is_pending], space.encode(probes)])
            points = self._acquire_points(posterior, selector, pending, n - initial_count - len(probes), noisy, rng)

        points = np.vstack([space.encode(probes), points])
        covered = selector.levels.move_to_last(np.vstack([taken, points]))
        filling = sample_space_filling(target_space, covered, n - len(points), rng)
        ended_count = sum(trial.state is not State.PENDING for trial in trials)
        needs_last_level = ended_count >= self._get_initial_count(space) and not can_fit(goal, trials)
        points = np.vstack([points, filling if needs_last_level else selector.assign_cheapest_levels(filling)])
        if selector.has_choice:  # the designs that remain have run at a cheap level
            filling = sample_space_filling(target_space, np.vstack([taken, points]), n - len(points), rng)
            points = np.vstack([points, filling])
        if noisy and len(points) < n:  # the space is exhausted, but replicates still reduce the errors
            points = np.vstack([points, target_space.sample(n - len(points), rng)])
        return _decode_points(space, points, taken, trials)

    def _get_initial_count(self, space: Space) -> int:
        """Return the number of trials in the initial design."""
        if self._initial_count:
            return self._initial_count
        count = min(2 * count_degrees_of_freedom(space) + 2, _MAX_INITIAL_COUNT)
        if space.pool is None or not get_signs(self._goal):
            return count
        costs = space.get_costs(space.pool)
        return min(count, int(_POOL_INITIAL_COUNT * costs.max() / costs.min()))

    def _acquire_points(
        self,
        posterior: Posterior,
        selector: LevelSelector,
        pending: Points,
        n: int,
        noisy: bool,
        rng: np.random.Generator,
    ) -> Points:
        """Return up to `n` points from the goal's acquisition function, each at its fidelity level."""
        # A pending cheap trial counts as one at the last level, so that its design is not selected before its result.
        target_pending = selector.levels.move_to_last(pending)
        taken = np.vstack([selector.taken, target_pending])
        points = self._goal.get_acquisition()(
            posterior, taken, target_pending, n + selector.lookahead_count, noisy, rng
        )
        points = merge_near_copies(posterior.space, points, target_pending, allow_replicates=noisy)
        return selector.select_trials(posterior, points, pending, n)


def _decode_points(space: Space, points: Points, taken: Points, trials: Sequence[Trial]) -> list[Design]:
    """Return the designs of `points`. Decoding rounds, so a design that has run takes its values from that trial."""
    levels = Levels.from_space(space)
    originals = dict(zip(make_point_keys(levels.move_to_last(taken)), (trial.design for trial in trials), strict=True))
    designs = space.decode(points)
    for key, design in zip(make_point_keys(levels.move_to_last(points)), designs, strict=True):
        design |= {name: value for name, value in originals.get(key, {}).items() if name != space.fidelity}
    return designs


def _propose_noise_probe(posterior: Posterior, trials: Sequence[Trial], n: int) -> list[Design]:
    """Return one replicate of the best design if values without errors are unpredictable, to test for noise."""
    is_due = len(trials) >= 2 * _NOISE_PROBE_INTERVAL and -len(trials) % _NOISE_PROBE_INTERVAL < n
    has_replicates = len(group_by_design(trials)) < len(trials)
    if not is_due or has_replicates or posterior.space.pool is not None:
        return []
    # R2 is NaN, which is no evidence of noise, while few trials are at the last fidelity level.
    scores = [surrogate.cross_validate(refit=False).r2 for surrogate in posterior.surrogates.values()]
    if all(r2 > _NOISE_PROBE_MAX_R2 or (posterior.space.fidelity and np.isnan(r2)) for r2 in scores):
        return []
    finished = [trial for trial in trials if trial.state is State.DONE and posterior.space.is_feasible(trial.design)]
    if not finished:
        return []
    penalties = np.nan_to_num([compute_trial_penalty(posterior.goal, trial) for trial in finished], nan=np.inf)
    return [dict(finished[penalties.argmin()].design)]


STRATEGIES = {"auto": Auto}
