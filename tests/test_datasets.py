"""`Dataset`, the built-in datasets on small archives in their publishers' formats, and NPZ."""

import gzip
import hashlib
import http.server
import io
import random
import socket
import struct
import subprocess
import sys
import tarfile
import threading
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest

from bvdjax import checks
from bvdjax.data import archives
from bvdjax.data.dataset import Dataset
from bvdjax.data.load import load_dataset

PIXELS = np.random.default_rng(0).integers(0, 256, (24, 32, 32, 3), np.uint8) // np.uint8([1, 2, 5])
LABELS = np.arange(24, dtype=np.uint8) % 10
X, Y = np.arange(12.0).reshape(6, 2), np.arange(6) % 3


def md5(data):
    return hashlib.md5(data).hexdigest()


@pytest.fixture
def mnist_files(monkeypatch):
    """Four small IDX files, uncompressed, which the loader takes for MNIST's."""
    grey = PIXELS[:, :28, :28, 0]
    arrays = grey[:20], LABELS[:20], grey[20:], LABELS[20:]
    files = {
        file: struct.pack(f">{1 + a.ndim}I", 0x800 + a.ndim, *a.shape) + a.tobytes()
        for file, a in zip(archives.MD5S["mnist"], arrays)
    }
    monkeypatch.setitem(archives.MD5S, "mnist", {f: [md5(data)] for f, data in files.items()})
    return files


def write_mnist(folder, files, level=9):
    (folder / "mnist").mkdir(parents=True)
    for file, data in files.items():
        (folder / "mnist" / file).write_bytes(gzip.compress(data, level))
    return folder


@pytest.fixture
def server(mnist_files, monkeypatch, tmp_path):
    """A loopback server in place of MNIST's, and an empty cache."""
    state = SimpleNamespace(
        asked=[], fault=None, faults_left=99, cache=tmp_path / "cache" / "mnist"
    )

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            state.asked.append(self.path)
            body = gzip.compress(mnist_files[self.path[1:]])
            fault = state.fault if state.faults_left > 0 else None
            state.faults_left -= 1
            body = b"<html>Log in to this network</html>" if fault == "portal" else body
            self.send_response({"gone": 404, "busy": 503}.get(fault, 200))
            self.send_header("Content-Length", len(body))
            self.end_headers()
            self.wfile.write(body[:20] if fault == "cut" else body)

    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as httpd:
        threading.Thread(target=httpd.serve_forever, args=(0.01,), daemon=True).start()
        monkeypatch.setitem(archives.URLS, "mnist", f"http://127.0.0.1:{httpd.server_port}/")
        monkeypatch.setenv("BVDJAX_CACHE", str(state.cache.parent))
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.setattr("time.sleep", lambda seconds: None)  # between retries
        yield state
        httpd.shutdown()


@pytest.fixture
def npz(tmp_path):
    def load(y, x=None, **options):
        y = np.asarray(y)
        x = np.random.default_rng(0).normal(size=(len(y), 2)) if x is None else x
        n = len(y) * 3 // 4
        np.savez(tmp_path / "a.npz", x_train=x[:n], y_train=y[:n], x_test=x[n:], y_test=y[n:])
        data = load_dataset(tmp_path / "a.npz", **options)
        return data, np.concatenate([data.y_train, data.y_test])

    return load


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"y_train": Y[:5]}, r"x_train has shape \(6, 2\) and y_train has \(5,\)"),
        ({"x_test": X[:0], "y_test": Y[:0]}, "at least one"),
        ({"x_test": X[:, :1]}, "same shape after the first axis"),
        ({"y_test": Y[:, None]}, "same shape after the first axis"),
        ({"x_train": np.where(X == 5, np.nan, X)}, r"x_train holds nan at index \(2, 1\)"),
        ({"y_test": np.where(Y == 1, np.inf, Y)}, "y_test holds inf"),
        ({"y_train": list("abcabc")}, "Convert them to numbers"),
        ({"weights_train": np.ones(5)}, "one weight per example"),
        ({"weights_test": Y - 1}, "must be 0 or more"),
        ({"weights_test": Y * 0}, "not all 0"),
    ],
)
def test_bad_arrays_are_named(change, message):
    with pytest.raises(ValueError, match=message):
        Dataset(**{"x_train": X, "y_train": Y, "x_test": X, "y_test": Y, **change})


