"""Attribution of a surrogate's predictions to the variables: Shapley values, interactions and partial dependence."""

import itertools
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from mesoloop.learn.space.space import Design, Space
from mesoloop.learn.space.variables import FloatArray, Points
from mesoloop.learn.surrogates.surrogate import Surrogate

_BACKGROUND_COUNT = 16
_MAX_COALITIONS = 254  # all coalitions of up to eight variables
_DISTANCE_BUDGET = 2.5e8  # kernel distance evaluations for one output
_INTERACTION_DESIGN_COUNT = 40
_DEPENDENCE_LEVEL_COUNT = 25
_MAX_LEADING_VARIABLES = 6


@dataclass(frozen=True)
class Shapley:
    """Shapley values at `designs` spread over the space. `base` plus the sum of a row of `values` is the prediction.

    In a mixture, the parts outside a coalition keep their proportions and are scaled to fill the total.

    Attributes:
        in_decades: Whether all values refer to log10 of the output, as they do if it spans over two decades.
        values: An array of shape (designs, variables).
        interactions: The mean absolute interaction effect, by pair of variables.
        partial_dependence: By variable, a list of its values and the mean prediction at each.
    """

    designs: list[Design] = field(repr=False)
    in_decades: bool
    base: float
    values: FloatArray = field(repr=False)
    interactions: dict[tuple[str, str], float]
    partial_dependence: dict[str, tuple[list[object], FloatArray]] = field(repr=False)

    @property
    def importance(self) -> dict[str, float]:
        """The mean absolute Shapley value of each variable, in descending order."""
        magnitudes = zip(self.designs[0], np.abs(self.values).mean(axis=0).tolist(), strict=True)
        return dict(sorted(magnitudes, key=lambda item: -item[1]))

    def compute_target_values(self, target: float) -> FloatArray:
        """Return values that sum to the prediction minus `target`, with `base - target` divided equally among them."""
        origin = np.log10(max(target, 1e-300)) if self.in_decades else target
        return self.values + (self.base - origin) / self.values.shape[1]

    def is_target_reachable(self, target: float) -> NDArray[np.bool]:
        """Apply the Pluronic paper's test to each design: the other variables must be able to offset each value."""
        values = self.compute_target_values(target)
        low = values.min(axis=0)
        high = values.max(axis=0)
        tolerance = 0.02 * (high - low).sum() + np.abs(values.sum(axis=1)).min()  # the designs are only a sample
        can_rise = values + high.sum() - high >= -tolerance
        can_fall = values + low.sum() - low <= tolerance
        return (can_rise & can_fall).all(axis=1)


class _CoalitionModel:
    """A surrogate's median at feasible combinations of an explained point and a background point."""

    def __init__(self, space: Space, surrogate: Surrogate, points: Points) -> None:
        """Use the first _BACKGROUND_COUNT `points` as the background, and explain the rest."""
        self._space = space
        self._surrogate = surrogate
        self._points = points
        self._variable_indices = np.repeat(np.arange(len(space)), [variable.columns for variable in space.values()])
        self.in_decades = bool(surrogate.is_logarithmic and surrogate.values.max() > 100 * surrogate.values.min())

    def _predict_points(self, points: Points, is_fixed: NDArray[np.bool]) -> FloatArray:
        values = self._surrogate.predict_median(self._space.rebalance_points(points, is_fixed))
        return np.log10(values) if self.in_decades else values

    def predict_combinations(self, sources: NDArray[np.number]) -> FloatArray:
        """Predict each row of `sources`, which has for each variable the index of the point that gives its value."""
        rows = sources.astype(int)[:, self._variable_indices]
        return self._predict_points(
            self._points[rows, np.arange(self._space.columns)], is_fixed=rows >= _BACKGROUND_COUNT
        )

    def predict_coalition(self, variable_indices: list[int]) -> FloatArray:
        """Return the background mean for the first explained points, with only these variables taken from them."""
        design_count = min(len(self._points) - _BACKGROUND_COUNT, _INTERACTION_DESIGN_COUNT)
        sources = np.tile(np.arange(_BACKGROUND_COUNT)[:, None], (design_count, 1, len(self._space)))
        sources[:, :, variable_indices] = _BACKGROUND_COUNT + np.arange(design_count)[:, None, None]
        return self.predict_combinations(sources.reshape(-1, len(self._space))).reshape(design_count, -1).mean(axis=1)

    def compute_partial_dependence(self, name: str) -> tuple[list[object], FloatArray]:
        """Return levels of the variable `name`, and the background mean at each."""
        space = self._space
        levels = space.get_levels(name, _DEPENDENCE_LEVEL_COUNT)
        points = np.tile(self._points[:_BACKGROUND_COUNT], (len(levels), 1, 1))
        points[:, :, space.spans[name]] = space[name].encode(levels)[:, None]
        is_fixed = self._variable_indices == list(space).index(name)
        predictions = self._predict_points(points.reshape(-1, space.columns), is_fixed)
        return levels, predictions.reshape(len(levels), -1).mean(axis=1)


