import os

import pytest

import scalegnn as sg
from scalegnn.datasets import download as module
from scalegnn.datasets.download import download
from scalegnn.public_graph import data_of
from tests.graphs import awkward, npz_file
from tests.processes import http_server

BODY = os.urandom(10_000)


@pytest.fixture
def server(monkeypatch):
    monkeypatch.setattr(module, "_PAUSE_SECONDS", 0)
    with http_server({"/file": BODY}) as server:
        yield server


@pytest.mark.parametrize("resumes", [True, False])
def test_dropped_connections(server, tmp_path, resumes):
    server.cuts, server.resumes = [1000, 2000], resumes
    download(f"{server.url}/file", tmp_path / "file")
    assert (tmp_path / "file").read_bytes() == BODY
    assert server.ranges == [None, "bytes=1000-", "bytes=3000-" if resumes else "bytes=2000-"]


@pytest.mark.parametrize("body", [BODY, BODY[::-1]], ids=["same", "replaced"])
def test_a_later_call_resumes_and_never_joins_two_versions(server, tmp_path, body):
    server.cuts, server.outage = [4000], lambda request: request > 1
    with pytest.raises(sg.ScaleGNNError, match="Run this again to resume"):
        download(f"{server.url}/file", tmp_path / "file")
    assert not (tmp_path / "file").exists()
    server.files["/file"], server.outage = body, lambda request: False
    download(f"{server.url}/file", tmp_path / "file")
    assert server.ranges[-1] == "bytes=4000-"
    assert (tmp_path / "file").read_bytes() == body


def test_it_gives_up_after_three_attempts_that_bring_nothing(server, tmp_path):
    server.cuts, server.outage = [100] * 5, lambda request: request > 5
    with pytest.raises(sg.ScaleGNNError, match="Cannot download"):
        download(f"{server.url}/file", tmp_path / "file")
    assert len(server.ranges) == 5 + 3


def test_a_missing_file_is_asked_for_once_and_its_token_is_not_shown(server):
    with pytest.raises(sg.ScaleGNNError, match=r"gone\.npz: Not Found") as caught:
        sg.load(f"{server.url}/gone.npz?token=secret")
    assert "secret" not in str(caught.value)
    assert len(server.ranges) == 1


def test_a_graph_by_url(server, tmp_path):
    server.files["/graph.npz"] = npz_file(tmp_path / "graph.npz", awkward()).read_bytes()
    graph = sg.load(f"{server.url}/graph.npz?token=secret")
    assert data_of(graph).fingerprint() == data_of(sg.load(tmp_path / "graph.npz")).fingerprint()
    assert "secret" not in str(data_of(graph).origin)
