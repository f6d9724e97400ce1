import functools
import json
import pickle
import threading
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import pytest
import torch

import scalegnn as sg
from scalegnn.errors import DataError, OptionError, StorageError
from scalegnn.public_graph import data_of
from scalegnn.storage import objects as object_stores
from scalegnn.storage import upload
from scalegnn.training.phases import save_with
from tests import servers
from tests.graphs import edge_list, learnable, sage_trainer
from tests.processes import python
from tests.storage.graphs import bytes_in, communities, losses, objects


def features_object(s3):
    return f"{s3.prefix}/" + next(name for name in objects(s3) if name.startswith("features"))


@pytest.mark.parametrize("by_partition", [False, True])
def test_losses_equal_the_local_ones_and_only_the_first_epoch_fetches(s3, by_partition, monkeypatch):
    monkeypatch.setattr(upload, "_LEAST_BYTES_TO_ORDER", 0 if by_partition else 1 << 30)
    local = sg.load(communities(weighted=True))
    local.save(s3.url)
    remote = sg.load(s3.url)
    assert (data_of(remote).layout is not None) == by_partition
    assert not [one for one in s3.requests if one.startswith("GET") and "/features" in one]
    expected, (found, result, trainer) = losses(local), losses(remote)
    assert found == expected[0]
    torch.testing.assert_close(trainer.predict(), expected[2].predict())
    assert [epoch.storage["requests"] for epoch in result.epochs] == [0, 0]
    assert result.storage["fetched_bytes"] >= data_of(local).nbytes
    assert expected[1].storage is None

    s3.requests.clear()
    again = losses(pickle.loads(pickle.dumps(remote)), 1)[1].storage
    assert s3.requests == [f"GET /graphs/{s3.prefix}/manifest.json"]
    assert (again["fetched_bytes"], again["disk_hit_rate"]) == (0, 1)


@pytest.mark.parametrize("feature_format", ["fp16", "int8", "sparse"])
def test_a_graph_copied_by_another_tool_up_or_down(s3, tmp_path, feature_format, monkeypatch):
    local = sg.load(learnable(), feature_format=feature_format)
    local.save(tmp_path / "graph")
    for path in (tmp_path / "graph").iterdir():
        s3.bucket.put(f"{s3.prefix}/{path.name}", path.read_bytes())
    assert torch.equal(sg.load(s3.url + "/").to_pyg().x, local.to_pyg().x)

    monkeypatch.setattr(object_stores, "_PIECE_BYTES", 5000)
    local.save(s3.url)
    (tmp_path / "down").mkdir()
    for name in objects(s3):
        assert name not in ("indices.bin", "labels.bin")  # the earlier graph's are gone
        (tmp_path / "down" / name).write_bytes(s3.bucket.get(f"{s3.prefix}/{name}").bytes())
    assert any(name.endswith(".array.2") for name in objects(s3))
    for source in (s3.url, tmp_path / "down"):
        data = sg.load(source).to_pyg()
        assert torch.equal(data.x, local.to_pyg().x)
        assert edge_list(data) == edge_list(local.to_pyg())


def test_a_web_server_that_sends_no_ranges(tmp_path):
    (local := sg.load(learnable())).save(tmp_path / "graph")
    handler = functools.partial(SimpleHTTPRequestHandler, directory=tmp_path)
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        try:
            url = f"http://127.0.0.1:{server.server_port}"
            assert losses(sg.load(f"{url}/graph"))[0] == losses(local)[0]
            with pytest.raises(OptionError, match="only be read"):
                local.save(f"{url}/other")
        finally:
            server.shutdown()


def test_an_upload_that_was_cut_off_shows_no_graph_and_goes_on(s3, monkeypatch):
    monkeypatch.setattr(object_stores, "_PIECE_BYTES", 100_000)
    local, call = sg.load(communities()), object_stores.ObjectStore._call

    def cut(store, verb, name, send):
        if name.endswith(".array.3"):
            raise KeyboardInterrupt
        return call(store, verb, name, send)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):  # noqa: PT012
        patch.setattr(object_stores.ObjectStore, "_call", cut)
        local.save(s3.url)
    with pytest.raises(DataError, match="cut off"):
        sg.load(s3.url)
    there, s3.requests[:] = set(objects(s3)), []
    upload.upload(data_of(local), s3.url, overwrite=False)
    sent = [one.rpartition("/")[2] for one in s3.requests if one.startswith("PUT")]
    assert (len(there), there & set(sent), sent[-1]) == (3, set(), "manifest.json")
    assert data_of(sg.load(s3.url)).fingerprint() == data_of(local).fingerprint()
    with pytest.raises(StorageError, match="already exists"):
        upload.upload(data_of(local), s3.url, overwrite=False)
    s3.bucket.put(f"{s3.prefix}/notes.txt", b"mine")
    with pytest.raises(StorageError, match=r"notes\.txt"):
        local.save(s3.url)


