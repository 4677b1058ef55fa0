"""From trained models to their terms, outputs and readouts."""

import contextlib
import dataclasses
import functools
import sys
import warnings
from collections.abc import Iterator

import flax.linen as nn
import jax
import numpy as np

from bvdjax import devices, sharding
from bvdjax.estimators.decomposition import Decomposition
from bvdjax.estimators.estimate import Estimate
from bvdjax.estimators.losses import CrossEntropy, Loss, get_loss
from bvdjax.estimators.readout import Readout
from bvdjax.models.adapters import as_model, is_model
from bvdjax.models.model import Model
from bvdjax.models.outputs import Choice
from bvdjax.reading.batches import TestSet, as_test_set, count_rows
from bvdjax.reading.ensembles import decompose_ensembles
from bvdjax.reading.jax_models import JaxReader, stacked
from bvdjax.reading.reader import Reader, flattened
from bvdjax.reading.scoring import Scoring
from bvdjax.types import ArrayLike, Inputs, PyTree, UserModel


@sharding.entry_point
def decompose_model(
    model: UserModel,
    parameters: PyTree,
    x: Inputs,
    y: ArrayLike = None,
    loss: str | Loss | None = None,
    *,
    weights: ArrayLike = None,
    truth: ArrayLike = None,
    member_weights: ArrayLike = None,
    groups: ArrayLike = None,
    per_example: bool = False,
    per_member: bool = False,
    unbiased: bool = False,
    pairs: bool = False,
    depth: int = 1,
    ensemble: int | None = None,
    output: Choice = None,
    progress: bool = True,
) -> Decomposition:
    """Split the risk of models that you trained yourself into bias + variance - diversity.

    The members are the units of the last hidden layer. The test set is streamed, and so are the
    trials' weights if they do not fit on the device. Your model is left as it was.

    Args:
        model: A model of Flax, Equinox, Keras or PyTorch, or what an adapter such as
            `from_function` returns. Its output must be that of a linear layer. Or a scikit-learn
            estimator, whose members are its trees, stages or hidden units.
        parameters: A list with each trial's parameters: for Linen, variables or a `TrainState`;
            for PyTorch, a module or a state dict; for the others, a model. JAX trees may instead
            be stacked on their first axis. The trials should have started from one initialisation,
            so that their units correspond. None means `model` alone, if it holds its weights,
            which gives its risk and diversity.
        x: The inputs, with rows first: an array, a tuple of positional arguments or a dict of
            keyword arguments. Or an iterable of batches, which need not fit in memory together.
            A batch is `(x, y)`, `(x, y, weights)`, or a dict of inputs and `"labels"`.
        y: The targets `[row, *tokens, output]`, or class labels `[row, *tokens]`. Each token is an
            example, unless its label is -100. Leave it out if `x` holds the targets.
        loss: `"squared_error"`, `"cross_entropy"`, `"poisson"`, `"zero_one"` or a `Bregman`. Under
            `"squared_error"` labels are one-hot encoded. Under `"zero_one"` each trial is one
            member that votes for its largest output, so the risk is the test error.
        weights: `[row]` or `[row, *tokens]`, on any scale. A weight of 0 masks padding.
        truth: The true conditional mean of the targets. Splits `noise` off from the bias.
        member_weights: `[member]`, on any scale.
        groups: Merge the units into this many equal groups, or by a label `[member]`.
        per_example: Return each term as an array over the examples. With `weights`, it has an
            entry for every token of every row.
        per_member: Return each term as an array over the members.
        unbiased: Correct for the finite number of trials, as `decompose` does.
        pairs: Trials `2k` and `2k + 1` trained on disjoint rows, such as `subsets` gives. The
            variances are then taken within those pairs.
        depth: The members are the inputs of this linear layer, counted from the end.
        ensemble: So many consecutive trials form a deep ensemble, whose members are whole networks.
        output: For a model that returns several values: the key or index of the one to use, or a
            function that picks it.
        progress: Show a bar if the work takes more than a few seconds.

    Returns:
        The terms with their standard errors. With `ensemble`, an `EnsembleDecomposition`.

    Example:
        >>> import bvdjax, jax, numpy as np
        >>> x, net = np.linspace(-1, 1, 20)[:, None], bvdjax.MLP(width=4, outputs=1)
        >>> trials = [net.init(jax.random.key(seed), x) for seed in range(3)]
        >>> result = bvdjax.decompose_model(net, trials, x, np.abs(x), "squared_error")
        >>> result.trials, result.members, result.examples
        (3, 4, 20)
    """
    if loss is None:
        raise ValueError("The loss is missing. Pass loss='cross_entropy', or another by its name.")
    loss, test_set = get_loss(loss), as_test_set(x, y, weights, truth)
    if not is_estimator(model):
        devices.warn_if_gpu_unused()
    decompose = decompose_reader
    if ensemble is not None:
        decompose = functools.partial(decompose_ensembles, size=ensemble)
    with (
        _reading(model, parameters, test_set, loss, output) as (reader, test_set),
        warnings.catch_warnings(),
    ):
        if parameters is None or parameters is model:  # the user wants one model's terms
            warnings.filterwarnings("ignore", "With one trial")
        return decompose(
            reader,
            test_set,
            None,
            loss,
            member_weights=member_weights,
            groups=groups,
            per_example=per_example,
            per_member=per_member,
            unbiased=unbiased,
            pairs=pairs,
            depth=depth,
            progress=progress,
        )


