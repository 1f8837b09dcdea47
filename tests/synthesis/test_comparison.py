"""The comparison of synthetic rows with real ones, against generators whose faults are known."""

from statistics import NormalDist

import numpy as np
import pandas as pd
import pytest

import jaxhllm as hllm


def real(seed, count=500):
    rng = np.random.default_rng(seed)
    size, left, right = rng.normal(size=count), *rng.integers(2, size=(2, count))
    kind = pd.Series(np.where(size + rng.normal(size=count) > 0, "big", "small")).mask(
        rng.random(count) < 0.1
    )
    return pd.DataFrame({"size": size, "kind": kind, "left": left, "right": right, "parity": left ^ right})


def test_fresh_real_rows_pass():
    found = hllm.compare_synthetic(real(0), real(1), real(2))
    assert found.auc == pytest.approx(0.5, abs=0.06)
    assert found.nearer == pytest.approx(0.5, abs=0.06)
    assert (len(found.margins), len(found.pairs), len(found.triples)) == (5, 10, 10)
    assert "guarantee of privacy" in str(found)


def test_copies_are_too_near():
    found = hllm.compare_synthetic(real(0), real(0), real(2))
    assert found.nearer > 0.99
    assert found.nearness["copies"].to_dict() == {"synthetic": 1, "held_out": 0}


def test_a_lost_triple_is_named():
    table, synthetic = real(0), real(1).assign(parity=real(3)["parity"])
    found = hllm.compare_synthetic(table, synthetic)
    names = ["left", "right", "parity"]
    shares = [rows[names].value_counts(normalize=True) for rows in (table, synthetic)]
    assert found.triples["columns"][0] == tuple(names)
    assert found.triples["synthetic"][0] == pytest.approx(
        shares[0].sub(shares[1], fill_value=0).abs().sum() / 2
    )
    assert found.nearer is None


def test_the_detector_reaches_the_best_auc_for_a_shifted_normal():
    table = real(0)[["size"]]
    found = hllm.compare_synthetic(table, real(1)[["size"]] + 2)
    assert found.auc == pytest.approx(NormalDist().cdf(2**0.5), abs=0.04)


def test_bad_input_is_named():
    with pytest.raises(ValueError, match=r"held_out lacks the column\(s\) 'size'"):
        hllm.compare_synthetic(real(0), real(1), real(2).drop(columns="size"))
    with pytest.raises(ValueError, match="synthetic has 3 row"):
        hllm.compare_synthetic(real(0), real(1)[:3])


@pytest.mark.parametrize("zone", [None, "Europe/Paris"])
def test_a_file_of_dates_gives_the_figures_of_its_frame(zone, tmp_path):
    table, synthetic = (
        rows.assign(size=pd.Timestamp("2020-03", tz=zone) + pd.to_timedelta((30 * rows["size"]).round(), "D"))
        for rows in (real(0, 100), real(1, 100).mask(np.eye(100, 5, dtype=bool) & (np.arange(5) == 0)))
    )
    synthetic.to_csv(file := tmp_path / "synthetic.csv", index=False)
    assert str(hllm.compare_synthetic(table, file)) == str(hllm.compare_synthetic(table, synthetic))
