"""Problems with factors, solved by enumeration and by cvxpy."""

import itertools

import cvxpy as cp
import numpy as np

from dalcrf.factors import AllDifferent, Count, Table
from experiments.soak.oracle import shearers_shares


def random_problem(seed, nodes=6, labels=3, constrained=True):
    """Node scores, and one group of each kind."""
    chance = np.random.default_rng(seed)

    def scopes(count, size):
        return np.array([chance.choice(nodes, size, replace=False) for _ in range(count)])

    factors = [
        Table(scopes(2, 3), chance.normal(size=(2, labels, labels, labels))),
        Table(scopes(2, 2), chance.normal(size=(labels, labels))),
        Table(scopes(1, 1), chance.normal(size=(1, labels))),
        Table(scopes(1, 3), chance.normal(size=(1, labels, labels - 1, labels))),
    ]
    if constrained:
        rows = scopes(2, 4)
        rows[1, 2] = -1
        weights = chance.choice([-1.0, 0.5, 1.0, 2.0], rows.shape)
        factors += [
            Count(rows, [0, 1], lower=[-1, 0], upper=[1, 1.5], weights=weights),
            AllDifferent(scopes(1, 3)),
        ]
    return chance.normal(size=(nodes, labels)), factors


def _rows(group, labels):
    """Yield each constraint's nodes, labels, weights and bounds."""
    for row, nodes in enumerate(np.asarray(group.nodes)):
        live = nodes >= 0
        if isinstance(group, Count):
            yield (
                nodes[live],
                group.label[row][live],
                group.weights[row][live],
                group.lower[row],
                group.upper[row],
            )
        else:
            for label in range(labels):
                yield nodes[live], np.full(live.sum(), label), np.ones(live.sum()), 0, 1


def _tables(group):
    return zip(group.nodes, np.broadcast_to(group.scores, (len(group.nodes), *group.shape)), strict=True)


def enumerate_scores(node_scores, factors):
    """Return every labelling, and its score."""
    count, labels = node_scores.shape
    every = np.array(list(itertools.product(range(labels), repeat=count)))
    scores = node_scores[np.arange(count), every].sum(1)
    for group in factors:
        if isinstance(group, Table):
            for nodes, table in _tables(group):
                padded = np.pad(table, [(0, labels - k) for k in table.shape], constant_values=-np.inf)
                scores += padded[*every[:, nodes].T]
        else:
            for nodes, label, weights, lower, upper in _rows(group, labels):
                sums = (every[:, nodes] == label) @ weights
                scores[(sums < lower) | (sums > upper)] = -np.inf
    return every, scores


def relaxation(node_scores, factors, shannon=False, shearer=False):
    """Return the maximum over the local polytope, the nodes' marginals and each Table's."""

    cliques = [row for own in factors if isinstance(own, Table) and len(own.shape) > 1 for row in own.nodes]
    shares = iter(np.concatenate(shearers_shares(len(node_scores), cliques)))  # In the order of their use.

    def entropy(table):
        if shearer:
            return next(shares) * cp.sum(cp.entr(table))
        return cp.sum(cp.entr(table)) if shannon else 1 - cp.sum_squares(table)

    mu, tables = cp.Variable(node_scores.shape, nonneg=True), []
    terms, rules = [cp.sum(cp.multiply(node_scores, mu)), *map(entropy, mu)], [cp.sum(mu, 1) == 1]
    for group in factors:
        if not isinstance(group, Table):
            for nodes, label, weights, lower, upper in _rows(group, mu.shape[1]):
                rules += [weights @ mu[nodes, label] >= lower, weights @ mu[nodes, label] <= upper]
            continue
        tables.append([])
        for nodes, table in _tables(group):
            tables[-1].append(own := cp.Variable(table.size, nonneg=True))
            terms += [table.ravel() @ own, entropy(own) if table.ndim > 1 else 0]
            for node, index in zip(nodes, np.indices(table.shape), strict=True):
                rules.append((index.ravel() == np.arange(mu.shape[1])[:, None]) @ own == mu[node])
    value = cp.Problem(cp.Maximize(sum(terms)), rules).solve(cp.CLARABEL)
    return value, mu.value, [np.array([own.value for own in group]) for group in tables]
