"""Models map a design and a seed to estimates. They are the only layer that imports both physics and learning code.

Every submodule except `base` is a model, whose class is its attribute MODEL. A model's optional study template is
NAME.toml in this package, with any further files in the directory NAME.files.
"""

import functools
import importlib
import pickle
import pkgutil
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

from mesoloop.core.errors import InputError, resolve_name
from mesoloop.core.user_code import Reference, is_reference

if TYPE_CHECKING:
    from mesoloop.models.base.model import Model

NAMES = tuple(module.name for module in pkgutil.iter_modules(__path__) if module.name != "base")
TEMPLATES = {path.stem: path for path in sorted(Path(__file__).parent.glob("*.toml"))}


def load_model_class(name: str, base_directory: Path = Path()) -> type[Model]:
    """Return the built-in model class `name`, or the class that "file.py:Class" names in `base_directory`."""
    return create_class_loader(name, base_directory)()


def create_class_loader(name: str, base_directory: Path = Path()) -> Callable[[], type[Model]]:
    """Return a picklable function that returns the class `name`. A user's code is frozen now."""
    if is_reference(name):
        return functools.partial(_load_user_model_class, Reference.read("name", name, base_directory))
    return functools.partial(_load_built_in_class, resolve_name("model", name, NAMES))


def make_model(name: str, /, **settings: Any) -> Model:
    """Create a built-in or user-defined model.

    Args:
        name: The name of a built-in model, such as "pluronic", or "file.py:Class" for a subclass of `Model` in a
            file relative to the working directory.
        **settings: The model's settings, as in the [model] table of a study file. A string may contain `{{ }}`
            expressions of the names in the design that `evaluate` or `with_design` receives.

    Returns:
        The model. Call `simulate(seed)` for one run, or pass its `evaluate` method to `Campaign.run`.

    Raises:
        InputError: The model or a setting is unknown, or a value is invalid.

    Example:
        >>> model = make_model("pluronic", grade="P65", box=10)
        >>> model.formula, model.beads
        ('A5B9A5', 3000)
    """
    from mesoloop.models.base.expression_model import ExpressionModel, select_expressions

    load_class = create_class_loader(name)
    model_class = load_class()
    settings = model_class.read_known_keys(settings)
    if select_expressions(model_class, settings):
        return ExpressionModel(load_class=load_class, settings=settings)
    return model_class.read(settings)


def _load_built_in_class(name: str) -> type[Model]:
    return importlib.import_module(f"{__name__}.{name}").MODEL


def _load_user_model_class(reference: Reference) -> type[Model]:
    with reference.activate():
        return _bind_to_code(reference.load("model"), reference)


@functools.lru_cache(64)
def _bind_to_code(user_class: Any, reference: Reference) -> type[Model]:
    """Return a subclass whose identity includes its frozen code, and whose instances are pickled with that code."""
    from mesoloop.models.base.model import Model

    if not (isinstance(user_class, type) and issubclass(user_class, Model)):
        raise InputError(f'{reference.name} is not a subclass of ml.Model. For a function, use name = "python".')
    if missing_methods := sorted(user_class.__abstractmethods__):
        raise InputError(f"The model {reference.name} must define {' and '.join(missing_methods)}.")

    def wrap_method(method: Any) -> Any:
        @functools.wraps(method)
        def call_with_user_code(*args: Any, **kwargs: Any) -> Any:
            with reference.activate():
                return method(*args, **kwargs)

        return call_with_user_code

    def reduce_model(model: Model) -> tuple[Any, ...]:
        return _restore_user_model, (reference, pickle.dumps(model.model_dump(exclude_unset=True)))

    members = {
        "get_identity": lambda model: user_class.get_identity(model) | {"code": reference.compute_digest()},
        "get_user_code": lambda model: reference,
        "simulate": wrap_method(user_class.simulate),
        "evaluate": wrap_method(user_class.evaluate),
        "__reduce__": wrap_method(reduce_model),
        "__module__": user_class.__module__,
    }
    return type(user_class.__name__, (user_class,), members)


def _restore_user_model(reference: Reference, pickled_settings: bytes) -> Model:
    with reference.activate():
        return _load_user_model_class(reference).read(pickle.loads(pickled_settings))
