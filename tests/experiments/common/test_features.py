import numpy as np

from experiments.common import features


def test_with_bias_appends_a_one() -> None:
    assert features.with_bias(np.array([[2, 0]], np.uint8)).tolist() == [[2, 0, 1]]


def test_chunking_marks_the_ends_of_the_sentence() -> None:
    first, second = features.chunking([("The", "DT"), ("cat", "NN")])
    assert len(first) == 13
    assert (first["word[0]"], first["word[-1]"], first["pos[0,1]"]) == ("the", "<s>", "DT|NN")
    assert (second["word[-1]"], second["pos[1]"]) == ("the", "</s>")


def test_snake_edges_hold_their_ends_in_a_slot_per_direction() -> None:
    image = np.tile(np.uint8([0, 0, 255]), (2, 3, 1))
    image[0, 0] = 255, 0, 0
    nodes, edges, edge_features = features.snake_graph(image)
    assert nodes[0].reshape(9, 5).argmax(axis=1).tolist() == [3, 3, 3, 3, 0, 3, 3, 3, 3]
    assert edges.tolist() == [[0, 1], [1, 2], [3, 4], [4, 5], [0, 3], [1, 4], [2, 5]]
    np.testing.assert_array_equal(edge_features[0], np.r_[nodes[0], nodes[1], np.zeros(90)])
    np.testing.assert_array_equal(edge_features[4], np.r_[np.zeros(90), nodes[0], nodes[3]])


def test_pixel_features_are_independent_and_end_with_a_bias() -> None:
    image = np.random.default_rng(0).integers(256, size=(12, 16, 3), dtype=np.uint8)
    described = features.pixels(image)
    assert described.shape == (12, 16, 15) and described.dtype == np.float32
    assert np.linalg.matrix_rank(described.reshape(-1, 15)) == 15
    assert (described[..., -1] == 1).all()
