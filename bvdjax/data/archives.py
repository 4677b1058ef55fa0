"""The published files: where they live, fetching them once, and checking what is inside."""

import gzip
import hashlib
import os
import sys
import tarfile
import zlib
from pathlib import Path

URLS = {
    "mnist": "https://storage.googleapis.com/cvdf-datasets/mnist/",
    "fashion_mnist": "http://fashion-mnist.s3-website.eu-central-1.amazonaws.com/",
    "cifar10": "https://www.cs.toronto.edu/~kriz/",
    "california_housing": "https://raw.githubusercontent.com/ageron/handson-ml2/"
    "aa555aa16b9d0af6c84e67c7757f3317d05acb12/datasets/housing/",
}

# Sums of the contents, because mirrors and distributions compress the same bytes differently.
MD5S = {
    "mnist": {
        "train-images-idx3-ubyte.gz": ["6bbc9ace898e44ae57da46a324031adb"],
        "train-labels-idx1-ubyte.gz": ["a25bea736e30d166cdddb491f175f624"],
        "t10k-images-idx3-ubyte.gz": ["2646ac647ad5339dbf082846283269ea"],
        "t10k-labels-idx1-ubyte.gz": ["27ae3e4e09519cfbb04c329615203637"],
    },
    "fashion_mnist": {
        "train-images-idx3-ubyte.gz": ["f4a8712d7a061bf5bd6d2ca38dc4d50a"],
        "train-labels-idx1-ubyte.gz": ["9018921c3c673c538a1fc5bad174d6f9"],
        "t10k-images-idx3-ubyte.gz": ["8181f5470baa50b63fa0f6fddb340f0a"],
        "t10k-labels-idx1-ubyte.gz": ["15d484375f8d13e6eb1aabb0c3f46965"],
    },
    "cifar10": {
        "cifar-10-binary.tar.gz": [
            "5dd7e06a14cb22eb9f671a540d1b7c25",  # data_batch_1.bin
            "5ea93a67294ea407fff1d09f752e9692",
            "942cd6a4bcdd0dd3c604fbe906cb4421",
            "ae636b3ba5c66a11e91e8cb52e771fcb",
            "53f37980c15c3d472c316c40844f3f0d",
            "803d5f7f4d78ea53de84dbe85f74fb6d",  # test_batch.bin
        ]
    },
    "california_housing": {"housing.csv": ["d1c47305887e2252bf1ccbd74ff159a6"]},
}


def read(name: str, data_dir: Path | None) -> list[bytes]:
    """The checked contents of a dataset's files, in the order of `MD5S`.

    They come from `data_dir/name`, which is only read, or else from the cache, which is filled.
    """
    folder = (data_dir or _cache()) / name
    missing = [file for file in MD5S[name] if not (folder / file).is_file()]
    remedy = f"Put {', '.join(missing)} from {URLS[name]} in {folder}"
    if missing and data_dir:
        raise ValueError(f"{name} is not in {data_dir}. {remedy}, or leave out data_dir=.")
    parts = []
    for file in MD5S[name]:
        try:
            if file in missing:
                _download(name, folder / file)
        except OSError as error:
            cause = error.strerror or type(error).__name__
            raise ValueError(f"Could not download {name} ({cause}). {remedy}.") from error
        parts += _contents(name, folder / file, downloaded=file in missing)
    return parts


def _cache() -> Path:
    import pooch

    return Path(os.environ.get("BVDJAX_CACHE") or pooch.os_cache("bvdjax")).expanduser()


def _download(name: str, path: Path) -> None:
    """Fetch a file whole or not at all, trying again after 1, 2 and 3 seconds."""
    import pooch

    files = pooch.create(path.parent, URLS[name], registry={path.name: None}, retry_if_failed=3)
    fetch = pooch.HTTPDownloader(progressbar=sys.stderr.isatty(), timeout=(5, 30))
    files.fetch(path.name, downloader=fetch)


def _contents(name: str, path: Path, downloaded: bool) -> list[bytes]:
    try:
        parts = _unpack(path)
    except (EOFError, gzip.BadGzipFile, tarfile.TarError, zlib.error):
        parts = []
    sums = [hashlib.md5(part, usedforsecurity=False).hexdigest() for part in parts]
    if sums != MD5S[name][path.name]:
        if downloaded:
            path.unlink()
        raise ValueError(
            f"{path} {'arrived' if downloaded else 'is'} truncated, damaged or with other "
            f"contents. Put an intact copy of {URLS[name]}{path.name} there."
        )
    return parts


def _unpack(path: Path) -> list[bytes]:
    if path.name.endswith(".tar.gz"):
        with tarfile.open(path, "r:gz") as tar:
            batches = {}
            for member in tar:
                name, file = Path(member.name).name, tar.extractfile(member)
                if file and name.endswith(".bin") and not name.startswith("."):
                    batches[name] = file.read()
        return [batches[batch] for batch in sorted(batches)]
    return [gzip.decompress(path.read_bytes()) if path.suffix == ".gz" else path.read_bytes()]
