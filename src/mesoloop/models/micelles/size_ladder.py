"""The free-energy route: boxes with one prepared micelle each, of doubling size, at several couplings."""

import math
from typing import Any

import numpy as np

from mesoloop.analysis.micellization.estimates import MODEL_ERRORS, BulkSolution, estimate_bulk_outputs, solve_bulk
from mesoloop.analysis.micellization.free_energy import AggregateCurves, BoxSums, fit_aggregate_curves
from mesoloop.core.artifacts import Details
from mesoloop.core.estimate import Estimate
from mesoloop.models.micelles.solution import ChainSolution
from mesoloop.system.scene import create_scene
from mesoloop.system.system import FloatArray, System

ROUND_TIME = 6  # of a box with chain regrowth
_BLOCKS_PER_MEASUREMENT = 4
_FRAME_TIME = 2  # of a box without it
# By coupling, in proportion to the weights of Simpson's rule. One chain has the noisiest energy and the smallest box.
_FRAME_COUNTS = (None, 3, 1)
_UNIMER_FRAME_COUNTS = (3, 9, 3)
_INITIAL_SIZES = (1, 4, 8, 16, 32)
_ROUNDS_PER_SIZE_CHECK = 6
_MAX_SPHERE_ANISOTROPY = 0.04
_BARRIER_SIZE_FACTOR = 2.2  # of the aggregation number
_MAX_UNCOVERED_FRACTION = 0.15  # of the chains, in aggregates larger than the largest box


