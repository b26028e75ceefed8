"""The table [run] of a study file."""

from collections.abc import Mapping
from typing import Any

from pydantic import Field, PositiveFloat, PositiveInt, field_validator, model_validator

from mesoloop.campaign.cluster import Slurm
from mesoloop.core.settings import Settings
from mesoloop.core.user_code import is_reference
from mesoloop.learn.trial import MAX_TRIALS

DEFAULT_TRIAL_COUNT = 20


class RunSettings(Settings):
    """The table [run] of a study file. `trials` is None if only `max_cost` or `max_hours` limits the search."""

    trials: int | None = Field(None, ge=1, le=MAX_TRIALS)
    max_cost: PositiveFloat | None = None
    max_hours: PositiveFloat | None = None
    seed: int = Field(0, ge=0)
    strategy: str = "auto"
    fixed: dict[str, Any] | None = None
    adaptive_conditions: bool | None = None
    exploration: float | None = Field(None, ge=0)
    rollouts: int | None = Field(None, ge=0, le=1000)
    initial_trials: PositiveInt | None = None
    grid: dict[str, PositiveInt | list[Any]] | None = None
    workers: int | None = Field(None, ge=1, le=100_000)
    batch: PositiveInt | None = None
    device: str | None = None  # A model setting that [run] also accepts.
    scheduler: str | Slurm | None = None
    confirmations: int = Field(2, ge=0, le=100)
    finalists: int = Field(3, ge=0, le=100)

    @model_validator(mode="before")
    @classmethod
    def _apply_default_budget(cls, values: dict[str, Any]) -> dict[str, Any]:
        return values if values.keys() & {"max_cost", "max_hours"} else {"trials": DEFAULT_TRIAL_COUNT} | values

    @field_validator("strategy")
    @classmethod
    def _normalize_strategy(cls, strategy: str) -> str:
        return strategy if is_reference(strategy) else strategy.strip().lower()

    @field_validator("scheduler", mode="before")
    @classmethod
    def _read_slurm_profile(cls, scheduler: Any) -> Any:
        return Slurm.read(scheduler, "[run.scheduler]") if isinstance(scheduler, Mapping) else scheduler
