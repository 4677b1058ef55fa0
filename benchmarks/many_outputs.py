"""`decompose` on readouts with many outputs, beside forming every member's predictions.

usage: python -m benchmarks.many_outputs [--full]

The weights are random. `--full` adds 100,000 tokens, and the terms by member and within pairs.
"""

import functools
import sys
from unittest import mock

import numpy as np

import bvdjax
from benchmarks.measure import show, timed
from bvdjax.estimators import methods
from bvdjax.estimators.terms import TERMS

type Case = tuple[str, tuple[int, int, int, int], dict[str, bool]]

CASES: list[Case] = [  # loss; trials, members, examples and outputs; options
    ("cross_entropy", (1, 768, 10_000, 50_257), {}),  # distilgpt2's last layer
    ("cross_entropy", (5, 2048, 10_000, 1000), {}),
    ("squared_error", (5, 2048, 10_000, 1000), {}),
]
FULL_CASES: list[Case] = [
    ("cross_entropy", (1, 768, 100_000, 50_257), {}),
    ("cross_entropy", (1, 768, 10_000, 50_257), {"per_member": True}),
    ("cross_entropy", (5, 2048, 10_000, 1000), {"pairs": True}),
]
DIRECT_WORK = 10**9  # predictions, from which the direct method's time is extrapolated


def compare(loss: str, shape: tuple[int, int, int, int], **options: bool) -> dict[str, object]:
    rng, (trials, members, examples, outputs) = np.random.default_rng(0), shape
    hidden = rng.standard_normal((trials, examples, members), np.float32)
    kernel = rng.standard_normal((trials, members, outputs), np.float32) / members**0.5
    bias = rng.standard_normal((trials, outputs), np.float32)
    y: np.ndarray = rng.integers(outputs, size=examples)
    y = y if loss == "cross_entropy" else rng.standard_normal((examples, outputs))
    results = {}

    def decompose(count: int) -> None:
        readout = bvdjax.Readout(hidden[:, :count], kernel, bias)
        by_example = not options  # which lets the two methods be compared
        results[count] = bvdjax.decompose(
            readout, y[:count], loss, per_example=by_example, progress=False, **options
        )

    ours = timed(
        functools.partial(decompose, examples), repeats=1 if loss == "squared_error" else 0
    )
    few = max(32, DIRECT_WORK // (trials * members * outputs))
    with mock.patch.object(methods, "LEAST_MEMBERS", members + 1):
        direct = timed(functools.partial(decompose, few), repeats=1).seconds * examples / few
    if not options:
        for name in TERMS:
            fast, slow = getattr(results[examples], name)[:few], getattr(results[few], name)
            np.testing.assert_allclose(fast, slow, rtol=1e-9, atol=1e-12)
    return {
        "loss": loss,
        "shape": "x".join(map(str, shape)),
        "options": " ".join(options),
        "s": ours.seconds,
        "MB": ours.megabytes,
        "direct s (extrapolated)": direct,
        "x": direct / ours.seconds,
    }


def run(full: bool = False) -> None:
    cases = CASES + FULL_CASES if full else CASES
    rows = [compare(loss, shape, **options) for loss, shape, options in cases]
    show("Many outputs: trials x members x examples x outputs", rows)


if __name__ == "__main__":
    run("--full" in sys.argv)
