"""Tables, clean and as people, spreadsheets and repositories write them."""

import csv
import gzip
import io

import numpy as np
import pandas as pd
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
    assert (data.target_name, data.target_scale) == ("price", pytest.approx(PRICE[TRAIN].std()))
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
    "trailing minus": table(area=[f"{abs(a)}{'-' * int(a < 0)}" for a in AREA]),
    "currency code": table(area=[f"USD {a}" for a in AREA]),
    "category in capitals": table(city=with_cell(CITY, "OSLO", 6)),
    "names": table(owner=[f"Smith, Mr. {chr(65 + i)}" for i in range(N)]),
    "tickets": table(ticket=[f"PC {i}" if i % 4 == 0 else 7919 * i for i in range(N)]),
    "ID with a letter": table(id=with_cell(range(N), "7b")),
    "row names": table(header=["area", "city", "price", ""], code=[f"r{i}" for i in range(N)]),
    "total": table() + "900,Total,5000\n",
    "remarks": table().replace("\n", "\n# checked\n", 3) + "Source: the land registry,,\n",
    "joined files": table() + "area,city,price\n",
    "spaces": table(" "),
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


@pytest.mark.parametrize("gap", ["n/a", "NA", "#N/A", "NaN", "?", "None", "-", "#DIV/0!"])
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
    text = table(area=range(0, 7 * N, 7), price=[f"{1000 + i**2:,}" for i in range(N)])
    np.testing.assert_allclose(load(text).y_test, standardised(np.arange(N) ** 2)[TEST], atol=1e-6)
    assert load(text).target_scale is None
    with pytest.raises(ValueError, match="thousands separator"):
        load(text, loss="poisson")


@pytest.mark.parametrize(
    "form",
    [
        *("%Y-%m-%d", "%Y/%m/%d", "%Y.%m.%d", "%Y-%m-%dT%H:%M:%SZ", "%d %b %Y", "%d-%b-%y"),
        *("%B %d, %Y", "%b %d %Y", "%d/%m/%Y", "%m/%d/%Y", "%d.%m.%y", "%m/%d/%y %H:%M"),
        "%a, %d %b %Y",
    ],
)
def test_dates_count_days(load, form):
    days = np.arange(N) ** 2
    dates = pd.Timestamp("2019-12-01") + pd.to_timedelta(days, "D")
    data = load(table(area=dates.strftime(form)))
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
    "names",
    [
        ["1st", "2nd", "3rd"],
        ["18-24", "25-34", "65+"],
        ["A", "A+", "a"],
        ["AA", "Aa", "aa"],
        ["None", "Some"],
        ["+", "-"],
        ["10th", "9th", "Masters"],
        ["2", "3", "4", "5+"],
    ],
)
def test_categories_that_resemble_something_else_stay_categories(load, names):
    labels = np.arange(N) % len(names)
    data = load(table(city=with_cell(np.array(names)[labels], "", TEST[0])))
    expected = np.eye(len(names))[labels[TEST]] * (TEST[0] != TEST)[:, None]
    np.testing.assert_array_equal(data.x_test[:, 1:], expected)


REFUSED = {
    "'area' has 'lots' on line 7, among numbers": table(area=with_cell(AREA, "lots")),
    "'<0' on line 2": table(area=[f"<{i}" if i < 9 else a for i, a in enumerate(AREA)]),
    "'inf' on line 7": table(area=with_cell(AREA, "inf")),
    "'1e999' on line 7": table(area=with_cell(AREA, "1e999")),
    "'12%' on line 7": table(area=with_cell(AREA, "12%")),
    "'3,5' on line 7": table(area=with_cell(AREA, "3,5")),
    "'free' on line 7": table(price=with_cell(["$5", "$6"] * 20, "free")),
    "'300 g' on line 7": table(area=with_cell([f"{a} kg" for a in AREA], "300 g")),
    "'1,050' on line 17, whose mark": table(area=[f"{i * 70:,}" for i in range(N)], price=range(N)),
    "'01/02/2024' on line 2, where the day or the month": table(
        area=["01/02/2024", "03/04/2024"] * 20
    ),
    "'01/13/2024' on line 3, where": table(
        area=["01/01/2024", "01/13/2024", "13/01/2024", ""] * 10
    ),
    "whose century is unclear": table(area=[f"15-Jan-{i * 5 // 2:02}" for i in range(N)]),
    "'2024-02-31' on line 7": table(area=with_cell(["2024-02-01"] * N, "2024-02-31")),
    "no usable column.*'user' is left out.*1001": "user,price\n"
    + "".join(f"u{i % 1001},{i / 2}\n" for i in range(4000)),
    "'NA' on line 3, which may be a class": table(price=["yes", "NA", "no", "NA"] * 10),
    "Line 42 has 2 cells": table() + "900,Os",
    "Line 42 has 4 cells": table() + "900,Oslo,5,000\n",
    "Line 42 is not valid CSV": table() + '900,Oslo,"5\n901,Oslo,6\n',
    "Unknown column 'price'. Did you mean 'prices'": table(header=["area", "city", "prices"]),
    "2 columns are called": table(header=["price", "city", "price"]),
    "'price' is empty": table(price=[""] * N),
    "only 3 rows": "area,price\n1,2\n3,4\n5,6\n",
    "two columns": "price\n" + "\n".join(map(str, PRICE)),
    "holds no table": "",
}


