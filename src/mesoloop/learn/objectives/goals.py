"""Goals: the `Objective` protocol and its implementations `Match`, `Minimize`, `Maximize`, `Pareto` and `Learn`.

Methods import the fitting code when they are called, so that reading a study file does not import SciPy.
"""

import copy
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, ClassVar, Literal, Protocol, Self, runtime_checkable

import numpy as np

from mesoloop.core.errors import InputError, require_integer, require_number
from mesoloop.core.estimate import Estimate
from mesoloop.core.expressions import Constraint
from mesoloop.learn.objectives import closing, summaries
from mesoloop.learn.objectives.closing import ClosingContext, ClosingPlan
from mesoloop.learn.objectives.summaries import Summary
from mesoloop.learn.space.space import Space
from mesoloop.learn.trial import Trial, select_measured_trials

if TYPE_CHECKING:
    from mesoloop.learn.acquisition.base import Acquisition
    from mesoloop.learn.objectives.fit import Fit
    from mesoloop.learn.objectives.learned import Learned
    from mesoloop.learn.objectives.pareto import ParetoFit
    from mesoloop.learn.strategies.base import Strategy

MAX_OBJECTIVES = 6
_RELATIVE_TOLERANCE = 0.02
_SCALE_TRIAL_COUNT = 10  # the first trials are spread over the space, and later ones must not change the scale


@dataclass(frozen=True)
class Target:
    """A value that an output should match, for the goal `Match`.

    The residual is (output - value) / scale, or ln(output / value) / scale with `log`.

    Args:
        value: The target, in the output's unit.
        log: Whether to compare by the logarithm of the ratio.
        scale: The divisor of the residual, in the output's unit, or dimensionless with `log`. The default is |value|,
            or 1 with `log`. For a value of 0, a campaign uses the output's median magnitude in its first ten trials.
        bound: With "upper", any output up to `value` matches; with "lower", any output from `value` on.

    Raises:
        InputError: If `scale` is not positive, `value` is not positive with `log`, or `bound` has another value.

    Example:
        >>> Target(2.0, scale=0.5).compute_residual(3.0)
        2.0
    """

    value: float
    log: bool = False
    scale: float | None = None
    bound: Literal["lower", "upper"] | None = None

    def __post_init__(self) -> None:
        require_number("A target", self.value, above=0 if self.log else -np.inf)
        if self.scale is not None:
            require_number("A target's scale", self.scale, above=0)
        if self.bound not in (None, "lower", "upper"):
            raise InputError(f"A target's bound must be 'lower', 'upper' or None, not {self.bound!r}.")

    @property
    def tolerance(self) -> float:
        """The largest negligible residual: 2% of `value`, limited to between 0.02 and 1 times `scale`."""
        if self.scale is None:
            return _RELATIVE_TOLERANCE
        magnitude = 1 if self.log else abs(self.value)
        return min(_RELATIVE_TOLERANCE * max(magnitude / self.scale, 1), 1)

    def compute_residual(self, output: Any) -> Any:
        """Return the scaled deviation of `output`, a number or an array. It is 0 where `bound` is satisfied."""
        if self.log:
            residual = np.log(np.maximum(output, 1e-9 * self.value) / self.value) / (self.scale or 1)
        else:
            residual = (output - self.value) / (self.scale or abs(self.value) or 1)
        if self.bound is None:
            return residual
        return np.maximum(residual, 0) if self.bound == "upper" else np.minimum(residual, 0)

    def resolve(self, estimates: Sequence[Estimate]) -> Target:
        """Return the target adapted to the output's detection limit and, for a value of 0, to its magnitude."""
        if not estimates:
            return self
        target = self._clip_to_detection_limit(estimates)
        if target.value != 0 or target.scale is not None:
            return target
        magnitudes = np.abs([estimate.value for estimate in estimates])
        return replace(target, scale=float(np.median(magnitudes[:_SCALE_TRIAL_COUNT]) or magnitudes.max()) or None)

    def _clip_to_detection_limit(self, estimates: Sequence[Estimate]) -> Target:
        """If `value` is beyond all estimates and the nearest one is censored on that side, return its bound."""
        values = [estimate.value for estimate in estimates]
        if min(values) <= self.value <= max(values):
            return self
        side: Literal["lower", "upper"] = "upper" if self.value < values[0] else "lower"
        nearest = min(estimates, key=lambda estimate: (abs(estimate.value - self.value), estimate.bound != side))
        if nearest.bound != side or self.bound not in (None, side):
            return self
        return replace(self, value=nearest.value, bound=side)


