"""Trains with two techniques at once on a tiny graph of each kind. The names are those of docs/combinations.md."""

import warnings
from itertools import combinations_with_replacement
from unittest import mock

import torch
from torch_geometric.data import HeteroData
from torch_geometric.transforms import ToUndirected

import scalegnn as sg
from scalegnn.algorithms.models import build_model, inputs_of, outputs_of
from scalegnn.embeddings.features import with_embeddings
from scalegnn.graph.features import RemoteFeatures
from scalegnn.options import ModelOptions
from scalegnn.public_graph import data_of
from tests.graphs import learnable

JOBS = {"N": "nodes", "T": "typed nodes", "L": "links"}
TECHNIQUES = {
    "bf16": {"precision": "bf16"},
    "COO": {"representation": "coo"},
    "fp16": {"feature_format": "fp16"},
    "preaggregate": {"preaggregate": True},
    "SIGN": {"model": "sign"},
    "C&S": {"correct_and_smooth": {"correct_steps": 2, "smooth_steps": 2}},
    "embeddings": {"node_embeddings": 4},
    "LABOR": {"sampler": "labor"},
    "cluster": {"sampler": sg.sampling.Cluster(8, parts_per_batch=2)},
    "SAINT": {"sampler": "saint"},
    "full": {"sampler": "full"},
    "ranks": {},  # the caller launches them
    "streamed": {"streamed": True},
    "coarsened": {"coarsen": 0.5},
}
# A technique with itself is that technique alone. Two samplers are values of one argument, so they are no pair.
PAIRS = [
    (one, other)
    for one, other in combinations_with_replacement(TECHNIQUES, 2)
    if one == other or not TECHNIQUES[one].keys() & TECHNIQUES[other].keys()
]


def source_of(job):
    data = learnable(200)
    data.x = data.x.repeat(1, 16)  # most of the graph's bytes, so that a small cache can stream it
    if job != "typed nodes":
        return data
    typed, papers = HeteroData(), torch.arange(200)
    typed["paper"].update({key: value for key, value in data.items() if key != "edge_index"})
    typed["author"].x = data.x[::5].clone()
    typed["paper", "cites", "paper"].edge_index = data.edge_index
    typed["author", "writes", "paper"].edge_index = torch.stack([papers // 5, papers])
    return ToUndirected()(typed)


def graph_for(job, folder, feature_format, *, streamed):
    graph = sg.load(source_of(job), task="link" if job == "links" else None, feature_format=feature_format)
    if not streamed:
        return graph
    if not (place := folder / f"{job}-{feature_format}-{sg.distributed.rank()}").exists():
        if job == "nodes":
            sg.sampling.reorder(graph, place, parts=8)
        else:
            graph.save(place)
    graph = sg.load(place, cache_size=int(0.8 * data_of(graph).nbytes), cache_dir=f"{place}-cache")
    assert data_of(graph).why_streamed or isinstance(data_of(graph).features, RemoteFeatures)  # typed: features only
    return graph


def trainer_for(job, options, folder):
    graph = graph_for(job, folder, options.pop("feature_format", None), streamed=options.pop("streamed", False))
    if width := options.get("node_embeddings"):  # beside the features
        options["node_embeddings"] = dict.fromkeys(data_of(graph).node_sets, width)
    network = ModelOptions(model=options.pop("model", "sage"), hidden=8, layers=2, dropout=0)
    inputs = with_embeddings(data_of(graph), options.get("node_embeddings"))
    model = build_model(network, inputs_of(network, inputs), outputs_of(network, inputs))
    return sg.Trainer(model, graph, lr=0.01, device="cpu", quiet=True, **options)


def outcome(job, pair, folder):
    """Why the pair was refused; or else the model's own validation loss before and after a few steps."""
    try:
        trainer = trainer_for(job, TECHNIQUES[pair[0]] | TECHNIQUES[pair[1]], folder)
    except sg.ScaleGNNError as error:
        return str(error)
    before = trainer._evaluation.score("valid", None, smoothed=False, show=False)["loss"]
    result = trainer.fit(max_steps=6, eval_every=6)
    assert result.world_size == 1 + ("ranks" in pair)
    return before, result.epochs[-1].valid_metrics["loss"]


def outcomes(job, pairs, folder):
    any_cpu_has_bf16 = mock.patch("scalegnn.hardware.precision.precisions_of", return_value=("fp32", "bf16"))
    with any_cpu_has_bf16, warnings.catch_warnings():
        warnings.simplefilter("ignore", sg.ScaleGNNWarning)
        return {pair: outcome(job, pair, folder) for pair in pairs}
