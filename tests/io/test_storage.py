import dataclasses
import datetime as dt
import enum
import io
import json
import os
import pickle
import uuid
import zipfile
from decimal import Decimal
from fractions import Fraction
from pathlib import Path
from typing import get_args
from zoneinfo import ZoneInfo

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest

import jaxhllm as hllm
from jaxhllm.data.table import read_table
from jaxhllm.data.variables import Variables
from jaxhllm.factors.tensors import (
    AgreementFactors,
    Factors,
    ImpossibleCells,
    TallyFactors,
    pack_bases,
    pack_tables,
    unpack_tables,
)
from jaxhllm.io.archive import VERSION
from jaxhllm.model.report import Report, Selection
from jaxhllm.model.storage import write_model
from tests.oracles import random_counts

DATA = Path(__file__).parents[1] / "io" / "saved"
REPORT = Report(
    lam=0.05,
    objective=2.5,
    converged=True,
    optimality=1e-9,
    steps=12,
    loss="exact",
    parameterization="full",
    penalty="hierarchical",
    solver="quasi_newton",
    search="global",
    proved="all terms",
    observations=2000.0,
    pseudo_count=0.0,
    selection=Selection(method="cv", lams=(0.1, 0.05), scores=(np.inf, 2.5), errors=(np.nan, 0.0)),
)
PARIS = ZoneInfo("Europe/Paris")
LABELS = [
    *("None", "", " é\n中\ud800", "1", 1, -(10**30), 0.1, -np.inf, True, None, 1 + 2j, b"\xff\x00"),
    *((), ("a", (2, None)), frozenset({"x", 3}), Decimal("1.10"), Fraction(1, 3), uuid.UUID(int=5)),
    *(dt.date(2020, 2, 29), dt.time(1, 2, 3, 4), dt.timedelta(-1, 2, 3), dt.datetime(2020, 1, 2, 3, 4, 5, 6)),
    *(dt.datetime(2020, 10, 25, 2, 30, fold=1, tzinfo=PARIS), dt.datetime(2020, 1, 1, tzinfo=dt.UTC)),
    *(pd.Timestamp("2020-01-01 00:00:00.000000001"), pd.Timestamp("2020-07-01", tz=PARIS)),
    *(pd.Timestamp("1500-01-01T00:00+05:30"), pd.Timedelta(1, "ns"), pd.Period("2020Q3", "Q-MAR")),
    *(pd.Interval(0, 1, "left"), pd.Interval(-np.inf, 0.5)),
    pd.Interval(pd.Timestamp("2020-01-01"), pd.Timestamp("2021-01-01")),
]


def parts(seed=0):
    """A model with every kind of factor."""
    rng = np.random.default_rng(seed)
    variables = Variables(("a", "b", "c", "d"), (("no", "yes"), (0, 1, 2), (False, True), ("only",)))
    scopes = [(0,), (1,), (2,), (3,), (0, 1), (2, 0, 1)]
    tables = pack_tables((scope, rng.normal(size=[variables.sizes[i] for i in scope])) for scope in scopes)
    labels = np.array([[0, 1, 0], [0, 1, 2], [0, 1, 0], [0, 0, 0]], np.int32)
    agreements = AgreementFactors(np.array([[1, 2]], np.int32), rng.normal(size=(1, 3)), labels)
    impossible = ImpossibleCells(np.array([[0, 1]], np.int32), np.array([[0, 1]], np.int32))
    tally = TallyFactors(np.array([[0, 2]], np.int32), np.array([[1, 1]], np.int32), rng.normal(size=(1, 3)))
    smooth = pack_bases(
        [((1, 2), rng.normal(size=(2, 1)))], [rng.normal(size=(size, 2)) for size in variables.sizes]
    )
    return variables, (*tables, agreements, impossible, tally, *smooth), REPORT


def read_model(file):
    model = hllm.load(file)
    return model.variables, tuple(model.factors), model.report


def assert_same(left, right):
    # repr tells 1 from 1.0 and True, and takes NaN for NaN.
    assert repr((left[0], left[2])) == repr((right[0], right[2]))
    assert jax.tree.structure(left[1]) == jax.tree.structure(right[1])
    for one, other in zip(jax.tree.leaves(left[1]), jax.tree.leaves(right[1]), strict=True):
        np.testing.assert_array_equal(np.asarray(one), np.asarray(other), strict=True)


