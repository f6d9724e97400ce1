"""Text as the embeddings of a sentence-transformers model."""

import os
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from scalegnn.errors import DataError, OptionError
from scalegnn.files import atomic_file, cache_folder, long_hash, short_hash

# So many rows are embedded and saved together. An import that is interrupted loses no more.
ROWS_AT_ONCE = 1024
_BATCH_SIZE = 64
# A model is known by its embedding of this text, since the files behind a name or in a folder can change.
_PROBE = "Graphs join 2 things: Nodes, and the edges between them."
# Relative to the embedding's length. It leaves room for another device's rounding.
_TOLERANCE = 1e-3


def _is_close(one: Sequence[float] | np.ndarray, other: Sequence[float] | np.ndarray) -> bool:
    if len(one) != len(other):
        return False
    return bool(np.linalg.norm(np.subtract(one, other)) <= _TOLERANCE * np.linalg.norm(one))


@dataclass(frozen=True, kw_only=True)
class Embedded:
    """A column that `model` embeds. `probe` is that model's embedding of a fixed text."""

    name: str
    kind: str = "embedded text"
    model: str
    probe: list[float]

    @property
    def width(self) -> int:
        return len(self.probe)

    def is_valid(self) -> bool:
        probe = np.array(self.probe, float)
        return isinstance(self.model, str) and probe.ndim == 1 and len(probe) > 0 and bool(np.isfinite(probe).all())

    def has_same_model(self, other: "Embedded") -> bool:
        return _is_close(self.probe, other.probe)


class TextModel:
    """A model from the hub or a folder, on the fastest device here. What it embeds is kept in `folder`."""

    def __init__(self, model: str | os.PathLike[str]) -> None:
        try:
            from sentence_transformers import SentenceTransformer
        except ImportError as error:
            raise OptionError(f"A text encoder needs `pip install 'scalegnn[text-encoder]'` ({error}).") from error
        import torch

        from scalegnn.hardware.devices import choose_device

        path = Path(model).expanduser()
        self.name = str(path.resolve()) if path.is_dir() else os.fspath(model)
        if not path.is_dir() and (isinstance(model, os.PathLike) or self.name.startswith((".", "/", "~"))):
            raise OptionError(f"The text encoder {self.name} is no folder. Name the model's own with --text-encoder.")
        self.folder = cache_folder() / "embeddings" / short_hash(self.name)
        try:
            self._model = SentenceTransformer(
                self.name,
                device=str(choose_device("auto")),
                trust_remote_code=False,
                model_kwargs={"dtype": torch.float32},  # half precision would round differently on each device
            )
            self._probe = self._computed([_PROBE])[0]
        except Exception as error:  # the hub's client and the readers of a model's files raise many kinds
            if "trust_remote_code" in str(error):
                raise OptionError(
                    f"The text encoder {self.name} needs code of its own, which scalegnn never runs. Choose another "
                    "model, or compute the embeddings yourself and pass them as --features."
                ) from error
            raise OptionError(f"Cannot load the text encoder {self.name}: {error}") from error

    def encoder(self, column: str) -> Embedded:
        return Embedded(name=column, model=self.name, probe=self._probe.astype(float).round(7).tolist())

    def check_is(self, wanted: Embedded) -> None:
        if not wanted.has_same_model(self.encoder(wanted.name)):
            raise DataError(
                f"{self.name} gives other embeddings than {wanted.model} gave when it encoded {wanted.name!r}. Name a "
                "copy of that model with --text-encoder."
            )

    def _computed(self, texts: list[str]) -> np.ndarray:
        return np.asarray(self._model.encode(texts, batch_size=_BATCH_SIZE, show_progress_bar=False), np.float32)

    def embed(self, texts: list[str]) -> np.ndarray:
        """[texts, width], with zeros for an empty text."""
        out = np.zeros((len(texts), len(self._probe)), np.float32)
        if rows := [row for row, text in enumerate(texts) if text]:
            out[rows] = self._kept_or_computed([texts[row] for row in rows])
        return out

    def _kept_or_computed(self, texts: list[str]) -> np.ndarray:
        """A file's first row is the probe's, which shows whether the model has changed since."""
        path = self.folder / f"{long_hash(texts)}.npy"
        with suppress(OSError, EOFError, ValueError):  # it is absent or cut short
            kept = np.load(path, allow_pickle=False)
            if kept.shape == (1 + len(texts), len(self._probe)) and _is_close(kept[0], self._probe):
                return kept[1:]
        embeddings = self._computed(texts)
        with atomic_file(path) as partial, open(partial, "wb") as file:
            np.save(file, np.vstack([self._probe, embeddings]))
        return embeddings
