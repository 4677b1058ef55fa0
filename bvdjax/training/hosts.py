"""Several processes under `jax.distributed`. With one process, nothing here does anything.

Each process trains its own trials, so they only talk to agree on the work and to pool the results.
"""

import itertools
import json
import math
from collections.abc import Callable

import jax
import numpy as np
from jax._src import distributed
from jax.experimental import multihost_utils

from bvdjax.types import PyTree

WAIT_MILLISECONDS = 14 * 24 * 3600 * 1000  # one host may have resumed finished, and another not
_meetings = itertools.count()


def is_leader() -> bool:
    """Whether this is the process that writes files and talks to the user."""
    return jax.process_index() == 0


def my_trials(trials: int) -> range:
    """The trials that this process trains."""
    if trials < jax.process_count():
        raise ValueError(f"{trials} trials cannot occupy {jax.process_count()} hosts. Use more.")
    return range(jax.process_index(), trials, jax.process_count())


def meet() -> None:
    """Wait for every process, however late. Call it before a collective, which waits only 30 s.

    A process that has died is still noticed, by its missing heartbeat.
    """
    if jax.process_count() > 1:
        client = distributed.global_state.client  # JAX has no public barrier with a time limit
        assert client is not None
        client.wait_at_barrier(f"bvdjax-{next(_meetings)}", WAIT_MILLISECONDS)


def anywhere(condition: bool) -> bool:
    """Whether the condition holds in any process."""
    if jax.process_count() == 1:
        return condition
    meet()
    return bool(multihost_utils.process_allgather(np.int32(condition)).any())


def pooled(mine: list[PyTree], trials: int) -> PyTree:
    """Every process's list of trials as one pytree, stacked in the order of the trials."""
    count = jax.process_count()
    padded = mine + mine[-1:] * (math.ceil(trials / count) - len(mine))
    stacked = jax.tree.map(lambda *leaves: np.stack(leaves), *padded)
    if count == 1:
        return stacked
    meet()
    return jax.tree.map(
        lambda a: a.swapaxes(0, 1).reshape(count * len(padded), *a.shape[2:])[:trials],
        multihost_utils.process_allgather(stacked),
    )


def by_leader[Result](action: Callable[[], Result]) -> Result:
    """Run `action` on the first process alone. Every process gets its JSON result, or its error."""
    if jax.process_count() == 1:
        return action()
    try:
        text = json.dumps({"result": action() if is_leader() else None}).encode()
    except (ValueError, OSError) as error:
        text = json.dumps({"error": str(error)}).encode()
    meet()
    length = int(multihost_utils.broadcast_one_to_all(np.int32(len(text))))
    message = multihost_utils.broadcast_one_to_all(
        np.frombuffer(text.ljust(length)[:length], np.uint8)
    )
    reply = json.loads(np.asarray(message, np.uint8).tobytes())
    if "error" in reply:
        raise ValueError(reply["error"])
    return reply["result"]
