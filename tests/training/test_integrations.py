"""The examples of docs/integrations.md. They run in a process of their own, since those libraries keep global state."""

import json
from pathlib import Path

import pytest

import scalegnn as sg
from tests.graphs import learnable, sage_trainer
from tests.processes import python

HERE = Path(__file__).parent


def test_optuna_mlflow_and_lightning(tmp_path):
    page, offline = HERE.parents[1] / "docs/integrations.md", {"MLFLOW_DISABLE_TELEMETRY": "true", "DO_NOT_TRACK": "1"}
    done = python(HERE / "integrations_job.py", page, cwd=tmp_path, env=offline)
    assert done.returncode == 0, done.stderr
    found = json.loads((tmp_path / "found.json").read_text())
    assert found["connections"] == []

    endings = {"COMPLETE": "epochs", "PRUNED": "pruning"}
    assert {state for state, _ in found["trials"]} == endings.keys()
    assert found["endings"] == [[endings[state], best] for state, best in found["trials"]]

    assert [found["params"][name] for name in ("trainer.lr", "fit.epochs", "sampler.class")] == [
        "0.01",
        "5",
        "Neighbor",
    ]
    assert sorted(found["logged"]) == found["epochs"]

    assert found["lightning's steps"] == 5 * 4
    assert found["by lightning"] == pytest.approx(found["by hand"], abs=1e-5)


def test_a_logger_gets_the_settings_first_and_then_flat_numbers():
    seen = []

    class Logger(sg.Callback):
        def on_fit_start(self, trainer):
            seen.append(trainer.config)

        def on_epoch_end(self, trainer, epoch):
            seen.append(epoch.to_dict())

    result = sage_trainer(learnable(), callbacks=[Logger()]).fit(2, eval_every=2)
    config, unvalidated, validated = seen
    assert config == result.config
    assert validated.keys() - unvalidated.keys() == {"valid", "valid_accuracy", "valid_loss"}
    assert all(isinstance(value, int | float) for value in (*unvalidated.values(), *validated.values()))


def test_any_other_exception_of_a_callback_is_an_error():
    class Broken(sg.Callback):
        def on_epoch_end(self, trainer, epoch):
            raise KeyError("mine")

    with pytest.raises(KeyError, match="mine"):
        (trainer := sage_trainer(learnable(), callbacks=[Broken()])).fit(2)
    assert trainer.result.stopped_by == "error"
