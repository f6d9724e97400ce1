"""The device against the CPU."""

import copy
import os
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from itertools import product
from typing import Any
from unittest import mock

import numpy as np
import torch
from torch_geometric.nn import GAT, GCN, GIN, GraphSAGE

import scalegnn as sg
from scalegnn.hardware.devices import release_all
from scalegnn.hardware.precision import precisions_on
from scalegnn.kernels import products, tensor_products
from scalegnn.kernels.priority import repeated_entries, sample_by_id
from scalegnn.kernels.sample import sample_rows
from scalegnn.kernels.triton_support import triton_kernels
from scalegnn.options import SAMPLERS
from scalegnn.public_graph import data_of
from scalegnn.training import settling

_SOURCE = "synthetic:products:0.002"


class _Own(GCN):
    pass


_MODELS: dict[str, Callable[..., torch.nn.Module]] = {
    "sage": GraphSAGE,
    "gcn": GCN,
    "gat": partial(GAT, heads=2),
    "gatv2": partial(GAT, heads=2, v2=True),
    "gin": partial(GIN, norm="layer_norm"),
    "sign": lambda inputs, hidden, _, outputs: sg.algorithms.SIGN(inputs, hidden, outputs, dropout=0),
    "own module": _Own,
}


def _close(ours: torch.Tensor, theirs: Any, tolerance: float = 1e-4) -> None:
    theirs = torch.as_tensor(theirs).float()
    torch.testing.assert_close(ours.cpu().float(), theirs, rtol=0, atol=tolerance * max(1, float(theirs.abs().max())))


def _kernels(device: torch.device, triton: bool) -> None:
    topology = data_of(sg.load(_SOURCE)).topology
    indptr, indices, nodes = topology.indptr, topology.indices, np.arange(topology.num_nodes)
    repeats, random = repeated_entries(indptr, indices), np.random.default_rng(0)
    there = [torch.tensor(array, device=device) for array in (indptr, indices, repeats, nodes)]
    with mock.patch.dict(os.environ, SCALEGNN_TRITON=str(int(triton))):
        assert (triton_kernels("products", there[0]) is not None) == triton, "Triton does not run here"
        for fanout, key in product((-1, 5, 15, 40), (3, 2**62 + 1)):
            for ours, theirs in (
                (sample_rows(there[0], there[3], fanout, key), sample_rows(indptr, nodes, fanout, key)),
                (sample_by_id(*there, fanout, key), sample_by_id(indptr, indices, repeats, nodes, fanout, key)),
            ):
                assert np.array_equal(ours[1].cpu(), theirs[1])
        values = random.random(len(indices), np.float32)
        weights, rows = torch.tensor(values, device=device), np.repeat(nodes, np.diff(indptr))
        for width, dtype in product((1, 47, 200), (torch.float32, torch.float16, torch.bfloat16, torch.int8)):
            x = (9 * torch.randn(len(nodes), width)).to(dtype)
            wide, out = x.float().numpy(), np.empty((len(nodes), width), np.float32)
            products.spmm(indptr, indices, values, wide, out)
            _close(tensor_products.spmm(*there[:2], weights, x.to(device)), out)
            back = torch.zeros(out.shape).index_add_(
                0, torch.tensor(indices), torch.tensor(values[:, None] * wide[rows])
            )
            _close(tensor_products.spread(*there[:2], weights, x.to(device), len(nodes)), back)
            _close(tensor_products.sddmm(*there[:2], x.to(device), x.to(device)), (wide[rows] * wide[indices]).sum(1))


def _training(device: torch.device, name: str, placement: str, feature_format: str = "fp32", **options: Any) -> None:
    graph, precision = sg.load(_SOURCE, feature_format=feature_format), options.pop("precision", "fp32")
    torch.manual_seed(0)
    model, checked = _MODELS[name](graph.num_features, 32, 2, graph.num_classes), settling.checked
    options |= {"optimizer": "sgd", "lr": 0.01, "quiet": True}
    host = sg.Trainer(copy.deepcopy(model), graph, device="cpu", **options)
    with mock.patch.object(settling, "checked", lambda fitted: replace(checked(fitted), cached_rows=1000)):
        ours = sg.Trainer(model, graph, device=str(device), placement=placement, precision=precision, **options)
    tolerance = 1e-3 if precision == "fp32" else 5e-2
    _close(
        *(torch.tensor([e.loss for e in one.fit(max_steps=3, eval=False).epochs]) for one in (ours, host)), tolerance
    )
    _close(ours.predict(), host.predict(), tolerance)


def _short_of_memory(device: torch.device) -> None:
    """A real failure of the allocator, in a step and in inference."""
    graph = sg.load("synthetic:products:0.01")
    model, options = GraphSAGE(graph.num_features, 2048, 3, graph.num_classes), {"optimizer": "sgd", "quiet": True}
    host = sg.Trainer(copy.deepcopy(model), graph, device="cpu", **options)
    ours = sg.Trainer(model, graph, device=str(device), sampler="neighbor", **options)
    release_all(device)
    limit = torch.cuda.memory_reserved(device) + (450 << 20)
    torch.cuda.set_per_process_memory_fraction(
        limit / torch.cuda.get_device_properties(device).total_memory, device.index
    )
    try:
        result = ours.fit(max_steps=1, eval=False)
        logits = ours.predict()
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0, device.index)
    assert result.config["setup"]["accumulate"] > 1, "the step did not run out of memory"
    _close(torch.tensor(result.loss), host.fit(max_steps=1, eval=False).loss, 1e-3)
    _close(logits, host.predict(), 1e-3)


def every_check(device: torch.device) -> Iterator[tuple[str, Callable[[], None]]]:
    for triton in (False, True)[: 1 + (device.type == "cuda")]:
        yield f"kernels, Triton {triton}", partial(_kernels, device, triton)
    if device.type == "cuda":
        yield "running out of memory", partial(_short_of_memory, device)
    for placement in ("device", "cached"):
        cases = [(name, {}) for name in _MODELS] + [("gcn", {"sampler": sampler}) for sampler in SAMPLERS[1:]]
        cases += [("sage", {"feature_format": name}) for name in ("fp16", "bf16", "int8", "sparse")]
        cases += [("sage", one) for one in ({"preaggregate": True}, {"accumulate": 3}, {"representation": "coo"})]
        cases += [(name, {"precision": one}) for name in _MODELS for one in precisions_on(device)[1:]]
        for name, options in cases:
            yield f"{name}, {placement}, {options}", partial(_training, device, name, placement, **options)
