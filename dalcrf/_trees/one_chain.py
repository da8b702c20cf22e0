"""`sum_product` for one chain with one table, such as a sentence, in less time than scheduling takes."""

import numpy as np


def sum_over_chain(scores: np.ndarray, table: np.ndarray, strength: float) -> tuple[np.ndarray, float]:
    """Return a chain's marginals, and γ log Z. With no labelling, that is -inf. Nothing is checked.

    Args:
        scores: [nodes, K], with one node or more. Here and in the table, -inf forbids.
        table: [K, K]. Rows are the earlier label.
        strength: γ.
    """
    # Sums along the chain are not shifted, so they need double precision.
    scores, table = scores.astype(np.float64) / strength, table.astype(np.float64) / strength
    tables, terms = np.stack([table, table.T], 1), np.stack([scores, scores[::-1]], 1)
    messages = np.zeros_like(terms)  # Forward and backward, side by side.
    for sent, term, received in zip(messages, terms, messages[1:], strict=False):
        np.logaddexp.reduce(tables + (sent + term).T[..., None], out=received)
    logs = scores + messages[:, 0] + messages[::-1, 1]
    totals = np.logaddexp.reduce(logs, 1, keepdims=True)
    return np.exp(logs - np.nan_to_num(totals)), strength * totals.item(0)
