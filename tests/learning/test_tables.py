"""Tables as users keep them: reading, binning, summaries and filling gaps."""

import jax
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from numpy.testing import assert_allclose
from scipy import stats

import tractax as tx
from tractax import learning

LINES = ["sky,ill,level", *["sun,TRUE,1", "rain,FALSE,3", "None,FALSE,3", "sun,FALSE,10"] * 3]
CLEAN = "\n".join(LINES) + "\n"


@pytest.mark.parametrize(
    "text",
    [
        CLEAN,
        "\ufeff" + CLEAN.replace(",", ";").replace("\n", "\r\n"),
        CLEAN.replace(",", " ,  "),
        CLEAN.replace("sun", "SUN", 1).replace("FALSE", "false", 2),
        "Weather, by day\n\n" + CLEAN.replace("\nrain", "\n,,\n\nrain"),
        "Weather;;\n" + CLEAN.replace(",", ";"),
        "\n".join(f"{n or ''}\t{line}".replace(",", "\t") for n, line in enumerate(LINES)),
    ],
    ids=["clean", "semicolons", "spaces", "case", "title and empty rows", "padded title", "index"],
)
def test_a_file_as_a_spreadsheet_saves_it(tmp_path, text):
    (path := tmp_path / "days.csv").write_text(text, newline="")
    net = tx.learn_network(path, max_parents=0, prior=None).model
    states = {"sky": ("None", "rain", "sun"), "ill": ("FALSE", "TRUE"), "level": ("1", "3", "10")}
    assert dict(net.variables) == states
    assert_allclose(np.exp(net.parameters), np.array([1, 1, 2, 3, 1, 1, 2, 1]) / 4, rtol=1e-6)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("\n".join(LINES[1:]), "line 1: .*must name the columns"),
        (CLEAN.replace("level", "sky"), "line 1: column 3 has the name 'sky' again"),
        ("Survey, Leeds, 2020\n" + CLEAN, "line 1: .*looks like a title"),
        (CLEAN.replace("level\n", "level\n-,-,(cm)\n"), "a row of units"),
        (CLEAN + "Total,,51\n", "looks like a total"),
        (CLEAN + "sun,TRUE,#DIV/0!\n", "'level' holds the error"),
        ("gene\nAA\nAa\naa\n", "both 'AA' and 'Aa'"),
        ("region\nEU\nNA\n", "'NA' may be a gap or a code"),
        (CLEAN + "sun,TRUE\n", "line 14: the row has 2 cells"),
        ("cm;ill\n1,5;yes\n2,25;no\n", "measurements: 'cm'.*quantile_bins"),
        ("id,ill\n" + "".join(f"{n},no\n" for n in range(20)), "'id'.*identifiers"),
    ],
)
def test_a_file_that_cannot_be_learned_is_refused(tmp_path, text, message):
    (path := tmp_path / "days.csv").write_text(text)
    with pytest.raises(tx.TractaxError, match=message):
        tx.learn_network(path)


def test_codes_in_a_file_stay_as_they_are(tmp_path):
    rows = "7;AA;NA;01;1,0\n8;Aa;EU;007;2,0\n9;aa;NA;01;1,0\n10;AA;;01;1,0\n"
    (path := tmp_path / "codes.csv").write_text("id;gene;region;zip;dose\n" + rows)
    states = {"gene": ["AA", "Aa", "aa"], "region": ["EU", "NA"]}
    net = tx.learn_network(path, variables=states, max_parents=0, prior=None).model
    assert_allclose(net.table("gene"), [0.5, 0.25, 0.25], 1e-6)
    assert tx.impute(net, path).values.tolist()[1::2] == [
        ["8", "Aa", "EU", "007", "2"],
        ["10", "AA", "NA", "01", "1"],
    ]


def test_a_file_is_matched_to_the_states_of_a_model(tmp_path):
    states = {"ill": ("TRUE", "FALSE"), "level": ("10", "3", "1", "NA")}
    tables = {name: ((), np.full(len(own), 1 / len(own))) for name, own in states.items()}
    (tmp_path / "days.csv").write_text(CLEAN)
    (table := pd.read_csv(tmp_path / "days.csv")).to_parquet(tmp_path / "days.parquet")
    for data in (table, tmp_path / "days.csv", str(tmp_path / "days.parquet")):
        net = tx.fit(tx.BayesNet.from_tables(states, tables), data).model
        assert_allclose(
            [*net.table("ill"), *net.table("level")], np.array([1, 3, 1, 2, 1, 0]) / 4, 1e-6
        )


KINDS = pytest.mark.parametrize("kind", [pd.DataFrame, pl.DataFrame, pa.table])


