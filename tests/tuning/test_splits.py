"""Folds and resamples."""

import numpy as np

from jaxhllm.data.survey import observations_of, read_survey
from jaxhllm.tuning.splits import bootstrap_counts


def test_a_resample_does_not_depend_on_the_order_of_equal_rows():
    def resample(counts):
        dataset = read_survey([["a"], ["a"], ["b"]], counts, weights=[1.0, 1.0, 3.0])
        observations = observations_of(dataset, np.array([0, 0, 1]), 2)
        return bootstrap_counts(observations, np.random.default_rng(0))

    assert resample([2, 5, 4]).tolist() == resample([5, 2, 4]).tolist()
