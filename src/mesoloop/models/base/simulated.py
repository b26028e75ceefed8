"""The base class of models that run one `Simulation`: fidelity presets, the sampling schedule and the time estimate."""

import time
from abc import abstractmethod
from collections.abc import Callable
from typing import Any, ClassVar, Self

from pydantic import Field, PositiveFloat, PositiveInt, model_validator

from mesoloop.core.errors import InputError
from mesoloop.engine.setup import SimulationSetup
from mesoloop.engine.simulation import Simulation
from mesoloop.models.base.observers import Observer
from mesoloop.models.base.resumable import ResumableModel, RunSchedule
from mesoloop.system.system import MAX_BEADS

MAX_SAMPLES = 10_000_000
_MAX_STEPS = 1e12
_MIN_SAMPLES = 20  # In a short run, the sample interval is reduced to give about this many.
_MIN_PRODUCTION_SAMPLES = 4
_MIN_TIMING_SECONDS = 0.15
_ANALYSIS_TIME_FACTOR = 1.05
# `precision` applies to these outputs if the model declares any of them, and otherwise to all outputs.
_PRECISION_OUTPUTS = "cmc", "rg", "aggregation", "tension"


class Simulated(ResumableModel):
    """Base class of models that run one `Simulation` and average observables over it.

    A subclass implements `beads`, `start` and `observe`. It inherits checkpoints, the extension of a run to
    `precision`, the estimate of the wall time, and plots in the report. The first four settings need a value, from
    the subclass's defaults, from `presets` or from the caller. Times are in the simulation's units.

    Args:
        dt: Time step [time].
        duration: Total simulated time, including the equilibration [time].
        equilibration: Minimum initial time that is excluded from the averages [time].
        sample_interval: Time between samples [time]. It is limited to `duration` / 20.
        precision: Target relative standard error. If it is set, the run continues past `duration` to reach it.
        max_minutes: Wall-time limit, in minutes, for extending a run to `precision`.
        fidelity: The key in `presets`: "quick", "standard" or "paper".
        checkpoint_seconds: Minimum wall time between two checkpoints, in seconds.
        threads: Number of CPU threads, for `start` to pass to the simulation.
        device: "cpu" or "cuda", for `start` to pass to the simulation.

    Attributes:
        presets: Default settings by fidelity. An explicit setting overrides them.

    Example:
        >>> import mesoloop as ml
        >>> class Fluid(ml.Simulated):
        ...     @property
        ...     def beads(self):
        ...         return 81
        ...
        ...     def start(self, seed):
        ...         system = ml.solution({}, box=3, seed=seed)
        ...         return ml.Simulation(system, [ml.SoftRepulsion(25)], ml.DPD(self.dt), seed, device="reference")
        ...
        ...     def observe(self, simulation, seed):
        ...         return ml.Averages(simulation, *self.schedule, density=lambda system: len(system) / system.volume)
        >>> model = Fluid(dt=0.02, duration=0.2, equilibration=0, sample_interval=0.02)
        >>> print(round(model.simulate(seed=1)["density"].value, 2))
        3.0
    """

    presets: ClassVar[dict[str, dict[str, Any]]] = {}

    dt: PositiveFloat
    duration: PositiveFloat
    equilibration: float = Field(ge=0)
    sample_interval: PositiveFloat
    precision: float | None = Field(None, gt=0, lt=1)
    threads: PositiveInt = 1

    @classmethod
    def select_presets(cls, settings: dict[str, Any]) -> dict[str, dict[str, Any]]:
        """Return the presets, by fidelity, that apply with `settings`."""
        return cls.presets

    @classmethod
    def compute_defaults(cls, settings: dict[str, Any]) -> dict[str, Any]:
        """Return the default values that depend on the explicit `settings`.

        With an explicit `duration`, the preset's `equilibration` is limited to a third of it.
        """
        defaults = dict(cls.select_presets(settings).get(settings.get("fidelity", "quick"), {}))
        if "equilibration" in defaults and isinstance(settings.get("duration"), int | float):
            defaults["equilibration"] = min(defaults["equilibration"], settings["duration"] / 3)
        return defaults

    @model_validator(mode="wrap")
    @classmethod
    def _apply_defaults(cls, settings: Any, handler: Callable[[Any], Self]) -> Self:
        model = handler(cls.compute_defaults(settings) | settings)
        # The defaults stay unset, so that `with_design` recomputes them.
        model.model_fields_set.intersection_update(settings)
        return model

    @abstractmethod
    def start(self, seed: int) -> Simulation:
        """Return a new simulation in its initial state, with all random numbers derived from `seed`."""

    @abstractmethod
    def observe(self, simulation: Simulation, seed: int) -> Observer:
        """Return the observer that advances and samples `simulation`, such as `Averages`."""

    @property
    def _stride(self) -> int:
        """The number of time steps between samples."""
        return max(1, round(min(self.sample_interval, self.duration / _MIN_SAMPLES) / self.dt))

    @property
    def schedule(self) -> tuple[int, int]:
        """An observer's `stride` and `skip`: the time steps per sample, and the number of equilibration samples."""
        return self._stride, self.count_samples(self.equilibration)

    def count_samples(self, duration: float) -> int:
        """Return the number of samples in the simulated time `duration`."""
        return round(duration / (self._stride * self.dt))

    def check(self) -> None:
        if self.beads > MAX_BEADS:
            raise InputError(f"The system would have {self.beads:,.0f} beads, past the limit of {MAX_BEADS:,}.")
        if self.duration / self.dt > _MAX_STEPS or self.count_samples(self.duration) > MAX_SAMPLES:
            raise InputError(
                f"duration = {self.duration:g} is past the limits of 1e12 steps and {MAX_SAMPLES:,} samples."
            )
        if self.count_samples(self.duration) - self.count_samples(self.equilibration) < _MIN_PRODUCTION_SAMPLES:
            raise InputError(
                f"duration = {self.duration:g} leaves under {_MIN_PRODUCTION_SAMPLES} samples after "
                f"equilibration = {self.equilibration:g}. Increase duration or decrease equilibration."
            )

    def suggest_standard_fidelity(self) -> str:
        """Return advice that names the changes needed for the standard presets, including explicit overrides."""
        settings = self.model_dump()
        standard = self.select_presets(settings)["standard"]
        too_small = [name for name in standard if name != "equilibration" and settings[name] < standard[name]]
        changes = [f"{name} = {standard[name]:g}" for name in too_small if name in self.model_fields_set]
        if len(changes) < len(too_small):
            changes.insert(0, 'fidelity = "standard"')
        return f"use {' and '.join(changes)}"

    def select_precision_outputs(self) -> tuple[str, ...] | None:
        """Return the names of the outputs that `precision` applies to, or None for all outputs."""
        return tuple(name for name in _PRECISION_OUTPUTS if name in self.outputs) or None

    def create_schedule(self, seed: int) -> RunSchedule:
        return RunSchedule(
            self.observe(self.start(seed), seed),
            initial_units=self.count_samples(self.duration),
            precision=self.precision,
            precision_outputs=self.select_precision_outputs(),
        )

    def create_setup(self, seed: int) -> SimulationSetup:
        simulation = self.start(seed)
        step_count = round(self.duration / self.dt)
        system = simulation.system.replace(step=0)
        return SimulationSetup(
            system, simulation.forces, simulation.integrator, step_count, self._stride, simulation.barostat, step_count
        )

    def estimate_seconds(self) -> float:
        simulation = self.start(seed=0)
        step_count = 1
        elapsed_seconds = 0.0
        while elapsed_seconds < _MIN_TIMING_SECONDS:
            step_count *= 2
            start_time = time.perf_counter()
            simulation.run(step_count)
            elapsed_seconds = time.perf_counter() - start_time
        return _ANALYSIS_TIME_FACTOR * elapsed_seconds / step_count * self.duration / self.dt
