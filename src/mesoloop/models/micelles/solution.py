"""A solution of identical DPD chains, and its simulation with scaled repulsions."""

import functools
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from scipy.constants import Avogadro

from mesoloop.analysis.micellization.size_sums import AggregateSampler
from mesoloop.core.estimate import Estimate
from mesoloop.engine.forces.definitions import Force, HarmonicBond, SoftRepulsion
from mesoloop.engine.methods.integrators import DPD
from mesoloop.engine.methods.moves import ChainRegrowth
from mesoloop.engine.simulation import Simulation
from mesoloop.system import Molecule, System, solution
from mesoloop.system.micelle import build_micelle, compute_core_radius, compute_junction_distances

DENSITY = 3  # Beads per cubed cutoff.
_MAX_CHAIN_FRACTION = 0.14  # of the beads in the box of one micelle
_MIN_SOLVENT_BEADS = 1000
_SOLVENT_GAP = 2.5  # between a spherical micelle and its periodic image [length]
_MILLIMOLAR_PER_INVERSE_CUBIC_NM = 1e27 / Avogadro
CONCENTRATION_NAMES = ("cmc", "unimer_concentration")
MILLIMOLAR_NAMES = ("cmc_millimolar", "unimer_millimolar")


def compute_millimolar_per_percent(chain_length: int, nanometers_per_length: float) -> float:
    """Return the concentration, in mM, of 1 wt% of chains of `chain_length` beads."""
    return _MILLIMOLAR_PER_INVERSE_CUBIC_NM * DENSITY / 100 / chain_length / nanometers_per_length**3


@dataclass(frozen=True)
class ChainSolution:
    """The chains, their interactions and the definition of an aggregate.

    A `coupling` multiplies the excess of every repulsion over the solvent's own. At 1, the repulsions are unchanged.
    """

    molecule: Molecule
    solvent: str
    core_types: tuple[str, ...]
    repulsions: Mapping[tuple[str, str], float]
    concentration: float  # [wt%]
    bond_k: float
    bond_length: float
    integrator: DPD
    contact_distance: float
    contacts: int
    nanometers_per_length: float | None
    threads: int = 1
    device: str = "cpu"

    @functools.cached_property
    def is_core(self) -> NDArray[np.bool_]:
        return np.isin(self.molecule.types, self.core_types)

    @property
    def chain_density(self) -> float:
        """The number of chains per unit volume."""
        return DENSITY * self.concentration / 100 / len(self.molecule)

    @property
    def length_unit(self) -> float:
        """The factor that converts the radius of gyration to the unit of the outputs."""
        return self.nanometers_per_length or 1

    @property
    def concentration_output_factors(self) -> dict[str, float]:
        """The factor from wt% to the unit of each output that is a concentration."""
        factors = dict.fromkeys(CONCENTRATION_NAMES, 1.0)
        if self.nanometers_per_length:
            factor = compute_millimolar_per_percent(len(self.molecule), self.nanometers_per_length)
            factors |= dict.fromkeys(MILLIMOLAR_NAMES, factor)
        return factors

    def add_millimolar_outputs(self, estimates: dict[str, Estimate]) -> dict[str, Estimate]:
        factors = self.concentration_output_factors
        names = zip(CONCENTRATION_NAMES, MILLIMOLAR_NAMES, strict=True)
        return estimates | {name: estimates[source] * factors[name] for source, name in names if name in factors}

    def compute_excess_repulsions(self, coupling: float) -> dict[tuple[str, str], float]:
        solvent_repulsion = self.repulsions[self.solvent, self.solvent]
        return {pair: coupling * (repulsion - solvent_repulsion) for pair, repulsion in self.repulsions.items()}

    def create_simulation(self, system: System, seed: int, coupling: float, move: ChainRegrowth | None) -> Simulation:
        reductions = self.compute_excess_repulsions(1 - coupling)
        repulsions = {pair: repulsion - reductions[pair] for pair, repulsion in self.repulsions.items()}
        forces: list[Force] = [SoftRepulsion(repulsions)]
        if len(system.bonds):
            forces.append(HarmonicBond(self.bond_k, self.bond_length))
        moves = [move] if move else []
        return Simulation(system, forces, self.integrator, seed, self.threads, self.device, moves=moves)

    def create_micelle_box_move(self) -> ChainRegrowth:
        """Return the move for the box of one micelle. Its chains are concentrated, so each gets fewer sweeps."""
        return ChainRegrowth(self.solvent, sweeps=2)

    def count_steps(self, duration: float) -> int:
        return max(round(duration / self.integrator.dt), 1)

    def create_sampler(self, system: System, coupling: float) -> AggregateSampler:
        excess_repulsions = self.compute_excess_repulsions(coupling)
        return AggregateSampler(system, self.core_types, self.contact_distance, self.contacts, excess_repulsions)

    def count_chains(self, side: float) -> int:
        """Return the number of chains in a cubic box at `concentration`."""
        return round(DENSITY * side**3 * self.concentration / 100 / len(self.molecule))

    def build_random_solution(self, side: float, seed: int) -> System:
        molecules = {self.molecule: self.count_chains(side)}
        return solution(molecules, side, solvent=self.solvent, density=DENSITY, bond_length=self.bond_length, seed=seed)

    def compute_micelle_box_side(self, chain_count: int) -> float:
        """Return the side of the smallest box that isolates one micelle of `chain_count` chains [length]."""
        bead_count = chain_count * len(self.molecule) / _MAX_CHAIN_FRACTION + _MIN_SOLVENT_BEADS
        corona_bonds = max(compute_junction_distances(self.molecule, self.is_core).max(), 0)
        corona_thickness = self.bond_length * corona_bonds**0.6
        radius = compute_core_radius(chain_count * int(self.is_core.sum()), DENSITY) + corona_thickness
        return max((bead_count / DENSITY) ** (1 / 3), 2 * radius + _SOLVENT_GAP, 2.5 * self.contact_distance)

    def build_micelle(self, chain_count: int, seed: int) -> System:
        return build_micelle(
            self.molecule,
            chain_count,
            self.is_core,
            self.compute_micelle_box_side(chain_count),
            solvent=self.solvent,
            density=DENSITY,
            bond_length=self.bond_length,
            rng=np.random.default_rng(seed),
        )
