"""One writer at a time, in a folder, in S3 and in Redis."""

import json
import os
import socket
import sys
import threading
import uuid
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import pytest
import torch

import scalegnn as sg
from scalegnn.cli.output import claimed_graph
from scalegnn.errors import StorageError, WriterError
from scalegnn.files import WRITER_LOCK
from scalegnn.options import SourceOptions
from scalegnn.storage import lease
from scalegnn.storage.objects import ObjectStore
from scalegnn.storage.schemes import open_store
from scalegnn.training.run_store import run_store_at
from scalegnn.training.saved_runs import open_run
from tests.graphs import learnable, sage_trainer
from tests.processes import python

RACES = int(os.environ.get("SCALEGNN_RACES", 8))
REMOTE = ["s3", "redis"]


@pytest.fixture
def place(request, tmp_path, monkeypatch):
    monkeypatch.setattr(lease, "RENEW_SECONDS", 0.05)
    if request.param == "s3":
        return request.getfixturevalue("s3").url
    if request.param == "redis":
        return request.getfixturevalue("redis_server").url("g" + uuid.uuid4().hex)
    return str(tmp_path / "place")


def holds(place, seed):
    return torch.equal(sg.load(place).to_pyg().x, learnable(seed=seed).x)


@contextmanager
def on_another_thread(claim):
    with ThreadPoolExecutor(1) as thread:
        thread.submit(claim.__enter__).result()
        try:
            yield
        finally:
            thread.submit(claim.__exit__, None, None, None).result()


@pytest.mark.skipif(sys.platform != "linux", reason="it forks after importing torch")
@pytest.mark.parametrize(
    ("kind", "place"),
    [("graph", "folder"), ("graph", "s3"), ("graph", "redis"), ("run", "folder"), ("run", "s3")],
    indirect=["place"],
)
def test_races_and_kills_leave_one_whole_graph_or_run(kind, place, tmp_path):
    done = python("-m", "tests.storage.races", kind, place, RACES, timeout=300 + 30 * RACES)
    assert done.returncode == 0, done.stderr[-3000:]
    print(kind, place.partition(":")[0], done.stdout)
    endings = json.loads(done.stdout)
    assert set(endings["kills"]) == {"nothing", "old", "new"}
    assert sum(endings["races"].values()) == RACES
    assert not [path for path in tmp_path.glob("**/.*") if not path.is_relative_to(tmp_path / "home")]


def test_a_writer_goes_on_if_the_last_one_removes_the_hidden_folder_just_then(tmp_path, monkeypatch):
    (staging := tmp_path / ".place.partial").mkdir()
    is_dir, waiting = Path.is_dir, [staging]

    def goes_first(path):  # mkdir asks this once it has found the name taken
        if path in waiting:
            waiting.pop().rmdir()
        return is_dir(path)

    monkeypatch.setattr(Path, "is_dir", goes_first)
    graph = sg.load(learnable())
    graph.save(tmp_path / "place")
    assert not waiting
    assert sg.load(tmp_path / "place").num_edges == graph.num_edges


def test_a_file_in_place_of_the_hidden_folder_is_not_taken_for_a_writer(tmp_path):
    (tmp_path / ".place.partial").touch()
    with pytest.raises(StorageError, match="File exists"):
        sg.load(learnable()).save(tmp_path / "place")


@pytest.mark.parametrize("place", ["folder", *REMOTE], indirect=True)
def test_the_second_writer_of_a_graph_is_told_and_readers_go_on(place):
    sg.load(learnable()).save(place)
    with on_another_thread(claimed_graph(place, SourceOptions(), overwrite=True)):
        with pytest.raises(WriterError, match="Another process is writing"):
            sg.load(learnable(seed=1)).save(place)
        assert holds(place, 0)
    sg.load(learnable(seed=1)).save(place)
    assert holds(place, 1)


@pytest.mark.parametrize("place", ["folder", "s3"], indirect=True)
def test_the_second_writer_of_a_run_is_told(place):
    (trainer := sage_trainer(learnable())).save(place)
    before = trainer.model.convs[0].lin_l.weight.clone()
    trainer.fit(1)
    with on_another_thread(run_store_at(place).claimed()), pytest.raises(WriterError, match="Another process"):
        trainer.save(place)
    assert torch.equal(open_run(place).model.convs[0].lin_l.weight, before)


