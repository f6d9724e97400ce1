"""The flags' defaults for a link task, where those for node labels would not do."""

from collections.abc import Collection
from dataclasses import replace
from typing import TYPE_CHECKING

from scalegnn.options import ModelOptions, TrainerOptions, changed

if TYPE_CHECKING:
    from scalegnn.graph.data import GraphData

# LightGCN's published width, and the learning rate that suits its softmax.
_EMBEDDING_WIDTH, _LIGHT_LR = 64, 0.01
# On bitcoin-otc's validation ratings, this GraphSAGE with the mlp decoder has an RMSE of 2.75. One layer more or less,
# or twice the width, is no better. The dot decoder has 3.17, and each target's mean rating 3.21.
_RATING_WIDTH, _RATING_LAYERS = 64, 2


def link_defaults(
    graph: "GraphData", network: ModelOptions, training: TrainerOptions, typed: Collection[str]
) -> tuple[ModelOptions, TrainerOptions]:
    """A graph with nothing but edges gets LightGCN, and ratings a small GraphSAGE. Bare nodes get embeddings."""
    assert graph.links is not None
    chosen = {*typed, *changed(network), *changed(training)}
    bare = [name for name, nodes in graph.node_sets.items() if not nodes.features.shape[1]]
    is_open = "model" not in chosen and changed(network).keys() <= {"layers"}
    if is_open and len(bare) == len(graph.node_sets) and not graph.links.is_rated:
        network = replace(network, model="lightgcn")
    if graph.links.is_rated and "model" not in chosen:
        network = replace(
            network,
            hidden=network.hidden if "hidden" in chosen else _RATING_WIDTH,
            layers=network.layers if chosen & {"layers", "fanout"} else _RATING_LAYERS,
        )
        training = replace(training, decoder=training.decoder or "mlp")
    if network.model == "lightgcn" and "lr" not in chosen:
        training = replace(training, lr=_LIGHT_LR)
    if training.node_embeddings is None and not network.is_own:
        if bare:
            training = replace(training, node_embeddings=_EMBEDDING_WIDTH)
        elif network.model == "lightgcn":  # it has nothing else to learn
            training = replace(training, node_embeddings=dict.fromkeys(graph.node_sets, _EMBEDDING_WIDTH))
    return network, training
