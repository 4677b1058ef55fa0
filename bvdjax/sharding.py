"""Sharing this process's devices: among the trials, and with the caller's own work."""

import contextlib
import contextvars
import functools
import itertools
import os
import re
import sys
from collections.abc import Callable, Iterable, Iterator

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from bvdjax.types import PyTree

NO_MESH = (
    "bvdjax sets the mesh from jax.set_mesh aside, because it gives each device whole copies of "
    "the model. Pass a model that has no sharding constraints. If it closes over arrays that were "
    "made inside the mesh, make them NumPy arrays, with jax.device_get."
)
_callers_mesh = contextvars.ContextVar[Mesh | None]("callers_mesh", default=None)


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
        with _without_mesh():
            return function(*args, **kwargs)

    return wrapped


@contextlib.contextmanager
def _without_mesh() -> Iterator[None]:
    try:
        mesh = jax.sharding.get_mesh()
    except ValueError:  # under jit, where the mesh cannot change
        mesh = None
    if mesh is None or mesh.empty:
        yield
        return
    token = _callers_mesh.set(mesh)
    try:
        with jax.set_mesh(None):
            yield
    except Exception as error:
        if re.search("mesh|shard", str(error), re.IGNORECASE):
            error.add_note(NO_MESH)
        raise
    finally:
        _callers_mesh.reset(token)


def off_mesh(leaf: PyTree) -> PyTree:
    """Copy an array out of the mesh that it was made in. Call it inside an `entry_point`."""
    is_concrete = isinstance(leaf, jax.Array) and not isinstance(leaf, jax.core.Tracer)
    if is_concrete and not jax.typeof(leaf).sharding.mesh.empty:
        return jax.device_put(jax.device_get(leaf))
    return leaf


def in_callers_mesh[Item](items: Iterable[Item]) -> Iterator[Item]:
    """Fetch each item inside the mesh that `entry_point` set aside, which a loader may need."""
    iterator, mesh = iter(items), _callers_mesh.get()
    while True:
        with jax.set_mesh(mesh) if mesh else contextlib.nullcontext():
            fetched = list(itertools.islice(iterator, 1))
        if not fetched:
            return
        yield fetched.pop()
