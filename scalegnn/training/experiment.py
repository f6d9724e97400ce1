"""`scalegnn.experiment`: one run for each of several seeds, beside the baselines."""

import dataclasses
import gc
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from torch import nn

from scalegnn.datasets.sources import load_data
from scalegnn.display import html_lines, html_table, new_figure, text_table
from scalegnn.errors import BudgetError, OptionError
from scalegnn.files import JsonObject
from scalegnn.graph.data import GraphData
from scalegnn.options import ExperimentOptions, FitOptions, SourceOptions, TrainerOptions, from_keywords, take
from scalegnn.progress import say, warn
from scalegnn.training.baselines import BASELINES, FEATURES_ALONE, baseline_model, baseline_options
from scalegnn.training.own_model import Builder
from scalegnn.training.phases import final_test
from scalegnn.training.seeds import (
    SAME_WEIGHTS,
    format_score,
    format_spread,
    model_of_seed,
    options_of_seed,
    shares_weights,
    spread_of,
)
from scalegnn.training.trainer import Trainer

if TYPE_CHECKING:
    from matplotlib.figure import Figure
    from pandas import DataFrame


@dataclass(frozen=True, kw_only=True, repr=False)
class Experiment:
    """What `scalegnn.experiment` returns. It prints as a table.

    A deviation is the sample standard deviation over the seeds, and None if there is only one. A score that was not
    computed is None too.

    Attributes:
        metric: the name of the score.
        valid_mean: the mean of the runs' best validation scores.
        valid_std: their deviation.
        test_mean: the mean of their test scores.
        test_std: their deviation.
        runs: for each seed, `Result.to_dict()` with the `seed`, its `test` score and all its `test_metrics`.
        baselines: the same means and deviations for "features alone" and "label propagation", if they were asked
            for. One that does not apply has no scores, and its `note` says why.
    """

    metric: str
    valid_mean: float | None
    valid_std: float | None
    test_mean: float | None
    test_std: float | None
    runs: list[JsonObject]
    baselines: dict[str, JsonObject]

    def _table(self) -> list[list[str]]:
        table = [["", f"Valid {self.metric}", f"Test {self.metric}"]]
        table += [[f"seed {run['seed']}", format_score(run["valid"]), format_score(run["test"])] for run in self.runs]
        for name, spread in ({"mean": vars(self)} | self.baselines).items():
            table.append([name, format_spread(spread, "valid"), format_spread(spread, "test")])
        return table

    def _notes(self) -> list[str]:
        return [f"{name}: {one['note']}" for name, one in self.baselines.items() if one["note"]]

    def __repr__(self) -> str:
        return "\n".join([text_table(self._table()), *self._notes()])

    def _repr_html_(self) -> str:
        return html_table(self._table()) + html_lines(self._notes())

    def to_dict(self) -> JsonObject:
        """The attributes as plain JSON values."""
        return dataclasses.asdict(self)

    def to_pandas(self) -> "DataFrame":
        """A row for each seed, with its scores, its best epoch, its steps and its time."""
        import pandas as pd

        columns = ["seed", "valid", "test", "best_epoch", "steps", "seconds", "stopped_by"]
        return pd.DataFrame(self.runs, columns=columns).set_index("seed")

    def plot(self) -> "Figure":
        """A Matplotlib figure: each seed's validation score by epoch, and the baselines' as level lines."""
        with new_figure(8, 4) as figure:
            axes = figure.subplots()
            for run in self.runs:
                known = [one for one in run["epochs"] if one["valid"] is not None]
                points = [one["epoch"] for one in known], [one["valid"] for one in known]
                axes.plot(*points, ".-", label=f"seed {run['seed']}")
            for (name, one), style in zip(self.baselines.items(), ("--", ":"), strict=False):
                if one["valid_mean"] is not None:
                    axes.axhline(one["valid_mean"], color="black", linestyle=style, label=name)
            axes.set(xlabel="Epoch", ylabel=f"Validation {self.metric}")
            axes.locator_params("x", integer=True)
            figure.legend(loc="outside right center", frameon=False)
        return figure


def experiment(
    graph: object, model: nn.Module | Builder | None = None, *, seeds: int = 5, baselines: bool = False, **options: Any
) -> Experiment:
    """Train and test once for each of several seeds, and give the mean and the deviation of the scores.

    The runs take place one after another in this process, on the same split. Their models are not kept.

    Args:
        graph: anything that `scalegnn.load` takes.
        model: a function that takes the Graph and returns a new module. It is called for each seed, with the random
            generators seeded. A module works too, but then every seed starts from a copy of its weights. The default
            is the command line's GraphSAGE.
        seeds: how many runs. Their seeds count up from the option `seed`, which is 0 by default.
        baselines: also score an MLP on the features alone, and label propagation on the edges alone.
        **options: those of `load`, the Trainer and `fit`. Each seed gets a folder of its own, such as `seed-0`, inside
            `checkpoint` and `tensorboard`.
    """
    if isinstance(graph, nn.Module):
        raise OptionError("`experiment` takes the graph first: experiment(graph, model).")
    fitting = from_keywords(FitOptions, take(options, FitOptions))
    numbers = ExperimentOptions(seeds=seeds, baselines=baselines).seeds_from(options.get("seed", TrainerOptions.seed))
    data = load_data(graph, **take(options, SourceOptions))
    if len(numbers) > 1 and shares_weights(model):
        warn(SAME_WEIGHTS)
    runs: list[JsonObject] = []
    for seed in numbers:
        own = options_of_seed(options, seed)
        runs.append({"seed": seed} | _tested(model_of_seed(model, data, own), data, own, fitting))
        say_scores(seed, runs[-1], options)
    others = score_baselines(data, options, fitting, numbers) if baselines else {}
    return Experiment(metric=runs[0]["metric"], runs=runs, baselines=others, **spread_of(runs))


def say_scores(seed: int, run: JsonObject, options: Mapping[str, object]) -> None:
    """As each seed ends, so that an interruption loses no score."""
    if not options.get("quiet"):
        say(f"Seed {seed} has ended: valid {format_score(run['valid'])}, test {format_score(run['test'])}.")


def _tested(model: nn.Module, graph: GraphData, options: Mapping[str, Any], fitting: FitOptions) -> JsonObject:
    gc.collect()  # or the last Trainer would count against this one's memory
    trainer = Trainer(model, graph, **options)
    return final_test(trainer, trainer.fit(**vars(fitting)), wanted=fitting.eval)[0]


def score_baselines(
    graph: GraphData, options: Mapping[str, object], fitting: FitOptions, seeds: Sequence[int]
) -> dict[str, JsonObject]:
    """`options` and `fitting` are the model's.

    The MLP trains until its validation stalls, since the model's few epochs might leave it too easy to beat.
    """
    validates = bool(graph.splits) and graph.labels is not None and len(graph.labels.labelled(graph.splits[0]["valid"]))
    length = FitOptions() if validates else FitOptions(epochs=fitting.epochs, max_steps=fitting.max_steps)
    found = {}
    for name in BASELINES:
        if not options.get("quiet"):
            say(f"Scoring a baseline: {name}.")
        own = baseline_options(name, options)
        try:
            if name == FEATURES_ALONE:
                runs = [_tested(baseline_model(name, graph, k), graph, own | {"seed": k}, length) for k in seeds]
            else:  # nothing in it is random
                runs = [_tested(baseline_model(name, graph, 0), graph, own, FitOptions())]
            found[name] = spread_of(runs) | {"note": ""}
        except (OptionError, BudgetError) as error:
            found[name] = spread_of([{"valid": None, "test": None}]) | {"note": str(error)}
    return found
