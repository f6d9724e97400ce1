"""How a link task is trained: the user's options, with the defaults that suit the graph and the model."""

from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import nn
from torch_geometric.nn import LabelPropagation

from scalegnn.algorithms.modules import LightGCN
from scalegnn.errors import OptionError
from scalegnn.graph.data import GraphData
from scalegnn.graph.link_edges import LinkEdges
from scalegnn.graph.links import Links
from scalegnn.kernels.random import derive_key
from scalegnn.options import OF_LINKS, TrainerOptions, changed
from scalegnn.tasks.decoders import Cosine, Decoder, Dot, Mlp, Own, Rated

# These two gave LightGCN its best early recall on Gowalla.
_TEMPERATURE, _SHARED_NEGATIVES = 0.1, 1024
# Fewer negatives than this are not shared by default: a whole step would learn next to nothing from them.
_LEAST_SHARED = 64
_NOT_FOR_LINKS = {
    "coarsen": "a coarse node stands for many, so its edges are no links between the user's nodes",
    "correct_and_smooth": "it spreads the labels of nodes",
    "class_weights": "links have no classes. To weigh them, pass a `loss` of your own",
    "scale_targets": "ratings are always scaled",
}


@dataclass(frozen=True, kw_only=True)
class Negatives:
    count: int  # for each link; or for the whole step, if they are shared
    by_degree: bool = False
    are_shared: bool = False
    replace_both_ends: bool = False


@dataclass(frozen=True, kw_only=True)
class LinkSettings:
    loss: str  # "bce", "bpr", "softmax" or "mse"
    negatives: Negatives | None  # None: the training pairs bring their own labels
    temperature: float | None  # if the loss takes cosines, what it divides them by
    excludes_edges: bool


def checked_for_links(graph: GraphData, model: nn.Module, options: TrainerOptions) -> TrainerOptions:
    """Refuses what would leak, or means nothing for this graph's task. In a link task, it settles `exclude_edges`."""
    if graph.links is None:
        if unused := [name for name in OF_LINKS if name in changed(options)]:
            raise OptionError(f"`{unused[0]}` goes with a link task. Load the graph with task='link', or leave it out.")
        return options
    if isinstance(model, LabelPropagation):
        raise OptionError("Label propagation spreads the labels of nodes, and a link task has none.")
    if options.exclude_edges is None:  # LightGCN is published without
        options = replace(options, exclude_edges=not isinstance(model, LightGCN))
    for name, reason in _NOT_FOR_LINKS.items():
        if name in changed(options):
            raise OptionError(f"`{name}` does not go with a link task: {reason}. Leave it out.")
    if options.preaggregate and options.exclude_edges:
        raise OptionError(
            "`preaggregate` sums each node's neighbours before training, so a step could not leave out the links that "
            "it predicts. Leave it out, or accept that with exclude_edges=False."
        )
    if graph.why_streamed:
        raise OptionError(
            f"{graph.why_streamed}, so it is streamed. That does not go with a link task: most pairs, and nearly all "
            "negatives, join parts that are not in memory together. Raise `cache_size`."
        )
    return options


def link_settings(graph: GraphData, model: nn.Module, options: TrainerOptions, *, has_own_loss: bool) -> LinkSettings:
    assert graph.links is not None
    links, is_light = graph.links, isinstance(model, LightGCN)
    is_product = options.decoder in (None, "dot", "cosine")
    if options.temperature is not None and not is_product:
        raise OptionError("`temperature` divides cosines, so it goes with the dot and cosine decoders. Leave it out.")
    loss, negatives = "mse", None
    if links.is_rated:
        _check_rated(options)
    else:
        is_open = options.negatives is None and options.negative_sampling is None
        has_labels = links.splits["train"].has_negatives
        recommends = (is_light or LinkEdges.of(graph).is_bipartite) and is_product
        loss = options.loss or ("softmax" if recommends and is_open and not (has_labels or has_own_loss) else "bce")
        if options.negatives == 0 or (has_labels and is_open and loss == "bce"):
            _check_labelled(graph, loss, options)
        else:
            negatives = _negatives(loss, options, is_light=is_light, is_product=is_product)
    takes_cosines = options.decoder == "cosine" or (is_light and is_product and loss == "softmax")
    return LinkSettings(
        loss=loss,
        negatives=negatives,
        temperature=options.temperature or (_TEMPERATURE if takes_cosines else None),
        excludes_edges=bool(options.exclude_edges),
    )


def _check_rated(options: TrainerOptions) -> None:
    asked = [name for name in ("negatives", "negative_sampling", "loss") if getattr(options, name)]
    if options.temperature is not None and options.decoder != "cosine":
        asked.append("temperature")
    if asked:
        raise OptionError(
            f"The pairs have ratings, which are fitted by their squared error, so `{asked[0]}` does not apply. To "
            "predict which pairs are linked, load the edges without their ratings."
        )


def _check_labelled(graph: GraphData, loss: str, options: TrainerOptions) -> None:
    assert graph.links is not None
    if not graph.links.splits["train"].has_negatives:
        raise OptionError(f"With negatives=0 the training pairs must hold negatives, and those of {graph.name} do not.")
    if loss != "bce" or options.negative_sampling:
        what = "`negative_sampling`" if options.negative_sampling else f"The {loss} loss"
        raise OptionError(f"{what} needs negatives that are drawn for each link. Set `negatives` to 1 or more.")


def _negatives(loss: str, options: TrainerOptions, *, is_light: bool, is_product: bool) -> Negatives:
    how = options.negative_sampling or _usual_sampling(loss, options, is_light=is_light, is_product=is_product)
    are_shared = how.startswith("shared")
    count = options.negatives or (_SHARED_NEGATIVES if are_shared else 1)
    return Negatives(
        count=count, by_degree=how.endswith("degree"), are_shared=are_shared, replace_both_ends=how == "pairs"
    )


def _usual_sampling(loss: str, options: TrainerOptions, *, is_light: bool, is_product: bool) -> str:
    if loss != "softmax" or not is_product:  # only a product scores all pairs at once, so that sharing saves work
        return "uniform"
    # LightGCN gives popular targets longer rows. With uniform negatives their cosines would count popularity again.
    by_degree = is_light and options.decoder != "cosine"
    if (options.negatives or _SHARED_NEGATIVES) < _LEAST_SHARED:
        return "degree" if by_degree else "uniform"
    return "shared-degree" if by_degree else "shared"


def build_decoder(links: Links, width: int, options: TrainerOptions) -> Decoder:
    """Its first weights depend on the seed alone."""
    given, decoder = options.decoder, Decoder()
    if given != "mlp" and (unused := changed(options).keys() & {"decoder_layers", "decoder_dropout"}):
        raise OptionError(f"`{unused.pop()}` goes with decoder='mlp'.")
    if isinstance(given, nn.Module):
        decoder = Own(given)
    elif given == "mlp":
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(derive_key(options.seed, "decoder"))
            decoder = Mlp(width, options.decoder_layers, options.decoder_dropout, is_symmetric=links.is_symmetric)
    else:
        decoder = Cosine(options.temperature or _TEMPERATURE) if given == "cosine" else Dot()
    if not links.is_rated or (ratings := links.splits["train"].values) is None or not len(ratings):
        return decoder
    return Rated(decoder, float(ratings.mean(dtype=np.float64)), float(ratings.std(dtype=np.float64)) or 1.0)
