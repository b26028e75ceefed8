"""Cluster analysis of one frame: which chains are in contact, and the size and shape of each aggregate."""

import math
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from scipy.sparse import csr_array
from scipy.sparse.csgraph import breadth_first_order, connected_components
from scipy.spatial import cKDTree

from mesoloop.core.display import render_html_table
from mesoloop.core.errors import InputError, require_integer, require_number
from mesoloop.system.system import FloatArray, IntArray, System

MAX_CONTACTS = 200_000_000
_MAX_DISPLAYED_AGGREGATES = 10


@dataclass(frozen=True, repr=False)
class Aggregates:
    """The aggregates of one frame, unimers included. Each array has an entry for each of the K aggregates."""

    sizes: IntArray  # number of chains
    masses: FloatArray
    spanning: NDArray[np.bool_]  # connected to its own periodic image, so it has no radius or shape
    moments: FloatArray  # (K, 3) ascending eigenvalues of the mass-weighted gyration tensor; NaN if spanning
    total_mass: float  # of the whole system, solvent included

    def __repr__(self) -> str:
        return (
            f"<Aggregates count={len(self.sizes)}, unimers={np.sum(self.sizes == 1)}, "
            f"max_size={self.sizes.max()}, spanning={self.spanning.sum()}>"
        )

    def _repr_html_(self) -> str:
        indices = np.argsort(-self.sizes, kind="stable")[:_MAX_DISPLAYED_AGGREGATES]
        measures = np.column_stack([self.masses, self.rg, self.asphericity, self.acylindricity, self.anisotropy])
        rows = [
            [index, self.sizes[index], *(f"{value:.4g}" for value in measures[index]), self.spanning[index]]
            for index in indices
        ]
        header = "index", "size", "mass", "rg", "asphericity", "acylindricity", "anisotropy", "spanning"
        return render_html_table(header, rows, f"The {len(rows)} largest of {len(self.sizes)} aggregates")

    @property
    def rg(self) -> FloatArray:
        """The radius of gyration [length]."""
        return np.sqrt(self.moments.sum(axis=1))

    @property
    def asphericity(self) -> FloatArray:
        """The asphericity divided by Rg^2: 0 for a sphere, 1 for a rod."""
        return self._normalize_by_rg_squared(self.moments @ [-0.5, -0.5, 1])

    @property
    def acylindricity(self) -> FloatArray:
        """The acylindricity divided by Rg^2: 0 for a sphere or a rod, 1/2 for a disc."""
        return self._normalize_by_rg_squared(self.moments @ [-1, 1, 0])

    @property
    def anisotropy(self) -> FloatArray:
        """The relative shape anisotropy: 0 for a sphere, 1/4 for a disc, 1 for a rod."""
        return self.asphericity**2 + 0.75 * self.acylindricity**2

    def _normalize_by_rg_squared(self, squared_length: FloatArray) -> FloatArray:
        return squared_length / np.maximum(self.moments.sum(axis=1), 1e-300)


@dataclass(frozen=True)
class FrameAnalysis:
    """The aggregates of one frame, and the data to test them against random placement of the chains."""

    aggregates: Aggregates
    single_chains: Aggregates  # each chain as an aggregate of size 1
    contact_ratio: float  # interchain core contacts, divided by their expected number under random placement
    null_variance: float  # the variance of `contact_ratio` under random placement


def find_chains(topology: System) -> tuple[IntArray, IntArray]:
    """Return the (M, 2) links between beads and each bead's chain index. Without bonds, a molecule is a chain."""
    links = topology.bonds if len(topology.bonds) else _link_consecutive_beads(topology.molecules)
    return links, _label_components(links, len(topology))


