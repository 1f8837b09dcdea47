import io
import os
import subprocess
import sys
from contextlib import redirect_stderr, redirect_stdout
from functools import partialmethod
from itertools import combinations
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd
import pytest

import jaxhllm as hllm
from jaxhllm.cli import main
from jaxhllm.data.csv_file import read_csv

# With two columns and almost no penalty, the model is the table of shares, which is the oracle.
COUNTS = {("=1+1", 20): 40, ("=1+1", 60): 10, ("None", 20): 20, ("None", 60): 30}
SURVEY = "A survey\nid;a=b;age;Count\n" + "".join(
    f"r{n};{label};{age};{count},0\n" for n, ((label, age), count) in enumerate(COUNTS.items())
)
OPTIONS = ("--counts", "count", "--drop", "id", "--bin", "age=35,", "--lam", "1e-7")


class Result(NamedTuple):
    status: int
    out: str
    err: str

    def table(self):
        assert self.status == 0, self.err
        return pd.read_csv(io.StringIO(self.out), keep_default_na=False)


def run(*arguments):
    with redirect_stdout(io.StringIO()) as out, redirect_stderr(io.StringIO()) as err:
        try:
            status = main(list(map(str, arguments)))
        except SystemExit as stop:
            status = stop.code
    return Result(status, out.getvalue(), err.getvalue())


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("survey")
    (folder / "survey.csv").write_text(SURVEY)
    (folder / "link.csv").hardlink_to(folder / "survey.csv")
    fitted = run("fit", folder / "survey.csv", *OPTIONS, "--save", folder / "model")
    assert (fitted.status, fitted.err) == (0, "")
    return folder


@pytest.fixture(autouse=True)
def in_folder(folder, monkeypatch):
    monkeypatch.chdir(folder)


def test_fit_prints_the_terms_and_draws_them(folder):
    result = run("fit", "survey.csv", *OPTIONS, "--plot", "graph.png")
    strength, term = result.out.splitlines()[-1].split(maxsplit=1)
    assert term == "a=b : age"
    shares, independent = np.array([0.4, 0.1, 0.2, 0.3]), np.array([0.3, 0.2, 0.3, 0.2])
    assert float(strength) == pytest.approx(np.sqrt(2 * shares @ np.log(shares / independent)), abs=1e-3)
    assert (folder / "graph.png").read_bytes().startswith(b"\x89PNG")


def test_fit_prints_every_term():
    rng = np.random.default_rng(0)
    table = pd.DataFrame(rng.random((300, 10)) < rng.random((300, 1)), columns=list("abcdefghij"))
    table.to_csv("many.csv")
    lines = run("fit", "many.csv", "--lam", "0.001", "--max-order", "2").out.splitlines()
    assert {line.split(maxsplit=1)[1] for line in lines[-45:]} == set(map(" : ".join, combinations(table, 2)))


def test_score_bins_raw_rows_and_weights_them():
    shares = np.array(list(COUNTS.values())) / 100
    mean, words = run("score", "model", "survey.csv", "--counts", "count").out.split(maxsplit=1)
    assert float(mean) == pytest.approx(shares @ np.log(shares), abs=1e-4)
    assert words == "mean log_prob over 100 observations\n"
    rows = run("score", "model", "survey.csv", "--counts", "", "--output", "-", "--pseudo").table()
    assert rows["id"].tolist() == ["r0", "r1", "r2", "r3"]
    assert rows["pseudo_log_prob"][0] == pytest.approx(np.log(40 / 50 * 40 / 60), abs=1e-3)


def test_query():
    ages = run("query", "model", "age", "--given", "a=b==1+1").table()
    assert ages["age"].tolist() == ["under 35", "35 and over"]
    np.testing.assert_allclose(ages["probability"], [0.8, 0.2], atol=1e-3)
    assert run("query", "model", "--most-probable").out == "a=b,age\n'=1+1,under 35\n"
    for age in ("70", "35 And Over"):
        assert run("query", "model", "--most-probable", "--given", f"age={age}").table()["a=b"][0] == "None"


def test_samples_follow_the_seed_and_read_back():
    assert run("sample", "model", "-n", 2000, "--output", "drawn.csv") == (0, "", "")
    drawn = read_csv("drawn.csv")
    assert drawn["a=b"].value_counts(normalize=True)["=1+1"] == pytest.approx(0.5, abs=0.04)
    assert run("score", "model", "drawn.csv").out.endswith("over 2000 observations\n")
    first, again, other = (run("sample", "model", "--seed", seed).out for seed in (1, 1, 2))
    assert first == again != other
    assert set(run("sample", "model", "--given", "age=20").table()["age"]) == {"under 35"}


