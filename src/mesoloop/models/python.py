"""A model that calls a user-defined Python function."""

import functools
import inspect
from annotationlib import Format
from pathlib import Path
from typing import Any, ClassVar, Self

from pydantic import ConfigDict, PositiveFloat

from mesoloop.core.user_code import Reference
from mesoloop.models.base.model import SnapshotModel


class PythonFunction(SnapshotModel):
    """Calls `function = "file.py:name"` as `name(design, seed)`, or as `name(design)` if it takes one argument.

    The model's other keys are added to the design as constants. With `timeout_minutes`, each call runs in a new
    process, which is killed with its descendants at the timeout.
    """

    model_config = ConfigDict(extra="allow")
    snapshot_setting: ClassVar = "function"

    function: str
    timeout_minutes: PositiveFloat | None = None

    def capture_snapshot(self) -> Reference:
        return Reference.read("function", self.function)

    def get_user_code(self) -> Reference:
        return self.get_snapshot()

    def resolve_paths(self, base_directory: Path) -> Self:
        return self.with_design({"function": str(base_directory.absolute() / self.function)})

    def uses_extra_setting(self, name: str) -> bool:
        return True

    def check(self) -> None:
        self.get_user_code().load("function")

    def get_identity(self) -> dict[str, Any]:
        reference = self.get_user_code()
        settings = self.model_dump(mode="json", exclude={"timeout_minutes"})
        digest = reference.compute_digest()
        code = [digest, settings["code"]] if "code" in settings else digest  # A constant may have this name.
        return settings | {"function": reference.name, "code": code}

    def summary(self) -> str:
        reference = self.get_user_code()
        return f"The function {reference.name} in {reference.file.name}"

    def simulate(self, seed: int) -> Any:
        reference = self.get_user_code()
        design = dict(self.model_extra or {})
        if self.timeout_minutes is None:
            return _call_function(reference, design, seed)
        from mesoloop.models.base.jobs import call_with_timeout

        call = functools.partial(_call_function, reference, design, seed)
        return call_with_timeout(call, reference.name, self.timeout_minutes)


def _call_function(reference: Reference, design: dict[str, Any], seed: int) -> Any:
    with reference.activate():
        function = reference.load("function")
        parameters = inspect.signature(function, annotation_format=Format.STRING).parameters
        return function(design) if len(parameters) == 1 else function(design, seed)


MODEL = PythonFunction
