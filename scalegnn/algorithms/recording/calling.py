"""How a model is called: which arguments its `forward` takes, and what it returns."""

import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import product
from typing import Any, NamedTuple, cast

import torch
import torch_geometric.nn as pyg
from torch import Tensor, nn
from torch.utils._pytree import TreeSpec, tree_flatten, tree_unflatten
from torch_geometric.data import Data, HeteroData

from scalegnn.errors import OptionError
from scalegnn.graph.data import GraphData
from scalegnn.graph.sets import NODES

_OF_EDGES = ("edge_weight", "edge_attr", "edge_type")
_NAMES_OF_FEATURES = ("x", "x_dict", "input", "inputs", "features")
# The last steps of a backward graph that only change a shape.
_RESHAPES = ("Squeeze", "Unsqueeze", "View", "Reshape", "Clone", "Alias")
_SELECTIONS = ("Select", "Slice")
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
    """A graph as PyG's tensors. For a typed graph they are dicts: `x` by node type, and the others by relation."""

    x: Any
    edge_index: Any
    edge_weight: Any = None
    edge_attr: Any = None
    edge_type: Tensor | None = None

    @property
    def counts(self) -> dict[str, int]:
        """The nodes of each type."""
        return {name: len(x) for name, x in self.x.items()} if isinstance(self.x, dict) else {NODES: len(self.x)}

    def tensors(self) -> Iterator[tuple[str, Any, Tensor]]:
        """Each tensor, after its field's name and its key there. A plain graph's have no key."""
        for name, given in self._asdict().items():
            for key, tensor in given.items() if isinstance(given, dict) else [(None, given)]:
                if tensor is not None:
                    yield name, key, tensor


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
    integers: bool = False  # x is the graph's integers, and not its float32 features; for each type that has them
    flat: frozenset[object] = frozenset()  # the node types and relations whose features had one dimension

    def passes(self, *what: str) -> bool:
        return any(given in what for _, given in self.keywords)

    @property
    def uses_weights(self) -> bool:
        return self.passes("weights", "column of weights")

    @property
    def uses_edge_features(self) -> bool:
        return self.passes("features", "flat features")

    def __call__(self, model: nn.Module, arguments: Arguments) -> object:
        """A typed model gets dicts of its own, since many change theirs."""
        x = _each(arguments.x, lambda key, rows: rows[:, 0] if (key or NODES) in self.flat else rows)
        edge_index = _each(arguments.edge_index, lambda _, edges: edges)
        extra = {name: self._given(what, arguments) for name, what in self.keywords}
        with uncached(model):
            if self.form == "data":
                return model(_data({"x": x, "edge_index": edge_index} | extra))
            return model(x, **extra) if self.form == "rows" else model(x, edge_index, **extra)

    def _given(self, what: str | None, arguments: Arguments) -> object:
        if what in ("weights", "column of weights"):
            return _each(arguments.edge_weight, lambda _, weights: weights if what == "weights" else weights[:, None])
        if what in ("features", "flat features"):
            are_flat = what == "flat features"
            return _each(arguments.edge_attr, lambda key, rows: rows[:, 0] if are_flat or key in self.flat else rows)
        return arguments.edge_type if what == "types" else None


def _each(given: object, function: Callable[[object, Tensor], Tensor]) -> object:
    if isinstance(given, dict):
        return {key: function(key, tensor) for key, tensor in given.items()}
    return None if given is None else function(None, cast(Tensor, given))