def rewrite(file, header=lambda header: None, members=None, compression=zipfile.ZIP_STORED):
    """Change a saved file, leaving a sound zip. A member that is set to None is left out."""
    with zipfile.ZipFile(file) as archive:
        content = {name: archive.read(name) for name in archive.namelist()}
    parsed = json.loads(content["model.json"])
    header(parsed)
    with zipfile.ZipFile(file, "w", compression) as archive:
        for name, data in (content | {"model.json": json.dumps(parsed)} | (members or {})).items():
            if data is not None:
                archive.writestr(name, data)


def npy(array):
    stream = io.BytesIO()
    np.save(stream, array)
    return stream.getvalue()


@pytest.fixture
def saved(tmp_path):
    write_model(tmp_path / "model", *parts())
    return tmp_path / "model"


def test_every_kind_of_factor_comes_back_bit_for_bit(saved):
    assert {type(batch) for batch in parts()[1]} == set(get_args(Factors))
    assert_same(read_model(saved), parts())
    assert os.listdir(saved.parent) == ["model"]


def test_the_file_holds_all_that_variables_have():
    assert [field.name for field in dataclasses.fields(Variables) if field.init] == [
        "names",
        "levels",
        *("kinds", "dtypes", "frequencies", "bins", "rare", "ignored"),
    ]


@pytest.mark.parametrize("parameterization", ["full", "weighted_ising", "ising"])
def test_a_fitted_model_comes_back(parameterization, tmp_path):
    table = random_counts((2, 4, 3), seed=0).assign(constant=0)
    model = hllm.fit(table, lam=0.01, counts="count", parameterization=parameterization)
    assert model.terms
    write_model(tmp_path / "m", model.variables, model.factors, model.report)
    variables, factors, report = read_model(tmp_path / "m")
    assert (variables, report) == (model.variables, model.report)
    assert_same((variables, factors, None), (variables, tuple(model.factors), None))


def test_device_arrays_keep_their_precision(tmp_path):
    variables, factors, report = parts()
    single = jax.tree.map(jnp.asarray, factors)
    write_model(tmp_path / "m", variables, single, report)
    assert_same(read_model(tmp_path / "m"), (variables, single, report))


def test_the_same_model_gives_the_same_bytes(saved, tmp_path):
    write_model(tmp_path / "again", *read_model(saved))
    assert (tmp_path / "again").read_bytes() == saved.read_bytes()


@pytest.mark.parametrize("label", LABELS, ids=lambda label: type(label).__name__)
def test_labels_and_names_keep_their_types(label, tmp_path):
    write_model(tmp_path / "m", Variables((label,), ((label, "other"),)), (), REPORT)
    variables, _, _ = read_model(tmp_path / "m")
    for found in (variables.names[0], variables.levels[0][0]):
        assert type(found) is type(label)
        assert found == label
        assert isinstance(label, frozenset) or repr(found) == repr(label)


def test_a_loaded_model_knows_the_rows_it_was_fitted_on(tmp_path):
    days = pd.Series(pd.date_range("2021-03-27", periods=3, tz="Europe/Paris").repeat(2))
    table = pd.DataFrame(
        {
            ("cut", 1): pd.cut(np.arange(6.0), [-np.inf, 2.5, np.inf]),
            ("cut", 2): pd.cut(days, 2),
            ("time", 1): days,
            ("time", 2): days.dt.date,
            ("time", 3): days - days[0],
            ("mixed", 1): [1001, "None", True, (np.int64(1), np.str_("x")), 2.5, b"x"],
        }
    )
    data = read_table(table)
    write_model(tmp_path / "m", data.variables, (), REPORT)
    variables, _, _ = read_model(tmp_path / "m")
    assert variables == data.variables
    np.testing.assert_array_equal(variables.encode(table), data.codes)


@pytest.mark.parametrize("label", [object(), enum.IntEnum("Size", "small").small, ("a", range(2))])
def test_other_labels_are_refused_before_writing(label, saved):
    before = saved.read_bytes()
    with pytest.raises(ValueError, match=r"cannot be saved: in column 'x'.*Convert it to text"):
        write_model(saved, Variables(("x",), ((label,),)), (), REPORT)
    assert saved.read_bytes() == before


