import itertools
import json

import pytest

import mesoloop as ml

ROWS = "Sequence;arms;Y\n0011;2;4\n0101;2;3\n0110;2;2,5\n0110;3;1,5\n1001;2;\n1100;2;7\n"


def create_study(directory, model, design=""):
    (directory / "rows.csv").write_text(ROWS)
    text = f'[model]\nname = "table"\nfile = "rows.csv"\n{model}\n{design}\n[goal]\nminimize = "y"\n'
    (directory / "study.toml").write_text(text)
    return ml.read_study(directory)


@pytest.mark.parametrize(
    ("model", "design", "trial_count", "best_design"),
    [
        ('variables = ["sequence", "arms"]', "", 6, {"sequence": "0110", "arms": 3}),
        ("arms = 2", '[design]\nsequence = { alphabet = "01", length = 4 }', 5, {"sequence": "0110"}),
        (
            "",
            '[design]\nsequence = ["0011", "0101"]\narms = { low = 2, high = 2.5 }',
            2,
            {"sequence": "0101", "arms": 2},
        ),
    ],
)
def test_study_proposes_only_designs_in_the_table(tmp_path, model, design, trial_count, best_design):
    study = create_study(tmp_path, model, design)
    campaign = study.campaign()
    assert campaign.run(study.model.evaluate, 20).design == best_design
    assert len(campaign.trials()) == trial_count


def test_changed_table_is_rejected(tmp_path):
    study = create_study(tmp_path, 'variables = ["sequence", "arms"]')
    study.campaign().run(study.model.evaluate, 3)
    (tmp_path / "rows.csv").write_text(ROWS.replace("0011", "1010"))
    with pytest.raises(ml.InputError, match=r"model\.values was"):
        ml.read_study(tmp_path).campaign()


def test_simulate_looks_up_one_row(cli, tmp_path):
    (tmp_path / "rows.csv").write_text(ROWS)
    command = "simulate", "table", "--set", "file=rows.csv", "--set", "sequence=0110", "--json", "--set"
    assert json.loads(cli(*command, "arms=3.0").stdout)["Y"]["value"] == 1.5
    assert "has no row with" in cli(*command, "arms=4", ok=False).stderr


def test_default_strategy_finds_the_best_silicon_germanium_interface(shared):
    model = ml.make_model("table", file=str(shared / "data" / "mdts_sige16.csv"))
    space = ml.Space(sequence=ml.Sequence("01", counts={"0": 8, "1": 8}))
    fit = ml.Campaign(space, ml.Minimize("value")).run(model.evaluate, 90)
    assert fit.design["sequence"] in ("1111000011000011", "1100001100001111")


def create_model(directory, text, variables=("x",)):
    path = directory / f"{len(list(directory.iterdir()))}.csv"
    path.write_text(text)
    return ml.make_model("table", file=str(path), variables=list(variables))


@pytest.mark.parametrize(
    ("old", "new"),
    [("y,z", "z,y"), ("2.5", "<2.5"), ("y,z", "y (kPa),z"), ("0.1", "0.2"), ("1.5,", "1.6,"), ("dry", "wet")],
)
def test_identity_covers_the_whole_table(tmp_path, old, new):
    text = "x,y,z,z SD,note\n1.5,2.5,3,0.1,dry\n2,4,5,0.3,\n"
    identity = create_model(tmp_path, text).get_identity()
    assert create_model(tmp_path, text.replace(old, new)).get_identity() != identity
    reformatted = "Title\nnote;z;z SD;y;x\ndry;3,0;0,1;2,5;1,50\n;5;0,3;4;2\n"
    assert create_model(tmp_path, reformatted).get_identity() == identity


def test_editing_the_table_during_a_run_does_not_change_its_results(tmp_path):
    study = create_study(tmp_path, 'variables = ["sequence", "arms"]')
    (tmp_path / "rows.csv").write_text(ROWS.replace(";4", ";400"))
    assert study.model.evaluate({"sequence": "0011", "arms": 2}, 0)["Y"].value == 4


SOLVENTS = ["water", "ethanol", "methanol", "acetone", "toluene", "hexane", "benzene", "xylene"]


@pytest.mark.parametrize(
    ("values", "expected_type"),
    [
        ([prefix + name for prefix in ("", "dry", "wet") for name in SOLVENTS], ml.Choice),
        ([f"S{number}" for number in range(30)], ml.Choice),
        ([f"{number:03}" for number in range(30)], ml.Choice),
        ([row + column for row in "ABCDE" for column in "12345"], ml.Choice),
        (["".join(letters) for letters in itertools.product("AB", repeat=5)], ml.Sequence),
        (["".join(letters) for letters in itertools.product("01", repeat=5)], ml.Sequence),
        (["ACDEFGHIK" + "".join(pair) for pair in itertools.product("LMNPQ", repeat=2)], ml.Sequence),
    ],
)
def test_text_column_is_inferred_as_choice_or_sequence(tmp_path, values, expected_type):
    model = create_model(tmp_path, "x,y\n" + "".join(f"{value},{index}\n" for index, value in enumerate(values)))
    assert type(model.build_space(None)["x"]) is expected_type
    assert model.evaluate({"x": values[7]}, 0)["y"].value == 7


