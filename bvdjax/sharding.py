"""Sharing this process's devices: among the trials, and with the caller's own work."""

import functools
import os
import sys
from collections.abc import Callable

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from bvdjax.types import PyTree

NO_MESH = (
    "bvdjax sets the mesh from jax.set_mesh aside, because it gives each device whole copies of "
    "the model. Pass a model that has no sharding constraints, and closes over no sharded arrays."
)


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


def entry_point[**Arguments, Result](
    function: Callable[Arguments, Result],
) -> Callable[Arguments, Result]:
    """Decorate a public function that puts work on the devices, beside the caller's own work.

    It runs outside any mesh from `jax.set_mesh`, which would clash with the way we share work among
    the devices. If PyTorch is using a GPU, JAX takes that GPU's memory only as it needs it.
    """

    @functools.wraps(function)
    def wrapped(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        if (torch := sys.modules.get("torch")) and torch.cuda.is_initialized():
            os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # read when JAX starts
        if jax.sharding.get_abstract_mesh().empty:
            return function(*args, **kwargs)
        with jax.set_mesh(None):
            try:
                return function(*args, **kwargs)
            except Exception as error:
                if "mesh" in str(error).lower():
                    error.add_note(NO_MESH)
                raise

    return wrapped