class _Box:
    """One simulation, and a table of sums for each round. A round measures `frame_count` frames."""

    def __init__(
        self, solution: ChainSolution, system: System, seed: int, coupling: float, frame_count: int | None
    ) -> None:
        """With `frame_count` None, the box uses chain regrowth and counts its aggregates."""
        self._seed = seed
        self._solution = solution
        self._sampler = solution.create_sampler(system, coupling)
        self._frame_count = frame_count
        self._move = solution.create_micelle_box_move()
        self.simulation = solution.create_simulation(system, seed, coupling, None if frame_count else self._move)
        self._volume = system.volume
        self.tables: list[FloatArray] = []

    def run_duration(self, duration: float) -> None:
        self.simulation.run(self._solution.count_steps(duration))

    def run_round(self) -> None:
        table = self._sampler.allocate_table()
        rng = np.random.default_rng([self._seed, len(self.tables)])
        if self._frame_count:
            for _ in range(self._frame_count):
                self.run_duration(_FRAME_TIME)
                self._sampler.add_measurements(table, self.simulation.system, rng)
        else:
            for block in range(max(self._solution.count_steps(ROUND_TIME) // self._move.interval, 1)):
                self.simulation.run(self._move.interval)
                frame = self.simulation.system
                self._sampler.add_counts(table, frame)
                if block % _BLOCKS_PER_MEASUREMENT == 0:
                    self._sampler.add_measurements(table, frame, rng)
        self.tables.append(table)

    def compute_sums(self, round_weights: FloatArray) -> BoxSums:
        return BoxSums(np.tensordot(round_weights, self.tables, 1), self._volume)


class SizeLadder:
    """A `Job` whose unit is one round of every box. It adds larger boxes until they cover the size distribution.

    Args:
        solution: The chains and their concentration.
        anchor_coupling: The coupling, under 1, at which chain regrowth exchanges chains quickly.
        equilibration: The time for which a prepared micelle relaxes before it is sampled [time].
        max_size: The largest number of chains in one box.
        seed: The seed of all boxes.
    """

    def __init__(
        self, solution: ChainSolution, anchor_coupling: float, equilibration: float, max_size: int, seed: int
    ) -> None:
        self._solution = solution
        self._couplings = [anchor_coupling, math.sqrt(anchor_coupling), 1]
        self._equilibration = equilibration
        self._max_size = max_size
        self._seed = seed
        self._boxes_by_size: dict[int, dict[int, _Box]] = {}  # and by index in `_couplings`
        self.round_count = 0
        self.systematic_errors: dict[str, float] = {}  # of the last `compute_estimates`, whose errors exclude them

    def state_dict(self) -> dict[str, Any]:
        box_states = [
            {"size": size, "coupling_index": index, "simulation": box.simulation.state_dict(), "tables": box.tables}
            for size, boxes in self._boxes_by_size.items()
            for index, box in boxes.items()
        ]
        return {"round_count": self.round_count, "boxes": box_states}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.round_count = state["round_count"]
        self._boxes_by_size = {}
        for box_state in state["boxes"]:
            size = box_state["size"]
            box = self._add_box(self._solution.build_micelle(size, self._seed), size, box_state["coupling_index"])
            box.simulation.load_state_dict(box_state["simulation"])
            box.tables = list(box_state["tables"])

    def _add_box(self, system: System, size: int, coupling_index: int) -> _Box:
        seed = int(np.random.SeedSequence(self._seed, spawn_key=(size, coupling_index)).generate_state(1)[0])
        frame_count = (_UNIMER_FRAME_COUNTS if size == 1 else _FRAME_COUNTS)[coupling_index]
        box = _Box(self._solution, system, seed, self._couplings[coupling_index], frame_count)
        self._boxes_by_size.setdefault(size, {})[coupling_index] = box
        return box

    def _add_size(self, size: int, needs_anchor: bool = True) -> None:
        """Relax a prepared micelle at the strongest coupling, and derive each weaker box from the previous one."""
        system = self._solution.build_micelle(size, self._seed)
        equilibration = self._equilibration
        for coupling_index in reversed(range(0 if needs_anchor else 1, len(self._couplings))):
            box = self._add_box(system, size, coupling_index)
            box.run_duration(equilibration)
            system = box.simulation.system
            equilibration = self._equilibration / 2
            for _ in range(self.round_count):
                box.run_round()

    def advance(self, unit_count: int) -> None:
        for size in _INITIAL_SIZES:
            if size not in self._boxes_by_size:
                self._add_size(size)
        for _ in range(unit_count):
            for boxes in self._boxes_by_size.values():
                for box in boxes.values():
                    box.run_round()
            self.round_count += 1
            if self.round_count % _ROUNDS_PER_SIZE_CHECK == 0:
                self._cover_distribution()

    def _cover_distribution(self) -> None:
        weights = np.ones(self.round_count)
        while 2 * (largest_size := max(self._boxes_by_size)) <= self._max_size:
            bulk = self._solve_bulk()
            is_spanning = bulk.curves.max_finite_size <= largest_size / 2
            is_covered = bulk.weight_fractions[largest_size:].sum() <= _MAX_UNCOVERED_FRACTION
            # A barrier at the first elongated sizes can hide rods or discs that are more stable than the spheres.
            is_elongated = bulk.curves.shapes["anisotropy"][largest_size - 1] > _MAX_SPHERE_ANISOTROPY
            is_past_barrier = largest_size > _BARRIER_SIZE_FACTOR * (bulk.weight_fractions @ bulk.sizes)
            if is_spanning or (is_covered and (is_past_barrier or not is_elongated)):
                return
            # If a micelle splits at the anchor coupling, a larger one would only repeat its pieces.
            self._add_size(2 * largest_size, needs_anchor=not self._compute_sums(0, weights)[-1].is_split)

    def _compute_sums(self, coupling_index: int, round_weights: FloatArray) -> list[BoxSums]:
        boxes = [boxes.get(coupling_index) for boxes in self._boxes_by_size.values()]
        return [box.compute_sums(round_weights) for box in boxes if box]

    def _fit_curves(self, round_weights: FloatArray) -> AggregateCurves:
        boxes_by_coupling = [self._compute_sums(index, round_weights) for index in range(len(self._couplings))]
        return fit_aggregate_curves(self._couplings, boxes_by_coupling)

    def _solve_bulk(self) -> BulkSolution:
        curves = self._fit_curves(np.ones(self.round_count))
        return solve_bulk(curves, self._solution.chain_density, self._solution.concentration)

    def compute_estimates(self) -> dict[str, Estimate]:
        solution = self._solution
        estimates = estimate_bulk_outputs(
            self._fit_curves, self.round_count, solution.chain_density, solution.concentration
        )
        estimates["rg"] *= self._solution.length_unit
        self.systematic_errors = {name: error * estimates[name].value for name, error in MODEL_ERRORS.items()}
        return estimates

    def build_details(self) -> Details:
        bulk = self._solve_bulk()
        aggregation = bulk.compute_outputs()["aggregation"]
        typical_size = min(self._boxes_by_size, key=lambda size: abs(math.log(size / aggregation)))
        system = self._boxes_by_size[typical_size][len(self._couplings) - 1].simulation.system
        return Details(bulk.create_plots(), create_scene(system, set(self._solution.molecule.types)))
