"""A table's rows on the device, with what it takes to train weights on them and to score those."""

from collections.abc import Callable
from math import ceil
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Float

from jaxhllm._util.arrays import pad
from jaxhllm._util.compiling import in_batches, jit
from jaxhllm.data.variables import MISSING
from jaxhllm.density.annealing import anneal, bracket
from jaxhllm.density.classes import Classes
from jaxhllm.density.energy import Codes, Structure, Weights, energy
from jaxhllm.density.noise import new_seed
from jaxhllm.density.packing import Packing
from jaxhllm.density.training import Geometry, Setting, State, train
from jaxhllm.hierarchical.training_data import Counts, level_counts
from jaxhllm.model.report import Bracket

CHAINS, BATCH, BLOCK = 128, 256, 50
# The rows from which classes and principal axes are found, and that are scored in one call.
_POOL, _SCORED_AT_ONCE = 4096, 1024
_ROWS_PER_CLASS, _FEWEST_CLASSES, _MOST_CLASSES = 20, 8, 48
_AXES = 16
# Held-out rows with gaps are annealed, so only this many are scored, in this many steps.
_MOST_INCOMPLETE, _STEPS_FOR_GAPS = 1024, 40
_WARM_UP, _SUSPECTS = 30, 4
# How far a step moves each kind of weight at most. Higher terms overlap, so many of them move a row's energy at once.
_RATES = {"mains": 0.01, "pairs": 0.003, "higher": 0.0005, "tally": 0.003, "links": 0.02, "biases": 0.03}
_FIRST_LINKS = 0.05
# The weights are averaged over about this share of the steps.
_AVERAGED = 0.1


class Penalties(NamedTuple):
    """Each in units that do not depend on the table's size."""

    terms: float = 1.0
    """As a multiple of the penalty under which the terms were found."""
    links: float = 0.1
    """In standard errors of a link's gradient."""


