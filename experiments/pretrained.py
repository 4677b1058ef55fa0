"""How diverse are pretrained language models, and is the diversity held by a few units?

usage: python -m experiments.pretrained [--redraw]

It needs torch and transformers, and downloads both models. The texts are two topics of Python's
built-in help, by the Python Software Foundation; the models may have trained on them.
"""

import itertools
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np
import pandas as pd

import bvdjax
from bvdjax import plots
from experiments.conventions import centred
from experiments.options import Options, command

MODELS = "distilbert/distilgpt2", "openai-community/gpt2"
TEXTS = "execmodel", "debugger"
ROWS, TOKENS = 8, 128


def by_unit(name: str, text: str) -> pd.DataFrame:
    """Each unit's diversity in predicting the text's next tokens, as it is and centred."""
    import torch
    import transformers

    model = transformers.AutoModelForCausalLM.from_pretrained(name).eval()
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    words = " ".join(topics[text].split())
    tokens = torch.tensor(tokenizer(words, truncation=True, max_length=ROWS * TOKENS).input_ids)
    tokens = tokens.reshape(ROWS, TOKENS)
    with torch.no_grad():
        hidden = model.base_model(tokens).last_hidden_state[:, :-1].flatten(0, 1)
    kernel = model.lm_head.weight.detach().T
    readout = bvdjax.Readout(hidden[None].numpy(), kernel[None].numpy())
    targets = tokens[:, 1:].flatten()
    table: dict[str, object] = {"model": name, "text": text}
    for column, members in ("diversity", readout), ("centred_diversity", centred(readout)):
        result = bvdjax.decompose(members, targets, "cross_entropy", per_member=True)
        table |= {"risk": np.mean(result.risk), column: result.diversity}
    return pd.DataFrame(table).rename_axis("unit").reset_index()


@command
def main(options: Options) -> None:
    path = Path(options.out, "pretrained", "units.csv")
    if not options.redraw:
        path.parent.mkdir(parents=True, exist_ok=True)
        tables = itertools.starmap(by_unit, itertools.product(MODELS, TEXTS))
        pd.concat(tables).to_csv(path, index=False, float_format="%.4g")
    units = pd.read_csv(path)
    figure, axes = plots.panels(1, 2, sharey=True)
    for column, ax in zip(["diversity", "centred_diversity"], axes):
        ranked = units.sort_values(column, ascending=False)
        values = ranked.groupby(["model", "text"])[column]
        ranked["units"] = values.cumcount() + 1
        ranked["share"] = values.cumsum() / values.transform("sum")
        plots.curve(ranked, "share", ax, x="units", by=["model", "text"])
        ax.plot([0, ranked.units.max()], [0, 1], ":", color="0.3")
        ax.set(xlabel="units, most diverse first (dotted: all equal)", xscale="linear", xlim=0)
        ax.title.set_text(f"Share of the {column.replace('_', ' ')}")
    print(units.groupby(["model", "text"])[["risk", "diversity", "centred_diversity"]].mean())
    print(*plots.save(figure, Path(options.out, "pretrained")), sep="\n")


if __name__ == "__main__":
    main()
