"""Follows docs/integrations.md with the real libraries, and writes what they recorded to found.json."""

import json
import re
import sys
from pathlib import Path

import torch
import torch.nn.functional as F

import scalegnn as sg

connections = []


def stay_offline(event, arguments):
    if event in ("socket.connect", "socket.getaddrinfo"):
        connections.append(repr(arguments))
        raise OSError("This test is offline.")


sys.addaudithook(stay_offline)
endings = []
sg.Callback.on_fit_end = lambda self, trainer, result: endings.append([result.stopped_by, result.valid])
torch.manual_seed(0)
page = {}
for code in re.findall(r"(?ms)^```python\n(.*?)^```", Path(sys.argv[1]).read_text(encoding="utf-8")):
    exec(code, page)


def trained(by_lightning):
    """The outputs after two epochs, of a model that also learns embeddings."""
    torch.manual_seed(0)
    model = page["GraphSAGE"](page["graph"].num_features + 4, 8, 2, page["graph"].num_classes)
    sampler = sg.sampling.Neighbor([3, 3], batch_size=128)
    runner = sg.Trainer(model, page["graph"], sampler=sampler, node_embeddings={"nodes": 4}, device="cpu", quiet=True)
    if by_lightning:
        page["lightning"].Trainer(max_epochs=2, accelerator="cpu", logger=False).fit(page["NodeClassifier"](runner))
    else:
        for batch in (batch for _ in range(2) for batch in runner.batches()):
            runner.optimizer.zero_grad()
            F.cross_entropy(runner.forward(batch), batch.y).backward()
            runner.optimizer.step()
    return runner.predict(range(20)).flatten().tolist()


client, run_id, trials = page["mlflow"].MlflowClient(), page["run"].info.run_id, page["study"].trials
found = {
    "trials": [[trial.state.name, max(trial.intermediate_values.values())] for trial in trials],
    "endings": endings[: len(trials)],
    "params": client.get_run(run_id).data.params,
    "logged": [[one.step, one.value] for one in client.get_metric_history(run_id, "valid_accuracy")],
    "epochs": [[epoch.epoch, epoch.valid] for epoch in page["result"].epochs],
    "lightning's steps": page["loop"].global_step,
    "by lightning": trained(by_lightning=True),
    "by hand": trained(by_lightning=False),
    "connections": connections,
}
Path("found.json").write_text(json.dumps(found))
