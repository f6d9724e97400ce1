from pathlib import Path

from tests.tables.test_typed import FILES


def test_import_and_info_of_a_yaml_file(cli):
    Path("tables").mkdir()
    for name, text in FILES.items():
        Path("tables", name).write_text(text)
    found = cli("import", "tables/graph.yaml", "--to", "graph", "--feature-format", "fp16")
    assert found["node_types"]["paper"] == {"nodes": 4, "features": 1, "feature_format": "fp16", "task": "binary"}
    assert [one["edges"] for one in found["relations"]] == [3, 2, 3, 2]
    assert (found["import"]["duplicates"], found["import"]["isolated"]) == (1, 1)
    assert found["import"]["used"]["paper.pages"] == "number"
    described = cli("info", "graph", "--target", "author")
    assert (described["target"], described["relations"], described["components"]) == ("author", found["relations"], 4)
    assert len(cli("import", "tables/graph.yaml", "--to", "other", "--directed")["relations"]) == 2
    assert "get no messages" in " ".join(cli("info", "other")["warnings"])
    assert "beside that table" in cli("import", "tables/graph.yaml", "--to", "x", "--label", "area", status=2)
    assert "cannot be stored in parts" in cli("import", "graph", "--to", "x", "--parts", 2, status=2)


def test_bipartite(cli):
    Path("visits.csv").write_text("user,place\n0,0\n0,1\n1,0\n")
    found = cli("import", "--edges", "visits.csv", "--bipartite", "--to", "graph")
    assert {name: one["nodes"] for name, one in found["node_types"].items()} == {"user": 2, "place": 2}
