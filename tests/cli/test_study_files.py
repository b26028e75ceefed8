"""Reading and validating study files."""

from importlib import resources

import pytest
from hypothesis import given
from hypothesis import strategies as st

import mesoloop as ml

TEMPLATE = (resources.files("mesoloop.models") / "pluronic.toml").read_text()


@pytest.fixture(scope="module")
def parse_study(tmp_path_factory):
    path = tmp_path_factory.mktemp("study") / "study.toml"

    def read_text(text):
        path.write_bytes(text.encode())
        study = ml.read_study(path)
        study.create_strategy()
        return study

    return read_text


@pytest.mark.parametrize(
    "text",
    [
        "\ufeff" + TEMPLATE.replace("\n", "\r\n\r\n"),
        TEMPLATE.upper(),
        TEMPLATE.lower(),
        TEMPLATE.replace("low = 25,", 'low = "25",').replace("trials = 20", "trials = 20.0"),
    ],
)
def test_encoding_case_and_quoting_do_not_change_study(parse_study, text):
    expected = parse_study(TEMPLATE)
    study = parse_study(text)
    assert study.model == expected.model
    assert study.space == expected.space
    assert study.goal.targets == expected.goal.targets
    assert study.run == expected.run


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('fidelity = "quick"', 'fidelty = "quick"', r"key in \[model\] 'fidelty'. Did you mean 'fidelity'"),
        ('"quick" ', '"quik" ', "Did you mean 'quick'"),
        ('"pluronic"', '"pluronics"', "Did you mean 'pluronic'"),
        ("a_AW = {", "aAW = {", "Did you mean 'a_AW'"),
        ("[design]", "[desing]", "Did you mean 'design'"),
        ("aggregation = 10", "agregation = 10", "Did you mean 'aggregation'"),
        ("trials = 20", "trails = 20", "Did you mean 'trials'"),
        ("high = 30", "hihg = 30", "a_AW in .design.*Did you mean 'high'"),
        ("high = 30", "high = 20", r"a_AW in \[design\]: low .* must be below high"),
        ("low = 25", "low = -5", "a_AW = -5"),
        ("trials = 20", "trials = true", "trials = true"),
        ("trials = 20", "trials = 1e9", "less than or equal to 100000"),
        ("cmc = 2.5", "cmc = 2,5", "not valid TOML.*line 16.*decimal point"),
        ("cmc = 2.5", "cmc = 0", "cmc is compared by ratio"),
        ('grade = "L64"', 'grade = "L64"\na_BW = 35', "fixed in .model. and varied"),
        ('grade = "L64"', 'grade = "L64"\neo = 13', "either grade, or both"),
        ('grade = "L64"', "box = 3", "under two chains"),
        ("seed = 1", 'strategy = "grid"\ngrid = { a_AW = [1, 2] }', "must hold values that lie within"),
    ],
)
def test_invalid_study_error_names_key_and_suggests_correction(parse_study, old, new, message):
    with pytest.raises(ml.InputError, match=message):
        parse_study(TEMPLATE.replace(old, new))


VALUES = ["0", "-1", "2.5", "nan", "true", '"x"', "[]", "[[1]]", '["a", 2]', "{}", "{ low = 1 }", "1979-05-27", "1e400"]


@given(st.sampled_from([line for line in TEMPLATE.splitlines() if line[:1].isalpha()]), st.sampled_from(VALUES))
def test_any_value_is_accepted_or_raises_input_error(parse_study, line, value):
    try:
        assert parse_study(TEMPLATE.replace(line, f"{line.split()[0]} = {value}")).space
    except ml.InputError as error:
        assert "study.toml" in str(error)


def test_grid_strategy_defaults_to_40_published_points(parse_study):
    study = parse_study(TEMPLATE.replace("# strategy", "strategy"))
    assert study.create_strategy().list_designs(study.space) == [
        {"a_AW": a, "a_BW": b} for a in range(26, 31) for b in range(30, 45, 2)
    ]


@pytest.mark.parametrize("name", ["star", "surfactant"])
def test_interface_template_is_valid(parse_study, name):
    assert parse_study((resources.files("mesoloop.models") / f"{name}.toml").read_text()).goal == ml.Minimize("tension")


def test_range_of_integer_setting_is_integer_variable(parse_study):
    assert type(parse_study(TEMPLATE.replace("a_AW = {", "contacts = {")).space["contacts"]) is ml.Integer
