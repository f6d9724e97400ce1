"""Giving a sample its rows of the Input. They are gathered only where that saves work."""

from collections.abc import Sequence

from scalegnn.algorithms.operations import GraphLayer, Lookup
from scalegnn.algorithms.program import Inputs, Program
from scalegnn.graph.blocks import Block, Sample, Size
from scalegnn.graph.features import ArrayFeatures, RemoteFeatures
from scalegnn.hardware.features import DeviceFeatures, RowSource
from scalegnn.kernels.index_ops import Array, arange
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
    blocks = [program.edges.attached(block) for block in sample.blocks] if program.blocks != 0 else [*sample.blocks]
    if program.whole_model:
        x: tuple[Rows, ...] = tuple(program.whole_model.arguments(blocks[0], tables[0]))  # type: ignore[arg-type]
        return Inputs(blocks=(), x=x, size=blocks[0].size, rows=sample.rows)
    outermost = [lookup for lookup in program.lookups if lookup.level == 0]
    blocks[0], size, rows = _outermost(program, outermost, blocks[0], tables)
    for lookup in program.lookups[len(outermost) :]:
        rows.append(_rows(program, lookup, blocks[lookup.level - 1].targets, tables, sparse_for_layers=False))
    return Inputs(blocks=tuple(blocks), x=tuple(rows), size=size, rows=sample.rows)


def _local(block: Block) -> Block:
    return block.derived("local", block.local)[0] if block.is_reused else block.local()[0]


def _rows(
    program: Program, lookup: Lookup, ids: Array | None, tables: Sequence[RowSource], *, sparse_for_layers: bool
) -> Rows:
    """Sparse features stay sparse, unless a graph layer must add them up as they are."""
    is_for_layer = any(layer.level - 1 == lookup.level and lookup.makes in layer.sources for layer in program.layers)
    return (read_rows if is_for_layer and not sparse_for_layers else rows_to_project)(tables[lookup.table], ids)


def _outermost(
    program: Program, lookups: Sequence[Lookup], block: Block, tables: Sequence[RowSource]
) -> tuple[Block, Size, list[Rows]]:
    """The first block, its size for the input layer, and the rows of its sources."""
    layers: list[GraphLayer] = [layer for layer in program.layers if layer.level == 1 and program.takes_table(layer)]
    sources, targets, edges = block.size

    def for_layers(size: Size) -> Size:
        return input_size(size, tables[lookups[0].table]) if layers else size

    size = for_layers(Size(min(sources, targets + edges), targets, edges))
    only_adds_up = sum(one.level == 0 for one in program.operations) == len(lookups) == 1 and program.blocks
    if block.sources is None and only_adds_up and not any(layer.kernel.projects(size) for layer in layers):
        features = tables[lookups[0].table]
        if (stored := in_place(program, features)) is not None:
            return block, size, [stored]
        if isinstance(features, RemoteFeatures) and program.representation.fused:
            # Kernels read what has arrived as they would a local array, with the same result.
            block = _local(block)
            assert block.sources is not None
            return block, size, [features.rows(block.sources)]  # type: ignore[list-item]
    if block.sources is None and sources > _NEARLY_ALL * targets:
        block = _local(block)
        size = for_layers(block.size)
    ids = block.sources
    if ids is None and not only_adds_up:  # a row operation gets rows of its own, and never the stored ones
        ids = arange(sources, block.target_rows)
    projects = all(layer.kernel.projects(size) for layer in layers)
    return block, size, [_rows(program, lookup, ids, tables, sparse_for_layers=projects) for lookup in lookups]
