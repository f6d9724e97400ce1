"""A recording is never trusted: its program must give the model's own outputs and gradients on another probe."""

import numpy as np
import torch
import torch_geometric.nn as pyg
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from scalegnn.algorithms.fetching import fetch, placed_tables
from scalegnn.algorithms.program import Inputs, Program
from scalegnn.algorithms.recording.calling import Convention, results_of
from scalegnn.algorithms.recording.calls import ObstacleError
from scalegnn.algorithms.recording.probe_graphs import arguments_of
from scalegnn.algorithms.recording.probes import agree, device_of, steady, untouched
from scalegnn.graph.blocks import Block, Sample, bare, incoming
from scalegnn.graph.data import GraphData
from scalegnn.hardware.devices import generator_of
from scalegnn.hardware.placement import passing_placement
from scalegnn.hardware.stopwatch import Stopwatch

# Sums in another order differ by far less, even in tf32, and a wrong program by far more.
_TOLERANCE = {"cpu": 1e-3, "other": 2e-2}


def _inputs(program: Program, seeds: np.ndarray, device: torch.device, *, on_all_nodes: bool) -> Inputs:
    topology, blocks, targets = program.edges.graph.topology, list[Block](), seeds
    if on_all_nodes:
        targets = np.arange(topology.num_nodes)
    last = bare(targets)
    for _ in range(program.blocks or 0):
        block, targets = incoming(topology, targets, with_edge_ids=program.edges.needs_ids).local()
        blocks.insert(0, block)
    placement = passing_placement(topology, device)
    tables = placed_tables(program, placement)
    return placement.move(
        fetch(program, Sample(blocks=tuple(blocks) or (last,), rows=seeds if on_all_nodes else None), tables)
    )


def _gradients(out: Tensor, model: nn.Module) -> list[Tensor]:
    parameters = [one for one in model.parameters() if one.requires_grad and not is_lazy(one)]
    if not (model.training and parameters):
        return []
    weights = torch.arange(out.numel(), device=out.device).view(out.shape).float().sin()
    found: tuple[Tensor | None, ...] = (None,) * len(parameters)
    if out.requires_grad:
        found = torch.autograd.grad(out, parameters, weights, allow_unused=True)
    return [torch.zeros(()) if one is None else one.cpu() for one in found]


def _norm(tensor: Tensor) -> float:
    return float((tensor.coalesce().values() if tensor.is_sparse else tensor).nan_to_num(0, 0, 0).norm())


def _difference(one: Tensor, other: Tensor) -> float:
    return _norm(one - other) if one.shape == other.shape else _norm(one) + _norm(other)


def verify(program: Program, convention: Convention, probe: GraphData, *, on_all_nodes: bool) -> None:
    """`program` is the one for `probe`. A model whose batches have statistics or noise is compared `on_all_nodes`."""
    model, device = program.model, device_of(program.model)
    tolerance = _TOLERANCE.get(device.type, _TOLERANCE["other"])
    rows = np.concatenate([probe.rows_of_type(node_type) for node_type in program.results])
    places = np.arange(len(rows)) if on_all_nodes else np.arange(len(rows) - 2, -1, -4)
    inputs = _inputs(program, rows[places], device, on_all_nodes=on_all_nodes)
    with untouched(model), steady():
        for part in model.modules():
            if isinstance(part, pyg.DeepGCNLayer):
                part.ckpt_grad = False  # it changes no value, and `autograd.grad` cannot pass such a checkpoint
        generator_of(device).manual_seed(0)
        arguments = arguments_of(probe, device, integers=convention.integers)
        results = results_of(convention(model, arguments), arguments.counts, list(program.results), program.returns)
        theirs = torch.cat([result for _, result in results.values()])[places.tolist()]
        their_gradients = _gradients(theirs, model)
        generator_of(device).manual_seed(0)
        ours = program.forward(inputs, Stopwatch())
        our_gradients = _gradients(ours, model)
    if not agree(theirs, ours, tolerance):
        raise ObstacleError("gives other outputs than its recording does, on a second small graph")
    floor = 1e-2 * max(map(_norm, their_gradients), default=0.0)
    for one, other in zip(their_gradients, our_gradients, strict=True):
        if _difference(one, other) > 10 * tolerance * max(_norm(one), floor) + 1e-6:
            raise ObstacleError("has other gradients than its recording does, as with a backward pass of its own")
