"""From flags to a model and a Trainer."""

from typing import TYPE_CHECKING, Any

from scalegnn.errors import OptionError
from scalegnn.options import (
    MESSAGE_PASSING,
    ModelOptions,
    SamplerOptions,
    SmoothingOptions,
    TrainerOptions,
    changed,
    flag,
)

if TYPE_CHECKING:
    from torch import nn

    from scalegnn.graph.data import GraphData


def check_together(
    network: ModelOptions, sampling: SamplerOptions, training: TrainerOptions, smoothing: SmoothingOptions
) -> None:
    """Refuse flags that would do nothing, before the graph is loaded."""
    from scalegnn.algorithms.models import check_flags
    from scalegnn.sampling.named import build_sampler

    check_flags(network)
    build_sampler(sampling, network.layers)
    if changed(smoothing) and not training.correct_and_smooth:
        raise OptionError(f"{flag(next(iter(changed(smoothing))))} goes with --correct-and-smooth.")
    if network.model not in MESSAGE_PASSING and sampling.fanout:
        raise OptionError(f"The {network.model} model samples no neighbours. Leave out --fanout.")


def build_network(network: ModelOptions, graph: "GraphData", seed: int) -> "nn.Module":
    from scalegnn.algorithms.models import build_model
    from scalegnn.engine.run import check_trainable

    check_trainable(graph, needs_features=network.model != "label-propagation")
    return build_model(network, graph.num_features, graph.num_classes, seed)


def trainer_options(training: TrainerOptions, smoothing: SmoothingOptions) -> dict[str, Any]:
    return vars(training) | {"correct_and_smooth": training.correct_and_smooth and vars(smoothing)}
