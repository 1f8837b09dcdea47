"""Models of labels given features. The features of one example give an ordinary `Model` of its labels."""

from abc import abstractmethod
from collections.abc import Sequence
from functools import lru_cache, partial
from math import prod
from typing import Any, Literal

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from equinox.internal import unvmap_any
from jaxtyping import Array, Float, Int, PRNGKeyArray

from jaxhllm._util.arrays import PRECISION, AnyArray, namespace, ragged, take
from jaxhllm._util.compiling import jit
from jaxhllm.data.variables import MISSING, Variables
from jaxhllm.factors.basis import strides
from jaxhllm.factors.tensors import Factors, TableFactors
from jaxhllm.factors.terms import Term
from jaxhllm.factors.weights import main_factors
from jaxhllm.inference.graph import FactorGraph
from jaxhllm.inference.planning import plan
from jaxhllm.losses.conditional import log_partitions
from jaxhllm.losses.conditionals import conditional_logits
from jaxhllm.losses.kernels import state_energies
from jaxhllm.model.model import Model
from jaxhllm.model.report import NO_FIT
from jaxhllm.model.structure import scopes
from jaxhllm.model.traceable import Traceable

type Features = Float[AnyArray, " features"]
type Labels = Int[AnyArray, " labels"]
type Inference = Literal["enumeration", "elimination", "gibbs"]

# Queries are exact if one example takes tables of at most this many cells.
_EXACT_CELLS = 2**19
# Listing all states takes matrix products, which do about this many cells in the time that elimination does one.
_ENUMERATION_SPEED = 64
# With this many Gibbs chains a probability has a standard error of at most 0.045.
CHAINS, SWEEPS = 128, 30
# A log-probability is mostly averaged over examples, so each gets fewer.
_ANNEALED_CHAINS = 8
# For a mode, the chains run on the distribution raised to this power, which has the same mode but more mass there.
_SHARPNESS = 4.0
# Missing labels are drawn beside the observed ones, which hold the chain near where it belongs.
_FILLING_SWEEPS = 8
# Stands for minus infinity in matrix products, where that would make NaN.
_RULED_OUT = -1e30


