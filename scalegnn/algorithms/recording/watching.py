"""Seeing each call that a forward pass makes: torch's functions, and the modules that count as one call."""

import sys
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from types import FrameType

import torch
import torch_geometric.nn as pyg
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from scalegnn.algorithms.layers import through_kernels
from scalegnn.algorithms.recording.calling import Convention, Outputs, results_of, unwrapped
from scalegnn.algorithms.recording.calls import (
    Attribute,
    Fused,
    Head,
    Kind,
    ObstacleError,
    Place,
    Recording,
    Unopened,
    Value,
    leaves,
    name_of,
)
from scalegnn.algorithms.recording.probes import tensors_of
from scalegnn.algorithms.row_steps import has_hooks

Function = Callable[..., object]
# These tell of a tensor's form, and nothing of its values.
FORM_QUERIES = frozenset(
    (
        *("size", "shape", "__len__", "numel", "nelement", "dim", "ndim", "ndimension", "dtype", "device", "layout"),
        *("is_cuda", "is_cpu", "is_mps", "is_meta", "is_sparse", "is_sparse_csr", "is_nested", "is_floating_point"),
        *("is_complex", "is_contiguous", "requires_grad", "element_size", "get_device", "__hash__", "_version"),
    )
)
SCALAR_QUERIES = ("item", "__int__", "__index__")
# These read only the type and the device of their first argument.
_MAKERS: dict[str, Function] = {
    "new_zeros": torch.zeros,
    "new_empty": torch.zeros,
    "new_ones": torch.ones,
    "new_full": torch.full,
    "new_tensor": torch.tensor,
}
_FILLERS: dict[str, Function] = {
    "zeros_like": torch.zeros,
    "empty_like": torch.zeros,
    "ones_like": torch.ones,
    "full_like": torch.full,
}
_GENERATED = ("propagate", "collect", "edge_updater", "edge_collect")


def is_from(module: nn.Module, *packages: str) -> bool:
    return type(module).__module__.startswith(tuple(package + "." for package in packages))


def _is_one_call(module: nn.Module) -> bool:
    """Torch's own layers, and those of PyG that look at no edge_index. Containers are looked into."""
    if isinstance(module, pyg.Linear | pyg.Aggregation | torch.jit.ScriptModule):
        return type(module) is pyg.Linear or not isinstance(module, pyg.Linear)
    return is_from(module, "torch.nn", "torch_geometric.nn.norm") and not isinstance(module, nn.Sequential)


