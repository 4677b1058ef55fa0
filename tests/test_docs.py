"""The README, the docs, the notebooks and the docstrings run as they are written."""

import doctest
import importlib
import json
import re
import shlex

import pytest
from commands import ROOT
from matplotlib import pyplot

from bvdjax.cli import flags

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
NOTEBOOKS = sorted(ROOT.glob("experiments/notebooks/*.ipynb"))
SOURCES = [path for path in sorted(ROOT.glob("bvdjax/**/*.py")) if ">>>" in path.read_text("utf-8")]


@pytest.fixture(autouse=True)
def empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    yield
    pyplot.close("all")


def name(path):
    return path.name


@pytest.mark.parametrize(
    "page", [p for p in PAGES if "```python" in p.read_text("utf-8")], ids=name
)
def test_python_blocks(page):
    names = {"__name__": "__main__"}
    for block in re.findall(r"```python\n(.*?)```", page.read_text("utf-8"), re.S):
        try:
            exec(compile(block, page.name, "exec"), names)
        except ImportError:
            if "from flax import nnx" not in block:  # which some releases of JAX break
                raise


def test_documented_commands_parse(monkeypatch):
    class Parsed(Exception):
        pass

    def parse_only(*arguments, parse=flags.parse, **options):
        parse(*arguments, **options)
        raise Parsed

    monkeypatch.setattr(flags, "parse", parse_only)
    text = "\n".join(page.read_text("utf-8") for page in PAGES)
    found = re.findall(r"python -m ((?:experiments|benchmarks)\.\w+)([^`#|\n]*)", text)
    found += [("bvdjax.cli.main", rest) for rest in re.findall(r"\bbvdjax (\S+ --[^`#|\n]*)", text)]
    assert len(found) > 20
    for module, rest in found:
        monkeypatch.setattr("sys.argv", [module, *shlex.split(rest.replace("--help", ""))])
        with pytest.raises(Parsed):
            importlib.import_module(module).main()


def test_links_lead_to_files():
    for page in PAGES:
        for target in re.findall(r"\]\((?!http)([^)#]+)", page.read_text("utf-8")):
            assert (page.parent / target).exists(), f"{page.name} links to {target}"


@pytest.mark.parametrize("notebook", NOTEBOOKS, ids=name)
def test_notebooks_in_a_small_form(notebook):
    names = {"__name__": "__main__"}
    for cell in json.loads(notebook.read_text("utf-8"))["cells"]:
        tags = cell["metadata"].get("tags", [])
        if cell["cell_type"] == "code" and "colab" not in tags:
            exec("".join(cell["source"]), names)
        if "parameters" in tags:
            names |= {"PRESET": "digits", "WIDTHS": [4], "TRIALS": 3, "EPOCHS": 2}
    assert list(names["run"].to_pandas().trials) == [3]
    assert any(ax.lines for n in pyplot.get_fignums() for ax in pyplot.figure(n).axes)


@pytest.mark.parametrize("source", SOURCES, ids=name)
def test_docstring_examples(source):
    module = ".".join(source.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__")
    failed, attempted = doctest.testmod(importlib.import_module(module))
    assert attempted
    assert not failed