def test_tokens_stay_whole_and_padding_may_hold_anything():
    y, mask = np.array([[0, 4, -100], [2, 999, 999]]), np.array([[1, 1, 0], [1, 0, 0]])
    for labels in y, np.where(mask, y, np.nan):
        x = y.tolist()
        data = Dataset(x, labels, x, labels, "cross_entropy", weights_train=mask, weights_test=mask)
        assert data.outputs == 5
        assert data.x_train.dtype.kind == "i"
        np.testing.assert_array_equal(data.y_train, labels)


def test_outputs_counts_classes_of_both_sets_or_columns():
    assert Dataset(X, Y, X, Y + 2, "cross_entropy").outputs == 5
    assert Dataset(X, X / 20, X, X / 20, "cross_entropy").outputs == 2
    assert Dataset(X, Y, X, Y, "squared_error").outputs == 1
    assert Dataset(X, X, X, X, "squared_error").outputs == 2


@pytest.mark.parametrize("dtype", [int, bool, float])
def test_one_hot_targets_of_any_dtype_count_their_columns(dtype):
    hot = np.eye(5, dtype=dtype)[Y]
    assert Dataset(X, hot, X, hot, "cross_entropy").outputs == 5
    mask = np.arange(6) > 0
    padded = hot * mask[:, None]
    assert Dataset(X, padded, X, hot, "cross_entropy", weights_train=mask).outputs == 5
    # With a weight for each, the same entries are the labels of five tokens.
    tokens = np.ones(hot.shape)
    assert Dataset(X, hot, X, hot, "cross_entropy", weights_train=tokens).outputs == 2


def test_inputs_may_be_a_tuple_or_a_dict():
    named = Dataset({"a": X, "b": Y.tolist()}, Y, {"b": Y, "a": X}, Y)
    np.testing.assert_array_equal(named.x_train["b"], Y)
    assert named.digest == Dataset({"b": Y, "a": X}, Y, {"a": X, "b": Y}, Y).digest
    assert len({named.digest, *(Dataset(x, Y, x, Y).digest for x in [(X, Y), (Y, X), X])}) == 4
    with pytest.raises(ValueError, match=r"x_train\[1\] has shape \(5,\)"):
        Dataset((X, Y[:5]), Y, (X, Y), Y)
    with pytest.raises(ValueError, match="same shape"):
        Dataset({"a": X, "b": Y}, Y, {"a": X}, Y)


def test_dataframes_are_matched_by_column_name():
    frame = pd.DataFrame(X, columns=["age", 7])
    swapped = frame[[7, "age"]]
    data = Dataset(frame, frame, swapped, swapped)
    assert (data.digest, data.columns) == (Dataset(X, X, X, X).digest, ["age", "7"])
    np.testing.assert_array_equal(Dataset((Y, frame), Y, (Y, swapped), Y).x_test[1], X)
    np.testing.assert_array_equal(Dataset({"a": frame}, Y, {"a": swapped}, Y).x_test["a"], X)
    with pytest.raises(ValueError, match=r"x_test .* lacks \['age'\] and adds \['years'\]"):
        Dataset(frame, Y, frame.rename(columns={"age": "years"}), Y)


@pytest.mark.parametrize("backend", ["numpy_nullable", "pyarrow"])
def test_nullable_columns_become_plain_arrays(backend):
    frame = pd.DataFrame({"whole": Y, "real": Y / 2, "flag": Y > 0, "gap": [None, *Y[1:]]})
    nullable = frame.convert_dtypes(dtype_backend=backend)
    for name in "whole", "real", "flag":
        array = checks.as_numpy("x", nullable[[name, name]])
        np.testing.assert_array_equal(array, frame[[name, name]].to_numpy(), strict=True)
    np.testing.assert_array_equal(
        checks.as_numpy("x", nullable), frame.to_numpy(float), strict=True
    )


def test_the_digest_of_plain_arrays_is_the_one_that_stored_runs_hold():
    assert Dataset(X, Y, X, Y).digest.startswith("0e098a27f90c3bb4")


