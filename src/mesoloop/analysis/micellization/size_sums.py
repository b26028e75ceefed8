"""Sums over the aggregates in a box of identical chains, by aggregate size."""

import math
from collections.abc import Iterable, Mapping
from enum import IntEnum

import numpy as np
from scipy.spatial import cKDTree

from mesoloop.analysis.aggregates import AggregateFinder
from mesoloop.analysis.micellization.shapes import SHAPE_ROW_COUNT, sum_shapes_by_size
from mesoloop.system.system import FloatArray, IntArray, System

_PROBE_BEAD_COUNT = 1500  # in the probe chains of one frame


class Row(IntEnum):
    """The rows of a table of sums. Column k is for the aggregates of k + 1 chains."""

    COUNT = 0
    PAIR_COUNT = 1  # pairs of an aggregate and a unimer
    MEASURED_COUNT = 2  # aggregates in the next two rows
    EXCESS_ENERGY = 3  # [kT]
    EXCLUDED_VOLUME = 4  # in which a unimer would touch or overlap the aggregate
    SHAPES = 5  # the first row of `sum_shapes_by_size`


class AggregateSampler:
    """Adds the aggregates of frames to tables of sums.

    Args:
        topology: A system whose first beads are the chains, one after another.
        core: The bead types that make contacts.
        distance: The maximum distance between two core beads in contact [length].
        contacts: The minimum number of contacts that joins two chains.
        excess_repulsions: For each pair of types, the soft repulsion minus the solvent's own [kT]. Its cutoff is 1.
    """

    def __init__(
        self,
        topology: System,
        core: Iterable[str],
        distance: float,
        contacts: int,
        excess_repulsions: Mapping[tuple[str, str], float],
    ) -> None:
        core_types = list(core)
        self._finder = AggregateFinder(topology, core_types, distance, contacts)
        self._contact_distance = distance
        self._chain_count = self._finder.chains
        self._chain_length = self._finder.bead_count // self._chain_count
        self._is_core = topology.select(core_types)[: self._finder.bead_count]
        type_names, self._type_ids = np.unique(topology.types, return_inverse=True)
        repulsions = {frozenset(pair): repulsion for pair, repulsion in excess_repulsions.items()}
        self._excess_repulsions = np.array(
            [[repulsions[frozenset((first, second))] for first in type_names] for second in type_names]
        )

    def allocate_table(self) -> FloatArray:
        return np.zeros((Row.SHAPES + SHAPE_ROW_COUNT, self._chain_count))

    def add_counts(self, table: FloatArray, frame: System) -> None:
        """Add to the rows COUNT and PAIR_COUNT."""
        counts = self._sum_by_size(np.bincount(self._finder.label_chains(frame)))
        table[Row.COUNT] += counts
        table[Row.PAIR_COUNT] += counts * counts[0]
        table[Row.PAIR_COUNT, 0] -= counts[0]

    def add_measurements(self, table: FloatArray, frame: System, rng: np.random.Generator) -> None:
        """Add to the rows from MEASURED_COUNT on. `rng` draws the positions of the probe chains."""
        labels = self._finder.label_chains(frame)
        aggregates = self._finder(frame)
        sizes = aggregates.sizes
        chain_tree = _build_tree(frame.positions[: self._finder.bead_count], frame.box)
        energies = np.bincount(labels, self._compute_chain_energies(frame, chain_tree))
        table[Row.MEASURED_COUNT] += self._sum_by_size(sizes)
        table[Row.EXCESS_ENERGY] += self._sum_by_size(sizes, energies)
        table[Row.EXCLUDED_VOLUME] += self._sum_by_size(sizes, self._probe_volumes(frame, chain_tree, labels, rng))
        table[Row.SHAPES :] += sum_shapes_by_size(aggregates, self._chain_count)

    def _sum_by_size(self, sizes: IntArray, values: FloatArray | None = None) -> FloatArray:
        return np.bincount(sizes - 1, values, self._chain_count).astype(float)

    def _compute_chain_energies(self, frame: System, chain_tree: cKDTree) -> FloatArray:
        """Return each chain's energy in the excess repulsions. Two chains share the energy between them equally."""
        pairs = chain_tree.sparse_distance_matrix(_build_tree(frame.positions, frame.box), 1, output_type="ndarray")
        beads, others = pairs["i"], pairs["j"]
        shares = np.where(others < self._finder.bead_count, 0.5, 1) * (beads != others)
        repulsions = self._excess_repulsions[self._type_ids[beads], self._type_ids[others]]
        energies = shares * repulsions * (1 - pairs["v"]) ** 2 / 2
        return np.bincount(beads // self._chain_length, energies, self._chain_count)

    def _probe_volumes(
        self, frame: System, chain_tree: cKDTree, labels: IntArray, rng: np.random.Generator
    ) -> FloatArray:
        """Return each aggregate's excluded volume, from copies of the frame's chains at random positions."""
        probe_count = max(_PROBE_BEAD_COUNT // self._chain_length, 1)
        conformations = chain_tree.data.reshape(self._chain_count, self._chain_length, 3)
        probes = conformations[rng.integers(self._chain_count, size=probe_count)]
        probe_tree = _build_tree((probes + rng.random((probe_count, 1, 3)) * frame.box).reshape(-1, 3), frame.box)
        bead_radius = (3 * frame.volume / (4 * math.pi * len(frame))) ** (1 / 3)
        max_distance = max(self._contact_distance, bead_radius)
        pairs = probe_tree.sparse_distance_matrix(chain_tree, max_distance, output_type="ndarray")
        is_core_pair = self._is_core[pairs["i"] % self._chain_length] & self._is_core[pairs["j"]]
        pairs = pairs[pairs["v"] < np.where(is_core_pair, self._contact_distance, bead_radius)]
        is_blocked = np.zeros((probe_count, labels.max() + 1), bool)
        is_blocked[pairs["i"] // self._chain_length, labels[pairs["j"] // self._chain_length]] = True
        return is_blocked.mean(axis=0) * frame.volume


def _build_tree(positions: FloatArray, box: FloatArray) -> cKDTree:
    # The remainder of a tiny negative number rounds to the box length, which the second remainder maps to 0.
    return cKDTree(positions % box % box, boxsize=box, balanced_tree=False, compact_nodes=False)