def test_a_damaged_cache_is_fetched_again_and_a_damaged_object_is_named(s3, tmp_path):
    (local := sg.load(learnable())).save(s3.url)
    sg.load(s3.url, cache_dir=tmp_path / "cache").to_pyg()
    (cached,) = (tmp_path / "cache").glob("*/features.bin")
    with open(cached, "r+b") as file:
        file.write(b"spoilt")
    remote = sg.load(s3.url, cache_dir=tmp_path / "cache")
    assert torch.equal(remote.to_pyg().x, local.to_pyg().x)
    assert data_of(remote).traffic.counts()["fetched_bytes"] == 1024

    name = features_object(s3)
    content = bytes(s3.bucket.get(name).bytes())
    for spoilt in (content[:2000] + b"x" + content[2001:], content[:-100]):
        s3.bucket.put(name, spoilt)
        with pytest.raises(DataError, match=name):
            sg.load(s3.url).to_pyg()
    local.save(s3.url)
    assert torch.equal(sg.load(s3.url).to_pyg().x, local.to_pyg().x)


def test_a_connection_that_drops_inside_a_body(s3):
    (local := sg.load(communities())).save(s3.url)
    remote, s3.cuts = sg.load(s3.url), 3
    assert torch.equal(remote.to_pyg().x, local.to_pyg().x)
    assert data_of(remote).traffic.counts()["retries"] >= 1


def test_the_cache_stays_within_its_size_and_spares_what_is_in_use(s3, tmp_path):
    folder, size = tmp_path / "cache", 100_000
    folder.mkdir()
    (folder / "mine.txt").write_text("kept")
    for seed in range(3):
        sg.load(learnable(seed=seed)).save(f"{s3.url}/{seed}")
    held = [sg.load(f"{s3.url}/{seed}", cache_dir=folder, cache_size=size) for seed in range(2)]
    with pytest.raises(StorageError, match="in use"):
        sg.load(f"{s3.url}/2", cache_dir=folder, cache_size=size)
    del held[0]
    assert torch.equal(sg.load(f"{s3.url}/2", cache_dir=folder, cache_size=size).to_pyg().x, learnable(seed=2).x)
    assert torch.equal(held[0].to_pyg().x, learnable(seed=1).x)
    assert size / 2 < bytes_in(folder) <= size
    assert (folder / "mine.txt").read_text() == "kept"


CONFIG = """
[default]
region = eu-west-1
s3 =
  max_concurrent_requests = 4
[profile work]
region = ap-south-1
[profile bare]
output = json
"""


@pytest.fixture
def aws_home(s3, monkeypatch, tmp_path):
    """An empty ~/.aws, and no region in the environment. The endpoint there is still the local server."""
    (tmp_path / ".aws").mkdir()
    for name in ("HOME", "USERPROFILE"):
        monkeypatch.setenv(name, str(tmp_path))
    monkeypatch.delenv("AWS_REGION")
    return tmp_path / ".aws"


@pytest.mark.parametrize(
    ("environment", "region"),
    [
        ({}, "eu-west-1"),
        ({"AWS_PROFILE": "work"}, "ap-south-1"),
        ({"AWS_PROFILE": "bare"}, "us-east-1"),
        ({"AWS_CONFIG_FILE": "~/.aws/other"}, "sa-east-1"),
        ({"AWS_CONFIG_FILE": "~/.aws/binary"}, "us-east-1"),
        ({"AWS_REGION": "us-west-2"}, "us-west-2"),
        ({"AWS_DEFAULT_REGION": "us-west-1"}, "us-west-1"),
    ],
)
def test_requests_are_signed_for_the_configured_region(s3, aws_home, monkeypatch, environment, region):
    (aws_home / "config").write_text(CONFIG)
    (aws_home / "other").write_text("[default]\nregion = sa-east-1\n")
    (aws_home / "binary").write_bytes(b"\xff\xfe\x81")
    for name, value in environment.items():
        monkeypatch.setenv(name, value)
    assert object_stores.ObjectStore(s3.url, 120).get("absent") is None
    assert s3.regions == {region}


def test_keys_may_be_in_the_config_file(s3, aws_home, monkeypatch):
    keys = f"aws_access_key_id={servers.ACCESS_KEY}\naws_secret_access_key={servers.SECRET_KEY}"
    (aws_home / "config").write_text(f"[profile work]\nregion = eu-north-1\n{keys}\n")
    monkeypatch.setenv("AWS_PROFILE", "work")  # so that missing keys are an error, and no instance's role is sought
    monkeypatch.delenv("AWS_ACCESS_KEY_ID")
    monkeypatch.delenv("AWS_SECRET_ACCESS_KEY")
    assert object_stores.ObjectStore(s3.url, 120).get("absent") is None
    assert s3.regions == {"eu-north-1"}


