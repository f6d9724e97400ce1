"""What is compared: a baseline, and one change at a time."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn

from scalegnn.algorithms.models import build_model
from scalegnn.graph.graph import Graph
from scalegnn.hardware.devices import choose_device
from scalegnn.hardware.limits import allowed_cores
from scalegnn.options import ModelOptions, SamplerOptions
from scalegnn.planning.machines import this_machine

# A smaller graph is a few chunks, and streaming it shows nothing.
_LEAST_STREAMED_BYTES = 16 << 20
_COARSE_RATIO = 0.1


@dataclass(frozen=True)
class Variant:
    """`changes` holds arguments of `load`, the Trainer and `fit`, and perhaps `model` and `nprocs`."""

    name: str
    technique: str
    changes: dict[str, Any] = field(default_factory=dict)
    obstacle: str | None = None  # why it does not apply here


def usual_variants(graph: Graph, model: nn.Module, device: str, baseline: dict[str, Any]) -> Iterator[Variant]:
    machine = this_machine(choose_device(device, model))
    best = machine.precisions[-1]
    yield Variant(
        "precision", "hardware", {"precision": best}, "This device has only fp32." if best == "fp32" else None
    )
    yield Variant("coo", "representation", {"representation": "coo"})
    yield Variant("fp16", "representation", {"feature_format": "fp16"})
    yield Variant("preaggregate", "algorithm", {"preaggregate": True})
    # A deeper SIGN needs more steps than a comparison takes.
    for kind in (ModelOptions(model="sgc"), ModelOptions(model="sign", layers=1)):
        other = build_model(kind, graph.num_features, graph.num_classes)
        yield Variant(kind.model, "algorithm", {"model": other, "sampler": None})
    given = baseline.get("sampler")  # LABOR keeps the baseline's fan-outs and batches
    kept: dict[str, Any] = {name: getattr(given, name, None) for name in ("fanout", "batch_size")}
    yield Variant("labor", "sampling", {"sampler": SamplerOptions(sampler="labor", **kept)})
    for name in ("cluster", "saint", "full"):
        yield Variant(name, "sampling", {"sampler": name})
    ranks = torch.cuda.device_count() if machine.kind == "cuda" else min(2, allowed_cores())
    yield Variant("ranks", "distributed", {"nprocs": ranks}, "There is only one device or core." if ranks < 2 else None)
    small = "The graph is too small to stream." if graph._bytes < _LEAST_STREAMED_BYTES else None
    yield Variant("streamed", "storage", {"cache_size": graph._bytes // 3}, small)
    longer = {"epochs": round(baseline["epochs"] / _COARSE_RATIO / 2)} if baseline.get("epochs") else {}
    yield Variant("coarsened", "coarsening", {"coarsen": _COARSE_RATIO, **longer})
