"""Compare the default strategy with the paper's grid on L64.

First run examples/l64.toml and examples/papers/l64-grid.toml. Surrogates of all the trials of both campaigns serve as
the ground truth. They score each campaign's answer, and emulate the simulator, with its noise and its censoring, in
further campaigns.
"""

from pathlib import Path

import numpy as np
from scipy.stats import sem

import mesoloop as ml
from mesoloop.learn.objectives.posterior import Posterior
from mesoloop.study import Study

SEED_COUNT = 20
DEFAULT_TRIAL_COUNTS = [21, 26]
GRID_TRIAL_COUNTS = [40]
EXAMPLE_DIRECTORY = Path(__file__).parents[1] / "examples"


class Emulator:
    """The outputs of the model of `study`, as surrogates of `trials` predict them."""

    def __init__(self, study: Study, trials: list[ml.Trial]) -> None:
        self.space = study.space
        self.goal = study.goal
        self.posterior = Posterior(self.space, self.goal, trials)
        self._model = study.model

    def evaluate(self, design: dict, seed: int) -> dict[str, ml.Estimate]:
        """Return noisy outputs, censored where the simulation would give only bounds."""
        model = self._model
        point = self.space.encode([design])
        rng = np.random.default_rng(seed)
        estimates = {}
        for name, surrogate in self.posterior.surrogates.items():
            deviation = surrogate.predict_noise(point)[0] ** 0.5
            value = max(surrogate.to_output(surrogate.predict_latent_mean(point)[0] + deviation * rng.normal()), 0.01)
            estimates[name] = ml.Estimate(value, deviation * float(surrogate.compute_output_scale(value)))
        if estimates["cmc"].value > model.concentration:
            estimates["cmc"] = ml.Estimate(model.concentration, bound="lower")
        return estimates

    def score_answer(self, trials: list[ml.Trial], on_grid: bool) -> float:
        """Return the true penalty of the design that is fitted to `trials`."""
        design = self.goal.build_answer(self.space, trials, on_grid).design
        return self.posterior.compute_median_penalty(self.space.encode([design]))[0]


def print_penalties(emulator: Emulator, study: Study, trial_counts: list[int], on_grid: bool) -> None:
    """Print the true penalty after each of `trial_counts`, for the stored campaign and for emulated ones."""
    emulated_penalties = []
    for seed in range(SEED_COUNT):
        campaign = ml.Campaign(study.space, emulator.goal, seed, study.create_strategy())
        for _ in range(trial_counts[-1]):
            trial = campaign.ask()
            campaign.tell(trial, emulator.evaluate(trial.design, trial.seed))
        trials = campaign.history()
        emulated_penalties.append([emulator.score_answer(trials[:count], on_grid) for count in trial_counts])
    for count, penalties in zip(trial_counts, np.transpose(emulated_penalties), strict=True):
        stored_penalty = emulator.score_answer(study.campaign().history()[:count], on_grid)
        mean = ml.Estimate(penalties.mean(), sem(penalties))
        print(
            f"{study.run.strategy}, {count} trials: {stored_penalty:.3f} in the real campaign; "
            f"{mean} in {SEED_COUNT} emulated ones"
        )


if __name__ == "__main__":
    default_study = ml.read_study(EXAMPLE_DIRECTORY / "l64.toml")
    grid_study = ml.read_study(EXAMPLE_DIRECTORY / "papers" / "l64-grid.toml")
    emulator = Emulator(grid_study, default_study.campaign().history(None) + grid_study.campaign().history(None))
    samples = emulator.space.sample(20_000, np.random.default_rng(0))
    print(f"The minimum penalty: {emulator.posterior.compute_median_penalty(samples).min():.3f}")
    print_penalties(emulator, default_study, DEFAULT_TRIAL_COUNTS, on_grid=False)
    print_penalties(emulator, grid_study, GRID_TRIAL_COUNTS, on_grid=True)