def test_approximate_answers_say_so(monkeypatch):
    for name in ("marginal", "log_prob"):
        monkeypatch.setattr(hllm.Model, name, partialmethod(getattr(hllm.Model, name), method="approximate"))
    result = run("query", "model", "age")
    assert "approximate" in result.err
    assert result.table().columns.tolist() == ["age", "probability", "standard_error"]
    assert run("score", "model", "survey.csv", "--counts", "count").out.endswith("(approximate)\n")


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("", "required: command"),
        ("fit absent.csv", "absent.csv: No such file"),
        ("fit survey.csv --lam much", "--lam"),
        ("fit survey.csv --counts count --lam -1", "lam=-1"),
        ("fit survey.csv --drop id", "Pass --counts Count"),
        ("fit survey.csv --drop name", "no column 'name'"),
        ("fit survey.csv --counts count --bin age=young", "--bin age=young"),
        ("fit survey.csv --save ./survey.csv", "also reads or writes"),
        ("fit survey.csv --save link.csv", "also reads or writes"),
        ("fit survey.csv --save x.png --plot x.png", "also reads or writes"),
        ("fit absent.csv --save nowhere/model", "folder that does not exist"),
        ("fit absent.csv --save .", "is a folder"),
        ("fit absent.csv --plot graph.doc", "ends in '.png'"),
        ("fit model", "not UTF-8"),
        ("score survey.csv model", "not a jaxhllm model"),
        ("sample model --output model", "also reads or writes"),
        ("sample model -n -1", "Cannot draw -1"),
        ("query model", "name the columns"),
        ("query model age --given a=b=7", "level '7'"),
        ("query model age --given a=b", "exactly one level"),
        ("query model age --given age=1 age=99", "exactly one level"),
    ],
)
def test_an_error_is_one_line_and_loses_nothing(folder, arguments, cause):
    result = run(*arguments.split())
    assert result.status != 0
    assert (result.out, result.err.count("\n")) == ("", 1)
    assert result.err.startswith("jaxhllm: error:")
    assert cause in result.err
    assert (folder / "survey.csv").read_text() == SURVEY


def test_help_loads_nothing_heavy():
    command = [sys.executable, "-X", "importtime", "-m", "jaxhllm", "fit", "--help"]
    result = subprocess.run(command, capture_output=True, text=True, check=True)
    assert "--max-order" in result.stdout
    assert {"argparse"} == {"argparse", "numpy", "pandas", "jax"} & set(result.stderr.split())


def test_a_closed_pipe_is_quiet():
    reader, writer = os.pipe()
    os.close(reader)
    with os.fdopen(writer, "wb") as pipe:
        command = [sys.executable, "-m", "jaxhllm", "sample", "model"]
        result = subprocess.run(command, stdout=pipe, stderr=subprocess.PIPE, check=False)
    assert (result.returncode, result.stderr) == (141, b"")


def test_another_learner_fits_and_is_compared():
    options = ("survey.csv", *OPTIONS[:-2])
    fitted = run("fit", *options, "--learner", "chow_liu", "--save", "tree")
    assert "by chow_liu" in fitted.out
    assert hllm.load("tree").marginal("a=b")["None"] == pytest.approx(0.5)
    assert (
        "--lam does not apply to --learner greedy"
        in run("fit", *options, "--learner", "greedy", "--lam", 1).err
    )
    compared = run("compare", *options, "--learners", "chow_liu", "induction", "--cross-validate")
    assert {line.split()[0] for line in compared.out.splitlines()[2:]} == {"chow_liu", "induction"}


def test_samples_are_fresh_without_a_seed():
    assert run("sample", "model").out != run("sample", "model").out


def test_a_saved_cross_table_is_read_as_counts_when_it_is_stated():
    Path("cross.csv").write_text("sex,0,1\nf,30,10\nm,10,30\n")
    assert "--cross-table" in run("fit", "cross.csv").err
    run("fit", "cross.csv", "--cross-table", "smoker", "--learner", "chow_liu", "--save", "cross")
    shares = run("query", "cross", "smoker", "--given", "sex=f").table()
    assert shares["probability"].tolist() == pytest.approx([0.75, 0.25], abs=0.02)


def test_gaps_can_be_given_where_they_are_a_level():
    Path("gaps.csv").write_text("a,b\n" + "1,x\n2,x\n,y\n" * 30)
    run("fit", "gaps.csv", "--missing", "level", "--learner", "chow_liu", "--save", "gaps")
    assert run("query", "gaps", "--most-probable", "--given", "a=").out == "a,b\n,y\n"
    assert run("sample", "gaps", "-n", 1, "--given", "a=2", "b=x").out == "a,b\n2,x\n"


