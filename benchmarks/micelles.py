"""Measure the CPU time to a 5% error on the outputs of L64: with chain regrowth, with plain DPD, and with LAMMPS.

All three count the aggregates in the same box. LAMMPS integrates the same dynamics as plain DPD, so it needs as many
steps, and its time follows from its fastest rate.
"""

import argparse
import dataclasses
import time
from typing import Any

from common import ACCELERATOR_OPTIONS, describe_machine, measure_exported_rate, select_fastest

import mesoloop as ml

TARGET_ERROR = 0.05
OUTPUT_NAMES = "aggregation", "cmc", "rg"
DURATION_BY_SAMPLER = {"regrowth": 3000, "dpd": 36_000}  # hundreds and tens of correlation times
BOX = 15
LAMMPS_STEPS = 600
LAMMPS_SKINS = 0, 0.4


def benchmark_sampler(sampler: str, seed: int) -> tuple[dict[str, float], float]:
    """Return the CPU seconds by output, for errors that fall as 1 / sqrt(time), and the bead-steps per CPU second."""
    model: Any = ml.make_model("pluronic", sampler=sampler, box=BOX, duration=DURATION_BY_SAMPLER[sampler])
    observer = model.observe(model.start(seed), seed)
    equilibration_count = model.count_samples(model.equilibration)
    observer.advance(equilibration_count)
    start_step, start_time = observer.simulation.step, time.process_time()
    observer.advance(model.count_samples(model.duration) - equilibration_count)
    production_seconds = time.process_time() - start_time
    results = observer.compute_estimates()
    print(f"{model.summary()}, by {sampler}, in {production_seconds:.0f} CPU seconds")
    seconds_by_output = {}
    for name in OUTPUT_NAMES:
        relative_error = results[name].error / results[name].value
        seconds_by_output[name] = production_seconds * (relative_error / TARGET_ERROR) ** 2
        print(f"  {name} {results[name]}: {seconds_by_output[name]:.3g} s to {TARGET_ERROR:.0%}", flush=True)
    return seconds_by_output, model.beads * (observer.simulation.step - start_step) / production_seconds


def measure_fastest_lammps_rate(seed: int) -> float:
    model: Any = ml.make_model("pluronic", sampler="dpd", box=BOX)
    simulation = model.start(seed)
    simulation.run(LAMMPS_STEPS)
    setup = dataclasses.replace(model.create_setup(seed), system=simulation.system.replace(step=0), steps=LAMMPS_STEPS)
    rates = {
        (options, skin): measure_exported_rate(setup, options, skin)
        for options in ACCELERATOR_OPTIONS
        for skin in LAMMPS_SKINS
    }
    configuration, rate = select_fastest(rates)
    print(f"LAMMPS with {configuration}: {rate / 1e6:.2f} M bead-steps/s", flush=True)
    return rate


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=1)
    seed = parser.parse_args().seed
    print(describe_machine())
    lammps_rate = measure_fastest_lammps_rate(seed)
    regrowth_seconds, _ = benchmark_sampler("regrowth", seed)
    dpd_seconds, dpd_rate = benchmark_sampler("dpd", seed)
    for name in OUTPUT_NAMES:
        speedup = dpd_seconds[name] / regrowth_seconds[name]
        print(
            f"Speedup of regrowth for {name}: {speedup:.1f} over plain DPD, and {speedup * dpd_rate / lammps_rate:.0f} "
            f"over LAMMPS, which needs {dpd_seconds[name] * dpd_rate / lammps_rate:.3g} s"
        )


if __name__ == "__main__":
    main()
