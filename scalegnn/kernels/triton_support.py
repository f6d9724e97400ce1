"""Runs a kernel in Triton where that is known to work, and as plain torch everywhere else.

A kernel is declared on its plain torch twin, in a module named `tensor_*`:

    @triton_kernel("scalegnn.kernels.triton_products:spmm", triton_examples.spmm)
    def spmm(indptr, indices, values, x, dtype): ...

The named function launches Triton. It takes the twin's arguments, changes none of them, and returns the same new
tensors. It is named, not imported, because Triton may be missing. Before its first use on a device, it must agree
with the twin on every example. It is never given an empty tensor.
"""

import os
import pkgutil
import threading
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cached_property
from importlib import import_module
from pathlib import Path
from typing import Generic, TypeVar

import torch
from torch import Tensor

from scalegnn.kernels import triton_verdicts
from scalegnn.kernels.ledger import counting
from scalegnn.progress import warn

Argument = Tensor | torch.dtype | float | None
_Result = TypeVar("_Result", bound=Tensor | tuple[Tensor, ...])
Examples = Callable[[], Iterable[tuple[Argument, ...]]]

_COST = "Plain torch gives the same results, but it is slower and needs more GPU memory."

# The prefetch thread launches kernels too. This lock is held while a verdict is reached or changed.
_DECIDING = threading.RLock()
# Triton's interpreter serves one thread at a time.
_INTERPRETER = threading.Lock()

_kernels: dict[str, "Kernel"] = {}
# Both hold None where all is well, and otherwise the reason why plain torch runs.
_obstacles: dict[torch.device, str | None] = {}
_verdicts: dict[tuple["Kernel", torch.device], str | None] = {}


@dataclass(frozen=True, eq=False)
class Kernel(Generic[_Result]):
    """A Triton kernel with its twin. The first argument of a call is a tensor on the device that computes."""

    launcher_name: str
    twin: Callable[..., _Result]
    examples: Examples
    sums_in_any_order: bool = False  # if so, the twin runs whenever torch is asked for deterministic algorithms

    @property
    def name(self) -> str:
        return self.launcher_name.partition(":")[2]

    @cached_property
    def launcher(self) -> Callable[..., _Result]:
        return pkgutil.resolve_name(self.launcher_name)

    def __call__(self, first: Tensor, *others: Argument) -> _Result:
        device = first.device
        is_empty = any(isinstance(one, Tensor) and not one.numel() for one in (first, *others))
        needs_order = self.sums_in_any_order and torch.are_deterministic_algorithms_enabled()
        if is_empty or needs_order or self.verdict(device) is not None:
            return self.twin(first, *others)
        try:
            return self.launch(device, (first, *others))
        except Exception as error:  # Triton compiles again for each new type, tile and alignment
            if not _may_be_the_kernels_fault(error):
                raise
            out = self.twin(first, *others)  # if this fails too, the arguments are at fault, and Triton's kernel stays
            with _DECIDING:
                if _verdicts[self, device] is None:
                    self._reject(device, error)
            return out

    def launch(self, device: torch.device, arguments: Iterable[Argument]) -> _Result:
        """Run in Triton, checked or not. Triton launches on the current device, whatever its arguments' is."""
        with torch.cuda.device(device) if device.type == "cuda" else _INTERPRETER:
            return self.launcher(*(one.contiguous() if isinstance(one, Tensor) else one for one in arguments))

    def verdict(self, device: torch.device, *, again: bool = False) -> str | None:
        """None if the kernel runs in Triton on this device, and otherwise the reason why its twin runs."""
        if obstacle := _obstacle(device):
            return obstacle
        if again or (self, device) not in _verdicts:
            with _DECIDING:
                if again:
                    self._check(device)
                elif (self, device) not in _verdicts:
                    self._recall_or_check(device)
        return _verdicts[self, device]

    def _recall_or_check(self, device: torch.device) -> None:
        try:
            reason = triton_verdicts.read(self._file(device))
        except LookupError:
            self._check(device)
        else:
            self._adopt(device, reason)

    def _check(self, device: torch.device) -> None:
        with counting(None), torch.autocast(device.type, enabled=False):
            for example in self.examples():
                expected = self.twin(*example)
                moved = [one.to(device) if isinstance(one, Tensor) else one for one in example]
                try:
                    _compare(self.launch(device, moved), expected)
                except Exception as error:
                    if not _may_be_the_kernels_fault(error):
                        raise
                    self._reject(device, error)
                    return
        triton_verdicts.write(self._file(device), None)
        self._adopt(device, None)

    def _reject(self, device: torch.device, error: Exception) -> None:
        reason = _describe(error)
        if not isinstance(error, OSError):  # such as a full disk, which the next process may not meet
            triton_verdicts.write(self._file(device), reason)
        self._adopt(device, reason)

    def _adopt(self, device: torch.device, reason: str | None) -> None:
        _verdicts[self, device] = reason
        if reason is not None:
            warn(
                f"The Triton kernel {self.name!r} failed, so plain torch replaces it. {_COST} Please report this to "
                f"scalegnn's maintainers, with the rest of this message. To try the kernel again, delete "
                f"{self._file(device)}.\n{triton_verdicts.describe_setup(device)}\n{reason}",
                any_rank=True,
            )

    def _file(self, device: torch.device) -> Path:
        modules = self.launcher_name.partition(":")[0], self.twin.__module__, self.examples.__module__
        return triton_verdicts.file_of(self.name, device, (*modules, "scalegnn.kernels.triton_numbers"))


