"""The reference epoch on a device."""

import statistics
import time
from itertools import islice
from typing import Any

import torch
import torch.nn.functional as F
import torch_geometric.loader
import torch_geometric.typing
from torch_geometric.data import Data
from torch_geometric.nn import GraphSAGE

import scalegnn as sg
from benchmarks.workers import workload as w
from scalegnn.hardware.devices import release_all, synchronize
from scalegnn.hardware.precision import Precision, precisions_on

# PyG's epoch is worked out from this many steps, which keeps the command short.
_PEER_STEPS = 60


def _model(graph: sg.Graph) -> GraphSAGE:
    torch.manual_seed(0)
    return GraphSAGE(graph.num_features, w.HIDDEN, w.LAYERS, graph.num_classes, dropout=w.DROPOUT)


def _ours(graph: sg.Graph, device: torch.device, sampler: str = "neighbor", **options: Any) -> float:
    trainer = sg.Trainer(_model(graph), graph, sampler=sampler, lr=w.LR, device=str(device), quiet=True, **options)
    result = trainer.fit(4, eval=False)
    seconds = statistics.median(epoch.seconds for epoch in result.epochs[1:])  # the first compiles
    flags = ", ".join([sampler, *(f"{name}={value}" for name, value in options.items())])
    print(f"| scalegnn: {flags} | {seconds:.3g} s | {result.peak_device_bytes / 2**30:.2f} GiB |", flush=True)
    return seconds


def _pyg(graph: sg.Graph, whole: Data, device: torch.device, precision: Precision) -> float:
    """Features on the device, layers trimmed, and sampling in workers. Without an extension PyG cannot sample."""
    model = _model(graph).to(device)
    x, y, data = whole.x.to(device), whole.y.to(device), Data(edge_index=whole.edge_index, num_nodes=whole.num_nodes)
    own = torch_geometric.typing.WITH_PYG_LIB
    kind = torch_geometric.loader.NeighborLoader if own else sg.sampling.NeighborLoader
    settings = {"num_workers": min(12, torch.get_num_threads()), "pin_memory": device.type == "cuda"}
    loader = kind(data, w.FANOUT, whole.train_mask, batch_size=w.BATCH_SIZE, shuffle=True, **settings)
    optimizer, marks = torch.optim.Adam(model.parameters(), lr=w.LR, fused=device.type == "cuda"), []
    for batch in islice((batch for _ in range(_PEER_STEPS) for batch in loader), _PEER_STEPS):
        nodes, edges = (one.to(device, non_blocking=True) for one in (batch.n_id, batch.edge_index))
        hops = {
            "num_sampled_nodes_per_hop": batch.num_sampled_nodes,
            "num_sampled_edges_per_hop": batch.num_sampled_edges,
        }
        optimizer.zero_grad()
        with precision.step():
            with precision.forward():
                out = model(x[nodes], edges, **hops)[: batch.batch_size]
            F.cross_entropy(out.float(), y[nodes[: batch.batch_size]]).backward()
        optimizer.step()
        if len(marks) + 1 in (_PEER_STEPS // 3, _PEER_STEPS):
            synchronize(device)
        marks.append(time.perf_counter())
    seconds = (marks[-1] - marks[_PEER_STEPS // 3 - 1]) / (_PEER_STEPS - _PEER_STEPS // 3) * len(loader)
    print(f"| PyG in {precision.name}, {'pyg-lib' if own else 'our loader, for want of pyg-lib'} | {seconds:.3g} s | |")
    return seconds


def compare(graph: sg.Graph, device: torch.device) -> tuple[float, float]:
    """Our seconds in fp32, and PyG's at its fastest."""
    print("\n| Reference epoch | Time | Device memory |\n|---|---|---|")
    ours, best = _ours(graph, device, placement="device"), precisions_on(device)[-1]
    for precision in precisions_on(device)[1:]:
        _ours(graph, device, placement="device", precision=precision)
    _ours(graph, device, "labor", placement="device", precision=best)
    _ours(graph, device, placement="cached", precision=best, device_memory="2500MiB")
    release_all(device)
    whole = graph.to_pyg()
    return ours, min(_pyg(graph, whole, device, Precision(name, device)) for name in dict.fromkeys(("fp32", best)))
