"""Giving a sample its rows of the Input. They are gathered only where that saves work."""

from collections.abc import Sequence

from scalegnn.algorithms.program import GraphLayer, Inputs, Program
from scalegnn.graph.blocks import Block, Sample, Size
from scalegnn.graph.features import ArrayFeatures, RemoteFeatures
from scalegnn.hardware.features import DeviceFeatures, RowSource
from scalegnn.kernels.index_ops import arange
from scalegnn.sparse.inputs import projection_share, read_rows, rows_to_project
from scalegnn.sparse.matrix import Rows

# A block that reads at most this many rows for each target reads all, and its sources are not renumbered.
_NEARLY_ALL = 1.25


def input_size(size: Size, features: RowSource) -> Size:
    """The size to choose the input layer's stage by: sparse rows count for what they cost to project."""
    return size._replace(sources=round(size.sources * projection_share(features)))


def in_place(program: Program, features: RowSource) -> ArrayFeatures | DeviceFeatures | None:
    """The features, if the program's kernels can read them where they lie."""
    return features if isinstance(features, ArrayFeatures | DeviceFeatures) and program.representation.fused else None


def fetch(program: Program, sample: Sample, tables: Sequence[RowSource]) -> Inputs:
    """This runs on the prefetch thread, so it must not touch the model's weights."""
    (block, *rest), first = sample.blocks, program.operations[0]
    x: tuple[Rows, ...]
    if program.whole_model:
        return Inputs(blocks=(), x=program.whole_model.arguments(block, tables[0]), size=block.size, rows=sample.rows)
    if isinstance(first, GraphLayer):
        block, x, size = _for_layer(program, first, block, tables[0])
    else:
        block = _compact(block)
        nodes = arange(block.num_sources, block.target_rows) if block.sources is None else block.sources
        x, size = tuple(rows_to_project(table, nodes) for table in tables), Size(len(nodes), len(nodes), 0)
    return Inputs(blocks=(block, *rest), x=x, size=size, rows=sample.rows)


def _local(block: Block) -> Block:
    return block.derived("local", block.local)[0] if block.is_reused else block.local()[0]


def _compact(block: Block) -> Block:
    """With hardly more input rows than it reads."""
    if block.sources is not None or block.num_sources <= _NEARLY_ALL * len(block.targets):
        return block
    return _local(block)


def _for_layer(
    program: Program, layer: GraphLayer, block: Block, features: RowSource
) -> tuple[Block, tuple[Rows], Size]:
    sources, targets, edges = block.size
    size = input_size(Size(min(sources, targets + edges), targets, edges), features)
    if block.sources is None and not layer.kernel.projects(size):
        if (stored := in_place(program, features)) is not None:
            return block, (stored,), size
        if isinstance(features, RemoteFeatures) and program.representation.fused:
            # Kernels read what has arrived as they would a local array, with the same result.
            block = _local(block)
            assert block.sources is not None
            return block, (features.rows(block.sources),), size  # type: ignore[return-value]
    if (compact := _compact(block)) is not block:
        block, size = compact, input_size(compact.size, features)
    read = rows_to_project if layer.kernel.projects(size) else read_rows
    return block, (read(features, block.sources),), size
