"""distilgpt2 through `decompose_model`, beside its own forward pass. It needs transformers.

The text is Python's documentation, which every installation has. `--full` adds 100,000 tokens.
"""

import functools
from pydoc_data.topics import topics

import numpy as np
import torch
import transformers

import bvdjax
from benchmarks.measure import show, timed

NAME, LENGTH, ROWS_AT_ONCE = "distilbert/distilgpt2", 250, 2


def run(full: bool = False) -> None:
    """Print the seconds of each, compilation included, and check the risk against the model's."""
    model = transformers.AutoModelForCausalLM.from_pretrained(NAME).eval()
    tokenizer = transformers.AutoTokenizer.from_pretrained(NAME)
    text = tokenizer(" ".join(" ".join(topics.values()).split()), verbose=False)["input_ids"]
    rows = []
    for tokens in (10_000, 100_000) if full else (10_000,):
        ids = torch.tensor(np.resize(text, (tokens // LENGTH, LENGTH)))
        rows.append({"tokens": tokens, **_compare(model, ids)})
    show("distilgpt2", rows)


@torch.no_grad()
def _compare(model: torch.nn.Module, ids: torch.Tensor) -> dict[str, float]:
    risks = {}

    def forward() -> None:
        parts = ids.split(ROWS_AT_ONCE)
        risks["theirs"] = np.mean([model(part, labels=part).loss.item() for part in parts])

    def decompose() -> None:
        batch = {"input_ids": ids, "labels": ids}
        result = bvdjax.decompose_model(model, None, batch, loss="cross_entropy", progress=False)
        risks["ours"] = result.risk

    ours, theirs = map(functools.partial(timed, repeats=0), (decompose, forward))
    np.testing.assert_allclose(risks["ours"], risks["theirs"], rtol=1e-5)
    return {
        "risk": float(risks["ours"]),
        "s": ours.seconds,
        "MB": ours.megabytes,
        "ms a token": 1e3 * ours.seconds / ids.numel(),
        "forward pass s": theirs.seconds,
    }
