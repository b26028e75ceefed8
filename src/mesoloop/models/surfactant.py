"""Any bead sequence as a surfactant, at an oil-water interface or in water, by dissipative particle dynamics."""

import itertools
from collections.abc import Mapping
from typing import Any, ClassVar, Literal

import numpy as np
from pydantic import ConfigDict, Field, PositiveFloat

from mesoloop.core.errors import InputError, make_unknown_name_error, require_number
from mesoloop.engine.simulation import Simulation
from mesoloop.learn.objectives.goals import Target
from mesoloop.learn.space.space import Design
from mesoloop.models.base.model import Output
from mesoloop.models.base.observers import INTERFACE_OUTPUTS, InterfaceObserver, Observer
from mesoloop.models.dpd_chains import DpdChains
from mesoloop.models.micelles.solution import DENSITY, compute_millimolar_per_percent
from mesoloop.system import Molecule, System
from mesoloop.system.builders import assemble_system, sample_layer_positions, sample_plane_positions

OIL = "oil"
WATER = "water"
_MAX_ARM_BEADS = 1000
_LIKE_REPULSION = 25.0
_DEFAULT_REPULSIONS = {
    (OIL, WATER): 60,
    ("H", WATER): 25,
    ("H", OIL): 45,
    ("T", WATER): 45,
    ("T", OIL): 25,
    ("H", "T"): 45,
}
_MIN_HYDROPHOBIC_EXCESS = 5  # Over the water-water repulsion, for a type to belong to the micelle core by default.
_WATER_PRESETS = {
    "quick": {"box": 12, "duration": 1500, "equilibration": 500},
    "standard": {"box": 20, "duration": 15_000, "equilibration": 2500},
    "paper": {"box": 40, "duration": 30_000, "equilibration": 5000},
}