@runtime_checkable
class Objective(Protocol):
    """The interface through which strategies, surrogates and reports use a goal.

    A new goal subclasses it, sets `outputs`, and implements `penalty`, `get_acquisition`, `build_answer` and
    `summarize_answer`. The other methods have defaults.

    Attributes:
        outputs: The names of the outputs that `penalty` takes. Each gets a surrogate.
        constraints: The constraints on outputs, which `with_constraints` adds.
        constrained_outputs: The names of the outputs in `constraints`. Each gets a surrogate.
        ranks_designs: Whether `penalty` distinguishes better designs from worse ones.
    """

    outputs: list[str]
    constraints: tuple[Constraint, ...] = ()
    constrained_outputs: tuple[str, ...] = ()
    ranks_designs: ClassVar[bool] = True

    @property
    def required_outputs(self) -> list[str]:
        """The names of the outputs that an evaluation must return: `outputs`, then the other constrained ones."""
        return list(dict.fromkeys([*self.outputs, *self.constrained_outputs]))

    def with_constraints(self, texts: Iterable[str], space: Space, outputs: Collection[str] | None = None) -> Self:
        """Return a copy of the goal whose answer must also satisfy constraints on outputs.

        Args:
            texts: Inequalities of outputs and variables, such as "diameter <= 1.0".
            space: The design space.
            outputs: The valid output names. By default any name that is not a variable is an output.

        Raises:
            InputError: If a text is not an inequality, or has an unknown name.
        """
        names = [*space, *self.outputs, *(outputs or ())]
        constraints = [Constraint(text, names, allow_unknown=outputs is None) for text in texts]
        if not constraints:
            return self
        output_names = list(self.constrained_outputs)
        for clause in (clause for constraint in constraints for clause in constraint.clauses):
            clause_outputs = sorted(name for name in clause.names if name in self.outputs or name not in space)
            if clause.is_equality and clause_outputs:
                raise InputError(
                    f'The constraint "{clause.text}" is an equality of the output {clause_outputs[0]}, which a '
                    'prediction never satisfies exactly. Give a range, as in "0.9 <= y <= 1.1", or a target to match.'
                )
            output_names += clause_outputs
        goal = copy.copy(self)
        vars(goal).update(  # bypasses `frozen`
            constraints=(*self.constraints, *constraints), constrained_outputs=tuple(dict.fromkeys(output_names))
        )
        return goal

    def penalty(self, outputs: Mapping[str, Any]) -> Any:
        """Return the quantity to minimize, for numbers or arrays by output name."""

    def get_acquisition(self) -> Acquisition:
        """Return the acquisition function with which the strategy "auto" selects points."""

    def build_answer(self, space: Space, runs: Sequence[Trial], on_grid: bool, previous: Any = None) -> Any:
        """Return the result of `Campaign.best`.

        Args:
            space: The design space.
            runs: The trials of all stages.
            on_grid: Whether the strategy is a grid, which selects the Pluronic paper's fitting method.
            previous: An earlier result of this method. Parts of it whose inputs are unchanged may be reused.
        """

    def summarize_answer(self, answer: Any, units: Mapping[str, str]) -> Summary:
        """Return the headline and tables for a result of `build_answer`. `units` is by output name."""

    def resolve(self, trials: Sequence[Trial]) -> Self:
        """Return the goal with its data-dependent parameters set from `trials`."""
        return self

    def get_target(self, output: str) -> Target | None:
        """Return the value that `output` should match, if it has one."""
        return None

    def get_sign(self, output: str) -> int:
        """Return 1 if `output` is minimized, -1 if it is maximized, and 0 otherwise."""
        return 0

    def get_initial_strategy(self, space: Space, trial_count: int) -> Strategy | None:
        """Return a strategy that replaces "auto" after `trial_count` trials, for a goal's own initial design."""
        return None

    def is_satisfied(self, space: Space, trials: Sequence[Trial]) -> bool:
        """Return whether the search may stop before its budget is spent."""
        return False

    def count_closing_runs(self, confirmation_count: int) -> int:
        """Return the expected number of runs after the search, for time estimates."""
        return confirmation_count

    def plan_closing_runs(self, context: ClosingContext) -> ClosingPlan:
        """Return the next runs after the search. A campaign calls this repeatedly until the plan is empty."""
        return closing.plan_confirmations(context)