class AggregateFinder:
    """Finds the aggregates of chains in a frame, with their sizes, radii of gyration and shapes.

    Call the finder with a frame to get its `Aggregates`. A chain is a bonded group that contains a core bead. In a
    system without bonds it is a molecule, whose beads are assumed to be consecutive. Radii and shapes include all
    beads of a chain.

    Args:
        topology: A system with the bead types, masses, and bonds or molecule numbers of the frames.
        core: The bead types that make contacts.
        distance: The maximum distance between two core beads in contact [length].
        contacts: The minimum number of contacts that joins two chains.

    Attributes:
        chains: The number of chains.
        bead_count: The number of beads in the chains.

    Raises:
        InputError: `core` is empty or has an unknown type, `distance` exceeds half the box, or a number is invalid.

    Example:
        >>> frame = System(10, [[1, 1, 1], [1.8, 1, 1], [6, 6, 6]], "B")
        >>> AggregateFinder(frame, core="B")(frame).sizes.tolist()
        [2, 1]
    """

    def __init__(self, topology: System, core: Iterable[str] | str, distance: float = 1.0, contacts: int = 1) -> None:
        self._distance = require_number("The contact distance", distance, above=0)
        self._min_contacts = require_integer("The number of contacts", contacts, at_least=1)
        if 2 * distance > topology.box.min():
            raise InputError(f"The contact distance {distance:g} is more than half of the box {topology.box.tolist()}.")
        is_core = topology.select(core)
        if not is_core.any():
            raise InputError("core selects no beads. Name at least one bead type.")
        links, group_of_bead = find_chains(topology)
        is_in_chain = np.isin(group_of_bead, group_of_bead[is_core])

        self._beads = np.flatnonzero(is_in_chain)
        self._chain_of_bead = np.unique(group_of_bead[is_in_chain], return_inverse=True)[1]
        self._links = np.searchsorted(self._beads, links[is_in_chain[links[:, 0]]])
        self._parents_in_chain = _build_spanning_forest(self._links, self._chain_of_bead)
        self._core_beads = np.flatnonzero(is_core[is_in_chain])
        self._masses = topology.masses[is_in_chain]
        self._total_mass = float(topology.masses.sum()) + topology.omitted_mass
        self.chains = int(self._chain_of_bead.max()) + 1
        self.bead_count = len(self._beads)
        core_counts = np.bincount(self._chain_of_bead[self._core_beads])
        self._interchain_pair_count = float(core_counts.sum() ** 2 - core_counts @ core_counts) / 2

    def __repr__(self) -> str:
        return f"<AggregateFinder chains={self.chains}, distance={self._distance:g}, contacts={self._min_contacts}>"

    def __call__(self, frame: System) -> Aggregates:
        """Return the `sizes`, `masses`, `rg`, shapes and `spanning` flags of the aggregates in `frame`."""
        positions, box = self._wrap_chain_beads(frame)
        return self._measure_aggregates(positions, box, self._find_binding_contacts(positions, box)[0])

    def label_chains(self, frame: System) -> IntArray:
        """Return the index of each chain's aggregate in `frame`, in the order of `Aggregates`."""
        binding_contacts, _ = self._find_binding_contacts(*self._wrap_chain_beads(frame))
        return _label_components(self._chain_of_bead[binding_contacts], self.chains)

    def analyze_frame(self, frame: System) -> FrameAnalysis:
        """Return the aggregates in `frame`, with its contact statistics and the shapes of its single chains."""
        positions, box = self._wrap_chain_beads(frame)
        binding_contacts, contact_counts = self._find_binding_contacts(positions, box)
        aggregates = self._measure_aggregates(positions, box, binding_contacts)
        single_chains = self._measure_groups(
            positions, box, np.arange(self.chains), self._links, self._parents_in_chain
        )

        contact_probability = 4 / 3 * math.pi * self._distance**3 / frame.volume
        expected_count = max(self._interchain_pair_count, 1) * contact_probability
        # Two chains that meet make several contacts, so the count has a compound Poisson distribution.
        contact_count = int(contact_counts.sum())
        dispersion = float(contact_counts @ contact_counts) / contact_count if contact_count else 1
        return FrameAnalysis(aggregates, single_chains, contact_count / expected_count, dispersion / expected_count)

    def _wrap_chain_beads(self, frame: System) -> tuple[FloatArray, FloatArray]:
        """Return the positions of the chains' beads, and the periodic box that they are wrapped into."""
        box = frame.box * [3 if axis in frame.open_axes else 1 for axis in "xyz"]  # keeps images out of range
        return (frame.positions[self._beads] - frame.origin) % box, box

    def _find_binding_contacts(self, positions: FloatArray, box: FloatArray) -> tuple[IntArray, IntArray]:
        """Return the (K, 2) contacts that join two chains, and the contact count of each touching pair of chains."""
        contacts = self._find_interchain_contacts(positions, box)
        chain_pair_codes = np.sort(self._chain_of_bead[contacts], axis=1) @ [self.chains, 1]
        _, chain_pair_index, contact_counts = np.unique(chain_pair_codes, return_inverse=True, return_counts=True)
        return contacts[contact_counts[chain_pair_index] >= self._min_contacts], contact_counts

    def _measure_aggregates(self, positions: FloatArray, box: FloatArray, binding_contacts: IntArray) -> Aggregates:
        aggregate_of_chain = _label_components(self._chain_of_bead[binding_contacts], self.chains)
        edges = np.concatenate([self._links, binding_contacts])
        parents = _build_spanning_forest(edges, aggregate_of_chain[self._chain_of_bead])
        return self._measure_groups(positions, box, aggregate_of_chain, edges, parents)

    def _find_interchain_contacts(self, positions: FloatArray, box: FloatArray) -> IntArray:
        """Return the (K, 2) pairs of core beads of different chains that are within the contact distance."""
        if len(self._core_beads) ** 2 * 2.1 * self._distance**3 / box.prod() > MAX_CONTACTS:
            raise InputError(f"A contact distance of {self._distance:g} gives over {MAX_CONTACTS:,} contacts.")
        tree = cKDTree(positions[self._core_beads], boxsize=box, balanced_tree=False)
        pairs = self._core_beads[tree.query_pairs(self._distance, output_type="ndarray")]
        return pairs[self._chain_of_bead[pairs[:, 0]] != self._chain_of_bead[pairs[:, 1]]]

    def _measure_groups(
        self, positions: FloatArray, box: FloatArray, group_of_chain: IntArray, edges: IntArray, parents: IntArray
    ) -> Aggregates:
        """Measure groups of chains. `edges` connect each group's beads, and `parents` is their spanning forest."""
        group_of_bead = group_of_chain[self._chain_of_bead]
        sizes = np.bincount(group_of_chain)
        unwrapped = _unwrap_positions(positions, box, parents)
        # An edge outside the forest that is still longer than half the box closes a cycle around the box.
        crosses_box = (np.abs(unwrapped[edges[:, 0]] - unwrapped[edges[:, 1]]) > 0.5000001 * box).any(axis=1)
        is_spanning = np.bincount(group_of_bead[edges[crosses_box, 0]], minlength=len(sizes)) > 0

        weights = csr_array((self._masses, (group_of_bead, np.arange(len(group_of_bead)))))
        masses = weights.sum(axis=1)
        offsets = unwrapped - (weights @ unwrapped / masses[:, None])[group_of_bead]
        tensors = weights @ (offsets[:, :, None] * offsets[:, None, :]).reshape(-1, 9) / masses[:, None]
        moments = np.maximum(np.linalg.eigvalsh(tensors.reshape(-1, 3, 3)), 0)
        moments[is_spanning] = np.nan
        return Aggregates(sizes, masses, is_spanning, moments, self._total_mass)


