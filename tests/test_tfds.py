"""Datasets that tensorflow-datasets really prepares, from examples made here."""

import io
import socket
import sys

import frameworks
import numpy as np
import pytest

from bvdjax.data.load import load_dataset

IMAGES = np.random.default_rng(0).integers(0, 256, (30, 4, 5, 3), np.uint8)
LABELS = np.arange(30) % 3


@pytest.fixture(scope="module")
def toys():
    """Builders by name. An example's `row` is its index in `IMAGES`."""
    tfds = frameworks.load("tensorflow_datasets")
    frameworks.load("array_record")
    from PIL import Image

    class ToyShapes(tfds.core.GeneratorBasedBuilder):
        VERSION = tfds.core.Version("1.0.0")
        splits = (("train", range(20)), ("validation", range(20, 27)), ("test", range(27, 30)))

        def _info(self):
            features = {
                "picture": tfds.features.Image(shape=(4, 5, 3)),
                "shape": tfds.features.ClassLabel(names=["square", "circle", "star"]),
                "row": np.float32,
                "corners": tfds.features.Sequence(np.int32),
            }
            return tfds.core.DatasetInfo(
                builder=self,
                features=tfds.features.FeaturesDict(features),
                supervised_keys=("picture", "shape"),
            )

        def _split_generators(self, dl_manager):
            return {name: self._generate_examples(name, rows) for name, rows in self.splits}

        def _generate_examples(self, split, rows):
            for i in rows:
                label = -1 if split == "test" else LABELS[i]
                png = io.BytesIO()  # TFDS needs TensorFlow to encode an array itself.
                Image.fromarray(IMAGES[i]).save(png, "PNG")
                yield i, {"picture": png.getvalue(), "shape": label, "row": i, "corners": [1] * i}

    class ToyUnsplit(ToyShapes):
        splits = (("train", range(30)),)

    return {"toy_shapes": ToyShapes, "toy_unsplit": ToyUnsplit}


@pytest.fixture(scope="module")
def prepared(toys, tmp_path_factory):
    folder = tmp_path_factory.mktemp("tfds")
    toys["toy_shapes"](data_dir=folder, file_format="array_record").download_and_prepare()
    return folder


def test_prepared_images_keep_their_labels_and_withheld_labels_are_passed_over(prepared):
    data = load_dataset("tfds:toy_shapes", data_dir=prepared)
    expected = (IMAGES - IMAGES[:20].mean((0, 1, 2))) / IMAGES[:20].std((0, 1, 2))
    for x, y, wanted in (
        (data.x_train, data.y_train, range(20)),
        (data.x_test, data.y_test, range(20, 27)),
    ):
        rows = [abs(expected - image).sum((1, 2, 3)).argmin() for image in x]
        assert sorted(rows) == list(wanted)
        np.testing.assert_allclose(x, expected[rows], atol=1e-5)
        np.testing.assert_array_equal(y, LABELS[rows])
    assert (data.loss, data.source) == ("cross_entropy", "tfds:toy_shapes/1.0.0")
    assert any("square, circle, star" in note for note in data.notes)

    squared = load_dataset("tfds:toy_shapes", data_dir=prepared, loss="squared_error")
    np.testing.assert_array_equal(squared.y_train, np.eye(3)[data.y_train])


def test_another_feature_can_be_the_target(prepared):
    data = load_dataset("tfds:toy_shapes", data_dir=prepared, target="row")
    assert data.loss == "squared_error"
    expected = (np.arange(27, 30) - 9.5) / np.arange(20).std()
    np.testing.assert_allclose(np.sort(data.y_test), expected, rtol=1e-6)


def test_without_data_dir_it_is_prepared_and_a_lone_split_is_divided(toys, tmp_path, monkeypatch):
    monkeypatch.setattr("tensorflow_datasets.core.constants.DATA_DIR", str(tmp_path))
    data = load_dataset("tfds:toy_unsplit")
    assert (len(data.x_train), len(data.x_test)) == (18, 9)
    assert len(np.unique(np.concatenate([data.x_train, data.x_test]), axis=0)) == 27
    assert load_dataset("tfds:toy_unsplit", data_dir=tmp_path).digest == data.digest


def test_no_network_is_found_before_tfds_begins_to_retry(toys, tmp_path, monkeypatch):
    monkeypatch.setattr("tensorflow_datasets.core.constants.DATA_DIR", str(tmp_path))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{deaf.getsockname()[1]}/shapes.zip"
        monkeypatch.setattr(toys["toy_unsplit"], "url_infos", {url: None})
        with pytest.raises(ValueError, match=r"ConnectionError.*tfds build toy_unsplit"):
            load_dataset("tfds:toy_unsplit")


@pytest.mark.parametrize(
    ("name", "target", "message"),
    [
        ("toy_shape", None, "Did you mean tfds:toy_shapes"),
        ("toy_unsplit", None, "it is not in .*--file_format=array_record"),
        ("toy_shapes", "shap", "Did you mean 'shape'"),
        ("toy_shapes", "corners", "not an array of one fixed shape"),
    ],
)
def test_bad_requests(prepared, name, target, message):
    with pytest.raises(ValueError, match=message) as error:
        load_dataset(f"tfds:{name}", data_dir=prepared, target=target)
    assert "\n" not in str(error.value)


def test_a_truncated_record_file_is_named(toys, tmp_path):
    toys["toy_unsplit"](data_dir=tmp_path, file_format="array_record").download_and_prepare()
    (path,) = tmp_path.rglob("*array_record*")
    path.write_bytes(path.read_bytes()[:500])
    with pytest.raises(ValueError, match="Could not read or prepare tfds:toy_unsplit"):
        load_dataset("tfds:toy_unsplit", data_dir=tmp_path)


def test_a_missing_extra_says_what_to_install(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "tensorflow_datasets", None)
    with pytest.raises(ValueError, match=r'pip install "\.\[tfds\]"'):
        load_dataset("tfds:toy_shapes", data_dir=tmp_path)
