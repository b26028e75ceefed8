"""The run loop of the simulation models: advance in chunks, save checkpoints, and extend to a target precision."""

import math
import time
from abc import abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Literal, Protocol

from pydantic import Field, PositiveFloat

from mesoloop.core.artifacts import Details, Results
from mesoloop.core.errors import InputError
from mesoloop.core.estimate import Estimate
from mesoloop.core.progress import track_progress
from mesoloop.core.resources import BYTES_PER_BEAD, require_memory
from mesoloop.core.time_series import run_until
from mesoloop.core.trial_checkpoint import Checkpoints, Stateful
from mesoloop.engine.setup import SimulationSetup
from mesoloop.learn.objectives.goals import Target
from mesoloop.learn.trial import Stage, get_current_stage, get_current_targets
from mesoloop.models.base.model import Model

_BYTES_PER_PROCESS = 250e6
# A plain checkpoint.npz has no revision in its key. Up to this revision, the models have the dynamics that wrote it.
_LAST_UNPREFIXED_REVISION = 2
_MIN_EXTENSION_FRACTION = 0.2
_EXTENSION_SAFETY_FACTOR = 1.1
_MIN_FAR_LOG_RATIO = math.log(1.3)  # of an output to its target
_MIN_FAR_RESIDUAL = 0.2  # so that a target with a wide `scale` ends no run
_SCREENING_Z_SCORE = 2


class Job(Stateful, Protocol):
    """A resumable computation. Each job defines its own unit of work, such as a sample or a time step."""

    def advance(self, unit_count: int) -> None:
        """Perform `unit_count` more units of work."""

    def compute_estimates(self) -> dict[str, Estimate]:
        """Return the outputs from all the work so far."""

    def build_details(self) -> Details:
        """Return the plots and the scene for the report."""


@dataclass(frozen=True)
class RunSchedule:
    """A job and the length of its run.

    Attributes:
        job: The computation to advance.
        initial_units: Units of work before any extension.
        max_chunk_units: Maximum units of work between two checks of the deadline and the checkpoint interval.
        precision: Target relative error, to which the run is extended. None disables the extension.
        precision_outputs: Names of the outputs that `precision` applies to, or None for all outputs.
        max_extension_fraction: Maximum length of one extension, as a fraction of the completed work.
        screening_units: Units of work after which a search trial ends if it is far from its targets. 0 disables that.
        complete_estimates: Adds what a longer run cannot improve, such as systematic errors, to the final estimates.
    """

    job: Job
    initial_units: int
    max_chunk_units: int = 1
    precision: float | None = None
    precision_outputs: tuple[str, ...] | None = None
    max_extension_fraction: float = 0.3
    screening_units: int = 0
    complete_estimates: Callable[[dict[str, Estimate]], dict[str, Estimate]] = dict

    def compute_extension_fraction(self, estimates: dict[str, Estimate]) -> float:
        """Return the fraction by which to extend the run, assuming errors proportional to 1 / sqrt(run length)."""
        relative_errors = [
            estimate.error / abs(estimate.value) if estimate.error and estimate.value else 1
            for name, estimate in estimates.items()
            if self.precision_outputs is None or name in self.precision_outputs
        ]
        error_ratio = max(relative_errors, default=1) / (self.precision or 1)
        required_fraction = _EXTENSION_SAFETY_FACTOR * error_ratio**2 - 1
        return min(max(required_fraction, _MIN_EXTENSION_FRACTION), self.max_extension_fraction)


class _Run:
    """Executes a schedule, and holds the progress that a checkpoint stores."""

    def __init__(self, schedule: RunSchedule) -> None:
        self._schedule = schedule
        self._target_units = schedule.initial_units
        self._completed_units = 0

    def state_dict(self) -> dict[str, Any]:
        return {"job": self._schedule.job.state_dict(), "goal": self._target_units, "done": self._completed_units}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._schedule.job.load_state_dict(state["job"])
        self._target_units = state["goal"]
        self._completed_units = state["done"]

    def advance_to_target(self, checkpoints: Checkpoints, deadline: float) -> dict[str, Estimate]:
        """Run to the target length, set the next target, and return the estimates.

        `deadline`, in `time.monotonic()` seconds, interrupts an extension but never the initial run.
        """
        schedule = self._schedule
        self._advance_to(self._target_units, checkpoints, deadline)
        estimates = schedule.job.compute_estimates()
        self._target_units = math.ceil(self._completed_units * (1 + schedule.compute_extension_fraction(estimates)))
        return estimates

    def run_screening(self, checkpoints: Checkpoints) -> dict[str, Estimate] | None:
        """Return the estimates after the schedule's `screening_units`, or None if the run is already past them."""
        if self._completed_units > self._schedule.screening_units:
            return None
        self._advance_to(self._schedule.screening_units, checkpoints, math.inf)
        return self._schedule.job.compute_estimates()

    def _advance_to(self, target_units: int, checkpoints: Checkpoints, deadline: float) -> None:
        schedule = self._schedule
        description = "Refining" if target_units > schedule.initial_units else "Simulating"
        with track_progress(description, target_units - self._completed_units) as progress:
            while self._completed_units < target_units:
                if self._completed_units >= schedule.initial_units and time.monotonic() >= deadline:
                    break
                remaining_units = target_units - self._completed_units
                chunk_count = math.ceil(remaining_units / schedule.max_chunk_units)
                chunk_units = math.ceil(remaining_units / chunk_count)
                schedule.job.advance(chunk_units)
                self._completed_units += chunk_units
                progress.advance(chunk_units)
                checkpoints.save_if_due()
        checkpoints.save_completed()


