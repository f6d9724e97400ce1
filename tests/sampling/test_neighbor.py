from collections import Counter
from itertools import combinations

import numpy as np
import pytest
import scipy.stats
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch_geometric.data import Data
from torch_geometric.nn import GraphSAGE
from torch_geometric.utils import k_hop_subgraph

import scalegnn as sg
from scalegnn.graph.blocks import incoming
from scalegnn.graph.items import NodeItems
from scalegnn.graph.topology import Topology
from scalegnn.kernels import threads
from scalegnn.kernels.csr import row_of_entries
from scalegnn.kernels.sample import relabel, sample_rows
from scalegnn.public_graph import data_of
from scalegnn.sampling.protocol import Request
from tests.graphs import awkward, edge_list, sage_trainer


def schedule(data, seeds, fanout, *, subgraph=False, **options):
    graph, layers = data_of(sg.load(data)), None if subgraph else len(fanout)
    request = Request(graph=graph, items=NodeItems(graph, np.array(seeds)), layers=layers, hops=None, seed=0)
    return sg.sampling.Neighbor(fanout, **options).schedule(request)


def edges_of(block):
    sources = block.indices if block.sources is None else block.sources[block.indices]
    weights = [] if block.weights is None else [block.weights.tolist()]
    return sorted(zip(sources.tolist(), block.targets[row_of_entries(block.indptr)].tolist(), *weights, strict=True))


@pytest.mark.parametrize("subgraph", [False, True])
def test_a_seed_sees_its_sources_only(subgraph):
    chain = schedule(Data(x=torch.zeros(3, 1), edge_index=torch.tensor([[0, 1], [1, 2]])), [0], [5], subgraph=subgraph)
    assert edges_of(chain.sample(np.array([2]), 0, 0).blocks[0]) == [(1, 2)]
    assert edges_of(chain.sample(np.array([0]), 0, 0).blocks[0]) == []


def test_a_warning_when_most_seeds_have_no_incoming_edge():
    data = awkward()
    data.edge_index[1] = 3
    with pytest.warns(sg.ScaleGNNWarning, match="72 of the 72 training nodes have no incoming edge"):
        sage_trainer(data)


@given(st.integers(0, 1000), st.lists(st.sampled_from([-1, 1, 2, 5, 40]), min_size=1, max_size=3))
def test_blocks_hold_real_edges_up_to_the_fanout(seed, fanout):
    data = awkward(weighted=True, seed=seed)
    seeds, real, degree = (
        np.array([7, 0, 119, 3]),
        Counter(edge_list(data)),
        np.bincount(data.edge_index[1], minlength=120),
    )
    blocks, targets = schedule(data, seeds, fanout).sample(seeds, 0, seed).blocks, seeds
    for block, limit in zip(reversed(blocks), fanout, strict=True):
        assert np.array_equal(block.targets, targets)
        assert not Counter(edges_of(block)) - real
        assert np.array_equal(np.diff(block.indptr), np.minimum(degree[targets], limit if limit > 0 else 999))
        if block.sources is not None:
            assert np.array_equal(block.sources[: len(targets)], targets)
            assert len(set(block.sources)) == len(block.sources)
        targets = block.sources


def test_a_subgraph_with_all_neighbours_is_pygs_k_hop_subgraph():
    data, seeds = awkward(edges=200), np.array([9, 4])
    sample = schedule(data, seeds, [-1, -1], subgraph=True).sample(seeds, 0, 0)
    nodes, edges, *_ = k_hop_subgraph(seeds.tolist(), 2, data.edge_index, directed=True)
    assert np.array_equal(sample.seeds, seeds)
    assert sorted(sample.blocks[0].targets) == nodes.tolist()
    assert edges_of(sample.blocks[0]) == edge_list(Data(edge_index=edges))


def test_batches_depend_on_the_epoch_and_not_on_threads(monkeypatch):
    monkeypatch.setattr(threads, "_LEAST_WORK", 1)

    def epochs(count):
        torch.set_num_threads(count)
        trainer = sage_trainer(awkward(), batch_size=16)
        return [
            [[edges_of(block) for block in batch._work.sample.blocks] for batch in trainer.batches()] for _ in range(2)
        ]

    first, second = epochs(1)
    assert [first, second] == epochs(2) == epochs(4)
    assert first != second


def test_a_node_draws_anew_at_each_hop_step_and_epoch():
    hub, sampler = np.array([0]), schedule(awkward(), [0], [5, 5])
    draws = [
        tuple(edge for edge in edges_of(block) if edge[1] == 0)
        for epoch, step in [(0, 0), (0, 1), (1, 0)]
        for block in sampler.sample(hub, epoch, step).blocks
    ]
    assert [len(edges) for edges in set(draws)] == [5] * 6


def test_each_seed_comes_once_an_epoch():
    steps = schedule(awkward(), range(9), [2], batch_size=4).steps(0)
    assert [len(step) for step in steps] == [4, 4, 1]
    assert sorted(np.concatenate(steps)) == list(range(9))


@pytest.mark.parametrize(("degree", "fanout"), [(6, 3), (20, 19), (21, 19), (50, 1)])
@pytest.mark.parametrize("across", ["keys", "nodes"])
def test_every_subset_is_equally_likely(degree, fanout, across):
    draws = 6000
    indptr = np.arange(draws + 1) * degree
    if across == "keys":
        picks = np.stack([sample_rows(indptr, np.array([0]), fanout, key)[1] for key in range(draws)])
    else:
        picks = sample_rows(indptr, np.arange(draws), fanout, 5)[1].reshape(draws, fanout) % degree
    counts = Counter(tuple(sorted(pick)) for pick in picks.tolist())
    assert set(counts) == set(combinations(range(degree), fanout))
    assert scipy.stats.chisquare(list(counts.values())).pvalue > 0.001


@given(st.lists(st.integers(0, 40), unique=True), st.lists(st.integers(0, 40)))
def test_relabel_numbers_ids_by_first_appearance(known, ids):
    distinct, numbers = relabel(np.array(known, np.int64), np.array(ids, np.int32), 41)
    assert distinct.tolist() == list(dict.fromkeys(known + ids))
    assert distinct[numbers].tolist() == ids


def test_edge_offsets_above_two_to_the_31(tmp_path):
    edges = 2**31 + 10
    indices = np.memmap(tmp_path / "sparse", np.int32, "w+", shape=edges)
    indices[-3:] = [2, 1, 2]
    topology = Topology(np.array([0, 5, edges - 3, edges]), np.asarray(indices))
    assert incoming(topology, np.array([2])).indices.tolist() == [2, 1, 2]
    assert set(incoming(topology, np.array([2, 1]), 2).indices[:2]) <= {1, 2}


@pytest.mark.parametrize("option", ["sampler", "eval_fanout"])
def test_fanouts_must_match_the_depth(option):
    value = sg.sampling.Neighbor([5, 5]) if option == "sampler" else [5, 5]
    with pytest.raises(sg.ScaleGNNError, match="2 fan-outs, and the model has 3 layers"):
        sg.Trainer(GraphSAGE(20, 8, 3, 4), awkward(), **{option: value})


@pytest.mark.parametrize("fanout", [[], [0], [-2], [1.5], "a,b", 10])
def test_nonsense_fanouts_are_refused(fanout):
    with pytest.raises(sg.ScaleGNNError, match="Fan-outs are"):
        sg.sampling.Neighbor(fanout)
