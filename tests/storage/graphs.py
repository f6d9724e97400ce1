import torch
from torch_geometric.data import Data

import scalegnn as sg
from tests.graphs import sage_trainer, with_split


def communities(nodes=4000, groups=40, weighted=False):
    """Shuffled ids; edges mostly inside groups, each of one class; a few hubs; some self-loops."""
    generator = torch.Generator().manual_seed(0)
    size, order = nodes // groups, torch.randperm(nodes, generator=generator)
    sources = torch.arange(nodes).repeat(6)
    targets = sources // size * size + torch.randint(size, sources.shape, generator=generator)
    targets[::20] = torch.randint(groups, targets[::20].shape, generator=generator) * size
    y = torch.empty(nodes, dtype=torch.long).index_put_((order,), torch.arange(nodes) // size % 4)
    x = torch.randn(nodes, 32, generator=generator)
    x[torch.arange(nodes), y] += 1
    edges = order[torch.stack([torch.cat([sources, targets]), torch.cat([targets, sources])])]
    data = Data(x=x * (x.abs() > 0.3), edge_index=edges, y=y)
    if weighted:
        data.edge_weight = 0.5 + torch.rand(edges.shape[1], generator=generator)
    return with_split(data)


class Losses(sg.Callback):
    def __init__(self, at_step=lambda step: None):
        self.values, self.at_step = [], at_step

    def on_step_end(self, trainer, step, loss):
        self.values.append(loss)
        self.at_step(step)


def losses(graph, epochs=2, at_step=lambda step: None, **options):
    seen = Losses(at_step)
    trainer = sage_trainer(graph, batch_size=200, dropout=0.3, callbacks=[seen], **options)
    return seen.values, trainer.fit(epochs), trainer


def objects(s3):
    return {one["path"].removeprefix(s3.prefix + "/"): one["size"] for one in s3.bucket.list(s3.prefix).collect()}


def bytes_in(folder):
    return sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())
