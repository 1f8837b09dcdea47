import json
import socket
import subprocess
import sys

import jax
import numpy as np
import pytest

import jaxhllm as hllm
from tests.hierarchical import sharded_fit


@pytest.fixture(scope="module")
def expected():
    return sharded_fit.summary(hllm.fit_path(sharded_fit.table(), lams=sharded_fit.LAMS))


def run(*argument_lists):
    command = [sys.executable, "-m", sharded_fit.__name__]
    processes = [
        subprocess.Popen([*command, *arguments], stdout=subprocess.PIPE) for arguments in argument_lists
    ]
    try:
        return [json.loads(process.communicate(timeout=300)[0].splitlines()[-1]) for process in processes]
    finally:
        for process in processes:
            process.kill()


def assert_same(found, expected):
    for (objective, terms, scores), (own_objective, own_terms, own_scores) in zip(
        found, expected, strict=True
    ):
        assert objective == pytest.approx(own_objective, rel=1e-8)
        assert [tuple(term) for term in terms] == own_terms
        np.testing.assert_allclose(scores, own_scores, rtol=1e-4)
    assert ["x0", "x1", "x2"] in terms


def test_rows_and_lams_on_several_devices(expected):
    (results,) = run([])
    assert_same(results["rows"], expected)
    assert_same(results["lams"], expected)
    assert results["chosen"] == pytest.approx(
        hllm.fit(sharded_fit.table().iloc[:, :7], loss="pseudo", select="holdout", tolerance=1e-5).lam,
        rel=1e-4,
    )
    assert results["gradient"] == pytest.approx(sharded_fit.held_out_gradient(), rel=1e-6)


def test_two_processes_that_each_hold_their_own_rows(expected):
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        port = str(free.getsockname()[1])
    first, second = run([port, "0"], [port, "1"])
    assert first == second
    assert_same(first["rows"], expected)
    alone = sharded_fit.chosen(sharded_fit.table(), devices=jax.devices()[:1])
    assert first["chosen"] == pytest.approx(alone, rel=1e-3)