class Watcher(TorchFunctionMode, ABC):
    """Runs a model on a recording's probe. A subclass says what happens at each call."""

    def __init__(self, model: nn.Module, recording: Recording) -> None:
        super().__init__()
        self.model, self.recording = unwrapped(model), recording
        self.values = dict(zip((id(one) for _, _, one in recording.arguments.tensors()), recording.inputs, strict=True))
        self.schema, self._counts = recording.graph.schema, recording.arguments.counts
        self.attributes = {id(tensor): Attribute(part, name) for part, name, tensor in tensors_of(self.model)}
        self.head: Head | None = None
        self.failed_in: tuple[nn.Module, ...] = ()  # the modules that were running when an error was raised
        self._modules: list[nn.Module] = []
        self._is_paused, self._obstacle = False, None

    @abstractmethod
    def on_call(self, function: Function | Fused, args: Sequence[object], kwargs: dict[str, object]) -> object: ...

    @abstractmethod
    def is_plain_message(
        self, layer: pyg.MessagePassing, args: Sequence[object], kwargs: dict[str, object]
    ) -> bool: ...

    def run(
        self, convention: Convention, outputs: Outputs, node_types: Sequence[str]
    ) -> dict[str, tuple[Value | None, ...]]:
        """As in `Recording.results`."""
        with self._intercepting(), self:
            arguments = self.recording.arguments  # its counts are asked here, where the model's lengths are
            results = results_of(convention(self.model, arguments), arguments.counts, node_types, outputs)
        if self._obstacle is not None:  # the model's own code has caught it
            raise self._obstacle
        return {node_type: tuple(map(self.value_of, pair)) for node_type, pair in results.items()}

    def value_of(self, tensor: object) -> Value | None:
        return self.values.get(id(tensor))

    def fuse(
        self,
        kernel: Function,
        module: nn.Module,
        *tensors: Tensor,
        width: int,
        weighted: bool = False,
        of_targets: int = 0,
        relation: int | None = None,
        **settings: Hashable,
    ) -> Tensor:
        fused = Fused(kernel, module, width, weighted, of_targets, tuple(settings.items()), relation)
        out = self._handle(fused, tensors, {})
        assert isinstance(out, Tensor)
        return out

    def across_nodes(self, norm: nn.Module, x: Tensor) -> Tensor:
        """Call one of the norms in `norms.py` that is no part of the model."""
        out = self._handle(Unopened(norm), [x], {})
        assert isinstance(out, Tensor)
        return out

    def place(self) -> Place:
        """The innermost line of the user's code that is running, or else of PyG's."""
        frame: FrameType | None = sys._getframe(1)
        found = Place(modules=tuple(self._modules))
        while frame is not None and frame.f_code is not Watcher.run.__code__:
            package = frame.f_globals.get("__name__", "").partition(".")[0]
            if package not in ("torch", "scalegnn", "contextlib") and frame.f_code.co_name not in _GENERATED:
                here = found._replace(file=frame.f_code.co_filename, line=frame.f_lineno)
                if package != "torch_geometric":
                    return here
                found = here
            frame = frame.f_back
        return found

    @contextmanager
    def _intercepting(self) -> Iterator[None]:
        """A module that has a `_compiled_call_impl` calls that, in place of its hooks and its `forward`."""
        before: dict[nn.Module, dict[str, object]] = {}
        for part in self.model.modules():
            before[part] = {name: vars(part)[name] for name in ("_compiled_call_impl", "message") if name in vars(part)}
            vars(part)["_compiled_call_impl"] = partial(self._call_module, part)
            if isinstance(part, pyg.MessagePassing):
                vars(part)["message"] = partial(self._call_message, part, part.message)
        try:
            yield
        finally:
            for part, attributes in before.items():
                del vars(part)["_compiled_call_impl"]
                if isinstance(part, pyg.MessagePassing):
                    del vars(part)["message"]
                vars(part).update(attributes)

    @contextmanager
    def paused(self) -> Iterator[None]:
        was_paused, self._is_paused = self._is_paused, True
        try:
            yield
        finally:
            self._is_paused = was_paused

    def _handle(self, function: Function | Fused, args: Sequence[object], kwargs: dict[str, object]) -> object:
        try:
            with self.paused():
                return self.on_call(function, args, kwargs)
        except ObstacleError as obstacle:
            self._obstacle = obstacle  # type: ignore[assignment]
            raise

    def _call_module(self, module: nn.Module, /, *args: object, **kwargs: object) -> object:
        if self._is_paused:
            return module._call_impl(*args, **kwargs)
        head = self.head
        self._modules.append(module)
        try:
            is_layer = isinstance(module, pyg.MessagePassing) and next(module.parameters(), None) is not None
            if head is None and (isinstance(module, nn.Linear | pyg.Linear) or (is_layer and module is not self.model)):
                values = filter(None, map(self.value_of, leaves((args, kwargs))))
                rows = tuple(value for value in values if value.kind is Kind.ROWS)
                self.head = Head(rows, is_layer) if rows else None
            if module in self.recording.closed or _is_one_call(module):
                return self._handle(Unopened(module), args, kwargs)
            if has_hooks(module, recurse=False):
                raise ObstacleError(f"calls a {type(module).__name__} that has hooks", self.place())
            out = through_kernels(module, self, args, kwargs)
            return module.forward(*args, **kwargs) if out is None else out
        except Exception:
            self.failed_in = self.failed_in or tuple(self._modules)
            raise
        finally:
            self.head = head
            self._modules.pop()

    def _call_message(self, layer: nn.Module, message: Function, /, *args: object, **kwargs: object) -> object:
        if self._is_paused:
            return message(*args, **kwargs)
        with self.paused():
            is_plain = self.is_plain_message(layer, args, kwargs)
        return message(*args, **kwargs) if is_plain else self._handle(Unopened(layer, "message"), args, kwargs)

    def __torch_function__(
        self, function: Function, types: object, args: Sequence[object] = (), kwargs: Mapping[str, object] | None = None
    ) -> object:
        kwargs = dict(kwargs or {})
        if self._is_paused:
            return function(*args, **kwargs)
        name, like = name_of(function), args[0] if args else None
        if isinstance(like, Tensor) and (name in _MAKERS or name in _FILLERS):
            kwargs = {"dtype": like.dtype, "device": like.device} | kwargs
            kwargs.pop("memory_format", None)
            shape = [self._handle(Tensor.size, [like], {})] if name in _FILLERS else []
            function, args = (_MAKERS | _FILLERS)[name], [*shape, *args[1:]]
        elif name in ("type_as", "to") and len(args) == 2 and isinstance(args[1], Tensor):
            function, args = Tensor.to, [like, args[1].device, args[1].dtype]
        return self._handle(function, args, kwargs)
