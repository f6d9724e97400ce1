"""The number format of a training step's matrix products. Weights, sums and evaluation stay in fp32."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass

import torch

from scalegnn.errors import OptionError

_HALVES = {"bf16": torch.bfloat16, "fp16": torch.float16}


def precisions_of(kind: str, capability: tuple[int, int] | None = None) -> tuple[str, ...]:
    """What a kind of device computes in natively, the best for training last."""
    if kind == "cuda":
        return ("fp32", "tf32", "fp16", "bf16") if capability and capability >= (8, 0) else ("fp32", "fp16")
    if kind == "cpu":
        return ("fp32", "bf16") if torch.cpu._is_avx512_bf16_supported() else ("fp32",)
    return ("fp32",)


def precisions_on(device: torch.device) -> tuple[str, ...]:
    return precisions_of(device.type, torch.cuda.get_device_capability(device) if device.type == "cuda" else None)


def check_precision(name: str, supported: tuple[str, ...], where: object) -> None:
    if name not in supported:
        raise OptionError(f"{where} has no {name} arithmetic. Use {' or '.join(supported)}.")


@dataclass(frozen=True)
class Precision:
    name: str
    device: torch.device

    def __post_init__(self) -> None:
        check_precision(self.name, precisions_on(self.device), f"This {self.device.type.upper()} device")

    @property
    def dtype(self) -> torch.dtype:
        return _HALVES.get(self.name, torch.float32)

    def forward(self) -> AbstractContextManager[object]:
        return torch.autocast(self.device.type, _HALVES[self.name]) if self.name in _HALVES else nullcontext()

    @contextmanager
    def step(self) -> Iterator[None]:
        """Around a forward pass and its backward one. TF32 is a setting of the process, so it is put back."""
        if self.name == "fp32" or "tf32" not in precisions_on(self.device):
            yield
            return
        # The older of torch's two switches keeps both readable. It raises once the newer has turned TF32 on.
        matmul = torch.backends.cuda.matmul
        if getattr(matmul, "fp32_precision", None) == "tf32" or matmul.allow_tf32:
            yield
            return
        matmul.allow_tf32 = True
        try:
            yield
        finally:
            matmul.allow_tf32 = False

    def scaler(self) -> torch.amp.GradScaler:
        """fp16 needs its loss scaled, or small gradients vanish. For the others it does nothing."""
        if self.name != "fp16":
            return torch.amp.GradScaler("cpu", enabled=False)
        scaler = torch.amp.GradScaler(self.device.type)
        # It makes its scale on first use. A rank with no seeds in the first step must unscale without ever scaling.
        scaler.scale(torch.zeros((), device=self.device))
        return scaler
