import json
import os
import re
import subprocess
import sys
from pathlib import Path

import openpyxl
import pytest

import mesoloop as ml
from mesoloop.learn.trial import State

MODEL = """
import mesoloop as ml

class Line(ml.Model):
    is_instant = True
    x: float
    gain: float = 1

    @property
    def outputs(self):
        return {"y": ml.Output("nm"), "z": ml.Output(by_ratio=True)} if self.gain else {"w": ml.Output()}

    def simulate(self, seed):
        return {"y": self.gain * self.x, "z": 1 + self.x**2}

    def get_target_warnings(self, design, targets):
        return [f"x is {self.x:g} at a = {design['a']:g}, target {targets['y'].value:g}"] if self.x > 9 else []
"""
HEAD = """
[model]
name = "model.py:Line"
x = "{{ a + b * temperature }}"
[design]
a = { low = 0, high = 2 }
b = { low = 0, high = 0.3 }
[run]
trials = 7
confirmations = 1
"""
CONDITIONS = """
[[condition]]
name = "cold"
temperature = 20
match = { y = 3 }
[[condition]]
name = "hot"
temperature = 60
gain = 2
match = { Y = 14 }
[[condition]]
name = "warm"
temperature = 40
"""
FILE_GOAL = '[goal]\nconditions = "table.csv"\n'


@pytest.fixture
def read_study(write_files):
    def read(text, table="", **files):
        return ml.read_study(write_files({"model.py": MODEL, "study.toml": text, "table.csv": table} | files))

    return read


def describe_conditions(study):
    return [(condition.name, condition.values, condition.targets) for condition in study.conditions]


def test_every_command_works_with_conditions(run_cli, write_files, tmp_path, monkeypatch):
    write_files({"model.py": MODEL, "study.toml": HEAD + CONDITIONS})
    plan = run_cli("plan", ".")
    assert "warm (predicted): Line" in plan.stdout
    assert "7 of 7 trials to run, with 2 conditions in each trial" in plan.stdout
    assert plan.stderr == "Warning: hot: x is 10 at a = 1, target 14\n"
    simulated = run_cli("simulate", ".", "--condition", "HOT", "--set", "a=2", "--set", "Temperature=10", "--json")
    assert json.loads(simulated.stdout)["y"]["value"] == pytest.approx(2 * (2 + 0.15 * 10))

    answer = run_cli("run", ".").stdout
    (row,) = [line.split() for line in answer.splitlines() if line.strip().startswith("warm.y (nm)")]
    assert float(row[2]) == pytest.approx(5, abs=0.1)
    assert "0 pending, 14 done, 0 failed" in run_cli("status", ".").stdout
    run_cli("export", ".", "--csv", "trials.csv")
    assert "0 new, 7 already stored" in run_cli("tell", ".", "trials.csv").stdout
    assert run_cli("ask", ".", "-n", "1").stdout.startswith("trial,a,b,cold.y,cold.y_error,hot.y,hot.y_error")


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("* temperature", "* temprature", r"x in \[model\].*'temprature'.*Did you mean 'temperature'"),
        ("temperature = 40", "", r"The condition 'warm': x in \[model\].*'temperature'"),
        ("gain = 2", "gain = 0", "The condition 'hot': Unknown output in match 'Y'.*Choose from: w"),
        ("gain = 2", "gian = 2", "The condition 'hot': Unknown key 'gian'. Did you mean 'gain'"),
        ("gain = 2", 'gain = "two"', "The condition 'hot': gain = 'two'"),
        ("gain = 2", "b = 2", "'b' is both a design variable and a key of the condition 'hot'"),
        ("{{ a + b", "{{ b", r"Unknown variable in \[design\] 'a'"),
        ("{{ a + b", "{{ 1 / a + b", r"The condition 'cold': x in \[model\].*1 / a"),
        ('"{{ a + b * temperature }}"', "{{ a }}", "An expression needs straight quotes"),
        ("[run]", 'constraints = ["a < 1"]\n[run]', r"constraints belongs in \[goal\]"),
        ('name = "warm"', "", r"\[\[condition\]\] 3 needs a name"),
        ("match =", "# match =", "give a condition a match"),
        ("[run]", '[goal]\nconstraints = "y < 2"\n[run]', "'y'"),
    ],
)
def test_invalid_condition_is_named_before_anything_runs(read_study, tmp_path, old, new, message):
    with pytest.raises(ml.InputError, match=message):
        read_study((HEAD + CONDITIONS).replace(old, new))
    assert not (tmp_path / "study.results").exists()