class Surfactant(DpdChains):
    """A surfactant with one bead for each letter of `sequence`.

    An extra setting `a_X_Y` is the repulsion between the types X and Y, each a letter, `oil` or `water`. Like pairs
    default to 25, and the letters H (head) and T (tail) have default repulsions.

    Attributes:
        sequence: The bead types of one arm, as letters or as a formula such as "T6H5".
        arms: Number of copies of `sequence`, joined at their first beads. 1 is a linear chain.
        environment: "interface" measures the oil-water tension, and "water" measures the micelles.
        height: Box length normal to the interfaces [length]. Interface only.
        coverage: Surfactant beads per unit area [1 / length^2]. Interface only.
        concentration: Surfactant concentration [wt%]. Water only.
        millimolar: Surfactant concentration [mM], in place of `concentration`. It needs `length_unit`.
        length_unit: The cutoff in nm. With it, `rg` is in nm, and the concentrations are reported in mM too.
        core: The letters whose contacts define a micelle. The default is the hydrophobic letters.
    """

    model_config = ConfigDict(extra="allow")
    revision: ClassVar[int] = 2
    solvent: ClassVar[str] = WATER
    presets: ClassVar = {
        "quick": {"box": 10, "height": 16, "duration": 800, "equilibration": 150},
        "standard": {"box": 16, "height": 20, "duration": 4000, "equilibration": 500},
        "paper": {"box": 30, "height": 30, "duration": 10_000, "equilibration": 2000},
    }

    sequence: str = Field("HHHHTTTT", min_length=1, max_length=_MAX_ARM_BEADS)
    arms: int = Field(1, ge=1, le=1000)
    environment: Literal["interface", "water"] = "interface"
    box: float = Field(ge=4)
    height: float = Field(16, ge=8)
    coverage: float = Field(3.2, ge=0)
    concentration: float = Field(5, gt=0, lt=100)
    millimolar: PositiveFloat | None = None
    length_unit: float | None = Field(None, ge=0.01, le=1000)
    core: str | None = None
    sample_interval: PositiveFloat = 10

    @classmethod
    def select_sampler(cls, settings: dict[str, Any]) -> str:
        return settings.get("sampler", "regrowth" if settings.get("environment") == WATER else "dpd")

    @classmethod
    def select_dpd_presets(cls, settings: dict[str, Any]) -> dict[str, dict[str, Any]]:
        return _WATER_PRESETS if settings.get("environment") == WATER else cls.presets

    @classmethod
    def read_keys(cls, design: Mapping[str, Any], what: str = "setting") -> dict[str, Any]:
        """Normalize the repulsion keys too, so that a design overrides the model's value for the same type pair."""
        settings: dict[str, Any] = {}
        for key, value in super().read_keys(design, what).items():
            if key not in cls.model_fields:
                type_pair = _parse_repulsion_key(key)
                if not type_pair:
                    valid_keys = [*cls.model_fields, *map(_format_repulsion_key, _DEFAULT_REPULSIONS)]
                    raise make_unknown_name_error(what, key, valid_keys)
                key = _format_repulsion_key(type_pair)
            if key in settings:
                raise InputError(f"The {what} '{key}' is given twice.")
            settings[key] = value
        return settings

    @property
    def _has_interface(self) -> bool:
        return self.environment == "interface"

    @property
    def _surfactant_types(self) -> list[str]:
        return sorted(set(self.molecule.types))

    @property
    def outputs(self) -> dict[str, Output]:
        return INTERFACE_OUTPUTS if self._has_interface else super().outputs

    @property
    def molecule(self) -> Molecule:
        sequence = self.sequence.upper()
        # A digit is a bead type if a repulsion names it, and otherwise a repeat count.
        named_types = {name for key in self.model_extra or {} for name in _parse_repulsion_key(key) or ()}
        if sequence.isalnum() and (
            sequence[0].isdigit() or any(name.isdigit() and name in sequence for name in named_types)
        ):
            return Molecule.star(sequence, self.arms)
        arm = Molecule.parse(sequence)
        if "[" in sequence or len(arm) > _MAX_ARM_BEADS:
            raise InputError(
                f"sequence = '{self.sequence}' needs one letter for each type, and at most {_MAX_ARM_BEADS:,} beads."
            )
        if self.arms > 1 and "(" in sequence:
            raise InputError(f"arms = {self.arms} needs a linear sequence, but '{self.sequence}' has a branch.")
        return Molecule.star(arm.types, self.arms) if self.arms > 1 else arm

    @property
    def nanometers_per_length(self) -> float | None:
        return self.length_unit

    @property
    def weight_percent(self) -> float:
        if self.millimolar is None or self.length_unit is None:
            return self.concentration
        return self.millimolar / compute_millimolar_per_percent(len(self.molecule), self.length_unit)

    @property
    def beads(self) -> int:
        return round(DENSITY * self.box**2 * (self.height if self._has_interface else self.box))

    @property
    def molecule_count(self) -> int:
        return 2 * round(self.coverage * self.box**2 / len(self.molecule)) if self._has_interface else self.chain_count

    def compute_repulsions(self) -> dict[tuple[str, str], float]:
        explicit_repulsions = {
            _parse_repulsion_key(key): require_number(key, value, at_least=0)
            for key, value in (self.model_extra or {}).items()
        }
        liquid_types = [OIL, WATER] if self._has_interface else [WATER]
        repulsions = {}
        for pair in itertools.combinations_with_replacement(self._surfactant_types + liquid_types, 2):
            default = _LIKE_REPULSION if pair[0] == pair[1] else _DEFAULT_REPULSIONS.get(pair)
            repulsion = explicit_repulsions.get(pair, default)
            if repulsion is None:
                raise InputError(
                    f"The repulsion {_format_repulsion_key(pair)} is missing. "
                    "Use 25 for types that mix ideally, or about 45 for types that segregate."
                )
            repulsions[pair] = float(repulsion)
        return repulsions

    def select_core_types(self) -> list[str]:
        """Return the types in `core`. By default, return the hydrophobic types, or else those closest to it."""
        types = self._surfactant_types
        repulsions = self.compute_repulsions()
        if self.core is not None:
            return [name for name in types if name in self.core.upper()]
        max_repulsion = max(repulsions[name, WATER] for name in types)
        threshold = min(max_repulsion, repulsions[WATER, WATER] + _MIN_HYDROPHOBIC_EXCESS)
        return [name for name in types if repulsions[name, WATER] >= threshold]

    def check(self) -> None:
        if self._has_interface and self.sampler == "regrowth":
            raise InputError('sampler = "regrowth" needs environment = "water". At an interface, use sampler = "dpd".')
        if self.millimolar and (not self.length_unit or "concentration" in self.model_fields_set):
            raise InputError("millimolar replaces concentration, and needs length_unit, the cutoff in nm.")
        if self.weight_percent >= 100:
            raise InputError(f"millimolar = {self.millimolar:g} is {self.weight_percent:.3g} wt%. Check length_unit.")
        if self._has_interface and (self.millimolar or self.length_unit):
            raise InputError('millimolar and length_unit need environment = "water".')
        if not self._has_interface and not self.select_core_types():
            raise InputError(f"core = '{self.core}' has no letter of the sequence {self.sequence}.")
        self.compute_repulsions()
        super().check()

    def check_chain_count(self) -> None:
        if not self._has_interface:
            super().check_chain_count()
        elif self.molecule_count < 2 and self.coverage:
            raise InputError(f"box = {self.box:g} holds under two molecules. Increase box, or add more surfactant.")
        if self._has_interface and self.molecule_count * len(self.molecule) > self.beads / 2:
            raise InputError(f"coverage = {self.coverage:g} would fill over half of the box. Increase height.")

    def get_target_warnings(self, design: Design, targets: Mapping[str, Target]) -> list[str]:
        return [] if self._has_interface else super().get_target_warnings(design, targets)

    def summary(self) -> str:
        architecture = f"{self.arms} arms of {self.sequence}" if self.arms > 1 else self.sequence
        environment = "at oil-water interfaces" if self._has_interface else "in water"
        return (
            f"{self.molecule_count} molecules of {architecture} {environment}: "
            f"{self.beads:,} beads, for {self.duration:,g} time units"
        )

    def caveats(self) -> list[str]:
        scope = "This is a generic DPD model, not the star-copolymer paper's: it has no charges and no hard cores."
        return [scope, *super().caveats()]

    def build_system(self, seed: int) -> System:
        if not self._has_interface:
            return super().build_system(seed)
        rng = np.random.default_rng(seed)
        box = np.array([self.box, self.box, self.height])
        oil_height = self.height / 2
        liquid_count = self.beads - self.molecule_count * len(self.molecule)
        oil_count = liquid_count // 2
        water_count = liquid_count - oil_count
        margin = oil_height * (1 - liquid_count / self.beads) / 2  # Half the thickness of one surfactant layer.
        surfactant_positions = sample_plane_positions(box, self.molecule_count, oil_height, rng)
        oil_positions = sample_layer_positions(box, oil_count, margin, oil_height - margin, rng)
        water_positions = sample_layer_positions(box, water_count, oil_height + margin, self.height - margin, rng)
        components = [
            (self.molecule, surfactant_positions),
            (Molecule.linear([OIL]), oil_positions),
            (Molecule.linear([WATER]), water_positions),
        ]
        return assemble_system(box, components, self.bond_length, rng)

    def observe(self, simulation: Simulation, seed: int) -> Observer:
        if not self._has_interface:
            return super().observe(simulation, seed)
        return InterfaceObserver(simulation, *self.schedule, OIL, set(self.molecule.types), self.select_core_types())


def _parse_repulsion_key(key: str) -> tuple[str, str] | None:
    """Return the two type names in a key such as "a_water_h", in canonical order, or None for any other key."""
    prefix, *names = key.lower().split("_")
    if prefix != "a" or len(names) != 2 or not all(len(name) == 1 or name in (OIL, WATER) for name in names):
        return None
    type_names = [name.upper() if len(name) == 1 else name for name in names]
    first, second = sorted(type_names, key=lambda name: (len(name), name))
    return first, second


def _format_repulsion_key(type_pair: tuple[str, str]) -> str:
    return "_".join(("a", *type_pair))


MODEL = Surfactant
