"""Several processes under `jax.distributed`. With one process, nothing here does anything.

Each process trains its own trials, so they only talk to agree on the work and to pool the results.
"""

import json
import math
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax.experimental import multihost_utils


def is_leader() -> bool:
    return jax.process_index() == 0


def my_trials(trials: int) -> range:
    if trials < jax.process_count():
        raise ValueError(f"{trials} trials cannot occupy {jax.process_count()} hosts. Use more.")
    return range(jax.process_index(), trials, jax.process_count())


def pooled(mine: list[Any], trials: int) -> Any:
    """Every process's list of trials as one pytree, stacked in the order of the trials."""
    count = jax.process_count()
    padded = mine + mine[-1:] * (math.ceil(trials / count) - len(mine))
    stacked = jax.tree.map(lambda *leaves: np.stack(leaves), *padded)
    if count == 1:
        return stacked
    return jax.tree.map(
        lambda a: a.swapaxes(0, 1).reshape(count * len(padded), *a.shape[2:])[:trials],
        multihost_utils.process_allgather(stacked),
    )


def by_leader(action: Callable[[], Any]) -> Any:
    """Run `action` on the first process alone, and give all its JSON result or its refusal."""
    if jax.process_count() == 1:
        return action()
    try:
        reply = {"result": action() if is_leader() else None}
    except (ValueError, OSError) as error:
        reply = {"error": str(error)}
    text = json.dumps(reply).encode()
    length = int(multihost_utils.broadcast_one_to_all(np.int32(len(text))))
    message = multihost_utils.broadcast_one_to_all(
        np.frombuffer(text.ljust(length)[:length], np.uint8)
    )
    reply = json.loads(np.asarray(message, np.uint8).tobytes())
    if "error" in reply:
        raise ValueError(reply["error"])
    return reply["result"]
