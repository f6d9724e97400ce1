"""How a model is called: which arguments its `forward` takes, and what it returns."""

import inspect
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import product
from typing import NamedTuple

import torch
import torch_geometric.nn as pyg
from torch import Tensor, nn
from torch.utils._pytree import TreeSpec, tree_flatten, tree_unflatten
from torch_geometric.data import Data
from torch_geometric.typing import Adj

from scalegnn.errors import OptionError
from scalegnn.graph.data import GraphData

_NAMES_OF_FEATURES = ("x", "input", "inputs", "features")
# The last steps of a backward graph that only change a shape.
_RESHAPES = ("Squeeze", "Unsqueeze", "View", "Reshape", "Clone", "Alias")
_LEAST_PROBABILITY = 1e-7  # float32 holds no number much nearer to 1 than 1 less this
_ENDINGS = {"SigmoidBackward0": "sigmoid", "SoftmaxBackward0": "softmax", "LogSoftmaxBackward0": "log_softmax"}
# The last steps that limit the range of a prediction.
_ACTIVATIONS = (
    "Sigmoid",
    "Softmax",
    "LogSoftmax",
    "Tanh",
    "Hardtanh",
    "Relu",
    "Softplus",
    "ExpBackward",
    "Abs",
    "Clamp",
)


class Arguments(NamedTuple):
    """A graph as PyG's tensors."""

    x: Tensor
    edge_index: Adj
    edge_weight: Tensor | None = None
    edge_attr: Tensor | None = None


@dataclass(frozen=True)
class Outputs:
    """What a model returns. Its tensors travel side by side in one matrix, the prediction first."""

    structure: TreeSpec
    shapes: tuple[tuple[int, ...] | None, ...]  # -1 stands for the nodes; None for something that is left out
    ending: str | None  # "sigmoid", "softmax" or "log_softmax", if the prediction went through one
    activation: str | None = None  # the same for anything that limits its range, such as "relu" or "tanh"

    @classmethod
    def plain(cls, width: int) -> "Outputs":
        return cls(tree_flatten(0)[1], ((-1, width),), None)

    @property
    def is_plain(self) -> bool:
        return len(self.shapes) == 1 and self.ending is None

    def prediction(self, matrix: Tensor) -> Tensor:
        return matrix if len(self.shapes) == 1 else matrix[:, : self.widths[0]]

    def logits(self, matrix: Tensor, *, independent: bool = False) -> Tensor:
        """The prediction as scores for a softmax; or for a sigmoid, if its columns are `independent`."""
        out = self.prediction(matrix)
        if self.ending == "sigmoid" or (self.ending and independent):
            return (out.exp() if self.ending == "log_softmax" else out).logit(_LEAST_PROBABILITY)
        return out.clamp(min=torch.finfo(out.dtype).tiny).log() if self.ending == "softmax" else out

    @property
    def widths(self) -> list[int]:
        return [0 if shape is None else abs(torch.Size(shape).numel()) for shape in self.shapes]

    def unpacked(self, matrix: Tensor) -> object:
        """As the model returned them, for these rows. A tensor without nodes is repeated in every row."""
        if len(self.shapes) == 1:
            return matrix
        parts: list[Tensor | None] = []
        for shape, columns in zip(self.shapes, matrix.split(self.widths, dim=1), strict=True):
            if shape is None:
                parts.append(None)
            else:
                parts.append((columns if -1 in shape else columns.mean(0)).reshape(shape))
        return tree_unflatten(parts, self.structure)


@dataclass(frozen=True, kw_only=True)
class Convention:
    """One way to call a model."""

    form: str  # "graph" for forward(x, edge_index), "data" for forward(data), "rows" for forward(x)
    keywords: tuple[tuple[str, str | None], ...] = ()  # a parameter's name, and what `_given` gives it
    integers: bool = False  # x is the graph's integers, and not its float32 features
    flat_x: bool = False

    def passes(self, *what: str) -> bool:
        return any(given in what for _, given in self.keywords)

    @property
    def uses_weights(self) -> bool:
        return self.passes("weights", "column of weights")

    @property
    def uses_edge_features(self) -> bool:
        return self.passes("features", "flat features")

    def __call__(self, model: nn.Module, arguments: Arguments) -> object:
        x = arguments.x[:, 0] if self.flat_x else arguments.x
        extra = {name: _given(what, arguments) for name, what in self.keywords}
        with uncached(model):
            if self.form == "data":
                return model(Data(x=x, edge_index=arguments.edge_index, **extra))
            return model(x, **extra) if self.form == "rows" else model(x, arguments.edge_index, **extra)


def _given(what: str | None, arguments: Arguments) -> Tensor | None:
    tensor = arguments.edge_weight if what in ("weights", "column of weights") else arguments.edge_attr
    if what is None or tensor is None:
        return None
    if what == "column of weights":
        return tensor[:, None]
    return tensor[:, 0] if what == "flat features" else tensor


def unwrapped(model: nn.Module) -> nn.Module:
    return getattr(model, "_orig_mod", model)  # what torch.compile was given