@pytest.mark.parametrize("place", ["folder", "s3"], indirect=True)
def test_a_checkpoint_never_replaces_another_runs(place):
    one, other = run_store_at(place), run_store_at(place)
    one.add("checkpoint-000001.safetensors", b"one")
    with pytest.raises(WriterError):
        other.add("checkpoint-000001.safetensors", b"other")
    assert other.read("checkpoint-000001.safetensors") == b"one"


@pytest.mark.parametrize("place", REMOTE, indirect=True)
def test_of_several_conditional_writes_at_once_one_succeeds(place):
    stores, together, expected = [open_store(place, 60) for _ in range(4)], threading.Barrier(4), None

    def swap(store, content):
        together.wait()
        return store.swap("object", expected, content)

    with ThreadPoolExecutor(4) as pool:
        for attempt in range(5):
            contents = [f"{attempt} {number}".encode() for number in range(4)]
            succeeded = list(pool.map(swap, stores, contents))
            assert sum(succeeded) == 1
            expected = contents[succeeded.index(True)]
            assert stores[0].get("object") == expected


def test_a_writers_own_late_request_is_not_taken_for_another_writer(s3, monkeypatch):
    """A request that timed out can arrive between the next try's read and its write."""
    put_if = ObjectStore._put_if

    def twice(*arguments):
        put_if(*arguments)
        put_if(*arguments)

    monkeypatch.setattr(ObjectStore, "_put_if", twice)
    for seed in range(2):
        sg.load(learnable(seed=seed)).save(s3.url)
        assert holds(s3.url, seed)


@pytest.mark.parametrize("place", ["s3"], indirect=True)
def test_a_store_with_no_conditional_write_can_still_be_written(place, monkeypatch):
    monkeypatch.setenv("AWS_CONDITIONAL_PUT", "disabled")
    for seed in range(2):
        sg.load(learnable(seed=seed)).save(place)
        assert holds(place, seed)


def lease_from_another_host():
    """It has this host's name, as a container can, and a process number that nothing here has."""
    holder = {"token": "theirs", "host": socket.gethostname(), "process_space": "another", "process": 2**22 + 1}
    return json.dumps(holder | {"renewals": 0}).encode()


@pytest.mark.parametrize("place", REMOTE, indirect=True)
@pytest.mark.parametrize("content", [lease_from_another_host(), b"damaged"], ids=["another host", "damaged"])
def test_a_lease_that_nobody_renews_lapses(place, content, monkeypatch, capsys):
    monkeypatch.setattr(lease, "LAPSE_SECONDS", 0.1)
    (store := open_store(place, 60)).swap(WRITER_LOCK, None, content)
    sg.load(learnable()).save(place)
    assert "Waiting up to 0.1 s" in capsys.readouterr().err
    assert holds(place, 0)
    assert store.get(WRITER_LOCK) is None


def test_a_process_does_not_wait_for_a_lease_that_an_outage_kept_it_from_giving_back(s3, monkeypatch, capsys):
    monkeypatch.setattr(lease, "_BRIEF_RETRY_SECONDS", 0)
    with lease.leased(open_store(s3.url, 60)):
        s3.is_down = True
    s3.is_down = False
    assert open_store(s3.url, 60).get(WRITER_LOCK) is not None
    sg.load(learnable()).save(s3.url)
    assert "Waiting" not in capsys.readouterr().err
    assert holds(s3.url, 0)


@pytest.mark.parametrize("place", REMOTE, indirect=True)
def test_a_writer_that_has_lost_its_lease_replaces_nothing(place, monkeypatch):
    """As happens to one that was suspended for a minute."""
    monkeypatch.setattr(lease, "RENEW_SECONDS", 600)
    sg.load(learnable()).save(place)
    with lease.leased(store := open_store(place, 60)):
        assert store.swap(WRITER_LOCK, store.get(WRITER_LOCK), lease_from_another_host())
        with pytest.raises(WriterError, match="has taken over"):
            sg.load(learnable(seed=1)).save(place)
    assert holds(place, 0)
    assert store.get(WRITER_LOCK) == lease_from_another_host()