def triton_kernel(
    launcher_name: str, examples: Examples, *, sums_in_any_order: bool = False
) -> Callable[[Callable[..., _Result]], Kernel[_Result]]:
    """Declare a kernel on its twin. `examples` yields small argument lists on the host, for each of its variants."""

    def declare(twin: Callable[..., _Result]) -> Kernel[_Result]:
        kernel = Kernel(launcher_name, twin, examples, sums_in_any_order)
        _kernels[kernel.name] = kernel
        return kernel

    return declare


def declared_kernels() -> dict[str, Kernel]:
    for module in pkgutil.iter_modules([str(Path(__file__).parent)]):
        if module.name.startswith("tensor_"):
            import_module(f"scalegnn.kernels.{module.name}")
    return dict(_kernels)


def verdicts(device: torch.device | str, *, again: bool = False) -> dict[str, str | None]:
    """For each kernel by name, None if it runs in Triton on `device`, and otherwise the reason why plain torch runs.

    Kernels without a verdict are checked now. With `again`, all are, whatever was found before.
    """
    device = torch.device(device)
    if device.type == "cuda" and device.index is None:
        device = torch.device("cuda", torch.cuda.current_device())
    return {name: kernel.verdict(device, again=again) for name, kernel in declared_kernels().items()}


def _obstacle(device: torch.device) -> str | None:
    """Why no kernel can run in Triton on this device, if none can. Its interpreter also serves the CPU, for tests."""
    if os.environ.get("SCALEGNN_TRITON") == "0":
        return "SCALEGNN_TRITON=0 turns Triton off"
    if device.type != "cuda" and not (device.type == "cpu" and triton_verdicts.is_interpreted()):
        return f"Triton does not run on {device.type}"
    if device not in _obstacles:
        with _DECIDING:
            if device not in _obstacles:
                _start_or_warn(device)
    return _obstacles[device]


def _start_or_warn(device: torch.device) -> None:
    try:
        _start_triton(device)
    except Exception as error:
        if _is_out_of_memory(error):
            raise
        if isinstance(error, ModuleNotFoundError) and error.name == "triton":
            obstacle = "Triton is not installed"
            remedy = "Install torch's CUDA build for Linux, which includes it, or the `triton` that suits your torch."
        else:
            obstacle = f"Triton cannot start ({_describe(error)})"
            remedy = "It needs a C compiler such as gcc, Python's header files, and a cache folder that it can write."
        _obstacles[device] = obstacle
        warn(
            f"{obstacle}, so sampling and aggregation on {device} run in plain torch. {_COST} {remedy} "
            "Set SCALEGNN_TRITON=0 to go without Triton and without this warning."
        )
    else:
        _obstacles[device] = None


def _start_triton(device: torch.device) -> None:
    """The first use of Triton's driver compiles a C module and loads CUDA's library."""
    triton = import_module("triton")
    if not triton_verdicts.is_interpreted():
        with torch.cuda.device(device):
            triton.runtime.driver.active.get_current_target()


def _compare(found: object, expected: object) -> None:
    torch.testing.assert_close(
        found, expected, check_device=False, msg=lambda details: f"It disagrees with plain torch. {details}"
    )


def _is_out_of_memory(error: Exception) -> bool:
    return isinstance(error, MemoryError | torch.OutOfMemoryError) or "out of memory" in str(error)


def _may_be_the_kernels_fault(error: Exception) -> bool:
    """A lack of memory says nothing of a kernel. The caller may free some and call again."""
    return not _is_out_of_memory(error)


def _describe(error: BaseException) -> str:
    """Triton's compiler raises one error for each function that it is inside, and the innermost names the cause."""
    while error.__cause__ is not None:
        error = error.__cause__
    return f"{type(error).__name__}: {error}"
