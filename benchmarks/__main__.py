"""Print the manual's performance figures. Arguments select benchmarks by name. Use an idle machine."""

import subprocess
import sys
from pathlib import Path

BENCHMARK_NAMES = (
    "dpd",
    "micelles",
    "md",
    "brownian",
    "shapes",
    "portable",
    "dumps",
    "calls",
    "commands",
    "loop",
    "match",
    "search",
    "pareto",
    "pareto_calibration",
    "fidelity",
    "constraints",
    "intervals",
)
# The options of further runs, after the run without options.
EXTRA_OPTIONS = {"search": ["--problems sige --methods auto --seeds 100", "--paper"], "pareto": ["--timing"]}


def run_benchmarks(names: list[str]) -> None:
    """Run each benchmark in its own process, and exit with an error if any fails."""
    for name in names:
        if name not in BENCHMARK_NAMES:
            sys.exit(f"There is no benchmark '{name}'. Choose from: {', '.join(BENCHMARK_NAMES)}.")
    failed_names = []
    for name in names:
        script = Path(__file__).with_name(f"{name}.py")
        for options in map(str.split, ["", *EXTRA_OPTIONS.get(name, [])]):
            print("\n==", name, *options, flush=True)
            if subprocess.call([sys.executable, script, *options]):
                failed_names.append(name)
    if failed_names:
        sys.exit(f"Failed: {', '.join(failed_names)}")


if __name__ == "__main__":
    run_benchmarks(sys.argv[1:] or list(BENCHMARK_NAMES))
