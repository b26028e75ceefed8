"""Figures of a surrogate: its accuracy and its predictions."""

from collections.abc import Sequence

import numpy as np

from mesoloop.core.figures import GRAY, ORANGE, Figure, build_axis, build_chart, build_line_trace
from mesoloop.learn.objectives.summaries import format_assignments
from mesoloop.learn.space.space import Design, Space
from mesoloop.learn.space.variables import Real
from mesoloop.learn.surrogates.surrogate import Surrogate
from mesoloop.learn.surrogates.validation import FOLD_COUNT, Validation
from mesoloop.report.context import ReportContext
from mesoloop.report.figures import (
    Section,
    build_band_trace,
    build_color_scale,
    build_marker_trace,
    build_variable_axis,
    convert_to_coordinates,
)

_SLICE_LEVEL_COUNT = 60
_MAP_LEVEL_COUNT = 36
_MAX_SLICE_COUNT = 6
_MIN_LOG_AXIS_RATIO = 20
MEAN_INTERVAL = "95% interval of the mean"
MEASUREMENT_INTERVAL = "95% interval of a new measurement"


def describe_accuracy(output: str, validation: Validation) -> str:
    """Return the sentences that state the cross-validated accuracy of the surrogate for `output`."""
    if np.isnan(validation.r2):
        return f"There are too few distinct values of {output} to cross-validate its surrogate."
    return (
        f"The surrogate for {output} has a cross-validated R² = {validation.format_r2()}. Its uncalibrated 95% "
        f"intervals cover {validation.coverage:.0%} of the held-out trials; those shown are calibrated to cover 95%."
    )


def build_surrogate_section(
    context: ReportContext,
    surrogate: Surrogate,
    output: str,
    center: Design,
    ranked_names: Sequence[str],
    validation: Validation,
) -> Section:
    """Return the section on `surrogate`, sliced through `center`. `ranked_names` are in descending importance."""
    space = context.space
    figures = []
    if not np.isnan(validation.r2):
        figures += [_plot_parity(context, surrogate, output), _plot_learning_curve(surrogate)]
    ranked_names = [name for name in ranked_names if name not in space.fixed]
    scalar_names = [name for name in ranked_names if name not in space.sequences]
    figures += [_plot_slice(context, surrogate, output, center, name) for name in scalar_names[:_MAX_SLICE_COUNT]]
    numeric_names = [name for name in ranked_names if isinstance(space[name], Real)]
    determined_names = [mixture.parts[1] for mixture in space.mixtures if len(mixture.parts) == 2]
    numeric_names = [name for name in numeric_names if name not in determined_names]
    if len(numeric_names) > 1:
        x_name, y_name = sorted(numeric_names[:2], key=list(space).index)
        figures += _plot_maps(context, surrogate, output, center, x_name, y_name)
    return Section(f"Surrogate for {output}", figures, [describe_accuracy(output, validation)])


def _needs_log_axis(surrogate: Surrogate, values: np.ndarray) -> bool:
    return surrogate.is_logarithmic and bool(np.nanmax(values) > _MIN_LOG_AXIS_RATIO * np.nanmin(values))


def _plot_parity(context: ReportContext, surrogate: Surrogate, output: str) -> Figure:
    values, predicted, errors = surrogate.get_parity()
    limits = [values.min(), values.max()]
    traces = [
        build_line_trace(limits, limits, color=GRAY, dash="dot"),
        build_marker_trace(values, predicted, errors=errors),
    ]
    is_log = _needs_log_axis(surrogate, values)
    x_axis, y_axis = (
        build_axis(f"{source} {context.format_label(output)}", is_log) for source in ("measured", "predicted")
    )
    caption = f"{FOLD_COUNT}-fold cross-validation, with the hyperparameters refitted in each fold."
    return build_chart("Parity", x_axis, y_axis, traces, caption)


