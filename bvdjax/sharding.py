"""Sharing trials among the devices of this process."""

from collections.abc import Callable

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from bvdjax.types import PyTree


def shardings() -> tuple[NamedSharding, NamedSharding]:
    """Split over this process's devices by trial, and copied to each of them."""
    mesh = Mesh(np.array(jax.local_devices()), ("trial",))
    return NamedSharding(mesh, PartitionSpec("trial")), NamedSharding(mesh, PartitionSpec())


def over_devices(function: Callable[..., PyTree], split: int, copied: int) -> jax.stages.Wrapped:
    """Jit a function of many trials, so that each device runs it on its share of them.

    Its first `split` arguments have trials on their first axis; the other `copied` ones do not.
    """
    by_trial, everywhere = shardings()
    places = (by_trial,) * split + (everywhere,) * copied
    if jax.local_device_count() > 1:
        # With check_vma, weights that start equal count as shared, and trials' gradients mix.
        function = jax.shard_map(
            function,
            mesh=by_trial.mesh,
            in_specs=tuple(place.spec for place in places),
            out_specs=by_trial.spec,
            check_vma=False,
        )
    return jax.jit(function, in_shardings=places, out_shardings=by_trial)
