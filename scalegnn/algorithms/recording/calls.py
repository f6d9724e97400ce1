"""A recording: the calls that a forward pass made, and the values that went between them."""

import linecache
import re
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass, field
from enum import Enum
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor, nn

from scalegnn.algorithms.recording.calling import Arguments, uncached
from scalegnn.graph.data import GraphData
from scalegnn.graph.sets import NODES

_BITS = 22
# The file names that Jupyter's kernel and IPython make up for a cell.
_CELL = re.compile(r"ipykernel_\d+[/\\]\d+\.py$|ipython-input-")


def as_floats(rows: Tensor) -> Tensor:
    """Rows as inference keeps them. A float32 holds only 24 bits exactly, so an int64 takes three columns."""
    if rows.is_complex():
        return torch.cat([rows.real, rows.imag], dim=1).float()
    if rows.dtype != torch.int64:
        return rows.float()
    return torch.cat([rows % (1 << _BITS), (rows >> _BITS) % (1 << _BITS), rows >> 2 * _BITS], dim=1).float()


class Place(NamedTuple):
    """Where in the user's code a call was made, and inside which modules, the outermost first."""

    file: str = ""
    line: int = 0
    modules: tuple[nn.Module, ...] = ()


class ObstacleError(Exception):
    """Why a model cannot run block by block. It never reaches the user as an error."""

    def __init__(self, reason: str, place: Place = Place()) -> None:  # noqa: B008
        super().__init__(reason)
        self.reason, self.place = reason, place

    def __str__(self) -> str:
        if not self.place.file:
            return f"it {self.reason}"
        code = linecache.getline(self.place.file, self.place.line).strip()
        file = "a notebook cell" if _CELL.search(self.place.file) else Path(self.place.file).name
        return f"line {self.place.line} of {file}{f' (`{code}`)' if code else ''} {self.reason}"


class Kind(Enum):
    CONSTANT = "the same on any batch: parameters, what is made of them, and tensors such as zeros"
    ROWS = "one row a node"
    EDGES = "made of the edges, and not yet gathered into nodes"
    OPAQUE = "anything else, which is an obstacle if the output depends on it"


@dataclass(eq=False, kw_only=True)
class Value:
    """A tensor of the forward pass. One that is changed in place becomes a new Value."""

    number: int
    kind: Kind
    sample: Tensor  # what it held on the probe
    call: "Call | None" = None  # None for the model's arguments
    name: str = ""  # that of a field of `Arguments`, if it is that one
    node_type: str = NODES  # of the nodes along `node_axis`
    relation: int | None = None  # in a typed graph, the one whose edges it is made of, if there is just one
    node_axis: int | None = None
    edge_axis: int | None = None
    is_structural: bool = True  # it depends on the edges alone, and on neither features nor parameters
    is_random: bool = False
    holds_ids: bool = False  # of nodes, as edge_index and its parts do
    obstacle: ObstacleError | None = None

    @property
    def width(self) -> int:
        """Its numbers for each node or edge."""
        axis = self.node_axis if self.edge_axis is None else self.edge_axis
        return 0 if axis is None else self.sample.numel() // max(1, self.sample.shape[axis])

    @property
    def is_matrix(self) -> bool:
        return self.node_axis == 0 and self.sample.dim() == 2

    def as_matrix(self, tensor: Tensor) -> Tensor:
        """[nodes, width], which is how rows pass between a program's operations."""
        if self.is_matrix:
            return tensor
        assert self.node_axis is not None
        return tensor.movedim(self.node_axis, 0).reshape(tensor.shape[self.node_axis], self.width)

    def from_matrix(self, matrix: Tensor) -> Tensor:
        if self.sample.dtype == torch.int64 and matrix.shape[1] > self.width:  # see `as_floats`
            low, middle, high = matrix.long().chunk(3, dim=1)
            matrix = low + (middle << _BITS) + (high << 2 * _BITS)
        elif self.sample.is_complex() and not matrix.is_complex():
            matrix = torch.complex(*matrix.chunk(2, dim=1)).to(self.sample.dtype)
        elif self.sample.dtype != torch.float32:  # tables and inference hold nearly everything as float32
            matrix = matrix.to(self.sample.dtype)
        if self.is_matrix:
            return matrix
        assert self.node_axis is not None
        others = [length for axis, length in enumerate(self.sample.shape) if axis != self.node_axis]
        return matrix.reshape(len(matrix), *others).movedim(0, self.node_axis).contiguous()


class Given(Enum):
    """In a call's arguments, stands for what only a batch can tell."""

    DEVICE = "the device"


@dataclass(frozen=True)
class NodeCount:
    """In a call's arguments, stands for the number of nodes of a type."""

    node_type: str


class EdgeCount(NamedTuple):
    """In a call's arguments, stands for the number of edges in a value."""

    value: Value


@dataclass(frozen=True)
class Attribute:
    """In a call's arguments, stands for a module's tensor. Moving a model replaces its buffers."""

    module: nn.Module
    name: str


