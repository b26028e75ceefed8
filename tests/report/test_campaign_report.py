"""The contents of reports that are built in Python, with and without a study file."""

import json
import re

import numpy as np
import pytest

import mesoloop as ml
from mesoloop.report.surrogates import MEAN_INTERVAL, MEASUREMENT_INTERVAL

STUDY = """
[model]
name = "manual"
[design]
x = { low = 0, high = 1 }
[goal]
minimize = "y"
[run]
strategy = "random"
"""


def evaluate_parabola(design, seed):
    return ml.Estimate((design["x"] - 0.3) ** 2 + np.random.default_rng(seed).normal(0, 0.01), 0.01)


@pytest.fixture
def study(write_files):
    return ml.read_study(write_files({"study.toml": STUDY}))


@pytest.mark.parametrize("goal", [ml.Minimize("y"), ml.Match(y=0.2), ml.Learn("y")], ids=["minimize", "match", "learn"])
def test_report_needs_no_study_and_writes_only_on_request(goal, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    campaign = ml.Campaign(ml.Space(x=ml.Real(0, 1)), goal, strategy="random")
    campaign.run(evaluate_parabola, 10)
    report = campaign.report()
    assert not list(tmp_path.iterdir())
    assert f"<h1>{report.headline}</h1>" in report.html
    assert repr(report) == f"<Report {report.headline!r}>"
    assert report.save("saved.html").read_text("utf-8") == report.html

    figures = json.loads(re.search(r'id="figures">(.*?)</script>', report.html)[1])
    trace_names = {trace.get("name") for figure in figures for trace in figure["data"]}
    assert {MEAN_INTERVAL, MEASUREMENT_INTERVAL} <= trace_names
    assert re.search(r"cross-validated R² = [^<]*scale\)", report.html)


def test_report_without_results_raises():
    with pytest.raises(ml.MesoloopError, match="trials"):
        ml.Campaign(ml.Space(x=ml.Real(0, 1)), ml.Minimize("y")).report()


def test_report_of_a_study_equals_the_command_output(study, tmp_path, invoke_cli):
    study.campaign().run(evaluate_parabola, 8)
    study.campaign().report(tmp_path / "python.html")
    invoke_cli("report", ".", "--output", "command.html")
    is_identical = (tmp_path / "python.html").read_bytes() == (tmp_path / "command.html").read_bytes()
    assert is_identical  # a diff of the pages would take minutes


def test_report_shows_the_stored_model_revision_and_settings(study, monkeypatch):
    stored_model = study.get_identity() | {"model_revision": 2, "former_setting": 7}
    campaign = ml.Campaign(study.space, study.goal, strategy="random", path=study.results, model=stored_model)
    campaign.run(evaluate_parabola, 8)
    monkeypatch.setattr(type(study.model), "revision", 3)
    text = study.campaign().report().html.partition("</main>")[0]
    assert "<td>model_revision</td><td>2</td>" in text
    assert "<td>former_setting</td><td>7</td>" in text
    assert "computed by revision 2 of the model. The installed revision is 3" in text


@pytest.mark.parametrize("limit", [0.6, -1], ids=["feasible", "infeasible"])
def test_report_plots_the_trade_offs_of_a_front(limit):
    goal = ml.Pareto(maximize="<b>gain", minimize=["cost", "size"])
    campaign = ml.Campaign(ml.Space(x=ml.Real(0, 1)), goal, strategy="maximin", constraints=[f"size <= {limit}"])
    for trial in campaign.ask_batch(6):
        x = trial.design["x"]
        campaign.tell(trial, {"<b>gain": ml.Estimate(x, 0.01), "cost": ml.Estimate(x * x, 0.01), "size": x})
    fit = campaign.best()
    report = campaign.report()
    assert "<b>gain" not in report.html
    assert report.headline.startswith("The Pareto front" if limit > 0 else "No feasible design")

    figure = json.loads(re.search(r'id="figures">(.*?)</script>', report.html)[1])[0]
    assert figure["layout"]["xaxis"]["title"]["text"] == "&lt;b&gt;gain, higher is better"
    traces = {trace.get("name"): trace for trace in figure["data"]}
    assert len(traces["infeasible"]["x"]) == sum(trial.design["x"] > limit for trial in campaign.history())
    if limit > 0:
        assert traces["front"]["y"] == pytest.approx([member.predicted["cost"].value for member in fit.front])
    else:
        assert "front" not in traces
