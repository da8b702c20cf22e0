"""OCR with a learned table on each three letters in a row, beside pairs alone. Both use IDAL with Gini."""

import numpy as np

import dalcrf
from experiments.benchmark.clock import timed
from experiments.common import cli, data, features, tuning, workloads


def word(pixels: np.ndarray, triples: bool) -> dalcrf.Graph:
    factors = [dalcrf.factors.Learned(np.arange(len(pixels) - 2)[:, None] + np.arange(3))] * triples
    return dalcrf.Graph(features.with_bias(pixels), dalcrf.chain_edges(len(pixels)), factors=factors)


def evaluate(train: data.Examples, test: data.Examples, triples: bool, quick: bool) -> dict[str, object]:
    """Choose λ on every fifth training word, then learn from all. Each letter gets its likeliest label."""
    (graphs, labels), (unseen, truth) = (([word(own, triples) for own in x], y) for x, y in (train, test))
    held = np.arange(len(graphs)) % 5 == 0

    def part(chosen: np.ndarray) -> tuple[list[dalcrf.Graph], list[np.ndarray]]:
        return tuple([own[at] for at in np.flatnonzero(chosen)] for own in (graphs, labels))

    def fit(examples: tuple, strength: float) -> dalcrf.FitResult:
        return dalcrf.fit(
            *workloads.joined(*examples), num_labels=26, regularization=strength, tolerance=0.05
        )

    def accuracy(model: dalcrf.Model, graphs: list[dalcrf.Graph], labels: list[np.ndarray]) -> float:
        starts, options = range(0, len(graphs), 100), {"method": "marginal", "tolerance": 1e-2}
        found = [dalcrf.predict(model, dalcrf.batch(graphs[at : at + 100]), **options) for at in starts]
        return np.mean(np.concatenate(found) == np.concatenate(labels))

    strength = (
        1
        if quick
        else tuning.search(lambda own: [accuracy(fit(part(~held), own).model, *part(held))]).strength
    )
    result, seconds = timed(lambda: fit((graphs, labels), strength))
    row = {"model": "pairs and triples" if triples else "pairs", "λ": strength, "epochs": int(result.epochs)}
    return row | {"seconds": seconds.wall, "test accuracy": accuracy(result.model, unseen, truth)}


if __name__ == "__main__":
    options = cli.parser(__doc__).parse_args()
    train, test = data.ocr_split(options.data, "small")
    # Every sixth test word.
    splits = [
        [own[:: 100 if options.quick else step] for own in side] for side, step in ((train, 1), (test, 6))
    ]
    cli.print_table(evaluate(*splits, triples, options.quick) for triples in (False, True))
