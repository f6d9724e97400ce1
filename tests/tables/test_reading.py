import bz2
import csv
import gzip
import io
import random
import zipfile

import networkx as nx
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import scipy.io
import scipy.sparse
from hypothesis import given
from hypothesis import strategies as st

import scalegnn as sg
from scalegnn.datasets.tables import limits, text
from scalegnn.errors import DataError
from scalegnn.kernels.fields import split_fields
from scalegnn.kernels.interning import Interner, hashes_of
from tests.tables.frames import FUZZ_ROUNDS, imported, named_edges

EDGES = "source,target,weight\nZoë,b-2,1.5\nb-2,c 3,2\nc 3,Zoë,1250.25\n"
EXPECTED = [("Zoë", "b-2", 1.5), ("b-2", "c 3", 2.0), ("c 3", "Zoë", 1250.25)]


def zipped(content):
    with zipfile.ZipFile(buffer := io.BytesIO(), "w") as archive:
        archive.writestr("edges.csv", content)
    return buffer.getvalue()


@given(st.lists(st.lists(st.text('ab,";\n é#', min_size=1), min_size=1, max_size=4), max_size=6))
def test_fields_are_those_that_pythons_csv_wrote(rows):
    csv.writer(written := io.StringIO(), quoting=csv.QUOTE_ALL).writerows(rows)
    found = split_fields(written.getvalue().encode(), ord(","))
    cells = [found.text[a:b].tobytes().decode() for a, b in zip(found.offsets, found.offsets[1:], strict=False)]
    assert [cells[a:b] for a, b in zip(found.firsts, found.firsts[1:], strict=False)] == rows


@given(st.lists(st.lists(st.binary(max_size=20), max_size=900), max_size=3))
def test_texts_are_numbered_as_a_dict_would(chunks):
    interner, expected = Interner(), {}
    for texts in [*chunks, [b"%d" % k for k in range(2000)], *chunks]:
        offsets = np.cumsum([0, *map(len, texts)])
        numbers, _ = interner.add(hashes_of(np.frombuffer(b"".join(texts), np.uint8), offsets))
        assert numbers.tolist() == [expected.setdefault(one, len(expected)) for one in texts]


VARIANTS = {
    "tabs": EDGES.replace(",", "\t"),
    "pipes": EDGES.replace(",", "|"),
    "decimal commas": EDGES.replace(",", ";").replace(".", ","),
    "thousands": EDGES.replace("1250.25", '"1,250.25"'),
    "both": EDGES.replace(",", ";").replace(".", ",").replace("1250", "1.250"),
    "declared": "sep=;\n" + EDGES.replace(",", ";"),
    "crlf": EDGES.replace("\n", "\r\n"),
    "cr": EDGES.replace("\n", "\r"),
    "blank": "\n" + EDGES.replace("\n", "\n\n,,\n").rstrip(),
    "titles": 'Our "graph", v2\n"Made" on Monday,,\n\n' + EDGES,
    "comments": '# a note, with a " in it\n' + EDGES.replace("\nb-2", "\n# another\n#third\nb-2"),
    "spaces": EDGES.replace(",", " ,  "),
    "quoted": EDGES.replace("c 3", ' "c 3" '),
    "case": EDGES.replace("source,target,weight", "SOURCE,Target, Weight "),
    "trailing": EDGES.replace("\n", ",\n"),
    "index": "".join(f"{k or ''},{line}\n" for k, line in enumerate(EDGES.splitlines())),
    "joined": EDGES.replace("\nb-2", "\nsource,target,weight\nb-2"),
    "blanks": "% note\n" + EDGES.replace("c 3", '"c 3"').replace(",", " \t "),
    **{name: EDGES.encode(name) for name in ("utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "cp1252")},
    **{pack.__module__: pack(EDGES.encode()) for pack in (gzip.compress, bz2.compress, zipped)},
    "zstd": pa.compress(EDGES.encode(), "zstd", asbytes=True),
}


@pytest.mark.parametrize("name", VARIANTS)
def test_files_as_people_save_them(name, tmp_path):
    assert named_edges(imported(tmp_path, VARIANTS[name], weight="weight", directed=True)) == EXPECTED


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "cp1252"])
def test_ids_that_look_like_no_language_keep_their_letters(tmp_path, encoding):
    graph = imported(tmp_path, "from,to\né,è\nà,ü\n".encode(encoding), directed=True)
    assert named_edges(graph) == [("à", "ü"), ("é", "è")]


def test_rows_and_characters_that_straddle_blocks(tmp_path, monkeypatch):
    monkeypatch.setattr(text, "_BLOCK_BYTES", 101)
    rows = [(f"n{k}", f"é\n{k}" if k > 20 else f"m{k}") for k in range(200)]
    csv.writer(written := io.StringIO()).writerows([("from", "to"), *rows])
    for encoding in ("utf-8", "utf-16", "cp1252"):
        assert named_edges(imported(tmp_path, written.getvalue().encode(encoding), directed=True)) == sorted(rows)
    with pytest.raises(DataError, match="line 381, column 2"):
        imported(tmp_path, written.getvalue() + "x\n")