def test_digest_follows_contents_and_nothing_else():
    first = Dataset(X, Y, X, Y)
    assert first.digest == Dataset(np.asfortranarray(X), Y, X.copy(), Y, name="other").digest
    others = [
        Dataset(X, Y, X + (X == 3), Y),
        Dataset(X.view(np.int64), Y, X, Y),
        Dataset(X[:, None], Y, X[:, None], Y),
        Dataset(X, Y, X, Y, weights_train=Y),
        Dataset(X, Y, X, Y, weights_test=Y),
    ]
    assert len({data.digest for data in (first, *others)}) == 6


def test_importing_the_loader_is_light():
    heavy = {"jax", "pandas", "pooch", "sklearn", "tensorflow_datasets"}
    code = f"import sys, bvdjax.data.load; print({heavy} & set(sys.modules))"
    root = Path(__file__).parents[1]
    assert subprocess.check_output([sys.executable, "-c", code], cwd=root).strip() == b"set()"


def test_digits_are_scikit_learns_split_once_and_standardised():
    from sklearn.datasets import load_digits

    x, y = load_digits(return_X_y=True)
    data = load_dataset("digits")
    assert (data.x_train.shape, data.x_test.shape) == ((1200, 8, 8, 1), (597, 8, 8, 1))
    assert (data.x_train.dtype, data.y_train.dtype) == (np.float32, np.int32)
    np.testing.assert_allclose([data.x_train.mean(), data.x_train.std()], [0, 1], atol=1e-5)
    images = np.concatenate([data.x_train, data.x_test]).reshape(-1, 64)
    levels = np.rint(16 * (images - images.min()) / np.ptp(images))
    rows = np.column_stack([levels, np.concatenate([data.y_train, data.y_test])])
    assert sorted(rows.tolist()) == sorted(np.column_stack([x, y]).tolist())
    assert data.y_train[:8].tolist() == [2, 8, 2, 6, 6, 7, 1, 9]  # Stored runs rely on the split.

    squared = load_dataset("digits", loss="squared_error")
    np.testing.assert_array_equal(squared.y_test, np.eye(10)[data.y_test])
    assert (squared.loss, squared.outputs) == ("squared_error", 10)


def test_mnist1d_is_the_published_set_and_leaves_global_generators_alone():
    from sklearn.linear_model import LogisticRegression

    random.seed(1), np.random.seed(1)
    data = load_dataset("mnist1d")
    assert random.random() == random.Random(1).random()
    assert np.random.rand() == np.random.RandomState(1).rand()
    assert (data.x_train.shape, data.x_test.shape) == ((4000, 40, 1), (1000, 40, 1))
    assert (data.x_train.dtype, data.outputs) == (np.float32, 10)
    assert data.y_train[:8].tolist() == [2, 6, 4, 5, 6, 6, 6, 0]  # Stored runs rely on the split.
    linear = LogisticRegression(max_iter=500).fit(data.x_train[..., 0], data.y_train)
    assert linear.score(data.x_test[..., 0], data.y_test) == pytest.approx(0.32, abs=0.02)


def test_new_test_images_are_scaled_as_the_training_set_is(tmp_path):
    from sklearn.datasets import load_digits

    raw, usual = load_digits(), load_dataset("digits")
    rows = np.random.RandomState(0).permutation(len(raw.target))[1200:]
    np.savez(tmp_path / "new.npz", x=raw.images[rows], y=raw.target[rows])
    assert load_dataset("digits", test=tmp_path / "new.npz").digest == usual.digest


def test_mnist_loads_alike_under_any_compression(mnist_files, tmp_path):
    folders = (write_mnist(tmp_path / str(level), mnist_files, level) for level in (0, 9))
    a, b = (load_dataset("mnist", data_dir=folder) for folder in folders)
    assert a.digest == b.digest
    assert a.x_train.dtype == np.float32
    np.testing.assert_allclose(a.x_test, PIXELS[20:, :28, :28, :1] / 255, rtol=1e-6)
    np.testing.assert_array_equal(a.y_train, LABELS[:20])


@pytest.mark.parametrize(
    "damage", [lambda b: b[:-30], lambda b: b"", lambda b: b[::-1], lambda b: gzip.compress(b)]
)
def test_a_damaged_file_is_named_and_left_in_place(mnist_files, tmp_path, damage):
    path = write_mnist(tmp_path, mnist_files) / "mnist" / "t10k-images-idx3-ubyte.gz"
    path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(ValueError, match=r"t10k-images-idx3-ubyte\.gz is truncated"):
        load_dataset("mnist", data_dir=tmp_path)
    assert path.exists()


