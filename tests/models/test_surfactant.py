import json

import numpy as np
import pytest

import mesoloop as ml

SHORT_RUN_SETTINGS = {"box": 8, "height": 14, "duration": 300}


def test_surfactant_lowers_the_tension():
    model = ml.make_model("surfactant", **SHORT_RUN_SETTINGS)
    bare = model.evaluate({"coverage": 0}, 1)
    covered = model.evaluate({"coverage": 3.2}, 1)
    difference_error = np.hypot(bare["tension"].error, covered["tension"].error)
    assert bare["tension"].value - covered["tension"].value > 5 * difference_error
    assert np.isnan(bare["layer_width"].value)
    assert 1 < covered["layer_width"].value < 4


def test_bare_tension_matches_groot_and_warrens_fit():
    chi = 0.286 * (60 - 25)
    expected = 0.75 * 3 * chi**0.26 * (1 - 2.36 / chi) ** 1.5
    tension = ml.make_model("surfactant", coverage=0, dt=0.02).evaluate({}, 1)["tension"]
    expected_error = 0.02 / 0.75 * expected  # The uncertainty of their prefactor.
    assert abs(tension.value - expected) < 3 * np.hypot(tension.error, expected_error)


def test_miscible_liquids_give_no_tension():
    tension = ml.make_model("surfactant", a_oil_water=25, **SHORT_RUN_SETTINGS).evaluate({}, 1)["tension"]
    assert np.isnan(tension.value)
    assert "interface is lost" in tension.warning


def test_star_of_custom_bead_types_aggregates_in_water(cli):
    settings = (
        "sequence=0011 arms=3 environment=water box=9 concentration=8 duration=30 a_0_water=45 a_water_1=25 a_0_1=45"
    )
    process = cli("simulate", "surfactant", "--json", *(f"--set={setting}" for setting in settings.split()))
    assert "3 arms of 0011" in process.stderr
    assert json.loads(process.stdout)["aggregation"]["value"] > 1.5


def test_surfactant_identical_to_water_forms_no_micelles():
    settings = {"sequence": "T" * 12, "a_T_water": 25, "concentration": 30, "box": 8, "duration": 60}
    results = ml.make_model("surfactant", environment="water", **settings).simulate(1)
    assert (results["cmc"].bound, results["aggregation"].value) == ("lower", 1)


def test_design_overrides_a_repulsion_in_any_case_and_type_order():
    model = ml.make_model("surfactant", a_water_h=30).with_design({"A_H_WATER": 20})
    assert model.compute_repulsions()["H", "water"] == 20


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"sequence": "HHX"}, "a_H_X is missing"),
        ({"a_H_watr": 30}, "Did you mean 'a_H_water'"),
        ({"covrage": 1}, "Did you mean 'coverage'"),
        ({"a_H_T": "high"}, "a_H_T must be a finite number"),
        ({"coverage": 20}, "over half of the box"),
    ],
)
def test_invalid_setting_raises_an_error_that_names_it(settings, message):
    with pytest.raises(ml.InputError, match=message):
        ml.make_model("surfactant", **settings).check()
