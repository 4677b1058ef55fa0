"""Lining labels up with outputs as the models of Hugging Face's transformers do."""

import inspect
from collections.abc import Mapping

import numpy as np
import torch

from bvdjax import checks
from bvdjax.reading.batches import IGNORED_LABEL, TestBatch, TestSet
from bvdjax.reading.torch_trials import unwrapped
from bvdjax.types import ArrayLike, UserModel


def aligned(model: torch.nn.Module, test_set: TestSet) -> TestSet:
    """The test set with a target for each output. Models of other libraries need no change."""
    model = unwrapped(model)
    if not hasattr(model, "can_generate"):  # which PEFT's wrappers pass on too
        return test_set
    return test_set._replace(batches=(_aligned(model, batch) for batch in test_set.batches))


def _aligned(model: UserModel, batch: TestBatch) -> TestBatch:
    if isinstance(batch.x, tuple):
        x = dict(zip(inspect.signature(model.forward).parameters, batch.x))
    else:
        x = dict(batch.x) if isinstance(batch.x, Mapping) else {model.main_input_name: batch.x}
    is_causal = model.can_generate() and not model.config.is_encoder_decoder
    y = x.get("input_ids") if is_causal and batch.y is None else batch.y
    if y is None:
        return batch
    y = checks.as_numpy("y", y)
    if y.dtype.kind == "u":  # which cannot hold the ignored label
        y = y.astype(np.int64)
    if model.can_generate():
        x.setdefault("use_cache", False)
        if not is_causal and "decoder_input_ids" not in x:
            x["labels"] = y  # from which the model makes its decoder's inputs
    mask = x.get("decoder_attention_mask" if model.config.is_encoder_decoder else "attention_mask")
    if not is_causal or y.ndim != 2 or "input_ids" not in x:
        return batch._replace(x=x, y=_masked(y, mask))

    tokens = checks.as_numpy("input_ids", x["input_ids"])
    if y.shape[1] == tokens.shape[1] - 1:  # the next tokens already, with none for the last
        mask = None if mask is None else checks.as_numpy("attention_mask", mask)[:, 1:]
        y, first = _masked(y, mask), 0
    elif _holds_next_tokens(_masked(y, mask), tokens):
        return batch._replace(x=x, y=_masked(y, mask))
    else:  # the convention of transformers: each output is scored against the following label
        y, first = _masked(y, mask), 1
    weights, truth = batch.weights, batch.truth
    if np.ndim(weights) == 2:
        weights = _from_position(first, weights, filler=0)
    if truth is not None:
        truth = _from_position(first, truth, filler=0)
    return TestBatch(x, _from_position(first, y, filler=IGNORED_LABEL), weights, truth)


def _masked(y: np.ndarray, attention_mask: ArrayLike) -> np.ndarray:
    """Labels per token, with those of padding marked to be ignored."""
    if attention_mask is None or y.dtype.kind != "i" or y.shape != np.shape(attention_mask):
        return y
    return np.where(checks.as_numpy("attention_mask", attention_mask), y, IGNORED_LABEL)


def _holds_next_tokens(y: np.ndarray, tokens: np.ndarray) -> bool:
    """Whether the labels were shifted by the user, as in `x = text[:, :-1], y = text[:, 1:]`."""
    if y.shape != tokens.shape:
        return True  # nothing to shift: the shape is refused later
    is_labelled = y != IGNORED_LABEL
    as_they_are = (y == tokens)[is_labelled].sum()
    return bool((y[:, :-1] == tokens[:, 1:])[is_labelled[:, :-1]].sum() > as_they_are)


def _from_position(first: int, values: ArrayLike, filler: int) -> np.ndarray:
    """The values of each row from this position on, and one more for the last output."""
    values = checks.as_numpy("y", values)
    return np.concatenate([values[:, first:], np.full_like(values[:, :1], filler)], axis=1)