def test_cifar10_is_channels_last_and_standardised_on_the_training_set(tmp_path, monkeypatch):
    records = [bytes([y]) + x.transpose(2, 0, 1).tobytes() for x, y in zip(PIXELS, LABELS)]
    names = [f"data_batch_{i}.bin" for i in range(1, 6)] + ["test_batch.bin"]
    batches = {name: b"".join(records[4 * i : 4 * i + 4]) for i, name in enumerate(names)}
    path = tmp_path / "cifar10" / "cifar-10-binary.tar.gz"
    monkeypatch.setitem(archives.MD5S, "cifar10", {path.name: list(map(md5, batches.values()))})
    path.parent.mkdir()
    with tarfile.open(path, "w:gz") as tar:
        for name, contents in [("readme.html", b"hello"), *reversed(batches.items())]:
            entry = tarfile.TarInfo(f"cifar-10-batches-bin/{name}")
            entry.size = len(contents)
            tar.addfile(entry, io.BytesIO(contents))

    data = load_dataset("cifar10", data_dir=tmp_path)
    expected = (PIXELS - PIXELS[:20].mean((0, 1, 2))) / PIXELS[:20].std((0, 1, 2))
    np.testing.assert_allclose(np.concatenate([data.x_train, data.x_test]), expected, atol=1e-5)
    np.testing.assert_array_equal(data.y_test, LABELS[20:])

    path.write_bytes(path.read_bytes()[:30_000])
    with pytest.raises(ValueError, match=r"cifar-10-binary\.tar\.gz is truncated"):
        load_dataset("cifar10", data_dir=tmp_path)


def test_california_housing_is_read_like_any_table(tmp_path, monkeypatch):
    rows = (f"{i % 7},{1000.0 * i**2},{('INLAND', '<1H OCEAN')[i % 2]}\n" for i in range(30))
    path = tmp_path / "california_housing" / "housing.csv"
    path.parent.mkdir()
    path.write_text("households,median_house_value,ocean_proximity\n" + "".join(rows))
    monkeypatch.setitem(archives.MD5S, path.parent.name, {path.name: [md5(path.read_bytes())]})
    data = load_dataset("california_housing", data_dir=tmp_path)
    assert (data.loss, data.x_train.shape, len(data.y_test)) == ("squared_error", (18, 3), 9)
    assert data.digest == load_dataset(path, target="median_house_value").digest


def test_files_download_once(server):
    first, second = load_dataset("mnist"), load_dataset("mnist")
    assert len(server.asked) == 4
    assert first.digest == second.digest
    np.testing.assert_array_equal(first.y_test, LABELS[20:])


@pytest.mark.parametrize("fault", ["cut", "busy"])
def test_a_download_that_fails_is_tried_again(server, fault):
    server.fault, server.faults_left = fault, 3
    np.testing.assert_array_equal(load_dataset("mnist").y_test, LABELS[20:])
    assert len(server.asked) == 3 + 4


@pytest.mark.parametrize("fault", ["cut", "gone", "portal"])
def test_a_bad_download_does_not_spoil_the_cache(server, fault):
    server.fault = fault
    with pytest.raises(ValueError, match="train-images-idx3-ubyte"):
        load_dataset("mnist")
    assert not list(server.cache.iterdir())
    server.fault = None
    assert len(load_dataset("mnist").x_train) == 20


def test_no_network_says_which_files_to_put_where(server, mnist_files, monkeypatch):
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        monkeypatch.setitem(archives.URLS, "mnist", f"http://127.0.0.1:{deaf.getsockname()[1]}/")
        with pytest.raises(ValueError, match="Could not download") as error:
            load_dataset("mnist")
    assert all(word in str(error.value) for word in (*mnist_files, str(server.cache)))


