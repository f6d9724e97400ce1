"""These download sentence-transformers/all-MiniLM-L6-v2, of 90 MB."""

import json
import os
import shutil

import numpy as np
import pandas as pd
import pytest

import scalegnn as sg
from scalegnn.datasets.reencoding import encoded_like
from scalegnn.datasets.tables import text_models
from scalegnn.public_graph import data_of

pytestmark = pytest.mark.skipif(
    not os.environ.get("SCALEGNN_TEST_TEXT_ENCODER"),
    reason="needs the extra text-encoder and the hub: set SCALEGNN_TEST_TEXT_ENCODER (see docs/text.md)",
)

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
TEXTS = [
    "A whale dives.",
    "The comet has a long tail",
    None,
    "Tides",
    "an eagle, " * 400 + "a hawk",
    "Kites fly",
    "reef",
]


@pytest.fixture(scope="module")
def model():
    from sentence_transformers import SentenceTransformer

    return SentenceTransformer(MODEL, device="cpu")


@pytest.fixture
def folder(model, tmp_path):
    model.save(str(tmp_path / "model"), create_model_card=False)
    return tmp_path / "model"


def graph_of(**options):
    nodes = pd.DataFrame({"id": list("abcdefg"), "body": TEXTS})
    return sg.datasets.from_tables([("a", "b"), ("c", "new")], nodes, **{"text": "body", "quiet": True} | options)


def features(graph):
    return graph.to_pyg().x.numpy()


def edit(path, change):
    path.write_text(json.dumps(change(json.loads(path.read_text()))))


def test_an_interrupted_import_goes_on_and_gives_the_embeddings_of_the_model(model, monkeypatch):
    encode, seen, stop_at = type(model).encode, [], {"Kites fly"}
    expected = np.zeros((8, 384), np.float32)
    expected[[0, 1, 3, 4, 5, 6]] = model.encode([text for text in TEXTS if text])

    def watched(self, texts, **options):
        if stop_at & set(texts):
            raise KeyboardInterrupt
        seen.extend(text for text in texts if text in TEXTS)
        return encode(self, texts, **options)

    monkeypatch.setattr(type(model), "encode", watched)
    monkeypatch.setattr(text_models, "ROWS_AT_ONCE", 2)
    with pytest.raises(KeyboardInterrupt):
        graph_of(text_encoder=MODEL)
    stop_at.clear()
    np.testing.assert_allclose(features(graph_of(text_encoder=MODEL)), expected, atol=1e-5)
    assert seen == [text for text in TEXTS if text]  # each of them once


def test_a_model_may_move_but_not_change(folder, tmp_path):
    old = graph_of(text_encoder=folder)
    np.testing.assert_array_equal(features(graph_of(like=old, text=None)), features(old))

    moved = shutil.copytree(folder, tmp_path / "moved")
    translated = encoded_like(data_of(graph_of(text_encoder=moved)), data_of(old).encoding, "run")
    np.testing.assert_allclose(translated.features.read(np.arange(8)), features(old), atol=1e-5)

    edit(folder / "modules.json", lambda modules: modules[:2])  # it no longer normalises
    with pytest.raises(sg.ScaleGNNError, match="gives other embeddings"):
        graph_of(like=old)
    changed = graph_of(text_encoder=folder)
    assert np.linalg.norm(features(changed)[0]) > 2  # not the embeddings that were kept
    with pytest.raises(sg.ScaleGNNError, match="from another model"):
        encoded_like(data_of(changed), data_of(old).encoding, "run")

    shutil.rmtree(folder)
    with pytest.raises(sg.ScaleGNNError, match="is no folder"):
        graph_of(like=old)
    np.testing.assert_allclose(features(graph_of(like=old, text_encoder=moved)), features(old), atol=1e-5)


@pytest.mark.parametrize("file", ["modules.json", "config.json"])
def test_a_model_with_code_of_its_own_is_refused_and_the_code_does_not_run(file, folder, tmp_path):
    (folder / "custom.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w').close()\nclass Custom: ...\n")
    if file == "modules.json":
        edit(folder / file, lambda modules: [modules[0] | {"type": "custom.Custom"}, *modules[1:]])
    else:
        classes = {"AutoConfig": "custom.Custom", "AutoModel": "custom.Custom"}
        edit(folder / file, lambda config: config | {"model_type": "custom", "auto_map": classes})
    with pytest.raises(sg.ScaleGNNError, match="needs code of its own"):
        graph_of(text_encoder=folder)
    assert not (tmp_path / "ran").exists()


def test_a_folder_that_holds_no_model(tmp_path):
    with pytest.raises(sg.ScaleGNNError, match="Cannot load the text encoder"):
        graph_of(text_encoder=tmp_path)
