"""Compare the identity (space, model, seed and conditions) under which trials were stored with a campaign's own."""

import hashlib
import json
from collections.abc import Sequence
from typing import Any

from mesoloop.core.errors import InputError
from mesoloop.learn.space.space import Space, upgrade_description
from mesoloop.learn.trial import State, Trial

type Identity = dict[str, Any]

CONDITIONS_KEY = "conditions"  # Absent from the identity of a campaign without conditions.
# Keys of a model's identity.
REVISION_KEY = "model_revision"  # Absent for revision 1.
MODULES_KEY = "imported_modules"  # Absent from the identities that version 0.1.0 stored.
_MAX_VALUE_LENGTH = 200


def compute_digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:12]


def get_revision(identity: Identity) -> int:
    model = identity["model"]
    return model.get(REVISION_KEY, 1) if isinstance(model, dict) else 1


def omit_revision(model: Any) -> Any:
    return {key: value for key, value in model.items() if key != REVISION_KEY} if isinstance(model, dict) else model


def complete_identity(stored: Identity, current: Identity) -> Identity:
    """Return `stored` in the current format: with upgraded pool columns, and the imported modules if it lacks them."""
    stored = stored | {"space": upgrade_description(stored["space"], current["space"])}
    old_model, new_model = stored["model"], current["model"]
    if isinstance(old_model, dict) and isinstance(new_model, dict) and MODULES_KEY in new_model:
        return stored | {"model": {MODULES_KEY: new_model[MODULES_KEY]} | old_model}
    return stored


def merge_conditions(stored: Identity, current: Identity, trials: Sequence[Trial]) -> tuple[Identity, Identity]:
    """Return both identities with the same condition names, so that only a change to one with results conflicts.

    A removed condition stays in the identity, since its results stay in the store.
    """
    if CONDITIONS_KEY not in stored or CONDITIONS_KEY not in current:
        return stored, current
    measured_names = {item.condition for trial in trials for item in trial.evaluations if item.state is State.DONE}
    measured = {name: description for name, description in stored[CONDITIONS_KEY].items() if name in measured_names}
    merged = stored[CONDITIONS_KEY] | current[CONDITIONS_KEY]
    return stored | {CONDITIONS_KEY: merged | measured}, current | {CONDITIONS_KEY: merged}


def is_other_revision(stored: Identity, current: Identity) -> bool:
    """Return whether the stored trials are of the same study, but of another revision of its model."""
    return (
        get_revision(stored) != get_revision(current)
        and all(isinstance(identity["model"], dict) for identity in (stored, current))
        and stored["model"].get("name") == current["model"].get("name")
        and all(stored[key] == current[key] for key in ("space", "seed"))
    )


def find_conflict(
    stored: Identity, current: Identity, space: Space, trials: Sequence[Trial], keep_trials: bool, location: str
) -> InputError | None:
    """Return the reason why `trials` cannot be continued under the identity `current`, or None.

    `keep_trials` permits any change but one of the variables' names. Failed and pending trials hold no results, so
    they conflict only with a changed seed or with a space that excludes them.
    """
    differences = _list_differences(stored, current)
    if not trials or not differences:
        return None
    has_same_variables = stored["space"].keys() == current["space"].keys()
    if has_same_variables and keep_trials:
        return None
    if (
        has_same_variables
        and stored["seed"] == current["seed"]
        and not any(map(_has_results, trials))
        and (stored["space"] == current["space"] or all(space.contains(trial.design) for trial in trials))
    ):
        return None
    if is_other_revision(stored, current):
        others = [line for line in differences if not line.startswith(f"model.{REVISION_KEY} ")]
        return InputError(
            f"The trials in {location} were computed by revision {get_revision(stored)} of the model, and this version "
            f"of mesoloop has revision {get_revision(current)}, whose results can differ"
            f"{''.join(f'; {line}' for line in others)}. They stay readable. To add trials, start in a new directory, "
            "or pass --keep-trials (keep_trials=True) if the old results still hold."
        )
    remedy = " If they still hold, as after widening a range, pass --keep-trials (keep_trials=True)."
    return InputError(
        f"The trials in {location} were made with other settings: {', '.join(differences)}. "
        f"Undo the change, or move that directory away to start again.{remedy if has_same_variables else ''}"
    )


def _has_results(trial: Trial) -> bool:
    return trial.state is State.DONE or any(evaluation.state is State.DONE for evaluation in trial.evaluations)


def _list_differences(old: Any, new: Any, path: str = "") -> list[str]:
    if isinstance(old, dict) and isinstance(new, dict):
        return [line for key in old | new for line in _list_differences(old.get(key), new.get(key), f"{path}.{key}")]
    if old == new:
        return []
    return [f"{path[1:]} was {old!s:.{_MAX_VALUE_LENGTH}} and is now {new!s:.{_MAX_VALUE_LENGTH}}"]