def _plot_learning_curve(surrogate: Surrogate) -> Figure:
    max_size = max(len(surrogate.values) * (FOLD_COUNT - 1) // FOLD_COUNT, 2)
    sizes = np.unique(np.linspace(2, max_size, 25).astype(int)).tolist()
    trace = build_line_trace(sizes, surrogate.compute_learning_curve(sizes))
    y_axis = build_axis(f"cross-validated R², {surrogate.cross_validate().scale} scale", range=[-0.25, 1.03])
    caption = "Fits to the earliest trials, with each fold's final hyperparameters."
    return build_chart("Learning curve", "training trials", y_axis, [trace], caption)


def _plot_slice(context: ReportContext, surrogate: Surrogate, output: str, center: Design, name: str) -> Figure:
    space = context.space
    variable = space[name]
    levels = space.get_levels(name, _SLICE_LEVEL_COUNT)
    x = convert_to_coordinates(variable, levels)
    summary = surrogate.summarize(space.encode([space.vary_design(center, {name: level}) for level in levels]))
    intervals = {MEASUREMENT_INTERVAL: summary.measurement_interval, MEAN_INTERVAL: summary.mean_interval}
    traces = []
    for (title, (low, high)), opacity, thickness in zip(intervals.items(), (0.08, 0.2), (1, 5), strict=True):
        if isinstance(variable, Real):
            traces.append(build_band_trace(x, low, high, title, opacity))
        else:
            trace = build_marker_trace(x, summary.values, title, errors=high - summary.values)
            trace["error_y"] |= {"symmetric": False, "arrayminus": summary.values - low, "thickness": thickness}
            traces.append(trace)
    if isinstance(variable, Real):
        traces.append(build_line_trace(x, summary.values, "prediction"))
    if target := context.goal.get_target(output):
        traces.append(build_line_trace([x[0], x[-1]], [target.value] * 2, "target", ORANGE, dash="dash"))
    y_axis = build_axis(context.format_label(output), _needs_log_axis(surrogate, summary.mean_interval))
    return build_chart(
        f"Along {name}",
        build_variable_axis(name, variable),
        y_axis,
        traces,
        _describe_fixed_variables(space, center, [name]),
    )


def _plot_maps(
    context: ReportContext, surrogate: Surrogate, output: str, center: Design, x_name: str, y_name: str
) -> list[Figure]:
    space = context.space
    x_levels, y_levels = (space.get_levels(name, _MAP_LEVEL_COUNT) for name in (x_name, y_name))
    grid = [space.vary_design(center, {x_name: x, y_name: y}) for y in y_levels for x in x_levels]
    is_feasible = np.array([not space.find_violation(design) for design in grid])
    if not is_feasible.any():
        return []
    interval = np.full((3, len(grid)), np.nan)
    interval[:, is_feasible] = surrogate.interval(space.encode(grid)[is_feasible])
    low, median, high = interval.reshape(3, len(y_levels), len(x_levels))

    designs = space.decode(surrogate.points)
    x_values, y_values = ([design[name] for design in designs] for name in (x_name, y_name))
    markers = [
        build_marker_trace(x_values, y_values, color="white", size=5, line={"width": 1}),
        build_marker_trace(
            [center[x_name]], [center[y_name]], color=ORANGE, symbol="star", size=15, opacity=1, line={"width": 1}
        ),
    ]
    quantity = context.format_label(output)
    if _needs_log_axis(surrogate, median):
        prediction = np.log10(median), f"log10 {quantity}"
        half_width = np.log10(high / low) / 2, "decades"
    else:
        prediction = median, quantity
        half_width = (high - low) / 2, quantity
    surfaces = [("Prediction", *prediction, "Viridis"), (f"Half-width of the {MEAN_INTERVAL}", *half_width, "Greys")]
    caption = f"Markers are trials. {_describe_fixed_variables(space, center, [x_name, y_name])}".strip()
    axes = build_variable_axis(x_name, space[x_name]), build_variable_axis(y_name, space[y_name])
    figures = []
    for title, z, bar_title, colors in surfaces:
        contour = {"type": "contour", "x": x_levels, "y": y_levels, "z": z, "line": {"width": 0}}
        contour |= build_color_scale(bar_title, colors) | {"reversescale": colors == "Greys"}
        figures.append(build_chart(title, *axes, [contour, *markers], caption))
    return figures


def _describe_fixed_variables(space: Space, center: Design, varied_names: list[str]) -> str:
    """Return the caption that says how the variables outside `varied_names` are set."""
    varied_mixtures = [mixture for mixture in space.mixtures if not set(mixture.parts).isdisjoint(varied_names)]
    scaled_names = [name for mixture in varied_mixtures for name in mixture.parts if name not in varied_names]
    fixed_values = {name: value for name, value in center.items() if name not in varied_names + scaled_names}
    sentences = []
    if fixed_values:
        sentences.append(f"The other variables are held at {format_assignments(fixed_values)}.")
    if scaled_names:
        sentences.append("The other parts of the mixture are rescaled to keep the total constant.")
    return " ".join(sentences)
