"""The report section on the search: the trials' values and designs, in the order in which they were run."""

from collections.abc import Sequence

import numpy as np

from mesoloop.core.figures import GRAY, ORANGE, Figure, Trace, build_axis, build_chart, build_line_trace
from mesoloop.learn.objectives.goals import compute_trial_penalty, get_signs, get_targets, is_trial_feasible
from mesoloop.learn.objectives.measured import select_fixed_trials
from mesoloop.learn.objectives.summaries import format_assignments
from mesoloop.learn.surrogates.kmers import count_blocks
from mesoloop.learn.trial import Trial, select_measured_trials
from mesoloop.report.context import ReportContext
from mesoloop.report.figures import (
    Section,
    build_marker_trace,
    build_variable_axis,
    convert_to_coordinates,
)

_MAX_CORRELATION_PLOTS = 3


def build_progress_section(context: ReportContext, trials: Sequence[Trial]) -> Section:
    """Return the section that plots the goal's outputs and the variables against the trial number."""
    figures = []
    comparable_trials = select_fixed_trials(context.space, trials)
    signs = get_signs(context.goal)
    for output, sign in signs.items():
        measured_trials = select_measured_trials(comparable_trials, output)
        figures.append(_build_output_history(context, measured_trials, output, sign))
        figures += _build_block_figures(context, measured_trials, output)
        if len(signs) == 1:  # a Pareto front has its own section
            figures += _build_correlation_figures(context, measured_trials, output)
    if get_targets(context.goal):
        figures.append(_build_penalty_history(context, comparable_trials))
    max_variable_count = 3 if figures else 6
    scalar_names = [name for name in context.space if name not in context.space.sequences]
    for name in scalar_names[:max_variable_count]:
        variable = context.space[name]
        values = convert_to_coordinates(variable, [trial.design[name] for trial in trials])
        trace = build_marker_trace([trial.number for trial in trials], values)
        figures.append(build_chart(f"Sampled values of {name}", "trial", build_variable_axis(name, variable), [trace]))
    return Section("Progress", figures)


def _get_values(trials: Sequence[Trial], output: str) -> np.ndarray:
    return np.array([trial.outputs[output].value for trial in trials])


def _build_trial_trace(x: np.ndarray, trials: Sequence[Trial], output: str, name: str | None = None) -> Trace:
    """Plot `output` against `x`, with error bars and each trial's design as its tooltip."""
    errors = [trial.outputs[output].error or 0 for trial in trials]
    return build_marker_trace(
        x,
        _get_values(trials, output),
        name,
        errors=errors,
        tooltips=[format_assignments(trial.design) for trial in trials],
    )


def _build_output_history(context: ReportContext, trials: Sequence[Trial], output: str, sign: int) -> Figure:
    feasible_trials = [trial for trial in trials if is_trial_feasible(context.goal, trial)]
    numbers = np.array([trial.number for trial in feasible_trials])
    best_values = sign * np.minimum.accumulate(sign * _get_values(feasible_trials, output))
    traces = [
        _build_trial_trace(numbers, feasible_trials, output, "trials"),
        build_line_trace(numbers, best_values, "best so far", ORANGE, shape="hv"),
    ]
    if infeasible_trials := [trial for trial in trials if not is_trial_feasible(context.goal, trial)]:
        numbers = np.array([trial.number for trial in infeasible_trials])
        trace = _build_trial_trace(numbers, infeasible_trials, output, "infeasible")
        trace["marker"] |= {"color": GRAY, "symbol": "x"}
        traces.append(trace)
    return build_chart(
        "Optimization history", "trial", context.format_label(output), traces, "Error bars are one standard error."
    )


def _build_penalty_history(context: ReportContext, trials: Sequence[Trial]) -> Figure:
    goal = context.goal.resolve(trials)
    scored_trials = [trial for trial in trials if np.isfinite(compute_trial_penalty(goal, trial))]
    numbers = [trial.number for trial in scored_trials]
    penalties = np.array([compute_trial_penalty(goal, trial) for trial in scored_trials])
    traces = [
        build_marker_trace(
            numbers, penalties, "trials", tooltips=[format_assignments(trial.design) for trial in scored_trials]
        ),
        build_line_trace(numbers, np.minimum.accumulate(penalties), "best so far", ORANGE, shape="hv"),
    ]
    caption = "The penalty is the sum of the squared residuals from the targets."
    if goal.constraints:
        caption += " Trials that violate a constraint are omitted."
    return build_chart("Optimization history", "trial", build_axis("penalty", log=True), traces, caption)


def _build_block_figures(context: ReportContext, trials: Sequence[Trial], output: str) -> list[Figure]:
    """Plot `output` against the number of blocks in each sequence variable."""
    values = _get_values(trials, output)
    figures = []
    for name, variable in context.space.sequences.items():
        block_counts = count_blocks(variable.encode([trial.design[name] for trial in trials]))
        levels = np.unique(block_counts)
        jitter = np.random.default_rng(0).uniform(-0.15, 0.15, len(trials))
        traces = [
            _build_trial_trace(block_counts + jitter, trials, output, "trials"),
            build_line_trace(levels, [values[block_counts == level].mean() for level in levels], "mean", ORANGE),
        ]
        caption = (
            "A block is a run of identical letters. The search favors good designs, so the trials are a biased sample."
        )
        figures.append(
            build_chart(
                f"{output} against the blocks in {name}", "blocks", context.format_label(output), traces, caption
            )
        )
    return figures


def _build_correlation_figures(context: ReportContext, trials: Sequence[Trial], output: str) -> list[Figure]:
    """Plot `output` against the first few other outputs that vary."""
    figures: list[Figure] = []
    for other_output in dict.fromkeys(name for trial in trials for name in trial.outputs if name != output):
        paired_trials = select_measured_trials(trials, other_output)
        x = _get_values(paired_trials, other_output)
        y = _get_values(paired_trials, output)
        if len(paired_trials) > 3 and np.ptp(x) and np.ptp(y) and len(figures) < _MAX_CORRELATION_PLOTS:
            caption = f"The correlation is {np.corrcoef(x, y)[0, 1]:+.2f}, over {len(paired_trials)} trials."
            traces = [_build_trial_trace(x, paired_trials, output)]
            title = f"{output} against {other_output}"
            figures.append(
                build_chart(title, context.format_label(other_output), context.format_label(output), traces, caption)
            )
    return figures
