"""Train PyTorch Geometric models on graphs that are too big for them."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from scalegnn.errors import ScaleGNNError, ScaleGNNWarning

if TYPE_CHECKING:
    from scalegnn import algorithms, coarsening, datasets, distributed, sampling, sparse
    from scalegnn.comparison.compare import compare
    from scalegnn.datasets.sources import load
    from scalegnn.planning.plan import plan
    from scalegnn.public_graph import Graph
    from scalegnn.training.callbacks import Callback
    from scalegnn.training.experiment import experiment
    from scalegnn.training.loading import load_run
    from scalegnn.training.result import Result
    from scalegnn.training.trainer import Trainer

__version__ = "0.1.0"
__all__ = [
    "Callback",
    "Graph",
    "Result",
    "ScaleGNNError",
    "ScaleGNNWarning",
    "Trainer",
    "algorithms",
    "coarsening",
    "compare",
    "datasets",
    "distributed",
    "experiment",
    "load",
    "load_run",
    "plan",
    "sampling",
    "sparse",
]

# Resolved on first use: torch, PyG and Numba take seconds to import, and `scalegnn --help` needs none.
_HOMES = {
    "Callback": "training.callbacks",
    "Graph": "public_graph",
    "Result": "training.result",
    "Trainer": "training.trainer",
    "compare": "comparison.compare",
    "experiment": "training.experiment",
    "plan": "planning.plan",
    "load": "datasets.sources",
    "load_run": "training.loading",
}


def __getattr__(name: str) -> Any:
    if name in _HOMES:
        return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
    if name in __all__:
        return import_module(f"{__name__}.{name}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
