"""The job that selects the route to a solution's bulk micelles, and runs it."""

import math
from dataclasses import dataclass, replace
from typing import Any, Literal

from mesoloop.core.artifacts import Details
from mesoloop.core.estimate import Estimate
from mesoloop.engine.methods.moves import ChainRegrowth
from mesoloop.models.micelles.counting import BulkObserver
from mesoloop.models.micelles.exchange import find_exchange_coupling
from mesoloop.models.micelles.size_ladder import ROUND_TIME, SizeLadder
from mesoloop.models.micelles.solution import ChainSolution

type Route = Literal["auto", "counting", "free_energy"]

MAX_FREE_ENERGY_CONCENTRATION = 25  # [wt%] Above it, micelles are too crowded for a hard-sphere solution.
MAX_BOX_GROWTH = 3  # in volume
_MIN_COUNTING_COUPLING = 0.9  # Counting needs at least a third of the unimers that `find_exchange_coupling` aims at.
_MIN_COUNTING_CHAINS = 12
_ANCHOR_FACTOR = 1.03  # over the exchange coupling, so that fewer prepared micelles split
_MAX_ANCHOR_COUPLING = 0.9
_MAX_PILOT_ITERATION_TIME = 9
_MAX_MICELLE_EQUILIBRATION = 40  # [time]
_ROUND_TIME_FRACTION = 0.5  # of the duration, which the boxes with chain regrowth simulate
_MIN_ROUND_COUNT = 2
_TARGET_MICELLE_COUNT = 5  # in a box that grows
_MIN_BOX_GROWTH = 5 / 3  # so that a box of three micelles is kept


@dataclass(frozen=True)
class SamplingOptions:
    """The schedule of the direct route, from which that of the free-energy route is derived."""

    route: Route
    box: float
    can_grow_box: bool
    stride: int
    skip: int
    initial_sample_count: int
    screening_sample_count: int  # after which the size of the box is checked
    max_micelle_size: int  # [chains] It also limits the chains in a box that grows.


class MicelleJob:
    """A `Job` whose unit is one sample of the direct route."""

    def __init__(self, solution: ChainSolution, options: SamplingOptions, seed: int) -> None:
        self._solution = solution
        self._options = options
        self._seed = seed
        self._sample_time = options.stride * solution.integrator.dt
        self._completed_count = 0
        self._box = options.box
        self._anchor_coupling: float | None = None  # None selects the direct route.
        self._route: BulkObserver | SizeLadder | None = None

    def state_dict(self) -> dict[str, Any]:
        return {
            "completed_count": self._completed_count,
            "box": self._box,
            "anchor_coupling": self._anchor_coupling,
            "route": self._get_route().state_dict(),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._completed_count = state["completed_count"]
        self._box = state["box"]
        self._anchor_coupling = state["anchor_coupling"]
        self._route = self._create_route()
        self._route.load_state_dict(state["route"])

    def _get_route(self) -> BulkObserver | SizeLadder:
        if self._route is None:
            self._anchor_coupling = self._select_anchor_coupling()
            self._route = self._create_route()
        return self._route

    @property
    def _can_use_free_energy(self) -> bool:
        return self._options.route != "counting" and self._solution.concentration <= MAX_FREE_ENERGY_CONCENTRATION

    def _select_anchor_coupling(self) -> float | None:
        if not self._can_use_free_energy:
            return None
        solution, route = self._solution, self._options.route
        duration = self._options.initial_sample_count * self._sample_time
        coupling = find_exchange_coupling(solution, min(duration / 30, _MAX_PILOT_ITERATION_TIME), self._seed)
        is_box_too_dilute = self._options.can_grow_box and solution.count_chains(self._box) < _MIN_COUNTING_CHAINS
        if route == "auto" and coupling >= _MIN_COUNTING_COUPLING and not is_box_too_dilute:
            return None
        return min(_ANCHOR_FACTOR * coupling, _MAX_ANCHOR_COUPLING)

    def _create_route(self) -> BulkObserver | SizeLadder:
        solution, options = self._solution, self._options
        if self._anchor_coupling is not None:
            equilibration = min(options.skip * self._sample_time, _MAX_MICELLE_EQUILIBRATION)
            return SizeLadder(solution, self._anchor_coupling, equilibration, options.max_micelle_size, self._seed)
        system = solution.build_random_solution(self._box, self._seed)
        simulation = solution.create_simulation(system, self._seed, 1, ChainRegrowth(solution.solvent))
        return BulkObserver(simulation, options.stride, options.skip, solution)

    def advance(self, unit_count: int) -> None:
        for _ in range(unit_count):
            route = self._get_route()
            if self._completed_count == self._options.screening_sample_count and isinstance(route, BulkObserver):
                self._revise_route(route)
            self._completed_count += 1
            self._advance_route()

    def _advance_route(self) -> None:
        """Run the route until it has done the work of all completed units."""
        route = self._get_route()
        if isinstance(route, BulkObserver):
            route.advance(self._completed_count - len(route.analysis))
        else:
            round_count = int(_ROUND_TIME_FRACTION * self._completed_count * self._sample_time / ROUND_TIME + 1e-9)
            route.advance(max(round_count, _MIN_ROUND_COUNT) - route.round_count)

    def _revise_route(self, observer: BulkObserver) -> None:
        """Restart with free energies if the box has no free chain, or in a larger box if it has too few micelles."""
        estimates = observer.analysis.estimates(self._options.skip)
        chain_count = observer.analysis.chains
        max_growth = min(self._options.max_micelle_size / chain_count, MAX_BOX_GROWTH)
        growth = min(_TARGET_MICELLE_COUNT * estimates["aggregation"].value / chain_count, max_growth)
        if estimates["cmc"].bound == "upper" and self._can_use_free_energy:
            self._anchor_coupling = _MAX_ANCHOR_COUPLING
        elif growth >= _MIN_BOX_GROWTH and self._options.can_grow_box:
            self._box *= math.cbrt(growth)
        else:
            return
        self._route = self._create_route()

    def compute_estimates(self) -> dict[str, Estimate]:
        """Return the outputs with their statistical errors, which a longer run reduces."""
        return self._get_route().compute_estimates()

    def complete_estimates(self, estimates: dict[str, Estimate]) -> dict[str, Estimate]:
        """Add the systematic errors and the outputs in mM to the last result of `compute_estimates`."""
        estimates = estimates | {
            name: replace(estimates[name], error=math.hypot(error, systematic_error))
            for name, systematic_error in self._get_route().systematic_errors.items()
            if (error := estimates[name].error) is not None
        }
        return self._solution.add_millimolar_outputs(estimates)

    def build_details(self) -> Details:
        return self._get_route().build_details()
