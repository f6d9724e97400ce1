"""Links from a table of edges, and the commands from there to recommendations."""

import numpy as np
import pandas as pd
import pytest
import torch
from torch import nn

import scalegnn as sg
from scalegnn.cli.recipes import RECIPES
from scalegnn.datasets import from_tables
from scalegnn.errors import OptionError
from tests.cli.conftest import cli  # noqa: F401
from tests.links.graphs import as_set, communities, encoder, losses_of, visits
from tests.links.ogb_files import miniature


def named(graph, pairs, types=(None, None)):
    return {(graph.node_ids_of(types[0])[a], graph.node_ids_of(types[1])[b]) for a, b in pairs.T.tolist()}


def friends():
    edges = communities().edge_index
    table = pd.DataFrame(edges[:, edges[0] < edges[1]].T.numpy(), columns=["a", "b"]).map("n{}".format)
    return table.sample(frac=1, random_state=0).assign(part="train", strength=lambda rows: np.arange(len(rows)) % 7)


@pytest.mark.parametrize("how", [None, "pairs"])
@pytest.mark.parametrize("bipartite", [False, True])
def test_two_tables_with_the_same_training_edges_give_the_same_losses(bipartite, how):
    """Their held-out edges come first, repeat a training edge, have other features, and name nodes of their own."""
    train, found = friends(), []
    for count in (10, 30):
        rows = [(f"n{199 - k}", f"n{k * 3}" if k % 2 else f"new{k}", "test", 50 * count) for k in range(count)]
        rows[::4] = [(f"newcomer{k}", *row[1:]) for k, row in enumerate(rows[::4])]
        held_out = pd.DataFrame([*rows, (*train.iloc[count, :2], "valid", 9)], columns=train.columns)
        with pytest.warns(sg.ScaleGNNWarning, match="1 held-out edges repeat or reverse a training edge"):
            graph = from_tables(
                pd.concat([held_out, train]), task="link", split="part", edge_features="strength", bipartite=bipartite
            )
        assert [pairs.shape[1] for pairs in graph.splits.values()] == [len(train), 0, count]
        model, options = encoder(inputs=8), {"sampler": sg.sampling.Neighbor([3, 3], batch_size=32)}
        if bipartite:
            model, options = sg.algorithms.LightGCN(), {}
        losses = losses_of(model, graph, node_embeddings=8, negative_sampling=how, **options)
        found.append((losses, graph.to_pyg().edge_stores[0].edge_attr))
    assert found[0][0] == found[1][0]
    assert torch.equal(found[0][1], found[1][1])


@pytest.mark.parametrize("as_text", [None, "%Y-%m-%dT%H:%M:%S", "%Y-%m-%d %H:%M:%S+01:00"])
def test_by_time_the_past_trains_and_a_later_reverse_is_no_test(as_text, tmp_path):
    times = pd.date_range("2024-03-01", periods=100, freq="min")
    table = pd.DataFrame({"when": times.strftime(as_text) if as_text else times, "a": range(100), "b": range(1, 101)})
    table.loc[99, ["a", "b"]] = 1, 0
    table.sample(frac=1).to_parquet(path := tmp_path / "edges.parquet")
    graph = sg.load(path, task="link", time="when", directed=True)
    expected = [{(k, k + 1) for k in range(*span)} for span in ((85,), (85, 90), (90, 99))]
    assert [named(graph, pairs) for pairs in graph.splits.values()] == expected
    assert named(graph, graph.to_pyg().edge_index) == expected[0]


def test_a_label_holds_ratings_or_says_which_pairs_are_links():
    table = friends().drop(columns="part")
    graph = from_tables(table, task="link", label="strength")
    ratings, (pairs, values) = table.set_index(["a", "b"]).strength, graph.pairs("test")
    assert values.tolist() == [ratings[a, b] for a, b in graph.node_ids[pairs.T]]
    graph = from_tables(table.assign(strength=table.strength > 2), task="link", label="strength", directed=True)
    assert all(ratings[pair] > 2 for pair in named(graph, graph.to_pyg().edge_index))
    pairs, labels = graph.pairs("test")
    assert labels.tolist() == [ratings[a, b] > 2 for a, b in graph.node_ids[pairs.T]]


def test_features_of_the_whole_graphs_structure_are_dropped():
    whole = from_tables(friends()[["a", "b"]])
    assert (whole.num_features > 0, sg.load(whole, task="link").num_features) == (True, 0)


