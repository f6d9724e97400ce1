"""From flags to a Trainer."""

from typing import TYPE_CHECKING, Any

from scalegnn.errors import OptionError
from scalegnn.options import (
    MESSAGE_PASSING,
    ModelOptions,
    SamplerOptions,
    SmoothingOptions,
    SourceOptions,
    TrainerOptions,
    changed,
    flag,
)

if TYPE_CHECKING:
    from scalegnn.training.trainer import Trainer


def assemble(
    source: str,
    loading: SourceOptions,
    network: ModelOptions,
    sampling: SamplerOptions,
    training: TrainerOptions,
    smoothing: SmoothingOptions,
) -> "Trainer":
    from scalegnn.algorithms.models import build_model, check_flags
    from scalegnn.datasets.sources import load
    from scalegnn.sampling.named import build_sampler
    from scalegnn.training.tasks import check_trainable
    from scalegnn.training.trainer import Trainer

    check_flags(network)
    if changed(smoothing) and not training.correct_and_smooth:
        raise OptionError(f"{flag(next(iter(changed(smoothing))))} goes with --correct-and-smooth.")
    if network.model not in MESSAGE_PASSING and sampling.fanout:
        raise OptionError(f"The {network.model} model samples no neighbours. Leave out --fanout.")
    depth = network.layers if network.model in MESSAGE_PASSING else 1
    sampler = build_sampler(sampling, depth)
    graph = load(source, **vars(loading))
    check_trainable(graph, needs_features=network.model != "label-propagation")
    model = build_model(network, graph.num_features, graph.num_classes, training.seed)
    options: dict[str, Any] = vars(training) | {"correct_and_smooth": training.correct_and_smooth and vars(smoothing)}
    return Trainer(model, graph, sampler=sampler, **options)