def is_estimator(model: UserModel) -> bool:
    """Whether it is an instance with scikit-learn's interface."""
    return hasattr(model, "get_params") and hasattr(model, "fit") and not isinstance(model, type)


@contextlib.contextmanager
def _reading(
    model: UserModel, parameters: PyTree, test_set: TestSet, loss: Loss, output: Choice
) -> Iterator[tuple[Reader, TestSet]]:
    """The reader for this model's library, and the test set as that library means it."""
    # A network's votes come from logits, so a single one stands for two classes there too.
    network_loss = CrossEntropy() if loss.votes else loss
    torch = sys.modules.get("torch")  # whoever has a PyTorch module has imported it
    if torch and isinstance(model, torch.nn.Module):
        from bvdjax.reading import hugging_face, torch_models

        with torch_models.forked_generators(model):
            reader = torch_models.TorchReader(model, parameters, network_loss, output)
            yield reader, hugging_face.aligned(model, test_set)
    elif is_estimator(model):
        from bvdjax.reading import scikit_models

        if output is not None:
            raise ValueError("An estimator has one kind of output. Leave out output=.")
        yield scikit_models.users_estimators(model, parameters, loss, test_set)
    else:
        jax_model = as_model(model, network_loss)
        if output is not None:
            jax_model = dataclasses.replace(jax_model, output=output)
        if parameters is None:
            parameters = [_with_weights(model)]
        yield JaxReader(jax_model, stacked(jax_model, parameters)), test_set


def _with_weights(model: UserModel) -> UserModel:
    """A model that is to stand as the only trial."""
    if not is_model(model) or isinstance(model, nn.Module | Model):
        raise ValueError(
            "parameters is None, but this model holds no weights. Pass a list with each trial's."
        )
    return model


def decompose_reader(
    reader: Reader,
    x: Inputs,
    y: ArrayLike,
    loss: str | Loss,
    *,
    weights: ArrayLike = None,
    truth: ArrayLike = None,
    member_weights: ArrayLike = None,
    groups: ArrayLike = None,
    per_example: bool = False,
    per_member: bool = False,
    unbiased: bool = False,
    pairs: bool = False,
    depth: int = 1,
    progress: bool = True,
) -> Decomposition:
    """The terms of a reader's trials on a test set. The arguments are `decompose_model`'s."""
    loss = get_loss(loss)
    scoring = Scoring(reader, as_test_set(x, y, weights, truth), loss, depth)
    estimate = Estimate(
        loss,
        per_example=per_example,
        per_member=per_member,
        unbiased=unbiased,
        pairs=pairs,
        member_weights=member_weights,
        groups=groups,
        expected_examples=scoring.expected_examples,
        progress=progress,
    )
    for piece in scoring.pieces:
        piece.add_to(estimate)
    return scoring.without_padding(estimate.result()) if per_example else estimate.result()


def predictions_of(reader: Reader, x: Inputs) -> np.ndarray:
    """The outputs on all of `x`, `[trial, row, *tokens, output]`."""
    parts: list[np.ndarray] = []
    for outputs in reader.outputs(x):
        if not parts:
            _require_memory("outputs", outputs[:, 0].nbytes * count_rows(x))
        parts.append(outputs)
    return np.concatenate(parts, axis=1)


def readout_of(reader: Reader, x: Inputs) -> Readout:
    """The last layer on all of `x`. Its examples are the rows' tokens, in order."""
    parts: list[Readout] = []
    for members in reader.members(x):
        if not isinstance(members, Readout):
            raise ValueError("This model's members are not the units of a last linear layer.")
        if not parts:
            row_bytes = members.hidden.nbytes // members.hidden.shape[1]
            _require_memory("hidden units", row_bytes * count_rows(x))
        parts.append(jax.device_get(flattened(members)))
    return parts[0]._replace(hidden=np.concatenate([part.hidden for part in parts], axis=1))


def _require_memory(what: str, size: int) -> None:
    if 2 * size > (available := devices.host_memory()):  # joining the parts copies them
        raise ValueError(
            f"The {what} on all of x need {2 * size / 1e9:.3g} GB, but the host has "
            f"{available / 1e9:.3g} GB free. Pass fewer rows, or call decompose, which streams."
        )
