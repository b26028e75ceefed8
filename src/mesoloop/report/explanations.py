"""Report sections that explain an output: Shapley values of the variables, and the k-mers of a sequence."""

from collections.abc import Mapping

import numpy as np

from mesoloop.core.figures import BLUE, GREEN, Figure, build_chart, build_line_trace
from mesoloop.learn.explain.explanation import Explanation
from mesoloop.learn.explain.motifs import Motifs
from mesoloop.learn.explain.shapley import Shapley, compute_narrowed_box, find_reachable_designs
from mesoloop.learn.objectives.goals import get_targets
from mesoloop.learn.space.space import Space
from mesoloop.report.context import ReportContext
from mesoloop.report.figures import (
    Section,
    build_bar_chart,
    build_beeswarm,
    build_color_scale,
    build_marker_trace,
    build_variable_axis,
    convert_to_coordinates,
)
from mesoloop.report.surrogates import describe_accuracy

_MAX_ROWS = 12
_MAX_DEPENDENCE_PLOTS = 2


def build_explanation_section(context: ReportContext, output: str, explanation: Explanation) -> Section:
    """Return the section on how each variable, and each k-mer of a sequence, affects `output`."""
    figures = []
    notes = [describe_accuracy(output, explanation.validation)]
    if explanation.shapley:
        figures += _build_shapley_figures(context, output, explanation.shapley)
        if context.space.mixtures:
            notes.append("When a part of the mixture varies, the other parts are rescaled to keep the total constant.")
    for name in context.space.sequences:
        if motifs := explanation.motifs.get(name):
            notes.append(f"A random forest on the k-mers of {name} has a cross-validated R² = {motifs.r2:.2f}.")
            figures += _build_motif_figures(context.format_label(output), name, motifs)
        else:
            notes.append(f"A random forest on the k-mers of {name} cannot predict {output}, so none is ranked.")
    if not explanation.validation.is_predictive and not explanation.motifs:
        notes.append(
            "The surrogate is not accurate enough for Shapley values. More trials or smaller errors may improve it."
        )
    return Section(f"Effects on {output}", figures, notes)


def _build_shapley_figures(context: ReportContext, output: str, shapley: Shapley) -> list[Figure]:
    space = context.space
    quantity = f"log10 {context.format_label(output)}" if shapley.in_decades else context.format_label(output)
    target = _get_point_targets(context).get(output)
    matrix = shapley.values if target is None else shapley.compute_target_values(target)
    effects = dict(zip(space, matrix.T, strict=True))
    importance = dict(list(shapley.importance.items())[:_MAX_ROWS])
    origin = f"the mean, {shapley.base:.4g}" if target is None else f"the target, {target:g}"
    rows = {name: (effects[name], _get_numeric_values(space, shapley, name)) for name in importance}
    caption = f"The Shapley values of a design sum to its prediction minus {origin}."
    figures = [
        build_bar_chart("Importance", f"mean absolute Shapley value, in {quantity}", importance),
        build_beeswarm("Shapley values", f"effect on {quantity}", rows, caption),
    ]
    scalar_names = [name for name in importance if name not in space.sequences | space.fixed]
    for name in scalar_names[:_MAX_DEPENDENCE_PLOTS]:
        figures.append(_build_dependence_figure(space, shapley, name, effects[name], quantity))
    for name, (levels, means) in shapley.partial_dependence.items():
        build_trace = build_line_trace if name in space.numeric_variables else build_marker_trace
        trace = build_trace(convert_to_coordinates(space[name], levels), means)
        caption = "The prediction, averaged over the other variables."
        figures.append(
            build_chart(
                f"Partial dependence on {name}", build_variable_axis(name, space[name]), quantity, [trace], caption
            )
        )
    if len(shapley.interactions) > 1:
        strongest = sorted(shapley.interactions.items(), key=lambda item: -item[1])[:_MAX_ROWS]
        magnitudes = {" with ".join(pair): magnitude for pair, magnitude in strongest}
        caption = "The mean absolute effect of each pair, excluding the main effects of its two variables."
        figures.append(build_bar_chart("Interactions", quantity, magnitudes, caption))
    return figures


def _get_numeric_values(space: Space, shapley: Shapley, name: str) -> np.ndarray | None:
    return np.array([design[name] for design in shapley.designs]) if name in space.numeric_variables else None