def cells(table, name):
    return np.asarray(table[name]).tolist()


@KINDS
def test_quantile_bins(kind):
    table = kind({"cm": [*np.arange(1.5, 13).tolist(), None], "n": [1, 2] * 6 + [1]})
    binned = (bins := learning.quantile_bins(table, 3))(table)
    labels = ["(-inf, 4.5]", "(4.5, 8.5]", "(8.5, inf]"]
    assert bins.variables == {"cm": labels} and type(binned) is type(table)
    assert cells(binned, "cm")[:12] == np.repeat(labels, 4).tolist()
    assert tx.learn_network(bins({"cm": [2.0, 5.0, 9.0]})).model.variables[0].states == (*labels,)
    assert learning.information(binned).entropy[0] == pytest.approx(np.log(3))


def test_information_between_columns_with_gaps():
    rng = np.random.default_rng(0)
    rows = rng.integers(-1, 3, (200, 2))
    found, both = learning.information(rows), rows[(rows >= 0).all(axis=1)]
    counts = stats.contingency.crosstab(*both.T).count
    joint, first, second = map(stats.entropy, (counts.ravel(), counts.sum(1), counts.sum(0)))
    assert_allclose(found.conditional, [[0, joint - second], [joint - first, 0]], atol=1e-12)
    assert found.mutual[0, 1] == pytest.approx(first + second - joint)


COPIES = tx.BayesNet.from_tables(
    {"sky": ("sun", "rain"), "wet": ("FALSE", "TRUE"), "level": ("5", "1")},
    {"sky": ((), [0.6, 0.4]), "wet": ("sky", np.eye(2)), "level": ("wet", np.eye(2))},
)


@KINDS
@pytest.mark.parametrize("key", [None, jax.random.key(0)], ids=["mode", "draw"])
def test_gaps_are_filled_and_the_rest_stays(kind, key):
    given = {
        "wet": [True, None, False],
        "id": [7, 8, 9],
        "sky": [None, "rain", "sun"],
        "level": [None, 1, None],
    }
    filled = tx.impute(COPIES, table := kind(given), key=key)
    assert type(filled) is type(table) and cells(filled, "id") == [7, 8, 9]
    assert [cells(filled, name) for name, _ in COPIES.variables] == [
        ["rain", "rain", "sun"],
        [True, True, False],
        [1, 1, 5],
    ]


def test_filling_keeps_an_index_and_names_an_impossible_row():
    table = pd.DataFrame({"sky": pd.Categorical(["sun", None]), "wet": False}, index=[9, 4])
    assert tx.impute(COPIES, table).equals(table.fillna({"sky": "sun"}))
    assert tx.impute(COPIES, np.array([[-1, 1, -1]])).tolist() == [[1, 1, 1]]
    with pytest.raises(tx.ImpossibleEvidence, match="row 1"):
        tx.impute(COPIES, {"sky": ["sun", "sun"], "wet": [False, True], "level": [None, None]})


def test_filling_keeps_types_whose_state_no_row_shows():
    sky = pd.Categorical([None, "rain"], ["sun", "rain"], ordered=True)
    table = pd.DataFrame({"sky": sky, "wet": [False, True]})
    assert tx.impute(COPIES, table).equals(table.fillna({"sky": "sun"}))
    lazy = pl.LazyFrame({"sky": [None, "rain"], "wet": [False, True]}).cast(
        {"sky": pl.Enum(sky.categories)}
    )
    assert (
        tx.impute(COPIES, lazy)
        .collect()["sky"]
        .equals(pl.Series(["sun", "rain"], dtype=pl.Enum(sky.categories)), check_dtypes=True)
    )


def test_a_variable_without_a_column_is_summed_out():
    tables = {"z": ((), [0.4, 0.3, 0.3]), "x": ("z", [[1, 0], [0, 1], [0, 1]])}
    net = tx.BayesNet.from_tables({"z": 3, "x": ("0", "-1")}, tables)
    assert tx.impute(net, {"id": [1, 2], "x": [None, 0]}) == {"id": [1, 2], "x": [-1, 0]}
    drawn = tx.impute(net, {"x": [None] * 2000}, key=jax.random.key(0))["x"]
    assert drawn.count("-1") == pytest.approx(1200, abs=70)


def test_a_kernel_density_is_scipys():
    x, at = np.random.default_rng(0).uniform(0, 9, 50), np.linspace(-2, 11, 7)
    expected = stats.gaussian_kde(x, 2 * 50**-0.2 * np.sqrt(49 / 50)).logpdf(at)
    assert_allclose(tx.log_prob(learning.kernel_density({"x": x}, 2), at[:, None]), expected, 1e-5)
