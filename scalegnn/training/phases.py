"""What a whole run does around `fit`: preparing, testing and saving.

The commands and experiments need these. They are not methods of the Trainer, since every method is a promise to users.
"""

from scalegnn.errors import OptionError
from scalegnn.files import JsonObject, PathLike
from scalegnn.tasks.classes import NO_CONFUSION, ClassScores
from scalegnn.training.result import Result, jsonable
from scalegnn.training.trainer import Trainer


def prepare(trainer: Trainer) -> float:
    """Propagate features and place the graph now, and not in the first step. Returns all preprocessing's seconds."""
    trainer._prepare()
    return trainer._history.preprocessing.seconds["all"]


def check_has_classes(trainer: Trainer, *, one_a_node: bool) -> None:
    """Refuse now, and not after training, to score a run by class."""
    task = trainer._evaluation.task_with_classes()
    task.items("test")
    if one_a_node and task.name == "multilabel":
        raise OptionError(NO_CONFUSION)


def final_test(
    trainer: Trainer, result: Result, *, wanted: bool = True, by_class: bool = False
) -> tuple[JsonObject, ClassScores | None]:
    """The result as JSON, with the scores of the test split if there is one; and those of each class."""
    evaluation, fanout = trainer._evaluation, trainer._options.eval_fanout
    document = result.to_dict() | {"test": None, "test_metrics": None, "sampled_evaluation": False}
    if not (wanted and evaluation.has("test")):
        return document, None
    with trainer._inference("evaluate"):
        predicted = evaluation.predict("test", fanout, smoothed=True, show=not trainer._options.quiet)
        scores, classes = evaluation.score_of(predicted), evaluation.by_class(predicted) if by_class else None
    is_sampled = bool(fanout) or evaluation.on_original.has_sampled
    document |= {"test": scores[result.metric], "test_metrics": scores, "sampled_evaluation": is_sampled}
    if baseline := evaluation.baseline("test"):
        valid = result.baseline["valid"] if result.baseline else None
        document["baseline"] = {"method": baseline.method, "valid": valid, "test": baseline.score}
    return jsonable(document), classes


def save_with(trainer: Trainer, path: PathLike, history: JsonObject | None, retry_seconds: float) -> None:
    """`Trainer.save`, with another history than the latest result."""
    trainer._save(path, history, retry_seconds)