@dataclass(frozen=True)
class Unopened:
    """A module's method that is called as it is, and not looked into."""

    module: nn.Module
    method: str = "__call__"

    def __call__(self, *args: object, **kwargs: object) -> object:
        with uncached(self.module):
            return getattr(self.module, self.method)(*args, **kwargs)

    def again(self, *args: object, **kwargs: object) -> object:
        """A `message` may leave a tensor for its `forward` to take away, and no `forward` follows a replay."""
        before = dict(vars(self.module))
        out = self(*args, **kwargs)
        if self.method == "message":
            vars(self.module).clear()
            vars(self.module).update(before)
        return out


@dataclass(frozen=True)
class Fused:
    """A call of one of our kernels: `kernel(module, context, **settings)` makes it."""

    kernel: Callable[..., object]
    module: nn.Module
    width: int
    weighted: bool = False  # the layer was given the graph's weights
    of_targets: int = 0  # so many of its last inputs are read only for the nodes that it computes
    settings: tuple[tuple[str, Hashable], ...] = ()
    relation: int | None = None  # that which it passes messages along, in a typed graph


class Head(NamedTuple):
    """A linear map or a graph layer with parameters. The rows that the last one takes are the embeddings."""

    takes: tuple[Value, ...]  # several in a typed graph
    is_graph_layer: bool


@dataclass(eq=False, kw_only=True)
class Call:
    function: Callable[..., object] | Fused
    arguments: tuple[tuple[object, ...], dict[str, object]]  # with Values, and stand-ins for sizes
    reads: list[Value]
    place: Place
    has_gradient: bool
    is_noisy: bool = False  # it drew random numbers, though dropout was off
    head: Head | None = None  # that which it is part of
    changes: Value | None = None  # the argument that it changes in place
    results: list[Value] = field(default_factory=list)  # none if it gives its first argument back, as `to` can
    returned: object = None  # what the model got
    tensors: list[Tensor] = field(default_factory=list)  # those in that, one for each result

    @property
    def name(self) -> str:
        return name_of(self.function)

    @property
    def parameters_in_reach(self) -> set[Tensor]:
        """All that it might read."""
        parts = list(leaves(self.arguments))
        if isinstance(self.function, Fused):
            parts += leaves(self.function.settings)
        if isinstance(self.function, Fused | Unopened):
            parts.append(self.function.module)
        parts = [getattr(one.module, one.name) if isinstance(one, Attribute) else one for one in parts]
        of_modules = {one for part in parts if isinstance(part, nn.Module) for one in part.parameters()}
        return of_modules | {one for one in parts if isinstance(one, nn.Parameter)}

    @property
    def module(self) -> nn.Module | None:
        """The module that it calls whole, if any."""
        return self.function.module if isinstance(self.function, Unopened) and self.name == "__call__" else None

    @property
    def reads_edges(self) -> bool:
        return any(value.kind is Kind.EDGES for value in self.reads)


@dataclass(eq=False, kw_only=True)
class Recording:
    graph: GraphData  # the probe
    arguments: Arguments
    inputs: list[Value] = field(default_factory=list)  # as in `arguments.tensors()`
    calls: list[Call] = field(default_factory=list)
    closed: frozenset[nn.Module] = frozenset()  # PyG's layers that were called whole, since their code is an obstacle
    plain_messages: set[nn.Module] = field(default_factory=set)  # layers whose `message` only weighs its rows
    # For each node type that is wanted: the prediction, and that with any other outputs beside it.
    results: dict[str, tuple[Value, Value]] = field(init=False)


def name_of(function: object) -> str:
    if isinstance(function, Unopened):
        return function.method
    name = getattr(function, "__name__", "")
    return getattr(getattr(function, "__self__", None), "__name__", name) if name == "__get__" else name


def mapped(function: Callable[[object], object], tree: object) -> object:
    """Nested arguments, with `function` applied to each leaf."""
    if isinstance(tree, dict):
        return {key: mapped(function, item) for key, item in tree.items()}
    if isinstance(tree, slice):
        return slice(function(tree.start), function(tree.stop), function(tree.step))
    if isinstance(tree, list | tuple) and not isinstance(tree, EdgeCount):
        items = [mapped(function, item) for item in tree]
        return items if isinstance(tree, list) else tuple(items)
    return function(tree)


def leaves(tree: object) -> Iterator[object]:
    if isinstance(tree, dict | slice):
        tree = list(tree.values()) if isinstance(tree, dict) else [tree.start, tree.stop, tree.step]
    if isinstance(tree, list | tuple) and not isinstance(tree, EdgeCount):
        for item in tree:
            yield from leaves(item)
    else:
        yield tree


def result_tensors(returned: object, changed: Tensor | None) -> list[Tensor]:
    """A call's results: the tensor that it changed, and those that it returned."""
    found = [leaf for leaf in leaves(returned) if isinstance(leaf, Tensor) and leaf is not changed]
    return found if changed is None else [changed, *found]
