"""Ways to try a model that leave no trace."""

import copy
import random
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from itertools import chain

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy
from torch.overrides import TorchFunctionMode

from scalegnn.hardware.devices import forked_generators
from scalegnn.sparse.dense import without_dropout

_MOST_ENLIVENED = 1 << 24
DROPOUTS = frozenset(
    (
        *("dropout", "dropout_", "dropout1d", "dropout2d", "dropout3d", "feature_dropout"),
        *("alpha_dropout", "feature_alpha_dropout"),
    )
)


def tensors_of(model: nn.Module) -> Iterator[tuple[nn.Module, str, Tensor]]:
    """Each parameter, buffer and plain tensor, with its module and its name there."""
    for part in model.modules():
        for name, value in chain(part._parameters.items(), part._buffers.items(), vars(part).items()):
            if isinstance(value, Tensor) and not is_lazy(value):
                yield part, name, value


def copy_on_cpu(model: nn.Module) -> nn.Module:
    """`deepcopy` alone fails on a lazy layer's buffers, and on a result with a gradient that the model has kept."""
    copies: dict[int, object] = {id(one): type(one)() for one in model.buffers() if is_lazy(one)}
    copies |= {id(one): one.detach().clone() for _, _, one in tensors_of(model) if not one.is_leaf}
    return copy.deepcopy(model, copies).cpu()


def device_of(model: nn.Module) -> torch.device:
    return next((tensor.device for tensor in chain(model.parameters(), model.buffers())), torch.device("cpu"))


@contextmanager
def in_float32() -> Iterator[None]:
    with torch.autocast("cpu", enabled=False), torch.autocast("cuda", enabled=False):
        yield


@contextmanager
def in_mode(model: nn.Module, *, training: bool) -> Iterator[None]:
    """Each module gets its own mode back."""
    modes = {module: module.training for module in model.modules()}
    try:
        model.train(training)
        yield
    finally:
        for module, mode in modes.items():
            module.training = mode


@contextmanager
def evaluating(model: nn.Module) -> Iterator[None]:
    """Evaluation mode without gradients."""
    with torch.no_grad(), in_float32(), in_mode(model, training=False):
        yield


class Attributes:
    """The attributes of a model's modules as they are now, and what the lists, sets and dicts among them hold."""

    def __init__(self, model: nn.Module) -> None:
        self._saved = [(part, dict(vars(part))) for part in model.modules()]
        self._held = [
            (part, name, value, copy.copy(value) if value else ())
            for part, attributes in self._saved
            for name, value in attributes.items()
            if isinstance(value, list | set | dict)
        ]

    def first_changed(self) -> tuple[nn.Module, str] | None:
        for part, attributes in self._saved:
            for name, value in vars(part).items():
                if (before := attributes.get(name)) is not value and not (
                    isinstance(value, int | float | str) and type(before) is type(value) and before == value
                ):
                    return part, name
        for part, name, now, held in self._held:
            if len(now) != len(held):
                return part, name
            if isinstance(held, dict) and (key := next((k for k in held if now.get(k) is not held[k]), None)):  # type: ignore[union-attr]
                return part, key if name == "_buffers" else name
        return None

    def restore(self) -> None:
        for part, attributes in self._saved:
            vars(part).clear()
            vars(part).update(attributes)
        for _, _, now, held in self._held:
            now.clear()
            now.extend(held) if isinstance(now, list) else now.update(held)


def _parameter_count(model: nn.Module) -> int:
    return sum(not is_lazy(parameter) for parameter in model.parameters())


@contextmanager
def untouched(model: nn.Module) -> Iterator[None]:
    """Afterwards the model's attributes and buffers, and all random generators, are as they were.

    Only if lazy parameters were made is nothing taken back but the buffers.
    """
    attributes, parameters = Attributes(model), _parameter_count(model)
    kept = [(one, one.clone()) for _, _, one in tensors_of(model) if not one.requires_grad and not one.is_sparse]
    states = random.getstate(), np.random.get_state()
    with ExitStack() as stack:
        stack.enter_context(forked_generators(device_of(model)))
        try:
            with torch.inference_mode(False), torch.enable_grad(), in_float32():
                yield
        finally:
            for tensor, before in kept:
                tensor.data.copy_(before)
            if _parameter_count(model) > parameters:
                stack.pop_all()
            else:
                attributes.restore()
                random.setstate(states[0])
                np.random.set_state(states[1])


@contextmanager
def lively(model: nn.Module) -> Iterator[None]:
    """Parameters that are all zero get other values, the same each time. A closed gate would hide what is behind it."""
    floats = (one.data for one in model.parameters() if not is_lazy(one) and one.numel() < _MOST_ENLIVENED)
    zeros = [one for one in floats if not one.any()]
    try:
        for one in zeros:
            one.copy_(0.3 + 0.2 * torch.arange(one.numel(), device=one.device).view(one.shape).float().sin())
        yield
    finally:
        for one in zeros:
            one.zero_()


class _Steady(TorchFunctionMode):
    def __torch_function__(
        self,
        function: Callable[..., object],
        types: object,
        args: Sequence[object] = (),
        kwargs: Mapping[str, object] | None = None,
    ) -> object:
        kwargs = dict(kwargs or {})
        if getattr(function, "__name__", "") in DROPOUTS:
            return args[0] if args else kwargs["input"]
        if function is nn.functional.batch_norm and args[1] is not None:
            kwargs["training"] = False
        return function(*args, **kwargs)


@contextmanager
def steady() -> Iterator[None]:
    """Dropout does nothing, and batch norms use their running statistics: so two passes can be compared."""
    with _Steady(), without_dropout():
        yield


def agree(one: Tensor, other: Tensor, tolerance: float = 1e-4) -> bool:
    if one.shape != other.shape:
        return False
    if one.is_complex() and other.is_complex():
        one, other = (torch.stack([each.real, each.imag]) for each in (one, other))
    one, other = one.detach().cpu().double(), other.detach().cpu().double()
    largest = float(one.nan_to_num(0, 0, 0).abs().max()) if one.numel() else 0.0
    return torch.allclose(one, other, rtol=0, atol=tolerance * largest + 1e-7, equal_nan=True)
