"""A model that the user names as FILE.py:NAME or package.module:NAME.

This imports and runs their code, so the name must come from the user, and never from a run's files.
"""

import importlib
import importlib.util
import inspect
import os
import random
import sys
import traceback
from collections.abc import Callable
from pathlib import Path
from types import ModuleType

import cloudpickle
import numpy as np
import torch
from torch import nn

from scalegnn.errors import OptionError, ScaleGNNError
from scalegnn.files import short_hash
from scalegnn.options import place_of_model
from scalegnn.public_graph import Graph

Builder = Callable[[Graph], nn.Module]


def _failure(what: str, error: BaseException) -> OptionError:
    """It names the last line of the user's own code, which is all that they need of the traceback."""
    libraries = (
        str(Path(__file__).parents[1]),
        str(Path(torch.__file__).parents[1]),
        os.path.dirname(os.__file__),
        "<",
    )
    frames = [one for one in traceback.extract_tb(error.__traceback__) if not one.filename.startswith(libraries)]
    where = f" at {frames[-1].filename}, line {frames[-1].lineno}" if frames else ""
    return OptionError(f"{what} failed{where}: {type(error).__name__}: {error}")


def _import_file(path: Path) -> ModuleType:
    """As `python FILE` would run it, with its folder on the path. Other processes then import it by its name."""
    name = path.stem
    known = None if "." in name or name in sys.modules else importlib.util.find_spec(name)
    holder = getattr(sys.modules.get(name), "__file__", None) or (known and known.origin)
    is_free = Path(holder).resolve() == path if holder else name not in sys.modules and "." not in name
    if not is_free:  # it must not hide the module of that name
        name = f"model_{short_hash(str(path))}"
    if name not in sys.modules:
        sys.path.insert(0 if is_free else len(sys.path), str(path.parent))
        spec = importlib.util.spec_from_file_location(name, path)
        assert spec is not None
        assert spec.loader is not None
        module = sys.modules[name] = importlib.util.module_from_spec(spec)
        try:
            spec.loader.exec_module(module)
        except BaseException:
            del sys.modules[name]
            raise
        if not is_free:
            cloudpickle.register_pickle_by_value(module)
    return sys.modules[name]


def _import_module(name: str) -> ModuleType:
    """The working folder is searched, as with `python -m`."""
    if os.getcwd() not in sys.path:
        sys.path.insert(0, os.getcwd())
    importlib.invalidate_caches()
    return importlib.import_module(name)


def import_builder(model: str) -> Builder:
    place, name = place_of_model(model)
    path = Path(place).expanduser().resolve()
    if place.endswith(".py") and not path.is_file():
        raise OptionError(f"There is no file {place}, which the model {model} is to come from.")
    try:
        module = _import_file(path) if place.endswith(".py") else _import_module(place)
    except (Exception, SystemExit) as error:
        raise _failure(f"Importing {place}", error) from error
    if not hasattr(module, name):
        own = [key for key, one in vars(module).items() if getattr(one, "__module__", None) == module.__name__]
        raise OptionError(f"{place} has no {name!r}. It defines: {', '.join(own) or 'no function or class'}.")
    return checked_builder(getattr(module, name), model)


def checked_builder(builder: object, name: str) -> Builder:
    advice = "Name a function that takes the graph and returns the module, as in `def build(graph): return Net(...)`."
    if isinstance(builder, nn.Module) or not callable(builder):
        raise OptionError(f"{name} is an object of the class {type(builder).__name__}. {advice}")
    try:
        inspect.signature(builder).bind("graph")
    except (TypeError, ValueError) as error:
        raise OptionError(f"{name} cannot be called with a graph alone ({error}). {advice}") from error

    def build(graph: Graph) -> nn.Module:
        try:
            model = builder(graph)
        except ScaleGNNError:
            raise
        except Exception as error:
            raise _failure(f"Building the model {name}", error) from error
        if not isinstance(model, nn.Module):
            raise OptionError(f"{name} must return a torch.nn.Module, and returned a {type(model).__name__}.")
        return model

    return build


def build_seeded(model: str, graph: Graph, seed: int) -> nn.Module:
    """For a command. The generators stay seeded, since lazy layers get their weights later."""
    build = import_builder(model)
    random.seed(seed)
    np.random.seed(seed % 2**32)
    torch.manual_seed(seed)
    return build(graph)
