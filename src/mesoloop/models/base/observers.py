"""Observers advance a simulation, sample it, and flag estimates that the box size or the run length limits."""

import math
from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Any, ClassVar

import numpy as np

from mesoloop.analysis.interface import LOST_INTERFACE_WARNING, InterfaceAnalysis, tension
from mesoloop.core.artifacts import Details, Plot
from mesoloop.core.estimate import Estimate
from mesoloop.core.time_series import DRIFT_WARNING, equilibration, mean_of
from mesoloop.engine.simulation import Record, Simulation
from mesoloop.models.base.model import Output
from mesoloop.system import System
from mesoloop.system.scene import create_scene

INTERFACE_OUTPUTS = dict.fromkeys(("tension", "layer_width", "lateral_peak", "adsorbed"), Output())
_PRESSURE_INTERVAL_STEPS = 10


class Observer:
    """A `Job` that takes one sample every `stride` time steps, and excludes the first `skip` from its estimates."""

    def __init__(self, simulation: Simulation, stride: int, skip: int) -> None:
        self.simulation = simulation
        self._stride = stride
        self._skip = skip

    def state_dict(self) -> dict[str, Any]:
        """Return the simulation's state and the samples, for a trial checkpoint."""
        return {"simulation": self.simulation.state_dict()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Restore the result of `state_dict`."""
        self.simulation.load_state_dict(state["simulation"])

    def advance(self, unit_count: int) -> None:
        """Take `unit_count` more samples."""
        for _ in range(unit_count):
            self.take_sample()

    def take_sample(self) -> None:
        """Run the simulation for `stride` time steps and record one sample."""
        raise NotImplementedError

    def compute_estimates(self) -> dict[str, Estimate]:
        """Return the estimates from the samples so far, by output name."""
        raise NotImplementedError

    def build_details(self) -> Details:
        """Return plots of the samples and a scene of the current configuration."""
        raise NotImplementedError


class Averages(Observer):
    """Time averages of functions of a snapshot, for `Simulated.observe` to return.

    Each standard error accounts for the autocorrelation of its time series.

    Args:
        simulation: The simulation to advance and sample.
        stride: Number of time steps between samples.
        skip: Minimum number of initial samples to discard. More are discarded if a series equilibrates later.
        **measures: Functions that map a `System` to a number, by output name.

    Example:
        >>> import mesoloop as ml
        >>> simulation = ml.Simulation(ml.solution({}, box=3), [ml.SoftRepulsion(25)], ml.DPD(), device="reference")
        >>> averages = ml.Averages(simulation, 2, 1, density=lambda system: len(system) / system.volume)
        >>> averages.advance(5)
        >>> print(simulation.step, round(averages.compute_estimates()["density"].value, 2))
        10 3.0
    """

    def __init__(
        self, simulation: Simulation, stride: int, skip: int, /, **measures: Callable[[System], float]
    ) -> None:
        super().__init__(simulation, stride, skip)
        self._measures = measures
        self._series: dict[str, list[float]] = {name: [] for name in measures}

    def state_dict(self) -> dict[str, Any]:
        """Return the simulation's state and the time series, for a trial checkpoint."""
        return super().state_dict() | {"_series": self._series}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Restore the result of `state_dict`."""
        super().load_state_dict(state)
        self._series = state["_series"]

    def take_sample(self) -> None:
        """Run the simulation for `stride` time steps and evaluate each measure on the new snapshot."""
        self.simulation.run(self._stride)
        system = self.simulation.system
        for name, measure in self._measures.items():
            self._series[name].append(float(measure(system)))

    def compute_estimates(self) -> dict[str, Estimate]:
        """Return the mean of each measure after equilibration, with its standard error."""
        return {name: mean_of(values, max(self._skip, equilibration(values))) for name, values in self._series.items()}

    def build_details(self) -> Details:
        """Return a plot of each time series and a scene of the current configuration."""
        system = self.simulation.system
        plots = [Plot.from_series(f"{name} through the run", name, values) for name, values in self._series.items()]
        return Details(plots, create_scene(system, system.type_names))


class InterfaceObserver(Observer):
    """Samples the interfacial tension, and passes each sampled snapshot to an `InterfaceAnalysis`."""

    type_labels: ClassVar[dict[str, str]] = {}  # Legend labels by type name.

    def __init__(
        self,
        simulation: Simulation,
        stride: int,
        skip: int,
        oil_type: str,
        polymer_types: Iterable[str],
        lateral_types: Iterable[str],
    ) -> None:
        super().__init__(simulation, stride, skip)
        system = simulation.system
        present_types = set(system.type_names)
        self._oil_type = oil_type
        self._polymer_types = present_types.intersection(polymer_types)
        self.analysis = InterfaceAnalysis(
            system, oil_type, self._polymer_types, present_types.intersection(lateral_types)
        )
        self._tensions: list[float] = []  # The mean over the time steps of each sample.

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {"analysis": self.analysis.state_dict(), "_tensions": self._tensions}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        self.analysis.load_state_dict(state["analysis"])
        self._tensions = state["_tensions"]

    def take_sample(self) -> None:
        self.add_record(self.simulation.record(self._stride, min(_PRESSURE_INTERVAL_STEPS, self._stride)))

    def add_record(self, record: Record) -> None:
        """Store one sample: the mean tension in `record`, and the analysis of the current snapshot."""
        self._tensions.append(float(np.mean(tension(record.pressure, record.box))))
        self.analysis.add(self.simulation.system)

    def compute_estimates(self) -> dict[str, Estimate]:
        estimates = self.analysis.estimates(self._skip)
        start_index = max(self.analysis.find_start_frame(self._skip), equilibration(self._tensions))
        if self.analysis.is_lost(start_index):
            return {"tension": Estimate(math.nan, warning=LOST_INTERFACE_WARNING)} | estimates
        mean_tension = mean_of(self._tensions, start_index)
        if DRIFT_WARNING in (estimates["layer_width"].warning, estimates["adsorbed"].warning):
            mean_tension = replace(mean_tension, warning="unconverged: the polymer layer has not settled")
        return {"tension": mean_tension} | estimates

    def build_details(self) -> Details:
        tension_plot = Plot.from_series("The tension through the run", "tension", self._tensions)
        plots = [*self.analysis.plots(self._skip, self.type_labels), tension_plot]
        scene = create_scene(self.simulation.system, self._polymer_types, [self._oil_type], self.type_labels)
        return Details(plots, scene)
