"""What makes two runs the same one: all ranks must agree on it, and so must a checkpoint."""

import inspect
import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch
import xxhash

from scalegnn.algorithms.models import describe_model
from scalegnn.errors import OptionError
from scalegnn.graph.arrays import checksums
from scalegnn.options import SamplerOptions
from scalegnn.planning.workload import Workload
from scalegnn.sampling.named import build_sampler, name_of
from scalegnn.training.optimization import Optimization
from scalegnn.training.result import jsonable

_DECISIVE = (
    *("seed", "lr", "weight_decay", "optimizer", "scheduler", "scheduler_interval", "clip", "class_weights"),
    *("monitor", "minimize", "eval_fanout", "preaggregate", "jitter"),
)
_INCIDENTAL = ("optimizer", "last_epoch", "fused", "foreach", "capturable")
_HASHED = ("edges or features", "labels", "training or validation nodes", "layers and their settings")


def _digest(value: object) -> str:
    return xxhash.xxh3_64_hexdigest(repr(value).encode())


def identity_of(work: Workload) -> dict[str, dict[str, Any]]:
    graph, model, sampler = work.graph, work.model, work.sampler
    built = describe_model(model, graph.num_features)
    shapes = {name: list(one.shape) for name, one in model.state_dict().items() if isinstance(one, torch.Tensor)}
    # A module's repr changes with torch's version, so its plain attributes are read.
    settings = [
        (name, type(part).__name__, [getattr(part, key, None) for key in ("p", "dropout", "aggr", "heads")])
        for name, part in model.named_modules()
    ]
    split, labels = work.given.splits[0], work.given.labels  # those that scores come from
    assert labels is not None
    hashed = (
        graph.fingerprint(),
        checksums(labels.values),
        [checksums(split[part]) for part in ("train", "valid")],
        (shapes, None if built else re.sub(r"0x\w+", "", repr(jsonable(settings)))),
    )
    digests = list(zip(_HASHED, map(_digest, hashed), strict=True))
    return jsonable(
        {
            "graph": {"nodes": graph.num_nodes, "edges": graph.num_edges, "task": graph.task, **dict(digests[:3])},
            "model": {"class": type(model).__name__, **(vars(built) if built else {}), **dict(digests[3:])},
            "sampler": {"kind": name_of(sampler), **vars(sampler), "buffer of parts, in bytes": work.buffer_bytes},
            "training": {name: getattr(work.options, name) for name in _DECISIVE},
        }
    )


def identity_of_objects(optimization: Optimization, metric: str, loss: object) -> dict[str, Any]:
    """What the options do not show, where they are functions that build something."""
    found: dict[str, Any] = {"metric": metric, "loss": loss}
    for name, part in (("optimizer", optimization.optimizer), ("scheduler", optimization.scheduler)):
        if part is not None:
            settings, arguments = getattr(part, "defaults", vars(part)), inspect.signature(type(part)).parameters
            found[f"{name}'s class"] = type(part)
            found |= {
                f"{name}'s {key}": settings[key] for key in arguments if key in settings and key not in _INCIDENTAL
            }
    return jsonable(found)


def check_same(ours: Mapping[str, Any], theirs: Mapping[str, Any], whose: str, advice: str) -> None:
    """A key that only a later version writes is not held against an earlier one."""
    for part, values in ours.items():
        for name, value in values.items():
            if (other := theirs[part].get(name, value)) != value:
                detail = f"its {name} differ" if name in _HASHED else f"its {name} is {other!r}, and here {value!r}"
                raise OptionError(f"{whose} has another {part}{' set-up' * (part == 'training')}: {detail}. {advice}")


def choices_of(work: Workload, device: torch.device, placement: str, parts: int, ranks: int) -> dict[str, Any]:
    chosen = {"sampler": name_of(work.sampler), "precision": work.options.precision or "fp32"}
    return chosen | {"device": device.type, "placement": placement, "accumulate": parts, "ranks": ranks}


def with_choices(work: Workload, chosen: Mapping[str, Any], device: torch.device, ranks: int) -> Workload:
    """Fill in what the user left open. Placement and micro-batches carry over only to the same kind of machine."""
    options, sampler = work.options, None
    if options.auto and work.sampler_is_free and chosen["sampler"] != name_of(work.sampler):
        kept = {name: getattr(work.sampler, name) for name in ("fanout", "batch_size") if chosen["sampler"] != "full"}
        sampler = build_sampler(replace(SamplerOptions(sampler=chosen["sampler"]), **kept), work.executor.depth)
    names = ["precision"] + ["placement", "accumulate"] * (chosen["device"] == device.type and chosen["ranks"] == ranks)
    changes = {name: chosen[name] for name in names if getattr(options, name) is None}
    if options.memory or options.device_memory:  # a new budget must be free to change them
        changes.pop("placement", None)
    work = work.variant(sampler, **{name: value for name, value in changes.items() if name != "accumulate"})
    work.least_parts = changes.get("accumulate", 1)
    return work
