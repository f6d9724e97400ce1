"""Asking for nodes by the user's own ids."""

import uuid
import warnings

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import torch

import scalegnn as sg
from tests.graphs import learnable, sage_trainer

NODES = 40


def trainer_with_ids(ids):
    data = learnable(NODES)
    nodes = {"id": ids, "x": data.x.tolist(), "kind": data.y.tolist()}
    edges = [(ids[a], ids[b]) for a, b in data.edge_index.T.tolist()]
    return sage_trainer(sg.datasets.from_tables(edges, nodes, label="kind", quiet=True))


@pytest.fixture
def from_one():
    return trainer_with_ids(list(range(1, NODES + 1)))


@pytest.fixture(autouse=True)
def _no_unexpected_warnings():
    with warnings.catch_warnings():
        warnings.simplefilter("error", sg.ScaleGNNWarning)
        yield


def test_ids_of_any_type_give_their_nodes(from_one):
    expected = from_one.predict()[[8, 4, 8]]
    ids = [9, 5, 9]
    forms = [ids, tuple(ids), iter(ids), np.array(ids), torch.tensor(ids), pd.Series(ids), pa.array(ids)]
    forms += [list(map(str, ids)), list(torch.tensor(ids)), pd.Series(ids, dtype=float), [b"9", np.int8(5), "9"]]
    for form in forms:
        torch.testing.assert_close(from_one.predict(ids=form), expected)
    torch.testing.assert_close(from_one.predict(ids=9), expected[:1])
    assert from_one.predict(ids=[]).shape == (0, 4)


def test_embed_and_write_predictions_take_ids(from_one, tmp_path):
    torch.testing.assert_close(from_one.embed(ids=[9, 5]), from_one.embed()[[8, 4]])
    from_one.write_predictions(tmp_path / "some.csv", ids=[9, 5])
    table = pd.read_csv(tmp_path / "some.csv")
    assert table["id"].tolist() == [9, 5]
    assert np.allclose(table.iloc[:, 2:], from_one.predict()[[8, 4]].softmax(1), atol=1e-6)


def test_an_integer_stays_a_row_with_a_warning(from_one):
    everyone = from_one.predict()
    with pytest.warns(sg.ScaleGNNWarning, match=r"takes 5 for a row.* the id 6\. .*`ids=\[5\]`"):
        torch.testing.assert_close(from_one.predict([5]), everyone[[5]])
    with pytest.warns(sg.ScaleGNNWarning, match="ids="):
        from_one.embed(np.array([5]))
    torch.testing.assert_close(from_one.predict(from_one.graph.index_of([5])), everyone[[4]])
    torch.testing.assert_close(from_one.predict(np.arange(NODES) < 2), everyone[:2])


def test_no_warning_where_a_row_cannot_be_taken_for_an_id():
    trainer_with_ids(list(range(NODES))).predict([5])
    ids = [uuid.UUID(int=k) for k in range(NODES)]
    trainer = trainer_with_ids(list(map(str, ids)))
    torch.testing.assert_close(trainer.predict(ids=ids[5:7]), trainer.predict([5, 6]))


def test_without_tables_a_nodes_id_is_its_row():
    trainer = sage_trainer(learnable(NODES))
    torch.testing.assert_close(trainer.predict(ids=[7, 3]), trainer.predict([7, 3]))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"ids": [5, 0]}, "has no node '0'"),
        ({"ids": [5.5]}, "has no node '5.5'"),
        ({"nodes": [NODES]}, "out of range.*`ids=`"),
        ({"nodes": [1], "ids": [1]}, "not both"),
    ],
)
def test_mistakes(from_one, arguments, message):
    with pytest.raises(sg.ScaleGNNError, match=message):
        from_one.predict(**arguments)
