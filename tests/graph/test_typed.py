"""Typed graphs in memory and stored."""

import json
import pickle

import numpy as np
import pytest
import torch
from torch_geometric.data import Data

import scalegnn as sg
from scalegnn.errors import DataError, OptionError, ScaleGNNWarning
from scalegnn.graph import arrays, relations, typed
from scalegnn.graph.relations import reverse_of
from scalegnn.graph.schema import Schema
from scalegnn.graph.sets import Section
from scalegnn.graph.stored import graph_writer
from scalegnn.public_graph import data_of
from tests.graph.typed_data import CITES, OWNS, RATES, TAGS, WRITES, assert_same, edge_rows, with_everything
from tests.graphs import awkward


@pytest.fixture(autouse=True)
def _small_chunks(monkeypatch):
    monkeypatch.setattr(relations, "_CHUNK_EDGES", 37)
    monkeypatch.setattr("scalegnn.graph.edges._CHUNK_EDGES", 37)
    monkeypatch.setattr(typed, "_CHUNK_EDGES", 37)


def stored(data, folder, **options):
    sg.load(data, **options).save(folder)
    return sg.load(folder)


def test_counts_by_type(tmp_path):
    data = with_everything()
    for graph in (sg.load(data), stored(data, tmp_path / "graph")):
        assert graph.metadata() == (graph.node_types, graph.edge_types) == data.metadata()
        assert (graph.target, graph.num_classes, graph.num_features) == ("paper", 3, 8)
        assert (graph.num_nodes, graph.num_edges) == (data.num_nodes, data.num_edges)
        assert graph.num_nodes_dict == {name: data[name].num_nodes for name in data.node_types}
        assert graph.num_edges_dict == {name: data[name].num_edges for name in data.edge_types}
        assert graph.num_features_dict == data.num_node_features
        assert graph.num_edge_features_dict == data.num_edge_features
        assert graph.node_ids.tolist() == list(range(90))
        assert graph.node_ids_of("tag").tolist() == graph.index_of([0, 1, 2], node_type="tag").tolist()
        with pytest.raises(DataError, match="out of range"):
            graph.index_of([3], node_type="tag")
        with pytest.raises(OptionError, match="Did you mean 'author'"):
            graph.node_ids_of("authors")
        assert "('author', 'writes', 'paper'): 300" in repr(graph)
        assert "venue é: 6 nodes, no features" in graph._repr_html_()
        assert_same(graph.to_pyg(), data)


def test_a_plain_graph_has_no_types():
    graph = sg.load(awkward())
    assert (graph.target, graph.node_types, graph.num_edges_dict, graph.num_features_dict) == (None, [], {}, {})
    with pytest.raises(OptionError, match="no `target`"):
        sg.load(awkward(), target="paper")
    with pytest.raises(OptionError, match="Leave out `node_type`"):
        graph.index_of([0], node_type="paper")


@pytest.mark.parametrize("source", ["HeteroData", "Graph", "folder"])
def test_another_target(source, tmp_path):
    data = with_everything()
    stored(data, tmp_path / "graph")
    given = {"HeteroData": data, "Graph": sg.load(data), "folder": tmp_path / "graph"}[source]
    graph = sg.load(given, target="author")
    assert (graph.target, graph.task, len(graph.splits["train"])) == ("author", "regression", 24)
    assert_same(graph.to_pyg(), data)
    assert data_of(graph).contents() == data_of(sg.load(data, target="author")).contents()
    if source == "folder":
        assert data_of(graph).stored is not None
        assert sg.load(**data_of(graph).origin).target == "author"
    with pytest.raises(OptionError, match="Unknown node type 'book'"):
        sg.load(given, target="book")


def test_several_labelled_types_need_a_target():
    data = with_everything()
    data["author"].train_mask = torch.arange(40) < 9
    with pytest.raises(OptionError, match="labels for author and paper"):
        sg.load(data)
    assert len(sg.load(data, target="author").splits["train"]) == 9
    assert sg.load(data, target="paper", split={"train": [4, 5]}).splits["train"].tolist() == [4, 5]


@pytest.mark.parametrize(
    ("key", "name", "value", "message"),
    [
        (WRITES, "edge_index", torch.tensor([[40], [0]]), "type 'author': node id 40"),
        (TAGS, "edge_index", torch.zeros(3, 4, dtype=torch.long), "tags.*shape"),
        (("paper", "in", "book"), "edge_index", torch.tensor([[0], [0]]), "no node type 'book'"),
        (("paper", "near", "paper"), "edge_weight", torch.ones(2), "near.*has no edge_index"),
        ("author", "x", torch.full((40, 2), torch.nan), r"'author'\].x: node 0"),
        ("paper", "y", torch.zeros(7, dtype=torch.long), r"'paper'\].y: there are 7 labels"),
    ],
)
@pytest.mark.filterwarnings("ignore:The edge_attr is left out")
def test_a_mistake_names_its_type(key, name, value, message):
    data = with_everything()
    data[key][name] = value
    with pytest.raises(DataError, match=message):
        sg.load(data)


