"""The report section on a Pareto front: the trade-offs between outputs, and how the hypervolume grew."""

import itertools
from collections.abc import Sequence
from typing import Any

import moocore
import numpy as np

from mesoloop.core.figures import (
    BLUE,
    GRAY,
    LIGHT_GRAY,
    ORANGE,
    Figure,
    Trace,
    build_axis,
    build_chart,
    build_line_trace,
    build_scatter_trace,
    escape_labels,
)
from mesoloop.learn.objectives.goals import compute_trial_penalty, get_signs, is_trial_feasible
from mesoloop.learn.objectives.pareto import NORMALIZED_REFERENCE, FrontMember, ParetoFit, normalize_columns
from mesoloop.learn.objectives.summaries import format_assignments, format_probability
from mesoloop.learn.trial import Trial, select_measured_trials
from mesoloop.report.context import ReportContext
from mesoloop.report.figures import (
    Section,
    build_color_scale,
    build_marker_trace,
    build_variable_axis,
    convert_to_coordinates,
)

_MAX_VARIABLE_PLOTS = 3
_CHECKPOINT_COUNT = 40
_MAX_EXACT_OBJECTIVES = 4  # the hypervolume of more is approximated
_HYPERVOLUME_SAMPLE_COUNT = 4096


def build_trade_off_section(context: ReportContext, fit: ParetoFit, trials: Sequence[Trial]) -> Section:
    """Return the section that plots each pair of objectives, and the designs along the front."""
    space = context.space
    outputs = context.goal.outputs
    figures = [_plot_pair(context, fit, trials, *pair) for pair in itertools.combinations(outputs, 2)]
    if len(outputs) > 2 and len(fit.front) > 1:
        figures.append(_plot_profiles(context, fit))
    scalar_names = [name for name in space if name not in space.sequences and name not in space.fixed]
    figures += [_plot_variable(context, fit, name) for name in scalar_names[:_MAX_VARIABLE_PLOTS]]
    if scored_trials := [trial for trial in trials if np.isfinite(compute_trial_penalty(context.goal, trial))]:
        figures.append(_plot_hypervolume(context, scored_trials))
    note = (
        "Trials are shown as measured, and the front as estimated, with 95% intervals. The color of a design is the "
        "probability that no other measured design dominates it."
    )
    return Section("Trade-offs", figures, [note] if fit.is_feasible else ["No feasible design was found."])


def _format_axis_title(context: ReportContext, output: str) -> str:
    return f"{context.format_label(output)}, {'lower' if context.goal.get_sign(output) > 0 else 'higher'} is better"


def _get_values(members: Sequence[FrontMember], output: str) -> np.ndarray:
    return np.array([member.predicted[output].value for member in members])


def _build_error_bars(members: Sequence[FrontMember], output: str) -> dict[str, Any]:
    low, high = np.transpose([member.intervals[output] for member in members])
    values = _get_values(members, output)
    return {"array": high - values, "arrayminus": values - low, "color": GRAY, "thickness": 1, "width": 0}


def _describe_member(member: FrontMember) -> str:
    return f"{format_assignments(member.design)}; on the front: {format_probability(member.probability)}"


def _build_member_trace(members: Sequence[FrontMember], x: Any, y: Any, name: str, **marker: Any) -> Trace:
    """Return markers that are colored by the probability of being on the front."""
    scale = build_color_scale("", [[0, "#e4eef8"], [1, BLUE]], tickformat=".0%", tickvals=[0, 0.5, 1])
    return build_marker_trace(
        x,
        y,
        name,
        color=[member.probability for member in members],
        tooltips=map(_describe_member, members),
        **{"cmin": 0, "cmax": 1, "opacity": 1, "line": {"width": 1, "color": BLUE}, **scale, **marker},
    )