def _link_consecutive_beads(molecules: IntArray) -> IntArray:
    order = np.argsort(molecules, kind="stable")
    pairs = np.column_stack([order[:-1], order[1:]])
    return pairs[(molecules[pairs[:, 0]] == molecules[pairs[:, 1]]) & (molecules[pairs[:, 0]] != 0)]


def _build_graph(edges: IntArray, node_count: int) -> csr_array:
    return csr_array((np.ones(len(edges)), (edges[:, 0], edges[:, 1])), shape=(node_count, node_count))


def _label_components(edges: IntArray, node_count: int) -> IntArray:
    return connected_components(_build_graph(edges, node_count), directed=False)[1]


def _build_spanning_forest(edges: IntArray, component_of_node: IntArray) -> IntArray:
    """Return each node's parent. The root of each component is its own parent."""
    node_count = len(component_of_node)
    roots = np.unique(component_of_node, return_index=True)[1]
    virtual_root_edges = np.column_stack([np.full(len(roots), node_count), roots])
    graph = _build_graph(np.concatenate([edges, virtual_root_edges]), node_count + 1)
    parents = breadth_first_order(graph, node_count, directed=False)[1][:node_count]
    parents[roots] = roots
    return parents


def _unwrap_positions(positions: FloatArray, box: FloatArray, parents: IntArray) -> FloatArray:
    """Move each bead to the periodic image nearest to its unwrapped parent."""
    shifts = np.rint((positions[parents] - positions) / box)
    while (parents != parents[parents]).any():  # pointer doubling sums the shifts up to the root
        shifts = shifts + shifts[parents]
        parents = parents[parents]
    return positions + shifts * box
