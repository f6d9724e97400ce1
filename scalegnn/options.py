"""Every option, declared once for the Python API, the command line and a run's saved configuration.

They are together here, and not beside their components, because `scalegnn --help` must not import torch.
"""

import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, fields
from typing import Any, TypeVar

from scalegnn.checks import (
    Checked,
    option,
    parse_bytes,
    parse_class_weights,
    parse_device,
    parse_fanout,
    parse_ratio,
    spell_bytes,
    unknown,
    whole_number,
)
from scalegnn.errors import OptionError
from scalegnn.urls import is_url, named, shown

TASKS = ("multiclass", "binary", "multilabel", "regression")
LINK = "link"  # the task whose items are pairs of nodes
DECODERS = ("dot", "cosine", "mlp")
LINK_LOSSES = ("bce", "bpr", "softmax")
NEGATIVE_SAMPLING = ("uniform", "degree", "pairs", "shared", "shared-degree")
DEFAULT_HOLDOUT = 0.05, 0.1  # the shares of the links for validation and for testing
# Each sampler's name, and its class as text, since importing one takes seconds.
SAMPLERS = {
    "neighbor": "scalegnn.sampling.neighbor:Neighbor",
    "labor": "scalegnn.sampling.neighbor:Labor",
    "shadow": "scalegnn.sampling.neighbor:Shadow",
    "cluster": "scalegnn.sampling.cluster:Cluster",
    "saint": "scalegnn.sampling.saint:Saint",
    "random-nodes": "scalegnn.sampling.cluster:RandomNodes",
    "full": "scalegnn.sampling.full:Full",
}
PARTITIONERS = ("fast", "metis")
FEATURE_FORMATS = ("fp32", "fp16", "bf16", "int8", "sparse")
REPRESENTATIONS = ("csr", "coo", "dense", "sparse-tensor")
MESSAGE_PASSING = ("sage", "gcn", "gat", "gatv2", "gin")
TYPED_MODELS = ("rgcn", "hgt")
MODELS = (*MESSAGE_PASSING, "mlp", "sgc", "sign", "label-propagation", *TYPED_MODELS, "lightgcn")
PRECISIONS = ("fp32", "tf32", "bf16", "fp16")
PLACEMENTS = ("host", "device", "cached")
SAINT_MODES = ("walk", "edge", "node")
COARSENINGS = ("features", "matching", "partition", "random")
DEFAULT_FANOUT = (15, 10, 5)
DEFAULT_BATCH_SIZE = 1024
MAX_EPOCHS = 1000
COMPARED_EPOCHS = 10
# These decide only what is kept of a run.
RECORDING = ("checkpoint", "checkpoint_seconds", "checkpoint_steps", "resume", "overwrite", "tensorboard")
OF_LINKS = (
    *("decoder", "decoder_layers", "decoder_dropout", "loss", "negatives", "negative_sampling", "temperature"),
    "exclude_edges",
)
# A comparison scores several runs and keeps none.
NOT_COMPARED = (*RECORDING, "eval")
# Patience must cover this many epochs and this many steps, so that it suits graphs of any size.
PATIENCE_EPOCHS = 10
PATIENCE_STEPS = 200

_Options = TypeVar("_Options", bound=Checked)
_Path = str | os.PathLike[str]
_Column = str | int  # a name, or a position from 1


def default_fanout(depth: int) -> tuple[int, ...]:
    return (DEFAULT_FANOUT + DEFAULT_FANOUT[-1:] * depth)[:depth]


