import json
import uuid

import pytest
import torch

import scalegnn as sg
from scalegnn.errors import DataError, OptionError, StorageError
from scalegnn.public_graph import data_of
from tests import servers
from tests.graphs import learnable
from tests.storage.graphs import bytes_in, communities, losses


@pytest.fixture
def name():
    return "g" + uuid.uuid4().hex


@pytest.mark.parametrize("feature_format", ["fp32", "fp16", "int8", "sparse"])
@pytest.mark.parametrize("size", [None, 64_000])
def test_losses_equal_the_local_ones(redis_server, name, feature_format, size, tmp_path):
    local = sg.load(communities(), feature_format=feature_format)
    local.save(redis_server.url(name))
    graph = sg.load(redis_server.url(name), cache_size=size, cache_dir=tmp_path / "cache")
    expected, (found, result, trainer) = losses(local), losses(graph)
    assert found == expected[0]
    torch.testing.assert_close(trainer.predict(), expected[2].predict())
    traffic = result.epochs[1].storage
    if size and feature_format != "sparse":
        assert size / data_of(local).features.array.nbytes < traffic["memory_hit_rate"] < 0.9
        assert traffic["requests"] == 12
    else:
        assert traffic["requests"] == 0
    assert bytes_in(tmp_path / "cache") <= (size or 1e9) + 2000


def test_an_evicted_or_damaged_key_is_named_and_a_new_import_mends_it(redis_server, name):
    (local := sg.load(learnable())).save(url := redis_server.url(name))
    client = redis_server.client
    file = json.loads(client.get(f"scalegnn:{name}:manifest.json"))["node_sets"]["nodes"]["features"]["file"]
    value = client.get(key := f"scalegnn:{name}:{file}:{77:010}")
    for spoil in (client.delete, lambda key: client.set(key, b"x" + value[1:]), lambda key: client.set(key, b"")):
        spoil(key)
        for size in (None, 100):
            with pytest.raises(DataError, match=key):
                losses(sg.load(url, cache_size=size))
    local.save(url)
    assert torch.equal(sg.load(url, cache_size=100).to_pyg().x, local.to_pyg().x)

    earlier, count = sg.load(url, cache_size=100), len(client.keys(f"scalegnn:{name}:*"))
    sg.load(learnable(seed=1)).save(url)
    assert len(client.keys(f"scalegnn:{name}:*")) == count
    with pytest.raises(DataError, match="replaced"):
        earlier.to_pyg()


def test_dropped_connections_and_a_restart_change_nothing(redis_server, name):
    (local := sg.load(communities())).save(redis_server.url(name))
    redis_server.client.save()
    with servers.proxy(redis_server.port) as proxy:

        def disturb(step):
            proxy.cuts += 2 * (step == 2)
            if step == 9:
                redis_server.kill()
                redis_server.start()

        found, result, _ = losses(sg.load(redis_server.url(name, proxy.port), cache_size=64_000), at_step=disturb)
    assert found == losses(local)[0]
    assert result.storage["retries"] >= 1


def test_the_password_is_in_no_error_run_or_checkpoint(redis_server, name, tmp_path, monkeypatch, capsys):
    sg.load(learnable()).save(url := redis_server.url(name))
    graph = sg.load(url, cache_size=1000)
    losses(graph, checkpoint=tmp_path / "checkpoints", quiet=False)[2].save(tmp_path / "run")
    texts = [path.read_bytes() + bytes(path) for path in tmp_path.rglob("*") if path.is_file()]
    texts += [str(part).encode() for part in (capsys.readouterr(), graph, data_of(graph).origin, sg.plan(graph))]
    for wrong, kind in {
        url.replace("@", "x@"): StorageError,
        url.replace("@", "/?#@"): OptionError,
        url + "/too/deep": OptionError,
        url + "-other": DataError,
    }.items():
        with pytest.raises(kind) as caught:
            sg.load(wrong)
        texts.append(str(caught.value).encode())
    assert not [text for text in texts if servers.PASSWORD.encode() in text]
    monkeypatch.setenv("REDIS_PASSWORD", servers.PASSWORD)
    assert sg.load(**data_of(graph).origin).num_nodes == 400