def test_mistakes_are_named_without_credentials(s3, monkeypatch, tmp_path):
    sg.load(learnable()).save(s3.url)
    with pytest.raises(DataError, match="no stored graph"):
        sg.load(s3.url + "-other")
    for url in (f"s3://me:{servers.SECRET_KEY}@graphs/x", f"az://box/graph?sig={servers.SECRET_KEY}"):
        with pytest.raises(OptionError, match="environment") as caught:
            sg.load(url)
        assert servers.SECRET_KEY not in str(caught.value)
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "a-wrong-secret")
    with pytest.raises(StorageError, match="denied") as caught:
        sg.load(s3.url)
    assert caught.value.__cause__ is caught.value.__context__ is None
    assert "a-wrong-secret" not in str(caught.value)
    assert servers.ACCESS_KEY not in str(caught.value)

    keys = f"aws_access_key_id={servers.ACCESS_KEY}\naws_secret_access_key={servers.SECRET_KEY}"
    (tmp_path / "credentials").write_text(f"[work]\n{keys}\n")
    monkeypatch.setenv("AWS_SHARED_CREDENTIALS_FILE", str(tmp_path / "credentials"))
    monkeypatch.setenv("AWS_PROFILE", "work")
    monkeypatch.delenv("AWS_ACCESS_KEY_ID")
    monkeypatch.delenv("AWS_SECRET_ACCESS_KEY")
    assert sg.load(s3.url).num_nodes == 400
    s3.is_down = True
    with pytest.raises(StorageError, match="Check the address"):
        sg.load(s3.url + "-elsewhere/graph" * 2, retry_seconds=0.1)
    for typo in (f"redis:/:{servers.PASSWORD}@host/0/g", f"redis://host/0/g?password=a@{servers.PASSWORD}"):
        with pytest.raises(sg.ScaleGNNError) as caught:
            sg.load(typo)
        assert servers.PASSWORD not in str(caught.value)


def test_what_could_not_be_sent_never_replaces_another_machines_work(s3, tmp_path, monkeypatch):
    monkeypatch.setattr("scalegnn.training.run_store._RETRY_SECONDS", 0.1)
    with pytest.warns(sg.ScaleGNNWarning, match="is kept in"):
        trainer = losses(learnable(), 1, lambda step: setattr(s3, "is_down", True), checkpoint=s3.url)[2]
    with pytest.raises(StorageError, match="is saved in"):
        save_with(trainer, s3.url, None, 0.1)
    assert list(tmp_path.glob("home/rescued/*/model.safetensors"))
    s3.is_down = False
    with monkeypatch.context() as elsewhere:
        elsewhere.setenv("SCALEGNN_HOME", str(tmp_path / "other"))
        losses(learnable(), 3, checkpoint=s3.url)
    with pytest.warns(sg.ScaleGNNWarning, match="has moved on"):
        assert len(losses(learnable(), 4, checkpoint=s3.url, resume=True)[0]) == 2


def test_checkpoints_in_a_bucket_wait_out_an_outage_on_this_machine(s3, monkeypatch):
    monkeypatch.setattr("scalegnn.training.run_store._RETRY_SECONDS", 0.1)
    expected = losses(learnable(), 6)[0]

    def fail(step):
        s3.is_down = step >= 5
        if step == 8:
            raise KeyboardInterrupt

    settings = {"checkpoint": s3.url, "checkpoint_steps": 2}
    with pytest.warns(sg.ScaleGNNWarning, match="is kept in"), pytest.raises(KeyboardInterrupt):
        losses(learnable(), 6, fail, **settings)
    s3.is_down = False
    assert sorted(objects(s3)) == ["checkpoint-000001.safetensors", "checkpoint-000002.safetensors"]
    assert losses(learnable(), 6, resume=True, **settings)[0] == expected[6:]
    assert len(objects(s3)) == 2
    with pytest.raises(OptionError, match="holds checkpoints"):
        sage_trainer(learnable(), **settings)


def test_the_commands_with_graph_and_run_in_a_bucket(s3, tmp_path):
    graph, run, cache = f"{s3.url}/graph", f"{s3.url}/run", ["--cache-dir", tmp_path / "cache", "--cache-size", "6MiB"]
    lines = [
        ["import", "synthetic:products:0.015", "--to", graph],
        ["train", graph, "--hidden", 16, "--layers", 2, "--epochs", 2, "--out", run, "--nprocs", 2, "--json", *cache],
        ["predict", run, "--out", tmp_path / "out.csv"],
    ]
    done = [python("-m", "scalegnn", *line) for line in lines]
    assert [one.returncode for one in done] == [0, 0, 0], [one.stderr for one in done]
    result = json.loads(done[1].stdout)
    assert result["config"]["sampler"]["facts"]["windows"] > 4
    assert result["epochs"][1]["storage"]["fetched_bytes"] > 0
    assert bytes_in(tmp_path / "cache") <= 6 << 20
    assert len((tmp_path / "out.csv").read_text().splitlines()) == 1 + result["config"]["graph"]["nodes"]
    saved = [bytes(s3.bucket.get(f"{s3.prefix}/{name}").bytes()) for name in objects(s3) if name.startswith("run/")]
    assert len(saved) >= 4
    for text in [*saved, *((one.stdout + one.stderr).encode() for one in done)]:
        assert servers.SECRET_KEY.encode() not in text
        assert servers.ACCESS_KEY.encode() not in text
