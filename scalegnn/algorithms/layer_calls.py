"""A call of a layer that has a kernel, as an entry of the registry in `layers.py` sees it."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Protocol

import torch_geometric.nn as pyg
from torch import Tensor, nn

from scalegnn.algorithms.linear_layers import Hop
from scalegnn.algorithms.recording.calls import Value
from scalegnn.algorithms.stage import LayerKernel
from scalegnn.graph.schema import Schema


class Tape(Protocol):
    """What is watching the forward pass."""

    @property
    def schema(self) -> Schema | None: ...

    def value_of(self, tensor: object) -> Value | None: ...

    def fuse(
        self,
        kernel: Callable[..., object],
        module: nn.Module,
        *tensors: Tensor,
        width: int,
        weighted: bool = False,
        of_targets: int = 0,
        relation: int | None = None,
        **settings: Hashable,
    ) -> Tensor: ...

    def across_nodes(self, norm: nn.Module, x: Tensor) -> Tensor: ...


@dataclass(frozen=True)
class LayerCall:
    """A layer has been called with rows `x`, the graph's own edge_index, and either its own weights or none."""

    layer: nn.Module
    x: Tensor
    others: dict[str, object]  # the arguments that are not None, but for those three
    edge_index: Tensor
    edge_weight: Tensor | None
    tape: Tape
    x_of_targets: Tensor | None = None  # if it was given a pair of different rows. `x` is then the sources'
    relation: int | None = None  # that of `edge_index`, in a typed graph

    @property
    def weighted(self) -> bool:
        return self.edge_weight is not None

    def through(
        self,
        kernel: Callable[..., LayerKernel],
        *rows: Tensor,
        width: int | None = None,
        weighted: bool | None = None,
        of_targets: int = 0,
        **settings: Hashable,
    ) -> Tensor:
        """One hop, by `kernel(layer, context, **settings)`. Unless it is `weighted`, it sees no edge weights.

        It gets `rows` for a block's sources, but the last `of_targets` of them only for the targets.
        """
        weighted, width = self.weighted if weighted is None else weighted, width or rows[0].shape[1]
        return self.tape.fuse(
            kernel,
            self.layer,
            *rows,
            width=width,
            weighted=weighted,
            of_targets=of_targets,
            relation=self.relation,
            **settings,
        )

    def normalised(self, x: Tensor, *, loops: bool, normalize: bool = True) -> Tensor:
        """D^-1/2 A D^-1/2 x, with or without added self-loops."""
        return self.through(Hop.normalised, x, normalize=normalize, fill=1.0 if loops else None)

    def is_weights(self, name: str) -> bool:
        """Whether that argument is the graph's weights, in any shape."""
        value = self.tape.value_of(self.others.get(name))
        return value is not None and value.name == "edge_weight"

    @property
    def sums(self) -> bool:
        return type(self.layer.aggr_module) is pyg.SumAggregation
