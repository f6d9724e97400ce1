import random
import sys

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.feature_extraction.text import TfidfVectorizer

import scalegnn as sg
from scalegnn.datasets.reencoding import encoded_like
from scalegnn.datasets.tables import prose, tfidf
from scalegnn.public_graph import data_of
from tests.tables.frames import command, imported

TOPICS = {"sea": "whale tide reef sail", "sky": "cloud comet eagle kite"}


def papers(count=60, *, seed=0, rare_words=40):
    """A paper's topic shows only in its words."""
    draw, rows = random.Random(seed), []
    for k in range(count):
        topic = draw.choice(list(TOPICS))
        words = [*draw.choices(TOPICS[topic].split(), k=3), "The", *(f"w{draw.randrange(rare_words)}" for _ in "ab")]
        rows.append({"id": f"p{k}", "topic": topic, "year": 1990 + draw.randrange(30), "body": ", ".join(words) + "."})
    return pd.DataFrame(rows)


def graph_of(nodes, **options):
    edges = pd.DataFrame({"source": nodes["id"][:4].values, "target": nodes["id"][4:8].values})
    return sg.datasets.from_tables(edges, nodes, **{"label": "topic", "text": "body", "quiet": True} | options)


def rows_of(graph):
    return graph.features.read(np.arange(graph.num_nodes)).copy()


def features(graph):
    return rows_of(data_of(graph))


def words_of(graph):
    return data_of(graph).encoding["columns"][-1]["words"]


@pytest.mark.parametrize("chunk_bytes", [1, 200, 1 << 22])
def test_the_features_are_those_of_scikit_learn_after_the_other_columns(chunk_bytes, monkeypatch):
    monkeypatch.setattr(prose, "_BYTES_AT_ONCE", chunk_bytes)
    nodes = papers(30)
    nodes.loc[3, "body"] = None
    graph, oracle = graph_of(nodes), TfidfVectorizer()
    expected = oracle.fit_transform(nodes["body"].fillna("")).toarray()
    assert words_of(graph) == oracle.get_feature_names_out().tolist()
    assert data_of(graph).features.format == "sparse"
    np.testing.assert_allclose(features(graph)[:, 1:], expected, atol=1e-6)
    np.testing.assert_array_equal(features(graph)[:, :1], features(graph_of(nodes, text=None, features="year")))


def test_the_vocabulary_is_the_commonest_words_even_if_counting_had_to_forget_some(monkeypatch):
    nodes = papers(300, rare_words=5000)
    whole = graph_of(nodes, vocabulary=9)
    assert words_of(whole) == sorted(["the", *" ".join(TOPICS.values()).split()])
    monkeypatch.setattr(prose, "_BYTES_AT_ONCE", 100)
    monkeypatch.setattr(tfidf, "_MOST_COUNTED", 40)
    bounded = graph_of(nodes, vocabulary=9)
    assert words_of(bounded) == words_of(whole)
    np.testing.assert_allclose(features(bounded), features(whole), atol=0.02)
    roomy = data_of(graph_of(nodes)).encoding["columns"][-1]
    assert len(roomy["words"]) <= 40
    assert not roomy["has_every_word"]


def test_words_of_other_scripts_lists_of_texts_and_unknown_endpoints():
    nodes = pd.DataFrame({"id": ["a", "b", "c"], "body": [["Vitamin C", "ÉTÉ"], ["हिन्दी 图网络"], None]})
    graph = sg.datasets.from_tables([("a", "b"), ("c", "d")], nodes, text="body", quiet=True)
    found = [{words_of(graph)[k] for k in np.flatnonzero(row)} for row in features(graph)]
    assert found == [{"vitamin", "c", "été"}, {"हिन्दी", "图", "网", "络"}, set(), set()]


@pytest.mark.parametrize("format", ["fp32", "fp16", "int8"])
@pytest.mark.filterwarnings("ignore:int8 leaves")
def test_another_feature_format(format):
    graph = graph_of(papers(), feature_format=format)
    assert data_of(graph).features.format == format
    np.testing.assert_allclose(features(graph), features(graph_of(papers())), atol=0.01)


def test_the_summary_names_the_flag_for_prose_and_for_nothing_else(capsys):
    nodes = papers().rename(columns={"body": "the body"}).assign(code=[f"a-{k}-f" for k in range(60)])
    graph_of(nodes, text=None, quiet=False)
    (line,) = (line for line in capsys.readouterr().err.splitlines() if line.startswith("left out"))
    assert line.count("--text") == 1
    assert "which --text 'the body' makes features of" in line