class Match(Objective):
    """The goal of bringing outputs to target values, by minimizing penalty = sum(residual^2).

    `Target` defines the residual. A plain number is a target with the relative residual (output - value) / |value|.

    Args:
        targets: A number or a `Target`, by output name.
        **more: Further targets, as keyword arguments.

    Raises:
        InputError: If there is no target, or one is not a finite number.

    Example:
        >>> Match(cmc=Target(2.5, log=True), rg=2.0).penalty({"cmc": 2.5, "rg": 3.0})
        0.25
    """

    def __init__(self, targets: Mapping[str, float | Target] | None = None, /, **more: float | Target) -> None:
        values = {**(targets or {}), **more}
        if not values:
            raise InputError("Match needs at least one target, as in Match(rg=2.28).")
        self.targets = {name: value if isinstance(value, Target) else Target(value) for name, value in values.items()}
        self.outputs = list(self.targets)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.targets})"

    def penalty(self, outputs: Mapping[str, Any]) -> Any:
        """Return the sum of the squared residuals. `outputs` holds a number or an array for each output name."""
        total = sum(target.compute_residual(outputs[name]) ** 2 for name, target in self.targets.items())
        return total if np.ndim(total) else float(total)

    def get_acquisition(self) -> Acquisition:
        from mesoloop.learn.acquisition.variance_reduction import maximize_variance_reduction

        return maximize_variance_reduction

    def build_answer(self, space: Space, runs: Sequence[Trial], on_grid: bool, previous: Fit | None = None) -> Fit:
        from mesoloop.learn.objectives.fit import fit_targets

        return fit_targets(space, self, runs, on_grid, previous)

    def summarize_answer(self, answer: Fit, units: Mapping[str, str]) -> Summary:
        return summaries.summarize_match(self.targets, answer, units)

    def resolve(self, trials: Sequence[Trial]) -> Self:
        resolved = copy.copy(self)
        resolved.targets = {
            name: target.resolve([trial.outputs[name] for trial in select_measured_trials(trials, name)])
            for name, target in self.targets.items()
        }
        return resolved

    def get_target(self, output: str) -> Target | None:
        return self.targets.get(output)


@dataclass(frozen=True)
class Minimize(Objective):
    """The goal of making one output as small as possible. The penalty is the output.

    Args:
        output: The name of the output.

    Example:
        >>> Minimize("tension").penalty({"tension": 0.8})
        0.8
    """

    output: str
    outputs: list[str] = field(init=False, repr=False, compare=False)
    constraints: tuple[Constraint, ...] = field(default=(), init=False, repr=False)
    sign: ClassVar[int] = 1

    def __post_init__(self) -> None:
        object.__setattr__(self, "outputs", [self.output])

    def penalty(self, outputs: Mapping[str, Any]) -> Any:
        return self.sign * outputs[self.output]

    def get_acquisition(self) -> Acquisition:
        from mesoloop.learn.acquisition.expected_improvement import maximize_expected_improvement
        from mesoloop.learn.acquisition.hypervolume import maximize_hypervolume_improvement

        return maximize_hypervolume_improvement if self.constraints else maximize_expected_improvement

    def build_answer(self, space: Space, runs: Sequence[Trial], on_grid: bool, previous: Fit | None = None) -> Fit:
        from mesoloop.learn.objectives.fit import fit_extremum

        return fit_extremum(space, self, runs, on_grid, previous)

    def summarize_answer(self, answer: Fit, units: Mapping[str, str]) -> Summary:
        return summaries.summarize_extremum(self.output, self.sign, answer, units)

    def get_sign(self, output: str) -> int:
        return self.sign if output == self.output else 0

    def plan_closing_runs(self, context: ClosingContext) -> ClosingPlan:
        return closing.plan_finals(self, context)


