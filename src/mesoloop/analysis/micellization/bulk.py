"""The size distribution of a bulk solution: mass action between aggregates that exclude each other as hard spheres."""

import math

import numpy as np
from scipy.optimize import brentq

from mesoloop.analysis.micellization.free_energy import AggregateCurves
from mesoloop.system.system import FloatArray

_MAX_PACKING_FRACTION = 0.4  # Soft coronas overlap before hard spheres would freeze.
_MAX_ITERATIONS = 200
_MIXING_FRACTION = 0.5


def solve_log_densities(curves: AggregateCurves, chain_density: float) -> FloatArray:
    """Return ln of the aggregates per unit volume at each size, for `chain_density` chains per unit volume."""
    sizes = np.arange(1, len(curves.free_energies) + 1)
    contact_radii = np.cbrt(3 * np.maximum(curves.excluded_volumes, 1e-9) / (4 * math.pi))
    diameters = np.maximum(2 * contact_radii - contact_radii[0], contact_radii[0])
    excess_potentials = np.zeros(len(sizes))
    for _ in range(_MAX_ITERATIONS):
        log_densities = conserve_mass(curves.free_energies + excess_potentials, chain_density)
        change = _compute_hard_sphere_potentials(np.exp(log_densities), diameters) - excess_potentials
        if np.abs(change / sizes).max() < 1e-5:
            break
        excess_potentials += _MIXING_FRACTION * change
    return log_densities


def conserve_mass(free_energies: FloatArray, chain_density: float) -> FloatArray:
    """Return ln c(n) = n ln z - G(n), at the activity z for which the aggregates hold `chain_density` chains."""
    sizes = np.arange(1, len(free_energies) + 1)

    def compute_log_excess(log_activity: float) -> float:
        return math.log(max(float(sizes @ np.exp(sizes * log_activity - free_energies)), 1e-300) / chain_density)

    # At this activity, one size alone holds all the chains.
    max_log_activity = ((np.log(chain_density / sizes) + free_energies) / sizes).min() + 1e-9
    return sizes * brentq(compute_log_excess, max_log_activity - 20, max_log_activity, xtol=1e-9) - free_energies


def _compute_hard_sphere_potentials(densities: FloatArray, diameters: FloatArray) -> FloatArray:
    """Return the excess chemical potential of each component of a mixture, by scaled-particle theory [kT]."""
    packing_fraction = math.pi / 6 * float(densities @ diameters**3)
    diameters = diameters * min(_MAX_PACKING_FRACTION / packing_fraction, 1) ** (1 / 3)
    void_fraction = 1 - min(packing_fraction, _MAX_PACKING_FRACTION)
    xi0, xi1, xi2 = (math.pi / 6 * densities @ diameters**power / void_fraction for power in range(3))
    coefficients = [xi0 + 3 * xi1 * xi2 + 3 * xi2**3, 3 * xi1 + 4.5 * xi2**2, 3 * xi2, -math.log(void_fraction)]
    return np.polyval(coefficients, diameters)
