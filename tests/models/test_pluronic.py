import numpy as np
import pytest

import mesoloop as ml
from mesoloop.analysis.micelles import SHAPE_NAMES
from mesoloop.models.pluronic import LENGTH_UNIT, compute_hlb


@pytest.mark.parametrize(
    ("grade", "formula", "published_hlb"),
    [("L64", "A3B9A3", 15), ("P65", "A5B9A5", 17), ("P104", "A4B18A4", 13), ("F68", "A18B9A18", 28)],
)
def test_grade_has_the_published_formula_and_hlb(grade, formula, published_hlb):
    model = ml.make_model("pluronic", grade=grade)
    assert model.formula == formula
    assert compute_hlb(*model.monomer_counts) == pytest.approx(published_hlb, abs=1.1)


def test_monomer_counts_are_mapped_to_beads():
    assert ml.make_model("pluronic", eo=27, po=63).formula == "A6B19A6"
    assert pytest.approx(0.9655, abs=1e-4) == LENGTH_UNIT


def test_presets_and_grade_defaults_follow_a_design_unless_overridden():
    model = ml.make_model("pluronic", box=12).with_design({"grade": "F68", "fidelity": "paper"})
    assert (model.box, model.duration, model.concentration, model.a_BW) == (12, 3000, 15, 35.228)
    assert model.with_design({"sampler": "dpd"}).duration == 30_000


def test_regrowth_is_the_default_for_micelles_but_not_for_exports():
    model = ml.make_model("pluronic", box=7)
    assert model.start(1).moves == [ml.ChainRegrowth("W")]
    assert model.with_design({"sampler": "dpd"}).start(1).moves == []
    assert model.create_setup(1).steps == 2400 / 0.03
    assert ml.make_model("surfactant", environment="water", box=6).start(1).moves == [ml.ChainRegrowth("water")]
    assert ml.make_model("surfactant", box=6).start(1).moves == []
    with pytest.raises(ml.InputError, match='needs environment = "water"'):
        ml.make_model("surfactant", sampler="regrowth").check()


def test_counting_insoluble_chains_gives_bounds_on_cmc_and_aggregation():
    results = ml.make_model("pluronic", box=7, concentration=12, a_BW=60, duration=300, route="counting").simulate(1)
    assert [results[name].bound for name in ("cmc", "aggregation")] == ["upper", "lower"]


def test_chains_identical_to_the_solvent_are_unimers():
    model = ml.make_model("pluronic", grade="P104", concentration=20, a_AW=25, a_BW=25, box=10, duration=45)
    results = model.simulate(1)
    assert results.details.plots[0].x[-1] > model.chain_count / 2  # random contacts do connect most chains
    assert (results["cmc"].bound, results["cmc"].value) == ("lower", pytest.approx(20, rel=0.02))
    assert (results["aggregation"].value, results["aggregation"].bound) == (1, None)
    ideal_rg = 0.75 * np.sqrt(26 / 6) * LENGTH_UNIT  # of a freely jointed chain of 26 beads; excluded volume swells it
    assert ideal_rg < results["rg"].value < 1.4 * ideal_rg


@pytest.mark.parametrize(("grade", "min_aggregation"), [("L64", 4), ("F68", 2.5)])
def test_micelles_at_the_fitted_repulsions_are_measured(grade, min_aggregation):
    model = ml.make_model("pluronic", grade=grade, box=12, duration=120)
    results = model.simulate(1)
    assert results["cmc"].bound is None
    assert results["cmc"].value < 0.9 * model.concentration
    assert results["aggregation"].value > min_aggregation


def test_run_is_extended_to_the_requested_precision():
    model = ml.make_model("pluronic", box=8, a_BW=25, duration=60, sample_interval=3)
    short_rg = model.evaluate({}, 1)["rg"]
    extended_rg = model.evaluate({"precision": 0.015}, 1)["rg"]
    assert extended_rg.error / extended_rg.value <= 0.015 < short_rg.error / short_rg.value


@pytest.mark.parametrize(
    ("settings", "advice"),
    [
        ({}, 'use fidelity = "standard".'),
        ({"duration": 20_000}, 'use fidelity = "standard".'),
        ({"duration": 100}, 'use fidelity = "standard" and duration = 15000.'),
        ({"fidelity": "standard", "duration": 100}, "use duration = 15000."),
    ],
)
def test_caveats_name_the_settings_that_override_the_fidelity(settings, advice):
    assert ml.make_model("pluronic", sampler="dpd", **settings).caveats()[-1].endswith(advice)


def test_observer_resumes_from_a_state_without_contact_statistics():
    """Format 1 checkpoints may hold only the series of the aggregation number and the shapes."""
    model = ml.make_model("pluronic", box=7, a_BW=25, duration=30)
    observer = model.observe(model.start(1), 1)
    observer.advance(20)
    state = observer.state_dict()
    series = state["analysis"]["_series"]
    state["analysis"]["_series"] = {name: series[name] for name in ("aggregation", *SHAPE_NAMES)}
    observer.load_state_dict(state)
    assert observer.compute_estimates()["cmc"].bound == "lower"


@pytest.mark.slow
def test_l64_at_the_papers_values_matches_the_reference_runs():
    """The reference is the mean of eight other seeds, with the standard deviation between them."""
    results = ml.make_model("pluronic", fidelity="standard", sampler="dpd", threads=2).evaluate({}, seed=1)
    for name, (mean, deviation) in {"rg": (2.317, 0.036), "aggregation": (12.8, 0.56)}.items():
        assert abs(results[name].value - mean) < 3.5 * deviation * np.sqrt(1 + 1 / 8)
    regrowth_cmc = ml.Estimate(1.93, 0.06)  # over 2,400 time units in a box of 19
    assert abs(results["cmc"].value - regrowth_cmc.value) < 3.5 * np.hypot(results["cmc"].error, regrowth_cmc.error)
    assert abs(results["rg"].value - 2.28) < 3 * results["rg"].error  # the experimental radius