@pytest.mark.parametrize("message", REFUSED)
def test_an_unclear_table_is_refused_with_the_cause(load, message):
    with pytest.raises(ValueError, match=message):
        load(REFUSED[message])


def test_unclear_columns_are_named_together_and_can_be_overridden(load):
    text = table(size=with_cell(AREA, "big"), sold=["01/02/2024", "03/04/2024"] * 20)
    with pytest.raises(ValueError, match=r"(?s)'size' has 'big'.*'sold' has.*drop=.*categorical="):
        load(text)
    data = load(text, drop="Size", categorical=["sold"])
    np.testing.assert_array_equal(data.x_test[:, :4], load(table()).x_test)
    np.testing.assert_array_equal(data.x_test[:, 4:], np.eye(2)[TEST % 2])
    assert "size: left out, as asked" in data.notes


def test_categorical_takes_numbers_and_spellings_as_written(load):
    zips = np.array([10115, 20095, 80331, 99084])[np.arange(N) % 4]
    data = load(table(area=zips, city=["Oslo", "OSLO"] * 20), categorical=["area", "city"])
    np.testing.assert_array_equal(
        data.x_test, np.hstack([np.eye(4)[TEST % 4], np.eye(2)[1 - TEST % 2]])
    )
    np.testing.assert_array_equal(load(table(price=zips), categorical="price").y_test, TEST % 4)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"target": None}, "target=: area, city, price"),
        ({"drop": ["cty"]}, "Did you mean 'city'"),
        ({"categorical": ["zip"]}, "Unknown column 'zip'"),
        ({"numeric": ["city"]}, "'city' holds text"),
        ({"numeric": ["area"], "categorical": ["area"]}, "not in both"),
        ({"drop": ["price"]}, "is the target"),
        ({"test": (AREA, PRICE)}, "a table or a DataFrame"),
    ],
)
def test_bad_arguments(load, options, message):
    with pytest.raises(ValueError, match=message):
        load("Title\n" + table(), **options)


COUNTERS = {
    "from 0": np.arange(N),
    "from 1": np.arange(N) + 1,
    "backwards": np.arange(N)[::-1],
    "shuffled": np.random.default_rng(1).permutation(N) + 1,
    "with rows deleted": np.delete(np.arange(N + 10), np.arange(10) * 5 + 2),
}


@pytest.mark.parametrize("counter", COUNTERS)
def test_a_row_counter_is_left_out_under_any_header(load, counter):
    data = load(table(Lauf=COUNTERS[counter]))
    assert data.digest == load(table()).digest
    assert "Lauf: left out, being a row number or an ID (numeric= keeps it)" in data.notes
    kept = load(table(Lauf=COUNTERS[counter]), numeric="Lauf")
    np.testing.assert_allclose(kept.x_test[:, -1], standardised(COUNTERS[counter])[TEST], atol=1e-6)


@pytest.mark.parametrize(
    "column", [1980 + np.arange(N), 150 + np.arange(N), np.arange(N) % 24, np.arange(N) * 10]
)
def test_years_heights_hours_and_doses_are_not_counters(load, column):
    data = load(table(area=column))
    np.testing.assert_allclose(data.x_test[:, 0], standardised(column)[TEST], atol=1e-6)


def test_a_counter_that_is_the_only_input_is_the_x_of_a_curve(load):
    data = load("x,price\n" + "".join(f"{i},{price}\n" for i, price in enumerate(PRICE)))
    np.testing.assert_allclose(data.x_test[:, 0], standardised(np.arange(N))[TEST], atol=1e-6)


@pytest.mark.parametrize("target", [2, "2", -1])
@pytest.mark.parametrize(
    "columns",
    [
        {},
        {"area": with_cell(AREA, 2)},
        {"area": with_cell(AREA, "", 0)},
        {"city": with_cell(CITY, "", 0)},
        {"city": AREA**2},
        {"area": ["a", "b"] * 20, "price": ["yes", "no", "no", "no"] * 10},
    ],
)
def test_without_a_header_columns_are_numbered_and_no_row_is_lost(load, columns, target):
    text = table(**columns)
    assert load(text.split("\n", 1)[1], target).digest == load(text).digest


def test_without_a_header_a_note_shows_which_column_is_predicted(load):
    notes = load(table().split("\n", 1)[1], 1).notes
    assert any("0 to 2: the target is column 1, which begins Oslo, São" in note for note in notes)


@pytest.mark.parametrize("target", ["price", "Oslo", 3, None])
def test_a_missing_header_is_named(load, target):
    with pytest.raises(ValueError, match="seems to have no header"):
        load(table().split("\n", 1)[1], target)


@pytest.mark.parametrize("header", [[0, 1, 2], ["area", 2019, 2020], [450.5, 451.5, "price"]])
def test_a_header_may_hold_numbers(load, header):
    numbered, named = table(header=header, city=AREA**2), table(city=AREA**2)
    assert load(numbered, header[-1]).digest == load(named).digest


