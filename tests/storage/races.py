"""Writers that race for one graph or run, and are killed: `python -m tests.storage.races graph|run PLACE ROUNDS`.

Each writer and each reader is forked from this process, which has imported everything and never touches the store.
It fails at the first graph or run that is not whole, and otherwise prints how the writers ended, as JSON.
"""

import gc
import itertools
import json
import multiprocessing
import os
import random
import signal
import statistics
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

import safetensors.torch
import torch

import scalegnn as sg
from scalegnn.errors import DataError, WriterError
from scalegnn.public_graph import data_of
from scalegnn.storage import lease, stores, upload  # noqa: F401
from scalegnn.training.saved_runs import read_run, save_run
from scalegnn.urls import is_url
from tests.graphs import edge_list, learnable

FORK = multiprocessing.get_context("fork")
FILE_EVENTS = ("open", "os.rename", "os.remove", "os.mkdir", "os.rmdir")
VERSIONS = 3


class Graphs:
    """Graphs that differ in every array's content. `read` gives the number of the one that is stored."""

    def __init__(self):
        self.folder = tempfile.TemporaryDirectory()
        self.graphs = []
        for number in range(VERSIONS):
            path = Path(self.folder.name, str(number))
            sg.load(learnable(100 + 20 * number, seed=number)).save(path)
            self.graphs.append(sg.load(path))
        self.contents = [self.content(graph) for graph in self.graphs]

    def content(self, graph):
        data = graph.to_pyg()
        return data.x.tolist(), edge_list(data), data.y.tolist(), data.train_mask.tolist()

    def write(self, number, place):
        self.graphs[number].save(place)

    def read(self, place):
        with tempfile.TemporaryDirectory() as cache:  # a cache could hide an array that the store has lost
            graph = sg.load(place, **({"cache_dir": cache} if is_url(place) else {}))
            data_of(graph).verify()
            return self.contents.index(self.content(graph))


class Runs:
    """Each run has its number in its configuration, and in all of its weights."""

    def __init__(self):
        self.models = [torch.nn.Linear(64, 64, bias=False) for _ in range(VERSIONS)]
        for number, model in enumerate(self.models):
            torch.nn.init.constant_(model.weight, number)

    def write(self, number, place):
        save_run(place, self.models[number], {"graph": {"origin": None}, "number": number}, {"number": number}, 60)

    def read(self, place):
        config, weights = read_run(place)
        assert (safetensors.torch.load(weights)["weight"] == config["number"]).all()
        return config["number"]


def kill_before_operation(number, place):
    """Kill this process before it opens, renames or deletes that many files, or sends that many requests."""
    count = itertools.count()

    def operation():
        if next(count) == number:
            os.kill(os.getpid(), signal.SIGKILL)

    def counted_request(store, *arguments):
        operation()
        return request(store, *arguments)

    if is_url(place):
        request, stores.WritableStore._request = stores.WritableStore._request, counted_request
    else:
        sys.addaudithook(lambda event, arguments: operation() if event in FILE_EVENTS else None)


class Child:
    """Calls `function` in a forked process."""

    def __init__(self, function, *arguments):
        self.answers, sender = FORK.Pipe(duplex=False)
        self.process = FORK.Process(target=lambda: sender.send(function(*arguments)))
        self.process.start()

    def result(self):
        self.process.join(120)
        if self.process.exitcode in (-signal.SIGKILL, -signal.SIGALRM):
            return "killed"
        assert self.process.exitcode == 0, f"a child ended with {self.process.exitcode}"
        return self.answers.recv()


def write(kind, number, place, last_operation=None, lifetime=None):
    if last_operation is not None:
        kill_before_operation(last_operation, place)
    if lifetime is not None:
        signal.signal(signal.SIGALRM, signal.SIG_DFL)  # which ends the process wherever it is, as SIGKILL does
        signal.setitimer(signal.ITIMER_REAL, lifetime)
    try:
        kind.write(number, place)
    except WriterError:
        return "refused"
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
    return "wrote"


def write_beside_another(together, delay, *arguments):
    together.wait(60)
    time.sleep(delay)
    return write(*arguments)


def seconds_to_write(kind, number, place):
    began = time.monotonic()
    kind.write(number, place)
    return time.monotonic() - began


def read(kind, place):
    try:
        return kind.read(place)
    except DataError as error:
        return str(error)


def race(kind, place, rounds):
    """Two writers start at about the same time. In three races of four, one or both are to be killed."""
    generator, endings, stored = random.Random(0), Counter(), 0
    seconds = statistics.median(Child(seconds_to_write, kind, number, place).result() for number in (1, 2, stored))
    for round_number in range(rounds):
        numbers, together = [number for number in range(VERSIONS) if number != stored], FORK.Barrier(2)
        doomed = [(), (0,), (1,), (0, 1)][round_number % 4]
        delays = 0, generator.choice([0, generator.uniform(0, seconds)])
        lifetimes = [generator.uniform(1e-4, seconds) if writer in doomed else None for writer in range(2)]
        writers = [
            Child(write_beside_another, together, delay, kind, number, place, None, lifetime)
            for delay, number, lifetime in zip(delays, numbers, lifetimes, strict=True)
        ]
        while multiprocessing.active_children():  # this reaps a killed writer, so that the other sees that it is gone
            time.sleep(0.005)
        outcomes = dict(zip(numbers, [writer.result() for writer in writers], strict=True))

        allowed = {number for number, outcome in outcomes.items() if outcome != "refused"}
        if "wrote" not in outcomes.values():
            assert "killed" in outcomes.values(), "both writers were refused"
            allowed.add(stored)
        stored = Child(read, kind, place).result()
        assert stored in allowed, f"race {round_number} ended as {outcomes}, and left {stored!r}"
        endings[" and ".join(sorted(outcomes.values()))] += 1
    assert Child(write, kind, 0, place).result() == "wrote"
    return endings


def kill_in_turn(kind, place, stride):
    """Writer after writer is killed, each `stride` operations later than the last, until one finishes.

    Each finds what the one before it left.
    """
    endings, stored = Counter(), Child(read, kind, place).result()
    for operation in itertools.count(0, stride):
        number = 1 if stored == 0 else 0
        outcome = Child(write, kind, number, place, operation).result()
        earlier, stored = stored, Child(read, kind, place).result()
        if outcome == "wrote":
            assert stored == number
            return endings
        assert outcome == "killed"
        assert stored in (earlier, number), f"a kill before operation {operation} left {stored!r}"
        endings["new" if stored == number else "old" if isinstance(stored, int) else "nothing"] += 1


def main(kind_name, place, rounds):
    torch.set_num_threads(1)
    lease.RENEW_SECONDS = 0.5
    kind = {"graph": Graphs, "run": Runs}[kind_name]()
    gc.freeze()
    kills = kill_in_turn(kind, place, 13)  # in a place that is empty at first
    kills += kill_in_turn(kind, place, 5 if is_url(place) and int(rounds) < 100 else 1)  # requests are slow
    print(json.dumps({"kills": kills, "races": race(kind, place, int(rounds))}))
    gc.unfreeze()


if __name__ == "__main__":
    main(*sys.argv[1:])