def test_goal_may_name_the_conditions_outputs(read_study):
    study = read_study(HEAD + CONDITIONS + '[goal]\nmatch = { warm.z = 26 }\nconstraints = ["hot.z <= 60"]')
    assert study.goal.required_outputs == ["cold.y", "hot.y", "warm.z", "hot.z"]
    assert study.goal.get_target("warm.z") == ml.Target(26, log=True)


def test_changed_expression_or_constant_conflicts_with_the_stored_trials(read_study):
    text = HEAD.replace("[design]", "shift = 0\n[design]").replace("{{ a", "{{ shift + a") + CONDITIONS
    campaign = read_study(text).campaign()
    campaign.tell(campaign.ask(), {"cold.y": 1, "hot.y": 2})
    for old, new in ("shift + a", "shift * 2 + a"), ("shift = 0", "shift = 1"), ("gain = 2", "gain = 3"):
        with pytest.raises(ml.InputError, match="made with other settings"):
            read_study(text.replace(old, new)).campaign()
    assert read_study(text.replace("temperature = 40", "temperature = 45").replace("Y = 14", "y = 9")).campaign()


@pytest.mark.parametrize(
    "table",
    [
        "name,temperature,gain,y\ncold,20,,3\nhot,60,2,14\nwarm,40,,\n",
        "\ufeffMeasured in May\n\nSample;Temperature (°C);Gain;Y [Å];notes\n"
        "cold;20,0;n/a;30;x\nhot;60;2;140;\nwarm;40;;n.d.;",
    ],
)
def test_conditions_from_a_table_equal_those_in_the_study_file(read_study, table):
    def evaluate_conditions(study):
        models = [study.create_model(condition=condition.name) for condition in study.conditions]
        return study.goal.targets, [(model.x, model.gain) for model in models]

    expected = evaluate_conditions(read_study(HEAD + CONDITIONS))
    assert evaluate_conditions(read_study(HEAD + FILE_GOAL, table)) == expected


def test_workbook_gives_names_scales_and_bounds(read_study, tmp_path):
    workbook = openpyxl.Workbook()
    for row in ["temperature", "y", "y_error", "z"], [20, 3, 0.1, "8 ± 2"], [60.5, 7, 0.2, "< 50"]:
        workbook.active.append(row)
    workbook.save(tmp_path / "table.xlsx")
    study = read_study(HEAD + FILE_GOAL.replace("csv", "xlsx"))
    assert describe_conditions(study) == [
        ("20", {"temperature": 20}, {"y": ml.Target(3, scale=0.1), "z": ml.Target(8, True, 0.25)}),
        ("60.5", {"temperature": 60.5}, {"y": ml.Target(7, scale=0.2), "z": ml.Target(50, True, bound="upper")}),
    ]
    assert "'y' is the target for y (scaled by its error)" in study.notes[0]


@pytest.mark.parametrize(
    ("table", "message"),
    [
        ("temperature,y\n20,3\n20,4\n", "lines 2 and 3 are both the condition '20'"),
        ("temperature,y (s)\n20,3\n", "is in 's', but the model gives y in 'nm'"),
        ("temperature,size\n20,3\n", "no column is a declared output"),
        ("T,y\n20,3\n", "'temperature'"),
        ("temperature,z\n20,0\n", "line 2, column 'z': .* above 0"),
        ("name,temperature,y\na,20,3\nTotal,20,3\n", "line 3: 'Total' looks like a summary"),
        ("temperature,y\nn/a,3\n20,4\n", "table.csv, line 2.*'temperature'"),
        ("temperature,y\n", "no conditions below its header"),
        ("temperature,y\n" + "".join(f"{index},1\n" for index in range(201)), "past the limit of 200"),
    ],
    ids=range(9),
)
def test_invalid_table_of_conditions_is_refused(read_study, table, message):
    with pytest.raises(ml.InputError, match=message):
        read_study(HEAD + FILE_GOAL, table)


