"""Commands that overlap, are interrupted, or meet a damaged run."""

import json
import os
import shutil
import signal
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch

import scalegnn as sg
from scalegnn.cli import app
from scalegnn.comparison import compare
from scalegnn.errors import StorageError, WriterError
from scalegnn.graph.stored import GraphWriter
from scalegnn.inference import export
from scalegnn.training.run_store import Folder
from scalegnn.training.saved_runs import open_run
from tests.graphs import learnable, npz_file, sage_trainer

SMALL = ["--hidden", "16", "--layers", "2", "--epochs", "2"]
PREDICT = ["predict", "run", "--out", "out.csv", "--overwrite"]
WEIGHTS, CONFIG = Path("run/model.safetensors"), Path("run/config.json")
FIXTURES = Path(__file__).parents[1] / "fixtures"


def files_of(folder):
    return {path.name: path.read_bytes() for path in Path(folder).iterdir() if path.is_file()}


def meanwhile(monkeypatch, owner, name, *arguments):
    """When `owner.name` is first called, run another command on a thread. The list gets that command's error."""
    original, errors = getattr(owner, name), []

    def overlapped(*given, **keywords):
        monkeypatch.setattr(owner, name, original)
        with ThreadPoolExecutor(1) as thread:
            errors.append(thread.submit(app.app, list(arguments), standalone_mode=False).exception())
        return original(*given, **keywords)

    monkeypatch.setattr(owner, name, overlapped)
    return errors


@pytest.mark.parametrize("flags", [[], ["--overwrite"], ["--resume"]])
@pytest.mark.parametrize("store", ["folder", "s3"])
def test_of_two_overlapping_runs_the_second_is_refused_before_it_trains(cli, monkeypatch, request, store, flags):
    monkeypatch.setattr("scalegnn.storage.lease.RENEW_SECONDS", 0.05)
    out = request.getfixturevalue("s3").url if store == "s3" else "run"
    errors = meanwhile(monkeypatch, sg.Trainer, "fit", "train", "graph.npz", "--hidden", "8", "--out", out, *flags)
    cli("train", "graph.npz", *SMALL, "--out", out)
    assert [type(error) for error in errors] == [WriterError]
    assert f"Another process is writing {out}" in str(errors[0])
    assert open_run(out).model.hidden_channels == 16


@pytest.mark.parametrize("flag", ["--overwrite", "--resume"])
def test_a_run_that_fails_after_validating_leaves_a_finished_run(cli, monkeypatch, flag):
    cli("train", "graph.npz", *SMALL, "--out", "run")
    before, fit = files_of("run"), sg.Trainer.fit

    def failing(trainer, **options):
        assert fit(trainer, **options).best_epoch
        raise StorageError("The disk is gone.")

    monkeypatch.setattr(sg.Trainer, "fit", failing)
    assert "is gone" in cli("train", "graph.npz", *SMALL, "--epochs", 4, "--out", "run", flag, status=2)
    assert files_of("run") == before


def test_of_two_overlapping_imports_the_second_is_refused(cli, monkeypatch):
    npz_file("other.npz", learnable(seed=1))
    errors = meanwhile(monkeypatch, GraphWriter, "finish", "import", "other.npz", "--to", "stored", "--overwrite")
    cli("import", "graph.npz", "--to", "stored")
    assert [type(error) for error in errors] == [WriterError]
    assert torch.equal(sg.load("stored").to_pyg().x, learnable().x)


def test_of_two_overlapping_predictions_the_second_is_refused(cli, monkeypatch):
    cli("train", "graph.npz", *SMALL, "--out", "run")
    errors = meanwhile(monkeypatch, export, "write_predictions", "predict", "run", "--out", "out.csv", "--embeddings")
    assert cli("predict", "run", "--out", "out.csv")["nodes"] == 400
    assert [type(error) for error in errors] == [WriterError]
    assert not list(Path().glob(".*"))


def test_a_full_disk_leaves_the_earlier_run_and_nothing_else(tmp_path, monkeypatch):
    (trainer := sage_trainer(learnable())).save(tmp_path / "run")
    before, write = files_of(tmp_path / "run"), Folder.write
    trainer.fit(1)

    def full(folder, name, content):
        if name == "config.json":
            raise StorageError("No space left on device.")
        write(folder, name, content)

    monkeypatch.setattr(Folder, "write", full)
    with pytest.raises(StorageError, match="No space"):
        trainer.save(tmp_path / "run")
    assert files_of(tmp_path / "run") == before


def flipped(content, position):
    changed = bytearray(content)
    changed[position] ^= 1
    return bytes(changed)


def edit_config(change):
    change(config := json.loads(CONFIG.read_text()))
    CONFIG.write_text(json.dumps(config))


def test_damaged_weights_are_named(cli):
    cli("train", "graph.npz", *SMALL, "--seed", 1, "--out", "other")
    cli("train", "graph.npz", *SMALL, "--out", "run")
    whole = WEIGHTS.read_bytes()
    for content in (flipped(whole, -1), flipped(whole, 20), whole[:-4], b"", files_of("other")[WEIGHTS.name]):
        WEIGHTS.write_bytes(content)
        message = cli(*PREDICT, status=2)
        assert "model.safetensors is damaged or was replaced" in message
        assert "Copy the run again" in message
    WEIGHTS.unlink()
    assert "model.safetensors is missing" in cli(*PREDICT, status=2)


