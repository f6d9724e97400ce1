"""Sources that are converted to the stored format once, and opened from the cache from then on."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path

from scalegnn.datasets.annotation import Annotations
from scalegnn.files import cache_folder, locked, short_hash
from scalegnn.graph.data import GraphData
from scalegnn.graph.stored import GraphWriter, graph_writer
from scalegnn.progress import say

# Part of the key of every cached import: raise it when their results change.
_CACHE_REVISION = 1


@dataclass(frozen=True)
class Import:
    """A source that is converted to the stored format before use."""

    name: str
    identity: object  # its repr changes whenever the content would
    write: Callable[[GraphWriter], Annotations]  # writes edges and features, and returns the rest
    feature_format: str | None = None  # None: as the source has them


def cache_path(job: Import) -> Path:
    label = "".join(letter if letter.isalnum() or letter == "." else "-" for letter in job.name[:60])
    return cache_folder() / "graphs" / f"{label}-{short_hash((_CACHE_REVISION, job.identity, job.feature_format))}"


def cached(job: Import) -> GraphData:
    path = cache_path(job)
    if not path.exists():
        with locked(path):
            if not path.exists():
                say(f"Preparing {job.name}, once, in {path}")
                with graph_writer(path, job.name, job.feature_format) as writer:
                    writer.finish(*job.write(writer))
    return GraphData.open(path)


def stamps(files: Iterable[Path]) -> list[tuple[str, int, int]]:
    stats = {str(file.resolve()): file.stat() for file in files if file.is_file()}
    return sorted((name, stat.st_size, stat.st_mtime_ns) for name, stat in stats.items())
