"""The export command."""

import sys
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from mesoloop.cli import terminal
from mesoloop.cli.assignments import load_model, parse_assignments
from mesoloop.cli.studies import load_stored_trials, open_started_study
from mesoloop.core.errors import InputError
from mesoloop.core.files import use_temporary_path
from mesoloop.core.progress import track_progress
from mesoloop.io import tables
from mesoloop.learn.objectives.summaries import format_assignments
from mesoloop.learn.space.space import Design
from mesoloop.study import Study

if TYPE_CHECKING:
    from mesoloop.engine.setup import SimulationSetup
    from mesoloop.system import System


def export_trials(study_path: Path, output_path: Path) -> None:
    _, campaign = open_started_study(study_path)
    table = campaign.trials()
    number_column = "trial_number" if "trial" in table else "trial"
    tables.save_table(output_path, [number_column, *table.columns], table.astype(object).itertuples())
    print(f"Wrote {terminal.format_count(len(table), 'trial')} to {output_path}")


def export_design(
    source: str,
    assignments: list[str],
    condition_name: str | None,
    trial_number: int | None,
    seed: int,
    lammps_directory: Path | None,
    trajectory_paths: list[Path],
    frame_count: int,
) -> None:
    """Write one design of the model or study `source` as LAMMPS input, as trajectories, or as both."""
    from mesoloop.io.trajectory import write_trajectory
    from mesoloop.models.base.resumable import ResumableModel

    model = load_model(
        source, parse_assignments(assignments), lambda study: _select_design(study, trial_number), condition_name
    )
    if not isinstance(model, ResumableModel):
        raise InputError(f"The model of {source} has no beads to export. Only --csv applies to it.")
    model.check()
    setup = model.create_setup(seed)
    if lammps_directory:
        _write_lammps_input(setup, seed, model.summary(), lammps_directory)
    for path in trajectory_paths:
        write_trajectory(path, _simulate_frames(setup, seed, frame_count))
        print(f"Wrote {terminal.format_count(frame_count, 'frame')} to {path}")


def _select_design(study: Study, trial_number: int | None) -> Design:
    """Return the design of trial `trial_number`. With None, return the answer, or the center if there is none."""
    if trial_number is not None:
        _, campaign = open_started_study(study.path)
        trials = campaign.history()
        if not 0 <= trial_number < len(trials):
            raise InputError(f"There is no trial {trial_number}. --trial must be from 0 to {len(trials) - 1}.")
        return trials[trial_number].design
    if sum(bool(trial.outputs) for trial in load_stored_trials(study)) > 1:
        _, campaign = open_started_study(study.path)
        description = "the best design"
        design = campaign.best().design
    else:
        description = "the center of the design space"
        design = study.space.center
    print(f"Exporting {description}: {format_assignments(design)}", file=sys.stderr)
    return design


def _write_lammps_input(setup: SimulationSetup, seed: int, title: str, output_directory: Path) -> None:
    from mesoloop.engine.simulation import Simulation
    from mesoloop.io.lammps import input_script
    from mesoloop.io.lammps.data import write_system

    data_path = output_directory / input_script.DATA_FILE
    script_path = output_directory / input_script.SCRIPT_FILE
    for path in data_path, script_path:
        if path.exists():
            raise InputError(f"{path} already exists. Choose another directory.")
    energy = Simulation(setup.system, setup.forces, setup.integrator).measure().potential_energy
    script = input_script.build_script(setup, max(seed, 1), title, energy)
    output_directory.mkdir(parents=True, exist_ok=True)
    write_system(data_path, input_script.add_colloid(setup, setup.system))
    with use_temporary_path(script_path) as temporary_path:
        temporary_path.write_text(script, "utf-8")
    print(f"Wrote {script_path} and {data_path}. The initial potential energy is {energy:.8g}.")


def _simulate_frames(setup: SimulationSetup, seed: int, frame_count: int) -> Iterator[System]:
    """Yield `frame_count` frames, of which the first is the initial configuration."""
    from mesoloop.engine.simulation import Simulation
    from mesoloop.io.lammps.input_script import add_colloid

    simulation = Simulation(setup.system, setup.forces, setup.integrator, seed, barostat=setup.barostat)
    with track_progress("Simulating", frame_count) as progress:
        for frame_index in range(frame_count):
            simulation.run(setup.steps_per_frame if frame_index else 0)
            yield add_colloid(setup, simulation.system)
            progress.advance()
