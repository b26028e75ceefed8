import shutil
import sqlite3
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import mesoloop as ml
from mesoloop.campaign.conditions import Condition, ConditionSet
from mesoloop.campaign.store import Store
from mesoloop.campaign.trial_directory import TrialDirectory
from mesoloop.learn.trial import Stage, State, Trial, get_current_stage, get_current_targets

SPACE = ml.Space(a=ml.Real(0, 2), b=ml.Real(0, 0.3))
COLD = Condition("cold", temperature=20, match={"y": 3})
HOT = Condition("hot", temperature=60, match={"y": 7})
NOISE = 0.05


def evaluate_line(design, seed):
    return design["a"] + design["b"] * design["temperature"]


def evaluate_noisy_line(design, seed):
    return ml.Estimate(evaluate_line(design, seed) + np.random.default_rng(seed).normal(0, NOISE), NOISE)


def create_campaign(path=None, conditions=(COLD, HOT), **options):
    return ml.Campaign(SPACE, conditions=conditions, strategy="random", path=path, **options)


def run_search(campaign, evaluate, trial_count, **options):
    """Run the search alone. With an unfitted goal output, no time is spent on the answer."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("mesoloop.campaign.run_loop.can_fit", lambda *_: False)
        campaign.run(evaluate, trial_count, **options)
    return campaign.history()


def get_format_version(directory):
    with closing(sqlite3.connect(directory / "campaign.sqlite")) as database:
        return database.execute("PRAGMA user_version").fetchone()[0]


def test_joint_fit_predicts_a_condition_without_targets():
    campaign = ml.Campaign(SPACE, conditions=[COLD, HOT, Condition("far", temperature=200)])
    fit = campaign.run(evaluate_noisy_line, 12)
    for name, expected in ("a", 1), ("b", 0.1):
        assert abs(fit.design[name] - expected) < 4 * fit.errors[name]
    assert not any(trial.is_measuring("far.y") for trial in campaign.history())
    prediction = campaign.predict_conditions()["far"]
    assert abs(prediction.outputs["y"].value - 21) < 4 * prediction.outputs["y"].error
    # The line is linear in the variables, so the propagated error must equal the spread over the fit's sample.
    spread = np.std([evaluate_line(design | {"temperature": 200}, 0) for design in fit.region])
    assert spread > NOISE
    assert prediction.outputs["y"].error == pytest.approx(spread, abs=2 * NOISE)
    run_count = len(campaign.history(None))
    campaign.run(evaluate_noisy_line, 12)
    assert len(campaign.history(None)) == run_count


def test_conditions_of_one_trial_run_concurrently_with_their_own_context(tmp_path):
    barrier = threading.Barrier(2, timeout=60)
    calls = {}

    def evaluate(design, seed):
        barrier.wait()
        calls[ml.trial_folder().name] = seed, get_current_stage(), get_current_targets()
        return evaluate_line(design, seed)

    with ThreadPoolExecutor(2) as executor:
        (trial,) = run_search(create_campaign(tmp_path), evaluate, 1, executor=executor, workers=2)
    cold, hot = trial.evaluations
    assert cold.seed != hot.seed
    assert calls == {
        "search-0-cold": (cold.seed, Stage.SEARCH, {"y": ml.Target(3)}),
        "search-0-hot": (hot.seed, Stage.SEARCH, {"y": ml.Target(7)}),
    }
    assert trial.outputs == {"cold.y": cold.outputs["y"], "hot.y": hot.outputs["y"]}
    assert Store(tmp_path).load_trials() == [trial]


@pytest.mark.parametrize("call_count", range(1, 6))
def test_interrupted_run_repeats_no_finished_evaluation(tmp_path, call_count):
    seeds = []

    def evaluate(design, seed):
        if len(seeds) == call_count and is_interrupted:
            raise KeyboardInterrupt
        seeds.append(seed)
        return evaluate_noisy_line(design, seed)

    is_interrupted = True
    with pytest.raises(KeyboardInterrupt):
        run_search(create_campaign(tmp_path), evaluate, 3)
    is_interrupted = False
    trials = run_search(create_campaign(tmp_path, [HOT, COLD]), evaluate, 3)
    assert len(seeds) == len(set(seeds)) == 6
    expected_trials = run_search(create_campaign(), evaluate_noisy_line, 3)
    assert [trial.outputs for trial in trials] == [trial.outputs for trial in expected_trials]


def test_failed_condition_keeps_the_other_results_and_is_retried_if_it_never_succeeded(tmp_path):
    def evaluate(design, seed):
        call_counts[design["temperature"]] += 1
        if design["temperature"] > max_temperature:
            raise ValueError("it boils")
        return evaluate_line(design, seed)

    call_counts = Counter()
    max_temperature = 50
    campaign = create_campaign(tmp_path)
    with pytest.raises(ml.MesoloopError, match=r"All 10 evaluations of the condition 'hot' .* it boils"):
        run_search(campaign, evaluate, 12)
    trial = campaign.history()[0]
    assert trial.state is State.DONE
    assert trial.failure.startswith("hot: ValueError: it boils")
    assert np.isnan(trial.outputs["hot.y"].value)
    max_temperature = 100
    trials = run_search(create_campaign(tmp_path), evaluate, 12)
    assert call_counts == {20: 12, 60: 22}
    assert not any(trial.failure for trial in trials)


def test_targets_and_the_set_of_conditions_may_change_but_not_a_conditions_values(tmp_path):
    run_search(create_campaign(tmp_path), evaluate_line, 2)
    warm = Condition("warm", temperature=40, match={"y": 5})
    conditions = [Condition("cold", temperature=20, match={"y": 4}), warm]
    trials = run_search(create_campaign(tmp_path, conditions), evaluate_line, 3)
    assert [list(trial.outputs) for trial in trials[1:]] == [["cold.y", "hot.y"], ["cold.y", "warm.y"]]
    changed = [COLD, Condition("hot", temperature=61, match={"y": 7})]
    with pytest.raises(ml.InputError, match=r"conditions\.hot\.temperature was 60 and is now 61"):
        create_campaign(tmp_path, changed)
    assert len(create_campaign(tmp_path, changed, keep_trials=True).history()) == 3


def test_pending_evaluation_of_a_removed_condition_does_not_block_the_run(tmp_path):
    create_campaign(tmp_path).ask()
    (trial,) = run_search(create_campaign(tmp_path, [COLD]), evaluate_line, 1)
    assert (trial.state, list(trial.outputs)) == (State.DONE, ["cold.y"])


def test_format_2_store_is_upgraded_only_when_it_gets_conditions(tmp_path, monkeypatch):
    shutil.copy(Path(__file__).parents[1] / "data/campaign-v2.sqlite", tmp_path / "campaign.sqlite")
    space = ml.Space(s=ml.Sequence("01", 4))
    campaign = ml.Campaign(space, ml.Minimize("y"), strategy="random", path=tmp_path)
    campaign.tell(campaign.ask(), 1)
    stored_trials = campaign.history(None)
    identity = Store(tmp_path).get_identity()
    assert get_format_version(tmp_path) == 2

    def open_with_conditions():
        return ml.Campaign(space, None, 0, "random", tmp_path, keep_trials=True, conditions=[COLD])

    with monkeypatch.context() as patch:
        patch.setattr("mesoloop.campaign.store._EVALUATIONS_SCHEMA", "a statement that fails")
        with pytest.raises(ml.MesoloopError, match="syntax error"):
            open_with_conditions()
    assert (get_format_version(tmp_path), Store(tmp_path).get_identity()) == (2, identity)
    campaign = open_with_conditions()
    assert (get_format_version(tmp_path), campaign.history(None)) == (3, stored_trials)
    trial = campaign.tell(campaign.ask(), {"cold.y": 2})
    assert Store(tmp_path).load_trials()[trial.number].evaluations[0].outputs == {"y": ml.Estimate(2)}


def test_adaptive_trials_run_the_most_informative_condition():
    def evaluate(design, seed):
        error = 0.3 if design["temperature"] == 60 else 0.003
        return ml.Estimate(evaluate_line(design, seed) + np.random.default_rng(seed).normal(0, error), error)

    trials = run_search(ml.Campaign(SPACE, conditions=[COLD, HOT], adaptive_conditions=True), evaluate, 12)
    assert [len(trial.evaluations) for trial in trials] == [2] * 6 + [1] * 6
    assert sum(trial.is_measuring("hot.y") for trial in trials[6:]) >= 5


def test_model_settings_and_condition_values_take_expressions():
    model = ml.make_model("pluronic", a_BW="{{ b0 + b1 * (T - 30) }}", box=10)
    condition = Condition("P65", grade="P65", T=40, a_AW="{{ b0 - T / 8 }}")
    concrete = model.with_design(condition.apply({"b0": 32, "b1": 0.25}))
    assert (concrete.grade, concrete.a_AW, concrete.a_BW) == ("P65", 27, 34.5)
    with pytest.raises(ml.InputError, match=r"a_BW in \[model\].*'b1'"):
        model.evaluate({"b0": 32, "T": 30}, 0)


@pytest.mark.parametrize(
    ("goal", "conditions", "message"),
    [
        (None, [Condition("a")], "needs a goal"),
        (None, [COLD, Condition("Cold")], "Two conditions are named 'Cold'"),
        (None, [COLD, Condition("x", a=1)], "'a' is both a design variable and a key of the condition 'x'"),
        (None, [COLD, Condition("x", c="{{ z }}")], "The condition 'x'.*'z'"),
        (None, [{"name": "x"}], "list of Condition objects"),
        (ml.Minimize("y"), [Condition("x")], "'y' names no condition.*'x.y'"),
        (ml.Minimize("cold.y"), [COLD], "has a target for cold.y"),
        (ml.Match({"cold.y": 4}), [COLD], "different targets for cold.y"),
        (ml.Learn("x.y"), [Condition("x"), Condition("z")], "no output of the condition 'z'"),
    ],
)
def test_invalid_conditions_are_refused(goal, conditions, message):
    with pytest.raises(ml.InputError, match=message):
        ml.Campaign(SPACE, goal, conditions=conditions)


@given(
    st.lists(
        st.text("a.5/ é", min_size=1, max_size=4).map(lambda text: " ".join(text.split())).filter(bool),
        min_size=1,
        unique=True,
    )
)
def test_any_names_give_separate_outputs_and_directories(names):
    conditions = ConditionSet(map(Condition, names), [f"{name}.y" for name in names])
    assert [conditions.get_required_outputs(name) for name in names] == [["y"]] * len(names)
    paths = {TrialDirectory.from_trial(Path("/r"), {"model": None}, Trial(0, {}, 0), name).path for name in names}
    assert len(paths) == len(names)
    assert {path.parent for path in paths} == {Path("/r/trials").absolute()}


@pytest.mark.slow
def test_prediction_intervals_cover_the_true_value():
    covered_count = 0
    for seed in range(20):
        campaign = ml.Campaign(SPACE, seed=seed, conditions=[COLD, HOT, Condition("far", temperature=200)])
        campaign.run(evaluate_noisy_line, 12)
        low, high = campaign.predict_conditions()["far"].intervals["y"]
        covered_count += low <= 21 <= high
    assert covered_count >= 17  # The expected count is 19, with a standard error of 1.
