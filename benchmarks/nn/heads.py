"""A small network with a CRF head, against the same network with independent outputs.

    python -m benchmarks nn.heads DATA_FOLDER [TABLE ...]

Both train in minibatches under `jit`, and keep the epoch that scores best on a fifth of the training rows.
"""

import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax

import jaxhllm as hllm
from benchmarks.harness import read

SEEDS, EPOCHS, BATCH, WIDTH, DROPOUT = 5, 100, 32, 64, 0.5
LEARNING_RATE, TERM_LEARNING_RATE, LAM = 1e-3, 1e-2, 0.005


class Independent(eqx.Module):
    """The usual head: a sigmoid for each label."""

    linear: eqx.nn.Linear

    def log_prob(self, features: jax.Array, labels: jax.Array) -> jax.Array:
        return -optax.sigmoid_binary_cross_entropy(self.linear(features), labels).sum()

    def mode(self, features: jax.Array) -> jax.Array:
        return self.linear(features) > 0


class Network(eqx.Module):
    hidden: eqx.nn.Linear
    head: Any

    def features(self, x: jax.Array, key: jax.Array | None = None) -> jax.Array:
        return eqx.nn.Dropout(DROPOUT, inference=key is None)(jax.nn.relu(self.hidden(x)), key=key)


def loss(network: Network, X: jax.Array, Y: jax.Array, key: jax.Array | None = None) -> jax.Array:
    features = jax.vmap(network.features)(X, None if key is None else jax.random.split(key, len(X)))
    return -jax.vmap(network.head.log_prob)(features, Y).mean()


@jax.jit
def exact_match(network: Network, X: jax.Array, Y: jax.Array) -> jax.Array:
    return (jax.vmap(network.head.mode)(jax.vmap(network.features)(X)) == Y).all(axis=1).mean()


def build(crf: bool, inputs: int, labels: int, seed: int) -> Network:
    first, second = jax.random.split(jax.random.key(seed))
    if crf:
        head = hllm.nn.CRF([2] * labels, WIDTH, max_order=3, key=second)
    else:
        head = Independent(eqx.nn.Linear(WIDTH, labels, key=second))
    return Network(eqx.nn.Linear(inputs, WIDTH, key=first), head)


def stepper(optimizer: optax.GradientTransformation) -> Callable:
    @jax.jit
    def step(carry: tuple, batch: tuple) -> tuple[tuple, None]:
        network, state, key = carry
        key, own = jax.random.split(key)
        updates, state = optimizer.update(jax.grad(loss)(network, *batch, own), state, network)
        return (optax.apply_updates(network, updates), state, key), None

    return step


def train(network: Network, state: Any, epoch: Callable, X: np.ndarray, Y: np.ndarray, seed: int) -> Network:
    random, carry = np.random.default_rng(seed), (network, state, jax.random.key(seed))
    held_out, rows = np.split(random.permutation(len(X)), [len(X) // 5])
    best = np.inf
    for _ in range(EPOCHS):
        batches = random.permutation(rows)[: len(rows) // BATCH * BATCH].reshape(-1, BATCH)
        carry = epoch(carry, (X[batches], Y[batches]))
        if (score := jax.jit(loss)(carry[0], X[held_out], Y[held_out])) < best:
            best, network = score, carry[0]
    return network


def microseconds(work: Callable, carry: tuple, batch: tuple, calls: int) -> float:
    """The best of ten runs of several calls."""
    times = []
    for _ in range(10):
        start = time.perf_counter()
        for _ in range(calls):
            carry = work(carry, batch)
        jax.block_until_ready(carry)
        times.append(1e6 * (time.perf_counter() - start) / calls)
    return min(times)


def measure(crf: bool, X: np.ndarray, Y: np.ndarray, X_test: np.ndarray, Y_test: np.ndarray) -> str:
    optimizer = optax.adam(LEARNING_RATE)
    if crf:
        optimizer = hllm.optim.adam(LEARNING_RATE, LAM, term_learning_rate=TERM_LEARNING_RATE)
    step, scores = stepper(optimizer), []
    epoch = jax.jit(lambda carry, batches: jax.lax.scan(step, carry, batches)[0])
    for seed in range(SEEDS):
        network = build(crf, X.shape[1], Y.shape[1], seed)
        network = train(network, optimizer.init(network), epoch, X, Y, seed)
        terms = len(network.head.active_terms) if crf else 0
        scores.append([-jax.jit(loss)(network, X_test, Y_test), exact_match(network, X_test, Y_test), terms])
    carry, batch = (network, optimizer.init(network), jax.random.key(0)), (X[:BATCH], Y[:BATCH])
    alone = microseconds(lambda *both: step(*both)[0], carry, jax.device_put(batch), 100)
    scanned = microseconds(epoch, carry, jax.tree.map(lambda part: jnp.stack([part] * 100), batch), 1) / 100
    (log_likelihood, match, terms), spread = np.mean(scores, axis=0), np.std(scores, axis=0, ddof=1)
    return (
        f"{log_likelihood:.3f} ± {spread[0]:.3f} | {match:.3f} ± {spread[1]:.3f} | {terms:.0f} | "
        f"{alone:.0f} | {scanned:.0f}"
    )


if __name__ == "__main__":
    print("| Table | Head | Log-likelihood | Exact match | Active terms | Step, µs | In a scan, µs |")
    for name in sys.argv[2:] or ("emotions", "yeast"):
        tables = (read(Path(sys.argv[1]), f"{name}.{part}") for part in ("train", "test"))
        (X, Y), (X_test, Y_test) = (
            (table.filter(regex="^(?!y_)").to_numpy(np.float32), table.filter(regex="^y_").to_numpy(np.int32))
            for table in tables
        )
        X, X_test = ((part - X.mean(axis=0)) / X.std(axis=0) for part in (X, X_test))
        for head in ("independent", "CRF"):
            print(f"| {name} | {head} | {measure(head == 'CRF', X, Y, X_test, Y_test)} |", flush=True)
