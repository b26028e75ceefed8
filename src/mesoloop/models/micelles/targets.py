"""Warnings about targets that a micelle model cannot reach with its settings. They need no simulation."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

from mesoloop.analysis.micelles import MIN_MICELLAR_FRACTION
from mesoloop.learn.objectives.goals import Target
from mesoloop.models.micelles.solution import DENSITY, ChainSolution
from mesoloop.system.micelle import compute_core_radius

_DRY_SPHERE_RG_RATIO = math.sqrt(3 / 5)  # to the sphere's radius
_MAX_SWELLING = 1.5  # of the radius of gyration, over that of a dry sphere


@dataclass(frozen=True)
class Resolution:
    """The limits of a model's settings, each with the change of settings that lifts it."""

    min_concentration: float  # [wt%]
    concentration_remedy: str
    max_aggregation: float
    aggregation_remedy: str


def find_target_warnings(solution: ChainSolution, resolution: Resolution, targets: Mapping[str, Target]) -> list[str]:
    """Return one sentence for each target that is beyond `resolution`, or that contradicts the chain's size."""
    warnings = []
    max_cmc = (1 - MIN_MICELLAR_FRACTION) * solution.concentration
    for name, weight_percent_factor in solution.concentration_output_factors.items():
        target = targets.get(name)
        if target and target.bound != "upper" and target.value / weight_percent_factor > max_cmc:
            warnings.append(
                f"The target {name} = {target.value:g} is not below the simulated concentration of "
                f"{solution.concentration:.3g} wt%, so no micelles would form. "
                f"Use concentration = {min(2 * target.value / weight_percent_factor, 50):.2g} or more."
            )
        elif target and target.bound != "lower" and target.value / weight_percent_factor < resolution.min_concentration:
            warnings.append(
                f"The target {name} = {target.value:g} is below the {resolution.min_concentration:.2g} wt% that these "
                f"settings resolve, so it would be reported as a bound. {resolution.concentration_remedy}"
            )

    def compute_dry_rg(aggregation: float) -> float:
        radius = compute_core_radius(aggregation * len(solution.molecule), DENSITY)
        return _DRY_SPHERE_RG_RATIO * radius * solution.length_unit

    aggregation, rg = targets.get("aggregation"), targets.get("rg")
    if aggregation and aggregation.value > resolution.max_aggregation:
        warnings.append(
            f"The target aggregation = {aggregation.value:g} is above the {resolution.max_aggregation:.0f} chains that "
            f"these settings resolve, so it would be reported as a bound. {resolution.aggregation_remedy}"
        )
    elif rg and rg.value > _MAX_SWELLING * compute_dry_rg(resolution.max_aggregation):
        warnings.append(
            f"The target rg = {rg.value:g} needs micelles of more than the {resolution.max_aggregation:.0f} chains "
            f"that these settings resolve. {resolution.aggregation_remedy}"
        )
    is_exact_pair = aggregation and rg and not aggregation.bound and not rg.bound
    if aggregation and rg and is_exact_pair and rg.value < 0.8 * compute_dry_rg(aggregation.value):
        warnings.append(
            f"The targets rg = {rg.value:g} and aggregation = {aggregation.value:g} contradict each other: even a dry "
            f"sphere of that many chains has rg = {compute_dry_rg(aggregation.value):.3g}. Check their units."
        )
    return warnings
