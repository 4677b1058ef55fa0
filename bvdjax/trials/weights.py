"""The trained weights of a JAX model, and how they are stored and read back."""

import dataclasses
from collections.abc import Sequence
from typing import Any, Self

import jax
import numpy as np

from bvdjax.estimators.losses import Loss
from bvdjax.models.adapters import as_model
from bvdjax.models.model import Model, by_path
from bvdjax.models.networks import CNN, MLP
from bvdjax.reading.jax_models import JaxReader
from bvdjax.reading.reader import Reader
from bvdjax.trials import behaviour
from bvdjax.trials.archive import Archive
from bvdjax.types import Inputs, PyTree, UserModel, Variables

NETWORKS = {"MLP": MLP, "CNN": CNN}


@dataclasses.dataclass(frozen=True)
class JaxWeights:
    """A JAX model with all its trials' weights.

    Attributes:
        recorded: Like `variables`, with a second axis over the recorded epochs.
        probe: A few training rows, on which a model passed to `load_trials` is recognised.
        network: The class and fields of a built-in network, which is rebuilt from them.
    """

    model: Model
    variables: Variables
    recorded: Variables
    probe: Inputs
    network: dict[str, Any] | None

    def at(self, record: int) -> Self:
        """With the weights of the `record`th recorded epoch as the kept ones."""
        variables = jax.tree.map(lambda a: a[:, record], self.recorded)
        return dataclasses.replace(self, variables=variables)

    def reader(self, order: Sequence[int] | None = None) -> Reader:
        """A reader of the trials, in this order."""
        variables = self.variables
        if order is not None:  # a stride of 0 marks frozen weights, which all trials share
            variables = jax.tree.map(lambda a: a[list(order)] if a.strides[0] else a, variables)
        return JaxReader(self.model, variables)

    def archived(self) -> Archive:
        """What `Trials.save` stores of the weights."""
        rows, structure = jax.tree.flatten(self.probe)
        arrays = {f"probe/{index}": array for index, array in enumerate(rows)}
        for section, tree in ("variables", self.variables), ("recorded", self.recorded):
            arrays |= {f"{section}/{path}": leaf for path, leaf in by_path(tree).items()}
        description = {
            "library": "jax",
            "network": self.network,
            "probe": jax.tree.unflatten(structure, range(len(rows))),
            "outputs": None if self.network else self._first_trial_outputs(),
        }
        return Archive(description, arrays)

    @classmethod
    def from_archive(cls, archive: Archive, model: UserModel, loss: Loss | None) -> Self:
        network = archive.description["network"]
        if network:
            fields: dict[str, Any] = {
                k: tuple(v) if isinstance(v, list) else v for k, v in network.items()
            }
            model = NETWORKS[fields.pop("class")](**fields)
        elif model is None:
            raise ValueError("These trials are of your own model. Pass it as model=.")
        model, probe = as_model(model, loss), _probe(archive, archive.description["probe"])
        template = jax.eval_shape(model.init, jax.random.key(0), probe)
        shapes = {path: leaf.shape for path, leaf in by_path(template).items()}
        stored = {path: leaf.shape[1:] for path, leaf in archive.section("variables").items()}
        for path in shapes | stored:
            if shapes.get(path) != stored.get(path):
                raise ValueError(
                    f"model is not the one that was trained: its {path} has shape "
                    f"{shapes.get(path)}, and the stored one {stored.get(path)}. Pass that model."
                )
        variables, recorded = (
            jax.tree.unflatten(jax.tree.structure(template), [section[path] for path in shapes])
            for section in (archive.section("variables"), archive.section("recorded"))
        )
        weights = cls(model, variables, recorded, probe, network)
        then = archive.description["outputs"]
        if then and not behaviour.same(then, weights._first_trial_outputs()):
            raise ValueError(
                "model is not the one that was trained: with the stored weights it gives other "
                "outputs than that one did. Pass that model."
            )
        return weights

    def _first_trial_outputs(self) -> behaviour.Signature:
        first = jax.tree.map(lambda a: a[0], self.variables)
        return behaviour.signature(self.model.evaluate, first, self.probe)


def described(model: UserModel) -> dict[str, Any] | None:
    """A built-in network's class and fields as JSON, or `None` for any other model."""
    if type(model) not in NETWORKS.values():
        return None
    names = {field.name for field in dataclasses.fields(model)} - {"parent", "name"}
    fields = {name: np.asarray(getattr(model, name)).tolist() for name in sorted(names - {"dtype"})}
    return {"class": type(model).__name__, **fields, "dtype": jax.numpy.dtype(model.dtype).name}


def _probe(archive: Archive, layout: PyTree) -> Inputs:
    """The probe rows, from their layout in JSON, where each array stands as its number."""
    if isinstance(layout, dict):
        return {name: _probe(archive, part) for name, part in layout.items()}
    if isinstance(layout, list):
        return tuple(_probe(archive, part) for part in layout)
    return archive.arrays[f"probe/{layout}"]
