"""`Dataset`, the built-in datasets on small archives in their publishers' formats, and NPZ."""

import gzip
import hashlib
import http.server
import io
import socket
import struct
import subprocess
import sys
import tarfile
import threading
import time
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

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
    state = SimpleNamespace(asked=[], fault=None, cache=tmp_path / "cache" / "mnist")

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            state.asked.append(self.path)
            body = gzip.compress(mnist_files[self.path[1:]])
            body = b"<html>Log in to this network</html>" if state.fault == "portal" else body
            self.send_response(404 if state.fault == "gone" else 200)
            self.send_header("Content-Length", len(body))
            self.end_headers()
            self.wfile.write(body[:20] if state.fault == "cut" else body)

    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as httpd:
        threading.Thread(target=httpd.serve_forever, args=(0.01,), daemon=True).start()
        monkeypatch.setitem(archives.URLS, "mnist", f"http://127.0.0.1:{httpd.server_port}/")
        monkeypatch.setenv("BVDJAX_CACHE", str(state.cache.parent))
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        yield state
        httpd.shutdown()


@pytest.fixture
def npz(tmp_path):
    def load(y, x=None, loss=None):
        y = np.asarray(y)
        x = np.random.default_rng(0).normal(size=(len(y), 2)) if x is None else x
        n = len(y) * 3 // 4
        np.savez(tmp_path / "a.npz", x_train=x[:n], y_train=y[:n], x_test=x[n:], y_test=y[n:])
        data = load_dataset(tmp_path / "a.npz", loss=loss)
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


@pytest.mark.parametrize("fault", ["cut", "gone", "portal"])
def test_a_bad_download_does_not_spoil_the_cache(server, fault):
    server.fault = fault
    with pytest.raises(ValueError, match="train-images-idx3-ubyte"):
        load_dataset("mnist")
    assert not list(server.cache.iterdir())
    server.fault = None
    assert len(load_dataset("mnist").x_train) == 20


def test_no_network_says_at_once_which_files_to_put_where(server, mnist_files, monkeypatch):
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        monkeypatch.setitem(archives.URLS, "mnist", f"http://127.0.0.1:{deaf.getsockname()[1]}/")
        start = time.monotonic()
        with pytest.raises(ValueError, match="Could not download") as error:
            load_dataset("mnist")
    assert time.monotonic() - start < 10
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
        ("prices.xlsx", {}, "FILE.csv"),
        ("absent.npz", {}, "Cannot read absent.npz"),
        ("digits", {"loss": "crossentropy"}, "Did you mean 'cross_entropy'"),
        ("digits", {"loss": "poisson"}, "holds classes"),
        ("digits", {"target": "label"}, "Leave out --target"),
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