class Maximize(Minimize):
    """The goal of making one output as large as possible. The penalty is the negative of the output.

    Args:
        output: The name of the output.

    Example:
        >>> Maximize("loading").penalty({"loading": 0.8})
        -0.8
    """

    sign = -1


class Pareto(Objective):
    """The goal of finding the best trade-offs between two to six outputs. Its answer is a `ParetoFit`.

    A design is on the Pareto front if no other is at least as good in every output and better in one.

    Args:
        maximize: The name of an output to make as large as possible, or a list of names.
        minimize: The name of an output to make as small as possible, or a list of names.

    Raises:
        InputError: If a name is repeated, or there are fewer than two or more than six.

    Example:
        >>> Pareto(maximize=["loading", "efficiency"], minimize="cost").outputs
        ['loading', 'efficiency', 'cost']
    """

    ranks_designs = False

    def __init__(self, *, maximize: str | Iterable[str] = (), minimize: str | Iterable[str] = ()) -> None:
        self.maximize = _list_output_names(maximize)
        self.minimize = _list_output_names(minimize)
        self.outputs = self.maximize + self.minimize
        if repeated := [name for name in self.outputs if self.outputs.count(name) > 1]:
            raise InputError(f"The output '{repeated[0]}' is named twice. Either maximize it or minimize it, once.")
        if len(self.outputs) < 2:
            raise InputError(
                'Pareto needs two or more outputs, as in Pareto(maximize="loading", minimize="cost"). '
                "For one output, use Minimize or Maximize."
            )
        if len(self.outputs) > MAX_OBJECTIVES:
            raise InputError(
                f"A Pareto goal has at most {MAX_OBJECTIVES} outputs, not {len(self.outputs)}, since nearly every "
                "design would be on the front. Turn some of them into constraints."
            )

    def __repr__(self) -> str:
        return f"Pareto(maximize={self.maximize}, minimize={self.minimize})"

    def penalty(self, outputs: Mapping[str, Any]) -> Any:
        """Return zeros in the shape of the outputs, or NaN where one is missing."""
        return 0 * sum(outputs[name] for name in self.outputs)

    def get_acquisition(self) -> Acquisition:
        from mesoloop.learn.acquisition.hypervolume import maximize_hypervolume_improvement

        return maximize_hypervolume_improvement

    def build_answer(
        self, space: Space, runs: Sequence[Trial], on_grid: bool, previous: ParetoFit | None = None
    ) -> ParetoFit:
        from mesoloop.learn.objectives.pareto import fit_front

        return fit_front(space, self, runs, previous)

    def summarize_answer(self, answer: ParetoFit, units: Mapping[str, str]) -> Summary:
        return summaries.summarize_front(answer, units)

    def get_sign(self, output: str) -> int:
        return (output in self.minimize) - (output in self.maximize)

    def count_closing_runs(self, confirmation_count: int) -> int:
        return closing.DEFAULT_FINALIST_COUNT * confirmation_count

    def plan_closing_runs(self, context: ClosingContext) -> ClosingPlan:
        return closing.plan_front_confirmations(self, context)


