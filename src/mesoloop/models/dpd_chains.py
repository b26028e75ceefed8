"""The base class of dissipative particle dynamics (DPD) models of bead-spring chains."""

import math
from collections.abc import Mapping
from typing import Any, ClassVar, Literal

from pydantic import Field, PositiveFloat, PositiveInt

from mesoloop.analysis.micelles import SHAPE_NAMES
from mesoloop.core.errors import InputError
from mesoloop.engine.methods.integrators import DPD
from mesoloop.engine.methods.moves import ChainRegrowth
from mesoloop.engine.setup import SimulationSetup
from mesoloop.engine.simulation import Simulation
from mesoloop.learn.objectives.goals import Target
from mesoloop.learn.space.space import Design
from mesoloop.learn.trial import Stage, get_current_stage, get_current_targets
from mesoloop.models.base.model import Output
from mesoloop.models.base.observers import Observer
from mesoloop.models.base.resumable import RunSchedule
from mesoloop.models.base.simulated import Simulated
from mesoloop.models.micelles.counting import MAX_AGGREGATE_FRACTION, MicelleObserver
from mesoloop.models.micelles.job import MAX_BOX_GROWTH, MAX_FREE_ENERGY_CONCENTRATION, MicelleJob, SamplingOptions
from mesoloop.models.micelles.solution import CONCENTRATION_NAMES, DENSITY, MILLIMOLAR_NAMES, ChainSolution
from mesoloop.models.micelles.targets import Resolution, find_target_warnings
from mesoloop.system import Molecule, System

_REGROWTH_PRESETS = {
    "quick": {"box": 17, "duration": 300, "equilibration": 45},
    "standard": {"box": 24, "duration": 1500, "equilibration": 100},
    "paper": {"box": 40, "duration": 3000, "equilibration": 200},
}
_REGROWTH_SAMPLE_INTERVAL = 3
_SCREENING_FRACTION = 0.25  # of the production time
_MAX_MICELLE_BEADS = {"quick": 3500, "standard": 7000, "paper": 14_000}  # of the largest prepared micelle
_MIN_MICELLE_SIZE_LIMIT = 32
_SEARCH_SIZE_FACTOR = 6.4  # A search needs no micelle larger than this multiple of its target.
_MIN_FREE_ENERGY_CMC = 1e-12  # [wt%]
_DEFAULT_EQUIVALENTS = {"sampler": "dpd", "route": "auto", "length_unit": None, "millimolar": None}


