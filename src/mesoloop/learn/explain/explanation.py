"""Explanations of each output: Shapley values of the variables, and the k-mers that matter in a sequence."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from mesoloop.core.display import render_html_table
from mesoloop.learn.explain.motifs import Motifs, explain_kmers
from mesoloop.learn.explain.shapley import Shapley, explain_variables
from mesoloop.learn.objectives.measured import select_fixed_trials
from mesoloop.learn.objectives.posterior import Posterior
from mesoloop.learn.space.space import Space
from mesoloop.learn.surrogates.validation import Validation
from mesoloop.learn.trial import Stage, Trial, select_uncensored_trials

_MAX_MOTIF_TRIALS = 5000


@dataclass(frozen=True)
class Explanation:
    """The explanation of one output, as `Campaign.explain` returns it.

    A part is omitted if its model fails cross-validation.

    Attributes:
        validation: The cross-validated accuracy of the surrogate.
        shapley: The surrogate's Shapley values. It is also None if the only variable is a sequence.
        motifs: The important k-mers, by sequence variable.
    """

    validation: Validation
    shapley: Shapley | None
    motifs: dict[str, Motifs]

    def __repr__(self) -> str:
        clauses = [f"cross-validated R2 {self.validation.format_r2()}"]
        for measure, importance in self._get_importances().items():
            clauses.append(f"{measure}: {', '.join(f'{name} {value:.3g}' for name, value in importance.items())}")
        return f"<Explanation: {'; '.join(clauses)}>"

    def _repr_html_(self) -> str:
        rows = [
            (name, f"{value:.3g}", measure)
            for measure, importance in self._get_importances().items()
            for name, value in importance.items()
        ]
        caption = f"Cross-validated R2: {self.validation.format_r2()}."
        if not rows:
            caption += " No model passes cross-validation, so there is no explanation."
        return render_html_table(("feature", "importance", "measure"), rows, caption)

    def _get_importances(self) -> dict[str, dict[str, float]]:
        """Return the importance of each variable and k-mer, by the name of its measure."""
        importances = {}
        if self.shapley:
            importances["mean |Shapley value|" + " in decades" * self.shapley.in_decades] = self.shapley.importance
        return importances | {f"k-mer importance in {name}": motifs.importance for name, motifs in self.motifs.items()}


def explain_outputs(posterior: Posterior, trials: Sequence[Trial]) -> dict[str, Explanation]:
    """Return the explanation of each output of `posterior`."""
    space = posterior.space
    training_trials = [trial for trial in select_fixed_trials(space, trials) if trial.stage is not Stage.TEST]
    is_single_sequence = len(space) == len(space.sequences) == 1
    explanations = {}
    for output, surrogate in posterior.surrogates.items():
        validation = surrogate.cross_validate()
        shapley = None
        if validation.is_predictive and not is_single_sequence:
            shapley = explain_variables(space, surrogate, len(posterior.evaluated_points))
        explanations[output] = Explanation(validation, shapley, _find_motifs(space, training_trials, output))
    return explanations


def _find_motifs(space: Space, trials: Sequence[Trial], output: str) -> dict[str, Motifs]:
    uncensored = select_uncensored_trials(trials, output)[-_MAX_MOTIF_TRIALS:]
    if not uncensored:
        return {}
    points = space.encode([trial.design for trial in uncensored])
    values = np.array([trial.outputs[output].value for trial in uncensored])
    return {name: motifs for name in space.sequences if (motifs := explain_kmers(space, name, points, values))}
