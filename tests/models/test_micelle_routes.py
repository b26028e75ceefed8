import math
import re

import numpy as np
import pytest

import mesoloop as ml
from mesoloop.analysis.aggregates import AggregateFinder
from mesoloop.analysis.micellization.size_sums import Row
from mesoloop.learn.trial import EvaluationContext, Stage, current_context
from mesoloop.models.micelles.job import MicelleJob


def make_surfactant(sequence, **settings):
    return ml.make_model("surfactant", environment="water", sequence=sequence, **settings)


def assert_agreement(first, second, names=("cmc", "aggregation", "rg", "unimer_concentration")):
    for name in names:
        assert abs(first[name].value - second[name].value) < 3 * math.hypot(first[name].error, second[name].error)


@pytest.mark.parametrize("formula", ["H3T9H3", "T6H5", "T(T2H3)3", "T4"])
def test_prepared_micelle_is_one_aggregate_with_a_dry_core(formula):
    solution = make_surfactant(formula).create_solution()
    system = solution.build_micelle(24, seed=1)
    assert len(system) / system.volume == pytest.approx(3, rel=1e-3)
    radii = np.linalg.norm(system.positions - system.box / 2, axis=1)
    assert np.median(radii[system.types == "T"]) < radii[system.types == "water"].min()
    assert AggregateFinder(system, "T")(system).sizes.max() >= 22
    bond_vectors = np.diff(system.positions[system.bonds], axis=1)
    assert np.linalg.norm(bond_vectors, axis=2).max() < 1.2


def test_excess_energy_is_the_derivative_of_the_engines_energy_in_the_coupling():
    solution = make_surfactant("T3H2", a_H_water=22, a_T_T=27).create_solution()
    system = solution.build_micelle(8, seed=1)
    energies = [solution.create_simulation(system, 1, coupling, None).measure().potential_energy for coupling in (0, 1)]
    sampler = solution.create_sampler(system, coupling=1)
    table = sampler.allocate_table()
    sampler.add_measurements(table, system, np.random.default_rng(0))
    assert table[Row.EXCESS_ENERGY].sum() == pytest.approx(energies[1] - energies[0], abs=0.05)


def test_probes_measure_the_excluded_volume_of_a_bead():
    solution = make_surfactant("T", contact_distance=1.5).create_solution()
    system = solution.build_micelle(1, seed=1)
    sampler = solution.create_sampler(system, coupling=1)
    table = sampler.allocate_table()
    rng = np.random.default_rng(0)
    for _ in range(10):
        sampler.add_measurements(table, system, rng)
    expected = 4 / 3 * math.pi * 1.5**3
    error = math.sqrt(expected * system.volume / 15_000)
    assert abs(table[Row.EXCLUDED_VOLUME, 0] / 10 - expected) < 4 * error


def test_free_energy_route_resolves_a_cmc_far_below_one_chain_and_resumes_exactly():
    model = make_surfactant("T5H2", duration=24, length_unit=0.7)
    job, resumed_job = (model.create_schedule(seed=1).job for _ in range(2))
    job.advance(10)
    resumed_job.load_state_dict(job.state_dict())
    results, resumed_results = [each.advance(10) or each.compute_estimates() for each in (job, resumed_job)]
    assert results == resumed_results
    results = job.complete_estimates(results)
    assert results["cmc"].bound is None
    assert results["cmc"].value < model.concentration / model.chain_count
    assert results["cmc_millimolar"].value == pytest.approx(results["cmc"].value * 20.75, rel=1e-3)
    assert results.keys() == model.outputs.keys()


def test_one_weight_percent_of_water_beads_has_the_molarity_of_water():
    model = make_surfactant("T", length_unit=0.6463, millimolar=55_400 / 3 / 100)  # three molecules in a bead
    assert model.weight_percent == pytest.approx(1, rel=0.005)


