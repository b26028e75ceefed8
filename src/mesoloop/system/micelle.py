"""The builder of one spherical micelle in solvent."""

import math

import numpy as np
from numpy.typing import NDArray
from scipy.sparse import csr_array
from scipy.sparse.csgraph import dijkstra

from mesoloop.system.builders import assemble_system
from mesoloop.system.molecule import Molecule, sample_conformations
from mesoloop.system.system import FloatArray, System

_MAX_CORE_STRETCH = 0.9  # radial extent of a core bond, as a fraction of the bond length
_CORONA_STRETCH = 0.5
_GOLDEN_ANGLE = math.pi * (3 - math.sqrt(5))


def compute_core_radius(core_bead_count: float, density: float) -> float:
    """Return the radius of a dry sphere of `core_bead_count` beads [length]."""
    return float((3 * core_bead_count / (4 * math.pi * density)) ** (1 / 3))


def compute_junction_distances(molecule: Molecule, is_core: NDArray[np.bool_]) -> FloatArray:
    """Return each bead's distance, in bonds, from the nearest core-corona bond's midpoint; negative in the core."""
    if is_core.all():
        return -np.arange(len(molecule), dtype=float)
    children = np.arange(1, len(molecule))
    graph = csr_array((np.ones(len(children)), (children, molecule.parents[1:])), shape=(len(molecule),) * 2)
    core_distances = dijkstra(graph, directed=False, indices=np.flatnonzero(is_core), min_only=True)
    corona_distances = dijkstra(graph, directed=False, indices=np.flatnonzero(~is_core), min_only=True)
    return np.where(is_core, 0.5 - corona_distances, core_distances - 0.5)


def build_micelle(
    molecule: Molecule,
    chain_count: int,
    is_core: NDArray[np.bool_],
    side: float,
    *,
    solvent: str,
    density: float,
    bond_length: float,
    rng: np.random.Generator,
) -> System:
    """Return a cubic box with `chain_count` chains, whose core beads fill a sphere that the other beads surround."""
    core_radius = compute_core_radius(chain_count * int(is_core.sum()), density)
    junction_distances = compute_junction_distances(molecule, is_core)

    heights = np.linspace(-1, 1, 2 * chain_count + 1)[1::2]
    angles = _GOLDEN_ANGLE * np.arange(chain_count)
    widths = np.sqrt(1 - heights**2)
    directions = np.column_stack([widths * np.cos(angles), widths * np.sin(angles), heights])[:, None]

    # The chains reach to different depths, or they would crowd the center.
    max_core_step = min(_MAX_CORE_STRETCH * bond_length, core_radius / max(-junction_distances.min(), 1))
    core_steps = max_core_step * rng.uniform(0.15, 1, (chain_count, 1))
    radii = core_radius + junction_distances * np.where(is_core, core_steps, _CORONA_STRETCH * bond_length)
    offsets = sample_conformations(molecule, np.zeros((chain_count, 3)), bond_length, rng)
    offsets -= offsets[:, is_core].mean(axis=1, keepdims=True)
    tangential_offsets = offsets - directions * (offsets * directions).sum(axis=2, keepdims=True)
    chain_positions = directions * radii[:, :, None] + 0.8 * tangential_offsets

    solvent_count = round(density * side**3) - chain_count * len(molecule)
    solvent_positions = np.empty((0, 3))
    while len(solvent_positions) < solvent_count:
        candidates = rng.uniform(-side / 2, side / 2, (solvent_count, 3))
        is_outside = np.linalg.norm(candidates, axis=1) > core_radius
        solvent_positions = np.concatenate([solvent_positions, candidates[is_outside]])[:solvent_count]

    components = [(molecule, np.zeros((chain_count, 3))), (Molecule.linear([solvent]), solvent_positions)]
    topology = assemble_system(np.full(3, side), components, bond_length, rng)
    positions = np.concatenate([chain_positions.reshape(-1, 3), solvent_positions]) + side / 2
    return System(side, positions, topology.types, molecules=topology.molecules, bonds=topology.bonds)
