from types import SimpleNamespace

import matplotlib.pyplot as plt
import numpy as np
import pytest

from dalcrf import Graph, fit, plot

# Drawing fails if matplotlib reads this as maths.
TEXT = r"_$\notacommand$"
MODEL = SimpleNamespace(edge_weights=np.arange(16.0).reshape(2, 2, 2, 2) - 12)


@pytest.fixture(autouse=True)
def close_figures():
    yield
    plt.close("all")


def test_a_label_has_one_colour_in_every_panel_and_void_has_none():
    figure = plot.segmentation(np.zeros((1, 3), np.uint8), [[1, 2, 2]], [[2, 255, -1]], ignore_label=255)
    predicted, truth = (ax.images[0].get_array()[0] for ax in figure.axes[1:])
    legend = figure.axes[-1].get_legend()
    assert [text.get_text() for text in legend.get_texts()] == ["1", "2"]
    np.testing.assert_allclose(predicted[:2], [patch.get_facecolor() for patch in legend.get_patches()])
    np.testing.assert_array_equal(truth[0], predicted[1])
    assert truth[1:, 3].tolist() == [0, 0]


def test_segmentation_compares_predictions_on_given_axes_and_keeps_text():
    figure, axes = plt.subplots(1, 3)
    assert plot.segmentation([[0.0, 1.0]], {TEXT: [[TEXT, "b"]], "CRF": [["b", "b"]]}, axes=axes) is figure
    figure.canvas.draw()
    assert [ax.get_title() for ax in axes] == ["Image", TEXT, "CRF"]
    assert axes[-1].get_legend().get_texts()[0].get_text() == TEXT


def test_convergence_draws_only_valid_entries():
    history = {"epoch": [10, 20, 0], "primal": [8, 4, 0], "gap": [4, 1, 0], "residual": [0.1, 0, 0]}
    figure = plot.convergence(SimpleNamespace(history=history | {"valid": [True, True, False]}), title=TEXT)
    figure.canvas.draw()
    gap, residual = figure.axes[0].lines
    assert gap.get_xydata().tolist() == [[10, 0.5], [20, 0.25]]
    assert residual.get_ydata().tolist() == [0.1, 0]


def test_pair_weights_shows_the_chosen_table_centred_on_zero():
    figure, ax = plt.subplots()
    estimator = SimpleNamespace(model_=MODEL, classes_=np.array([TEXT, "b"]))
    assert plot.pair_weights(estimator, edge_type=1, title=TEXT, ax=ax) is figure
    figure.canvas.draw()
    assert ax.images[0].get_array().tolist() == [[-4, -3], [-2, -1]]
    assert ax.images[0].get_clim() == (-4, 4)
    assert [label.get_text() for label in ax.get_yticklabels()] == [TEXT, "b"]


def test_a_real_fit_is_drawn_as_it_ended():
    result = fit(Graph([[1.0], [0.2], [-0.1], [-1.0]], [[0, 1], [1, 2], [2, 3], [3, 0]]), [0, 0, 1, 1])
    gap, residual = plot.convergence(result).axes[0].lines
    np.testing.assert_allclose(gap.get_xydata()[-1], [result.epochs, result.gap / result.primal], rtol=1e-5)
    assert residual.get_ydata()[-1] == result.residual
    table = plot.pair_weights(result.model).axes[0].images[0].get_array()
    np.testing.assert_array_equal(table, result.model.edge_weights[0, 0])


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: plot.segmentation(np.eye(2), [0, 1, 1, 0]), r"Predicted has shape \[4\].*\[2, 2\]"),
        (lambda: plot.segmentation([[0]], [[3]], label_names=["a"]), r"must name every label in \[3\]"),
        (lambda: plot.segmentation([[0]], [[0]], axes=[plt.gca()]), "2 panels to draw, but 1 axes"),
        (lambda: plot.pair_weights(MODEL, feature=2), "feature must be from 0 to 1"),
        (lambda: plot.pair_weights(MODEL, label_names=["a"]), "2 labels, but there are 1 names"),
    ],
)
def test_bad_input_names_its_cause(call, message):
    with pytest.raises(ValueError, match=message):
        call()


def test_missing_labels_are_blank_and_every_band_can_show():
    bands = np.dstack([np.zeros((1, 2, 3)), [[0.0, 1.0]]])
    figure = plot.segmentation(bands, [["sky", "sea"]], [["sky", None]], alpha=False)
    picture, predicted, truth = (ax.images[0].get_array() for ax in figure.axes)
    assert picture[0, 1].tolist() == [0, 0, 1]
    assert truth[0].tolist() == [predicted[0, 0].tolist(), [0, 0, 0, 0]]
