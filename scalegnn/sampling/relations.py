"""Sampling a typed graph: each node gets a fan-out for each relation that ends at it."""

from collections.abc import Callable, Mapping, Sequence

import numpy as np

from scalegnn.checks import parse_fanout
from scalegnn.errors import OptionError
from scalegnn.graph.runs import RelationRuns
from scalegnn.graph.typed_blocks import places_of_type
from scalegnn.kernels.index_ops import Array, arange, joined, lengths, order_of, search
from scalegnn.kernels.sample import offsets_of, sample_rows, take
from scalegnn.sampling.protocol import Request

# Fan-outs by relation, as a sampler keeps them: each relation as text, with its fan-out at each hop.
ByRelation = tuple[tuple[str, tuple[int, ...]], ...]


def parse_by_relation(given: Mapping[object, str | Sequence[int]]) -> tuple[tuple[int, ...], ByRelation]:
    """The largest fan-out at each hop, and each relation's. A fan-out of 0 leaves a relation out of a hop."""
    found = {}
    for relation, fanout in given.items():
        limits = tuple(fanout) if isinstance(fanout, list | tuple) else parse_fanout(fanout)
        checked = parse_fanout([limit or 1 for limit in limits])
        name = "__".join(relation) if isinstance(relation, tuple) else str(relation)
        found[name] = tuple(one if limit else 0 for one, limit in zip(checked, limits, strict=True))
    if len({len(limits) for limits in found.values()}) != 1:
        raise OptionError(f"Give every relation one fan-out for each hop, and so all equally many: {dict(given)}.")
    largest = tuple(-1 if -1 in hop else max(1, *hop) for hop in zip(*found.values(), strict=True))
    return largest, tuple(sorted(found.items()))


def limits_of(request: Request, fanout: Sequence[int], by_relation: ByRelation) -> np.ndarray:
    """[hops, relations]. A relation that the model does not read at a hop is not sampled there."""
    if (schema := request.graph.schema) is None:
        if by_relation:
            raise OptionError(
                f"Fan-outs by relation need a typed graph, and {request.graph.name} is none. Give a list."
            )
        return np.array(fanout, np.int64)[:, None]
    limits = np.repeat(np.array(fanout, np.int64)[:, None], len(schema.relations), axis=1)
    read = request.relations or ()
    given = {schema.number_of(relation): own for relation, own in by_relation}
    for number, relation in enumerate(schema.relations if given else ()):
        if (own := given.get(schema.as_given(number))) is None:
            raise OptionError(f"The fan-outs leave out the relation {relation}. Give it zeros to skip it.")
        limits[:, number] = own[: len(fanout)]
    # With too few fan-outs, all layers share one subgraph.
    for hop, numbers in enumerate(read if len(read) <= len(fanout) else ()):
        limits[hop, np.setdiff1d(np.arange(len(schema.relations)), numbers)] = 0
    return limits


def choose_by_relation(
    runs: RelationRuns, targets: Array, limits: np.ndarray, choose: Callable[[Array, int], tuple[Array, ...]]
) -> tuple[Array, ...]:
    """As a Chooser's result. `choose(runs, limit)` is one over the runs, and is called once for each limit."""
    schema = runs.schema
    places = {node_type: places_of_type(targets, schema.rows(node_type)) for node_type in schema.by_row}
    owners, results = [], []
    for limit in np.unique(limits[limits != 0] if limits.any() else limits).tolist():
        rows = []
        for number in np.flatnonzero(limits == limit).tolist():
            node_type = schema.relations[number][2]
            owners.append(places[node_type])
            rows.append(runs.of_nodes(number, take(targets, owners[-1]) - schema.rows(node_type).start))
        results.append(choose(joined(rows), limit))
    counts = joined([lengths(result[0]) for result in results])
    positions, degrees, *probabilities = (joined(parts) for parts in list(zip(*results, strict=True))[1:])
    # Put each target's runs together again.
    order = order_of(owner := joined(owners))
    offsets, chosen, _ = sample_rows(offsets_of(counts), order, -1, 0)
    starts = search(take(owner, order), arange(len(targets) + 1, targets))
    degrees = lengths(take(offsets_of(take(degrees, order)), starts))
    return take(offsets, starts), take(positions, chosen), degrees, *(take(one, chosen) for one in probabilities)