def test_what_is_ignored_is_named():
    data = with_everything()
    data["author"].y, data[CITES].time = torch.zeros(5), torch.arange(200)
    with pytest.warns(ScaleGNNWarning) as caught:
        sg.load(data)
    assert "of 'author' are left out" in str(caught[0].message)
    assert "'cites', 'paper')].time is ignored" in str(caught[1].message)


@pytest.mark.parametrize("format", ["fp16", "int8", "sparse"])
def test_feature_format_applies_to_every_type(format, tmp_path):
    data = with_everything()
    data["tag"].x = torch.tensor([2049, 1, 0])  # which fp16 and int8 round
    in_memory = sg.load(data, feature_format=format)
    sg.load(data).save(tmp_path / "fp32")
    for graph in (in_memory, sg.load(tmp_path / "fp32", feature_format=format), stored(in_memory, tmp_path / "graph")):
        formats = [nodes.features.format for nodes in data_of(graph).node_sets.values()]
        assert formats == [format] * 3 + ["fp32"] * 2
        assert data_of(graph).contents() == data_of(in_memory).contents()
        torch.testing.assert_close(graph.to_pyg()["author"].x, data["author"].x, rtol=0, atol=0.5)
        assert graph.to_pyg()["tag"].x.tolist() == [2049, 1, 0]


def _move_an_edge_to_another_relation(data):
    other = ("tag", "marks", "paper")
    data[other].edge_index, data[TAGS].edge_index = data[TAGS].edge_index[:, 29:], data[TAGS].edge_index[:, :29]


@pytest.mark.parametrize(
    ("change", "seen_by"),
    [
        (lambda data: data["author"].x[3].add_(1), "fingerprint"),
        (lambda data: data[CITES].edge_weight[3].add_(1), "fingerprint"),
        (lambda data: data.rename("tag", "word"), "fingerprint"),
        (_move_an_edge_to_another_relation, "fingerprint"),
        (lambda data: data[RATES].edge_attr[3].add_(1), "extra_fingerprint"),
        (lambda data: data["tag"].x[1].sub_(1), "extra_fingerprint"),
        (lambda data: data["author"].y[3].add_(1), "contents"),
    ],
)
def test_every_part_is_hashed_alike_in_memory_and_stored(change, seen_by, tmp_path):
    def hashes(graph):
        return {name: getattr(data_of(graph), name)() for name in ("fingerprint", "extra_fingerprint", "contents")}

    change(changed := with_everything())
    before, after = hashes(sg.load(with_everything())), hashes(sg.load(changed))
    assert before[seen_by] != after[seen_by]
    assert before["contents"] != after["contents"]
    assert hashes(stored(changed, tmp_path / "graph")) == after


def test_a_stored_graph_is_pickled_as_its_path_and_its_changes(tmp_path):
    data = with_everything(papers=9000)
    graph = data_of(stored(data, tmp_path / "graph"))
    graph = graph.with_node_set("author", data_of(sg.load(data, target="author")).nodes)
    assert len(content := pickle.dumps(graph)) < 5000
    assert pickle.loads(content).contents() == graph.contents()
    assert not graph.is_as_stored()
    assert_same(pickle.loads(pickle.dumps(sg.load(data))).to_pyg(), data)


def rewrite(folder, change):
    """As a faulty writer would have it, with the right checksums."""
    manifest = json.loads((folder / "manifest.json").read_text())
    entries = manifest["edge_sets"]["edges"]
    found = {name: np.fromfile(folder / entries[name]["file"], entries[name]["dtype"]) for name in ("types", "indices")}
    change(manifest, **found)
    for name, array in found.items():
        array.tofile(folder / entries[name]["file"])
        entries[name]["xxh3_64"] = arrays.checksums(array)
    (folder / "manifest.json").write_text(json.dumps(manifest))


def _swap_two_relations_in_a_row(manifest, types, indices):
    edge = np.flatnonzero((types[:-1] == 0) & (types[1:] == 1))[0]
    for array in (types, indices):
        array[edge : edge + 2] = array[edge : edge + 2][::-1].copy()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda manifest, types, indices: types.put(5, 200), "edge 5 does not belong"),
        (lambda manifest, types, indices: indices.put(np.argmax(types == 0), 0), "does not belong"),
        (lambda manifest, types, indices: types.put(np.argmax(types == 4), 2), "does not belong"),
        (_swap_two_relations_in_a_row, "does not belong"),
        (lambda manifest, **_: manifest["schema"]["relations"][1].update(edges=7), "other numbers of edges"),
        (lambda manifest, **_: manifest["schema"]["relations"][0].update(edges=7), "damaged"),
        (lambda manifest, **_: manifest["schema"]["relations"][0].update(source="book"), "damaged"),
        (lambda manifest, **_: manifest["schema"].update(target="author"), "does not belong"),
        (lambda manifest, **_: manifest["schema"]["node_types"].remove("tag"), "damaged"),
        (
            lambda manifest, **_: manifest["node_sets"]["author"].update(
                splits=manifest["node_sets"]["paper"]["splits"]
            ),
            "out of range",
        ),
        (lambda manifest, **_: manifest.pop("schema"), "damaged"),
    ],
)
def test_a_faulty_graph_is_refused_before_any_kernel(change, message, tmp_path):
    sg.load(with_everything()).save(tmp_path / "graph")
    rewrite(tmp_path / "graph", change)
    with pytest.raises(DataError, match=message):
        data_of(sg.load(tmp_path / "graph")).verify()


