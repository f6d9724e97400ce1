"""A typed graph whose values name their nodes and edges, and checks of the batches that are cut from it."""

import torch
from torch_geometric.data import HeteroData

SIZES = {"user": 30, "item": 45, "tag": 7, "alone": 3}
BUYS, BOUGHT, FOLLOWS = ("user", "buys", "item"), ("item", "rev_buys", "user"), ("user", "follows", "user")
TAGS, VIEWS, NEVER = ("tag", "marks", "item"), ("user", "views", "item"), ("item", "never", "tag")


def shop(time=None):
    """Tags are only sources, one relation is empty, two share their ends, and one type has no relation or features.

    `time` is "node" or "edge". The tags and their edges never have one. No two times are equal.
    """
    generator, data = torch.Generator().manual_seed(0), HeteroData(title="a shop")
    for name, size in SIZES.items():
        if name == "alone":
            data[name].num_nodes = size
            continue
        data[name].x = torch.randn(size, 4, generator=generator)
        data[name].number = torch.arange(size)
        if time == "node" and name != "tag":
            data[name].time = torch.randperm(size, generator=generator)
    for relation, count in {BUYS: 120, BOUGHT: 100, FOLLOWS: 70, TAGS: 40, VIEWS: 50, NEVER: 0}.items():
        sources, targets = SIZES[relation[0]], SIZES[relation[2]] - 2
        pairs = torch.randperm(sources * targets, generator=generator)[:count]
        data[relation].edge_index = torch.stack([pairs // targets, pairs % targets])
        data[relation].edge_number = torch.arange(count)
        if time == "edge" and relation != TAGS:
            data[relation].time = torch.randperm(count, generator=generator)
    return data


def check_cut_from(batch, data):
    assert batch.title == "a shop"
    for name in ("user", "item", "tag"):
        assert torch.equal(batch[name].number, batch[name].n_id)
        assert torch.equal(batch[name].x, data[name].x[batch[name].n_id])
    assert batch["alone"].num_nodes == 0
    for relation in data.edge_types:
        (sources, targets), ids = batch[relation].edge_index, batch[relation].e_id
        ends = torch.stack([batch[relation[0]].n_id[sources], batch[relation[2]].n_id[targets]])
        assert torch.equal(ends, data[relation].edge_index[:, ids])
        assert torch.equal(batch[relation].edge_number, ids)
        if "batch" in batch[relation[0]]:
            assert torch.equal(batch[relation[0]].batch[sources], batch[relation[2]].batch[targets])


def contents(batch):
    """Everything in a batch, as plain values that compare exactly."""
    return {
        (getattr(store, "_key", None), key): (value.dtype, value.tolist()) if torch.is_tensor(value) else value
        for store in batch.stores
        for key, value in store.items()
    }


def times_of(data, relation):
    """Each edge's time, which is its source's if the nodes have them."""
    if "time" in data[relation[0]]:
        return data[relation[0]].time[data[relation].edge_index[0]]
    return data[relation].get("time")


def by_target(data):
    """Sorted by target and then by time, for `is_sorted=True`. PyG's own sort leaves ties in any order."""
    for relation, store in data.edge_items():
        times = times_of(data, relation)
        order = (1000 * store.edge_index[1] + (0 if times is None else times)).argsort()
        store.edge_index = store.edge_index[:, order]
        if "time" in store:
            store.time = store.time[order]
    return data
