"""The search for the coupling at which a small micelle exchanges chains quickly with the solvent."""

import math

import numpy as np

from mesoloop.analysis.aggregates import AggregateFinder
from mesoloop.models.micelles.solution import ChainSolution

_CHAIN_COUNT = 16
_TARGET_UNIMER_COUNT = 0.8  # about 0.4 wt%
_UNIMER_COUNT_OFFSET = 0.15  # keeps the logarithm finite
_LOG_UNIMER_SLOPE = 8  # -d ln(unimers) / d ln(coupling), which is similar for all chains at the target
_INITIAL_CORE_REPULSION = 150  # summed over a chain's core beads; the target lies near 100
_MAX_LOG_STEP = 0.2
_ITERATION_COUNT = 10
_AVERAGED_ITERATION_COUNT = 5
_MAX_ITERATION_COUNT = 30


def find_exchange_coupling(solution: ChainSolution, iteration_time: float, seed: int) -> float:
    """Return the coupling, at most 1, at which a micelle of 16 chains has 0.8 free chains on average.

    Each iteration simulates for `iteration_time` and takes a Newton step in the logarithm of the coupling.
    """
    excess_repulsions = {frozenset(pair): a for pair, a in solution.compute_excess_repulsions(1).items()}
    core_repulsion = sum(
        excess_repulsions[frozenset((name, solution.solvent))]
        for name in solution.molecule.types
        if name in solution.core_types
    )
    log_couplings = [math.log(_INITIAL_CORE_REPULSION / max(core_repulsion, _INITIAL_CORE_REPULSION))]
    system = solution.build_micelle(_CHAIN_COUNT, seed)
    finder = AggregateFinder(system, solution.core_types, solution.contact_distance, solution.contacts)
    move = solution.create_micelle_box_move()
    remaining_count = _ITERATION_COUNT
    while remaining_count and len(log_couplings) <= _MAX_ITERATION_COUNT:
        simulation = solution.create_simulation(system, seed, math.exp(log_couplings[-1]), move)
        unimer_counts = []
        for _ in range(max(solution.count_steps(iteration_time) // move.interval, 1)):
            simulation.run(move.interval)
            system = simulation.system
            unimer_counts.append(np.count_nonzero(np.bincount(finder.label_chains(system)) == 1))
        count_ratio = (np.mean(unimer_counts) + _UNIMER_COUNT_OFFSET) / (_TARGET_UNIMER_COUNT + _UNIMER_COUNT_OFFSET)
        step = float(np.clip(math.log(count_ratio) / _LOG_UNIMER_SLOPE, -_MAX_LOG_STEP, _MAX_LOG_STEP))
        if remaining_count < _ITERATION_COUNT or any(unimer_counts):  # until then, the coupling is far too strong
            step /= 1 + (_ITERATION_COUNT - remaining_count) / 3
            remaining_count -= 1
        log_couplings.append(min(log_couplings[-1] + step, 0))
        if log_couplings[-3:] == [0, 0, 0]:
            return 1
    return math.exp(np.mean(log_couplings[-_AVERAGED_ITERATION_COUNT:]))