def _is_far_from_targets(estimates: Mapping[str, Estimate], targets: Mapping[str, Target]) -> bool:
    """Return whether an output certainly misses its target by so much that its precision cannot matter to a search."""
    for name, target in targets.items():
        estimate = estimates.get(name)
        if estimate is None or not estimate.value > 0 or target.value <= 0:
            continue
        log_ratio = math.log(estimate.value / target.value)
        side = "lower" if log_ratio > 0 else "upper"
        if estimate.bound in (None, side) and target.bound != side:
            relative_error = 0 if estimate.bound else (estimate.error or estimate.value) / estimate.value
            is_far = abs(log_ratio) - _SCREENING_Z_SCORE * relative_error > _MIN_FAR_LOG_RATIO
            if is_far and abs(target.compute_residual(estimate.value)) > _MIN_FAR_RESIDUAL:
                return True
    return False


class ResumableModel(Model):
    """A model whose run saves checkpoints in the trial directory. A subclass implements `create_schedule` and `beads`.

    Attributes:
        fidelity: The name of the preset for the system size and the run length.
        max_minutes: Wall-time limit, in minutes, for extending a run to `precision`.
        checkpoint_seconds: Minimum wall time between two checkpoints, in seconds.
        device: The device that runs the simulation.
    """

    fidelity: Literal["quick", "standard", "paper"] = "quick"
    max_minutes: PositiveFloat = 60
    checkpoint_seconds: float = Field(60, ge=0)
    device: Literal["cpu", "cuda"] = "cpu"

    @abstractmethod
    def create_schedule(self, seed: int) -> RunSchedule:
        """Return a new job and the length of its run."""

    def create_setup(self, seed: int) -> SimulationSetup:
        """Return the initial system, the forces and the integrator, for export to another engine.

        Raises:
            InputError: The model is not a particle simulation.
        """
        raise InputError("This model has no beads to export.")

    @property
    @abstractmethod
    def beads(self) -> int:
        """The number of simulated particles, from which the memory is estimated."""

    def estimate_memory(self) -> float:
        return _BYTES_PER_PROCESS + BYTES_PER_BEAD * self.beads

    def get_max_workers(self) -> int | None:
        if self.device == "cpu":
            return None
        from mesoloop.engine.backends.cuda.device import count_gpus

        return count_gpus()

    def check_machine(self) -> None:
        self.get_max_workers()

    def get_identity(self) -> dict[str, Any]:
        return self.model_dump(mode="json", exclude={"checkpoint_seconds", "device", "threads"})

    def simulate(self, seed: int) -> Results:
        """Run the simulation, resuming from a matching checkpoint in the trial directory if there is one.

        Args:
            seed: The seed of all random numbers in the run.

        Returns:
            The estimates by output name, with their plots and scene.

        Raises:
            InputError: The settings are invalid.
            SimulationError: The simulation became unstable.
        """
        self.check()
        require_memory(self.estimate_memory())
        schedule = self.create_schedule(seed)
        run = _Run(schedule)
        checkpoints = self._create_checkpoints(run, seed)
        checkpoints.restore()

        def extend_run(deadline: float) -> dict[str, Estimate]:
            return run.advance_to_target(checkpoints, deadline)

        is_screened = schedule.screening_units and get_current_stage() is Stage.SEARCH
        targets = get_current_targets() if is_screened else {}

        def is_far(estimates: Mapping[str, Estimate]) -> bool:
            return _is_far_from_targets(schedule.complete_estimates(dict(estimates)), targets)

        estimates = run.run_screening(checkpoints) if targets else None
        if estimates is None or not is_far(estimates):
            if schedule.precision:
                max_seconds = 60 * self.max_minutes
                estimates = run_until(extend_run, schedule.precision, max_seconds, schedule.precision_outputs, is_far)
            else:
                estimates = extend_run(math.inf)
        return Results(schedule.complete_estimates(estimates), schedule.job.build_details())

    def _create_checkpoints(self, run: _Run, seed: int) -> Checkpoints:
        identity = self.get_identity()
        # The class name is stored in the key, so renaming a model class invalidates its checkpoints.
        key = [type(self).__name__, identity | self.compute_code_identity(), seed]
        unprefixed_key = [identity, seed] if type(self).revision <= _LAST_UNPREFIXED_REVISION else None
        return Checkpoints(run, key, self.checkpoint_seconds, unprefixed_key)
