"""CSV files, clean and as spreadsheets save them."""

import csv
import io

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from bvdjax.data.load import load_dataset

N = 40
_rng = np.random.default_rng(0)
AREA, PRICE = _rng.uniform(-900, 3000, N).round(2), _rng.uniform(1e3, 2e6, N).round(1)
CITY = [("Oslo", "São Paulo", "Washington, DC")[i % 3] for i in range(N)]
TRAIN, TEST = np.split(np.random.RandomState(0).permutation(N), [24, 28])[::2]


def table(delimiter=",", header=None, **columns):
    columns = {"area": AREA, "city": CITY, "price": PRICE} | columns
    text = io.StringIO()
    writer = csv.writer(text, delimiter=delimiter, lineterminator="\n")
    writer.writerows([header or columns, *zip(*columns.values())])
    return text.getvalue()


def with_cell(column, cell, row=5):
    return [cell if i == row else value for i, value in enumerate(column)]


def standardised(column):
    return (column - np.nanmean(column[TRAIN])) / np.nanstd(column[TRAIN])


@pytest.fixture(scope="module")
def load(tmp_path_factory):
    path = tmp_path_factory.mktemp("tables") / "houses.csv"

    def load(text, target="price", encoding="utf-8", **options):
        path.write_bytes(text.encode(encoding))
        return load_dataset(path, target=target, **options)

    return load


def test_preparation_matches_scikit_learn(load):
    from sklearn.preprocessing import OneHotEncoder, StandardScaler

    area = np.where(np.arange(N) % 9 == 0, np.nan, AREA)[:, None]
    data = load(table(area=["" if np.isnan(a) else a for a in area[:, 0]]))
    numbers = np.nan_to_num(StandardScaler().fit(area[TRAIN]).transform(area))
    x = np.hstack([numbers, OneHotEncoder().fit_transform(np.array(CITY)[:, None]).toarray()])
    np.testing.assert_allclose(data.x_train, x[TRAIN], atol=1e-6)
    np.testing.assert_allclose(data.x_test, x[TEST], atol=1e-6)
    np.testing.assert_allclose(data.y_test, standardised(PRICE)[TEST], atol=1e-6)
    assert data.x_train.dtype == data.y_train.dtype == np.float32
    assert (data.loss, data.name, data.source) == ("squared_error", "houses", "houses.csv")
    assert "area: numbers, standardised, blanks (5) at the mean" in data.notes


SAVED = {
    "byte-order mark": "\ufeff" + table(),
    "old Mac lines": table().replace("\n", "\r"),
    "blank rows": table().replace("\n", "\n,,\n\n"),
    "title": "Prices, by area\nprice\n\n" + table(),
    "padded title": "Target,price,\n" + table(),
    "separator line": "sep=;\n" + table(";"),
    "header": table(header=[" Area ", "CITY", "Price\xa0"]),
    "trailing delimiters": table().replace("\n", ",,\n"),
    "decomposed accent": table(city=with_cell(CITY, " Sa\u0303o  Paulo", 1)),
    "percent": table(area=[f"{a}%" for a in AREA]),
    "unit": table(area=[f"{a} km" for a in AREA]),
    "accounting": table(area=[f"${a:,.2f}" if a > 0 else f"(${-a:,.2f})" for a in AREA]),
    "row numbers": table(**{"": range(N)}).replace("price,\n", "price,Unnamed: 0\n"),
    "numeric ID": table(HouseId=range(700, 700 + 3 * N, 3)),
    "blank targets": table() + "5.5,Oslo,\n7.5,Oslo,n/a\n",
}


@pytest.mark.parametrize("form", SAVED)
def test_a_spreadsheets_form_gives_the_clean_result(load, form):
    assert load(SAVED[form]).digest == load(table()).digest


@settings(max_examples=60, derandomize=True, deadline=None, database=None)
@given(
    cents=st.lists(st.integers(-(10**9), 10**9), min_size=N, max_size=N, unique=True),
    delimiter=st.sampled_from(",;\t|"),
    marks=st.sampled_from(
        [(".", ""), (".", ","), (".", "'"), (",", ""), (",", "."), (",", "\xa0")]
    ),
    form=st.sampled_from(["{}", " {} ", "€{}", "{} €", "{}%"]),
    newline=st.sampled_from(["\n", "\r\n", "\n\n"]),
    title=st.sampled_from(["", "\ufeff", "Sales; north, south\n"]),
)
def test_numbers_survive_any_locale(load, cents, delimiter, marks, form, newline, title):
    area, swap = np.array(cents) / 100, str.maketrans({".": marks[0], ",": marks[1]})
    cells = [form.format(f"{a:,.2f}".translate(swap)) for a in area]
    text = table(delimiter, area=cells, price=[f"{p:,.1f}".translate(swap) for p in PRICE])
    data = load(title + text.replace("\n", newline))
    np.testing.assert_allclose(data.x_test[:, 0], standardised(area)[TEST], rtol=1e-5, atol=1e-6)
    np.testing.assert_allclose(data.y_test, standardised(PRICE)[TEST], atol=1e-6)


@pytest.mark.parametrize("gap", ["n/a", "NA", "#N/A", "NaN", "?"])
def test_a_marked_gap_is_a_blank(load, gap):
    marked, blank = (load(table(area=with_cell(AREA, cell))) for cell in (gap, ""))
    assert marked.digest == blank.digest