def links_in_a_sampled_step(links: int) -> int:
    """The default. A step hides its own links, so a small graph must take a small share of them at a time."""
    return min(DEFAULT_BATCH_SIZE, -(-links // 10))


def links_in_a_full_step(links: int) -> int:
    """The default. Each such step costs the whole graph, so an epoch has about 100."""
    return max(links_in_a_sampled_step(links), -(-links // 100))


def _parse_holdout(value: object) -> tuple[float, float]:
    """One number is the share of validation, beside the usual one for testing."""
    try:
        given = [float(str(one)) for one in (value if isinstance(value, list | tuple) else str(value).split(","))]
        valid, test = [*given, DEFAULT_HOLDOUT[1]] if len(given) == 1 else given
    except (TypeError, ValueError):
        valid = test = -1
    if not (valid >= 0 and test >= 0 and valid + test < 1):
        raise OptionError(f"holdout is the shares for validation and testing, such as 0.05,0.1. Got {value!r}.")
    return valid, test


def _parse_decoder(value: object) -> object:
    if isinstance(value, type):
        raise OptionError(f"`decoder` takes a module, and not its class. Build one: decoder={value.__name__}(...).")
    if value not in DECODERS and not hasattr(value, "forward"):
        raise OptionError(f"`decoder` is {', '.join(DECODERS)}, or a module of two matrices of rows, not {value!r}.")
    return value


def _parse_smoothing(value: Any) -> bool | dict[str, object]:
    """False, or all of the `SmoothingOptions` as a dict."""
    if value is None or value is False:
        return False
    if type(value).__name__ == "CorrectAndSmooth":  # PyG's
        value = {
            "correct_steps": value.prop1.num_layers,
            "correct_alpha": value.prop1.alpha,
            "correct_scale": None if value.autoscale else value.scale,
            "smooth_steps": value.prop2.num_layers,
            "smooth_alpha": value.prop2.alpha,
        }
    if value is not True and not isinstance(value, Mapping):
        raise OptionError(f"correct_and_smooth is True, a dict of settings or PyG's CorrectAndSmooth, not {value!r}.")
    return vars(from_keywords(SmoothingOptions, {} if value is True else value))


def place_of_model(model: object) -> tuple[str, str]:
    """The file or module of a model of the user's own, and the name in it."""
    place, _, name = str(model).rpartition(":")
    if not name.isidentifier() or not (place.endswith(".py") or all(map(str.isidentifier, place.split(".")))):
        raise OptionError(
            f"Cannot read {model!r} as a model of your own. Write FILE.py:NAME or package.module:NAME, where "
            "NAME(graph) returns the module."
        )
    return place, name


def _parse_model(value: object) -> str:
    if value not in MODELS:
        if not any(mark in str(value) for mark in ":./"):
            raise unknown("model", value, MODELS)
        place_of_model(value)
    return str(value)


def _parse_embeddings(value: object) -> int | dict[str, int]:
    """A width; or widths by node type, which the command line gives as author=64,field=32."""
    if isinstance(value, str):
        pairs = [part.rpartition("=") for part in value.split(",")]
        if not (value.isdecimal() or all(name and width.strip().isdecimal() for name, _, width in pairs)):
            raise OptionError(f"node_embeddings is a width, or widths by type as in author=64,field=32, not {value!r}.")
        value = {name.strip(): int(width) for name, _, width in pairs} if "=" in value else int(value)
    if not isinstance(value, Mapping):
        return whole_number("node_embeddings", value, 1)
    if not value or not all(isinstance(name, str) for name in value):
        raise OptionError(f"A dict of node_embeddings has node types as keys, and widths as values. Got {value!r}.")
    return {name: whole_number(f"node_embeddings[{name!r}]", width, 1) for name, width in value.items()}


def parse_coarsening(value: Any) -> object:
    """METHOD:RATIO; or a coarse graph, or the place of a stored one, as it is."""
    if hasattr(value, "coarsening") or (is_url(value) and shown(value) == value):
        return value
    if isinstance(value, str | os.PathLike) and os.path.isfile(os.path.join(value, "manifest.json")):
        return os.path.abspath(value)
    method, _, ratio = named(value).rpartition(":") if isinstance(value, str) else ("", "", value)
    if method and method not in COARSENINGS:
        raise unknown("coarsening method", method, COARSENINGS)
    return f"{method or COARSENINGS[0]}:{parse_ratio(ratio)}"


def unknown_option(name: str, known: Iterable[str]) -> OptionError:
    """A flag of `train` may be the keyword of another call."""
    homes = {
        SourceOptions: f"give it to `load`: sg.load(source, {name}=...)",
        SamplerOptions: "give it to the sampler, as in sampler=sg.sampling.Neighbor([15, 10], batch_size=512)",
        ModelOptions: "in Python, you build the model",
        TrainerOptions: "give it to the Trainer",
        FitOptions: "give it to `fit`",
    }
    for group, advice in homes.items():
        if name in (field.name for field in fields(group)):
            return OptionError(f"Unknown option {name!r} here: {advice}.")
    return unknown("option", name, known)


def from_keywords(cls: type[_Options], keywords: Mapping[str, object]) -> _Options:
    names = [field.name for field in fields(cls)]
    for name in keywords:
        if name not in names:
            raise unknown_option(name, names)
    return cls(**keywords)


def take(keywords: dict[str, Any], cls: type[Checked]) -> dict[str, Any]:
    """Remove from `keywords` those that are options of `cls`, and return them."""
    return {field.name: keywords.pop(field.name) for field in fields(cls) if field.name in keywords}


def changed(options: Any) -> dict[str, Any]:
    """The options that are not at their defaults."""
    return {f.name: getattr(options, f.name) for f in fields(options) if getattr(options, f.name) != f.default}


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def as_flags(values: Mapping[str, object]) -> list[str]:
    """Options as the words of a command. Those that are None or off are left out."""
    words = [flag(f"no_{name}") for name in ("eval", "jitter", "exclude_edges") if values.get(name) is False]
    for name, value in values.items():
        if value is True:
            words.append(flag(name))
        elif name in ("memory", "device_memory", "cache_size") and isinstance(value, int):
            words += [flag(name), spell_bytes(value)]
        elif isinstance(value, Mapping):
            words += [flag(name), ",".join(f"{key}={item}" for key, item in value.items())]
        elif value is not None and value is not False:
            words += [flag(name), ",".join(map(str, value)) if isinstance(value, tuple) else str(value)]
    return words


def documented(cls: type[Checked]) -> str:
    """The options of `cls`, as lines for a docstring."""
    return "".join(f"\n        {f.name}={f.default!r}: {f.metadata['help']}" for f in fields(cls))


@dataclass(frozen=True, kw_only=True)
class SourceOptions(Checked):
    split: Any = option(
        None, str, "A split file or column, or the index of one of the data set's own (default 0); for links, a seed."
    )
    directed: bool = option(False, bool, "Keep the edges' direction; otherwise files are symmetrised.")
    task: str | None = option(
        None, str, "What the labels mean (default: inferred); or link, to predict edges.", choices=(*TASKS, LINK)
    )
    time: str | int | None = option(
        None, str, "link: the edges' column or attribute of times. The latest are held out."
    )
    holdout: tuple[float, float] | None = option(
        None, str, "link: the shares for validation and testing (default 0.05,0.1).", parse=_parse_holdout
    )
    target: Any = option(
        None, str, "In a typed graph, the node type to predict (default: the one that has labels); or the relation."
    )
    root: _Path | None = option(None, str, "The folder that holds, or will hold, a named data set's raw files.")
    feature_format: str | None = option(
        None, str, "How features are held (default: fp32, or sparse if the source's are).", choices=FEATURE_FORMATS
    )
    cache_dir: _Path | None = option(None, str, "The folder that caches a remote graph.")
    cache_size: int | None = option(
        None, str, "The most to hold of the graph, on disk and in memory together, such as 50GiB.", parse=parse_bytes
    )
    retry_seconds: float = option(120.0, float, "How long to wait for a remote store that stops answering.", least=0)


@dataclass(frozen=True, kw_only=True)
class TableOptions(Checked):
    src: _Column | None = option(None, str, "The edges' column of sources, by name or from 1 (default: the first).")
    dst: _Column | None = option(None, str, "Their column of targets (default: the second).")
    weight: _Column | None = option(None, str, "Their column of weights.")
    edge_features: _Column | Sequence[_Column] | None = option(None, str, "Their columns to make features of, as A,B.")
    bipartite: bool = option(
        False, bool, "Take the sources and the targets for two types of node, with ids of their own."
    )
    id: _Column | None = option(None, str, "The nodes' column of ids (default: the one called id, or the first).")
    label: _Column | Sequence[_Column] | None = option(
        None, str, "The column to predict, or several. In a link task, the edges' ratings."
    )
    features: Any = option(
        None, str, "The columns to make features of, as A,B, or a .npy, .npz or table file (default: all usable)."
    )
    text: _Column | Sequence[_Column] | None = option(None, str, "The columns of text to make features of, as A,B.")
    vocabulary: int = option(8192, int, "The most words that become TF-IDF features, for each text column.", least=1)
    text_encoder: _Path | None = option(
        None, str, "A sentence-transformers model, by hub name or folder, to embed the text with in place of TF-IDF."
    )
    like: Any = option(None, str, "A run or stored graph whose encoding of features, direction and weights to reuse.")
    unknown: str = option(
        "add", str, "What to do with an endpoint that the nodes lack.", choices=("add", "drop", "error")
    )
    missing: str | Sequence[str] | None = option(
        None, str, "What stands for a gap, beside an empty cell (default: NA, NaN, NULL and the like)."
    )
    header: str | None = option(
        None, str, "Which files have a header (default: found out).", choices=("both", "edges", "nodes", "none")
    )
    separator: str | None = option(None, str, "A character, tab or space (default: found out).")
    decimal: str | None = option(None, str, "The decimal mark (default: found out).", choices=(".", ","))
    encoding: str | None = option(None, str, "The files' encoding (default: Unicode, or else Windows-1252).")
    seed: int = option(0, int, "Seed of the random split.", least=0)
    quiet: bool = option(False, bool, "Print no progress.")


@dataclass(frozen=True, kw_only=True)
class CountOptions(Checked):
    nodes: int | None = option(None, int, "The graph's nodes.", least=1)
    edges: int | None = option(None, int, "Its directed edges: an undirected edge counts twice.", least=0)
    features: int | None = option(None, int, "Features of a node.", least=1)
    classes: int | None = option(None, int, "Classes (default 10).", least=2)
    train_nodes: int | None = option(None, int, "Training nodes (default: 60% of all).", least=1)


@dataclass(frozen=True, kw_only=True)
class ModelOptions(Checked):
    model: str = option(
        "sage",
        str,
        "The algorithm; or your own, as FILE.py:NAME or package.module:NAME, where NAME(graph) returns the module.",
        choices=MODELS,
        parse=_parse_model,
    )
    hidden: int = option(256, int, "Width of the hidden layers.", least=1)
    layers: int = option(3, int, "Number of layers.", least=1)
    dropout: float = option(0.5, float, "Dropout between layers.", least=0, below=1)
    heads: int = option(4, int, "GAT's attention heads; they share the hidden width.", least=1)
    norm: str | None = option(None, str, "Normalisation between layers.", choices=("batch", "layer"))
    jk: str | None = option(None, str, "Jumping knowledge.", choices=("last", "cat", "max", "lstm"))
    act: str = option("relu", str, "Activation, by its name in torch.nn.")
    residual: bool = option(False, bool, "Add a skip connection to each layer, and a linear layer at the end.")
    hops: int | None = option(
        None, int, "sgc, sign, label-propagation: steps of propagation (default 2, 3, 50).", least=1
    )
    input_dropout: float = option(0.0, float, "sign: dropout on the propagated features.", least=0, below=1)
    alpha: float = option(0.9, float, "label-propagation: the neighbours' share of each step.", least=0, most=1)

    @property
    def is_own(self) -> bool:
        return self.model not in MODELS


@dataclass(frozen=True, kw_only=True)
class SmoothingOptions(Checked):
    correct_steps: int = option(50, int, "Steps that spread the training nodes' errors.", least=0)
    correct_alpha: float = option(0.8, float, "The neighbours' share of each of those.", least=0, most=1)
    correct_scale: float | None = option(None, float, "The spread errors' weight (default: autoscale).", least=0)
    smooth_steps: int = option(50, int, "Steps that smooth the corrected scores.", least=0)
    smooth_alpha: float = option(0.8, float, "The neighbours' share of each of those.", least=0, most=1)
    smooth_norm: str = option("symmetric", str, "How smoothing weighs neighbours.", choices=("symmetric", "mean"))


@dataclass(frozen=True, kw_only=True)
class SamplerOptions(Checked):
    sampler: str | None = option(None, str, "How batches are made (default: neighbor).", choices=SAMPLERS)
    fanout: tuple[int, ...] | None = option(
        None,
        str,
        "Neighbours a hop from the seeds outward, -1 for all (default 15,10,5).",
        parse=parse_fanout,
    )
    batch_size: int | None = option(None, int, f"Seeds in one optimiser step (default {DEFAULT_BATCH_SIZE}).", least=1)
    weighted: bool = option(False, bool, "neighbor: draw edges in proportion to their weights.")
    parts: int | None = option(None, int, "cluster, random-nodes: parts to cut the graph into.", least=1)
    parts_per_batch: int | None = option(None, int, "cluster: parts in one step (default 32).", least=1)
    partitioner: str | None = option(None, str, "cluster: how to cut (default fast).", choices=PARTITIONERS)
    saint_mode: str | None = option(None, str, "saint: what to draw (default walk).", choices=SAINT_MODES)
    saint_budget: int | None = option(None, int, "saint: roots, edges or nodes drawn for a step.", least=1)
    walk_length: int | None = option(None, int, "saint: steps of a walk (default 3).", least=1)
    saint_steps: int | None = option(None, int, "saint: optimiser steps in an epoch.", least=1)
    coverage: int | None = option(None, int, "saint: draws a node for the normalisation (default 50).", least=0)


@dataclass(frozen=True, kw_only=True)
class CoarseningOptions(Checked):
    ratio: float | None = option(None, float, "The share of the nodes to keep.", parse=parse_ratio)
    method: str = option(COARSENINGS[0], str, "Which nodes to merge.", choices=COARSENINGS)
    seed: int = option(0, int, "Seed of the method's random choices.", least=0)


@dataclass(frozen=True, kw_only=True)
class TrainerOptions(Checked):
    lr: float = option(0.003, float, "Learning rate.", least=0)
    weight_decay: float = option(0.0, float, "The optimiser's weight decay.", least=0)
    optimizer: Any = option("adam", str, "adam, adamw or sgd.")
    scheduler: Any = option(None, str, "cosine or plateau.")
    scheduler_interval: str = option("epoch", str, "When the scheduler steps.", choices=("epoch", "step"), flag=False)
    clip: float | None = option(None, float, "Clip the gradient to this norm.", least=1e-12)
    accumulate: int | None = option(None, int, "Micro-batches in a step (default: as few as fit).", least=1)
    prefetch: int = option(2, int, "Steps to sample ahead, on a thread; 0 for none.", least=0)
    class_weights: str | tuple[float, ...] | None = option(
        None, str, "'balanced', or one weight a class.", parse=parse_class_weights
    )
    scale_targets: bool | None = option(
        None, bool, "Standardise regression targets for the model (default: if they are far from that)."
    )
    monitor: str | None = option(None, str, "The metric that picks the best epoch (default: the task's).")
    minimize: bool | None = option(None, bool, "Whether lower is better for that metric.", flag=False)
    eval_fanout: tuple[int, ...] | None = option(
        None, str, "Evaluate by sampling with these fan-outs, not exactly.", parse=parse_fanout
    )
    representation: str | None = option(
        None,
        str,
        "How edges are held in a layer (default: csr; coo for a model that runs whole).",
        choices=REPRESENTATIONS,
    )
    node_embeddings: int | Mapping[str, int] | None = option(
        None,
        str,
        "Learn so many numbers for each node without features; or by type, after its features: author=64,field=32.",
        parse=_parse_embeddings,
    )
    preaggregate: bool = option(False, bool, "sage, gcn: aggregate the input layer once, over all neighbours.")
    correct_and_smooth: Any = option(
        False, bool, "Correct and smooth the predictions with the training labels.", parse=_parse_smoothing
    )
    coarsen: Any = option(
        None,
        str,
        "Train on a coarsened copy: [METHOD:]RATIO, such as 0.1 or matching:0.1; or on a stored one.",
        parse=parse_coarsening,
    )
    decoder: Any = option(
        None, str, "link: what scores a pair: dot (the default), cosine or mlp.", parse=_parse_decoder
    )
    decoder_layers: int = option(2, int, "link: layers of the mlp decoder.", least=1)
    decoder_dropout: float = option(0.0, float, "link: dropout between them.", least=0, below=1)
    loss: str | None = option(
        None, str, "link: the loss (default: softmax for a recommender, otherwise bce).", choices=LINK_LOSSES
    )
    negatives: int | None = option(
        None, int, "link: negatives for each link (default 1), or for each step if shared (default 1024).", least=0
    )
    negative_sampling: str | None = option(
        None,
        str,
        "link: how they are drawn (default: it depends on the loss and the model).",
        choices=NEGATIVE_SAMPLING,
    )
    temperature: float | None = option(
        None, float, "link: train on cosines over this (default 0.1 for cosine, and lightgcn's softmax).", least=1e-6
    )
    exclude_edges: bool | None = option(
        None, bool, "link: leave a step's own links out of its blocks (default: yes, but not for lightgcn)."
    )
    jitter: bool = option(True, bool, "Add noise to a coarse graph's features in training, for what pooling took away.")
    seed: int = option(0, int, "Seed of shuffling, sampling and dropout.", least=0)
    device: str = option("auto", str, "Where to compute: cpu, cuda, cuda:N or mps.", parse=parse_device)
    precision: str | None = option(None, str, "The arithmetic of training (default: fp32).", choices=PRECISIONS)
    placement: str | None = option(
        None, str, "Where graph and features lie (default: by what fits).", choices=PLACEMENTS
    )
    capture: bool = option(False, bool, "Replay each step as CUDA graphs, with no wait for the GPU (experimental).")
    auto: bool = option(False, bool, "Let the planner choose the sampler and precision, unless they are given.")
    memory: int | None = option(None, str, "Private memory for the whole run, such as 4GiB.", parse=parse_bytes)
    device_memory: int | None = option(
        None, str, "GPU memory to plan for (default: all that is free).", parse=parse_bytes
    )
    checkpoint: _Path | None = option(
        None, str, "Write checkpoints to this folder or URL (for `train`, by default, inside --out)."
    )
    checkpoint_seconds: float = option(300.0, float, "Seconds between checkpoints.", least=0)
    checkpoint_steps: int | None = option(None, int, "Also write one every so many steps.", least=1)
    resume: bool = option(False, bool, "Go on from the newest checkpoint, if there is one.")
    overwrite: bool = option(False, bool, "Start afresh, and replace the folder's checkpoints.", flag=False)
    tensorboard: _Path | None = option(None, str, "Write TensorBoard logs to this folder.")
    quiet: bool = option(False, bool, "Print no progress.")


@dataclass(frozen=True, kw_only=True)
class FitOptions(Checked):
    epochs: int | None = option(
        None,
        int,
        f"Epochs to train (default: until validation stalls, at most {MAX_EPOCHS}; to compare, {COMPARED_EPOCHS}).",
        least=1,
    )
    max_steps: int | None = option(None, int, "Stop after this many optimiser steps.", least=1)
    max_seconds: float | None = option(
        None,
        float,
        "Stop once this many seconds have passed. In `compare`, each variant gets that time.",
        least=0,
    )
    patience: int | None = option(None, int, "Stop after this many epochs with no better score.", least=1)
    eval_every: int | None = option(
        None, int, "Epochs between validations (default: 1, or more if it would outweigh training).", least=1
    )
    finetune_epochs: int | None = option(None, int, "After a coarse graph, go on for so many on the original.", least=1)
    finetune_steps: int | None = option(None, int, "Or for so many optimiser steps.", least=1)
    eval: bool = option(True, bool, "Validate or test.")

    @property
    def open_ended(self) -> bool:
        return self.epochs is None and self.max_steps is None


@dataclass(frozen=True, kw_only=True)
class ExperimentOptions(Checked):
    seeds: int | None = option(
        None, int, "Run with so many seeds, counting up from --seed, and give the mean and the deviation.", least=1
    )
    baselines: bool = option(False, bool, "Also score an MLP on the features alone, and label propagation.")

    def seeds_from(self, first: object) -> range:
        start = whole_number("seed", first, 0)
        return range(start, start + (self.seeds or 1))