def test_a_yaml_file_names_the_relation_and_its_reverse_is_found(tmp_path):
    table = pd.DataFrame(visits().T.numpy(), columns=["user", "item"])
    table.assign(day=range(len(table))).to_csv(tmp_path / "buys.csv", index=False)
    table[["item", "user"]].to_csv(tmp_path / "sold_to.csv", index=False)
    table[::2].to_csv(tmp_path / "views.csv", index=False)
    text = "task: link\ntime: day\ndirected: true\nedges: [buys.csv, sold_to.csv, views.csv]\n"
    (path := tmp_path / "graph.yaml").write_text(text)
    with pytest.raises(sg.ScaleGNNError, match="Name the one relation"):
        sg.load(path)
    path.write_text(text + "target: buys")
    kept, past = sg.load(path).to_pyg(), as_set(visits()[:, : round(0.85 * len(table))])
    assert as_set(kept["buys"].edge_index) == as_set(kept["sold_to"].edge_index.flip(0)) == past
    assert kept["views"].num_edges == len(table[::2])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"split": "part", "time": "strength"}, "not both"),
        ({"split": "strength"}, "is not train, valid or test"),
        ({"time": "part"}, "neither all numbers nor all dates"),
        ({"label": "strength", "weight": "strength"}, "cannot be a weight"),
        ({"split": "absent"}, "absent"),
        ({"task": None, "time": "strength"}, "goes with task='link'"),
    ],
)
def test_mistakes(options, message):
    with pytest.raises(sg.ScaleGNNError, match=message):
        from_tables(friends(), **{"task": "link"} | options)


@pytest.fixture
def table(cli):  # noqa: F811
    """Users and items both count from 1000, in steps of 7."""
    (rows := pd.DataFrame(1000 + 7 * visits().T.numpy(), columns=["user", "item"])).to_csv("visits.csv", index=False)
    return rows


