"""Two simple methods that a GNN should beat: one that sees no edges, and one that sees no features."""

from collections.abc import Mapping

from torch import nn

from scalegnn.algorithms.models import build_model, inputs_of, outputs_of
from scalegnn.errors import OptionError
from scalegnn.graph.data import GraphData
from scalegnn.options import ModelOptions

FEATURES_ALONE, LABEL_PROPAGATION = "features alone", "label propagation"
BASELINES = {FEATURES_ALONE: ModelOptions(model="mlp"), LABEL_PROPAGATION: ModelOptions(model="label-propagation")}
# What they keep of the model's options: how it is scored, and what it may use of the machine.
_OF_BOTH = ("metrics", "monitor", "minimize", "memory", "quiet")
_OF_A_NETWORK = ("class_weights", "scale_targets", "device", "device_memory", "seed")


def baseline_model(name: str, graph: GraphData, seed: int) -> nn.Module:
    """Raises OptionError, with the reason, if this baseline does not apply. The Trainer refuses the other cases."""
    if graph.links is not None:
        raise OptionError("It predicts the labels of nodes. A link task has a baseline of its own.")
    if name == FEATURES_ALONE and not graph.num_features:
        raise OptionError("The labelled nodes have no features.")
    network = BASELINES[name]
    inputs = inputs_of(network, graph) if name == FEATURES_ALONE else 0
    return build_model(network, inputs, outputs_of(network, graph), seed)


def baseline_options(name: str, options: Mapping[str, object]) -> dict[str, object]:
    kept = (*_OF_BOTH, *(_OF_A_NETWORK if name == FEATURES_ALONE else ()))
    return {key: value for key, value in options.items() if key in kept}
