"""The units' terms under other conventions, none of which changes a network's outputs.

A finding about diversity should survive centring. One about the units' bias or variance should also
survive matching, which keeps the diversity.
"""

from typing import cast

import numpy as np

import bvdjax

ROWS = 600  # of the test set


def centred(readout: bvdjax.Readout) -> bvdjax.Readout:
    """The same networks, with each unit's mean activation moved into the last layer's bias."""
    mean = np.mean(readout.hidden, axis=1, keepdims=True)
    bias = (mean @ readout.kernel)[:, 0] + (0 if readout.bias is None else readout.bias)
    return bvdjax.Readout(readout.hidden - mean, readout.kernel, bias)


def conventions(trials: bvdjax.Trials, data: bvdjax.Dataset) -> dict[str, float]:
    """A `measure` for `sweep`: `centred_TERM` and `matched_TERM`, each with its `_se`."""
    loss, pairs = cast(str, trials.settings.loss), trials.settings.sampling == "halves"
    readout = trials.readout(data.x_test[:ROWS])
    if readout.bias is None:  # so that both estimates share one compilation
        readout = readout._replace(bias=np.zeros_like(readout.kernel[:, 0]))
    matched = bvdjax.allocate(readout, by="loss", loss=loss, prototype="mean", method="optimal")
    columns = {}
    for name, members in ("centred", centred(readout)), ("matched", matched):
        result = bvdjax.decompose(members, data.y_test[:ROWS], loss, pairs=pairs, progress=False)
        for term in "bias", "variance", "diversity":
            columns[f"{name}_{term}"] = getattr(result, term)
            columns[f"{name}_{term}_se"] = getattr(result.standard_error, term)
    return columns
