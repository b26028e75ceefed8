"""The base class of all models: validated settings, which a design may override, and a `simulate` method."""

from abc import abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar, Self, get_args, get_origin

from pydantic import PrivateAttr

from mesoloop.campaign.identity import MODULES_KEY, REVISION_KEY
from mesoloop.core.artifacts import Plot
from mesoloop.core.estimate import Estimate
from mesoloop.core.settings import Settings, resolve_keys
from mesoloop.core.user_code import Reference
from mesoloop.learn.objectives.goals import Target
from mesoloop.learn.space.space import Design, Space
from mesoloop.learn.space.variables import FloatArray

# Maps designs to the surrogates' median predictions, by output name.
type MedianPredictor = Callable[[list[Design]], dict[str, FloatArray]]


@dataclass(frozen=True)
class Output:
    """The unit of a model's output, and the scale on which it is compared with a target.

    Args:
        unit: The unit that tables and plots show, or "" for a dimensionless output.
        by_ratio: Whether a `Match` goal uses the residual ln(value / target) in place of value - target. This suits
            a positive output that spans orders of magnitude.

    Example:
        >>> Output("wt%", by_ratio=True).unit
        'wt%'
    """

    unit: str = ""
    by_ratio: bool = False


class Model(Settings):
    """Base class of models, which map settings and a seed to estimates.

    A subclass declares its settings as pydantic fields and implements `simulate`. All other methods are optional
    hooks. Instances are immutable, and a design variable overrides the setting of the same name.

    Attributes:
        default_grid: The levels of each variable that the grid strategy uses if the study specifies none.
        is_instant: Whether an evaluation is so fast that worker processes would only add overhead.
        revision: The version of the model's results. Increment it when a code change alters the results for
            unchanged settings, so that a campaign does not mix old and new trials.
        placeholder_settings: The settings whose `{{ }}` placeholders the model fills in itself.

    Example:
        >>> class Line(Model):
        ...     x: float = 0
        ...     slope: float = 2
        ...
        ...     def simulate(self, seed):
        ...         return {"y": self.slope * self.x}
        >>> Line(slope=3).evaluate({"x": 2}, seed=0)
        {'y': 6.0}
    """

    default_grid: ClassVar[dict[str, list[float]]] = {}
    is_instant: ClassVar[bool] = False
    revision: ClassVar[int] = 1
    placeholder_settings: ClassVar[tuple[str, ...]] = ()

    @property
    def outputs(self) -> dict[str, Output]:
        """The declared outputs by name, against which a study's goal is validated. Empty if they are not declared."""
        return {}

    @abstractmethod
    def simulate(self, seed: int) -> Mapping[str, Estimate | float] | Estimate | float:
        """Run the model with its current settings.

        Args:
            seed: The seed of all random numbers in the run.

        Returns:
            The outputs by name, or a single output. Each is an `Estimate` or a number.
        """

    def evaluate(self, design: Mapping[str, Any], seed: int) -> Mapping[str, Estimate | float] | Estimate | float:
        """Run the model with some settings overridden. This is the signature that `Campaign.run` expects.

        Args:
            design: The values of the overridden settings, by name.
            seed: The seed of all random numbers in the run.

        Returns:
            The result of `simulate`.

        Raises:
            InputError: `design` has an unknown name or an invalid value.
        """
        return self.with_design(design).simulate(seed)

    def with_design(self, design: Mapping[str, Any]) -> Self:
        """Return a copy of the model in which the values in `design` override the settings.

        Raises:
            InputError: `design` has an unknown name or an invalid value.
        """
        return self.read(self.model_dump(exclude_unset=True) | self.read_keys(design))

    @classmethod
    def read_known_keys(cls, values: Mapping[str, Any]) -> dict[str, Any]:
        """Return `values` with each key that names a field in that field's letter case, and the others unchanged."""
        return resolve_keys(values, cls.model_fields, "setting", keep_unknown=True)

    def uses_extra_setting(self, name: str) -> bool:
        """Return whether the model needs the value of `name`, which an expression uses and which is not a field."""
        return False

    def with_snapshots(self, snapshots: dict[Any, Any]) -> Self:
        """Return the model with the cache `snapshots` of its input files, which other designs share."""
        return self

    @classmethod
    def is_integer(cls, setting: str) -> bool:
        """Return whether the field named `setting` has the type `int`, alone or in a union."""
        return setting in cls.model_fields and int in _list_member_types(cls.model_fields[setting].annotation)

    @classmethod
    def is_text(cls, setting: str) -> bool:
        """Return whether the field named `setting` has the type `str`, alone or in a union."""
        return setting in cls.model_fields and str in _list_member_types(cls.model_fields[setting].annotation)

    def resolve_paths(self, base_directory: Path) -> Self:
        """Return the model with the relative paths in its settings resolved against `base_directory`."""
        return self

    def with_variables(self, names: list[str]) -> Self:
        """Return the model configured for a study whose design variables are `names`."""
        return self

    def build_space(self, declared_space: Space | None) -> Space | None:
        """Return the design space of a study, given the space in its [design] table or None."""
        return declared_space

    def check(self) -> None:
        """Validate the combination of settings before a run.

        Raises:
            InputError: The model cannot be simulated with these settings.
        """

    def get_identity(self) -> dict[str, Any]:
        """Return the settings and input files that the results depend on, as JSON values."""
        return self.model_dump(mode="json")

    def get_user_code(self) -> Reference | None:
        """Return the frozen user code that the model runs, if any."""
        return None

    def compute_code_identity(self) -> dict[str, Any]:
        """Return the parts of the identity that `get_identity` omits: the revision and the imported local modules."""
        code_identity: dict[str, Any] = {}
        if type(self).revision != 1:
            code_identity[REVISION_KEY] = type(self).revision
        if user_code := self.get_user_code():
            code_identity[MODULES_KEY] = user_code.compute_module_digests() or None
        return code_identity

    def summary(self) -> str:
        """Return a one-line description of the model and its settings."""
        return type(self).__name__

    def check_machine(self) -> None:
        """Verify that this machine can run the model.

        Raises:
            InputError: A required program or device is missing.
        """

    def get_max_workers(self) -> int | None:
        """Return the maximum number of concurrent evaluations, or None if only the CPU count limits it."""
        return None

    def estimate_memory(self) -> float:
        """Return the estimated memory of one evaluation in bytes, or 0 if it is unknown."""
        return 0.0

    def estimate_seconds(self) -> float | None:
        """Return the wall time of one evaluation, extrapolated from a short timed run, or None if it is unknown.

        The timed run also fills the compile cache.
        """
        return None

    def caveats(self) -> list[str]:
        """Return descriptions of the systematic errors that the error bars exclude with these settings."""
        return []

    def get_target_warnings(self, design: Design, targets: Mapping[str, Target]) -> list[str]:
        """Return reasons why a run with these settings cannot reach `targets`. `plan` and `run` print them.

        Args:
            design: The center of the design space. It and the condition are already applied to the settings.
            targets: The `Match` targets of one condition, by the model's output name.
        """
        return []

    def create_insight_plots(
        self, predict_medians: MedianPredictor, reference_design: Design, levels: dict[str, list[Any]]
    ) -> list[Plot]:
        """Return model-specific plots of a campaign's predictions, for the report.

        Args:
            predict_medians: Returns the surrogates' median predictions for a list of designs, by output name.
            reference_design: The values of the variables that a plot holds fixed.
            levels: Values that span the range of each design variable.
        """
        return []


