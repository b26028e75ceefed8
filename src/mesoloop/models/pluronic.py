"""Micellization of Pluronic triblock copolymers, PEO-PPO-PEO, in water, by dissipative particle dynamics."""

from typing import Any, ClassVar, Literal, NamedTuple

from pydantic import Field, PositiveFloat, PositiveInt

from mesoloop.core.errors import InputError
from mesoloop.models.dpd_chains import DpdChains
from mesoloop.models.micelles.solution import DENSITY
from mesoloop.system import Molecule

EO_PER_BEAD = 4.3
PO_PER_BEAD = 3.3
BEAD_VOLUME = 0.3  # nm^3
LENGTH_UNIT = (DENSITY * BEAD_VOLUME) ** (1 / 3)  # nm
_DEFAULT_GRADE = "L64"


class Grade(NamedTuple):
    """A commercial Pluronic, with the paper's coarse-grained chain and fitted repulsions."""

    eo: int  # EO monomers in each end block.
    po: int  # PO monomers in the middle block.
    block_beads: tuple[int, int]  # In each end block and in the middle. Some deviate from the paper's own mapping.
    a_AW: float
    a_BW: float
    concentration: float = 5  # wt%, chosen to lie above the measured CMC.


GRADES = {
    "L64": Grade(13, 30, (3, 9), 25.946, 35.072),
    "P65": Grade(20, 30, (5, 9), 26.341, 35.120),
    "P104": Grade(27, 63, (4, 18), 26.472, 40.894),
    "F68": Grade(82, 31, (18, 9), 27.152, 35.228, concentration=15),
}


def compute_hlb(eo: int, po: int) -> float:
    """Return the hydrophilic-lipophilic balance of a triblock with `eo` monomers per end block and `po` between."""
    return 33.2 - 36 * po / (po + 2 * eo)


class Pluronic(DpdChains):
    """A Pluronic solution. Bead A is 4.3 EO monomers, bead B is 3.3 PO monomers, and bead W is 10 water molecules.

    Attributes:
        grade: The commercial grade. Specify either this, or both `eo` and `po`.
        eo: Number of EO monomers in each end block.
        po: Number of PO monomers in the middle block.
        a_AW: Repulsion between PEO and water.
        a_BW: Repulsion between PPO and water.
        a_AB: Repulsion between PEO and PPO. The default is `a_BW`.
        a_WW: Repulsion between any two beads of the same type.
    """

    revision: ClassVar[int] = 2
    default_grid: ClassVar = {"a_AW": [26, 27, 28, 29, 30], "a_BW": [30, 32, 34, 36, 38, 40, 42, 44]}
    presets: ClassVar = {
        "quick": {"box": 15, "duration": 2400, "equilibration": 900},
        "standard": {"box": 20, "duration": 15_000, "equilibration": 2500},
        "paper": {"box": 40, "duration": 30_000, "equilibration": 5000},
    }

    grade: Literal["L64", "P65", "P104", "F68"] | None = None
    eo: PositiveInt | None = None
    po: PositiveInt | None = None
    a_AW: float = Field(ge=0)
    a_BW: float = Field(ge=0)
    a_AB: float | None = Field(None, ge=0)
    a_WW: float = Field(25, ge=0)
    box: float = Field(ge=2, le=270)
    sample_interval: PositiveFloat = 15

    @classmethod
    def compute_defaults(cls, settings: dict[str, Any]) -> dict[str, Any]:
        grade = GRADES[settings.get("grade") or _DEFAULT_GRADE]
        grade_defaults = {"a_AW": grade.a_AW, "a_BW": grade.a_BW, "concentration": grade.concentration}
        return super().compute_defaults(settings) | grade_defaults

    @property
    def nanometers_per_length(self) -> float:
        return LENGTH_UNIT

    @property
    def monomer_counts(self) -> tuple[int, int]:
        """The number of EO monomers in each end block, and the number of PO monomers."""
        if self.eo is None and self.po is None:
            grade = GRADES[self.grade or _DEFAULT_GRADE]
            return grade.eo, grade.po
        if self.grade or self.eo is None or self.po is None:
            raise InputError("Specify either grade, or both eo (in each end block) and po.")
        return self.eo, self.po

    @property
    def formula(self) -> str:
        """The bead sequence of one chain, such as "A3B9A3"."""
        eo, po = self.monomer_counts
        if self.eo:
            end_beads = max(1, round(eo / EO_PER_BEAD))
            middle_beads = max(1, round(po / PO_PER_BEAD))
        else:
            end_beads, middle_beads = GRADES[self.grade or _DEFAULT_GRADE].block_beads
        return f"A{end_beads}B{middle_beads}A{end_beads}"

    @property
    def molecule(self) -> Molecule:
        return Molecule.parse(self.formula)

    def select_core_types(self) -> list[str]:
        return ["B"]

    def summary(self) -> str:
        eo, po = self.monomer_counts
        grade_prefix = "" if self.eo else f"{self.grade or _DEFAULT_GRADE}, "
        return (
            f"Pluronic {grade_prefix}EO{eo}-PO{po}-EO{eo} (HLB {compute_hlb(eo, po):.1f}), "
            f"at {self.concentration:g} wt%: {self.chain_count} chains of {self.formula} in {self.beads:,} beads, "
            f"for {self.duration:,g} time units"
        )

    def caveats(self) -> list[str]:
        if self.sampler == "regrowth":
            return super().caveats()
        caveats = []
        if self.box < self.presets["standard"]["box"]:
            caveats.append(
                f"The box contains {self.chain_count} chains. This truncates the micelle size distribution, which "
                "lowers the aggregation number and the radius, and a CMC below "
                f"{self.concentration / self.chain_count:.2g} wt% cannot be resolved."
            )
        if self.duration < self.presets["standard"]["duration"]:
            caveats.append(
                "With plain DPD, the micelles of L64 decorrelate in about 1,000 "
                "time units, and those of less soluble chains far more slowly. A run of "
                f"{self.duration:,g} may not be equilibrated, and its error bars are approximate."
            )
        if caveats:
            caveats.append(f"The error bars exclude these biases. To reduce them, {self.suggest_standard_fidelity()}.")
        return caveats

    def compute_repulsions(self) -> dict[tuple[str, str], float]:
        like_repulsions = {(type_name, type_name): self.a_WW for type_name in "ABW"}
        return like_repulsions | {
            ("A", "W"): self.a_AW,
            ("B", "W"): self.a_BW,
            ("A", "B"): self.a_BW if self.a_AB is None else self.a_AB,
        }


MODEL = Pluronic
