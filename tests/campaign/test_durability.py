"""Recovery from killed processes and a full disk, and resuming from checkpoints."""

import errno
import itertools
import os
import random
import shutil
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest

import mesoloop as ml
from mesoloop.campaign.store import Store
from mesoloop.core import trial_checkpoint
from mesoloop.learn.trial import State

DATA = Path(__file__).parents[1] / "data"
MODEL = """
import os, time
def evaluate(design, seed):
    with open("started", "a") as log:
        print(os.getpid(), file=log)
    time.sleep(0.03)
    return (design["x"] - 0.3) ** 2 + seed % 100 / 1e4
"""
STUDY = """
model = { name = "python", function = "model.py:evaluate" }
design = { x = { low = 0, high = 1 } }
goal = { minimize = "y" }
[run]
workers = 1
trials = """
MODEL_SETTINGS = {
    "pluronic": {"box": 7, "duration": 30, "a_BW": 33},
    "plain pluronic": {"box": 7, "duration": 30, "sampler": "dpd"},
    "surfactant": {"box": 6, "duration": 30, "precision": 0.9, "max_minutes": 1},
    "star": {"liquid": 300, "height": 19, "duration": 2, "equilibration": 0.5},
    "telechelic": {"kuhn_steps": 3, "gap": 0.6, "chains": 3, "precision": 0.06},
    "brute": {"method": "brute", "sticker_energy": 3, "duration": 4, "chains": 3},
    "network": {
        "rates": str(Path(ml.__file__).parent / "models/network.files/rates.csv"),
        "duration": 300,
        "colloids": 32,
    },
}


def create_model(name):
    model_name = {"brute": "telechelic", "plain pluronic": "pluronic"}.get(name, name)
    return ml.make_model(model_name, checkpoint_seconds=0, **MODEL_SETTINGS[name])


def simulate_in_directory(trial_directory, model_name, seed):
    with trial_checkpoint.use_trial_directory(trial_directory):
        return create_model(model_name).simulate(seed)


def interrupt_after_saves(save_interval, monkeypatch):
    """Raise KeyboardInterrupt after every `save_interval` checkpoints."""
    save_if_due = trial_checkpoint.Checkpoints.save_if_due
    save_numbers = itertools.count(1)

    def save_and_interrupt(self):
        save_if_due(self)
        if next(save_numbers) % save_interval == 0:
            raise KeyboardInterrupt

    monkeypatch.setattr(trial_checkpoint.Checkpoints, "save_if_due", save_and_interrupt)


@pytest.mark.parametrize(
    ("model_name", "save_interval"),
    [("pluronic", 6), ("surfactant", 7), ("star", 4), ("telechelic", 1), ("brute", 1), ("network", 35)],
)
def test_resumed_trial_matches_uninterrupted_trial(tmp_path, monkeypatch, model_name, save_interval):
    expected_estimates = create_model(model_name).simulate(1)
    interrupt_after_saves(save_interval, monkeypatch)
    interruption_count = 0
    while True:
        try:
            estimates = simulate_in_directory(tmp_path, model_name, seed=1)
            break
        except KeyboardInterrupt:
            interruption_count += 1
            assert interruption_count < 100
    assert interruption_count >= 2
    for name, expected in expected_estimates.items():
        estimate = estimates[name]
        if name == "tension":  # The order of its float32 sums may differ.
            assert (estimate.value, estimate.error) == pytest.approx((expected.value, expected.error), rel=1e-6)
        else:
            assert estimate.to_json() == expected.to_json()


def test_format_1_checkpoint_is_resumed_only_with_its_seed(tmp_path, monkeypatch):
    """The checkpoint holds 16 of the 20 samples."""
    interrupt_after_saves(5, monkeypatch)
    shutil.copy(DATA / "trial-checkpoint-v1.npz", tmp_path / trial_checkpoint.FILE_NAME)
    assert simulate_in_directory(tmp_path, "plain pluronic", seed=1)["rg"].value > 0
    with pytest.raises(KeyboardInterrupt):
        simulate_in_directory(tmp_path, "plain pluronic", seed=2)


def test_format_2_campaign_opens(tmp_path):
    shutil.copy(DATA / "campaign-v2.sqlite", tmp_path / "campaign.sqlite")
    campaign = ml.Campaign(ml.Space(s=ml.Sequence("01", 4)), ml.Minimize("y"), path=tmp_path)
    assert {trial.stage for trial in campaign.history(None)} == {0, 1, 2}
    assert campaign.details(campaign.best().design)[1].plots[0].series == {"curve": [3, 4]}


def test_full_disk_stops_run_and_fails_no_trial(tmp_path):
    def evaluate(design, seed):
        if is_disk_full and len(campaign.history()) > 3:
            raise OSError(errno.ENOSPC, "No space left on device")
        return design["x"]

    is_disk_full = True
    campaign = ml.Campaign(ml.Space(x=ml.Real(0, 1)), ml.Match(y=1), strategy="random", path=tmp_path)
    with pytest.raises(OSError, match="No space"):
        campaign.run(evaluate, 10)
    is_disk_full = False
    connection = campaign._repository.store._connection
    connection.execute("PRAGMA max_page_count = 8")
    with pytest.raises(ml.MesoloopError, match="disk is full"):
        campaign.run(evaluate, 1000)
    assert connection.execute("PRAGMA integrity_check").fetchone() == ("ok",)
    assert campaign.history(None) == Store(tmp_path).load_trials()
    assert State.FAILED not in {trial.state for trial in campaign.history()}


def test_simulation_past_memory_limit_is_rejected_before_allocation(monkeypatch):
    monkeypatch.setattr("mesoloop.core.resources.get_memory_limit", lambda: 2e9)
    with pytest.raises(ml.InputError, match="GB of memory"):
        ml.make_model("pluronic", box=200).simulate(1)


@pytest.mark.skipif(os.name != "posix", reason="needs signals")
@pytest.mark.parametrize("kill_count", [6, pytest.param(100, marks=pytest.mark.slow)])
def test_randomly_killed_run_matches_uninterrupted_run(cli, write_files, tmp_path, kill_count):
    for name in "uninterrupted", "killed":
        write_files({f"{name}/model.py": MODEL, f"{name}/study.toml": STUDY + str(4 * kill_count)})
    rng = random.Random(0)
    directory = tmp_path / "killed"
    log = directory / "started"
    log.touch()
    command = [sys.executable, "-m", "mesoloop", "run", "."]
    coordinator = None
    previous_trials = []
    for _ in range(kill_count):
        log_size = log.stat().st_size
        if coordinator is None:
            coordinator = psutil.Popen(command, cwd=directory, stderr=subprocess.DEVNULL)
        while log.stat().st_size == log_size:
            assert coordinator.poll() is None
            time.sleep(0.002)
        time.sleep(rng.uniform(0, 0.07))
        worker_pid = int(log.read_text().split()[-1])
        if psutil.pid_exists(worker_pid):
            if rng.random() < 0.5:
                psutil.Process(worker_pid).kill()
            else:
                coordinator.kill()
                coordinator.wait()
                coordinator = None
        done_trials = [trial for trial in Store(directory / "study.results").load_trials() if trial.state is State.DONE]
        assert done_trials[: len(previous_trials)] == previous_trials
        previous_trials = done_trials
    if coordinator:
        assert coordinator.wait() == 0
    else:
        cli("run", "killed")
    cli("run", "uninterrupted")
    expected = ml.read_study(tmp_path / "uninterrupted").campaign().trials().drop(columns="seconds")
    assert ml.read_study(directory).campaign().trials().drop(columns="seconds").equals(expected)
