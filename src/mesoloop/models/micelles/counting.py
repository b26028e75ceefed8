"""The direct route: count the aggregates in a box of solution, and correct for its finite number of chains."""

from typing import Any

import numpy as np

from mesoloop.analysis.micelles import MicelleAnalysis, bound_sizes
from mesoloop.analysis.micellization.finite_size import correct_finite_size
from mesoloop.analysis.micellization.shapes import sum_shapes_by_size
from mesoloop.analysis.micellization.splines import pad_sizes
from mesoloop.core.artifacts import Details
from mesoloop.core.estimate import Estimate
from mesoloop.engine.simulation import Simulation
from mesoloop.models.base.observers import Observer
from mesoloop.models.micelles.solution import ChainSolution
from mesoloop.system.scene import create_scene
from mesoloop.system.system import FloatArray

MAX_AGGREGATE_FRACTION = 0.7  # Of all chains. A larger aggregate would have grown further in a larger box.


class MicelleObserver(Observer):
    """Passes each sampled snapshot to a `MicelleAnalysis`. Its estimates are those of the box, without correction."""

    def __init__(self, simulation: Simulation, stride: int, skip: int, solution: ChainSolution) -> None:
        super().__init__(simulation, stride, skip)
        self.analysis = MicelleAnalysis(
            simulation.system, solution.core_types, solution.contact_distance, solution.contacts, solution.length_unit
        )
        self._solution = solution

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {"analysis": self.analysis.state_dict()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        self.analysis.load_state_dict(state["analysis"])

    def take_sample(self) -> None:
        self.simulation.run(self._stride)
        self.analysis.add(self.simulation.system)

    def compute_estimates(self) -> dict[str, Estimate]:
        return self._solution.add_millimolar_outputs(self._compute_box_estimates())

    def _compute_box_estimates(self) -> dict[str, Estimate]:
        if not self.analysis.has_contact_statistics:  # A completed run was restored from a checkpoint without them.
            self.take_sample()
        estimates = self.analysis.estimates(self._skip)
        if estimates["aggregation"].value > MAX_AGGREGATE_FRACTION * self.analysis.chains:
            return bound_sizes(estimates, "one micelle holds most of the chains, so the box limits its size")
        return estimates

    def build_details(self) -> Details:
        system = self.simulation.system
        bonded_types = np.unique(system.types[system.bonds]).tolist()
        return Details(self.analysis.plots(self._skip), create_scene(system, bonded_types))


class BulkObserver(MicelleObserver):
    """A `MicelleObserver` whose estimates are for the bulk solution.

    Attributes:
        systematic_errors: Those of the last `compute_estimates`, by output name. Its errors exclude them.
    """

    def __init__(self, simulation: Simulation, stride: int, skip: int, solution: ChainSolution) -> None:
        super().__init__(simulation, stride, skip, solution)
        self._shape_tables: list[FloatArray] = []
        self.systematic_errors: dict[str, float] = {}

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {"shape_tables": self._shape_tables}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        self._shape_tables = list(state["shape_tables"])

    def take_sample(self) -> None:
        self.simulation.run(self._stride)
        aggregates = self.analysis.add(self.simulation.system)
        self._shape_tables.append(sum_shapes_by_size(aggregates, int(aggregates.sizes.max())))

    def compute_estimates(self) -> dict[str, Estimate]:
        estimates = self._compute_box_estimates()
        self.systematic_errors = {}
        # Without micelles or without exchange, the counts are not an equilibrium distribution of micelles.
        if estimates["aggregation"].value == 1 or estimates["aggregation"].bound or estimates["cmc"].bound == "upper":
            return estimates
        start = self.analysis.find_start_frame(self._skip)
        counts = self.analysis.get_counts(start)
        shape_tables = np.array([pad_sizes(table, counts.shape[1]) for table in self._shape_tables[start:]])
        shape_tables[:, 1] *= self._solution.length_unit
        system = self.simulation.system
        concentration = 100 * self.analysis.chains * len(self._solution.molecule) / len(system)
        estimates, self.systematic_errors = correct_finite_size(estimates, counts, shape_tables, concentration)
        return estimates
