"""Independent answers, written from the definitions and sharing no code with the library."""

from itertools import combinations, product

import numpy as np
import pandas as pd


def states_of(sizes):
    return np.array(list(product(*map(range, sizes))))


def random_counts(sizes, seed, rows=2000, spread=0.6):
    """A count table drawn from a model with random terms up to order three. Columns are a, b, ..."""
    rng, states = np.random.default_rng(seed), states_of(sizes)
    energy = np.zeros(len(states))
    for order in (1, 2, 3):
        for term in combinations(range(len(sizes)), order):
            if order == 1 or rng.random() < 0.5:
                energy += rng.normal(0, spread, [sizes[i] for i in term])[tuple(states[:, term].T)]
    table = pd.DataFrame(states, columns=list("abcdefghijklmnop"[: len(sizes)]))
    return table.assign(count=rng.multinomial(rows, np.exp(energy) / np.exp(energy).sum()))


def expand(table):
    """One row per observation."""
    return table.loc[table.index.repeat(table["count"])].drop(columns="count").reset_index(drop=True)


def noisy_xor(columns, rows=4000, seed=0):
    """Independent coins x0, x1, ..., except that x2 is x0 XOR x1 nine times in ten."""
    rng = np.random.default_rng(seed)
    bits = rng.integers(2, size=(rows, columns))
    bits[:, 2] = bits[:, 0] ^ bits[:, 1] ^ (rng.random(rows) < 0.1)
    return pd.DataFrame(bits, columns=[f"x{i}" for i in range(columns)])


def pseudo_from_joint(log_joint):
    """The pseudo-log-likelihood of every cell of a table of log-probabilities."""
    return sum(
        log_joint - np.logaddexp.reduce(log_joint, axis=axis, keepdims=True) for axis in range(log_joint.ndim)
    )


def convex_optimum(
    table,
    lam,
    *,
    loss,
    parameterization="full",
    penalty="hierarchical",
    max_order=None,
    order_factor=2,
    ridge=0,
    tally=None,
):
    """The optimal objective, by cvxpy, for a count table that lists every state in order."""
    import cvxpy as cp

    states, shares = table.drop(columns="count").to_numpy(), table["count"].to_numpy() / table["count"].sum()
    sizes = states.max(axis=0) + 1
    energy = sum(
        np.eye(size)[column] @ cp.Variable(size) for column, size in zip(states.T, sizes, strict=True)
    )
    weights, constraints = {}, []
    for order in range(2, (max_order or len(sizes)) + 1):
        for term in combinations(range(len(sizes)), order):
            shape, own = sizes[list(term)], states[:, term]
            features = np.stack([(own == label).all(axis=1) for label in range(shape.min())], axis=1)
            if parameterization == "ising":
                features = features.sum(axis=1, keepdims=True)
            elif parameterization != "weighted_ising":
                features = np.eye(shape.prod())[np.ravel_multi_index(own.T, shape)]
            weights[term] = cp.Variable(features.shape[1])
            energy += features.astype(float) @ weights[term]
            if parameterization == "contrast":
                constraints += [weights[term][lines].sum(axis=1) == 0 for lines in _lines(shape)]

    by_tally = cp.Variable(len(sizes) + 1)
    if tally is not None:
        energy += by_tally[(states == tally).sum(axis=1)]

    if loss == "exact":
        objective = cp.log_sum_exp(energy) - shares @ energy
    else:
        objective = sum(
            shares[lines].sum(axis=1) @ cp.log_sum_exp(energy[lines], axis=1) - shares @ energy
            for lines in _lines(sizes)
        )
    for term, own in weights.items():
        group = [w for other, w in weights.items() if set(term) <= set(other)]
        size = {
            "hierarchical": cp.norm(cp.hstack(group)),
            "group": cp.norm(own),
            "ridge": cp.sum_squares(own),
        }
        objective += (
            lam
            * order_factor ** (len(term) - 2)
            * (size[penalty] + ridge * size["ridge"] if ridge else size[penalty])
        )
    if tally is not None:
        objective += cp.sum_squares(cp.diff(by_tally, 2) / 0.5) / (2 * table["count"].sum())
    return cp.Problem(cp.Minimize(objective), constraints).solve(solver="CLARABEL", canon_backend="SCIPY")


def _lines(shape):
    """For each axis, the cell numbers of every line along it."""
    cells = np.arange(np.prod(shape)).reshape(shape)
    return [np.moveaxis(cells, axis, -1).reshape(-1, size) for axis, size in enumerate(shape)]
