"""The programs of the models that we know: PyG's stock classes, and our two."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import torch
import torch_geometric.nn as pyg
from torch import Tensor, nn
from torch_geometric.nn.models.basic_gnn import BasicGNN

from scalegnn.algorithms.inputs import Input, PropagatedFeatures, StoredFeatures
from scalegnn.algorithms.layers import kernels_for
from scalegnn.algorithms.linear_layers import Gcn, Sage
from scalegnn.algorithms.modules import SIGN, ResidualGNN
from scalegnn.algorithms.program import GraphLayer, Operation, Program, RowOperation, Steps
from scalegnn.algorithms.residual_layer import Residual
from scalegnn.algorithms.row_steps import Dense, RowStep, apply_steps, fuse, has_hooks, is_plain_linear, unrolled
from scalegnn.algorithms.stage import LayerKernel
from scalegnn.algorithms.whole_model import takes_no_edges
from scalegnn.errors import OptionError
from scalegnn.graph.blocks import Size
from scalegnn.graph.data import GraphData
from scalegnn.options import TrainerOptions
from scalegnn.sparse.matrix import Rows, as_tensor
from scalegnn.sparse.operators import Normalisation
from scalegnn.sparse.propagation import Propagation
from scalegnn.sparse.representations import Representation

_LAYERED = (pyg.GraphSAGE, pyg.GCN, pyg.GAT, pyg.GIN, ResidualGNN)
STOCK_CLASSES = (*_LAYERED, pyg.MLP, pyg.SGConv, SIGN)
# A size at which no layer projects first.
_AGGREGATE_FIRST = Size(1, 0, 0)


def stock_program(
    model: nn.Module, graph: GraphData, options: TrainerOptions, outputs: int
) -> tuple[Input, Program] | None:
    """None if a subclass, a hook or an unusual layer could change what the model computes."""
    if takes_no_edges(model):
        rows = RowOperation(join=_only, then=partial(unrolled, model), module=model, width=outputs)
        return _of_rows(model, StoredFeatures((graph.features,)), rows, ("L b H^2", "L b H"))
    if has_hooks(model, recurse=False):
        return None
    if type(model) in _LAYERED:
        return _layered(model, graph, options, outputs)
    if type(model) is SIGN:
        features, join = _normalised(graph, range(model.hops + 1), None, options), partial(_branches, model)
        rows = RowOperation(join=join, then=lambda: unrolled(model.joined), module=model, width=outputs)
        return _of_rows(model, features, rows, ("K L b H^2, after K E F once", "K L b H, and K N F on disk"))
    sums = type(model) is pyg.SGConv and type(model.aggr_module) is pyg.SumAggregation
    if sums and model.flow == "source_to_target":
        return _sgc(model, graph, options, outputs)
    return None


def _sgc(model: pyg.SGConv, graph: GraphData, options: TrainerOptions, outputs: int) -> tuple[Input, Program]:
    features = _normalised(graph, [model.K], 1.0 if model.add_self_loops else None, options)
    rows = RowOperation(join=_only, then=lambda: unrolled(model.lin), module=model, width=outputs)
    return _of_rows(model, features, rows, ("b F C, after K E F once", "b F, and K N F on disk"))


def _normalised(graph: GraphData, hops: Sequence[int], fill: float | None, options: TrainerOptions) -> Input:
    """Propagated as GCN does, with added self-loops of the weight `fill`."""

    def propagation() -> Propagation:
        return Propagation.gcn(graph, Normalisation.of(graph, fill))

    return PropagatedFeatures(graph=graph, hops=hops, kind=("gcn", fill), propagation=propagation, quiet=options.quiet)


def _only(rows: Sequence[Rows]) -> Rows:
    return rows[0]


def _side_by_side(rows: Sequence[Rows]) -> Tensor:
    dense = list(map(as_tensor, rows))
    return dense[0] if len(dense) == 1 else torch.cat(dense, dim=1)


def _branches(model: SIGN, rows: Sequence[Rows]) -> Tensor:
    noise = [Dense(dropout=model.input_dropout)] if model.training and model.input_dropout else []
    pairs = zip(model.branches, rows, strict=True)
    return torch.cat([apply_steps(fuse([*noise, *unrolled(branch)]), x) for branch, x in pairs], dim=1)


def _before_last_linear(steps: Steps) -> list[RowStep]:
    fused = fuse(steps())
    linear = [k for k, step in enumerate(fused) if isinstance(step, Dense) and step.weight is not None]
    return fused[: max(linear, default=0)]


def _of_rows(
    model: nn.Module, features: Input, rows: RowOperation, complexity: tuple[str, str]
) -> tuple[Input, Program]:
    """A model that looks at no neighbour in a step."""
    return features, Program(
        model=model,
        operations=(rows,),
        embedding=(replace(rows, then=partial(_before_last_linear, rows.then)),),
        outputs=rows.width,
        depth=1,
        hops=None,
        path="features propagated once" if max(features.hops) else "features alone",
        complexity=complexity,
    )


def _after_layer(model: BasicGNN, number: int) -> list[RowStep | None]:
    if number == len(model.convs) - 1 and model.jk_mode is None:
        return []
    norm = model.norms[number]
    return [model.act, norm, model.dropout] if model.act_first else [norm, model.act, model.dropout]


def _kernels(model: BasicGNN, graph: GraphData, representation: Representation) -> list[LayerKernel] | None:
    if (kernels := kernels_for(model.convs, graph, representation)) is None:
        return None
    if representation.name not in ("csr", "coo") and not all(kernel.fused for kernel in kernels):
        raise OptionError(
            f"The {representation.name} representation multiplies by summed weights, and one of this model's "
            "layers needs each edge's own message. Use coo, or leave `representation` out."
        )
    if type(model) is not ResidualGNN:
        return kernels
    skips = [skip for skip in model.skips if is_plain_linear(skip)]
    return list(map(Residual, kernels, skips)) if len(skips) == len(kernels) else None


def _layered(model: BasicGNN, graph: GraphData, options: TrainerOptions, outputs: int) -> tuple[Input, Program] | None:
    representation = Representation(options.representation or "csr")
    if (kernels := _kernels(model, graph, representation)) is None:
        return None
    depth, has_head = len(kernels), hasattr(model, "lin")
    widths = [model.in_channels, *[model.hidden_channels] * (depth - 1), model.hidden_channels if has_head else outputs]
    operations: list[Operation] = [
        GraphLayer(
            kernel=kernel,
            then=partial(_after_layer, model, number),
            module=model.convs[number],
            in_width=widths[number],
            width=widths[number + 1],
        )
        for number, kernel in enumerate(kernels)
    ]
    features: Input = StoredFeatures((graph.features,))
    if options.preaggregate and isinstance(first := kernels[0], Sage | Gcn):
        # The tables, side by side, are what the layer would get from aggregating first.
        features = first.aggregated(graph, quiet=options.quiet)
        operations[0] = RowOperation(
            join=_side_by_side,
            then=lambda: [*first.stage(_AGGREGATE_FIRST).steps, *_after_layer(model, 0)],
            module=model.convs[0],
            width=widths[1],
        )
    hops, embedding = sum(isinstance(one, GraphLayer) for one in operations), operations[:-1]
    if has_head:
        head = RowOperation(reads=(depth - 1,), join=_only, then=list, module=None, width=outputs)
        if hasattr(model, "jk"):
            head = replace(head, reads=tuple(range(depth)), join=lambda rows: model.jk(list(rows)))
        embedding = [*operations, replace(head, width=model.lin.weight.shape[1])]
        operations.append(replace(head, then=lambda: [model.lin]))
    path = "fused kernels" if representation.fused else f"the {representation.name} representation"
    if unfused := [str(number) for number, kernel in enumerate(kernels, 1) if not kernel.fused]:
        path = f"PyG's bipartite call (layer {', '.join(unfused)})"
    return features, Program(
        model=model,
        operations=tuple(operations),
        embedding=tuple(embedding),
        outputs=outputs,
        depth=depth,
        hops=hops,
        hidden_width=model.hidden_channels,
        representation=representation,
        path=path,
        complexity=representation.complexity or kernels[-1].complexity,
    )