def _data(fields: dict[str, Any]) -> Data | HeteroData:
    if not isinstance(fields["x"], dict):
        return Data(**fields)
    data = HeteroData()
    for name, tensors in fields.items():
        for key, tensor in (tensors or {}).items():
            data[key][name] = tensor
    return data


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
    types = "types" if graph.edges.types is not None and graph.schema is None else None
    features: list[str | None] = ["features"] if graph.edges.features_by_relation else []
    if graph.edge_features is not None:
        features = ["flat features", "features"] if graph.edge_features.is_flat else ["features"]
    as_features = ["column of weights", "weights"] if weights else []
    if any(getattr(part, "edge_dim", None) == 1 for part in model.modules()):
        features += as_features[:1]

    def choices(name: str) -> list[str | None]:
        name = name.removesuffix("_dict")
        if name in ("edge_weight", "edge_type"):
            return [weights if name == "edge_weight" else types]
        if name == "edge_attr":
            return [*features, None, *as_features]
        return [None] if name == "batch" else [*filter(None, [types]), *features, *as_features[::-1], None]

    forms = {"graph": [name for name in names[2:] if name.removesuffix("_dict") in _OF_EDGES or name in required]}
    if len(names) < 2 or (len(required) < 2 and not names[1].startswith(("edge", "adj")) and names[1]):
        forms = {"data": list(_OF_EDGES), "rows": []}
        if names[:1] and names[0] in _NAMES_OF_FEATURES:
            forms = dict(reversed(forms.items())) | ({"graph": []} if names[1:] else {})
    integers = {name: nodes.integer_features for name, nodes in graph.node_sets.items() if nodes.integers is not None}
    flat_x = frozenset(name for name, rows in integers.items() if rows is not None and rows.is_flat)
    flat = frozenset(relation for relation, rows in graph.edges.features_by_relation.items() if rows.is_flat)
    kinds = [(True, flat | flat_x), (False, flat)] if integers else [(False, flat)]
    for form, keywords in forms.items():
        for given in product(*map(choices, keywords)):
            pairs = tuple(pair for pair in zip(keywords, given, strict=True) if pair[1] or pair[0] in required)
            for is_integer, are_flat in kinds:
                yield Convention(form=form, keywords=pairs, integers=is_integer, flat=are_flat)


def of_type(returned: object, node_type: str, counts: Mapping[str, int]) -> object:
    """What a model returned, with one type's entry in place of each dict by node type."""
    if isinstance(returned, Mapping) and returned and set(returned) <= counts.keys():
        if returned.get(node_type) is None:
            raise OptionError(f"The model returns no rows for the type {node_type!r}.")
        return returned[node_type]
    if type(returned) in (tuple, list) and len(counts) > 1:
        first, *others = cast(list[object], returned)
        kept = [one.get(node_type, one) if isinstance(one, Mapping) else one for one in others]
        return (of_type(first, node_type, counts), *kept)
    return returned


def prediction_of(returned: object, nodes: int) -> Tensor:
    """The first of the model's outputs, as [nodes, outputs]."""
    out = next(iter(tree_flatten(returned)[0]), None)
    if isinstance(out, Tensor) and out.dim() == 3 and len(out) == 1:  # PyG's dense layers add a batch dimension
        out = out[0]
    if not isinstance(out, Tensor) or out.dim() not in (1, 2) or len(out) != nodes:
        found = f"shape {list(out.shape)}" if isinstance(out, Tensor) else f"a {type(out).__name__}"
        raise OptionError(f"The model must return one row for each of its {nodes} nodes, and returned {found}.")
    return out if out.dim() == 2 else out.unsqueeze(1)


def _last_step(result: Tensor, passed_over: tuple[str, ...]) -> str:
    """Its name in the backward graph."""
    step = result.grad_fn
    while step is not None and step.name().startswith(passed_over):
        step = step.next_functions[0][0]
    return "" if step is None else step.name()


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
    name = _last_step(prediction, _RESHAPES)
    if _ENDINGS.get(before := _last_step(prediction, _RESHAPES + _SELECTIONS)) == "sigmoid":
        name = before  # a part of a softmax is no softmax, but a part of a sigmoid is one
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


def results_of(
    returned: object, counts: Mapping[str, int], node_types: Sequence[str], outputs: Outputs
) -> dict[str, tuple[Tensor, Tensor]]:
    """For each of `node_types`, the prediction, and that with the other outputs packed beside it."""
    found = {}
    for node_type in node_types:
        own = of_type(returned, node_type, counts)
        prediction = prediction_of(own, counts[node_type])
        if prediction.shape[1] != outputs.widths[0]:
            raise OptionError(f"The model must return rows of one width for {' and '.join(node_types)}.")
        found[node_type] = prediction, packed(own, prediction, outputs)
    return found