def test_other_columns_settle_what_a_mark_means(load):
    counts = np.arange(N) * 70
    grouped = [f"{count:,}" for count in counts]
    assert load(table(area=grouped)).digest == load(table(area=counts)).digest
    commas = table(";", area=grouped, price=[str(p).replace(".", ",") for p in PRICE])
    thousandths = np.where(counts < 1000, counts, counts / 1000)
    np.testing.assert_allclose(
        load(commas).x_test[:, 0], standardised(thousandths)[TEST], rtol=1e-5
    )


def test_a_mark_in_every_cell_matters_only_to_counts(load):
    text = table(area=range(N), price=[f"{1000 + i**2:,}" for i in range(N)])
    np.testing.assert_allclose(load(text).y_test, standardised(np.arange(N) ** 2)[TEST], atol=1e-6)
    with pytest.raises(ValueError, match="thousands separator"):
        load(text, loss="poisson")


def test_iso_dates_count_days(load):
    days = np.arange(N) ** 2
    data = load(table(area=np.datetime64("2019-12-25") + days.astype("timedelta64[D]")))
    np.testing.assert_allclose(data.x_test[:, 0], standardised(days)[TEST], atol=1e-6)


def test_text_targets_are_classes_or_one_hot(load):
    data, squared = (load(table(), "city", loss=loss) for loss in (None, "squared_error"))
    assert (data.loss, data.y_test.dtype) == ("cross_entropy", np.int32)
    np.testing.assert_array_equal(data.y_test, TEST % 3)
    np.testing.assert_array_equal(squared.y_test, np.eye(3)[TEST % 3])
    assert any("0 to 2 are Oslo, São Paulo, Washington, DC" in note for note in data.notes)


def test_loss_overrides_how_small_whole_numbers_are_read(load):
    stars = np.arange(N) % 5 + 1
    text = table(price=stars)
    np.testing.assert_array_equal(load(text).y_test, stars[TEST] - 1)
    np.testing.assert_array_equal(load(text, loss="poisson").y_test, stars[TEST])
    squared = load(text, loss="squared_error")
    np.testing.assert_allclose(squared.y_test, standardised(stars)[TEST], atol=1e-6)


@pytest.mark.parametrize(
    "names", [["1st", "2nd", "3rd"], ["18-24", "25-34", "65+"], ["A", "A+", "a"], ["None", "Some"]]
)
def test_categories_that_resemble_something_else_stay_categories(load, names):
    labels = np.arange(N) % len(names)
    data = load(table(city=with_cell(np.array(names)[labels], "", TEST[0])))
    expected = np.eye(len(names))[labels[TEST]] * (TEST[0] != TEST)[:, None]
    np.testing.assert_array_equal(data.x_test[:, 1:], expected)


REFUSED = {
    "'area' has 'unknown' on line 7, among numbers": table(area=with_cell(AREA, "unknown")),
    "'#DIV/0!' on line 7": table(price=with_cell(PRICE, "#DIV/0!")),
    "'inf' on line 7": table(area=with_cell(AREA, "inf")),
    "'1e999' on line 7": table(area=with_cell(AREA, "1e999")),
    "'12%' on line 7": table(area=with_cell(AREA, "12%")),
    "'3,5' on line 7": table(area=with_cell(AREA, "3,5")),
    "'free' on line 7": table(area=with_cell(["$5", "$6"] * 20, "free")),
    "'300 g' on line 7": table(area=with_cell([f"{a} kg" for a in AREA], "300 g")),
    "'USD 0' on line 2, among numbers": table(area=[f"USD {i % 15}" for i in range(N)]),
    "'1,050' on line 17, whose mark": table(area=[f"{i * 70:,}" for i in range(N)], price=range(N)),
    "'01/02/2024' on line 2, among dates": table(area=["01/02/2024", "03/04/2024"] * 20),
    "'2024-02-31' on line 7": table(area=with_cell(["2024-02-01"] * N, "2024-02-31")),
    "40 different texts, like an ID": table(code=[f"{i}-AB{i}" for i in range(N)]),
    "1001 different texts": "user,price\n" + "".join(f"u{i % 1001},{i}\n" for i in range(4000)),
    "'OSLO' on line 7, and 'Oslo'": table(city=with_cell(CITY, "OSLO")),
    "'NA' on line 3, which may be a class": table(price=["EU", "NA"] * 20),
    "'Total' on line 42": table() + "900,Total,5000\n",
    "Line 42 has 2 cells": table() + "900,Os",
    "Line 42 has 4 cells": table() + "900,Oslo,5,000\n",
    "Line 42 is not valid CSV": table() + '900,Oslo,"5\n901,Oslo,6\n',
    "Unknown column 'price'. Did you mean 'prices'": table(header=["area", "city", "prices"]),
    "2 columns are called": table(header=["price", "city", "price"]),
    "'price' is empty": table(price=[""] * N),
    "only 3 rows": "area,price\n1,2\n3,4\n5,6\n",
    "no usable column": "price\n" + "\n".join(map(str, PRICE)),
    "holds no table": "",
}


@pytest.mark.parametrize("message", REFUSED)
def test_an_unclear_table_gets_one_line_naming_the_cause(load, message):
    with pytest.raises(ValueError, match=message) as error:
        load(REFUSED[message])
    assert "\n" not in str(error.value)


def test_no_target_lists_the_columns(load):
    with pytest.raises(ValueError, match="--target: area, city, price"):
        load("Title\n" + table(), target=None)


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16"])
def test_other_encodings_are_refused(load, encoding):
    with pytest.raises(ValueError, match="Save it as CSV UTF-8"):
        load(table(), encoding=encoding)