class Learn(Objective):
    """The goal of making the surrogates of some outputs accurate over the whole space. Its answer is a `Learned`.

    Args:
        *outputs: The names of the outputs, or lists of names.
        accuracy: The relative leave-one-out error, as a fraction such as 0.05, at which the search stops early.
        test_points: The number of final runs that test the surrogates and are excluded from their training data.

    Raises:
        InputError: If there is no output, `accuracy` is not between 0 and 1, or `test_points` is negative.

    Example:
        >>> Learn("bridge_fraction", "bridge_lifetime", accuracy=0.05).outputs
        ['bridge_fraction', 'bridge_lifetime']
    """

    ranks_designs = False

    def __init__(self, *outputs: str | Iterable[str], accuracy: float | None = None, test_points: int = 0) -> None:
        self.outputs = list(dict.fromkeys(name for argument in outputs for name in _list_output_names(argument)))
        if not self.outputs:
            raise InputError('Learn needs the names of outputs, as in Learn("rg", "cmc").')
        if accuracy is not None and require_number("accuracy", accuracy, above=0) >= 1:
            raise InputError(f"accuracy is a fraction, so write {accuracy:g}% as {accuracy / 100:g}.")
        self.accuracy = accuracy
        self.test_points = require_integer("test_points", test_points, at_least=0)

    def __repr__(self) -> str:
        return f"Learn({self.outputs}, accuracy={self.accuracy}, test_points={self.test_points})"

    def penalty(self, outputs: Mapping[str, Any]) -> Any:
        """Return zeros in the shape of the outputs, or NaN where one is missing."""
        return 0 * sum(outputs[name] for name in self.outputs)

    def get_acquisition(self) -> Acquisition:
        from mesoloop.learn.acquisition.integrated_variance import minimize_integrated_variance

        return minimize_integrated_variance

    def build_answer(self, space: Space, runs: Sequence[Trial], on_grid: bool, previous: Any = None) -> Learned:
        from mesoloop.learn.objectives.learned import evaluate_surrogates

        return evaluate_surrogates(space, self, runs)

    def summarize_answer(self, answer: Learned, units: Mapping[str, str]) -> Summary:
        return summaries.summarize_accuracy(answer, units)

    def get_initial_strategy(self, space: Space, trial_count: int) -> Strategy | None:
        from mesoloop.learn.strategies.non_adaptive import Maximin

        return Maximin() if trial_count < 5 * min(len(space), 8) else None

    def is_satisfied(self, space: Space, trials: Sequence[Trial]) -> bool:
        from mesoloop.learn.objectives.learned import is_accuracy_reached

        return is_accuracy_reached(space, self, trials)

    def count_closing_runs(self, confirmation_count: int) -> int:
        return self.test_points

    def plan_closing_runs(self, context: ClosingContext) -> ClosingPlan:
        return closing.plan_tests(context, self.test_points)


def _list_output_names(names: str | Iterable[str]) -> list[str]:
    listed = [names] if isinstance(names, str) or not isinstance(names, Iterable) else list(names)
    if not all(isinstance(name, str) and name for name in listed):
        raise InputError(f'A goal needs the names of outputs, as in "rg" or ["rg", "cmc"], not {names!r:.80}.')
    return listed


def get_signs(goal: Objective) -> dict[str, int]:
    """Return 1 for each output that `goal` minimizes, and -1 for each that it maximizes."""
    return {name: sign for name in goal.outputs if (sign := goal.get_sign(name))}


def get_targets(goal: Objective) -> dict[str, Target]:
    """Return the targets of those outputs of `goal` that have one."""
    return {name: target for name in goal.outputs if (target := goal.get_target(name))}


def compute_trial_penalty(goal: Objective, trial: Trial) -> float:
    """Return the penalty of the measured outputs of `trial`, or NaN if one is missing or a constraint is violated."""
    if not is_trial_feasible(goal, trial):
        return np.nan
    return goal.penalty(_get_measured_values(trial, goal.outputs))


def is_trial_feasible(goal: Objective, trial: Trial) -> bool:
    """Return whether the measured outputs of `trial` satisfy the constraints of `goal`."""
    return all(
        constraint.is_satisfied(trial.design | _get_measured_values(trial, goal.constrained_outputs))
        for constraint in goal.constraints
    )


def _get_measured_values(trial: Trial, outputs: Iterable[str]) -> dict[str, float]:
    return {name: trial.outputs[name].value if name in trial.outputs else np.nan for name in outputs}
