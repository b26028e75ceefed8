"""Monte Carlo tree search with a uniqueness bonus and an optional random forest, as in the star-copolymer paper.

Trials come in groups: a new node, then its rollouts. The tree is rebuilt by repeating each selection from the results
of the preceding groups. A child mutates the best design of its parent's group, and each level of the tree halves the
number of reshuffled sites.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
from scipy import sparse

from mesoloop.core.errors import InputError, require_integer, require_number
from mesoloop.learn.objectives.goals import Objective, compute_trial_penalty
from mesoloop.learn.space.space import Design, Space, exclude_points, remove_duplicates
from mesoloop.learn.space.variables import FloatArray, Points
from mesoloop.learn.surrogates.kmers import compute_fingerprints
from mesoloop.learn.trial import Trial

_FOREST_CANDIDATE_COUNT = 10  # for each rollout that the forest selects
_FOREST_TREE_COUNT = 50
_FOREST_MAX_TRIALS = 1000
_FOREST_MAX_FEATURES = 500
_LENGTH_WITHOUT_SEQUENCES = 8  # sets the tree depth at which mutations are smallest


class MCTS:
    """A strategy that uses Monte Carlo tree search, as in the star-copolymer paper.

    It expands the node that maximizes reward + c u sqrt(ln N / n). The reward is that of the best design in the node's
    subtree, u is one minus the node's mean cosine similarity to the other nodes, N is the number of nodes, and n the
    node's visit count. A campaign with this strategy is limited to 10,000 trials.

    Args:
        goal: The campaign's goal: `Match`, `Minimize` or `Maximize`.
        exploration: The constant c, for rewards in units of their standard deviation.
        rollouts: The number of rollouts per node. The default is 2, or 8 for sequences of 16 letters or more.
        forest: Whether a random forest selects every second rollout.

    Raises:
        InputError: If `goal` is `Learn` or `Pareto`, or `exploration` or `rollouts` is negative.

    Example:
        >>> import mesoloop as ml
        >>> goal = ml.Minimize("tension")
        >>> campaign = ml.Campaign(ml.Space(arm=ml.Sequence("AB", 8)), goal, strategy=MCTS(goal, exploration=3))
        >>> len(campaign.ask().design["arm"])
        8
    """

    max_trials = 10_000

    def __init__(
        self, goal: Objective, exploration: float = 1.0, rollouts: int | None = None, forest: bool = False
    ) -> None:
        if not goal.ranks_designs:
            raise InputError(
                'Tree search needs a goal that ranks designs. For learn or several objectives, use the strategy "auto".'
            )
        self._goal = goal
        self._use_forest = forest
        self._exploration = require_number("exploration", exploration, at_least=0)
        self._rollout_count = None if rollouts is None else require_integer("rollouts", rollouts, at_least=0)

    def propose(self, space: Space, trials: Sequence[Trial], n: int, rng: np.random.Generator) -> list[Design]:
        """Return the next `n` nodes and rollouts after `trials`, or fewer if `space` is exhausted."""
        space = space.with_target_fidelity()
        length = max((variable.length for variable in space.sequences.values()), default=_LENGTH_WITHOUT_SEQUENCES)
        default_rollout_count = 8 if length >= 16 else 2
        group_size = 1 + (default_rollout_count if self._rollout_count is None else self._rollout_count)
        goal = self._goal.resolve(trials)
        points = space.encode([trial.design for trial in trials])
        penalties = np.append([compute_trial_penalty(goal, trial) for trial in trials], np.full(n, np.nan))
        forest = _Forest(space, points, penalties[: len(trials)], rng)
        for number in range(len(trials), len(trials) + n):
            node, rollout = divmod(number, group_size)
            if number == 0:
                candidates = space.sample(1, rng)
            else:
                group_penalties = penalties[: node * group_size].reshape(node, group_size)
                parents, depths = self._build_tree(space, points[::group_size], group_penalties)
                if rollout:
                    source = points[node * group_size]
                else:
                    best_in_group = np.nan_to_num(group_penalties[parents[node]], nan=np.inf).argmin()
                    source = points[parents[node] * group_size + best_in_group]
                is_forest_rollout = self._use_forest and rollout > 0 and rollout % 2 == 0
                count = _FOREST_CANDIDATE_COUNT if is_forest_rollout else 1
                candidates = _mutate_point(space, source, length >> depths[node], length, points, count, rng)
            if not len(candidates):
                break
            points = np.vstack([points, forest.select_best(candidates)])
        return space.decode(points[len(trials) :])

    def _build_tree(self, space: Space, nodes: Points, penalties: FloatArray) -> tuple[list[int], list[int]]:
        """Return the parent and depth of each node that has a row in `penalties`, and of the next node."""
        features = _compute_features(space, nodes)
        unit_features = features / np.sqrt(np.maximum((features * features).sum(axis=1), 1e-12))[:, None]
        cosines = (unit_features @ unit_features.T).toarray()
        similarity_sums = cosines.cumsum(axis=1) - cosines.diagonal()[:, None]  # over the other nodes up to each column

        is_measured = np.isfinite(penalties)
        shifted = np.nan_to_num(penalties - np.fmin.reduce(penalties, None, initial=np.inf))
        counts, sums, square_sums = (terms.sum(axis=1).cumsum() for terms in (is_measured, shifted, shifted**2))
        deviations = np.sqrt(np.maximum(square_sums * counts - sums**2, 0)) / np.maximum(counts, 1)
        subtree_minima = np.where(is_measured, shifted, shifted.max(initial=0)).min(axis=1)
        visit_counts = np.ones(len(penalties))

        parents = [-1]
        depths = [0]
        paths = [[0]]  # from the root to each node
        for size in range(1, len(penalties) + 1):
            subtree_minima[paths[-1]] = np.minimum(subtree_minima[paths[-1]], subtree_minima[size - 1])
            visit_counts[paths[-1][:-1]] += 1
            uniqueness = 1 - similarity_sums[:size, size - 1] / max(size - 1, 1)
            bonus = self._exploration * uniqueness * np.sqrt(np.log(size) / visit_counts[:size])
            # While all penalties are equal, they have no scale and must not influence the selection.
            parent = int(np.argmax(bonus - subtree_minima[:size] / (deviations[size - 1] or np.inf)))
            parents.append(parent)
            depths.append(depths[parent] + 1)
            paths.append([*paths[parent], size])
        return parents, depths


def _compute_features(space: Space, points: Points) -> Any:
    """Return a sparse matrix of each sequence's fingerprint and the other variables' columns."""
    blocks = [
        compute_fingerprints(space.sequences[name], points[:, span])[0]
        if name in space.sequences
        else sparse.csr_array(points[:, span])
        for name, span in space.spans.items()
    ]
    return sparse.hstack(blocks, "csr")


def _mutate_point(
    space: Space, point: FloatArray, min_sites: int, length: int, taken: Points, count: int, rng: np.random.Generator
) -> Points:
    """Return up to `count` untried points with `min_sites` of `length` sites reshuffled, or more if none is left."""
    copies = np.tile(point, (4 * count + 20, 1))
    for site_count in [*range(max(min_sites, 2), length, 1 + length // 16), length]:
        steps = np.full(len(copies), 0.4 * site_count / length)
        blocks = [
            space.sequences[name].reshuffle_sites(copies[:, span], site_count, rng)
            if name in space.sequences
            else space[name].sample_neighbors(copies[:, span], steps, rng)
            for name, span in space.spans.items()
        ]
        mutants = space.project_points(np.hstack(blocks))
        if space.pool is not None and len(remaining := exclude_points(space.pool, taken)):
            mutants = remaining[space.compute_distances(mutants, remaining).argmin(axis=1)]
        untried = exclude_points(mutants, taken)
        if len(untried) and space.size > len(remove_duplicates(taken)):
            return untried[:count]
    return space.sample_unevaluated(taken, count, rng)


class _Forest:
    """A random forest that predicts the penalty from the most recent finished trials."""

    def __init__(self, space: Space, points: Points, penalties: FloatArray, rng: np.random.Generator) -> None:
        indices = np.flatnonzero(np.isfinite(penalties))[-_FOREST_MAX_TRIALS:]
        self._space = space
        self._points = points[indices]
        self._penalties = penalties[indices]
        self._rng = rng

    def select_best(self, candidates: Points) -> Points:
        if len(candidates) == 1 or len(self._penalties) < 2:
            return candidates[:1]
        from sklearn.ensemble import RandomForestRegressor

        features = _compute_features(self._space, np.vstack([candidates, self._points]))
        common_columns = np.argsort(-(features != 0).sum(axis=0), kind="stable")[:_FOREST_MAX_FEATURES]
        features = features[:, common_columns].toarray()
        # scikit-learn does not split nodes whose variance is below machine epsilon, whatever the unit.
        # Rounding makes the choice between equally good splits independent of the unit too.
        targets = ((self._penalties - self._penalties.mean()) / (self._penalties.std() or 1)).round(9)
        forest = RandomForestRegressor(
            _FOREST_TREE_COUNT, max_features=0.3, random_state=int(self._rng.integers(2**31))
        )
        forest.fit(features[len(candidates) :], targets)
        return candidates[[forest.predict(features[: len(candidates)]).argmin()]]


STRATEGIES = {"mcts": MCTS, "mcts-forest": lambda goal: MCTS(goal, forest=True)}