def test_a_survey_is_fitted_and_scored_with_its_design():
    rng = np.random.default_rng(0)
    table = pd.DataFrame(rng.integers(2, size=(200, 3)), columns=["a", "b", "region"])
    table.assign(school=np.arange(200) // 2, pw=1 + 8.5 * table["a"]).to_csv("design.csv", index=False)
    design = ("--weights", "PW", "--strata", "region", "--clusters", "school")
    assert run("fit", "design.csv", *design, "--lam", 1, "--save", "design").status == 0
    weights = 1 + 8.5 * table["a"]
    model = hllm.load("design")
    assert list(model.levels) == ["a", "b"]
    assert model.marginal("a")[1] == pytest.approx(np.average(table["a"], weights=weights), abs=1e-5)
    mean, *words = run("score", "design", "design.csv", "--weights", "pw").out.split()
    assert float(mean) == pytest.approx(np.average(model.log_prob(table), weights=weights), abs=1e-6)
    assert words[-2] == "200"
    assert "--weights does not apply" in run("fit", "design.csv", *design, "--learner", "chow_liu").err


@pytest.mark.parametrize("suffix", ["csv", "parquet", "xlsx"])
def test_a_raw_table_goes_in_and_numbers_come_out(suffix):
    rng = np.random.default_rng(0)
    age = rng.integers(18, 90, 400)
    table = pd.DataFrame(
        {"id": range(400), "age": age, "size": np.where(age < 50, "tall", "venti"), "note": "?"}
    )
    table["day"], table["zip"] = pd.Timestamp("2020-01-01") + pd.to_timedelta(age * 5, "D"), age % 20
    getattr(table, f"to_{suffix.replace('xlsx', 'excel')}")(file := f"raw.{suffix}", index=False)
    kinds = ("--ordinal", "size=venti,tall", "--nominal", "zip", "--ignore", "note")
    fitted = run("fit", file, "--learner", "chow_liu", *kinds, "--save", "raw")
    assert fitted.err.count("\n") == 1
    assert (
        "numeric: age, day\nordinal: size (venti to tall)\nnominal: zip (20 numbers as labels)\nleft out: id"
        in fitted.out
    )
    assert run("score", "raw", file).out.endswith("over 400 observations\n")
    assert run("query", "raw", "size", "--given", "age=80").table()["probability"][0] > 0.95
    assert run("sample", "raw", "--given", "age=30..40", "--output", f"drawn.{suffix}").status == (
        suffix == "xlsx"
    )
    if suffix != "xlsx":
        drawn = getattr(pd, f"read_{suffix}")(f"drawn.{suffix}")
        assert set(drawn["age"]) == set(range(30, 41))
        assert pd.to_datetime(drawn["day"]).between(*table["day"].agg(["min", "max"])).all()


def test_compiled_programs_are_kept_on_disk(folder):
    environment = {name: value for name, value in os.environ.items() if "JAX_" not in name}
    environment |= {
        "XDG_CACHE_HOME": str(folder / "cache"),
        "PYTHONPATH": str(Path(hllm.__file__).parents[1]),
    }
    # Any program will do, and a fit's takes seconds to compile.
    script = "from jaxhllm.cli import main; main(['query', 'model', 'age']); import jax; jax.jit(abs)(1.0)"
    command = [sys.executable, "-c", script]
    assert subprocess.run(command, env=environment, capture_output=True, check=True).stderr == b""
    assert list((folder / "cache" / "jaxhllm").glob("jit_*"))


def test_a_report_is_written_and_never_over_the_table():
    hllm.datasets.anes96()[["ideology", "vote", "age"]].to_csv("voters.csv", index=False)
    assert "also reads" in run("fit", "voters.csv", "--report", "voters.csv").err
    assert "--report" in run("fit", "voters.csv", "--by", "age").err
    assert "hidden columns" in run("fit", "voters.csv", "--goal", "density", "--report", "out.html").err
    assert "refitted" in run("fit", "voters.csv", "--report", "page.html").out
    page = Path("page.html").read_text("utf-8")
    assert all(text in page for text in ("voters.csv", "ideology : vote", "How stable"))


def test_imputations_are_stacked_and_keep_ignored_columns():
    table = hllm.datasets.anes96()[["ideology", "vote", "age", "income"]]
    table.assign(vote=table["vote"].where(table.index % 3 > 0)).to_csv("gaps.csv", index=False)
    stacked = run("impute", "gaps.csv", "-m", 3, "--ignore", "income").table()
    assert stacked.columns.tolist() == [*table.columns, "imputation"]
    assert stacked["income"].tolist() == 3 * table["income"].tolist()
    assert stacked.groupby("imputation")["vote"].nunique().to_dict() == {1: 2, 2: 2, 3: 2}