@pytest.mark.parametrize(("vocabulary", "format"), [(8192, None), (12, None), (12, "fp32")])
def test_a_newer_graph_is_encoded_with_the_older_vocabulary(vocabulary, format):
    older, newer = papers(), papers(40, seed=1, rare_words=80)
    old = graph_of(older, vocabulary=vocabulary, feature_format=format)
    oracle = TfidfVectorizer(vocabulary=words_of(old)).fit(older["body"])
    alike = features(graph_of(newer, like=old, text=None))
    np.testing.assert_allclose(alike[:, 1:], oracle.transform(newer["body"]).toarray(), atol=1e-6)

    own = data_of(graph_of(newer, feature_format=format))
    translated = encoded_like(own, data_of(old).encoding, "run")
    np.testing.assert_allclose(rows_of(translated), alike, atol=1e-5)
    assert translated.fingerprint() != own.fingerprint()


@pytest.mark.filterwarnings("ignore:.*have no incoming edge")
def test_a_run_learns_from_text_and_predicts_on_newer_tables(tmp_path):
    newer = papers(40, seed=1, rare_words=80)
    papers(200).to_csv(tmp_path / "old.csv", index=False)
    newer.drop(columns="topic").to_csv(tmp_path / "new.csv", index=False)
    (tmp_path / "edges.csv").write_text("source,target\np0,p0\n")
    tables, run = ["import", "--edges", tmp_path / "edges.csv", "--text", "body", "--nodes"], tmp_path / "run"
    command(*tables, tmp_path / "old.csv", "--label", "topic", "--to", tmp_path / "old")
    command("train", tmp_path / "old", "--hidden", 16, "--layers", 2, "--epochs", 40, "--lr", 0.03, "--out", run)
    found = {}
    for name, flags in {"alike": ["--like", run], "own": []}.items():
        command(*tables, tmp_path / "new.csv", *flags, "--to", tmp_path / name)
        command("predict", run, "--graph", tmp_path / name, "--out", tmp_path / f"{name}.csv")
        found[name] = pd.read_csv(tmp_path / f"{name}.csv")
    assert (found["alike"]["prediction"] == newer["topic"]).mean() > 0.9
    pd.testing.assert_frame_equal(found["own"], found["alike"], atol=1e-4)

    command(*tables, tmp_path / "new.csv", "--vocabulary", 10, "--to", tmp_path / "cut")
    with pytest.raises(sg.ScaleGNNError, match=r"has another vocabulary for it\. Import its tables with --like RUN"):
        command("predict", run, "--graph", tmp_path / "cut", "--out", tmp_path / "cut.csv")


@pytest.mark.parametrize("change", [{"idf": [1.0]}, {"words": None}, {"idf": "x"}, {"words": [], "idf": []}])
def test_a_damaged_vocabulary_is_refused(change):
    graph = data_of(graph_of(papers()))
    with pytest.raises(sg.ScaleGNNError, match="run has a damaged encoding"):
        encoded_like(graph, {"columns": [graph.encoding["columns"][-1] | change]}, "run")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"text": "bdy"}, "Did you mean 'body'"),
        ({"text": "topic"}, "'topic' is the label or the split"),
        ({"text": "marks"}, "'marks' holds no word"),
        ({"text": None, "vocabulary": 5}, "--vocabulary goes with --text"),
        ({"text": None, "text_encoder": "any"}, "--text-encoder goes with --text"),
        ({"text_encoder": "any", "vocabulary": 5}, "--vocabulary is for TF-IDF"),
        ({"features": torch.ones(60, 2)}, "--text cannot add to it"),
    ],
)
def test_mistakes_are_named(options, message):
    with pytest.raises(sg.ScaleGNNError, match=message):
        graph_of(papers().assign(marks="?!"), **options)


def test_text_needs_nodes_and_must_agree_with_like(tmp_path):
    with pytest.raises(sg.ScaleGNNError, match="`text` names a column of the nodes"):
        imported(tmp_path, "a,b\n", text="body")
    with pytest.raises(sg.ScaleGNNError, match="does not read 'body' as text"):
        graph_of(papers(), like=graph_of(papers(), text=None))
    with pytest.raises(sg.ScaleGNNError, match="it has none from a text encoder"):
        graph_of(papers(), like=graph_of(papers()), text_encoder="any")


def test_without_the_extra_a_text_encoder_names_it(monkeypatch):
    monkeypatch.setitem(sys.modules, "sentence_transformers", None)
    with pytest.raises(sg.ScaleGNNError, match=r"pip install 'scalegnn\[text-encoder\]'"):
        graph_of(papers(), text_encoder="any")