@contextmanager
def _seed_global_generator() -> Iterator[None]:
    """Seed NumPy's global generator, from which shap samples coalitions, and restore the caller's afterwards."""
    original = np.random.get_bit_generator()
    state = np.random.get_state(legacy=False)  # noqa: NPY002
    np.random.set_bit_generator(np.random.MT19937(0))
    try:
        yield
    finally:
        np.random.set_bit_generator(original)
        np.random.set_state(state)  # noqa: NPY002


def explain_variables(space: Space, surrogate: Surrogate, trial_count: int) -> Shapley:
    """Explain `surrogate`. The designs depend only on `space` and `trial_count`, so outputs can be compared."""
    import shap

    names = list(space)
    coalition_count = min(2 ** len(names) - 2, _MAX_COALITIONS + 2 * len(names))
    distances_per_pair = 4 + len(names) + 20 * len(space.sequences)
    distances_per_design = max(coalition_count, 1) * _BACKGROUND_COUNT * trial_count * distances_per_pair
    design_count = int(np.clip(_DISTANCE_BUDGET / distances_per_design, 12, 400))
    rng = np.random.default_rng(0)
    points = np.vstack([space.sample(_BACKGROUND_COUNT, rng), space.sample(design_count, rng)])
    model = _CoalitionModel(space, surrogate, points)

    # shap sees point indices as features, so that a variable with several columns is one player.
    sources = np.tile(np.arange(len(points))[:, None], len(names)).astype(float)
    predictions = model.predict_combinations(sources)
    base = float(predictions[:_BACKGROUND_COUNT].mean())
    scale = predictions.std() or 1.0  # shap sets values below 1e-10 to zero, whatever their unit
    explainer = shap.KernelExplainer(
        lambda rows: (model.predict_combinations(rows) - base) / scale, sources[:_BACKGROUND_COUNT]
    )
    with _seed_global_generator():
        values = scale * explainer.shap_values(
            sources[_BACKGROUND_COUNT:], nsamples=max(coalition_count, 2), l1_reg=False, silent=True
        )

    leading = sorted(np.argsort(-np.abs(values).mean(axis=0))[:_MAX_LEADING_VARIABLES].tolist())
    main_effects = {index: model.predict_coalition([index]) - base for index in leading}
    interactions = {}
    for first, second in itertools.combinations(leading, 2):
        joint_effect = model.predict_coalition([first, second]) - base
        interaction = joint_effect - main_effects[first] - main_effects[second]
        interactions[names[first], names[second]] = float(np.abs(interaction).mean())
    plotted_names = [names[index] for index in leading if names[index] not in space.sequences | space.fixed]
    dependence = {name: model.compute_partial_dependence(name) for name in plotted_names}
    return Shapley(space.decode(points[_BACKGROUND_COUNT:]), model.in_decades, base, values, interactions, dependence)


def find_reachable_designs(explanations: Mapping[str, Shapley], targets: Mapping[str, float]) -> NDArray[np.bool]:
    """Return a mask of the explained designs that could reach the target of every output in `explanations`."""
    return np.all([shapley.is_target_reachable(targets[name]) for name, shapley in explanations.items()], axis=0)


def compute_narrowed_box(
    space: Space, explanations: Mapping[str, Shapley], targets: Mapping[str, float]
) -> dict[str, tuple[float, float]]:
    """Return the bounding box of the designs that could reach all targets, or an empty dict if there is none."""
    designs = next(iter(explanations.values())).designs
    reachable = list(itertools.compress(designs, find_reachable_designs(explanations, targets)))
    if not reachable:
        return {}
    columns = {name: [design[name] for design in reachable] for name in space.numeric_variables}
    return {name: (min(values), max(values)) for name, values in columns.items()}