@pytest.mark.parametrize(
    ("content", "nodes", "count"),
    [
        ("1,2\n2,3\n", None, 2),
        ("a,b\n1,2\n2,3\n", None, 2),
        ("#From\tTo\n1\t2\n", None, 1),
        ("ann,bob\nbob,cy\n", None, 2),
        ("u1,p1\nu2,p2\n", None, 2),
        ("user,product\nu1,p1\nu2,p2\n", None, 2),
        ("ann,bob\ncy,di\n", "id\nann\nbob\ncy\ndi\n", 2),
        ("who,whom\ncy,di\n", "id\nann\nbob\ncy\ndi\n", 1),
        ("#a,#b\n#b,#c\n", None, 2),
        ("the,cat\ncat,sat\nstart,end\nend,the\n", None, 4),
        ("protein1,protein2\ntp53,brca1\n", None, 1),
        ("0,1\nann,bob\n", None, 1),
        ("0,1\n5,6\n", None, 2),
        ("n1,n2\nn3,n4\n", None, 2),
        ("from,to\n----,--\na,b\n", None, 1),
        ("from,to\n1,2.0\n2,1.0\n", "zip,state\n1,NY\n2,ID\n", 2),
    ],
)
def test_a_header_or_none(tmp_path, content, nodes, count):
    graph = imported(tmp_path, content, nodes, directed=True, unknown="error")
    assert graph.num_edges == count


def test_later_parts_follow_the_first(tmp_path):
    for k, content in enumerate(["user,item\n1,2\n", "user,item\n", "item,user\n4,3\n", "ann,bob\n"]):
        (tmp_path / f"part-{k}.csv").write_text(content)
    graph = sg.datasets.from_tables(f"{tmp_path}/*.csv", directed=True)
    assert named_edges(graph) == [("1", "2"), ("3", "4"), ("ann", "bob")]


def test_an_index_of_pandas_holds_the_ids_of_nodes_and_not_of_edges(tmp_path):
    nodes = pd.DataFrame({"age": [3, 1, 2]}, index=pd.Index([1, 2, 7], name="node"))
    edges = pd.DataFrame({"a": [1], "b": [2]}, index=pd.Index([7], name="edge"))
    nodes.to_parquet(tmp_path / "n.parquet")
    nodes.rename_axis(None).to_csv(tmp_path / "n.csv")
    for source in (nodes, tmp_path / "n.parquet", tmp_path / "n.csv"):
        graph = sg.datasets.from_tables(edges, source, directed=True)
        assert (list(map(int, graph.node_ids)), named_edges(graph)) == ([1, 2, 7], [(1, 2)])
    with pytest.raises(DataError, match="transpose"):
        sg.datasets.from_tables(np.arange(10).reshape(2, 5))


@pytest.mark.parametrize(
    ("content", "options", "message"),
    [
        ("ann,bob\ncy,di\n", {}, "line 1, column 1.*--header"),
        ('from,to,w\na,b,"1,250"\n', {"weight": "w"}, "line 2, column 'w'.*--decimal"),
        ("from,to,w\na,b,1\n\nb,c,heavy\n", {"weight": "w"}, "line 4, column 'w': 'heavy'"),
        ("from,to,w\na,b,\n", {"weight": "w"}, "line 2, column 'w'.*no weight"),
        ("from,to\na,b\nb,\n", {}, "line 3, column 'to'.*missing"),
        ("from,to\na,b\nb,c,d\n", {}, "line 3, column 3"),
        ('from,to\na,b\n"b,c\nd,e\n', {}, "line 3.*not closed"),
        ('from,to\na,b\nb,"c"x\n', {}, "line 3, column 2.*quote"),
        ("id,source,target\n1,a,b\n", {}, "--src and --dst"),
        ("from,to\na,b\n", {"weight": "cost"}, "Unknown column 'cost'"),
        ("from,to\néé,b\n".encode() + b"\xe9,c\n", {}, "line 3 is not utf-8"),
        (gzip.compress(EDGES.encode(), mtime=0)[:-9], {}, "cut short"),
        (b"\x80\x04\x95\x00\x01pickle", {}, "not text"),
        ("", {}, "empty"),
        ("%%MatrixMarket matrix coordinate pattern general\n3 3 2\n1 2\n", {}, "declares 2 entries"),
        ("%%MatrixMarket matrix coordinate pattern general\n3 3 1\n1 4\n", {}, "line 3.*from 1 to 3"),
        ("%%MatrixMarket matrix coordinate pattern general\n2 3 1\n1 2\n", {}, "square"),
        ("%%MatrixMarket matrix coordinate pattern general\n99999999999 99999999999 1\n1 2\n", {}, "limit"),
    ],
)
def test_what_is_ambiguous_or_wrong_is_named(tmp_path, content, options, message):
    with pytest.raises(sg.ScaleGNNError, match=rf"(?s)edges\.csv.*{message}"):
        imported(tmp_path, content, **options)
    assert not list(tmp_path.glob("*graph*"))