class DpdChains(Simulated):
    """A subclass implements `molecule`, `select_core_types`, `compute_repulsions` and `nanometers_per_length`.

    Attributes:
        box: Side of the box [length].
        concentration: Concentration of the chains [wt%].
        friction: DPD friction coefficient [mass / time].
        bond_k: Spring constant of the harmonic bonds [energy / length^2].
        bond_length: Equilibrium bond length [length].
        contact_distance: Maximum distance between two core beads that are in contact [length].
        contacts: Minimum number of contacts that join two chains into one aggregate.
        sampler: "regrowth" alternates DPD with `ChainRegrowth`, and gives bulk values. "dpd" is plain DPD in one box.
        route: With regrowth, "counting" counts the aggregates in a box, and "free_energy" computes the free energies
            of single micelles. "auto" selects counting if chains leave a micelle often enough.
    """

    solvent: ClassVar[str] = "W"

    box: float
    concentration: float = Field(gt=0, lt=100)
    dt: PositiveFloat = 0.03
    friction: PositiveFloat = 4.5
    bond_k: PositiveFloat = 100
    bond_length: PositiveFloat = 0.7
    contact_distance: PositiveFloat = 1
    contacts: PositiveInt = 1
    sampler: Literal["regrowth", "dpd"]
    route: Literal["auto", "counting", "free_energy"] = "auto"

    @classmethod
    def select_dpd_presets(cls, settings: dict[str, Any]) -> dict[str, dict[str, Any]]:
        """Return the presets for plain DPD, by fidelity."""
        return cls.presets

    @classmethod
    def select_sampler(cls, settings: dict[str, Any]) -> str:
        """Return the sampler in `settings`, or its default."""
        return settings.get("sampler", "regrowth")

    @classmethod
    def select_presets(cls, settings: dict[str, Any]) -> dict[str, dict[str, Any]]:
        return _REGROWTH_PRESETS if cls.select_sampler(settings) == "regrowth" else cls.select_dpd_presets(settings)

    @classmethod
    def compute_defaults(cls, settings: dict[str, Any]) -> dict[str, Any]:
        defaults = super().compute_defaults(settings) | {"sampler": cls.select_sampler(settings)}
        if defaults["sampler"] == "regrowth":
            defaults["sample_interval"] = _REGROWTH_SAMPLE_INTERVAL
        return defaults

    @property
    def molecule(self) -> Molecule:
        """One chain."""
        raise NotImplementedError

    @property
    def nanometers_per_length(self) -> float | None:
        """The length unit in nm, or None if the model has no physical units."""
        raise NotImplementedError

    @property
    def weight_percent(self) -> float:
        """The concentration of the chains [wt%]."""
        return self.concentration

    def select_core_types(self) -> list[str]:
        """Return the bead types whose contacts define a micelle."""
        raise NotImplementedError

    def compute_repulsions(self) -> Mapping[tuple[str, str], float]:
        """Return the DPD repulsion parameter for each pair of bead types."""
        raise NotImplementedError

    def create_solution(self) -> ChainSolution:
        """Return the chains and their interactions."""
        return ChainSolution(
            molecule=self.molecule,
            solvent=self.solvent,
            core_types=tuple(self.select_core_types()),
            repulsions=self.compute_repulsions(),
            concentration=self.weight_percent,
            bond_k=self.bond_k,
            bond_length=self.bond_length,
            integrator=DPD(self.dt, friction=self.friction),
            contact_distance=self.contact_distance,
            contacts=self.contacts,
            nanometers_per_length=self.nanometers_per_length,
            threads=self.threads,
            device=self.device,
        )

    @property
    def outputs(self) -> dict[str, Output]:
        outputs = dict.fromkeys(("cmc", "aggregation", *SHAPE_NAMES), Output())
        outputs |= dict.fromkeys(CONCENTRATION_NAMES, Output("wt%", by_ratio=True))
        if self.nanometers_per_length:
            outputs |= {"rg": Output("nm")} | dict.fromkeys(MILLIMOLAR_NAMES, Output("mM", by_ratio=True))
        return outputs

    @property
    def beads(self) -> int:
        return round(DENSITY * self.box**3)

    @property
    def chain_count(self) -> int:
        """The number of chains in the box."""
        return round(DENSITY * self.box**3 * self.weight_percent / 100 / len(self.molecule))

    @property
    def _can_use_free_energy(self) -> bool:
        is_dilute = self.weight_percent <= MAX_FREE_ENERGY_CONCENTRATION
        return self.sampler == "regrowth" and self.route != "counting" and is_dilute

    @property
    def _can_grow_box(self) -> bool:
        return self.sampler == "regrowth" and "box" not in self.model_fields_set

    @property
    def _max_micelle_size(self) -> int:
        """The largest prepared micelle of the free-energy route, which is a power of two [chains]."""
        size_limit = max(_MAX_MICELLE_BEADS[self.fidelity] / len(self.molecule), _MIN_MICELLE_SIZE_LIMIT)
        return 1 << int(math.log2(size_limit))

    def check(self) -> None:
        super().check()
        if self.route != "auto" and self.sampler == "dpd":
            raise InputError(f'route = "{self.route}" needs sampler = "regrowth". Plain DPD counts in one box.')
        if self.route == "free_energy" and not self._can_use_free_energy:
            raise InputError(
                f'route = "free_energy" needs a concentration of at most {MAX_FREE_ENERGY_CONCENTRATION} wt%, '
                f"not {self.weight_percent:.3g}."
            )
        self.check_chain_count()

    def check_chain_count(self) -> None:
        """Raise `InputError` if the box must hold the chains, and cannot."""
        can_omit_box = self.route == "free_energy" or (self._can_use_free_energy and self._can_grow_box)
        if self.chain_count < 2 and not can_omit_box:
            raise InputError(
                f"box = {self.box:g} at concentration = {self.weight_percent:g} wt% holds under two chains of "
                f"{len(self.molecule)} beads. Increase box or concentration."
            )

    def get_identity(self) -> dict[str, Any]:
        # A setting that has no effect is omitted, as it is in stored trials and checkpoints.
        identity = super().get_identity()
        return {name: value for name, value in identity.items() if (name, value) not in _DEFAULT_EQUIVALENTS.items()}

    def get_target_warnings(self, design: Design, targets: Mapping[str, Target]) -> list[str]:
        return find_target_warnings(self.create_solution(), self._describe_resolution(targets), targets)

    def _describe_resolution(self, targets: Mapping[str, Target]) -> Resolution:
        if self._can_use_free_energy:
            remedy = 'Use a higher fidelity: "standard" doubles that limit, and "paper" doubles it again.'
            return Resolution(_MIN_FREE_ENERGY_CMC, "Check its unit.", self._max_micelle_size, remedy)
        chain_count = self.chain_count
        if self._can_grow_box:
            chain_count = max(chain_count, min(MAX_BOX_GROWTH * chain_count, self._max_micelle_size))
        required_count = 3 * targets["aggregation"].value if "aggregation" in targets else 2 * chain_count
        required_box = self.box * math.cbrt(required_count / max(self.chain_count, 1))
        free_energy_remedy = (
            f'sampler = "regrowth" and route = "auto", at a concentration of at most {MAX_FREE_ENERGY_CONCENTRATION}'
        )
        return Resolution(
            self.weight_percent / max(self.chain_count, 1),
            f"Use {free_energy_remedy} wt%.",
            MAX_AGGREGATE_FRACTION * chain_count,
            f"Use box = {math.ceil(required_box)}, or {free_energy_remedy} wt%.",
        )

    def caveats(self) -> list[str]:
        if self.sampler == "dpd":
            return []
        return [
            "The outputs estimate a bulk solution, from a small box with a finite-size correction or from the free "
            "energies of single micelles. Where spheres and rods are about equally stable, the aggregation number is "
            "uncertain by a factor of two or more."
        ]

    def create_setup(self, seed: int) -> SimulationSetup:
        """Return the setup for plain DPD, since an exported input or trajectory must have physical dynamics."""
        if self.sampler == "regrowth":
            plain_model = self.with_design({"sampler": "dpd", "route": "auto"})
            plain_model.check()
            return plain_model.create_setup(seed)
        return super().create_setup(seed)

    def build_system(self, seed: int) -> System:
        """Return a random initial configuration."""
        return self.create_solution().build_random_solution(self.box, seed)

    def start(self, seed: int) -> Simulation:
        system = self.build_system(seed)
        can_regrow = self.sampler == "regrowth" and self.solvent in system.type_names and self.chain_count
        move = ChainRegrowth(self.solvent) if can_regrow else None
        return self.create_solution().create_simulation(system, seed, 1, move)

    def observe(self, simulation: Simulation, seed: int) -> Observer:
        return MicelleObserver(simulation, *self.schedule, self.create_solution())

    def create_schedule(self, seed: int) -> RunSchedule:
        if self.sampler == "dpd":
            return super().create_schedule(seed)
        stride, skip = self.schedule
        sample_count = self.count_samples(self.duration)
        screening_count = skip + math.ceil(_SCREENING_FRACTION * (sample_count - skip))
        max_size = self._max_micelle_size
        if get_current_stage() is Stage.SEARCH and (target := get_current_targets().get("aggregation")):
            max_size = min(max_size, math.ceil(_SEARCH_SIZE_FACTOR * target.value))
        options = SamplingOptions(
            self.route, self.box, self._can_grow_box, stride, skip, sample_count, screening_count, max_size
        )
        job = MicelleJob(self.create_solution(), options, seed)
        return RunSchedule(
            job,
            initial_units=sample_count,
            precision=self.precision,
            precision_outputs=self.select_precision_outputs(),
            screening_units=0 if "duration" in self.model_fields_set else screening_count,
            complete_estimates=job.complete_estimates,
        )
