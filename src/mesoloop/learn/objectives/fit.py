"""The answer of a campaign that matches targets or optimizes an output: the best design, its errors and warnings."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from mesoloop.core.estimate import Estimate
from mesoloop.learn.objectives import diagnostics
from mesoloop.learn.objectives.confirmation import evaluate_confirmation, find_missed_targets, get_confirmation_runs
from mesoloop.learn.objectives.feasibility import ConstrainedAnswer, add_feasibility
from mesoloop.learn.objectives.goals import Minimize, Objective, get_targets
from mesoloop.learn.objectives.measured import (
    NoiseStates,
    combine_noise_states,
    get_noise_states,
    select_fixed_trials,
    select_training_trials,
)
from mesoloop.learn.objectives.optimum import compute_errors, compute_intervals, search_adaptive_grid, select_optimum
from mesoloop.learn.objectives.posterior import Draws, Posterior
from mesoloop.learn.objectives.ranking_selection import RankedDesign, has_design_effect, rank_designs
from mesoloop.learn.objectives.solutions import MAX_SOLUTIONS, Solution, find_solution_regions
from mesoloop.learn.objectives.summaries import describe_missed_targets
from mesoloop.learn.replicates import is_noisy
from mesoloop.learn.space.space import Design, Space
from mesoloop.learn.surrogates.validation import Validation
from mesoloop.learn.trial import Stage, Trial

_DRAW_COUNT = 1000


@dataclass(frozen=True)
class Fit(ConstrainedAnswer):
    """The best design of a campaign and its uncertainty, as `Campaign.best` and `Campaign.run` return them.

    Attributes:
        design: The best design. For Minimize and Maximize, it is a measured one.
        errors: The standard error of the optimum by numeric variable. It spans all `solutions`.
        intervals: The 95% interval of the optimum by numeric variable. It spans all `solutions`.
        region: A sample of the optima that are consistent with the data. All `solutions` have equal weight in it.
        predicted: Each output at `design`, from the surrogates, or as measured if it is exact.
        penalty: The goal's penalty of `predicted`.
        validation: The cross-validated accuracy of each surrogate.
        warnings: Reasons to distrust the answer. Targets that the confirmation runs miss come first.
        confirmed: Each output at `design`, from confirmation runs that were not used to select it.
        ties: For Minimize and Maximize, the measured designs that do not differ significantly from `design`.
        has_winner: False if the differences between designs are consistent with noise.
        solutions: For Match, each separate design that matches as well as the best. The first is `design`.
        missed_targets: For Match, the outputs whose `confirmed` value misses its target.
        feasibility: The probability that `design` satisfies the constraints on outputs, or None without any.
        constraint_probabilities: The probability that `design` satisfies each of those constraints, by its text.

    Example:
        >>> import mesoloop as ml
        >>> campaign = ml.Campaign(ml.Space(x=ml.Real(0, 1)), ml.Match(y=1.3))
        >>> fit = campaign.run(lambda design, seed: 1 + design["x"], trials=5)
        >>> round(fit.design["x"], 2)
        0.3
    """

    design: Design
    errors: dict[str, float]
    intervals: dict[str, tuple[float, float]]
    region: list[Design]
    predicted: dict[str, Estimate]
    penalty: float
    validation: dict[str, Validation]
    warnings: list[str]
    confirmed: dict[str, Estimate]
    ties: list[RankedDesign]
    has_winner: bool
    posterior: Posterior = field(compare=False)
    goal: Objective = field(compare=False)
    solutions: list[Solution] = field(default_factory=list)
    missed_targets: list[str] = field(default_factory=list)
    _cache: _UnconfirmedFit | None = field(default=None, compare=False)

    def __repr__(self) -> str:
        return self.goal.summarize_answer(self, {}).format_repr("Fit", self.warnings)

    def _repr_html_(self) -> str:
        return self.goal.summarize_answer(self, {}).render_html(self.warnings)


@dataclass(frozen=True)
class _UnconfirmedFit:
    """The slow part of a fit, which confirmation runs do not change, and the arguments that it was computed from."""

    arguments: tuple[Any, ...]
    fit: Fit


def fit_targets(
    space: Space, goal: Objective, runs: Sequence[Trial], on_grid: bool, previous: Fit | None = None
) -> Fit:
    """Fit the targets of `goal`, and compare the result with the confirmation runs; see `Objective.build_answer`.

    `on_grid` selects the Pluronic paper's method: RBF kernels and grid search.
    """
    cache = _get_unconfirmed_fit(previous, _find_solutions, space, goal, select_training_trials(runs), on_grid)
    fit = cache.fit
    confirmation = evaluate_confirmation(fit.posterior, fit.predicted, get_confirmation_runs(runs, fit.design))
    missed_targets = find_missed_targets(get_targets(fit.posterior.goal), confirmation.outputs)
    messages = fit.warnings + confirmation.warnings
    if missed_targets:
        targets = {name: get_targets(goal)[name] for name in missed_targets}
        messages.insert(0, describe_missed_targets(targets, confirmation.outputs))
    fit = replace(fit, warnings=messages, confirmed=confirmation.outputs, missed_targets=missed_targets, _cache=cache)
    return add_feasibility(fit, fit.posterior.feasibility, fit.confirmed)


def fit_extremum(
    space: Space, goal: Minimize, runs: Sequence[Trial], on_grid: bool, previous: Fit | None = None
) -> Fit:
    """Select the measured design with the best output, and test it for significance; see `Objective.build_answer`.

    `on_grid` selects RBF kernels.
    """
    trials = select_training_trials(runs)
    noisy = is_noisy(runs, goal.output)
    constraint_noise = get_noise_states(runs, goal.constrained_outputs)
    cache = _get_unconfirmed_fit(previous, _select_winner, space, goal, trials, on_grid, noisy, constraint_noise)
    fit = cache.fit
    comparable_runs = select_fixed_trials(fit.posterior.space, runs) or runs
    has_signal = fit.validation[goal.output].is_predictive or has_design_effect(comparable_runs, goal.output)
    has_winner = has_signal or not noisy

    messages = []
    confirmation_runs = get_confirmation_runs(runs, fit.design)
    if noisy is None and not has_signal:
        messages.append(
            "The values have no errors and no replicates. If they are noisy, the best value may be due to noise."
        )
    if noisy is False and fit.predicted[goal.output].error:
        confirmation_runs = []
        messages.append(
            "Repeating a design returns the same value, so confirmation runs cannot remove the selection bias "
            "from the best value."
        )
    if has_winner:
        messages += fit.warnings
    else:
        messages.append("No design differs significantly from the others. Run more trials, or more precise ones.")
    confirmation = evaluate_confirmation(fit.posterior, fit.predicted, confirmation_runs)
    messages += diagnostics.get_validation_warnings(fit.validation if noisy else {}, trials) + confirmation.warnings
    fit = replace(fit, warnings=messages, confirmed=confirmation.outputs, has_winner=has_winner, _cache=cache)
    return add_feasibility(fit, fit.posterior.feasibility, fit.confirmed)


def _get_unconfirmed_fit(previous: Fit | None, compute_fit: Callable[..., Fit], *arguments: Any) -> _UnconfirmedFit:
    """Return `compute_fit(*arguments)`, or the copy in `previous` if that was computed from equal arguments."""
    if previous and previous._cache and previous._cache.arguments == arguments:
        return previous._cache
    return _UnconfirmedFit(arguments, compute_fit(*arguments))


def _find_solutions(space: Space, goal: Objective, trials: list[Trial], on_grid: bool) -> Fit:
    """Return the fit of the targets of `goal` to `trials`, without the results of confirmation runs."""
    posterior = Posterior(space, goal, trials, "rbf" if on_grid else "matern")
    space = posterior.space
    rng = np.random.default_rng(0)
    if on_grid:
        design = search_adaptive_grid(posterior)
    else:
        design = select_optimum(posterior, posterior.sample_optima(1, rng).candidates, refine=True)
    regions = find_solution_regions(posterior, space.encode([design]), rng)
    designs = [design, *(select_optimum(posterior, region.points) for region in regions[1:MAX_SOLUTIONS])]
    draws = [
        posterior.sample_optima(_DRAW_COUNT, rng, region, calibrate_at=space.encode([center]))
        for center, region in zip(designs, regions, strict=False)
    ]
    samples = [space.decode(solution_draws.optima) for solution_draws in draws]
    limits = _get_detection_limits(goal, posterior.goal)
    solutions = [_build_solution(posterior, *pair, limits) for pair in zip(designs, samples, strict=True)]
    optima = [optimum for sample in samples for optimum in sample[: _DRAW_COUNT // len(samples)]]

    validation = posterior.cross_validate()
    messages = diagnostics.get_solution_warnings(designs, is_truncated=len(regions) > MAX_SOLUTIONS)
    messages += diagnostics.get_conflict_warnings(posterior.goal, draws[0])
    for name, limit in limits.items():
        messages.append(f"The trials cannot resolve the target for {name}, so any value {limit} counts as a match.")
    messages += _get_location_warnings(posterior, design, draws[0])
    messages += diagnostics.get_validation_warnings(validation, trials)
    return Fit(
        design=design,
        errors=compute_errors(space, design, optima),
        intervals=_span_intervals(solutions),
        region=optima,
        predicted=solutions[0].predicted,
        penalty=_compute_penalty(posterior.goal, solutions[0].predicted),
        validation=validation,
        warnings=messages,
        confirmed={},
        ties=[],
        has_winner=True,
        posterior=posterior,
        goal=goal,
        solutions=solutions,
    )


def _select_winner(
    space: Space, goal: Minimize, trials: list[Trial], on_grid: bool, noisy: bool | None, constraint_noise: NoiseStates
) -> Fit:
    """Return the best design of `trials`, with warnings about its location and no confirmation results."""
    posterior = Posterior(space, goal, trials, "rbf" if on_grid else "matern", noise_states=constraint_noise)
    ranking = rank_designs(posterior, goal, trials, noisy)
    design = ranking.winner.design
    draws = posterior.sample_optima(_DRAW_COUNT, np.random.default_rng(0), calibrate_at=space.encode([design]))
    optima = space.decode(draws.optima)
    point = space.encode([design])
    predicted = posterior.predict_outputs(point) | posterior.get_exact_outputs(point)
    predicted[goal.output] = ranking.winner.value
    return Fit(
        design=design,
        errors=compute_errors(space, design, optima),
        intervals=compute_intervals(space, design, optima),
        region=optima,
        predicted=predicted,
        penalty=_compute_penalty(goal, predicted),
        validation=posterior.cross_validate(),
        warnings=_get_location_warnings(posterior, design, draws),
        confirmed={},
        ties=ranking.ties,
        has_winner=True,
        posterior=posterior,
        goal=goal,
    )


def select_finalists(space: Space, goal: Minimize, runs: Sequence[Trial], count: int) -> list[Design]:
    """Return up to `count` designs to replicate before the winner is selected. They depend only on the search stage."""
    trials = [trial for trial in runs if trial.stage is Stage.SEARCH]
    noise_states = get_noise_states(runs, goal.required_outputs)
    noisy = combine_noise_states(noise_states)
    # The best design at a cheap fidelity level may not have been run at the last one.
    has_unmeasured_optimum = bool(space.fidelity or (space.continuous and noisy is not None))
    if not (noisy or has_unmeasured_optimum):
        return []
    posterior = Posterior(
        space, goal, trials, noise_states={name: noise_states[name] for name in goal.constrained_outputs}
    )
    ranking = rank_designs(posterior, goal, trials, noise_states[goal.output], calibrate=False)
    designs = [ranked.design for ranked in [ranking.winner, *ranking.ties]] if noisy else []
    if has_unmeasured_optimum:  # the surrogate's optimum is added if it predicts a significant improvement
        candidates = posterior.sample_optima(1, np.random.default_rng(0)).candidates
        optimum = select_optimum(posterior, candidates, refine=True)
        incumbent = ranking.winner.value
        improvement = goal.sign * incumbent.value - posterior.compute_expected_penalty(space.encode([optimum]))[0]
        is_better = improvement > 0.5 * (incumbent.error or 0)
        if goal.constraints:  # feasibility takes precedence
            is_eligible = posterior.feasibility.select_eligible(space.encode([optimum, ranking.winner.design]))
            is_better = is_eligible[0] and (is_better or not is_eligible[1])
        if is_better and optimum != ranking.winner.design:
            designs = [optimum, *(design for design in designs if design != optimum)]
    if not ranking.winner.runs:
        return (designs or [ranking.winner.design])[:count]
    return [] if noisy and len(designs) == 1 and not goal.constraints else designs[:count]


def _compute_penalty(goal: Objective, outputs: dict[str, Estimate]) -> float:
    return float(goal.penalty({name: estimate.value for name, estimate in outputs.items()}))


def _get_location_warnings(posterior: Posterior, design: Design, draws: Draws) -> list[str]:
    return [
        *diagnostics.get_fixed_value_warnings(posterior.space, posterior.successful_trials),
        *diagnostics.get_identifiability_warnings(posterior.space, posterior.goal, design, draws.optima),
        *diagnostics.get_trade_off_warnings(posterior.space, posterior.goal, design, draws.optima),
    ]


def _get_detection_limits(goal: Objective, resolved_goal: Objective) -> dict[str, Estimate]:
    """Return the bounds that `Target.resolve` substituted for targets."""
    targets = get_targets(goal)
    return {
        name: Estimate(resolved.value, bound=resolved.bound)
        for name, resolved in get_targets(resolved_goal).items()
        if resolved.value != targets[name].value
    }


def _build_solution(
    posterior: Posterior, design: Design, optima: list[Design], limits: dict[str, Estimate]
) -> Solution:
    space = posterior.space
    predicted = posterior.predict_outputs(space.encode([design]))
    for name, limit in limits.items():
        if (predicted[name].value <= limit.value) == (limit.bound == "upper"):
            predicted[name] = limit
    errors = compute_errors(space, design, optima)
    return Solution(dict(design), errors, compute_intervals(space, design, optima), predicted)


def _span_intervals(solutions: list[Solution]) -> dict[str, tuple[float, float]]:
    intervals = {}
    for name in solutions[0].intervals:
        lows, highs = zip(*(solution.intervals[name] for solution in solutions), strict=True)
        intervals[name] = min(lows), max(highs)
    return intervals