@contextmanager
def uncached(model: nn.Module) -> Iterator[None]:
    """With cached=True a layer keeps the first graph that it sees, and each batch is another graph."""
    caching = [part for part in model.modules() if isinstance(part, pyg.MessagePassing) and vars(part).get("cached")]
    kept = [{name: value for name, value in vars(part).items() if name.startswith("_cached")} for part in caching]
    for part, caches in zip(caching, kept, strict=True):
        vars(part).update(dict.fromkeys(caches), cached=False)
    try:
        yield
    finally:
        for part, caches in zip(caching, kept, strict=True):
            vars(part).update(caches, cached=True)


def _parameters(model: nn.Module) -> tuple[list[str], list[str]]:
    """The names of the parameters of `forward`, and of those without a default. *args counts as two."""
    forward = unwrapped(model).forward
    if isinstance(model, torch.jit.ScriptModule):
        arguments = forward.schema.arguments[1:]  # type: ignore[attr-defined]
        return [one.name for one in arguments], [one.name for one in arguments if not one.has_default_value()]
    names, required = [], []
    for one in inspect.signature(forward).parameters.values():
        if one.kind is one.VAR_POSITIONAL:
            names += ["", ""]
        elif one.kind is not one.VAR_KEYWORD:
            names.append(one.name)
            required += [one.name] if one.default is one.empty else []
    return names, required


def conventions(model: nn.Module, graph: GraphData) -> Iterator[Convention]:
    """The ways in which the model may want this graph, the likeliest first."""
    names, required = _parameters(model)
    weights = "weights" if graph.topology.weights is not None else None
    features: list[str | None] = []
    if graph.edge_features is not None:
        features = ["flat features", "features"] if graph.edge_features.is_flat else ["features"]
    as_features = ["column of weights", "weights"] if weights else []
    if any(getattr(part, "edge_dim", None) == 1 for part in model.modules()):
        features += as_features[:1]

    def choices(name: str) -> list[str | None]:
        if name == "edge_weight":
            return [weights]
        if name == "edge_attr":
            return [*features, None, *as_features]
        return [None] if name == "batch" else [*features, *as_features[::-1], None]

    forms = {"graph": [name for name in names[2:] if name in ("edge_weight", "edge_attr") or name in required]}
    if len(names) < 2 or (len(required) < 2 and not names[1].startswith(("edge", "adj")) and names[1]):
        forms = {"data": ["edge_weight", "edge_attr"], "rows": []}
        if names[:1] and names[0] in _NAMES_OF_FEATURES:
            forms = dict(reversed(forms.items())) | ({"graph": []} if names[1:] else {})
    integers = graph.integer_features
    kinds = [(False, False)] if integers is None else [(True, integers.is_flat), (False, False)]
    for form, keywords in forms.items():
        for given in product(*map(choices, keywords)):
            pairs = tuple(pair for pair in zip(keywords, given, strict=True) if pair[1] or pair[0] in required)
            for is_integer, is_flat in kinds:
                yield Convention(form=form, keywords=pairs, integers=is_integer, flat_x=is_flat)


def prediction_of(returned: object, nodes: int) -> Tensor:
    """The first of the model's outputs, as [nodes, outputs]."""
    out = next(iter(tree_flatten(returned)[0]), None)
    if isinstance(out, Tensor) and out.dim() == 3 and len(out) == 1:  # PyG's dense layers add a batch dimension
        out = out[0]
    if not isinstance(out, Tensor) or out.dim() not in (1, 2) or len(out) != nodes:
        found = f"shape {list(out.shape)}" if isinstance(out, Tensor) else f"a {type(out).__name__}"
        raise OptionError(f"The model must return one row for each of its {nodes} nodes, and returned {found}.")
    return out if out.dim() == 2 else out[:, None]


def outputs_of(returned: object, nodes: int, edges: int, *, keeps_all: bool) -> Outputs:
    """Unless it `keeps_all`, only the prediction is of interest. A tensor with a row an edge is always left out."""
    prediction = prediction_of(returned, nodes)
    others, structure = tree_flatten(returned)
    shapes: list[tuple[int, ...] | None] = [(-1, prediction.shape[1])]
    for other in others[1:] if keeps_all else ():
        if not isinstance(other, Tensor) or {nodes, edges, nodes + edges} & set(other.shape[1:]):
            shapes.append(None)
        elif other.shape[:1] == (nodes,):
            shapes.append((-1, *other.shape[1:]))
        else:
            shapes.append(None if other.dim() and len(other) > nodes else tuple(other.shape))
    step = prediction.grad_fn
    while step is not None and step.name().startswith(_RESHAPES):
        step = step.next_functions[0][0]
    name = "" if step is None else step.name()
    activation = name.partition("Backward")[0].lower() if name.startswith(_ACTIVATIONS) else None
    return Outputs(structure, tuple(shapes), _ENDINGS.get(name), activation)


def packed(returned: object, prediction: Tensor, outputs: Outputs) -> Tensor:
    """The matrix that `Outputs.unpacked` reads."""
    columns = [prediction]
    for other, shape in zip(tree_flatten(returned)[0][1:], outputs.shapes[1:], strict=False):
        if shape is not None:
            rows = other.reshape(len(other), -1) if -1 in shape else other.reshape(1, -1).expand(len(prediction), -1)
            columns.append(rows.float())
    return prediction if len(columns) == 1 else torch.cat(columns, dim=1)
