"""A table saved as CSV, Parquet or Excel is read as the table itself."""

import numpy as np
import pandas as pd
import pytest

import jaxhllm as hllm
from jaxhllm.data.table import read_table

RNG = np.random.default_rng(0)
TABLE = pd.DataFrame(
    {
        "price": RNG.lognormal(6, size=120).round(2),
        "day": pd.Timestamp("2021-01-01") + pd.to_timedelta(RNG.integers(400, size=120), "D"),
        "help": RNG.choice(["None", "some", "007"], 120),
        "age": pd.Series(RNG.integers(18, 90, 120)).mask(RNG.random(120) < 0.1),
    }
)
SAVERS = {
    "plain.csv": lambda file: TABLE.to_csv(file, index=False),
    "german.csv": lambda file: TABLE.to_csv(file, sep=";", decimal=",", date_format="%d.%m.%Y", na_rep="NA"),
    "dollars.csv": lambda file: TABLE.assign(price=TABLE["price"].map("${:,.2f}".format)).to_csv(
        file, date_format="%m/%d/%Y"
    ),
    "table.parquet": TABLE.to_parquet,
    "table.xlsx": lambda file: TABLE.to_excel(file, index=False),
    "moved.XLSX": lambda file: TABLE.to_excel(file, startrow=2, startcol=1, na_rep="n/a", engine="openpyxl"),
}


@pytest.mark.parametrize("name", SAVERS)
def test_a_saved_table_has_the_bins_and_codes_of_its_frame(name, tmp_path):
    SAVERS[name](tmp_path / name)
    found, expected = read_table(tmp_path / name), read_table(TABLE)
    assert found.variables == expected.variables
    np.testing.assert_array_equal(found.codes, expected.codes)
    np.testing.assert_array_equal(
        read_table(tmp_path / name, variables=expected.variables).codes, expected.codes
    )


def test_a_sheet_is_chosen_by_name(tmp_path):
    with pd.ExcelWriter(tmp_path / "book.xlsx") as book:
        TABLE[["help"]].to_excel(book, sheet_name="first")
        TABLE[["day", "age"]].to_excel(book, sheet_name="second")
    assert hllm.read_csv(tmp_path / "book.xlsx", sheet="second")["day"].equals(TABLE["day"].astype(str))
    with pytest.raises(ValueError, match="'second' is larger"):
        hllm.read_csv(tmp_path / "book.xlsx")
    with pytest.raises(ValueError, match=r"book\.xlsx.*'third' not found"):
        hllm.read_csv(tmp_path / "book.xlsx", sheet="third")


@pytest.mark.parametrize(("name", "message"), [("t.xlsx", "as a workbook"), ("t.parquet", "as Parquet")])
def test_a_file_that_is_not_what_its_name_says(name, message, tmp_path):
    TABLE.to_csv(tmp_path / name)
    with pytest.raises(ValueError, match=f"{name}: It cannot be read {message}"):
        read_table(tmp_path / name)


def test_infinity_is_a_number_and_names_need_no_decision(tmp_path):
    table = TABLE.assign(
        price=TABLE["price"].mask(TABLE.index > 115, -np.inf), who=["NA", "Al", "AL", *range(117)]
    )
    table.to_csv(tmp_path / "table.csv")
    found = hllm.read_csv(tmp_path / "table.csv")
    assert found["price"].equals(table["price"])
    assert found["who"][1:3].tolist() == ["Al", "AL"]


def test_an_accountants_negatives(tmp_path):
    (tmp_path / "t.csv").write_text("p,q\n" + "".join(f"(${n}.50),{n}.5-\n${n},{n}\n" for n in range(20)))
    expected = [number for n in range(20) for number in (-n - 0.5, n)]
    assert hllm.read_csv(tmp_path / "t.csv").to_dict("list") == {"p": expected, "q": expected}


def test_every_doubtful_column_is_in_one_message(tmp_path):
    (tmp_path / "table.csv").write_text("p,q\n" + "A,yes\na,NA\nB,no\n" * 3)
    with pytest.raises(ValueError, match=r"'p' has both 'A' and 'a'.*\n.*'q' has 'NA'"):
        hllm.read_csv(tmp_path / "table.csv")
