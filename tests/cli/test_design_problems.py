"""Constraints, Pareto goals, fidelity levels, budgets and fixed variables, through study files and commands."""

import csv
import io
import json

import pytest

import mesoloop as ml
from mesoloop.campaign.results import compute_cost
from mesoloop.learn.objectives.goals import Pareto
from mesoloop.learn.trial import Stage

MODEL = """
import mesoloop as ml

class Bowl(ml.Model):
    is_instant = True
    x: float = 0
    batch: str = "old"
    fidelity: str = "standard"

    @property
    def outputs(self):
        return dict.fromkeys(["loss", "size"], ml.Output())

    def simulate(self, seed):
        loss = (self.x - 0.7) ** 2 + (self.batch == "new") - 0.1 * (self.fidelity == "quick")
        return {"loss": loss, "size": self.x}
"""
FIDELITY = "fidelity = { costs = { quick = 1, standard = 5 } }"
BATCH = 'batch = ["old", "new"]'


@pytest.fixture
def write_study(write_files):
    def write(design="", goal='minimize = "loss"', run="trials = 6", name="study.toml"):
        text = f'[model]\nname = "model.py:Bowl"\n[design]\nx = {{ low = 0, high = 1 }}\n{design}\n'
        return write_files({"model.py": MODEL, name: f"{text}[goal]\n{goal}\n[run]\n{run}"}) / name

    return write


@pytest.fixture
def skip_report(monkeypatch):
    monkeypatch.setattr("mesoloop.cli.studies._write_report", lambda *_: None)


def read_rows(text):
    return list(csv.DictReader(io.StringIO(text)))


@pytest.mark.parametrize(
    ("goal", "expected"),
    [
        ('maximize = ["size"]', ml.Maximize("size")),
        ('minimize = ["Loss", "size"]', Pareto(minimize=["loss", "size"])),
        ('maximize = "size"\nminimize = "loss"', Pareto(maximize="size", minimize="loss")),
    ],
)
def test_lists_of_outputs_give_a_pareto_goal(write_study, goal, expected):
    assert repr(ml.read_study(write_study(goal=goal)).goal) == repr(expected)


@pytest.mark.parametrize(
    ("tables", "message"),
    [
        ({"goal": 'minimize = "loss"\nconstraints = ["x <= 0.2", "x >= 0.4"]'}, "x <= 0.2.*x >= 0.4"),
        ({"goal": 'minimize = "loss"\nconstraints = ["sise <= 1"]'}, "'sise'.*Did you mean 'size'"),
        ({"goal": 'minimize = "loss"\nconstraints = 3'}, r"constraints in \[goal\] must be text"),
        ({"goal": 'constraints = ["size <= 1"]'}, r"\[goal\]"),
        ({"goal": 'minimize = "loss"\nmaximize = "loss"'}, "named twice"),
        ({"goal": 'learn = "size"\nmaximize = "loss"'}, "both learn and maximize"),
        ({"design": 'fidelity = ["quick", "standard"]'}, "bias of the cheap levels"),
        ({"run": "max_cost = 0"}, "max_cost"),
        ({"run": "fixed = { x = 2 }"}, "Cannot fix x at 2"),
        ({"run": "adaptive_conditions = true"}, "no effect without conditions"),
    ],
)
def test_invalid_problem_is_refused_when_the_study_is_read(write_study, tables, message):
    with pytest.raises(ml.InputError, match=message):
        ml.read_study(write_study(**tables))


@pytest.mark.slow
def test_constraints_apply_to_proposals_and_to_the_answer(write_study, run_cli, skip_report):
    path = write_study(goal='minimize = "loss"\nconstraints = ["size <= 0.5", "x >= 0.1"]', run="trials = 7")
    run_cli("run", ".")
    campaign = ml.read_study(path).campaign()
    assert campaign.trials().x.min() >= 0.1
    assert 0.4 < campaign.best().design["x"] <= 0.5
    assert list(read_rows(run_cli("ask", ".", "-n", 1).stdout)[0])[2:] == ["loss", "loss_error", "size", "size_error"]


def test_cost_budget_is_never_exceeded_and_the_answer_is_for_the_last_level(write_study, run_cli, skip_report):
    path = write_study(FIDELITY, run="max_cost = 30")
    assert "30 of 30 cost units to run" in run_cli("run", ".").stdout
    campaign = ml.read_study(path).campaign()
    trials = campaign.history()
    assert 25 < compute_cost(campaign.space, trials) <= 30
    assert campaign.best().design["fidelity"] == "standard"
    status = run_cli("status", ".").stdout
    assert "of max_cost = 30, and the runs after it" in status
    assert "fidelity = quick" not in status
    prediction = json.loads(run_cli("predict", ".", "--set", "x=0.7", "--json").stdout)
    assert prediction["loss"]["value"] == pytest.approx(0, abs=0.03)
    run_cli("run", ".")
    assert campaign.history() == trials


def test_time_budget_stops_the_search_and_still_confirms(monkeypatch):
    def evaluate(design, seed):
        clock[0] += 3600
        return design["x"]

    clock = [0]
    monkeypatch.setattr("mesoloop.campaign.run_loop.monotonic", lambda: clock[0])
    campaign = ml.Campaign(ml.Space(x=ml.Real(0, 1)), ml.Match(y=0.5), strategy="random")
    with pytest.raises(ml.InputError, match="needs a budget"):
        campaign.run(evaluate)
    campaign.run(evaluate, max_hours=3.5, confirmations=1)
    assert (len(campaign.history()), len(campaign.history(Stage.CONFIRMATION))) == (4, 1)


def test_earlier_study_informs_proposals_at_a_fixed_value(write_study, run_cli, skip_report):
    write_study(name="earlier.toml", run="trials = 8\nconfirmations = 0")
    run_cli("run", "earlier.toml")
    path = write_study(BATCH)
    assert "--set batch=VALUE" in run_cli("tell", ".", "earlier.toml", expected_status=2).stderr
    assert "8 new" in run_cli("tell", ".", "earlier.toml", "--set", "batch=old").stdout
    assert "0 new, 8 already" in run_cli("tell", ".", "earlier.toml", "--set", "batch=old").stdout
    run_cli("export", "earlier.toml", "--csv", "earlier.csv")
    assert "0 new, 8 already" in run_cli("tell", ".", "earlier.csv", "--set", "batch=old").stdout

    run_cli("ask", ".", "-n", 1, "--set", "batch=old")
    assert [row["batch"] for row in read_rows(run_cli("ask", ".", "-n", 2, "--set", "Batch=new").stdout)] == ["new"] * 2
    assert "Cannot fix batch" in run_cli("ask", ".", "--set", "batch=third", expected_status=2).stderr

    write_study(BATCH, run='trials = 13\nconfirmations = 0\nfixed = { batch = "new" }')
    run_cli("run", ".")
    assert ml.read_study(path).campaign().best().design == {"x": pytest.approx(0.7, abs=0.15), "batch": "new"}
