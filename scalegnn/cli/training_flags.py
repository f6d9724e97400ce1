"""The flags that `train`, `plan`, `compare` and `cost` share, and what they build."""

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from scalegnn.checks import Checked
from scalegnn.cli.link_flags import link_defaults
from scalegnn.cli.output import quiet_stdout
from scalegnn.errors import OptionError
from scalegnn.options import (
    MESSAGE_PASSING,
    TYPED_MODELS,
    ModelOptions,
    SamplerOptions,
    SmoothingOptions,
    SourceOptions,
    TrainerOptions,
    changed,
    flag,
)

if TYPE_CHECKING:
    from torch import nn

    from scalegnn.graph.data import GraphData


@dataclass(frozen=True)
class TrainingFlags:
    loading: SourceOptions
    network: ModelOptions
    sampling: SamplerOptions
    training: TrainerOptions
    smoothing: SmoothingOptions
    typed: frozenset[str] = frozenset()  # the flags that the user or a recipe gave, even at their defaults

    @property
    def groups(self) -> tuple[Checked, ...]:
        return self.loading, self.network, self.sampling, self.training, self.smoothing

    def for_graph(self, graph: "GraphData") -> "TrainingFlags":
        """With the defaults that depend on the graph's task."""
        if graph.links is None:
            return self
        network, training = link_defaults(graph, self.network, self.training, self.typed)
        return replace(self, network=network, training=training)

    @property
    def trainer_options(self) -> TrainerOptions:
        return replace(self.training, correct_and_smooth=self.training.correct_and_smooth and vars(self.smoothing))

    def check(self) -> None:
        """Refuse flags that would do nothing, before the graph is loaded."""
        from scalegnn.algorithms.models import check_flags
        from scalegnn.sampling.named import build_sampler
        from scalegnn.training.own_model import import_builder

        check_flags(self.network)
        build_sampler(self.sampling, self.network.layers)
        if changed(self.smoothing) and not self.training.correct_and_smooth:
            raise OptionError(f"{flag(next(iter(changed(self.smoothing))))} goes with --correct-and-smooth.")
        if self.network.is_own:
            with quiet_stdout():
                import_builder(self.network.model)
        elif self.network.model not in (*MESSAGE_PASSING, *TYPED_MODELS, "lightgcn") and self.sampling.fanout:
            raise OptionError(f"The {self.network.model} model samples no neighbours. Leave out --fanout.")

    def model_for(self, graph: "GraphData") -> "nn.Module":
        from scalegnn.algorithms.models import build_model, inputs_of, outputs_of
        from scalegnn.embeddings.features import with_embeddings
        from scalegnn.engine.run import check_trainable
        from scalegnn.public_graph import Graph
        from scalegnn.training.own_model import build_seeded

        graph = with_embeddings(graph, self.training.node_embeddings)
        check_trainable(graph, needs_features=self.network.model != "label-propagation")
        if self.network.is_own:
            return build_seeded(self.network.model, Graph(graph), self.training.seed)
        widths = inputs_of(self.network, graph), outputs_of(self.network, graph)
        return build_model(self.network, *widths, self.training.seed)
