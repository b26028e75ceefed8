"""The public interface of a campaign. repository.py keeps its trials, and run_loop.py runs them."""

import json
import math
import os
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Executor
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from threadpoolctl import ThreadpoolController

from mesoloop.campaign.condition_predictions import PredictionDesigns, predict_conditions, tabulate_predictions
from mesoloop.campaign.conditions import Condition, require_valid_conditions
from mesoloop.campaign.dispatch import Dispatcher
from mesoloop.campaign.earlier_trials import merge_earlier_trials
from mesoloop.campaign.identity import CONDITIONS_KEY, is_other_revision
from mesoloop.campaign.problem import apply_constraints, combine_targets, create_condition_set
from mesoloop.campaign.proposals import Proposer
from mesoloop.campaign.repository import TrialRepository, require_trial_limit
from mesoloop.campaign.results import build_trial_table, convert_outputs, find_best_trial
from mesoloop.campaign.results_file import ImportSummary, merge_results
from mesoloop.campaign.run_loop import Budget, RunLoop
from mesoloop.campaign.workers import Evaluate, InProcessExecutor, Outcome, WorkerProcessExecutor
from mesoloop.core.artifacts import Details
from mesoloop.core.display import render_html_table
from mesoloop.core.errors import InputError, MesoloopError, make_unknown_name_error, require_integer, require_number
from mesoloop.core.estimate import Estimate
from mesoloop.core.settings import resolve_keys
from mesoloop.learn import strategies
from mesoloop.learn.explain.explanation import Explanation, explain_outputs
from mesoloop.learn.objectives.fit import Fit
from mesoloop.learn.objectives.goals import Objective
from mesoloop.learn.objectives.learned import Learned
from mesoloop.learn.objectives.posterior import can_fit
from mesoloop.learn.objectives.prediction import Prediction, predict_designs, require_valid_values
from mesoloop.learn.objectives.summaries import Summary, format_assignments
from mesoloop.learn.space.space import Design, Space
from mesoloop.learn.strategies.base import Strategy, require_trial_budget
from mesoloop.learn.strategies.non_adaptive import Grid
from mesoloop.learn.trial import MAX_TRIALS, Stage, State, Trial

if TYPE_CHECKING:
    import pandas

    from mesoloop.report.page import Report

type Answer = Fit | Learned