def test_three_commands_make_recommendations_under_the_users_ids(cli, table):  # noqa: F811
    assert cli("import", "--edges", "visits.csv", "--task", "link", "--bipartite", "--to", "graph")["task"] == "link"
    assert cli("info", "graph")["warnings"] == []
    run = cli("train", "graph", "--epochs", 6, "--out", "run")
    assert (run["config"]["model"]["class"], run["metric"]) == ("LightGCN", "recall@20")
    assert run["test"] > 0.9 > 0.5 > run["baseline"]["test"]
    assert cli("predict", "run", "--top", 5, "--new-only", "--out", "top.csv")["nodes"] == 120
    top = pd.read_csv("top.csv")
    assert top.groupby("source")["rank"].agg(list).tolist() == [[1, 2, 3, 4, 5]] * 120
    assert ((top.source - top.target) // 7 % 4 == 0).mean() > 0.9  # they are of the user's group
    assert top.merge(table, left_on=["source", "target"], right_on=["user", "item"]).empty

    top.rename(columns={"source": "user", "target": "item"})[["item", "user"]].to_csv("pairs.csv", index=False)
    cli("predict", "run", "--pairs", "pairs.csv", "--out", "scores.csv")
    pd.testing.assert_frame_equal(pd.read_csv("scores.csv"), top.iloc[:, :3], rtol=1e-4)
    loaded = sg.load_run("run")
    assert loaded.evaluate("test") == pytest.approx(run["test_metrics"])
    np.testing.assert_allclose(loaded.predict(ids=(top.source, top.target)), top.score, rtol=1e-4)

    pd.Series([1014, 1000]).to_csv("users.csv", index=False, header=False)
    cli("predict", "run", "--top", 999, "--nodes", "users.csv", "--out", "two.csv")
    assert pd.read_csv("two.csv").source.unique().tolist() == [1014, 1000]
    assert "--top K" in cli("predict", "run", "--out", "none.csv", status=2)
    table.assign(item=5).to_csv("wrong.csv", index=False)
    assert "is not a node" in cli("predict", "run", "--pairs", "wrong.csv", "--out", "none.csv", status=2)


def test_the_columns_of_pairs_are_found_by_their_names(cli, table):  # noqa: F811
    """Both ids name a user and an item, so only the header says which is which."""
    cli("import", "--edges", "visits.csv", "--task", "link", "--bipartite", "--to", "graph")
    cli("train", "graph", "--max-steps", 1, "--out", "run")
    for header in (["item_id", "user_id"], ["target", "source"]):
        pd.DataFrame([[1007, 1014]], columns=header).to_csv("pairs.csv", index=False)
        cli("predict", "run", "--pairs", "pairs.csv", "--out", "scores.csv", "--overwrite")
        assert pd.read_csv("scores.csv").loc[0, ["source", "target"]].tolist() == [1014, 1007]
    pd.DataFrame({"user": ["nobody"], "item": ["nothing"]}).to_csv("pairs.csv", index=False)
    assert "'nobody' is not a node" in cli("predict", "run", "--pairs", "pairs.csv", "--out", "none.csv", status=2)


def test_a_newer_table_of_another_name_is_imported_like_the_run(cli, table):  # noqa: F811
    cli("import", "--edges", "visits.csv", "--task", "link", "--bipartite", "--to", "graph")
    cli("train", "graph", "--max-steps", 1, "--no-eval", "--out", "run")
    table.to_csv("december.csv", index=False)
    cli("import", "--edges", "december.csv", "--bipartite", "--to", "renamed")
    for graph in ("december.csv", "renamed"):
        assert "--like run" in cli("predict", "run", "--graph", graph, "--top", 3, "--out", "top.csv", status=2)
    cli("import", "--edges", "december.csv", "--like", "run", "--to", "newer")
    assert cli("predict", "run", "--graph", "newer", "--top", 3, "--out", "top.csv")["nodes"] == 120
    with pytest.raises(OptionError, match="only 80 targets"):
        sg.load_run("run").recommend(ids=[1000], k=10**12)


@pytest.mark.parametrize("bipartite", [False, True])
def test_an_unused_time_is_offered_as_the_split(bipartite):
    table = friends()[["a", "b"]].assign(time=lambda rows: pd.date_range("2024-03-01", periods=len(rows), freq="h"))
    with pytest.warns(sg.ScaleGNNWarning, match="split the links by it, with --time"):
        from_tables(table, task="link", bipartite=bipartite)


def test_user_and_item_are_a_header_above_plain_words(cli):  # noqa: F811
    rows = [(user, item) for user in ("ann", "bob", "eve") for item in ("dune", "emma", "ulysses")]
    pd.DataFrame(rows, columns=["user", "item"]).to_csv("reads.csv", index=False)
    cli("import", "--edges", "reads.csv", "--task", "link", "--bipartite", "--to", "graph")
    assert sorted(sg.load("graph").node_ids_of("user")) == ["ann", "bob", "eve"]


def test_the_defaults_for_ratings_beat_the_mean_rating(cli):  # noqa: F811
    random = np.random.default_rng(0)
    users, items = np.divmod(random.choice(80 * 60, 2000, replace=False), 60)
    ratings = 3 + random.normal(size=80)[users] + random.normal(size=60)[items] + random.normal(0, 0.3, 2000)
    pd.DataFrame({"user": users, "item": items, "stars": ratings}).to_csv("stars.csv", index=False)
    cli("import", "--edges", "stars.csv", "--task", "link", "--bipartite", "--label", "stars", "--to", "graph")
    run = cli("train", "graph", "--epochs", 10)
    assert run["test"] < 0.7 * run["baseline"]["test"]
    assert cli("train", "graph", "--fanout", "2,2,2", "--max-steps", 1)["steps"] == 1


def test_without_a_validation_split_train_takes_one_and_predict_finds_it_again(cli, table):  # noqa: F811
    table.assign(split=np.where(table.index % 5, "train", "test")).to_csv("visits.csv", index=False)
    stored = cli("import", "--edges", "visits.csv", "--task", "link", "--bipartite", "--to", "graph")["splits"]
    run = cli("train", "graph", "--patience", 1, "--model", "sage", "--hidden", 16, "--decoder", "mlp", "--out", "run")
    used = run["config"]["graph"]["splits"]
    assert (stored["valid"], used["test"], used["train"] + used["valid"]) == (0, stored["test"], stored["train"])
    assert used["valid"] > 0
    assert sg.load_run("run").evaluate("test") == pytest.approx(run["test_metrics"])


def test_a_saved_decoder_of_ones_own_is_named_again_and_another_graph_keeps_all_its_edges(tmp_path):
    data, pairs = communities(), torch.tensor([[0, 5], [7, 190]])
    trainer = sg.Trainer(encoder(), sg.load(data, task="link"), decoder=nn.Bilinear(16, 16, 1), quiet=True)
    trainer.fit(1)
    trainer.save(tmp_path / "run")
    with pytest.raises(sg.ScaleGNNError, match="Bilinear as its decoder"):
        sg.load_run(tmp_path / "run", graph=data)
    loaded = sg.load_run(tmp_path / "run", graph=data, decoder=nn.Bilinear(16, 16, 1))
    assert torch.equal(loaded.predict(pairs), trainer.predict(pairs))
    assert loaded.evaluate("test") == trainer.evaluate("test")
    newer = communities(seed=1)
    assert sg.load_run(tmp_path / "run", graph=newer, decoder=loaded.decoder.module).graph.num_edges == newer.num_edges


def test_plan_cost_and_compare(cli):  # noqa: F811
    flags = "graph.npz", "--task", "link", "--hidden", 16, "--layers", 2, "--fanout", "3,3", "--batch-size", 200
    plan, run = cli("plan", *flags), cli("train", *flags, "--epochs", 1)
    assert plan["steps"] == cli("cost", *flags)["steps"] == run["steps"]
    assert {one["config"]["sampler"] for one in plan["candidates"]} == {"neighbor", "labor", "full"}
    assert "--task link" in plan["recommended"]["command"]
    assert "--model sage" in plan["recommended"]["command"]
    rows = cli("compare", *flags, "--epochs", 1, "--variants", "cluster,coarsened")["rows"]
    assert [row["status"] for row in rows] == ["ok", "skipped", "skipped"]
    assert rows[0]["valid"] == pytest.approx(run["valid"], abs=1e-4)


@pytest.mark.parametrize("name", [name for name, recipe in RECIPES.items() if recipe.is_for_links])
def test_recipes_run(cli, table, name, tmp_path):  # noqa: F811
    if name == "gowalla":
        cli("import", "--edges", "visits.csv", "--task", "link", "--bipartite", "--to", source := "graph")
    else:
        source = miniature(name, tmp_path)[0]
    run = cli("train", source, "--recipe", name, "--max-steps", 2)
    assert run["recipe"]["changed"] == ["max_steps"]
    assert run["baseline"].keys() == {"method", "valid", "test"}
