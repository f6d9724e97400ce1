"""The parts that time PyG's own models, with features on the device, trimmed layers and a fused Adam."""

import warnings
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from itertools import islice

import torch
import torch.nn.functional as F
import torch_geometric.loader
import torch_geometric.typing
from torch import Tensor
from torch_geometric.data import Data

import scalegnn as sg
from benchmarks.gpu import models
from benchmarks.gpu.run import Run, require
from benchmarks.gpu.timings import load_graph, plain_and_best, steps_per_epoch, wall_seconds
from benchmarks.workers import workload

_HALVES = {"bf16": torch.bfloat16, "fp16": torch.float16}


@dataclass(frozen=True)
class Subgraph:
    """As PyG's NeighborLoader lays it out: the seeds first, and then each hop's new nodes and its edges."""

    nodes: Tensor
    edge_index: Tensor
    nodes_per_hop: list[int]
    edges_per_hop: list[int]


def sample_in_torch(indptr: Tensor, sources: Tensor, seeds: Tensor, fanouts: list[int]) -> Subgraph:
    """Neighbour sampling as a PyG user could write it for a GPU.

    A node with more neighbours than the fan-out draws them with replacement, which is the cheaper way.
    """
    device = seeds.device
    place_of = torch.full((len(indptr) - 1,), -1, device=device)
    place_of[seeds] = torch.arange(len(seeds), device=device)
    hops, edges, known = [seeds], [], len(seeds)
    for fanout in fanouts:
        frontier, slots = hops[-1], torch.arange(fanout, device=device)
        starts = indptr[frontier][:, None]
        degrees = indptr[frontier + 1][:, None] - starts
        drawn = torch.randint(1 << 62, (len(frontier), fanout), device=device) % degrees.clamp(min=1)
        rows, columns = (slots < degrees).nonzero().unbind(1)
        neighbours = sources[(starts + torch.where(degrees > fanout, drawn, slots))[rows, columns]]
        new = neighbours[place_of[neighbours] < 0].unique()
        place_of[new] = torch.arange(known, known + len(new), device=device)
        edges.append(torch.stack([place_of[neighbours], rows + (known - len(frontier))]))
        hops.append(new)
        known += len(new)
    return Subgraph(torch.cat(hops), torch.cat(edges, 1), [len(one) for one in hops], [one.shape[1] for one in edges])


def _time_epoch(
    run: Run, graph: sg.Graph, data: Data, subgraphs: Iterator[Subgraph], name: str, precision: str, fed_by: str
) -> None:
    model, kind = models.build(name, graph).to(run.device), torch.device(run.device).type
    x, y = data.x.to(run.device), data.y.to(run.device)
    optimizer = torch.optim.Adam(model.parameters(), lr=workload.LR, fused=run.is_cuda)
    scaler = torch.amp.GradScaler(kind, enabled=precision == "fp16")
    losses = []

    def take(steps: int) -> None:
        for batch in islice(subgraphs, steps):
            seeds, hops = batch.nodes_per_hop[0], {}
            if name != "own module":  # whose `forward` cannot trim
                hops["num_sampled_nodes_per_hop"] = batch.nodes_per_hop
                hops["num_sampled_edges_per_hop"] = batch.edges_per_hop
            optimizer.zero_grad()
            with torch.autocast(kind, _HALVES.get(precision), enabled=precision in _HALVES):
                out = model(x[batch.nodes], batch.edge_index, **hops)[:seeds]
            loss = F.cross_entropy(out.float(), y[batch.nodes[:seeds]])
            scaler.scale(loss).backward()
            scaler.step(optimizer)
            scaler.update()
            losses.append(loss.detach())

    # The warm-up also empties the queue that a loader's workers fill at the start.
    warm_up, steps = (25, 50) if run.is_real_gpu else (1, 1)
    take(warm_up)
    seconds = wall_seconds(run, partial(take, steps)) / steps * steps_per_epoch(graph)
    loss = float(losses[-1])
    require(loss < float("inf"), f"The loss became {loss}.")
    run.timing(f"{name} epoch", f"PyG, {precision}, {fed_by}", seconds, is_peer=True, from_steps=steps, loss=loss)


