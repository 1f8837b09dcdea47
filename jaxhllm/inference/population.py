"""Starting points for Gibbs chains, which are close to the model's distribution before the first sweep.

Where columns nearly determine each other, a chain takes thousands of sweeps to cross their range. Plain annealing
freezes them too close to the middle. So a *population* of chains is annealed with its margins held at the training
rows' shares, by adjusting the main effects on the way. The slow directions are then right from the start.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np
from jaxtyping import Float, Int

from jaxhllm._util.arrays import chunks, starts
from jaxhllm.data.variables import MISSING
from jaxhllm.inference.blocks import States
from jaxhllm.inference.elimination import possible_draws
from jaxhllm.inference.single_site import Conditional, PerLevel, SingleSiteChains, masses_of

# Each update takes this many rounds of proportional fitting, and changes a main effect by at most this many nats.
_ROUNDS, _LONGEST_STEP, _LARGEST_CHANGE = 3, 2.0, 25.0
# A path of annealing keeps this many sine waves of the adjustments, and so hardly any of their noise.
_WAVES = 4
# A member that rules out a given level still counts this much, so that one cell cannot decide a row's start.
_FLOOR = 1e-5


class Margins(NamedTuple):
    """How often each level of each variable occurred in training."""

    shares: Sequence[Float[np.ndarray, " levels"]]
    held: bool = False
    """Whether chains with nothing given keep these margins, in place of the model's own."""


def powers(steps: int) -> Float[np.ndarray, " steps"]:
    """From near zero to one. A strong term binds at a small power, so most of the steps are spent there."""
    return (np.arange(1, steps + 1) / steps) ** 3


@dataclass(frozen=True, eq=False)
class Population:
    states: States
    conditionals: Float[np.ndarray, "all_levels members"]
    """The distribution of each variable given the rest of each member."""
    adjustments: Float[np.ndarray, "steps all_levels"]
    """What was added to the main effects at each step."""
    sizes: tuple[int, ...]

    @classmethod
    def of(
        cls,
        conditionals: list[Conditional],
        base: Sequence[Float[np.ndarray, " levels"]],
        members: int,
        steps: int,
        rng: np.random.Generator,
        *,
        matched: bool,
    ) -> Self:
        """Anneal from independent variables with the log-probabilities `base`, which if `matched` they keep."""
        graph, path = conditionals[0].graph, []
        blank = np.full((1, len(base)), MISSING)
        states = possible_draws(graph, blank, [logs[:, None] for logs in base], np.zeros(members, int), rng)[
            0
        ]
        chains = SingleSiteChains(conditionals, states, np.ones(states.shape, bool), rng)
        added = [np.zeros(len(logs), np.float32) for logs in base]
        for power in powers(steps).tolist():
            for update in chains.sweep():
                logs, own = base[update.variable], added[update.variable]
                masses = masses_of(power * update.energies + ((1 - power) * logs + own)[:, None])
                if matched:
                    hold(masses, logs, own)
                chains.redraw(update, masses)
            path.append(np.concatenate(added))
        shares = [np.ones((1, members), np.float32)] * len(base)
        for update in chains.sweep():
            masses = masses_of(update.energies + added[update.variable][:, None])
            shares[update.variable] = masses / masses.sum(axis=0)
        return cls(chains.states, np.vstack(shares), np.array(path), graph.sizes)

    def near(
        self,
        codes: Int[np.ndarray, "rows variables"],
        copies: Int[np.ndarray, " rows"],
        likelihoods: Mapping[int, Float[np.ndarray, " levels"]],
        rng: np.random.Generator,
    ) -> States:
        """For each row, `copies` completions from the members under which its observed cells are likely.

        With one observed cell, or one variable in `likelihoods`, this is importance sampling. With more it is a guess.
        """
        first, members = starts(np.array(self.sizes)), self.states.shape[1]
        logs, common = np.log(self.conditionals + _FLOOR), np.zeros(members)
        for variable, likelihood in likelihoods.items():
            common += np.log(likelihood @ self.conditionals[first[variable] :][: len(likelihood)] + _FLOOR)
        picked = []
        for part in chunks(len(codes), members + len(logs)):
            observed = np.zeros((len(codes[part]), len(logs)), np.float32)
            row, variable = np.nonzero(codes[part] != MISSING)
            observed[row, first[variable] + codes[part][row, variable]] = 1
            below = np.cumsum(masses_of((observed @ logs + common).T).T, axis=1)
            # Evenly spaced targets repeat no member more often than its weight calls for.
            for totals, count in zip(below, copies[part].tolist(), strict=True):
                picked.append(totals.searchsorted(totals[-1] * (np.arange(count) + rng.random()) / count))
        given = np.repeat(codes, copies, axis=0).T
        return np.where(given == MISSING, self.states[:, np.concatenate(picked).clip(max=members - 1)], given)

    def path(self, steps: int) -> Float[np.ndarray, "steps all_levels"]:
        """The adjustments as smooth curves over this many steps, which begin and end at zero."""
        known, wanted = (
            np.sin(np.pi * np.outer(np.arange(1, count + 1) / count, np.arange(1, _WAVES + 1)))
            for count in (len(self.adjustments), steps)
        )
        return wanted @ np.linalg.lstsq(known, self.adjustments)[0]


def hold(masses: PerLevel, logs: Float[np.ndarray, " levels"], added: Float[np.ndarray, " levels"]) -> None:
    """Move the chains' mean distribution towards `exp(logs)`, by changing the masses and what was added to them."""
    changed = np.clip(added + _towards(np.exp(logs), masses), -_LARGEST_CHANGE, _LARGEST_CHANGE)
    masses *= np.exp(changed - added)[:, None]
    added[:] = changed


def _towards(shares: Float[np.ndarray, " levels"], masses: PerLevel) -> Float[np.ndarray, " levels"]:
    """What to add to each level's logit, so that the chains' mean distribution comes close to `shares`."""
    factors = np.ones(len(shares), np.float32)
    for _ in range(_ROUNDS):
        wanted = shares * masses.shape[1] / (masses @ (1 / (factors @ masses)))
        factors = wanted.clip(np.exp(-_LONGEST_STEP).item(), np.exp(_LONGEST_STEP).item())
    logs = np.log(factors)
    return logs - shares @ logs