def test_data_dir_is_only_read(server, tmp_path):
    with pytest.raises(ValueError, match=r"Put train-images.* in .*mine.mnist"):
        load_dataset("mnist", data_dir=tmp_path / "mine")
    assert not server.asked
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("cifar-10", {}, "Did you mean 'cifar10'"),
        ("prices.json", {}, "FILE.csv"),
        ("absent.xlsx", {}, "Cannot read absent.xlsx"),
        (X, {}, "build a bvdjax.Dataset"),
        ("digits", {"drop": ["a"]}, "not a table"),
        ("digits", {"test": (X, Y)}, "same shape"),
        ("digits", {"test": (np.ones((6, 8, 8)), Y + 8)}, "0 to 9"),
        ("digits", {"test": "rows.csv"}, "an .npz file"),
        ("absent.npz", {}, "Cannot read absent.npz"),
        ("digits", {"loss": "crossentropy"}, "Did you mean 'cross_entropy'"),
        ("digits", {"loss": "poisson"}, "holds classes"),
        ("digits", {"target": "label"}, "Leave out target="),
    ],
)
def test_bad_requests(name, options, message):
    with pytest.raises(ValueError, match=message):
        load_dataset(name, **options)


@pytest.mark.parametrize(
    "names",
    [
        [-1, 1],
        [1, 2, 3],
        [0.0, 1.0],
        [False, True],
        ["cat", "dog"],
        [b"a", b"b"],
        [[4], [9]],
        np.eye(3),
    ],
)
def test_npz_labels_count_from_zero(npz, names):
    labels = np.arange(24) % len(names)
    data, y = npz(np.asarray(names)[labels])
    assert (data.loss, y.dtype, data.outputs) == ("cross_entropy", np.int32, len(names))
    np.testing.assert_array_equal(y, labels)


def test_npz_keeps_a_class_that_only_the_test_set_has(npz):
    data, y = npz([1, 3] * 9 + [2] * 6)
    assert y.tolist() == [0, 2] * 9 + [1] * 6
    assert "y: classes 0 to 2 are 1, 2, 3" in data.notes


def test_whole_amounts_are_not_classes(npz):
    prices = np.random.default_rng(0).integers(100, 400, 2000)
    data, y = npz(prices)
    assert data.loss == "squared_error"
    np.testing.assert_allclose(y, (prices - prices[:1500].mean()) / prices[:1500].std(), atol=1e-6)
    np.testing.assert_array_equal(npz(prices, loss="poisson")[1], prices)
    with pytest.raises(ValueError, match="counts of 0 or more"):
        npz(-prices, loss="poisson")
    with pytest.raises(ValueError, match="not one class per example"):
        npz(prices + np.linspace(0, 1, 2000), loss="cross_entropy")


@pytest.mark.parametrize("y", [np.arange(400) % 100, [0, 1, 2] * 9 + [6], [50, 100, 400] * 8])
def test_numbers_that_may_be_classes_or_amounts_need_a_loss(npz, y):
    with pytest.raises(ValueError, match="classes or amounts"):
        npz(y)
    assert npz(y, loss="cross_entropy")[0].outputs == len(set(y))


def test_npz_inputs_are_scaled_on_the_training_set(npz):
    y = np.arange(24) % 2
    expected = (PIXELS - PIXELS[:18].mean((0, 1, 2))) / PIXELS[:18].std((0, 1, 2))
    for x in PIXELS, PIXELS / 255, PIXELS.transpose(0, 3, 1, 2):
        np.testing.assert_allclose(npz(y, x)[0].x_test, expected[18:], atol=1e-5)
    grey = PIXELS[..., 0]
    np.testing.assert_allclose(npz(y, grey)[0].x_test, expected[18:, ..., :1], atol=1e-5)
    flat = npz(y, grey.reshape(24, -1))[0]
    np.testing.assert_allclose(flat.x_test, expected[18:, ..., 0].reshape(6, -1), atol=1e-5)

    steps = np.arange(24.0)
    data = npz(y, np.column_stack([steps * 1e-6, steps + 1e9, (steps > 20) * 1e6 + 0.1]))[0]
    z = (steps[18:] - 8.5) / steps[:18].std()
    np.testing.assert_allclose(data.x_test, np.column_stack([z, z, 0 * z]), atol=1e-5)