def _build_dependence_figure(space: Space, shapley: Shapley, name: str, effects: np.ndarray, quantity: str) -> Figure:
    """Plot the Shapley values of `name`, colored by the numeric variable with which it interacts most."""
    interactions = {}
    for (first, second), magnitude in shapley.interactions.items():
        other = second if first == name else first
        if name in (first, second) and other in space.numeric_variables:
            interactions[other] = magnitude
    x = convert_to_coordinates(space[name], [design[name] for design in shapley.designs])
    if interactions:
        other = max(interactions, key=interactions.__getitem__)
        trace = build_marker_trace(
            x, effects, color=_get_numeric_values(space, shapley, other), showscale=True, **build_color_scale(other)
        )
        caption = f"Colored by {other}, with which it interacts most."
    else:
        trace = build_marker_trace(x, effects)
        caption = ""
    return build_chart(
        f"Dependence on {name}", build_variable_axis(name, space[name]), f"effect on {quantity}", [trace], caption
    )


def _build_motif_figures(quantity: str, name: str, motifs: Motifs) -> list[Figure]:
    counts = motifs.counts[: len(motifs.values)]
    rows = {kmer: (motifs.values[:, index], counts[:, index]) for index, kmer in enumerate(motifs.importance)}
    x_title, y_title = (
        f"component {number} ({fraction:.0%})" for number, fraction in enumerate(motifs.explained_variance, 1)
    )
    x, y = motifs.components.T
    trace = build_marker_trace(
        x, y, color=motifs.outputs, tooltips=motifs.sequences, showscale=True, **build_color_scale(quantity, "Viridis")
    )
    return [
        build_bar_chart(
            f"Importance of the k-mers of {name}",
            "random forest feature importance",
            motifs.importance,
            "A k-mer is a subsequence of k consecutive letters. Importance is split among correlated k-mers.",
        ),
        build_beeswarm(
            "Shapley values of the k-mers", f"effect on {quantity}", rows, "Color shows the count of the k-mer."
        ),
        build_chart(
            "Principal components of the sequences",
            x_title,
            y_title,
            [trace],
            "The features are the counts of the most important k-mers.",
        ),
    ]


def build_narrowing_section(context: ReportContext, explanations: Mapping[str, Explanation]) -> Section:
    """Return the section on the variable ranges in which the Shapley values allow every target to be met."""
    title = "Candidate region for the targets"
    space = context.space
    targets = _get_point_targets(context)
    shapleys = {name: shapley for name in targets if (shapley := explanations[name].shapley)}
    if not shapleys or not space.numeric_variables:
        return Section(title, [])
    output_names = ", ".join(shapleys)
    box = compute_narrowed_box(space, shapleys, targets)
    if not box:
        return Section(title, [], [f"The Shapley values rule out every design for {output_names}."])
    ranges = " and ".join(f"{name} from {low:.4g} to {high:.4g}" for name, (low, high) in box.items())
    notes = [f"The Shapley values of {output_names} narrow the search to {ranges}."]
    notes += [describe_accuracy(name, explanations[name].validation) for name in shapleys]
    if len(box) < 2:
        return Section(title, [], notes)

    x_name, y_name, *_ = box
    designs = next(iter(shapleys.values())).designs
    x, y = np.array([(design[x_name], design[y_name]) for design in designs]).T
    is_reachable = find_reachable_designs(shapleys, targets)
    corners = np.take(box[x_name], [0, 1, 1, 0, 0]), np.take(box[y_name], [0, 0, 1, 1, 0])
    traces = [
        build_marker_trace(x[~is_reachable], y[~is_reachable], "ruled out", "#d5d9df"),
        build_marker_trace(x[is_reachable], y[is_reachable], "possible", GREEN),
        build_line_trace(*corners, "narrowed box", BLUE, dash="dot"),
    ]
    caption = "A design is ruled out if one variable's Shapley value exceeds what the other variables can offset."
    axes = build_variable_axis(x_name, space[x_name]), build_variable_axis(y_name, space[y_name])
    return Section(title, [build_chart("Narrowing the search box", *axes, traces, caption)], notes)


def _get_point_targets(context: ReportContext) -> dict[str, float]:
    """Return the values of the targets that are not bounds."""
    return {name: target.value for name, target in get_targets(context.goal).items() if not target.bound}
