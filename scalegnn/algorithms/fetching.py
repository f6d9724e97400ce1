"""Giving a sample its rows of the Input. They are gathered only where that saves work."""

from collections.abc import Sequence

from scalegnn.algorithms.operations import Lookup
from scalegnn.algorithms.program import Inputs, Program
from scalegnn.graph.blocks import Block, Sample, Size
from scalegnn.graph.features import ArrayFeatures, FeatureSource, RemoteFeatures
from scalegnn.graph.typed_blocks import TypedBlock, places_by_type
from scalegnn.graph.untyped import JoinedFeatures
from scalegnn.hardware.features import DeviceFeatures, RowSource
from scalegnn.hardware.placement import Placement
from scalegnn.kernels.index_ops import Array, arange
from scalegnn.kernels.sample import take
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


def placed_tables(program: Program, placement: Placement) -> list[RowSource]:
    """The program's Input, as the placement delivers it."""

    def placed(features: FeatureSource, first_row: int) -> RowSource:
        if isinstance(features, JoinedFeatures):
            return JoinedFeatures(tuple(map(placed, features.parts, features.starts)))  # type: ignore[arg-type]
        return placement.source(features, first_row)

    return [placed(table.source, program.graph.rows_of_type(table.node_type).start) for table in program.input]


def fetch(program: Program, sample: Sample, tables: Sequence[RowSource]) -> Inputs:
    """This runs on the prefetch thread, so it must not touch the model's weights."""
    schema, blocks, seeds = program.edges.graph.schema, list[Block | TypedBlock](sample.blocks), sample.rows
    if program.blocks != 0 or schema is not None:
        blocks = list(map(program.edges.attached, sample.blocks, program.relations))
    if schema is not None and (seeds is not None or len(program.results) > 1):
        places = places_by_type(sample.blocks[-1].targets, schema, program.results)
        seeds = places if seeds is None else take(places, seeds)
    if program.whole_model:
        by_type = {table.node_type: source for table, source in zip(program.input, tables, strict=True)}
        if seeds is None:
            seeds = arange(len(sample.blocks[0].targets), sample.blocks[0].targets)
        return Inputs(blocks=(), x=tuple(program.whole_model.arguments(blocks[0], by_type)), sizes={}, rows=seeds)
    rows, sizes = dict[Lookup, Rows](), dict[int, Size]()
    for node_type in dict.fromkeys(one.node_type for one in program.operations if one.level == 0):
        blocks[0] = _outermost(program, node_type, blocks[0], tables, rows, sizes)
    for lookup in program.lookups:
        if lookup.level:
            ids = blocks[lookup.level - 1].of_type(lookup.node_type).targets
            rows[lookup] = _rows(program, lookup, ids, tables, sparse_for_layers=False)
    return Inputs(blocks=tuple(blocks), x=tuple(rows[lookup] for lookup in program.lookups), sizes=sizes, rows=seeds)


def _local(block: Block) -> Block:
    return block.derived("local", block.local)[0] if block.is_reused else block.local()[0]


def _rows(
    program: Program, lookup: Lookup, ids: Array | None, tables: Sequence[RowSource], *, sparse_for_layers: bool
) -> Rows:
    """Sparse features stay sparse, unless a graph layer must add them up as they are."""
    is_for_layer = any(layer.level - 1 == lookup.level and lookup.makes in layer.sources for layer in program.layers)
    return (read_rows if is_for_layer and not sparse_for_layers else rows_to_project)(tables[lookup.table], ids)


def _outermost(
    program: Program,
    node_type: str,
    first: Block | TypedBlock,
    tables: Sequence[RowSource],
    rows: dict[Lookup, Rows],
    sizes: dict[int, Size],
) -> Block | TypedBlock:
    """Put the rows of the first block's sources of a type in `rows`, and the sizes for their layers in `sizes`.

    Returns that block, with those sources renumbered if their rows were gathered.
    """
    at_start = [one for one in program.operations if one.level == 0 and one.node_type == node_type]
    lookups = [one for one in at_start if isinstance(one, Lookup)]
    layers = [
        one for one in program.layers if one.level == 1 and one.source_type == node_type and program.takes_table(one)
    ]
    block = read = first.reading(node_type) if isinstance(first, TypedBlock) else first

    def all_sized(sources: int) -> list[bool]:
        """Whether each layer projects first, if it gets so many rows."""
        for layer in layers:
            size = first.of_relation(layer.relation).size._replace(sources=sources)
            sizes[layer.makes] = input_size(size, tables[lookups[0].table])
        return [layer.kernel.projects(sizes[layer.makes]) for layer in layers]

    def finished(block: Block, found: Sequence[Rows]) -> Block | TypedBlock:
        rows.update(zip(lookups, found, strict=True))
        if not isinstance(first, TypedBlock):
            return block
        return first if block is read else first.with_sources(node_type, block)

    sources, targets, edges = block.size
    projecting = all_sized(min(sources, targets + edges))
    only_adds_up = len(at_start) == len(lookups) == 1 and program.blocks
    if block.sources is None and only_adds_up and not any(projecting):
        features = tables[lookups[0].table]
        if (stored := in_place(program, features)) is not None:
            return finished(block, [stored])
        if isinstance(features, RemoteFeatures) and program.representation.fused:
            # Kernels read what has arrived as they would a local array, with the same result.
            block = _local(block)
            return finished(block, [features.rows(block.sources)])  # type: ignore[list-item, arg-type]
    if block.sources is None and sources > _NEARLY_ALL * targets:
        block = _local(block)
        projecting = all_sized(block.size.sources)
    ids = block.sources
    if ids is None and not only_adds_up:  # a row operation gets rows of its own, and never the stored ones
        ids = arange(sources, block.target_rows)
    return finished(block, [_rows(program, one, ids, tables, sparse_for_layers=all(projecting)) for one in lookups])