class Campaign:
    """A search of a design space towards a goal, driven by `run` or by `ask` and `tell`.

    Args:
        space: The design variables.
        goal: The objective, such as `Match`, `Minimize`, `Maximize`, `Pareto` or `Learn`. It may differ from that
            of the stored trials. The default is to match the targets of `conditions`.
        seed: The seed from which all proposals and trial seeds are derived.
        strategy: The name of a strategy, or a strategy object such as `Grid` or `MCTS`.
        path: The results directory. Each result is stored there immediately, and a new campaign with the same `path`
            resumes from the stored trials. By default the trials are kept in memory.
        model: Any JSON description of the evaluation. It is stored, so that a change is detected.
        keep_trials: Whether to keep the stored trials although `space`, `seed` or `model` has changed. Trials of
            another revision of a built-in model are readable without it, but cannot be added to.
        constraints: Inequalities of variables and outputs, such as "resin + solvent <= 8" or "diameter <= 1".
        conditions: The conditions under which each design is evaluated.
        adaptive_conditions: Whether a trial after the initial design runs only its most informative condition.

    Raises:
        InputError: An argument is invalid, or the stored trials have another `space`, `seed` or `model`.

    Example:
        >>> import mesoloop as ml
        >>> campaign = ml.Campaign(ml.Space(x=ml.Real(0, 2)), ml.Match(y=1))
        >>> trial = campaign.ask()
        >>> campaign.tell(trial, {"y": trial.design["x"] ** 2}).state.value
        'done'
    """

    def __init__(
        self,
        space: Space,
        goal: Objective | None = None,
        seed: int = 0,
        strategy: str | Strategy = "auto",
        path: str | os.PathLike[str] | None = None,
        model: Any = None,
        keep_trials: bool = False,
        *,
        constraints: Iterable[str] = (),
        conditions: Iterable[Condition] = (),
        adaptive_conditions: bool = False,
    ) -> None:
        if not isinstance(space, Space) or not (goal is None or isinstance(goal, Objective)):
            raise InputError("A campaign takes a Space and a goal, as in Campaign(Space(...), Match(rg=2.28)).")
        self.conditions = list(conditions)
        require_valid_conditions(self.conditions, space)
        if adaptive_conditions and not self.conditions:
            raise InputError("adaptive_conditions has no effect without conditions.")
        space, goal = apply_constraints(space, combine_targets(space, goal, self.conditions), constraints)
        self.space = space
        self.goal = goal
        self._adaptive_conditions = adaptive_conditions
        self.seed = require_integer("seed", seed, at_least=0)
        self.strategy = strategies.create_strategy(strategy, goal) if isinstance(strategy, str) else strategy
        self.study: Any = (
            None  # The `Study` that opened this campaign, if any. It gives the report its units and title.
        )
        self._path = None if path is None else Path(path)
        identity = json.loads(json.dumps({"space": space.describe(), "model": model, "seed": self.seed}))
        if self.conditions:
            identity[CONDITIONS_KEY] = {condition.name: condition.describe() for condition in self.conditions}
        self._repository = TrialRepository(space, create_condition_set(self.conditions, goal), identity, self._path)
        self._thread_controller = ThreadpoolController()
        self._cached_answer: tuple[Any, Answer] | None = None  # With the inputs from which it was computed.

        stored_identity = self._repository.store.get_identity()
        conflict = self.find_identity_conflict(keep_trials)
        if conflict and not is_other_revision(stored_identity, identity):
            raise conflict
        self._require_stored_goal_outputs()
        if not stored_identity or (keep_trials and stored_identity != identity):
            self._repository.store_identity(keep_trials)

    def __repr__(self) -> str:
        location = "" if self._path is None else f", path={str(self._path)!r}"
        return f"<Campaign {self.goal!r} over {', '.join(self.space)}: {self._format_trial_counts()}{location}>"

    def _repr_html_(self) -> str:
        rows: list[tuple[str, object]] = [
            ("goal", self.goal),
            *((f"variable {name}", variable) for name, variable in self.space.items()),
            *((f"condition {condition.name}", condition.values) for condition in self.conditions),
            ("strategy", type(self.strategy).__name__),
            ("seed", self.seed),
            ("path", self._path or "in memory"),
            ("trials", self._format_trial_counts()),
        ]
        if self.goal.ranks_designs and (best_trial := find_best_trial(self.space, self.goal, self.history())):
            outputs = {name: best_trial.outputs[name] for name in self.goal.outputs}
            rows.append(("best trial", f"{format_assignments(best_trial.design)} -> {format_assignments(outputs)}"))
        return render_html_table(["Campaign", ""], rows)

    def run(
        self,
        evaluate: Evaluate,
        trials: int | None = None,
        *,
        max_cost: float | None = None,
        max_hours: float | None = None,
        workers: int | None = None,
        executor: Executor | None = None,
        batch: int | None = None,
        confirmations: int = 2,
        finalists: int = 3,
        on_trial: Callable[[Trial], None] | None = None,
        expected_seconds: float | None = None,
    ) -> Answer | None:
        """Evaluate designs until `trials`, `max_cost` or `max_hours` is reached, then confirm the best design.

        Pending trials run first. An exception in `evaluate` fails only its trial. A terminal or a Jupyter notebook
        shows a progress bar after one second.

        Args:
            evaluate: The function `evaluate(design, seed)`. It returns outputs in a form that `tell` accepts. With
                conditions, it is called for each, with the condition's values in `design`, and returns plain names.
            trials: The total number of search trials, including the stored ones.
            max_cost: The limit on the total cost of the search trials, including the stored ones. An evaluation costs
                that of its `Fidelity` level, or 1 without levels.
            max_hours: The wall time of this call [h] after which no new search trial is proposed.
            workers: The number of worker processes, with 0 for one per core; or the number of concurrent tasks on
                `executor`. By default `evaluate` is called in this process.
            executor: Any `concurrent.futures` executor, such as a `Cluster`.
            batch: The number of designs to propose at a time, which makes a parallel run reproducible. By default
                an idle worker gets a new design immediately.
            confirmations: The number of independent repeat runs of the answer, and of each finalist.
            finalists: The maximum number of designs that are repeated to select the optimum of a noisy output.
            on_trial: A function that is called with each finished trial.
            expected_seconds: The expected wall time of the run [s], for the progress bar's first estimate.

        Returns:
            The result of `best`, or None if too few trials succeeded to fit the surrogates.

        Raises:
            InputError: An argument is invalid, or another process is running this campaign.
            MesoloopError: All of the first trials failed, or the workers cannot run a trial.

        Example:
            >>> import mesoloop as ml
            >>> campaign = ml.Campaign(ml.Space(x=ml.Real(0, 2)), ml.Match(y=1))
            >>> fit = campaign.run(lambda design, seed: 2 * design["x"], trials=6)
            >>> round(fit.design["x"], 1)
            0.5
        """
        budget = _create_budget(self.strategy, trials, max_cost, max_hours)
        batch_size = None if batch is None else require_integer("batch", batch, at_least=1)
        confirmation_count = require_integer("confirmations", confirmations, at_least=0)
        require_trial_limit(self.goal.count_closing_runs(confirmation_count))
        finalist_count = require_integer("finalists", finalists, at_least=0)
        is_in_process = workers is None and executor is None
        worker_count = 1 if is_in_process else require_integer("workers", workers or 0, at_least=0)
        repository = self._repository
        with repository.acquire_write_lock(), ExitStack() as stack:
            if executor is None:
                executor = stack.enter_context(InProcessExecutor() if is_in_process else WorkerProcessExecutor())
            loop = RunLoop(
                campaign=self,
                repository=repository,
                proposer=self._create_proposer(self.space),
                dispatcher=Dispatcher(evaluate, executor, worker_count),
                limit_threads=self._limit_threads,
                budget=budget,
                batch_size=batch_size,
                confirmation_count=confirmation_count,
                finalist_count=finalist_count,
                on_trial=on_trial,
            )
            return loop.run(expected_seconds)

    def ask(self, fixed: Mapping[str, Any] | None = None) -> Trial:
        """Propose the next trial.

        Args:
            fixed: Values that the design must have, by variable. Trials at other values still inform the proposal.

        Returns:
            The trial. It stays pending until `tell` or `fail`, and later proposals account for it.

        Raises:
            MesoloopError: The strategy has no more designs.
        """
        trials = self.ask_batch(1, fixed)
        if not trials:
            raise MesoloopError("The strategy has no design left to try.")
        return trials[0]

    def ask_batch(self, n: int, fixed: Mapping[str, Any] | None = None) -> list[Trial]:
        """Propose `n` trials to evaluate concurrently.

        Args:
            n: The number of trials.
            fixed: Values that the designs must have, by variable.

        Returns:
            The pending trials; fewer than `n` if the strategy has no more designs.

        Raises:
            InputError: `n` is not a positive integer, or the campaign would exceed 100,000 trials.
        """
        count = require_integer("n", n, at_least=1)
        proposer = self._create_proposer(self.space.with_fixed(fixed or {}))
        with self._repository.acquire_write_lock(), self._limit_threads():
            return proposer.add_trials(count)

    def tell(self, trial: Trial, outputs: Mapping[str, Estimate | float] | Estimate | float) -> Trial:
        """Record the result of a pending trial.

        Args:
            trial: A trial from `ask` or `ask_batch`.
            outputs: An `Estimate` or a number by output name, or a single value if the goal has one output. A number
                has no stated error. A goal output that is not finite fails the trial. With conditions, the names are
                "condition.output", for the conditions in `trial.evaluations`.

        Returns:
            The finished trial.

        Raises:
            InputError: `trial` is not pending in this campaign, or a goal output is missing or not a number.
        """
        outcome = Outcome(convert_outputs(outputs, list(filter(trial.is_measuring, self.goal.required_outputs))))
        with self._repository.acquire_write_lock():
            return self._repository.finish_trial(trial, outcome, self.goal)

    def tell_file(
        self, path: str | os.PathLike[str], overwrite: bool = False, fixed: Mapping[str, Any] | None = None
    ) -> ImportSummary:
        """Import results from a table in one transaction. Rows that are already stored change nothing.

        Args:
            path: A CSV file or an .xlsx workbook with one row per run. It may contain designs that were not proposed.
            overwrite: Whether a row may correct the stored cells of the trial that it names.
            fixed: The values, in every row, of variables that have no column.

        Returns:
            The counts of new, changed, already stored and blank rows, and the interpretation of each column.

        Raises:
            InputError: The file or one of its rows is invalid. Nothing is stored.
        """
        fixed_values = self._resolve_values(fixed)
        with self._repository.acquire_write_lock():
            outputs = self.goal.required_outputs
            trials, summary = merge_results(Path(path), self.space, outputs, self.history(), overwrite, fixed_values)
            self._repository.import_trials(trials)
            return summary

    def tell_campaign(self, earlier: Campaign, fixed: Mapping[str, Any] | None = None) -> ImportSummary:
        """Import the successful runs of a related campaign as search trials. Stored runs are not imported again.

        Args:
            earlier: The other campaign. It is not changed.
            fixed: The values, in its runs, of the variables that only this campaign has.

        Returns:
            The counts of new and of already stored runs.

        Raises:
            InputError: The variables do not correspond, or no run has an output of the goal.

        Example:
            >>> import mesoloop as ml
            >>> earlier = ml.Campaign(ml.Space(x=ml.Real(0, 1)), ml.Match(y=0.5))
            >>> _ = earlier.run(lambda design, seed: design["x"], trials=5, confirmations=0)
            >>> space = ml.Space(x=ml.Real(0, 1), batch=ml.Choice(["old", "new"]))
            >>> campaign = ml.Campaign(space, ml.Match(y=0.5))
            >>> campaign.tell_campaign(earlier, fixed={"batch": "old"})
            <ImportSummary: 5 new>
            >>> campaign.ask(fixed={"batch": "new"}).design["batch"]
            'new'
        """
        if not isinstance(earlier, Campaign) or earlier is self or (self._path and earlier._path == self._path):
            raise InputError(f"The earlier campaign must be another Campaign, not {earlier!r:.200}.")
        arguments = earlier.history(None), self._resolve_values(fixed), self.space, self.goal.required_outputs
        with self._repository.acquire_write_lock():
            trials, summary = merge_earlier_trials(*arguments, self.history())
            self._repository.import_trials(trials)
            return summary

    def fail(self, trial: Trial, reason: str) -> Trial:
        """Record that a pending trial gave no result. The default strategy then avoids similar designs.

        Args:
            trial: A trial from `ask` or `ask_batch`.
            reason: The message to store.

        Returns:
            The failed trial.

        Raises:
            InputError: `trial` is not pending in this campaign.
        """
        with self._repository.acquire_write_lock():
            return self._repository.finish_trial(trial, Outcome(failure=reason), self.goal)

    def best(self, fixed: Mapping[str, Any] | None = None) -> Answer:
        """Fit the surrogates to the trials so far, and return the goal's answer, at the last fidelity level.

        Args:
            fixed: Values that the answer must have, by variable.

        Returns:
            A `Fit` with the best design, its uncertainty and any warnings; for `Pareto`, a `ParetoFit` with the
            `front`; or for `Learn`, a `Learned` with the surrogates' accuracy.

        Raises:
            MesoloopError: Too few trials have all the goal's outputs.
        """
        if not can_fit(self.goal, self.history()):
            raise MesoloopError("Too few trials have all the goal's outputs to fit the surrogates. Add more trials.")
        space = self.space.with_fixed(fixed or {}).with_target_fidelity()
        runs = self._repository.get_goal_runs()
        on_grid = isinstance(self.strategy, Grid)
        inputs = space.fixed, space, self.goal, runs, on_grid
        if self._cached_answer is None or self._cached_answer[0] != inputs:
            cached_inputs, cached_answer = self._cached_answer or ([None], None)
            previous_answer = cached_answer if cached_inputs[0] == space.fixed else None
            with self._limit_threads():
                self._cached_answer = inputs, self.goal.build_answer(space, runs, on_grid, previous_answer)
        answer = self._cached_answer[1]
        return replace(answer, design=dict(answer.design))

    def predict(self, designs: Sequence[Design]) -> list[Prediction]:
        """Predict the goal's outputs with the surrogates.

        Args:
            designs: The designs, each with a value for every variable.

        Returns:
            For each design, its `outputs`, the 95% `intervals` of the mean, the 95% `measurement_intervals` of one new
            measurement, and a `warning` or None.

        Raises:
            InputError: A design is invalid.
            MesoloopError: Too few trials have all the goal's outputs.
        """
        return predict_designs(self.best().posterior, list(designs))

    def predict_conditions(self) -> dict[str, Prediction]:
        """Return the predictions of the conditions that the goal does not use, which `run` simulates at the answer.

        Returns:
            By condition, the mean `outputs` of those runs. For `Match`, their errors and 95% `intervals` include the
            uncertainty of the fitted variables. A condition that has not been run at the current answer is omitted.

        Raises:
            MesoloopError: Too few trials have all the goal's outputs.
        """
        conditions = self._repository.conditions
        if not conditions.predicted_names:
            return {}
        designs = PredictionDesigns.from_answer(self.space.with_target_fidelity(), self.best())
        return predict_conditions(designs, conditions, self.goal, self.history(Stage.PREDICTION))

    def summarize_answer(self, answer: Answer, units: Mapping[str, str]) -> Summary:
        """Return the headline and the tables of `answer`, with the predicted conditions. `units` is by output name."""
        summary = self.goal.summarize_answer(answer, units)
        conditions = self._repository.conditions
        if not conditions.predicted_names:
            return summary
        table = tabulate_predictions(self.predict_conditions(), conditions, units)
        return replace(summary, tables=[*summary.tables, table])

    def explain(self) -> dict[str, Explanation]:
        """Attribute each of the goal's outputs to the variables.

        Returns:
            By output name, the surrogate's `validation`, the variables' `shapley` values and any sequence `motifs`.

        Raises:
            MesoloopError: Too few trials have all the goal's outputs.
        """
        with self._limit_threads():
            return explain_outputs(self.best().posterior, self._repository.get_goal_runs())

    def report(self, path: str | os.PathLike[str] | None = None) -> Report:
        """Build the HTML report of the answer, the trials and the surrogates, which Jupyter displays inline.

        Args:
            path: The file to save the report to. By default nothing is written; `Report.save(path)` writes it later.

        Returns:
            The report. For a study's campaign it is the page that `mesoloop report` writes.

        Raises:
            MesoloopError: Too few trials have all the goal's outputs.
        """
        from mesoloop.report.page import build_report

        report = build_report(self, self.best(), self.study)
        if path is not None:
            report.save(path)
        return report

    def trials(self) -> pandas.DataFrame:
        """Return the search trials as a table.

        Returns:
            One row per trial: the variables; each output with its `_error` and `_bound`; then `state`, `seed`,
            `seconds` and `failure`.
        """
        return build_trial_table(self.history(), self.space, self.goal.required_outputs)

    def history(self, stage: Stage | None = Stage.SEARCH) -> list[Trial]:
        """Return the trials as a list.

        Args:
            stage: The stage to select. None selects all stages.

        Returns:
            The trials, ordered by stage and number.
        """
        return self._repository.get_trials(stage)

    def details(self, design: Design | None = None) -> tuple[Trial, Details] | None:
        """Load the stored plots and scene of a run of `design`, or else of the best trial.

        Args:
            design: The design whose latest run is preferred.

        Returns:
            The trial and its details, or None if none are stored.
        """
        candidates = [trial for trial in reversed(self._repository.get_goal_runs()) if trial.design == design]
        for trial in *candidates, find_best_trial(self.space, self.goal, self.history()):
            if trial and (details := self._repository.store.load_details(trial)):
                return trial, details
        return None

    def find_identity_conflict(self, keep_trials: bool = False) -> InputError | None:
        """Compare the space, model and seed with those of the stored trials.

        Args:
            keep_trials: Whether to accept any change that keeps the variables' names.

        Returns:
            The error that adding a trial would raise, or None.
        """
        return self._repository.find_identity_conflict(keep_trials)

    def get_stored_model(self) -> Any:
        """Return the description of the model that produced the stored trials."""
        return self._repository.store.get_identity()["model"]

    def _create_proposer(self, space: Space) -> Proposer:
        return Proposer(self._repository, space, self.goal, self.strategy, self._adaptive_conditions)

    def _resolve_values(self, values: Mapping[str, Any] | None) -> Design:
        resolved_values = resolve_keys(values or {}, self.space, "fixed variable")
        require_valid_values(self.space, resolved_values)
        return resolved_values

    def _require_stored_goal_outputs(self) -> None:
        """Refuse a goal output that no stored trial has, unless its condition has never been run."""
        done_trials = [trial for trial in self.history() if trial.state is State.DONE]
        conditions = self._repository.conditions
        for name in self.goal.required_outputs:
            trials = done_trials
            if condition := conditions.split_output(name)[0]:
                trials = [
                    trial
                    for trial in trials
                    if any(item.condition == condition and item.state is State.DONE for item in trial.evaluations)
                ]
            if trials and not any(name in trial.outputs for trial in trials):
                raise make_unknown_name_error("output in the goal", name, trials[0].outputs)

    def _format_trial_counts(self) -> str:
        counts = Counter(trial.state for trial in self.history())
        return ", ".join(f"{counts[state]} {state}" for state in (State.DONE, State.FAILED, State.PENDING))

    @contextmanager
    def _limit_threads(self) -> Iterator[None]:
        """Limit BLAS to one thread, since the matrices are small and the workers need the cores."""
        with self._thread_controller.limit(limits=1):
            yield


def _create_budget(strategy: Strategy, trials: int | None, max_cost: float | None, max_hours: float | None) -> Budget:
    if trials is not None:
        trial_count = require_trial_limit(require_integer("trials", trials, at_least=1))
        require_trial_budget(strategy, trial_count)
    elif max_cost is None and max_hours is None:
        raise InputError("A run needs a budget: trials, max_cost or max_hours.")
    else:
        trial_count = min(MAX_TRIALS, getattr(strategy, "max_trials", MAX_TRIALS))
    cost = math.inf if max_cost is None else require_number("max_cost", max_cost, above=0)
    hours = math.inf if max_hours is None else require_number("max_hours", max_hours, above=0)
    return Budget(trial_count, cost, 3600 * hours)
