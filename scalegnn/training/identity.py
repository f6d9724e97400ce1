"""What makes two runs the same one: all ranks must agree on it, and so must a checkpoint."""

import inspect
import re
from dataclasses import asdict

import numpy as np
import torch

from scalegnn.algorithms.models import describe_model
from scalegnn.engine.optimization import Optimization
from scalegnn.engine.run import Run
from scalegnn.errors import OptionError
from scalegnn.files import short_hash
from scalegnn.graph.arrays import checksums
from scalegnn.graph.data import GraphData
from scalegnn.planning.work import Work
from scalegnn.sampling.named import name_of
from scalegnn.tasks.links import LinkTask
from scalegnn.training.result import jsonable
from scalegnn.training.weights import weights_of

# The graph, the model, the sampler and the training set-up, each as JSON values by name.
Identity = dict[str, dict[str, object]]
_DECISIVE = (
    *("seed", "lr", "weight_decay", "optimizer", "scheduler", "scheduler_interval", "clip", "class_weights"),
    *("monitor", "minimize", "eval_fanout", "preaggregate", "jitter", "node_embeddings", "scale_targets"),
)
_INCIDENTAL = ("optimizer", "last_epoch", "fused", "foreach", "capturable")
_HASHED = ("edges or features", "labels", "training or validation nodes", "layers and their settings")
RUNS_WHOLE = "running whole"
_EXTRA = "edge features or integer features"


def identity_of(run: Run) -> Identity:
    graph, model, sampler = run.graph if run.graph.coarsening else run.given, run.model, run.sampler
    built = describe_model(model, run.graph.num_features)
    shapes = {name: list(one.shape) for name, one in weights_of(model).items() if isinstance(one, torch.Tensor)}
    # A module's repr changes with torch's version, so its plain attributes are read.
    settings = [
        (name, type(part).__name__, [getattr(part, key, None) for key in ("p", "dropout", "aggr", "heads")])
        for name, part in model.named_modules()
    ]
    hashed = (
        graph.fingerprint(),
        *_labels_and_split(run.given),  # those that scores come from
        (shapes, None if built else re.sub(r"0x\w+", "", repr(jsonable(settings)))),
    )
    digests = list(zip(_HASHED, map(short_hash, hashed), strict=True))
    of_graph = dict(digests[:3]) | ({_EXTRA: extra} if (extra := graph.extra_fingerprint()) else {})
    how = {RUNS_WHOLE: run.program.whole_model is not None}
    return jsonable(
        {
            "graph": {"nodes": graph.num_nodes, "edges": graph.num_edges, "task": graph.task, **of_graph},
            "model": {"class": type(model).__name__, **(vars(built) if built else {}), **dict(digests[3:]), **how},
            "sampler": {"kind": name_of(sampler), **vars(sampler), "buffer of parts, in bytes": Work(run).buffer_bytes},
            "training": {name: getattr(run.options, name) for name in _DECISIVE} | _of_links(run),
        }
    )


def _labels_and_split(graph: GraphData) -> tuple[object, object]:
    if (links := graph.links) is not None:
        arrays = [array for part in ("train", "valid") for array in links.splits[part].arrays.values()]
        return links.as_section().about, [checksums(np.ascontiguousarray(array)) for array in arrays]
    assert graph.labels is not None
    return checksums(graph.labels.values), [checksums(graph.splits[0][part]) for part in ("train", "valid")]


def _of_links(run: Run) -> dict[str, object]:
    if not isinstance(run.task, LinkTask):
        return {}
    shapes = {name: list(one.shape) for name, one in weights_of(run.task.decoder).items()}
    decoder = {"decoder": run.options.decoder or "dot", "decoder_dropout": run.options.decoder_dropout}
    return {f"links' {name}": one for name, one in asdict(run.task.settings).items()} | decoder | {"decoder's": shapes}


def identity_of_objects(optimization: Optimization, metric: str, loss: object) -> dict[str, object]:
    """What the options do not show, where they are functions that build something."""
    found: dict[str, object] = {"metric": metric, "loss": loss}
    for name, part in (("optimizer", optimization.optimizer), ("scheduler", optimization.scheduler)):
        if part is not None:
            settings, arguments = getattr(part, "defaults", vars(part)), inspect.signature(type(part)).parameters
            found[f"{name}'s class"] = type(part)
            found |= {
                f"{name}'s {key}": settings[key] for key in arguments if key in settings and key not in _INCIDENTAL
            }
    return jsonable(found)


def check_same(ours: Identity, theirs: Identity, whose: str, advice: str) -> None:
    """A key that only a later version writes is not held against an earlier one."""
    for part, values in ours.items():
        for name, value in values.items():
            if (other := theirs[part].get(name, value)) != value:
                detail = (
                    f"its {name} differ"
                    if name in (*_HASHED, _EXTRA)
                    else f"its {name} is {other!r}, and here {value!r}"
                )
                what = "training set-up" if part == "training" else part
                raise OptionError(f"{whose} has another {what}: {detail}. {advice}")


def choices_of(run: Run, micro_batches: int, ranks: int) -> dict[str, object]:
    """What was left open, and how it was settled."""
    return {
        "sampler": name_of(run.sampler),
        "precision": run.options.precision or "fp32",
        "device": run.device.type,
        "placement": run.setup.placement,
        "accumulate": micro_batches,
        "ranks": ranks,
    }
