"""How a program runs, in words."""

from itertools import groupby

from scalegnn.algorithms.lowering import Lowered
from scalegnn.algorithms.operations import GraphLayer, RowOperation
from scalegnn.algorithms.program import Program
from scalegnn.algorithms.tallies import Tally
from scalegnn.algorithms.whole_model import WholeModel
from scalegnn.sparse.representations import Representation


def _layers(lowered: Lowered) -> list[GraphLayer]:
    return [one for one in lowered.operations if isinstance(one, GraphLayer)]


def path_of(lowered: Lowered, representation: Representation) -> str:
    if not _layers(lowered) and not lowered.is_preaggregated:
        return "features propagated once" if any(table.hops for table in lowered.input) else "features alone"
    if unfused := sorted({layer.level for layer in _layers(lowered) if not layer.kernel.fused}):
        return f"its layers' own code, block by block (hop {', '.join(map(str, unfused))})"
    return "fused kernels" if representation.fused else f"the {representation.name} representation"


def complexity_of(lowered: Lowered, representation: Representation) -> tuple[str, str]:
    if layers := _layers(lowered):
        return representation.complexity or min(layers[::-1], key=lambda layer: layer.kernel.fused).kernel.complexity
    propagated = sum(table.hops > 0 for table in lowered.input)
    if lowered.is_preaggregated:
        return representation.complexity or ("L (m H + n H^2)", "L (m + n H)")
    if len(lowered.input) > 1 and propagated:
        return "K L b H^2, after K E F once", "K L b H, and K N F on disk"
    return ("b F C, after K E F once", "b F, and K N F on disk") if propagated else ("L b H^2", "L b H")


def cost_of_running_whole(whole: WholeModel) -> str:
    if whole.needs_whole_graph:
        return f"It runs on the whole graph in every step, because {whole.obstacle}."
    return (
        f"It runs whole on each sampled subgraph, because {whole.obstacle}. So every layer computes every sampled "
        "node and holds a message for each edge, which on a large graph takes tens of times as long. Degrees are those "
        "of the subgraph, and predictions are exact only while the whole graph fits in memory."
    )


def _lines(program: Program) -> list[str]:
    if program.whole_model:
        return [cost_of_running_whole(program.whole_model)]
    hops = program.blocks or 0
    lines = [f"It runs on {program.path}, with {hops} hop{'' if hops == 1 else 's'} of sampling."]
    width = max((len(layer.name) for layer in program.layers), default=0)
    for name, group in groupby(sorted(program.layers, key=lambda layer: layer.makes), lambda layer: layer.name):
        parts = list(group)
        first, last = min(part.level for part in parts), max(part.level for part in parts)
        where = f"hop {first}" if first == last else f"hops {first} to {last}"
        how = "fused kernel"
        if not all(part.kernel.fused for part in parts):
            how = "its own code on each block, which holds a message for every edge, since no kernel covers it"
        if any(part.outgoing for part in parts):
            how += "; reads outgoing edges" if all(part.outgoing for part in parts) else "; reads both directions"
        lines.append(f"  {name:{width}}  {where}: {how}")
    if most := program.propagated_hops:
        lines.append(f"Its features are propagated over {most} hop{'' if most == 1 else 's'} once, before training.")
    if any(isinstance(table, Tally) for table in program.input):
        lines.append("It counts over edges, as for degrees. Those counts are made once, on the whole graph.")
    if any(isinstance(one, RowOperation) and one.across_nodes for one in program.operations):
        lines.append("A norm looks across nodes: over the batch in training, and over the whole graph in prediction.")
    return lines


def explanation(training: Program, evaluation: Program) -> str:
    name, lines, others = type(training.model).__name__, _lines(training), _lines(evaluation)
    if lines == others:
        return "\n".join([f"{name}:", *lines])
    return "\n".join([f"{name} in training:", *lines, f"{name} in evaluation:", *others])