def test_a_flipped_bit_in_any_file_is_found(tmp_path):
    sg.load(with_everything()).save(tmp_path / "graph")
    files = [path for path in (tmp_path / "graph").glob("*.bin") if path.stat().st_size]
    assert len(files) == 15
    for path in files:
        path.write_bytes(bytes([(content := path.read_bytes())[0] ^ 1]) + content[1:])
        with pytest.raises(DataError, match=path.name):
            data_of(sg.load(tmp_path / "graph")).verify()
        path.write_bytes(content)
    sg.load(with_everything(seed=1)).save(tmp_path / "graph")  # every file is known as the graph's own


@pytest.mark.parametrize("direction", ["keep", "merge"])
def test_relations_written_out_of_core(direction, tmp_path):
    data = with_everything()
    given = [WRITES, CITES, TAGS, OWNS]
    schema = Schema(
        counts=data.num_nodes_dict | {name: len(x) for name, x in data.x_dict.items()},
        relations=(*given, *map(reverse_of, given)),
        target="paper",
        weighted=frozenset([CITES, reverse_of(CITES)]),
    )
    with graph_writer(tmp_path / "graph", "graph") as writer:
        with writer.relations(schema) as sorters:
            for relation in reversed(given):
                edges = {key: value.numpy() for key, value in data[relation].items()}
                width = data[relation].num_edge_features
                with sorters.edges(relation, direction, with_reverse=True, num_features=width) as sorter:
                    sorter.add(*edges["edge_index"], edges.get("edge_weight"), "edges", edges.get("edge_attr"))
        writer.finish(None, [])
    found = sg.load(tmp_path / "graph").to_pyg()
    for relation in given:
        expected = edge_rows(data[relation])
        if direction == "merge":
            groups = {row[:2]: [one[2:] for one in expected if one[:2] == row[:2]] for row in expected}
            merge = {CITES: max, WRITES: lambda rows: np.mean(rows, axis=0).tolist()}.get(relation, lambda rows: ())
            assert len(groups) < len(expected) or not expected
            expected = [(*pair, *merge(rows)) for pair, rows in groups.items()]
        backwards = sorted((b, a, *rest) for a, b, *rest in edge_rows(found[reverse_of(relation)]))
        for rows in (edge_rows(found[relation]), backwards):
            assert [np.hstack(row).tolist() for row in rows] == [pytest.approx(np.hstack(row)) for row in expected]


@pytest.mark.parametrize("relations", [5, 300])
def test_edge_types_of_a_data_are_stored(relations, tmp_path):
    data = awkward()
    without = data_of(sg.load(data))
    data.edge_type = (data.edge_index[0] * 7 + data.edge_index[1]) % relations
    by_parts = sg.sampling.reorder(sg.load(data), tmp_path / "parts", parts=4)
    for graph in (sg.load(data), stored(data, tmp_path / "graph"), by_parts, sg.load(tmp_path / "parts")):
        found = graph.to_pyg()
        assert torch.equal(found.edge_type, (found.edge_index[0] * 7 + found.edge_index[1]) % relations)
    graph = data_of(sg.load(tmp_path / "graph"))
    assert graph.stored.manifest["version"] == 2
    assert graph.fingerprint() == without.fingerprint()  # as in a run that was saved before types were read
    assert graph.extra_fingerprint() == data_of(sg.load(data)).extra_fingerprint() != without.extra_fingerprint()


def test_what_needs_one_type_is_refused(tmp_path):
    graph = sg.load(with_everything())
    with pytest.raises(OptionError, match="cannot be stored in parts"):
        sg.sampling.reorder(graph, tmp_path / "parts", parts=4)
    with pytest.raises(DataError, match="to_pyg"):
        graph.to_pyg_stores()


def test_sections_are_kept(tmp_path):
    graph = data_of(sg.load(Data(x=torch.eye(3), edge_index=torch.tensor([[0], [1]]))))
    plain = graph.contents()
    graph.edges.sections["held_out"] = Section({"k": 2}, {"pairs": np.array([[0, 2], [1, 2]])})
    graph.save(tmp_path / "graph")
    found = pickle.loads(pickle.dumps(data_of(sg.load(tmp_path / "graph"))))
    assert found.edges.sections["held_out"].arrays["pairs"].tolist() == [[0, 2], [1, 2]]
    assert found.contents() == graph.contents() != plain
    assert found.stored.manifest["version"] == 2
