"""Features in a file of their own, or in one cell."""

import numpy as np
import pandas as pd
import pytest
import scipy.sparse

from scalegnn.errors import DataError
from tests.tables.frames import imported

EDGES, NODES = "from,to\n7,5\n5,9\n", "id,y\n7,p\n5,q\n9,p\n"
X = np.array([[0.5, 0, 3], [1, 2.25, 0], [0, 0, -4]], np.float32)
FRAME = pd.DataFrame(X, columns=["a", "b", "c"], index=[7, 5, 9])
SHUFFLED = FRAME.iloc[[2, 0, 1]]
WRITERS = {
    "savetxt.csv": lambda f: np.savetxt(f, X, delimiter=","),
    "savetxt.txt": lambda f: np.savetxt(f, X),
    "unnamed.csv": lambda f: pd.DataFrame(X).to_csv(f, index=False),
    "unnamed with an index.csv": lambda f: pd.DataFrame(X).to_csv(f),
    "named.csv.gz": lambda f: FRAME.to_csv(f, index=False),
    "id.csv": lambda f: SHUFFLED.to_csv(f, index_label="id"),
    "node.tsv": lambda f: SHUFFLED.to_csv(f, index_label="node", sep="\t"),
    "no header.csv": lambda f: SHUFFLED.to_csv(f, header=False),
    "european.csv": lambda f: SHUFFLED.to_csv(f, index_label="id", sep=";", decimal=","),
    "row numbers.csv": lambda f: SHUFFLED.reset_index(names="user").to_csv(f),
    "more rows.csv": lambda f: SHUFFLED.reindex([9, 1, 7, 5]).to_csv(f, index_label="id"),
    "vectors.parquet": lambda f: pd.DataFrame({"id": [9, 7, 5], "x": list(SHUFFLED.to_numpy())}).to_parquet(f),
    "csr.npz": lambda f: scipy.sparse.save_npz(f, scipy.sparse.csr_matrix(X)),
    "coo.npz": lambda f: scipy.sparse.save_npz(f, scipy.sparse.coo_matrix(X)),
    "savez.npz": lambda f: np.savez(f, x=X),
}


@pytest.mark.parametrize("name", WRITERS)
def test_each_node_gets_its_row(tmp_path, name):
    WRITERS[name](tmp_path / name)
    graph = imported(tmp_path, EDGES, NODES, label="y", features=str(tmp_path / name))
    assert (graph.node_ids.tolist(), graph.to_pyg().x.tolist()) == (["7", "5", "9"], X.tolist())


@pytest.mark.parametrize(("name", "edges", "ids"), [("no header.csv", EDGES, "975"), ("savetxt.csv", "0,2\n", "012")])
def test_without_a_table_of_nodes_the_rows_are_the_nodes(tmp_path, name, edges, ids):
    WRITERS[name](tmp_path / name)
    graph = imported(tmp_path, edges, features=tmp_path / name)
    assert list(map(str, graph.node_ids.tolist())) == list(ids)
    assert graph.to_pyg().x.tolist() == (X if ids == "012" else SHUFFLED.to_numpy()).tolist()


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("id,a\n7,1\n5,2\n", "lacks 1 of the nodes, such as '9'"),
        ("id,a\n7,1\n5,2\n7,3\n", "also on line 2"),
        ("id,a\n7,1\n5,\n9,3\n", "line 3, column 'a': a feature is missing"),
        ("id,a\n7,u\n5,v\n9,u\n", "column 'a' holds neither numbers nor"),
        ("a,b\n0.5,1\n1.5,2\n", "2 rows, and there are 3 nodes"),
        (",a\n9,0.5\n7,1\n5,2\n", "could hold ids, or only number the rows"),
    ],
)
def test_a_table_that_does_not_fit_the_nodes(tmp_path, content, message):
    (tmp_path / "x.csv").write_text(content)
    with pytest.raises(DataError, match=message):
        imported(tmp_path, EDGES, NODES, features=tmp_path / "x.csv")


def test_a_npz_that_is_no_matrix(tmp_path):
    np.savez(tmp_path / "two.npz", x=X, y=X)
    np.savez(tmp_path / "bad.npz", format="csr", shape=[3, 3], data=[1.0], indices=[8], indptr=[0, 1, 1, 1])
    for name, message in {"two.npz": "one matrix of features, and has: x, y", "bad.npz": "not a readable"}.items():
        with pytest.raises(DataError, match=message):
            imported(tmp_path, EDGES, NODES, features=tmp_path / name)


@pytest.mark.parametrize(("separator", "quote"), [("\t", ""), (",", '"')])
def test_one_cell_of_numbers_with_commas(tmp_path, separator, quote):
    x = np.random.default_rng(0).integers(2, size=(3, 1700))
    cells = [quote + ",".join(map(str, row)) + quote for row in x]
    rows = [("node_id", "feature", "label"), *zip("759", cells, "010", strict=True)]
    graph = imported(tmp_path, EDGES, "".join(separator.join(row) + "\n" for row in rows), label="label")
    assert graph.to_pyg().x.tolist() == x.tolist()
