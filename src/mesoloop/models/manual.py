"""Laboratory experiments: `mesoloop ask` proposes the designs, and `mesoloop tell` imports the results."""

from typing import NoReturn

from pydantic import ConfigDict

from mesoloop.core.errors import InputError
from mesoloop.models.base.model import Model


class Manual(Model):
    """Each extra key records a fixed experimental condition, and is part of the model's identity."""

    model_config = ConfigDict(extra="allow")

    def uses_extra_setting(self, name: str) -> bool:
        return True

    def summary(self) -> str:
        return "Measurements made by hand"

    def check_machine(self) -> NoReturn:
        raise InputError(
            "A manual study runs no simulation. Get designs with `mesoloop ask`, "
            "and import results with `mesoloop tell`."
        )

    def simulate(self, seed: int) -> NoReturn:
        self.check_machine()


MODEL = Manual
