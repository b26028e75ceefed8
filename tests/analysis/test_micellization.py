import math

import numpy as np
import pytest
from scipy.optimize import brentq

import mesoloop as ml
from mesoloop.analysis.micelle_threshold import compute_micelle_threshold
from mesoloop.analysis.micellization.bulk import solve_log_densities
from mesoloop.analysis.micellization.finite_size import correct_finite_size
from mesoloop.analysis.micellization.free_energy import AggregateCurves, BoxSums, fit_aggregate_curves
from mesoloop.analysis.micellization.shapes import SHAPE_ROW_COUNT
from mesoloop.analysis.micellization.size_sums import Row


def generate_partitions(total, max_part):
    if total == 0:
        yield []
    for part in range(min(total, max_part), 0, -1):
        for rest in generate_partitions(total - part, part):
            yield [part, *rest]


def enumerate_box(compute_free_energies, chain_count, volume):
    """Return the (states, sizes) counts of independent aggregates in a box, and each state's probability."""
    partitions = generate_partitions(chain_count, chain_count)
    counts = np.array([np.bincount(parts, minlength=chain_count + 1)[1:] for parts in partitions], float)
    log_weights = counts @ (math.log(volume) - compute_free_energies(np.arange(1, chain_count + 1)))
    log_weights -= np.vectorize(math.lgamma)(counts + 1).sum(axis=1)
    weights = np.exp(log_weights - log_weights.max())
    return counts, weights / weights.sum()


def compute_micelle_free_energies(sizes):
    """A surface term and a crowding term, which together prefer about 14 chains."""
    return -12 * (sizes - 1) + 7 * (sizes ** (2 / 3) - 1) + 0.06 * (sizes**2 - 1)


def compute_bulk_weights(compute_free_energies, chain_density):
    sizes = np.arange(1, 200)

    def compute_weights(log_activity):
        return sizes * np.exp(np.minimum(sizes * log_activity - compute_free_energies(sizes), 50)) / chain_density

    return sizes, compute_weights(brentq(lambda log_activity: compute_weights(log_activity).sum() - 1, -30, 0))


def create_exact_box_sums(chain_count, coupling):
    """Return the sums of 10,000 frames, for a free energy that is proportional to the coupling."""
    volume = 50 * chain_count
    sizes = np.arange(1, chain_count + 1)
    counts, weights = enumerate_box(lambda sizes: coupling * compute_micelle_free_energies(sizes), chain_count, volume)
    table = np.zeros((Row.SHAPES + SHAPE_ROW_COUNT, chain_count))
    table[[Row.COUNT, Row.MEASURED_COUNT]] = table[Row.SHAPES :] = weights @ counts
    table[Row.PAIR_COUNT] = weights @ ((counts - (sizes == 1)) * counts[:, :1])
    table[Row.EXCESS_ENERGY] = table[Row.COUNT] * (3 * sizes + coupling * compute_micelle_free_energies(sizes))
    return BoxSums(10_000 * table, volume)


def test_mass_action_and_integration_recover_the_free_energies_of_exact_boxes():
    couplings = [0.8, 1.1, 1.5]
    boxes = [[create_exact_box_sums(count, coupling) for count in (1, 4, 8, 16)] for coupling in couplings]
    sizes = np.arange(1, 17)
    free_energies = fit_aggregate_curves(couplings, boxes).free_energies[:16]
    assert free_energies / sizes == pytest.approx(1.5 * compute_micelle_free_energies(sizes) / sizes, abs=0.03)


@pytest.mark.parametrize(("binding_energy", "expected_bound"), [(5, None), (6, "lower")])
def test_finite_size_correction_recovers_the_bulk_from_an_exact_box(binding_energy, expected_bound):
    def compute_free_energies(sizes):
        return -binding_energy * (sizes - 1) + 1.5 * np.log(np.minimum(sizes, 8))

    chain_count, volume = 20, 1000
    states, probabilities = enumerate_box(compute_free_energies, chain_count, volume)
    counts = states[np.random.default_rng(0).choice(len(states), 4000, p=probabilities)]
    box_aggregation = counts.mean(axis=0) @ np.arange(1, chain_count + 1) ** 2 / chain_count
    shape_tables = np.repeat(counts[:, None], SHAPE_ROW_COUNT, axis=1)
    estimates = {
        "aggregation": ml.Estimate(box_aggregation, 1),
        "rg": ml.Estimate(1, 1),
        "cmc": ml.Estimate(5, bound="lower"),
    }
    corrected, systematic_errors = correct_finite_size(estimates, counts, shape_tables, 5)

    sizes, weights = compute_bulk_weights(compute_free_energies, chain_count / volume)
    assert corrected["aggregation"].bound == expected_bound
    if expected_bound:
        assert corrected["aggregation"].value == box_aggregation < weights @ sizes
        return
    error = math.hypot(corrected["aggregation"].error, systematic_errors["aggregation"])
    assert abs(corrected["aggregation"].value - weights @ sizes) < 3 * error < weights @ sizes - box_aggregation
    assert corrected["cmc"] == estimates["cmc"]


@pytest.mark.parametrize(("excluded_volume", "tolerance"), [(1e-6, 1e-5), (2, 0.01)])
def test_dimerization_follows_the_second_virial_coefficients_of_hard_spheres(excluded_volume, tolerance):
    chain_density = 0.02
    free_energies = np.array([0, 3, 100])
    curves = AggregateCurves(free_energies, np.full(3, excluded_volume), {}, 3, np.zeros((1, 3)))
    unimers, dimers, _ = np.exp(solve_log_densities(curves, chain_density))
    assert unimers + 2 * dimers == pytest.approx(chain_density)
    # A dimer of the unimer's diameter frees the volume that one particle excludes.
    assert dimers / unimers**2 == pytest.approx(math.exp(-3 + excluded_volume * chain_density), rel=tolerance)


def test_threshold_ignores_a_tail_of_micelles_in_contact():
    sizes = np.arange(1, 120)
    counts = 5 * sizes**-2.2 + 0.1 * np.exp(-((sizes - 14) ** 2) / 50)
    tail = 0.003 * np.exp(-((sizes - 40) ** 2) / 300)
    assert compute_micelle_threshold(counts + tail) == pytest.approx(compute_micelle_threshold(counts), abs=1)


def test_rods_without_a_peak_count_as_micelles():
    sizes = np.arange(1, 150)
    counts = 3 * np.exp(-sizes / 20) / sizes
    aggregation = counts @ sizes**2 / (counts @ sizes)
    assert compute_micelle_threshold(counts) <= aggregation * (1 + 1e-9)