def test_a_model_that_could_not_be_read_is_not_written(tmp_path):
    with pytest.raises(ValueError, match=r"cannot be saved.*real numbers"):
        write_model(tmp_path / "m", parts()[0], pack_tables([((0,), np.array([0, np.nan]))]), REPORT)
    assert not os.listdir(tmp_path)


@pytest.mark.parametrize("failure", [OSError(28, "No space left on device"), KeyboardInterrupt()])
def test_a_failed_write_leaves_the_old_file(failure, saved, monkeypatch):
    def fail(*_, **__):
        raise failure

    monkeypatch.setattr(np, "save", fail)
    with pytest.raises(type(failure)):
        write_model(saved, *parts(seed=1))
    assert_same(read_model(saved), parts())
    assert os.listdir(saved.parent) == ["model"]


def test_saving_again_keeps_links_and_permissions(saved, tmp_path):
    saved.chmod(0o600)
    (tmp_path / "link").symlink_to(saved)
    write_model(tmp_path / "link", *parts(seed=1))
    assert_same(read_model(saved), parts(seed=1))
    assert (tmp_path / "link").is_symlink()
    assert saved.stat().st_mode & 0o777 == 0o600


def test_errors_name_the_users_path(tmp_path):
    with pytest.raises(FileNotFoundError, match=r"absent.mine"):
        write_model(tmp_path / "absent" / "mine", *parts())
    with pytest.raises(FileNotFoundError, match="mine"):
        read_model(tmp_path / "mine")
    with pytest.raises(ValueError, match="is a folder"):
        write_model(tmp_path, *parts())


def test_every_truncation_is_refused(saved):
    whole = saved.read_bytes()
    for length in range(4, len(whole), 7):
        saved.write_bytes(whole[:length])
        with pytest.raises(ValueError, match="damaged or incomplete"):
            read_model(saved)


def test_a_flipped_bit_is_refused_or_changes_nothing(saved):
    whole, original, rng, messages = saved.read_bytes(), parts(), np.random.default_rng(0), []
    for position in range(0, len(whole), 5):
        damaged = bytearray(whole)
        damaged[position] ^= 1 << rng.integers(8)
        saved.write_bytes(damaged)
        try:
            loaded = read_model(saved)
        except ValueError as error:
            messages.append(str(error))
        else:
            assert_same(loaded, original)
    assert len(messages) > len(whole) / 10
    assert all("damaged" in message or "not a jaxhllm model" in message for message in messages)


def test_foreign_files_are_refused(tmp_path):
    arrays = io.BytesIO()
    np.savez(arrays, x=np.ones(2))
    for content in (b"", b"a,b\n0,1\n", pickle.dumps({"a": 1}), arrays.getvalue()):
        (tmp_path / "m").write_bytes(content)
        with pytest.raises(ValueError, match=r"(is empty|not a jaxhllm model).*model\.save"):
            read_model(tmp_path / "m")


@pytest.mark.parametrize(
    ("change", "named"),
    [
        (lambda header: header.update(version=VERSION + 1, variables=None), "format version"),
        (lambda header: header.update(kind="Oracle"), "Oracle"),
        (lambda header: header.update(features=[]), "features"),
        (lambda header: header["variables"][0].update(hidden=True), "hidden"),
        (lambda header: header["factors"][0].update(kind="gaussian"), "gaussian"),
        (lambda header: header["variables"][0].update(name={"colour": [1]}), "colour"),
        (lambda header: header["report"]["Report"].update(novelty=1), "novelty"),
    ],
)
def test_a_newer_file_is_refused_rather_than_read_in_part(change, named, saved):
    rewrite(saved, change)
    with pytest.raises(ValueError, match=f"newer release.*{named}.*Upgrade"):
        read_model(saved)


def test_report_fields_that_a_file_lacks_take_their_defaults(saved):
    rewrite(saved, lambda header: header["report"]["Report"].pop("selection"))
    assert read_model(saved)[2] == dataclasses.replace(REPORT, selection=None)