def _plot_pair(context: ReportContext, fit: ParetoFit, trials: Sequence[Trial], x_name: str, y_name: str) -> Figure:
    paired_trials = select_measured_trials(select_measured_trials(trials, x_name), y_name)
    traces = []
    for name, is_feasible, symbol in ("trials", True, "circle"), ("infeasible", False, "x"):
        if group := [trial for trial in paired_trials if is_trial_feasible(context.goal, trial) == is_feasible]:
            x, y = ([trial.outputs[output].value for trial in group] for output in (x_name, y_name))
            tooltips = [format_assignments(trial.design) for trial in group]
            traces.append(build_marker_trace(x, y, name, LIGHT_GRAY, tooltips=tooltips, symbol=symbol, size=6))
    if fit.is_feasible:
        if fit.ties:
            coordinates = _get_values(fit.ties, x_name), _get_values(fit.ties, y_name)
            traces.append(_build_member_trace(fit.ties, *coordinates, "ties", symbol="diamond", size=6))
        coordinates = _get_values(fit.front, x_name), _get_values(fit.front, y_name)
        error_bars = {"error_x": _build_error_bars(fit.front, x_name), "error_y": _build_error_bars(fit.front, y_name)}
        traces.append(_build_member_trace(fit.front, *coordinates, "front", showscale=True) | error_bars)
        x, y = ([fit.predicted[output].value] for output in (x_name, y_name))
        tooltips = [f"best compromise: {format_assignments(fit.design)}"]
        traces.append(build_marker_trace(x, y, color=ORANGE, tooltips=tooltips, symbol="star", size=14, opacity=1))
    axes = _format_axis_title(context, x_name), _format_axis_title(context, y_name)
    return build_chart(
        f"{y_name} against {x_name}", *axes, traces, "The star is the best compromise." * fit.is_feasible
    )


def _plot_profiles(context: ReportContext, fit: ParetoFit) -> Figure:
    """Return a parallel-coordinates plot of the front."""
    signs = get_signs(context.goal)
    values = np.column_stack([sign * _get_values(fit.front, name) for name, sign in signs.items()])
    scores = 1 - normalize_columns(values)
    traces = []
    for member, row in sorted(zip(fit.front, scores, strict=True), key=lambda pair: pair[0].design == fit.design):
        line = {"color": ORANGE, "width": 3} if member.design == fit.design else {"color": BLUE, "width": 1}
        tooltips = escape_labels([_describe_member(member)] * len(row))
        traces.append(
            build_scatter_trace(
                escape_labels(signs), row, None, mode="lines", line=line, opacity=0.7, hovertext=tooltips
            )
        )
    y_axis = build_axis("", tickvals=[0, 1], ticktext=["worst", "best"], zeroline=False)
    caption = "Each line is a design of the front, scaled to the front's range. The thick one is the best compromise."
    return build_chart("All objectives", build_axis("", type="category"), y_axis, traces, caption)


def _plot_variable(context: ReportContext, fit: ParetoFit, name: str) -> Figure:
    output = context.goal.outputs[0]
    variable = context.space[name]
    coordinates = convert_to_coordinates(variable, [member.design[name] for member in fit.front])
    trace = _build_member_trace(fit.front, _get_values(fit.front, output), coordinates, "front")
    axes = _format_axis_title(context, output), build_variable_axis(name, variable)
    return build_chart(f"{name} along the front", *axes, [trace])


def _plot_hypervolume(context: ReportContext, trials: Sequence[Trial]) -> Figure:
    """Plot the hypervolume of the first of `trials`, which are feasible and have all objectives."""
    signs = get_signs(context.goal)
    values = np.array([[sign * trial.outputs[name].value for name, sign in signs.items()] for trial in trials])
    values = normalize_columns(values)
    reference = np.full(len(signs), NORMALIZED_REFERENCE)
    counts = np.unique(np.linspace(1, len(trials), _CHECKPOINT_COUNT).astype(int))
    fronts = [moocore.filter_dominated(values[:count]) for count in counts]
    if len(signs) > _MAX_EXACT_OBJECTIVES:
        volumes = [moocore.hv_approx(front, ref=reference, nsamples=_HYPERVOLUME_SAMPLE_COUNT) for front in fronts]
    else:
        volumes = [moocore.hypervolume(front, ref=reference) for front in fronts]
    trace = build_line_trace(
        [trials[count - 1].number for count in counts], np.divide(volumes, volumes[-1]), shape="hv"
    )
    caption = (
        "The volume that the measured feasible trials dominate. If it still rises, more trials will extend the front."
    )
    return build_chart("Hypervolume", "trial", "fraction of the final hypervolume", [trace], caption)