class Trainer:
    """All its methods must be called in float32."""

    def __init__(self, packing: Packing, counts: Counts, on_block: Callable[[], None]) -> None:
        """The classes are fitted to the rows under these `counts`."""
        design = packing.design
        self.packing, self._on_block = packing, on_block
        self.rng = np.random.default_rng(design.options.seed)
        self.structure: Structure = on_device(packing.structure)
        self._codes = np.asarray(design.data.rows.codes).T.astype(np.int16)
        count = int(np.clip(design.data.observations // _ROWS_PER_CLASS, _FEWEST_CLASSES, _MOST_CLASSES))
        pool = self._draw(counts, _POOL)
        self.classes = Classes.of(
            self.structure, self._codes[pool].T.astype(np.int32), count, new_seed(self.rng)
        )
        gaps = self._codes == MISSING
        self._gaps, self._rows = None, self._codes.copy()
        if gaps.any():
            self._gaps, incomplete = jax.device_put(gaps), gaps.any(axis=1)
            self._rows[incomplete] = self._by_row(
                lambda codes: _complete(self.structure, self.classes, codes, new_seed(self.rng)).T,
                self._codes[incomplete],
            )
        self._pool = self._rows[pool]
        features = packing.features_at(self._pool)
        self._deviations = np.maximum(features.std(axis=0), design.data.observations**-0.5)
        self._geometry = on_device(self._geometry_of((features - features.mean(axis=0)) / self._deviations))

    def start(self, weights: Weights, hidden: int, *, linked: bool = True) -> State:
        """With this many hidden columns, whose links are small and random, or else zero for good."""
        links = (
            linked
            * _FIRST_LINKS
            * self.rng.normal(size=(hidden, len(self._deviations)))
            * (self.packing.owners >= 0)
        )
        weights = weights._replace(links=links, biases=np.zeros(hidden))
        return State.at(on_device(weights), self._pool[:CHAINS].T.astype(np.int32), self._rows)

    def setting(self, moving: Weights, counts: Counts, lam: float, penalties: Penalties) -> Setting:
        """The weights that are not zero in `moving` are trained, on the rows under these `counts`."""
        packing, design, observations = self.packing, self.packing.design, counts.sum()
        # The weights of rare levels have the furthest to go.
        speeds = self._deviations**-0.5
        by_level = level_counts(self._codes.T, counts, design.data.frequencies.shape[1])
        unseen = design.data.pseudo_count / observations * ((by_level == 0) & (design.data.frequencies > 0))
        rates = Weights(
            packing.by_group(
                _RATES["mains"] * np.maximum(4 * design.data.frequencies, 1 / observations) ** -0.25
            ),
            _RATES["pairs"] * (moving.pairs != 0) * np.outer(speeds, speeds),
            _RATES["higher"]
            * (moving.higher != 0)
            * np.append(speeds, 1)[packing.structure.monomials].prod(axis=0),
            np.full(len(moving.tally), _RATES["tally"]),
            _RATES["links"] * (moving.links != 0) * speeds,
            _RATES["biases"] * np.any(moving.links, axis=1),
        )
        pairs, higher = packing.thresholds
        return on_device(
            Setting(
                rates,
                penalties.terms * lam * pairs,
                penalties.terms * lam * higher,
                penalties.links * observations**-0.5,
                packing.tally_prior,
                packing.by_group(unseen - unseen.sum(axis=1, keepdims=True) * design.data.frequencies),
            )
        )

    def train(self, state: State, setting: Setting, counts: Counts, steps: int, pace: float = 1.0) -> State:
        """The steps shrink to nothing over their second half."""
        steps = BLOCK * -(-steps // BLOCK)
        number = np.arange(1, steps + 1)
        paces = pace * np.minimum(number / _WARM_UP, np.minimum(2.1 - 2 * number / steps, 1))
        fixed = self.structure, self._geometry, self.classes, self._gaps, setting
        batches = self._draw(counts, steps * BATCH).reshape(-1, BLOCK, BATCH)
        for block in zip(batches, paces.astype(np.float32).reshape(-1, BLOCK), strict=True):
            state = train(*fixed, state, *block, np.float32(1 / (_AVERAGED * steps)), new_seed(self.rng))
            jax.block_until_ready(state)
            self._on_block()
        return state

    def bracket(self, weights: Weights, steps: int) -> Bracket:
        """Of log Z. Half of the chains go forwards, and the others in reverse from rows."""
        rows = self._pool[self.rng.integers(_POOL, size=CHAINS // 2 - _SUSPECTS)]
        codes = pad(np.vstack([self._suspects(weights), rows]), CHAINS, MISSING).T.astype(np.int32)
        backward, forward = self._anneal(weights, codes, steps).reshape(2, -1)
        return bracket(forward, backward[_SUSPECTS:], backward[:_SUSPECTS])

    def at_suspects(self, state: State) -> State:
        """Go on from the averaged weights, with a few chains where they would fall into a spurious mode."""
        chains = np.array(state.chains)
        # Neighbouring chains restart one after another, so these are spread out.
        chains[:, :: CHAINS // _SUSPECTS] = self._suspects(state.average).T
        return state._replace(weights=state.average, chains=chains)

    def _suspects(self, weights: Weights) -> np.ndarray:
        """The rows that are the likeliest to lie near a mode into which the model has put far too much.

        One has the rarest level in every column, where the features are largest. The others are real rows
        that the model favours far more than the latent classes do.
        """
        excess = self._by_row(lambda codes: _excess(self.structure, weights, self.classes, codes), self._pool)
        favoured = self.rng.choice(np.argsort(-excess)[: _POOL // 100], _SUSPECTS - 1)
        frequencies = self.packing.design.data.frequencies
        return np.vstack(
            [np.where(frequencies > 0, frequencies, np.inf).argmin(axis=1), self._pool[favoured]]
        )

    def energies(self, weights: Weights, counts: Counts) -> tuple[Float[np.ndarray, " scored"], Counts]:
        """Of the rows under these counts, with hidden columns and gaps summed out, and what each counts for."""
        incomplete = (self._codes == MISSING).any(axis=1)
        rows = np.flatnonzero(counts * ~incomplete)
        values, shares = [np.zeros(0)], [counts[rows]]
        if len(rows):
            values.append(
                self._by_row(lambda codes: _energy(self.structure, weights, codes), self._codes[rows])
            )
        if (total := counts @ incomplete) > 0:
            # Every candidate is scored on the same rows.
            size = min(_MOST_INCOMPLETE, CHAINS * ceil(total / CHAINS))
            parts = self._codes[_systematic(counts * incomplete, size, 0.5)].reshape(
                size // CHAINS, CHAINS, -1
            )
            values += [self._anneal(weights, part.T.astype(np.int32), _STEPS_FOR_GAPS) for part in parts]
            shares.append(np.full(size, total / size))
        return np.concatenate(values), np.concatenate(shares)

    def one_energy(self, weights: Weights) -> tuple[np.ndarray, float]:
        """A complete row, and its energy."""
        row = self._pool[:1]
        return row[0], float(self._by_row(lambda codes: _energy(self.structure, weights, codes), row)[0])

    def _anneal(self, weights: Weights, codes: Codes, steps: int) -> Float[np.ndarray, " chains"]:
        logs = anneal(self.structure, weights, self.classes, codes, np.int32(steps), new_seed(self.rng))
        return np.asarray(logs, float)

    def _draw(self, counts: Counts, size: int) -> np.ndarray:
        """Rows in random order, each as nearly as often as its count asks."""
        return self.rng.permutation(_systematic(counts, size, self.rng.random()))

    def _by_row(self, kernel: Callable[[Codes], Any], rows: np.ndarray) -> np.ndarray:
        return in_batches(lambda codes: kernel(codes.T.astype(np.int32)), _SCORED_AT_ONCE, rows)

    def _geometry_of(self, features: Float[np.ndarray, "rows features"]) -> Geometry:
        variances, axes = np.linalg.eigh(features.T @ features / len(features))
        owners = self.packing.owners[:, None] == np.arange(self._codes.shape[1])
        return Geometry(
            None if owners.shape[0] == owners.shape[1] else 1.0 * owners,
            self.packing.term_of_higher,
            axes[:, -_AXES:],
            1 - 1 / variances[-_AXES:].clip(1),
        )


def on_device[Tree](tree: Tree) -> Tree:
    def single(leaf: Any) -> np.ndarray:
        return np.asarray(leaf, np.float32 if np.asarray(leaf).dtype.kind == "f" else np.int32)

    return jax.device_put(jax.tree.map(single, tree))


def _systematic(counts: Counts, size: int, offset: float) -> np.ndarray:
    """The rows at evenly spaced points of the counts' running total."""
    totals = np.cumsum(counts)
    return np.searchsorted(totals, (np.arange(size) + offset) / size * totals[-1], "right").astype(np.int32)


_energy = jit(energy)


@jit
def _excess(structure: Structure, weights: Weights, classes: Classes, codes: Codes) -> jax.Array:
    return energy(structure, weights, codes) - jax.nn.logsumexp(classes.joint(structure, codes), axis=0)


@jit
def _complete(structure: Structure, classes: Classes, codes: Codes, seed: Any) -> jax.Array:
    return classes.complete(structure, codes, seed)[1]