class SnapshotModel(Model):
    """A model that reads the files named by its `snapshot_setting` once, and shares that copy with its designs."""

    snapshot_setting: ClassVar[str]
    _snapshots: dict[Any, Any] = PrivateAttr(default_factory=dict)  # By the value of that setting.

    @abstractmethod
    def capture_snapshot(self) -> Any:
        """Read the input files and return an immutable, picklable copy of their content."""

    def get_snapshot(self) -> Any:
        """Return the result of `capture_snapshot`, which is called on first use."""
        path = getattr(self, self.snapshot_setting)
        if path not in self._snapshots:
            self._snapshots[path] = self.capture_snapshot()
        return self._snapshots[path]

    def with_design(self, design: Mapping[str, Any]) -> Self:
        model = super().with_design(design)
        model._snapshots = self._snapshots
        return model

    def with_snapshots(self, snapshots: dict[Any, Any]) -> Self:
        model = self.model_copy()
        model._snapshots = snapshots
        return model

    def __getstate__(self) -> dict[Any, Any]:
        self.get_snapshot()  # A worker must receive the copy, and never read the files itself.
        return super().__getstate__()


def _list_member_types(annotation: Any) -> list[Any]:
    """Flatten a union or an `Annotated` type into its members. A list or dict type is one member."""
    arguments = () if get_origin(annotation) in (list, dict) else get_args(annotation)
    return [member for argument in arguments for member in _list_member_types(argument)] or [annotation]
