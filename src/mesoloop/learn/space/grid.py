"""Grids of designs that respect a space's constraints and fixed variables."""

import itertools
import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from mesoloop.core.errors import InputError, make_unknown_name_error
from mesoloop.learn.space.constraints.projection import repair_values
from mesoloop.learn.space.space import Design, Space

type Levels = Mapping[str, int | Sequence[Any]]

MAX_GRID_POINTS = 20_000
_DEFAULT_GRID_POINTS = 40


def list_grid_designs(space: Space, levels: Levels) -> list[Design]:
    """Return the feasible designs of a grid. Each equality determines its last variable that is not in `levels`.

    Args:
        space: The design space.
        levels: By variable, its values or their number. The other variables get enough for about 40 designs.

    Raises:
        InputError: If `space` is a pool, `levels` has a name or a value that is not in `space`, or the grid has more
            than 20,000 points or no feasible one.
    """
    if space.pool is not None:
        raise InputError('A pool of designs has no grid. Use the strategy "maximin".')
    for name in levels:
        if name not in space:
            raise make_unknown_name_error("variable in the grid", name, space)
    dependent_names = _select_dependent_variables(space, levels)
    axis_names = [name for name in space if name not in dependent_names]
    free_count = max(sum(name not in space.fixed for name in axis_names), 1)
    default_count = max(2, round(_DEFAULT_GRID_POINTS ** (1 / free_count)))
    axes = {name: _build_axis(space, name, levels, default_count) for name in axis_names}
    if (size := _count_points(axes)) > MAX_GRID_POINTS:
        raise InputError(
            f"The grid has {size:,} points, which exceeds the limit of {MAX_GRID_POINTS:,}. Use fewer levels."
        )
    designs = _list_feasible_designs(space, axes)
    while space.is_constrained and len(designs) < _DEFAULT_GRID_POINTS * 3 // 4:
        default_count += 1 + default_count // 10
        finer_axes = {name: _build_axis(space, name, levels, default_count) for name in axis_names}
        if not _count_points(axes) < _count_points(finer_axes) <= MAX_GRID_POINTS:
            break
        axes = finer_axes
        designs = _list_feasible_designs(space, axes)
    if not designs:
        raise InputError('No point of the grid satisfies the constraints. Change its levels, or use "maximin".')
    return designs


def _count_points(axes: Mapping[str, list[Any]]) -> int:
    return math.prod(map(len, axes.values()))


def _select_dependent_variables(space: Space, levels: Levels) -> set[str]:
    dependent_names: set[str] = set()
    for region in space.regions:
        for clause in itertools.compress(region.system.ordered_clauses, region.system.is_equality):
            excluded = {*levels, *space.fixed, *dependent_names}
            dependent_names.update([name for name in space.numeric_variables if name in clause.names - excluded][-1:])
    return dependent_names


def _build_axis(space: Space, name: str, levels: Levels, default_count: int) -> list[Any]:
    """Return the distinct grid values of the variable `name`."""
    if name in space.fixed:
        return [space.fixed[name]]
    variable = space[name]
    is_sequence = name in space.sequences
    entry = levels.get(name, MAX_GRID_POINTS + 1 if is_sequence else default_count)
    if not isinstance(entry, int):
        values = list(entry)
    elif is_sequence and min(entry, variable.size) > MAX_GRID_POINTS:
        raise InputError(f"'{name}' has more sequences than the limit of {MAX_GRID_POINTS:,} points in a grid.")
    else:
        count = min(max(entry, 0), MAX_GRID_POINTS + 1)
        values = space.get_levels(name, count) if name in space.numeric_variables else variable.select_levels(count)
    if not values or any(value not in variable for value in values):
        raise InputError(f"The grid for '{name}', {entry}, must hold values that lie within {variable}.")
    return list(dict.fromkeys(values))


def _list_feasible_designs(space: Space, axes: Mapping[str, list[Any]]) -> list[Design]:
    """Return the feasible combinations of `axes`, with the other variables solved for."""
    designs = [dict(zip(axes, values, strict=True)) for values in itertools.product(*axes.values())]
    if not space.is_constrained:
        return designs
    center = space.center
    points = space.encode([center | design for design in designs])
    is_feasible = np.ones(len(points), bool)
    for region in space.regions:
        values = repair_values(region.system, region.read_points(points), np.isin(region.system.names, list(axes)))
        is_feasible &= region.system.are_feasible(values)
        region.write_points(points, values)
    feasible = zip(space.decode(points[is_feasible]), itertools.compress(designs, is_feasible), strict=True)
    return [solved | design for solved, design in feasible]