@lru_cache(maxsize=64)
def choose_inference(sizes: tuple[int, ...], terms: frozenset[Term]) -> Inference:
    """The quickest exact method for one example, if there is any."""
    graph, states = FactorGraph.of_scopes(sizes, sorted(terms)), prod(sizes)
    if 2 * states <= _EXACT_CELLS and plan(graph, limit=states // _ENUMERATION_SPEED) is None:
        return "enumeration"
    return "gibbs" if plan(graph, limit=_EXACT_CELLS) is None else "elimination"


class AbstractConditional(eqx.Module):
    """`p(labels | features)`. Each method takes one example and is pure, so `vmap` makes a batch.

    A label's code is its place among its levels. Compiled code cannot raise, so one out of range gives NaN.
    """

    # `jax.jit` hashes a bound method together with its object, and arrays have no hash.
    __hash__ = object.__hash__

    @property
    @abstractmethod
    def variables(self) -> Variables:
        """The labels and their levels."""

    @property
    @abstractmethod
    def in_features(self) -> int:
        """The length of one example's features."""

    @property
    @abstractmethod
    def inference(self) -> Inference:
        """How the queries are answered."""

    @abstractmethod
    def _main_effects(self, features: Any) -> Float[AnyArray, "labels levels"]:
        """What the features add to each level's log-potential."""

    @abstractmethod
    def _factors(self, features: Any) -> Sequence[Factors]:
        """All other log-potentials. Unless they depend on the features, a batch works on them only once."""

    def _state_energies(self, features: Array) -> Float[Array, " states"]:
        return state_energies(self._factors(features), self.variables.sizes)

    def _logits(
        self, features: Array, codes: Int[Array, "labels rows"]
    ) -> Float[Array, "labels levels rows"]:
        """What `_factors` add to each level of each label, given the others."""
        return conditional_logits(self._factors(features), codes, max(self.variables.sizes))

    @property
    def exact(self) -> bool:
        """Whether the labels are few enough, or sparsely enough linked, for exact answers."""
        return self.inference != "gibbs"

    def model(self, features: Features) -> Model:
        """The distribution of one example's labels.

        Args:
            features: Those of one example.

        Returns:
            A `Model` with a column for each label, and all the usual queries. It can be traced.
        """
        features = self._features(features)
        return Model(
            self.variables, (main_factors(self._main_effects(features)), *self._factors(features)), NO_FIT
        )

    @partial(jit, static_argnames=("chains", "sweeps"))
    def log_prob(
        self,
        features: Features,
        labels: Labels,
        *,
        key: PRNGKeyArray | None = None,
        chains: int = _ANNEALED_CHAINS,
        sweeps: int = SWEEPS,
    ) -> Float[Array, ""]:
        """The log-probability of the observed labels.

        Unless `exact`, it is estimated by annealed importance sampling. That is too slow for training, so where
        it is differentiated `pseudo_log_prob` takes its place, in the value and the gradient.

        Args:
            features: Those of one example.
            labels: A code for each label. Where it is -1, the label is summed over.
            key, chains, sweeps: The annealed chains that estimate the answer, unless `exact`.

        Returns:
            A scalar, in nats.
        """
        features, (codes, valid) = jnp.asarray(self._features(features)), self._codes(labels)
        if not self.exact:
            fixed, at = jax.lax.stop_gradient((self, features))
            whole, free = jax.lax.map(
                lambda given: fixed._log_weight(at, given, _key(key, at), chains, sweeps),
                jnp.stack([codes, jnp.full_like(codes, MISSING)]),
            )
            estimate = jnp.where(valid, jnp.minimum(whole - free, 0), jnp.nan)
            return _trained_by(estimate, self.pseudo_log_prob(features, labels, key=key))
        if self.inference == "elimination":
            return jnp.where(valid, self._traceable(features).log_prob(codes, incomplete=True), jnp.nan)
        sizes, energies = self.variables.sizes, self._state_energies(features)
        label, level = ragged(np.array(sizes))
        effects, complete = self._main_effects(features)[label, level], jnp.min(codes) >= 0
        # A complete example is looked up: as a sum of one state it could underflow, which takes the slow path.
        allowed = complete | (codes[label] == MISSING) | (codes[label] == level)
        both = jnp.stack([effects, jnp.where(allowed, effects, _RULED_OUT)], axis=1)
        total, observed = log_partitions(energies[None], jnp.ones((1, 2), energies.dtype), both, sizes)
        own = take(energies, jnp.sum(codes.clip(0) * strides(sizes))) + jnp.sum(
            effects * (codes[label] == level)
        )
        return jnp.where(valid, jnp.where(complete, own, observed) - total, jnp.nan)

    @jit
    def pseudo_log_prob(
        self, features: Features, labels: Labels, *, key: PRNGKeyArray | None = None
    ) -> Float[Array, ""]:
        """The sum over observed labels of `log p(label | features, all other labels)`. It works at any size.

        Args:
            features: Those of one example.
            labels: A code for each label. Where it is -1, the label is drawn from the model, and not scored.
            key: For those draws. By default they depend on the features alone.

        Returns:
            A scalar, in nats.
        """
        features, (codes, valid) = jnp.asarray(self._features(features)), self._codes(labels)
        fixed, at = jax.lax.stop_gradient((self, features))

        def draw() -> Array:
            return fixed._traceable(at).sample(_key(key, at), 1, codes, sweeps=_FILLING_SWEEPS)[0]

        # Under vmap a condition that differs within the batch would run both branches every time.
        filled = jax.lax.cond(unvmap_any(jnp.any(codes == MISSING)), draw, lambda: codes)
        logs = self._log_conditionals(features, filled[:, None])[..., 0]
        score = jnp.sum(jnp.where(codes[:, None] == np.arange(logs.shape[1])[None], logs, 0))
        return jnp.where(valid, score, jnp.nan)

    @partial(jit, static_argnames=("chains", "sweeps"))
    def marginals(
        self,
        features: Features,
        given: Labels | None = None,
        *,
        key: PRNGKeyArray | None = None,
        chains: int = CHAINS,
        sweeps: int = SWEEPS,
    ) -> Float[Array, "labels levels"]:
        """Every label's distribution.

        Args:
            features: Those of one example.
            given: The codes of the labels that are known, and -1 for the others.
            key, chains, sweeps: The Gibbs chains that estimate the answer, unless `exact`.

        Returns:
            A row for each label, padded with zeros.
        """
        features, given = jnp.asarray(self._features(features)), self._given(given)
        model = self._traceable(features)
        if self.exact:
            return model.marginals(given)
        draws = model.sample(_key(key, features), chains, given, sweeps=sweeps)
        # The mean of the conditionals varies less than the share of the draws.
        shares = jnp.exp(self._log_conditionals(features, draws.T.clip(0)))
        if given is not None:
            known = given[:, None, None] == np.arange(shares.shape[1])[None, :, None]
            shares = jnp.where(given[:, None, None] == MISSING, shares, known)
        # The weights are equal, but their derivative is that of the distribution of the draws.
        energies = model.energy(draws)
        return jnp.sum(
            shares * jax.nn.softmax(energies - jax.lax.stop_gradient(energies))[None, None], axis=2
        )

    @partial(jit, static_argnames=("chains", "sweeps"))
    def mode(
        self,
        features: Features,
        given: Labels | None = None,
        *,
        key: PRNGKeyArray | None = None,
        chains: int = CHAINS,
        sweeps: int = SWEEPS,
    ) -> Int[Array, " labels"]:
        """The jointly most probable labels.

        Args:
            features: Those of one example.
            given: The codes of the labels that are known, and -1 for the others.
            key, chains, sweeps: The annealed chains from whose best state the answer is climbed to, unless `exact`.

        Returns:
            A code for each label.
        """
        features, given = jnp.asarray(self._features(features)), self._given(given)
        if self.exact:
            return self._traceable(features).most_probable(given)
        sharp = jax.tree.map(lambda weights: _SHARPNESS * weights, self._whole(features)).traceable
        draws = sharp.sample(_key(key, features), chains, given, sweeps=sweeps)
        return self._climbed(features, draws[jnp.argmax(sharp.energy(draws))], given)

    @partial(jit, static_argnames="sweeps")
    def sample(
        self, features: Features, key: PRNGKeyArray, given: Labels | None = None, *, sweeps: int = SWEEPS
    ) -> Int[Array, " labels"]:
        """Draw the labels once.

        Args:
            features: Those of one example.
            key: A JAX random key.
            given: The codes of the labels that are known, and -1 for the others.
            sweeps: The length of the Gibbs chain whose end is the draw, unless `exact`.

        Returns:
            A code for each label.
        """
        model = self._traceable(jnp.asarray(self._features(features)))
        return model.sample(key, 1, self._given(given), sweeps=None if self.exact else sweeps)[0]

    def _log_weight(
        self, features: Array, given: Array, key: PRNGKeyArray, chains: int, sweeps: int
    ) -> Array:
        """The log of the summed weight of the states that agree with `given`, as the terms are turned on."""
        effects, terms = self._main_effects(features), Model(self.variables, self._factors(features), NO_FIT)

        def at(power: Array | float) -> Traceable:
            scaled = jax.tree.map(lambda weights: power * weights, terms).factors
            return Model(self.variables, (main_factors(effects), *scaled), NO_FIT).traceable

        def advance(step: Array, carry: tuple[Array, Array]) -> tuple[Array, Array]:
            states, logs = carry
            own = jax.random.fold_in(key, step)
            states = at((step / sweeps).astype(logs.dtype)).sample(own, chains, given, sweeps=1, start=states)
            mains = effects[np.arange(len(given))[None], states].sum(axis=1)
            return states, logs + (at(1.0).energy(states) - mains) / sweeps

        def annealed() -> Array:
            levels, codes = np.arange(effects.shape[1])[None], given[:, None]
            allowed = (levels < np.array(self.variables.sizes)[:, None]) & ((codes < 0) | (codes == levels))
            start = jnp.zeros((chains, len(given)), jnp.int32), jnp.zeros(chains, effects.dtype)
            logs = jax.lax.fori_loop(0, sweeps, advance, start)[1]
            return jax.nn.logsumexp(effects, axis=1, where=allowed).sum() + jax.nn.logmeanexp(logs)

        return jax.lax.cond(unvmap_any(jnp.any(given == MISSING)), annealed, lambda: at(1.0).energy(given))

    def _climbed(self, features: Array, codes: Array, given: Array | None) -> Int[Array, " labels"]:
        """Change the one label that gains most, until none does (iterated conditional modes)."""
        fixed, features = jax.lax.stop_gradient((self, features))
        free = (codes >= 0) & (True if given is None else given == MISSING)

        def climb(carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
            codes, _, count = carry
            logs = fixed._log_conditionals(features, codes.clip(0)[:, None])[..., 0]
            gains = jnp.where(free, logs.max(axis=1) - jnp.take_along_axis(logs, codes[:, None], 1)[:, 0], 0)
            label = jnp.argmax(gains)
            best = jnp.where(gains[label] > 0, logs[label].argmax().astype(codes.dtype), codes[label])
            return codes.at[label].set(best), gains[label] > 0, count + 1

        # The limit ends a cycle among states that tie but for rounding.
        start, most = (codes, jnp.array(True), jnp.int32(0)), sum(self.variables.sizes)
        return jax.lax.while_loop(lambda carry: carry[1] & (carry[2] < most), climb, start)[0]

    def _whole(self, features: Array) -> Model:
        """The model in the form that is quickest to query."""
        if self.inference != "enumeration":
            return AbstractConditional.model(self, features)
        sizes = self.variables.sizes
        joint = TableFactors(np.arange(len(sizes))[None], self._state_energies(features).reshape(1, *sizes))
        return Model(self.variables, (main_factors(self._main_effects(features)), joint), NO_FIT)

    def _traceable(self, features: Array) -> Traceable:
        return self._whole(features).traceable

    def _log_conditionals(self, features: Array, codes: Array) -> Float[Array, "labels levels rows"]:
        logits = self._logits(features, codes) + self._main_effects(features)[..., None]
        exists = np.arange(logits.shape[1]) < np.array(self.variables.sizes)[:, None]
        return jax.nn.log_softmax(logits, axis=1, where=None if exists.all() else exists[..., None])

    def _features(self, features: Features) -> Any:
        features = namespace(*jax.tree.leaves(features)).asarray(features)
        if np.shape(features) != (self.in_features,):
            raise ValueError(
                f"features has shape {np.shape(features)}, but one example has {self.in_features} features. "
                "Use jax.vmap for a batch."
            )
        return features

    def _codes(self, labels: Labels) -> tuple[Int[Array, " labels"], Array]:
        """As integers, and whether all are in range. They may have been booleans, or floats with NaN for -1."""
        values = jnp.asarray(labels)
        if values.shape != (len(self.variables),):
            raise ValueError(
                f"labels has shape {values.shape}, but one example has a code for each of "
                f"{len(self.variables)} labels. Use jax.vmap for a batch."
            )
        values = jnp.nan_to_num(values, nan=MISSING) if jnp.issubdtype(values.dtype, jnp.floating) else values
        codes = values.astype(jnp.int32)
        whole = codes.astype(values.dtype) == values
        return codes, jnp.all(whole & (codes >= MISSING) & (codes < np.array(self.variables.sizes)))

    def _given(self, given: Labels | None) -> Array | None:
        if given is None:
            return None
        # A fraction must not pass for the code that it rounds to, so it is put out of range.
        codes, valid = self._codes(given)
        return jnp.where(valid, codes, MISSING - 1)


class ConditionalModel(AbstractConditional):
    """The log-potentials are those of `intercept`, plus the features times the slopes.

    It is what a `Problem` with features and a `HierarchicalCRF` fit, and has the queries of `nn.CRF`.
    """

    intercept: Model
    main_slopes: Float[AnyArray, "features labels levels"]
    term_slopes: tuple[Float[AnyArray, "features factors ..."], ...]
    """For each batch of the intercept's factors, or empty if the terms do not depend on the features."""

    __hash__ = object.__hash__

    @property
    def variables(self) -> Variables:
        return self.intercept.variables

    @property
    def in_features(self) -> int:
        return len(self.main_slopes)

    @property
    def inference(self) -> Inference:
        return choose_inference(self.variables.sizes, frozenset(scopes(self.intercept.factors)))

    def _main_effects(self, features: Any) -> Float[AnyArray, "labels levels"]:
        return _scaled(features, self.main_slopes)

    def _factors(self, features: Any) -> Sequence[Factors]:
        if not self.term_slopes:
            return self.intercept.factors
        weights, structure = jax.tree.flatten(self.intercept.factors)
        pairs = zip(weights, self.term_slopes, strict=True)
        return jax.tree.unflatten(structure, [own + _scaled(features, slopes) for own, slopes in pairs])


@jax.custom_jvp
def _trained_by(score: Array, surrogate: Array) -> Array:
    """The score, or the surrogate wherever it is differentiated. The compiler drops whichever is not used."""
    return score


_trained_by.defjvp(lambda values, tangents: (values[1], tangents[1]))


def _scaled(features: Any, slopes: AnyArray) -> Any:
    if namespace(features, slopes) is np:
        return np.tensordot(features, slopes, 1)
    return jnp.tensordot(features, slopes, 1, precision=PRECISION)


def _key(key: PRNGKeyArray | None, features: Array) -> PRNGKeyArray:
    """Without a key, examples must still not share their draws, or the errors would not average out."""
    if key is not None:
        return key
    bits = jax.lax.bitcast_convert_type(jax.lax.stop_gradient(features).astype(jnp.float32), jnp.uint32)
    # A plain sum is the same for all one-hot features, and round numbers have only their upper bits set.
    multipliers = np.random.default_rng(0).integers(2**32, size=len(bits), dtype=np.uint32)
    digest = jnp.sum((bits ^ (bits >> 16)) * multipliers, dtype=jnp.uint32)
    return jax.random.fold_in(jax.random.key(0, impl="threefry2x32"), digest)