def test_case_variants_of_a_name_map_to_one_choice(tmp_path):
    model = create_model(tmp_path, "x,y\nWater,1\nwater,2\nwater,3\nethanol,4\n")
    assert model.build_space(None)["x"].values == ("water", "ethanol")
    assert {model.evaluate({"x": "water"}, seed)["y"].value for seed in range(3)} == {1, 2, 3}
    model = create_model(tmp_path, "x,y\nCo,1\nCO,2\n")
    with pytest.raises(ml.InputError, match="differ only in letter case"):
        model.build_space(None)
    assert model.evaluate({"x": "CO"}, 0)["y"].value == 2


@pytest.mark.parametrize(
    ("file", "variables", "row_count", "outputs"),
    [
        ("data/cofs.csv", ["b'void_fraction'", "b'N'", "b'S'"], 608, {"HF", "LF"}),
        ("data/AgNP_dataset.csv", ["QAgNO3", "Qpva", "Qtsc", "Qseed", "Qtot"], 3295, {"loss"}),
        ("data/jablonka_dispersants.csv", ["sequence"], 3125, {"deltaGmin", "deltaGmax", "Rg"}),
    ],
)
def test_public_tables_are_read(shared, file, variables, row_count, outputs):
    model = ml.make_model("table", file=str(shared / file), variables=variables)
    assert f"{row_count:,} rows" in model.summary()
    assert outputs <= model.evaluate(model.build_space(None).center, 0).keys()


FIDELITY_STUDY = """
[model]
name = "table"
file = "rows.csv"
{settings}
[design]
x = {{ low = 0, high = 9 }}
level = {{ costs = {{ low = 0.1, high = 1 }} }}
[goal]
minimize = "y"
"""
WIDE_ROWS = "x,LF,HF\n" + "".join(f"{x},{(x - 5) ** 2 - 9 if x else ''},{(x - 6) ** 2}\n" for x in range(10))
LONG_ROWS = "x,level,y\n0,high,36\n" + "".join(
    f"{x},low,{(x - 5) ** 2 - 9}\n{x},high,{(x - 6) ** 2}\n" for x in range(1, 10)
)
LEVEL_COLUMNS = 'level_columns = { y = { low = "LF", high = "HF" } }'


def create_fidelity_study(directory, rows, settings):
    (directory / "rows.csv").write_text(rows)
    (directory / "study.toml").write_text(FIDELITY_STUDY.format(settings=settings))
    return ml.read_study(directory)


@pytest.mark.parametrize(("rows", "settings"), [(WIDE_ROWS, LEVEL_COLUMNS), (LONG_ROWS, "")], ids=["wide", "long"])
def test_table_with_fidelity_levels_gives_the_answer_of_the_last_level(tmp_path, rows, settings):
    study = create_fidelity_study(tmp_path, rows, settings)
    assert study.space.size == 19  # x = 0 has no cheap value
    campaign = study.campaign()
    assert campaign.run(study.model.evaluate, 15).design == {"x": 6, "level": "high"}
    trials = campaign.trials()
    assert set(trials.level) == {"low", "high"}
    assert trials.y.tolist() == ((trials.x - 6) ** 2).where(trials.level == "high", (trials.x - 5) ** 2 - 9).tolist()


@pytest.mark.parametrize(
    ("rows", "settings", "message"),
    [
        (WIDE_ROWS, "", "no column 'level'.*level_columns"),
        (WIDE_ROWS, LEVEL_COLUMNS.replace("low", "quick"), "no column of 'y' for the level 'low'"),
        (WIDE_ROWS, LEVEL_COLUMNS.replace("LF", "LFF"), "LFF"),
        (WIDE_ROWS, LEVEL_COLUMNS.replace("LF", "x"), "'x' in level_columns must hold numbers"),
        (LONG_ROWS, LEVEL_COLUMNS, "fidelity variable that is not a column"),
    ],
    ids=["absent", "unknown-level", "unknown-column", "variable", "long"],
)
def test_wrong_level_columns_are_refused(tmp_path, rows, settings, message):
    with pytest.raises(ml.InputError, match=message):
        create_fidelity_study(tmp_path, rows, settings)
