"""A saved run: configuration, history and weights. docs/formats.md specifies it."""

import json
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import safetensors
import safetensors.torch
from torch import nn

from scalegnn.algorithms.models import build_model
from scalegnn.errors import DataError, ScaleGNNError, StorageError
from scalegnn.files import PathLike, atomic_file, atomic_folder, check_replaceable, parse_document, read_document
from scalegnn.options import ModelOptions
from scalegnn.training.checkpoints import checkpoints_in
from scalegnn.training.result import jsonable
from scalegnn.training.run_store import Bucket, Folder, run_store_at
from scalegnn.training.serialization import State
from scalegnn.urls import is_url

FORMAT, VERSION = "scalegnn-run", 1
CONFIG, HISTORY, WEIGHTS = "config.json", "history.json", "model.safetensors"
CHECKPOINTS = "checkpoints"


def _own_files(folder: Path) -> set[str]:
    unfinished = (folder / CHECKPOINTS).is_dir() and not (folder / CONFIG).exists()
    try:
        if not unfinished:
            read_document(folder / CONFIG, kind=FORMAT, version=VERSION)
    except ScaleGNNError:
        return set()
    if unfinished and not checkpoints_in(Folder(folder / CHECKPOINTS)):
        return {CHECKPOINTS}
    return {CONFIG, HISTORY, WEIGHTS, CHECKPOINTS, *(path.name for path in folder.glob(".*.partial-*"))}


def check_destination(place: PathLike) -> None:
    if is_url(place):
        _check_bucket(Bucket(str(place)))
    else:
        check_replaceable(Path(place).expanduser(), _own_files)


def _check_bucket(bucket: Bucket) -> None:
    if CONFIG in (names := bucket.names()):
        parse_document(bucket.read(CONFIG), f"{bucket}/{CONFIG}", kind=FORMAT, version=VERSION)
    if others := sorted(name for name in names - {CONFIG, HISTORY, WEIGHTS} if not name.startswith(f"{CHECKPOINTS}/")):
        raise StorageError(f"{bucket} holds {others[0]!r}, which is no part of a run. Choose a new name.")


def save_run(place: PathLike, model: nn.Module, config: State, history: State | None, retry_seconds: float) -> None:
    # Copies, because safetensors refuses tensors that share memory, as GIN's activations do.
    weights = {name: tensor.detach().cpu().clone().contiguous() for name, tensor in model.state_dict().items()}
    documents = {HISTORY: history, CONFIG: {"format": FORMAT, "version": VERSION, **config}}
    files = {WEIGHTS: safetensors.torch.save(weights)}
    files |= {name: json.dumps(jsonable(document), indent=1).encode() + b"\n" for name, document in documents.items()}
    if is_url(place):
        (bucket := Bucket(str(place), retry_seconds)).replace(files, partial(_check_bucket, bucket))
        return
    if not ((path := Path(place).expanduser()) / CHECKPOINTS).is_dir():
        with atomic_folder(path, owned=_own_files) as folder:
            for name, content in files.items():
                (folder / name).write_bytes(content)
        return
    # The checkpoints must never be away, so each file is replaced by itself, once all are written.
    check_destination(path)
    with ExitStack() as staged:
        for name in (CONFIG, HISTORY, WEIGHTS):
            staged.enter_context(atomic_file(path / name)).write_bytes(files[name])
        if checkpoints_in(Folder(path / CHECKPOINTS)):
            (path / CONFIG).unlink(missing_ok=True)  # it comes back last, so it never describes other weights


@dataclass(frozen=True)
class SavedRun:
    model: nn.Module
    task: str
    features: int
    origin: State | None  # the arguments of `load` for the graph that it trained on
    fingerprint: str
    smoothing: State | None  # Correct and Smooth's settings
    labels: str | None  # a hash of the training labels, if predictions are made from them
    class_names: list[str] | None
    encoding: State | None  # how columns became its features


def open_run(place: PathLike) -> SavedRun:
    if CONFIG not in (path := run_store_at(place)).names():
        raise DataError(f"{path} is not a saved run: it has no {CONFIG}. `scalegnn train --out` makes one.")
    config = parse_document(path.read(CONFIG), f"{path}/{CONFIG}", kind=FORMAT, version=VERSION)
    try:
        graph, described = config["graph"], config["model"]
        if described["options"] is None:
            raise DataError(
                f"{path} holds a {described['class']} that the command line cannot build. Build it in Python, and "
                f"call model.load_state_dict(safetensors.torch.load_file({f'{path}/{WEIGHTS}'!r}))."
            )
        model = build_model(ModelOptions(**described["options"]), graph["features"], described["outputs"])
        smoothing = config["trainer"].get("correct_and_smooth") or None
        known = graph["origin"], graph["fingerprint"], smoothing, graph.get("training_labels")
        run = SavedRun(model, graph["task"], graph["features"], *known, graph.get("class_names"), graph.get("encoding"))
    except (KeyError, TypeError) as error:
        raise DataError(f"{path}/{CONFIG} is damaged ({error!r}).") from error
    try:
        model.load_state_dict(safetensors.torch.load(path.read(WEIGHTS)))
    except (OSError, RuntimeError, safetensors.SafetensorError) as error:
        raise DataError(f"Cannot load the weights in {path}/{WEIGHTS}: {error}") from error
    return run
