"""Latent classes by EM: mixtures in whose components the columns are independent."""

from typing import NamedTuple

import numpy as np

from jaxhllm.latent.discrete import DiscreteRows
from jaxhllm.latent.em import Maximum, Settings
from jaxhllm.latent.network import Cells, Network
from jaxhllm.latent.scoring import Score


class MixtureFit(NamedTuple):
    tables: dict[tuple[int, ...], np.ndarray]
    """The first axis of each is the component."""
    maximum: Maximum
    score: Score


def _class_network(rows: DiscreteRows, size: int) -> Network:
    switch = len(rows.sizes)
    return Network((*rows.sizes, size), [(switch,), *((switch, column) for column in range(switch))])


def fit_classes(rows: DiscreteRows, size: int, settings: Settings) -> MixtureFit:
    network, rng = _class_network(rows, size), np.random.default_rng(settings.seed)
    starts = [_class_start(rows, network, rng) for _ in range(settings.restarts if size > 1 else 1)]
    maximum, score = rows.fit_network(network, np.array(starts), settings)
    return MixtureFit({scope[1:]: table for scope, table in network.tables(maximum.point)}, maximum, score)


def _class_start(rows: DiscreteRows, network: Network, rng: np.random.Generator) -> Cells:
    """Each class is the margins, drawn towards one row. The rows are picked to be far apart, as in k-means++."""
    seeds, gaps = [], np.full(len(rows.counts), np.inf)
    for _ in range(network.sizes[-1]):
        weights = rows.counts * (gaps + 1e-9 if seeds else 1)
        seeds.append(rows.values[rng.choice(len(weights), p=weights / weights.sum())])
        gaps = np.minimum(gaps, (rows.values != seeds[-1]).sum(axis=1))
    tables = [np.ones(len(seeds))]
    for margin, levels in zip(rows.margins, np.transpose(seeds), strict=True):
        own = levels[:, None] == np.arange(len(margin))
        tables.append((margin / margin.sum() * rng.uniform(0.8, 1.2, own.shape) + 0.3 * own).ravel())
    return network.estimate(np.concatenate(tables), 1e-6)