def test_function_gets_the_variables_the_expressions_and_the_columns(read_study):
    text = HEAD.replace('"model.py:Line"', '"python"\nfunction = "f.py:f"') + FILE_GOAL + 'match = ["y"]'
    table = "TEMPERATURE,solvent,y,source\n20,water,3,a book\n"
    study = read_study(text, table, **{"f.py": "def f(design): return design"})
    expected = {"a": 1, "b": 0.15, "temperature": 20, "solvent": "water", "x": 4}
    assert study.create_model().simulate(0) == expected


@pytest.mark.skipif(os.name != "posix", reason="needs a shell")
def test_command_combines_setting_expressions_with_its_own_placeholders(read_study):
    command = """command = ["sh", "-c", "echo '{\\"y\\": {{ x + temperature + 0 * seed }} }' > results.json"]"""
    study = read_study(HEAD.replace('"model.py:Line"', f'"command"\n{command}') + CONDITIONS.replace("gain = 2", ""))
    assert study.create_model(condition="hot").simulate(0)["y"].value == 1 + 0.15 * 60 + 60


def test_conditions_filter_the_rows_of_a_table_model(read_study):
    rows = "".join(f"{n},{solvent},{n * gain}\n" for n in range(1, 4) for solvent, gain in [("a", 1), ("b", 10)])
    text = '[model]\nname = "table"\nfile = "table.csv"\nvariables = ["n"]\n[goal]\nmaximize = ["A.y", "B.y"]\n'
    text += '[[condition]]\nname = "A"\nsolvent = "a"\n[[condition]]\nname = "B"\nsolvent = "b"\n'
    study = read_study(text, "n,solvent,y\n" + rows)
    assert (study.space.size, study.goal.outputs) == (3, ["A.y", "B.y"])
    assert [study.create_model({"n": 2}, name).simulate(0)["y"].value for name in "AB"] == [2, 20]


@pytest.mark.slow
@pytest.mark.skipif(os.name != "posix", reason="needs signals")
def test_killed_run_repeats_no_stored_evaluation(write_files, wait_until, cli):
    function = """
import time
def f(design, seed):
    with open("calls", "a") as log:
        print(seed, file=log)
    time.sleep(0.1)
    return design["x"]
"""
    text = HEAD.replace('"model.py:Line"', '"python"\nfunction = "f.py:f"') + "workers = 2\nbatch = 1\n"
    directory = write_files({"f.py": function, "study.toml": text + CONDITIONS.replace("Y =", "y ="), "calls": ""})

    def read_calls():
        return list(map(int, (directory / "calls").read_text().split()))

    finished_counts = {}
    for call_count in 3, 8, 13, 18:
        with subprocess.Popen([sys.executable, "-m", "mesoloop", "run", "."], cwd=directory) as process:
            wait_until(lambda call_count=call_count: len(read_calls()) >= call_count)
            process.kill()
        for trial in ml.read_study(directory).campaign().history(None):
            for evaluation in trial.evaluations:
                if evaluation.state is State.DONE:
                    finished_counts.setdefault(evaluation.seed, read_calls().count(evaluation.seed))
    cli("run", ".")
    assert len(finished_counts) >= 8
    assert {seed: read_calls().count(seed) for seed in finished_counts} == finished_counts
    assert {trial.state for trial in ml.read_study(directory).campaign().history(None)} == {State.DONE}


@pytest.mark.slow
def test_manual_page_examples_work(read_study):
    page = (Path(__file__).parents[2] / "docs/conditions.md").read_text("utf-8")
    study = read_study(re.findall(r"```toml\n(.*?)```", page, re.DOTALL)[0])
    assert study.create_model({"a_AW": 26, "b0": 35, "b1": 0.1}, "P84").formula == "A4B13A4"
    namespace = {}
    exec(re.findall(r"```python\n(.*?)```", page, re.DOTALL)[0], namespace)
    assert namespace["prediction"].outputs["y"].value == pytest.approx(5, abs=0.1)