def test_search_trial_ends_early_only_if_it_is_far_from_its_target(monkeypatch):
    sample_counts = []
    monkeypatch.setattr(MicelleJob, "advance", lambda _, unit_count: sample_counts.append(unit_count))
    monkeypatch.setattr(MicelleJob, "compute_estimates", lambda _: {"aggregation": ml.Estimate(10, 0.5)})
    monkeypatch.setattr(MicelleJob, "complete_estimates", lambda _, estimates: estimates)
    monkeypatch.setattr(MicelleJob, "build_details", lambda _: ml.Details())

    def count_samples(target, stage=Stage.SEARCH, **settings):
        sample_counts.clear()
        with current_context.set(EvaluationContext(stage, {"aggregation": ml.Target(target)})):
            ml.make_model("pluronic", **settings).simulate(1)
        return sum(sample_counts)

    assert count_samples(12) == count_samples(30, duration=300) == count_samples(30, Stage.CONFIRMATION) == 100
    assert count_samples(30) == count_samples(3) == 37


@pytest.mark.parametrize(
    ("settings", "targets", "message"),
    [
        ({"grade": "P104"}, {"cmc": 0.002, "rg": 5.36, "aggregation": 81}, None),
        ({"grade": "F68"}, {"cmc": 10, "rg": 2.3, "aggregation": 3.5}, None),
        ({"grade": "P104", "sampler": "dpd"}, {"cmc": 0.002}, 'below the 0.26 wt%.*sampler = "regrowth"'),
        ({"grade": "P104", "sampler": "dpd"}, {"aggregation": 81}, "above the 13 chains.*box = 36"),
        ({"grade": "P104"}, {"aggregation": 200}, "above the 128 chains.*higher fidelity"),
        ({}, {"cmc": 10}, "no micelles would form. Use concentration = 20"),
        ({}, {"cmc_millimolar": 40}, "no micelles would form"),
        ({}, {"rg": 30}, "needs micelles of more than"),
        ({}, {"rg": 1.5, "aggregation": 50}, "contradict each other"),
    ],
)
def test_unreachable_target_gets_a_warning_with_its_remedy(settings, targets, message):
    model = ml.make_model("pluronic", **settings)
    warnings = model.get_target_warnings({}, {name: ml.Target(value) for name, value in targets.items()})
    assert len(warnings) == bool(message)
    assert not message or re.search(message, warnings[0])


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"route": "free_energy", "sampler": "dpd"}, 'needs sampler = "regrowth"'),
        ({"route": "free_energy", "concentration": 40}, "at most 25 wt%"),
        ({"route": "counting", "concentration": 0.001}, "under two chains"),
        ({"millimolar": 10}, "needs length_unit"),
        ({"millimolar": 1e6, "length_unit": 1}, "Check length_unit"),
        ({"sequence": "T6H5)"}, "Cannot parse"),
        ({"sequence": "T2000"}, "at most 1,000 beads"),
        ({"sequence": "T(H)2", "arms": 2}, "needs a linear sequence"),
    ],
)
def test_invalid_micelle_setting_is_refused_by_name(settings, message):
    with pytest.raises(ml.InputError, match=message):
        ml.make_model("surfactant", environment="water", **settings).check()


def test_digits_are_repeat_counts_unless_a_repulsion_names_them():
    assert make_surfactant("t6h5").molecule == make_surfactant("TTTTTTHHHHH").molecule
    assert make_surfactant("T2", a_2_water=25, a_2_T=45).molecule.types == ("T", "2")


@pytest.mark.slow
def test_free_energy_route_agrees_with_counting():
    counted = make_surfactant("T3H3", route="counting", box=17, duration=1200, equilibration=200).simulate(2)
    assert_agreement(make_surfactant("T3H3", route="free_energy", duration=600).simulate(2), counted)


@pytest.mark.slow
def test_quick_l64_agrees_with_a_box_of_30():
    """The reference is the uncorrected average over 900 time units in that box."""
    reference = {
        "cmc": ml.Estimate(1.92, 0.08),
        "aggregation": ml.Estimate(16.7, 0.64),
        "rg": ml.Estimate(2.542, 0.039),
    }
    assert_agreement(ml.make_model("pluronic", duration=900).simulate(2), reference, reference)