def test_a_cut_or_edited_configuration_is_named(cli):
    cli("train", "graph.npz", *SMALL, "--out", "run")
    whole = CONFIG.read_bytes()
    edits = [(b'"relu"', b'"tanh"'), (b'"multiclass"', b'"regression"'), (b'"graph"', b'"graf"'), (whole, b"[]")]
    for content in [whole.replace(*edit) for edit in edits] + [b"", b"\xff\xfe\x00", whole[: len(whole) // 2]]:
        assert content != whole
        CONFIG.write_bytes(content)
        assert "config.json" in cli(*PREDICT, status=2)
    cli("train", "graph.npz", *SMALL, "--out", "run", "--overwrite")
    edit_config(lambda config: None)  # another layout of the same values
    assert cli(*PREDICT)["nodes"] == 400


@pytest.mark.parametrize(
    "change",
    [
        lambda config: config.pop("model"),
        lambda config: config.update(graph=[]),
        lambda config: config["graph"].update(task="guessing"),
        lambda config: config["graph"].update(features=-1),
        lambda config: config["graph"].update(origin="graph.npz"),
        lambda config: config["model"]["options"].update(hidden=3),
        lambda config: config["model"]["options"].update(model="unknown"),
    ],
)
def test_an_edited_run_with_no_checksums_gets_a_message_too(cli, change):
    shutil.copytree(FIXTURES / "release-d3e8753/runs/sage", "run")
    open_run("run")
    edit_config(change)
    assert "config.json" in cli(*PREDICT, "--graph", "graph.npz", status=2)


def test_a_run_with_checksums_still_opens_and_its_checksums_still_count(cli):
    shutil.copytree(FIXTURES / "run-v1-checksums", "run")
    assert cli(*PREDICT, "--graph", "graph.npz")["nodes"] == 400
    WEIGHTS.write_bytes(flipped(WEIGHTS.read_bytes(), -4))
    assert "fails the checksum" in cli(*PREDICT, "--graph", "graph.npz", status=2)
    edit_config(lambda config: config.pop("xxh3_128"))  # as that message offers
    assert cli(*PREDICT, "--graph", "graph.npz")["nodes"] == 400


@pytest.mark.parametrize("source", ["stored", "graph.npz"])
def test_a_run_whose_graph_was_moved_says_what_to_do(cli, source):
    cli("import", "graph.npz", "--to", "stored")
    cli("train", source, *SMALL, "--out", "run")
    cli(*PREDICT)
    expected, moved = Path("out.csv").read_text(), f"moved-{source}"
    os.rename(source, moved)
    message = cli(*PREDICT, status=2)
    assert all(part in message for part in ("config.json", str(Path(source).resolve()), "has moved", "--graph"))
    cli(*PREDICT, "--graph", moved)
    assert Path("out.csv").read_text() == expected
    edit_config(lambda config: config["graph"]["origin"].update(source=moved))
    cli(*PREDICT)
    assert Path("out.csv").read_text() == expected


@pytest.fixture
def _ctrl_c_in_the_second_variant(request, monkeypatch):
    """Or another signal, if the test names one."""
    run = compare._run

    def interrupted(graph, variant, baseline):
        if variant.name != "baseline":
            signal.raise_signal(getattr(request, "param", signal.SIGINT))
        return run(graph, variant, baseline)

    monkeypatch.setattr(compare, "_run", interrupted)
    earlier = signal.signal(signal.SIGINT, signal.default_int_handler)  # a job in the background ignores it
    yield
    signal.signal(signal.SIGINT, earlier)


@pytest.mark.parametrize("_ctrl_c_in_the_second_variant", [signal.SIGINT, signal.SIGTERM], indirect=True)
@pytest.mark.usefixtures("_ctrl_c_in_the_second_variant", "cli")
def test_ctrl_c_in_compare_prints_and_saves_the_finished_rows(monkeypatch, capsys):
    flags = *SMALL, "--variants", "full", "--out", "report.html", "--json"  # a variant that every CPU can run
    monkeypatch.setattr(sys, "argv", ["scalegnn", "compare", "graph.npz", *flags])
    with pytest.raises(SystemExit) as ended:
        app.main()
    out, err = capsys.readouterr()
    (row,) = json.loads(out)["rows"]
    assert (ended.value.code, row["name"], row["status"]) == (130, "baseline", "ok")
    assert "Stopped after 1 of" in err
    assert f"{row['test']:.4f}" in Path("report.html").read_text(encoding="utf-8")


@pytest.mark.usefixtures("_ctrl_c_in_the_second_variant")
def test_ctrl_c_in_python_prints_the_finished_rows_and_carries_them(capsys):
    with pytest.raises(KeyboardInterrupt) as stopped:
        sg.compare(learnable(), variants={"full": {"sampler": "full"}}, epochs=1, quiet=True)
    assert [(row.name, row.status) for row in stopped.value.comparison.rows] == [("baseline", "ok")]
    assert str(stopped.value.comparison) in capsys.readouterr().err