@pytest.mark.parametrize(
    "scales", [[1e-3, 1e3], [1, 1, 1], [1e-3, *[1] * 11], [1e5, *[1] * 11], [1e5, 1] * 10]
)
def test_sequences_are_standardised_per_feature(npz, rng, scales):
    x = rng.normal(5, 1, size=(24, 30, len(scales))) * scales
    expected = (x - x[:18].mean((0, 1))) / x[:18].std((0, 1))
    np.testing.assert_allclose(npz(np.arange(24) % 2, x)[0].x_test, expected[18:], atol=1e-5)
    if len(set(scales)) > 1:
        features_first = npz(np.arange(24) % 2, x.swapaxes(1, 2))[0]
        np.testing.assert_allclose(features_first.x_test, expected[18:], atol=1e-5)


@pytest.mark.parametrize(
    ("steps", "scales"), [(16, [1e-6, *[1] * 15]), (32, [1e4, 1] * 16), (100, [1] * 12)]
)
def test_sequences_that_are_square_or_of_like_features_are_no_images(npz, rng, steps, scales):
    x = rng.normal(5, 1, size=(24, steps, len(scales))) * scales
    expected = (x - x[:18].mean((0, 1))) / x[:18].std((0, 1))
    for layout in [x, x.swapaxes(1, 2)] if steps == len(scales) else [x]:
        data = npz(np.arange(24) % 2, layout)[0]
        np.testing.assert_allclose(data.x_test, expected[18:], atol=1e-5)


@pytest.mark.parametrize("columns", [3, 100])
@pytest.mark.parametrize(("top", "scale"), [(1, 1e-4), (255, 1)])
def test_one_column_with_a_pixels_range_leaves_the_others_their_own(npz, rng, columns, top, scale):
    x = np.column_stack([np.arange(24) % 2 * top, rng.uniform(size=(24, columns)) * scale])
    np.testing.assert_allclose(npz(np.arange(24) % 2, x)[0].x_train.std(0), 1, rtol=1e-5)


def test_pixels_that_are_nearly_always_blank_are_not_blown_up(npz):
    from sklearn.datasets import load_digits

    images = load_digits().images[:400] / 16
    expected = ((images - images[:300].mean()) / images[:300].std())[300:]
    for x, shape in (images, (100, 8, 8, 1)), (images.reshape(400, 64), (100, 64)):
        data = npz(np.arange(400) % 2, x)[0]
        np.testing.assert_allclose(data.x_test, expected.reshape(shape), atol=1e-5)


@pytest.mark.parametrize("shape", [(16, 16, 4), (16, 16, 13), (8, 8, 13), (20, 16, 4), (16, 20, 6)])
def test_any_number_of_channels_may_come_first_or_last(npz, rng, shape):
    x = rng.normal(size=(24, *shape)) * 10.0 ** np.arange(shape[-1])
    expected = (x - x[:18].mean((0, 1, 2))) / x[:18].std((0, 1, 2))
    for layout in x, np.moveaxis(x, -1, 1):
        data = npz(np.arange(24) % 2, layout)[0]
        np.testing.assert_allclose(data.x_test, expected[18:], atol=1e-5)


def test_new_test_arrays_are_scaled_as_the_training_set_is(npz, rng):
    x, y = rng.normal(50, 10, size=(24, 2)), rng.normal(900, 30, size=24)
    data = npz(y, x, test=(x[:5], y[:5]))[0]
    np.testing.assert_array_equal(data.x_train, npz(y, x)[0].x_train)
    np.testing.assert_array_equal(data.x_test, data.x_train[:5])
    np.testing.assert_allclose(data.y_test * data.target_scale, y[:5] - y[:18].mean(), rtol=1e-5)


def test_bad_npz_files_are_named_and_never_unpickled(npz, tmp_path):
    with pytest.raises(ValueError, match=r"a\.npz is truncated or not plain arrays.*pickle"):
        npz(np.array([0, 1] * 4, object))
    with pytest.raises(ValueError, match="y is always 3"):
        npz([3] * 8)
    path = tmp_path / "a.npz"
    path.write_bytes(path.read_bytes()[:-40])
    with pytest.raises(ValueError, match=r"a\.npz is truncated"):
        load_dataset(path)
    np.savez(path, x_train=X, y_train=Y, x_val=X, y_val=Y)
    with pytest.raises(ValueError, match=r"no 'x_test' among .*x_val"):
        load_dataset(path)