def test_limits(tmp_path, monkeypatch):
    for name, value in {"LINE_BYTES": 1000, "COLUMNS": 5, "CATEGORIES": 2, "UNPACKED_FREE_BYTES": 1000}.items():
        monkeypatch.setattr(limits, name, value)
    for edges, nodes, options in [
        ("1,2\n" + "3" * 2000, None, {}),
        ("1,2,3,4,5,6\n", None, {}),
        (gzip.compress(b"1,2\n" * 100_000), None, {}),
        ("1,2\n", "id,c\n1,a\n2,b\n3,c\n", {"features": "c"}),
        ("1,2\n", "id,c\n1,a\n2,b\n3,c\n", {"label": "c"}),
    ]:
        with pytest.raises(sg.ScaleGNNError, match="limit"):
            imported(tmp_path, edges, nodes, **options)


def test_parts_frames_matrices_and_networks(tmp_path):
    frame = pd.DataFrame({"from": [10, 5, 2**62], "to": [5, 7, 10], "w": [1.0, 2.0, 3.0]})
    expected, folder = sorted(zip(*(frame[name].tolist() for name in frame), strict=True)), tmp_path / "parts"
    folder.mkdir()
    pq.write_table(pa.table(frame[:1]), folder / "part-0.parquet")
    pq.write_table(pa.table(frame[1:][["w", "to", "from"]]), folder / "part-1.parquet")
    (folder / "_SUCCESS").touch()
    network = nx.from_pandas_edgelist(frame.astype(object), "from", "to", "w", nx.DiGraph)
    for source in (frame, pl.from_pandas(frame).lazy(), pa.table(frame), folder, f"{folder}/part-*", network):
        assert named_edges(sg.datasets.from_tables(source, weight="w", directed=True, quiet=True)) == expected
    assert sg.load(folder).num_edges == 6

    matrix = scipy.sparse.random(30, 30, 0.05, format="csr", random_state=0).astype(np.float32).astype(float)
    entries = sorted(zip(*(part.tolist() for part in scipy.sparse.find(matrix)), strict=True))
    assert named_edges(graph := sg.load(matrix, directed=True)) == entries
    scipy.io.mmwrite(tmp_path / "m.mtx", matrix)
    assert named_edges(sg.load(tmp_path / "m.mtx", directed=True)) == [(a + 1, b + 1, w) for a, b, w in entries]
    assert graph.num_nodes == 30
    club = sg.datasets.from_tables(nx.karate_club_graph(), label="club", quiet=True)
    assert (club.num_edges, club.class_names) == (156, ("Mr. Hi", "Officer"))


@pytest.mark.parametrize(
    ("path", "nodes", "edges"),
    [
        ("com-dblp/dblp.csv.gz", 317_080, 2_099_732),
        ("matrix-market/polbooks.mtx", 105, 882),
        ("matrix-market/netscience.mtx", 1589, 5484),
    ],
)
def test_real_files_need_no_option(real_data, path, nodes, edges):
    graph = sg.load(real_data / path)
    assert (graph.num_nodes, graph.num_edges, graph.num_features) == (nodes, edges, 6)


def mutated(content, draw):
    data = bytearray(content)
    for _ in range(draw.randint(1, 4)):
        at = draw.randrange(len(data) + 1)
        piece = draw.choice([b'"', b",", b"\n", b"\r", b";", b"-", b"9" * 20, b"#", b"[", b"e", b"", draw.randbytes(2)])
        data[at : at + draw.choice([0, 1, 1, 5, 200])] = piece
    return bytes(data)


def test_fuzzed_tables_give_a_graph_or_our_error(tmp_path):
    nodes = b'id,y,n,c,v,t,split\na,p,1.5,x,"[1,2]",k|l,train\nb,q,,y,"[3,4]",k,valid\nc,p,2,x,"[5,6]",,train\n'
    edges = b"from,to,w\na,b,1\nb,c,2.5\n"
    pq.write_table(pa.table({"from": ["a"], "to": ["b"], "w": [1.0]}), parquet := io.BytesIO())
    matrix = b"%%MatrixMarket matrix coordinate real general\n3 3 2\n1 2 .5\n3 1 2\n"
    draw, outcomes = random.Random(0), set()
    for _ in range(FUZZ_ROUNDS):
        for tables, options in [
            ((edges, mutated(nodes, draw)), {"label": draw.choice("ynvt")}),
            (
                (mutated(draw.choice([edges, gzip.compress(edges, mtime=0), parquet.getvalue()]), draw), nodes),
                {"weight": "w"},
            ),
            ((mutated(matrix, draw),), {}),
        ]:
            try:
                imported(tmp_path, *tables, **options).to_pyg()
                outcomes.add("read")
            except sg.ScaleGNNError:
                outcomes.add("refused")
    assert outcomes == {"read", "refused"}