@pytest.mark.parametrize("names", [["Ca", "K", "Na"], ["alt", "mixed", "null"], ["AS", "EU", "NA"]])
def test_a_class_that_looks_like_a_blank_is_kept(load, names):
    data = load(table(price=np.array(names)[np.arange(N) % 3]))
    np.testing.assert_array_equal(data.y_test, TEST % 3)


@pytest.mark.parametrize("gap", ["NA", "null", "?"])
def test_a_rare_gap_among_classes_is_not_a_class(load, gap):
    text = table(price=["female", "male"] * 20)
    data = load(text + f"5.5,Oslo,{gap}\n")
    assert data.digest == load(text).digest
    assert f"rows left out for a blank target ({gap!r}): 1" in data.notes
    assert load(text + f"5.5,Oslo,{gap}\n" * 3, categorical="price").outputs == 3


@pytest.mark.parametrize("encoding", ["utf-8", "cp1252", "utf-16"])
@given(name=st.text("aeéèñßøÅÖç€", min_size=1, max_size=8))
@settings(max_examples=10)
def test_text_is_decoded(load, encoding, name):
    text = table(header=["area", "city", f"x{name}"], area=[f"£{a}" for a in AREA])
    data = load(text, f"x{name}", encoding)
    assert (data.digest, data.target_name) == (load(table()).digest, f"x{name}")


FRAME = pd.DataFrame(
    {
        "area": np.where(np.arange(N) % 9 == 0, np.nan, AREA),
        "rooms": np.arange(N) % 5,
        "city": with_cell(CITY, None),
        "garden": np.arange(N) % 4 == 0,
        "sold": pd.Timestamp("2021-08-08") + pd.to_timedelta(np.arange(N) ** 2, "D"),
        "price": PRICE,
    }
)


@pytest.mark.parametrize(
    ("suffix", "writer"), [(".csv.gz", "to_csv"), (".xlsx", "to_excel"), (".parquet", "to_parquet")]
)
def test_every_format_gives_what_the_csv_gives(load, tmp_path, suffix, writer):
    path = tmp_path / f"houses{suffix}"
    getattr(FRAME, writer)(path, index=False)
    data = load_dataset(path, target="price")
    assert (data.name, data.digest) == ("houses", load(FRAME.to_csv(index=False)).digest)
    path.write_bytes(path.read_bytes()[:200])
    with pytest.raises(ValueError, match=rf"houses\{suffix}"):
        load_dataset(path, target="price")


@pytest.mark.parametrize(
    "frame",
    [
        FRAME,
        FRAME.convert_dtypes(),
        FRAME.convert_dtypes(dtype_backend="pyarrow"),
        FRAME.astype(object).set_index(np.arange(N) % 7),
        FRAME.astype({"city": "category"}),
    ],
)
def test_a_dataframe_gives_what_its_csv_gives(load, frame):
    assert load_dataset(frame, target="price").digest == load(FRAME.to_csv(index=False)).digest


def test_a_dataframes_categorical_numbers_are_categories():
    data = load_dataset(FRAME[["rooms", "price"]].astype({"rooms": "category"}), target="price")
    np.testing.assert_array_equal(data.x_test, np.eye(5)[TEST % 5])


def test_the_largest_sheet_of_a_workbook_is_read_from_below_its_title(tmp_path):
    with pd.ExcelWriter(tmp_path / "book.xlsx") as book:
        pd.DataFrame({"Notes": ["From the registry"]}).to_excel(book, sheet_name="About")
        FRAME.to_excel(book, sheet_name="Sales", startrow=2, startcol=1, index=False)
        book.sheets["Sales"]["B1"] = "Sales in 2021"
    data = load_dataset(tmp_path / "book.xlsx", target="price")
    assert data.digest == load_dataset(FRAME, target="price").digest


def test_a_test_table_is_prepared_as_the_usual_rows_are(tmp_path):
    usual = load_dataset(FRAME, target="price")
    rows = FRAME.iloc[TEST, ::-1].assign(remark="new")
    (tmp_path / "new.csv.gz").write_bytes(gzip.compress(rows.to_csv().encode()))
    for test in rows, tmp_path / "new.csv.gz", (rows.drop(columns="price"), rows.price):
        assert load_dataset(FRAME, target="price", test=test).digest == usual.digest

    elsewhere = load_dataset(FRAME, target="price", test=rows.assign(city="Bergen"))
    np.testing.assert_array_equal(elsewhere.x_train, usual.x_train)
    np.testing.assert_array_equal(elsewhere.x_test[:, 2:5], 0)


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        (FRAME.drop(columns="rooms"), "test table has no column 'rooms'"),
        (FRAME.assign(rooms="many"), "'many' on row 0 of the test table, among numbers"),
        (FRAME.assign(city="Bergen"), "holds Bergen, but its classes are Oslo"),
    ],
)
def test_a_test_table_that_does_not_fit_is_refused(rows, message):
    with pytest.raises(ValueError, match=message):
        load_dataset(FRAME, target="city", test=rows)
