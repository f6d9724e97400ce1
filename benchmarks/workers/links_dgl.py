"""The link step in DGL, by its edge sampler or by GraphBolt. Both leave out the step's edges and their reverses."""

from collections.abc import Iterator
from functools import partial
from itertools import pairwise
from typing import Any

import dgl
import torch
import torch.nn.functional as F

from benchmarks.workers import workload as w
from benchmarks.workers.peer_dgl import VERSIONS

# The input nodes, the blocks, and the pairs [2, P] among the outputs: first the links, and then as many negatives.
_Batches = Iterator[tuple[torch.Tensor, Any, torch.Tensor]]


def _by_edge_sampler(graph: dgl.DGLGraph, links: torch.Tensor) -> _Batches:
    ids = torch.arange(len(links))
    sampler = dgl.dataloading.as_edge_prediction_sampler(
        dgl.dataloading.NeighborSampler(w.FANOUT[::-1]),
        exclude="reverse_id",
        reverse_eids=torch.cat([ids + len(links), ids]),
        negative_sampler=dgl.dataloading.negative_sampler.Uniform(1),
    )
    for inputs, true, false, blocks in dgl.dataloading.DataLoader(
        graph, ids, sampler, batch_size=w.LINKS, shuffle=True
    ):
        yield inputs, blocks, torch.cat([torch.stack(true.edges()), torch.stack(false.edges())], dim=1)


def _by_graphbolt(graph: dgl.DGLGraph, links: torch.Tensor) -> _Batches:
    import dgl.graphbolt as gb

    fused = gb.fused_csc_sampling_graph(*graph.adj_tensors("csc")[:2])
    pipe = (
        gb.ItemSampler(gb.ItemSet(links, names="seeds"), w.LINKS, shuffle=True)
        .sample_uniform_negative(fused, 1)
        .sample_neighbor(fused, w.FANOUT[::-1])
        .transform(partial(gb.exclude_seed_edges, include_reverse_edges=True))
    )
    return ((batch.input_nodes, batch.blocks, batch.compacted_seeds.T) for batch in gb.DataLoader(pipe))


def step(folder: str, kind: str = "sampler") -> dict[str, Any]:
    arrays = w.read_links(folder)
    x, links = torch.from_numpy(arrays["x"]), torch.from_numpy(arrays.pop("links")).long()
    graph = dgl.graph((links.T.flatten(), links.T.flip(0).flatten()), num_nodes=len(x)).formats(["coo", "csc"])
    graph.create_formats_()
    widths = [x.shape[1], *[w.HIDDEN] * w.LAYERS]
    layers = torch.nn.ModuleList(dgl.nn.SAGEConv(a, b, "mean") for a, b in pairwise(widths))
    optimizer = torch.optim.Adam(layers.parameters(), lr=w.LR)

    def steps() -> Iterator[float]:
        for inputs, blocks, pairs in (_by_graphbolt if kind == "GraphBolt" else _by_edge_sampler)(graph, links):
            h = x.index_select(0, inputs)
            for layer, block in zip(layers, blocks, strict=True):
                h = layer(block, h) if layer is layers[-1] else layer(block, h).relu_()
            scores = (h[pairs[0]] * h[pairs[1]]).sum(1)
            loss = F.binary_cross_entropy_with_logits(scores, (torch.arange(len(scores)) < len(scores) // 2).float())
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            yield loss.item()

    return {"seconds": w.time_steps(steps()), "versions": VERSIONS}


if __name__ == "__main__":
    w.serve(step)