def _time_validation(run: Run, graph: sg.Graph, data: Data, indptr: Tensor, sources: Tensor) -> None:
    """One pass over the whole graph, which is PyG's fastest way where it fits."""
    model, x = models.build("sage", graph).to(run.device).eval(), data.x.to(run.device)
    valid = graph.splits["valid"].to(run.device)
    y = data.y.to(run.device)[valid]
    if run.simulated:  # the stand-in has no sparse tensors
        targets = torch.repeat_interleave(indptr.diff())
        edges = torch.stack([sources, targets])
    else:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Sparse")
            ones = torch.ones(len(sources), device=run.device)
            edges = torch.sparse_csr_tensor(indptr, sources, ones, (graph.num_nodes, graph.num_nodes))
    for turn in ("first", "second"):
        with torch.no_grad():
            seconds = wall_seconds(run, lambda: float((model(x, edges)[valid].argmax(1) == y).float().mean()))
        run.timing(f"sage, {turn} validation", "PyG, fp32, the whole graph as torch's CSR", seconds, is_peer=True)


def plain_torch(run: Run) -> None:
    """What runs with PyG alone. Its NeighborLoader cannot sample without pyg-lib or torch-sparse."""
    graph, precisions = load_graph(run), plain_and_best(run)
    data = graph.to_pyg()
    with run.on_device():
        sources, targets = data.edge_index.to(run.device)  # each target's edges are together
        indptr = F.pad(torch.bincount(targets, minlength=graph.num_nodes).cumsum(0), (1, 0))
        train = graph.splits["train"].to(run.device)
        data.x, data.y = data.x.to(run.device), data.y.to(run.device)

        def subgraphs() -> Iterator[Subgraph]:
            while True:
                for seeds in train[torch.randperm(len(train), device=run.device)].split(workload.BATCH_SIZE):
                    yield sample_in_torch(indptr, sources, seeds, workload.FANOUT)

        for name in ("sage", "gcn", "gat", "own module"):
            for precision in precisions:
                with run.check(f"an epoch of PyG's {name}, {precision}"):
                    fed_by = "sampled with replacement in plain torch on the device"
                    _time_epoch(run, graph, data, subgraphs(), name, precision, fed_by)
        with run.check("PyG's validation"):
            _time_validation(run, graph, data, indptr, sources)


def loader(run: Run) -> None:
    """Sampling on the host: by PyG's NeighborLoader if it can, and otherwise by the one that takes its place."""
    graph, precision = load_graph(run), plain_and_best(run)[-1]
    data = graph.to_pyg()
    kind, fed_by = sg.sampling.NeighborLoader, "fed by scalegnn's NeighborLoader, for want of pyg-lib"
    if torch_geometric.typing.WITH_PYG_LIB:
        kind, fed_by = torch_geometric.loader.NeighborLoader, "its NeighborLoader with pyg-lib"
    batches = kind(
        Data(edge_index=data.edge_index, num_nodes=data.num_nodes),
        workload.FANOUT,
        data.train_mask,
        batch_size=workload.BATCH_SIZE,
        shuffle=True,
        is_sorted=True,
        num_workers=0 if run.simulated else min(12, torch.get_num_threads()),
        pin_memory=run.is_real_gpu,
    )

    def subgraphs() -> Iterator[Subgraph]:
        while True:
            for batch in batches:
                nodes, edges = (one.to(run.device, non_blocking=True) for one in (batch.n_id, batch.edge_index))
                yield Subgraph(nodes, edges, batch.num_sampled_nodes, batch.num_sampled_edges)

    with run.check(f"an epoch of PyG's sage, {precision}, {fed_by}"), run.on_device():
        _time_epoch(run, graph, data, subgraphs(), "sage", precision, fed_by)
