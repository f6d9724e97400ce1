import numpy as np
import pytest
import torch
from sklearn import metrics

import scalegnn as sg
from scalegnn.errors import OptionError
from scalegnn.tasks.classes import of_classes
from tests.graphs import awkward, sage_trainer


@pytest.mark.parametrize(("classes", "outputs"), [(5, 5), (5, 7), (2, 2), (2, 1)])
def test_scores_by_class_are_scikit_learns(classes, outputs, tmp_path):
    data = awkward(300, classes=classes)
    data.y[data.test_mask & (data.y == 3)] = 0  # a class that the split lacks
    trainer = sage_trainer(data, outputs, lr=0.02)
    trainer.fit(3, eval=False)
    out, y = trainer.predict()[data.test_mask], data.y[data.test_mask]
    predicted = out.argmax(1) if outputs > 1 else (out[:, 0] > 0).long()
    found = trainer.class_scores("test")
    labels = range(len(found.names))
    expected = metrics.precision_recall_fscore_support(y, predicted, labels=labels, zero_division=0)
    np.testing.assert_allclose(found.to_pandas().to_numpy().T, expected)
    assert np.array_equal(found.confusion(), metrics.confusion_matrix(y, predicted, labels=labels))
    assert found.macro_f1 == pytest.approx(metrics.f1_score(y, predicted, average="macro"))
    trainer.save(tmp_path / "run")
    loaded = sg.load_run(tmp_path / "run", graph=data, quiet=True)
    assert loaded.class_scores("test").to_dict() == found.to_dict()
    assert loaded.config["trainer"] == trainer.config["trainer"]


def test_each_target_of_a_multilabel_task_is_scored_where_it_is_known():
    data = awkward(300)
    data.y = (torch.rand(300, 3) < 0.5).float()
    data.y[::7, 1] = torch.nan
    trainer = sage_trainer(data, monitor="macro_f1")
    out, y = trainer.predict()[data.val_mask], data.y[data.val_mask]
    expected = [metrics.f1_score(y[known, k], out[known, k] > 0) for k, known in enumerate(~y.isnan().T)]
    np.testing.assert_allclose(trainer.class_scores().f1, expected)
    assert trainer.evaluate()["macro_f1"] == pytest.approx(np.mean(expected))
    with pytest.raises(OptionError, match="no confusion matrix"):
        trainer.class_scores().plot()


def test_regression_has_no_classes():
    data = awkward()
    data.y = data.y + 0.5
    with pytest.raises(OptionError, match="regression task has none"):
        sage_trainer(data).class_scores()


def test_many_classes_are_shown_by_the_largest_and_names_stay_text():
    y = np.concatenate([np.arange(10_000), [7] * 3, [9] * 4])
    predicted = np.concatenate([np.arange(10_000), [9, 9, 5], [9] * 4])
    found = of_classes(predicted, y, 10_000, ["", *(f"<b>${k}$" for k in range(1, 10_000))], "test")
    figure = found.plot(classes=2)
    axes = figure.axes[0]
    assert [label.get_text() for label in axes.get_yticklabels()] == ["<b>$7$", "<b>$9$", "(9,998 more)"]
    assert axes.images[0].get_array().tolist() == [[25, 50, 25], [0, 100, 0], [0, 0, 100]]
    assert figure._repr_png_().startswith(b"\x89PNG")
    assert "<b>" not in found._repr_html_()
    assert str(found).splitlines()[1].split()[0] == "0"
    assert str(found).splitlines()[-2].split() == ["(9,950", "more)", "9,950"]