@pytest.mark.parametrize(
    "change",
    [
        lambda header: header["variables"].pop(),
        lambda header: header["variables"][1]["levels"].append(3),
        lambda header: header["variables"][1].update(levels=[0, 0, 1]),
        lambda header: header["variables"][1].update(levels=[]),
        lambda header: header["variables"][1].update(name="a"),
        lambda header: header["report"]["Report"].pop("objective"),
        lambda header: header.update(report=None),
        lambda header: header.pop("version"),
    ],
)
def test_a_header_that_does_not_fit_is_refused(change, saved):
    rewrite(saved, change)
    with pytest.raises(ValueError, match="damaged"):
        read_model(saved)


@pytest.mark.parametrize(
    ("member", "content"),
    [
        ("2/variables", npy([[1, 4]])),
        ("2/variables", npy([[1, -1]])),
        ("2/variables", npy([[1, 1]])),
        ("2/variables", npy([[1.0, 0.0]])),
        ("2/tables", npy(np.zeros((1, 2, 2)))),
        ("2/tables", npy(np.zeros((2, 3, 2)))),
        ("2/tables", npy(np.zeros((1, 3)))),
        ("2/tables", npy(np.full((1, 3, 2), np.nan))),
        ("2/tables", npy(np.full((1, 3, 2), None))),
        ("2/tables", npy(np.zeros((1, 3, 2))).replace(b"(1, 3, 2), }         ", b"(9999999999, 3, 2), }")),
        ("2/tables", None),
        ("4/weights", npy(np.zeros((1, 1)))),
        ("4/labels", npy(np.zeros((4, 2), int))),
        ("5/levels", npy([[2, 0]])),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_arrays_that_do_not_fit_are_refused(member, content, saved):
    assert f"factors/{member}.npy" in zipfile.ZipFile(saved).namelist()
    rewrite(saved, members={f"factors/{member}.npy": content})
    with pytest.raises(ValueError, match="damaged"):
        read_model(saved)


def test_arrays_from_another_kind_of_machine_are_read(saved):
    tables = np.asfortranarray(parts()[1][2].tables.astype(">f8"))
    rewrite(saved, members={"factors/2/tables.npy": npy(tables)})
    assert_same(read_model(saved), parts())


def test_a_compressed_file_is_not_unpacked(saved):
    rewrite(saved, compression=zipfile.ZIP_DEFLATED)
    with pytest.raises(ValueError, match="compressed by another program"):
        read_model(saved)


def test_the_file_of_format_2_opens_whole():
    """Never write this file again. It stands for the models that users have saved."""
    model, rows = hllm.load(DATA / "format2.hllm"), pd.read_csv(DATA / "format2.csv")
    assert list(model.kinds.values()) == ["numeric", "numeric", "numeric", "ordinal", "nominal"]
    assert (model.report.ignored, model.options["lam"]) == ({"id": "an ID"}, 0.1)
    np.testing.assert_allclose(model.log_prob(rows), rows["log_prob"], rtol=1e-9)
    drawn = model.sample(300, seed=0)
    assert [str(dtype) for dtype in drawn.dtypes[:4]] == [
        "int64",
        "float64",
        "datetime64[us, Europe/Paris]",
        "category",
    ]
    assert drawn["pay"].eq(0).any()
    assert drawn["town"].nunique() > len(model.levels["town"])


def test_the_file_of_format_1_opens_whole():
    """Never write this file again. It stands for the models that users have saved."""
    variables, factors, report = read_model(DATA / "format1.hllm")
    assert variables.names == ("a", "b", "c", "labels")
    assert variables.levels[:3] == (("no", "yes"), (0, 1, 2), (False, True))
    assert [(type(level), level) for level in variables.levels[3]] == [
        (type(label), label) for label in dict.fromkeys(LABELS)
    ]
    assert repr(report) == repr(REPORT)
    assert (set(variables.kinds), variables.bins, report.ignored) == ({"nominal"}, {}, {})

    energy = np.zeros(variables.sizes)
    for scope, table in unpack_tables(factors, variables.sizes):
        energy += np.expand_dims(table, tuple(set(range(4)) - set(scope)))
    joint = np.exp(energy).sum(axis=3)
    expected = pd.read_csv(DATA / "format1.csv")["probability"]
    np.testing.assert_allclose((joint / joint.sum()).ravel(), expected, rtol=1e-12, atol=0)
