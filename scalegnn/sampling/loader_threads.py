"""A DataLoader that works ahead on a thread, and starts no worker process."""

from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from itertools import islice
from typing import TypeAlias

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader
from torch_geometric.data import Data, HeteroData
from torch_geometric.sampler import HeteroSamplerOutput, SamplerOutput

from scalegnn.checks import whole_number
from scalegnn.errors import OptionError
from scalegnn.graph.ids import select_nodes
from scalegnn.kernels.random import derive_key
from scalegnn.threads import prefetched

Batch: TypeAlias = Data | HeteroData
Output: TypeAlias = SamplerOutput | HeteroSamplerOutput
# DataLoader's arguments that choose batches; and those that only arrange its workers.
_BATCHING = ("batch_size", "shuffle", "sampler", "batch_sampler", "drop_last", "generator", "pin_memory")
_WORKERS = (
    "num_workers",
    "persistent_workers",
    "prefetch_factor",
    "multiprocessing_context",
    "timeout",
    "in_order",
    "pin_memory_device",
)


def refuse(owner: str, **given: object) -> None:
    for name, value in given.items():
        if value is not None:
            raise OptionError(f"scalegnn's {owner} does not support `{name}`. Leave it out, or use PyG's.")


def new_key(generator: torch.Generator | None = None) -> int:
    return int(torch.randint(1 << 62, (), generator=generator))


class ThreadedLoader(DataLoader[Batch], ABC):
    """A batch is made in two steps, as in PyG: `_sample` chooses nodes and edges, and `_attach` reads their attributes.

    The first step always runs ahead. The second does only if workers were asked for, because without workers PyG
    reads the attributes as they are when the batch is asked for. All that may read torch's generator, such as the
    batch sampler and the transforms, stays on the caller's thread, so a seed fixes it.
    """

    transform: Callable[[Batch], Batch] | None = None
    transform_sampler_output: Callable[[Output], Output] | None = None
    filter_per_worker = True

    def __init__(self, settings: Mapping[str, object], **arguments: object) -> None:
        """`settings` are the user's arguments for a DataLoader, and `arguments` go to the next base class."""
        refuse(type(self).__name__, **{k: v for k, v in settings.items() if k not in (*_BATCHING, *_WORKERS)})
        if settings.get("batch_size", 1) is None:
            raise OptionError("batch_size must be a number.")
        batching = {name: value for name, value in settings.items() if name in _BATCHING}
        super().__init__(**arguments, **batching)  # type: ignore[arg-type]
        self.num_workers = whole_number("num_workers", settings.get("num_workers") or 0, 0)
        self._depth = whole_number("prefetch_factor", settings.get("prefetch_factor") or 1, 1)

    @abstractmethod
    def _sample(self, positions: np.ndarray, key: int) -> Output:
        """The nodes and edges for these positions of the dataset. `key` is the only source of randomness."""

    @abstractmethod
    def _attach(self, sampled: Output) -> Batch:
        """The batch of what `_sample` chose."""

    def _positions(self, index: object, where: str) -> np.ndarray:
        return select_nodes(index, len(self.dataset), where)  # type: ignore[arg-type]

    def _finish(self, batch: Batch) -> Batch:
        batch = batch if self.transform is None else self.transform(batch)
        return batch.pin_memory() if self.pin_memory and torch.cuda.is_available() else batch

    def collate_fn(self, index: Sequence[int] | Tensor) -> Output | Batch:
        """This and `filter_fn` are the two halves of a call, which PyG's ZipLoader runs apart."""
        sampled = self._sample(self._positions(index, "index"), new_key(self.generator))
        return self.filter_fn(sampled) if self.filter_per_worker else sampled

    def filter_fn(self, out: Output) -> Batch:
        if self.transform_sampler_output is not None:
            out = self.transform_sampler_output(out)
        return self._finish(self._attach(out))

    def __call__(self, index: Sequence[int] | Tensor) -> Batch:
        """The batch of these positions."""
        return self.filter_fn(self._sample(self._positions(index, "index"), new_key(self.generator)))

    def __iter__(self) -> "Epoch":  # type: ignore[override]
        key = new_key(self.generator)
        steps = (
            (self._positions(positions, "sampler"), derive_key(key, step))
            for step, positions in enumerate(self.batch_sampler or ())
        )
        # The thread is never more than `depth` steps beyond the one that the caller waits for.
        waiting = deque(islice(steps, self._depth + 1))
        user_filters = self.transform_sampler_output is not None or type(self).filter_fn is not ThreadedLoader.filter_fn
        attach_ahead = self.num_workers > 0 and self.filter_per_worker and not user_filters

        def made_ahead() -> Iterator[Output | Batch]:
            while waiting:
                sampled = self._sample(*waiting.popleft())
                yield self._attach(sampled) if attach_ahead else sampled

        def batches() -> Generator[Batch, None, None]:
            for made in prefetched(made_ahead(), self._depth):
                waiting.extend(islice(steps, 1))
                yield self._finish(made) if attach_ahead else self.filter_fn(made)

        return Epoch(batches(), self)

    def _get_iterator(self) -> "Epoch":  # type: ignore[override]
        return iter(self)  # DataLoader's would start processes

    def enable_cpu_affinity(self, loader_cores: object = None) -> AbstractContextManager[None]:
        """PyG pins its worker processes with this. There are none here."""
        return nullcontext()

    def enable_multithreading(self, worker_threads: int | None = None) -> AbstractContextManager[None]:
        """PyG gives its worker processes threads with this. Our kernels use `torch.get_num_threads()` anyway."""
        return nullcontext()


class Epoch(Iterator[Batch]):
    """One pass over a loader. Like torch's own iterators, it has the loader's length."""

    def __init__(self, batches: Generator[Batch, None, None], loader: ThreadedLoader) -> None:
        self._batches, self._loader = batches, loader

    def __next__(self) -> Batch:
        return next(self._batches)

    def __len__(self) -> int:
        return len(self._loader)

    def close(self) -> None:
        self._batches.close()
