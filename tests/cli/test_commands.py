"""The init, simulate, plan, run, status and analyze commands."""

import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

import mesoloop as ml
from mesoloop.cli import terminal
from mesoloop.cli.assignments import parse_toml_value

SLOW_STUDY = """
model = { name = "python", function = "model.py:evaluate" }
design = { beads = { low = 10, high = 200, type = "integer" }, bond = { low = 0.5, high = 2 } }
goal = { match = { rg = 8, contour = 60 } }
run = { trials = 8, workers = 2 }
"""
SLOW_MODEL = """
import os, time
def evaluate(design, seed):
    with open("started", "a") as log:
        print(seed, file=log)
    while os.path.exists("hold") and len(open("started").readlines()) > 4:
        time.sleep(0.05)
    return {"rg": design["bond"] * design["beads"] ** 0.5, "contour": design["bond"] * design["beads"]}
"""


def test_set_reads_short_decimals_as_numbers_and_keeps_sequences_as_text():
    assert [parse_toml_value(text) for text in (".2", "-5.", "0011")] == [0.2, -5.0, "0011"]


def test_table_aligns_wide_characters_and_prints_markup_verbatim(capsys):
    long_text = "long " * 60 + "end"
    terminal.print_table([("[bold]x[/bold] :smile:", "1"), ("粘度\x1b", long_text)])
    assert capsys.readouterr().out.splitlines() == [
        "  [bold]x[/bold] :smile:   1",
        f"  粘度\\x1b                 {long_text}",
    ]


def test_python_template_works_from_init_to_status(run_cli, tmp_path):
    run_cli("init", "python", "fit")
    assert "already exists" in run_cli("init", "python", "fit", expected_status=2).stderr
    assert "0 of 16 trials done" in run_cli("status", "fit").stdout
    assert "16 of 16 trials to run" in run_cli("plan", "fit/study.toml").stdout
    assert not (tmp_path / "fit" / "study.results").exists()
    estimates = json.loads(run_cli("simulate", "fit", "--set", "beads=11", "--set", "bond=2", "--json").stdout)
    assert estimates["contour"]["value"] == 20
    assert "This is from 16 trials" in run_cli("run", "fit/study.toml").stdout
    assert "16 of 16 trials done" in run_cli("status", "fit").stdout

    model = tmp_path / "fit" / "model.py"
    model.write_text(model.read_text() + "# a comment changes nothing\n")
    assert "0 of 16 trials to run" in run_cli("run", "fit").stdout
    model.write_text(model.read_text().replace("- 1)", "- 2)"))
    assert "model.code was" in run_cli("run", "fit", expected_status=2).stderr


def test_status_imports_no_scientific_libraries_but_numpy(run_cli, tmp_path):
    run_cli("init", "manual")
    run_cli("ask", ".")
    command = [sys.executable, "-X", "importtime", "-m", "mesoloop", "status", tmp_path]
    result = subprocess.run(command, capture_output=True, text=True, check=True)
    modules = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert modules & {"numba", "numpy", "pandas", "plotly", "rich", "scipy", "sklearn"} == {"numpy"}


@pytest.mark.skipif(os.name != "posix", reason="needs signals")
@pytest.mark.parametrize("signal_name", ["SIGINT", "SIGKILL"])
def test_stopped_run_leaves_no_worker_and_resumes(cli, write_files, wait_until, signal_name):
    directory = write_files({"study.toml": SLOW_STUDY, "model.py": SLOW_MODEL, "hold": "", "started": ""})
    command = [sys.executable, "-m", "mesoloop", "run", "study.toml"]
    # A shell's background job ignores SIGINT, and a child process would inherit that.
    previous_handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    process = subprocess.Popen(command, cwd=directory, stderr=subprocess.PIPE, text=True, start_new_session=True)
    signal.signal(signal.SIGINT, previous_handler)
    log = directory / "started"
    wait_until(lambda: len(log.read_text().split()) >= 5)
    workers = psutil.Process(process.pid).children(recursive=True)
    if signal_name == "SIGINT":
        os.killpg(process.pid, signal.SIGINT)
    else:
        process.kill()
    _, stderr = process.communicate(timeout=60)  # The pipe closes when the last worker has exited.
    if signal_name == "SIGINT":
        assert process.returncode == 130
        assert "resumes" in stderr
        assert "Traceback" not in stderr
    assert len(workers) >= 2
    finished_seeds = [trial.seed for trial in ml.read_study(directory).campaign().history() if trial.outputs]

    (directory / "hold").unlink()
    cli("run", "study.toml")
    assert ml.read_study(directory).campaign().trials().state.tolist() == ["done"] * 8
    assert len(finished_seeds) >= 3
    assert all(log.read_text().split().count(str(seed)) == 1 for seed in finished_seeds)


def test_simulate_is_reproducible_across_processes_and_prints_caveats(cli, run_cli):
    arguments = ["simulate", "pluronic", "--set=box=8", "--set=duration=60", "--set=a_bw=25", "--set=grade=p65"]
    estimates = json.loads(run_cli(*arguments, "--json").stdout)
    assert estimates == json.loads(cli(*arguments, "--set", "threads=2", "--json").stdout)
    assert estimates["cmc"]["bound"] == "lower"
    assert 0.8 < estimates["rg"]["value"] < 2.5
    assert "Limitations of these settings" in run_cli(*arguments).stdout


def test_small_pluronic_study_prints_forecast_and_answer(run_cli, tmp_path):
    run_cli("init", "pluronic")
    study = tmp_path / "study.toml"
    text = study.read_text().replace('grade = "L64"', "box = 9\nduration = 45").replace("high = 44", "high = 35")
    study.write_text(text.replace("trials = 20", "trials = 7"))
    assert "per trial" in run_cli("plan", ".").stdout
    output = run_cli("run", ".").stdout
    for expected in "a_AW = ", "a_BW = ", "95% interval", "Limitations of these settings":
        assert expected in output


def test_analyze_micelles_matches_python_analysis(run_cli):
    path = Path(__file__).parents[1] / "data" / "dpd.data"
    estimates = json.loads(run_cli("analyze", "micelles", path, "--core", "1,2", "--distance", "0.5", "--json").stdout)
    system = ml.read_system(path)
    analysis = ml.MicelleAnalysis(system, ["1", "2"], distance=0.5)
    analysis.add(system)
    assert estimates == {name: estimate.to_json() for name, estimate in analysis.estimates().items()}
    assert "by weight" in run_cli("analyze", "micelles", path, "--core", "1").stdout


@pytest.mark.parametrize(
    ("command", "expected_status", "message"),
    [
        ("run missing.toml", 2, "Cannot read missing.toml"),
        ("init pluronc", 2, "Did you mean 'pluronic'"),
        ("simulate pluronik", 2, "Did you mean 'pluronic'"),
        ("simulate pluronic --set box", 2, "KEY=VALUE"),
        ("simulate pluronic --set bax=3", 2, "Did you mean 'box'"),
        ("simulate pluronic --set box=1e6", 2, "less than or equal to 270"),
        ("simulate pluronic --set box=8 --set dt=1", 1, "blew up at step"),
        ("simulate python --set function=nowhere.py:f", 2, "no file nowhere.py"),
        ("analyze micelles . --core 2", 2, "Cannot read"),
    ],
)
def test_invalid_input_prints_one_line_error(run_cli, command, expected_status, message):
    assert message in run_cli(*command.split(), expected_status=expected_status).stderr.splitlines()[-1]
