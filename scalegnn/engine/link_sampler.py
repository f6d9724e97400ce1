"""The sampler of a link task whose user has left it open."""

from dataclasses import replace

from scalegnn.algorithms.program import Program
from scalegnn.graph.data import GraphData
from scalegnn.options import SamplerOptions, changed, links_in_a_full_step, links_in_a_sampled_step

# A sampled step reads about so many edges for each of its links. If the graph has fewer, it is cheaper taken whole.
_EDGES_A_LINK = 1000
# But not if it has more edges than this, or more numbers in a layer's output.
_MOST_WHOLE_EDGES, _MOST_WHOLE_NUMBERS = 1 << 25, 1 << 26


def with_link_defaults(options: SamplerOptions, program: Program, graph: GraphData) -> SamplerOptions:
    """They depend on the graph's counts and on the model, and never on the machine."""
    assert graph.links is not None
    links = max(1, len(graph.links.true_ends("train")))
    if changed(options).keys() <= {"batch_size"} and _is_cheaper_whole(options.batch_size, links, program, graph):
        options = replace(options, sampler="full")
    if options.batch_size is None and options.sampler in (None, "neighbor", "labor", "shadow", "full"):
        size = links_in_a_full_step(links) if options.sampler == "full" else links_in_a_sampled_step(links)
        options = replace(options, batch_size=size)
    return options


def _is_cheaper_whole(batch_size: int | None, links: int, program: Program, graph: GraphData) -> bool:
    if not program.blocks or not all(layer.kernel.fused for layer in program.layers):
        return False
    most_edges = min(_MOST_WHOLE_EDGES, _EDGES_A_LINK * (batch_size or links_in_a_full_step(links)))
    width = max(program.width, program.hidden_width, graph.num_features)
    return graph.num_edges <= most_edges and graph.num_nodes * width <= _MOST_WHOLE_NUMBERS
