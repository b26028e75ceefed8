"""Compare what a noisy Pareto front states with the truth: its intervals, its bias and its probabilities."""

import moocore
import numpy as np
from pareto import convert_outputs, create_campaign
from pareto_problems import create_random_problem
from scipy.stats import sem

SEED_COUNT = 20
TRIAL_COUNT = 40
NOISE = 0.2


def measure_front(seed: int) -> dict[str, float]:
    """Run a search with two objectives and a constraint, and return means over the members of its front."""
    problem = create_random_problem(seed, 3, 2, 1, TRIAL_COUNT, NOISE, is_pool=False)
    space = problem.space

    def evaluate(design: dict, trial_seed: int) -> dict:
        outputs = problem.compute_outputs(space.encode([design])[0])
        return convert_outputs(problem, outputs + NOISE * np.random.default_rng(trial_seed).normal(size=3))

    campaign = create_campaign(problem, seed)
    front = campaign.run(evaluate, TRIAL_COUNT, batch=4, confirmations=0).front
    trials = campaign.history()
    trial_truths = problem.compute_outputs(space.encode([trial.design for trial in trials]))
    measured = np.array([[estimate.value for estimate in trial.outputs.values()] for trial in trials])
    selected = np.flatnonzero(measured[:, 2] <= 0)
    selected = selected[moocore.is_nondominated(measured[selected, :2])]

    truths = problem.compute_outputs(space.encode([member.design for member in front]))
    estimates = np.array([[estimate.value for estimate in member.predicted.values()] for member in front])
    intervals = np.array([list(member.intervals.values()) for member in front])
    is_feasible = truths[:, 2] <= 0
    rivals = problem.select_feasible(trial_truths)
    is_dominated = (rivals[:, None] < truths[:, :2] - 1e-9).all(axis=2).any(axis=0)
    return {
        "coverage of the 95% intervals": np.mean((intervals[..., 0] <= truths) & (truths <= intervals[..., 1])),
        "optimism of the estimates, in noise deviations": np.mean((truths - estimates)[:, :2]) / NOISE,
        "optimism of the measured front": np.mean((trial_truths - measured)[selected, :2]) / NOISE,
        "stated probability of being on the front": np.mean([member.probability for member in front]),
        "fraction truly on the front": np.mean(is_feasible & ~is_dominated),
        "stated probability of feasibility": np.mean([member.feasibility for member in front]),
        "fraction truly feasible": np.mean(is_feasible),
    }


if __name__ == "__main__":
    results = [measure_front(seed) for seed in range(SEED_COUNT)]
    for name in results[0]:
        values = [result[name] for result in results]
        print(f"{name}: {np.mean(values):.3f} ± {sem(values):.3f}")
