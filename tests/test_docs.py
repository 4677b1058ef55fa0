"""The README, the docs and the docstrings run as they are written."""

import doctest
import importlib
import inspect
import re
import runpy
import shlex

import frameworks
import pytest
from commands import ROOT
from matplotlib import pyplot

from bvdjax.cli import flags

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]
SOURCES = [path for path in sorted(ROOT.glob("bvdjax/**/*.py")) if ">>>" in path.read_text("utf-8")]
OPTIONAL = ("equinox", "flax.nnx", "keras", "mlxtend", "tensorboardX", "torch", "transformers")


@pytest.fixture(autouse=True)
def empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    yield
    pyplot.close("all")


def name(path):
    return str(path.relative_to(ROOT))


def sections(page):
    """The Python blocks under each heading that has some."""
    parts = re.split(r"^##+ ", page.read_text("utf-8"), flags=re.M)
    return [
        code for part in parts if (code := "".join(re.findall(r"```python\n(.*?)```", part, re.S)))
    ]


def lacking(code):
    """The optional packages that the code imports and that are not installed."""
    imported = " ".join(re.findall(r"^(?:from|import) .*", code, re.M))
    return [p for p in OPTIONAL if p.split(".")[-1] in imported and not frameworks.can_load(p)]


@pytest.mark.parametrize(
    "page",
    [
        pytest.param(p, marks=[pytest.mark.slow] * (p.name != "README.md"))
        for p in PAGES
        if sections(p)
    ],
    ids=name,
)
def test_python_blocks(page):
    """A section that needs a missing package is left out; if it is the first, so is the page."""
    if missing := lacking(sections(page)[0]):
        pytest.skip(f"needs {missing}")
    names = {"__name__": "__main__"}
    for code in sections(page):
        if not lacking(code):
            exec(compile(code, page.name, "exec"), names)


def test_documented_commands_parse(monkeypatch):
    class Parsed(Exception):
        pass

    def parse_only(*arguments, parse=flags.parse, **options):
        parse(*arguments, **options)
        raise Parsed

    monkeypatch.setattr(flags, "parse", parse_only)
    text = "\n".join(page.read_text("utf-8") for page in PAGES)
    commands = re.findall(r"python -m ((?:experiments|benchmarks)[.\w]+)([^`#|\n]*)", text)
    commands += [("bvdjax.cli.main", c) for c in re.findall(r"\bbvdjax (\S+ --[^`#|\n]*)", text)]
    assert len(commands) > 20
    for module, rest in commands:
        monkeypatch.setattr("sys.argv", [module, *shlex.split(rest.replace("--help", ""))])
        with pytest.raises(Parsed):
            importlib.import_module(module).main()


def test_nothing_says_to_install_the_package_by_name():
    """It is not on PyPI, where its name may be a stranger's."""
    for path in *PAGES, *ROOT.glob("bvdjax/**/*.py"), *ROOT.glob("experiments/notebooks/*.*"):
        assert not re.search(r"install\W+bvdjax\[|pip install\W+bvdjax", path.read_text("utf-8"))


def test_links_lead_to_files():
    for page in PAGES:
        for target in re.findall(r"\]\((?!http)([^)#]+)", page.read_text("utf-8")):
            assert (page.parent / target).exists(), f"{page.name} links to {target}"


@pytest.mark.slow
@pytest.mark.parametrize("source", SOURCES, ids=name)
def test_docstring_examples(source):
    examples = re.sub(r"^\s*>>> ", "", source.read_text("utf-8"), flags=re.M)
    module = ".".join(source.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__")
    runner = doctest.DocTestRunner()
    for test in doctest.DocTestFinder().find(importlib.import_module(module)):
        if not lacking("".join(example.source for example in test.examples)):
            runner.run(test)
    assert not runner.failures
    if not runner.tries:
        pytest.skip(f"needs {lacking(examples)}")


def test_the_table_of_settings_is_current():
    page = runpy.run_path(str(ROOT / "docs/settings_table.py"))["page"]()
    assert (ROOT / "docs/settings.md").read_text("utf-8") == page, "run docs/settings_table.py"


@pytest.mark.parametrize("package", ["bvdjax", "bvdjax.plots", "bvdjax.random_features"])
def test_each_public_function_gives_its_arguments_result_and_an_example(package):
    module = importlib.import_module(package)
    for function in filter(inspect.isfunction, (getattr(module, n) for n in module.__all__)):
        parameters, text = inspect.signature(function), function.__doc__
        listed = " ".join(re.findall(r"^ +([\w, *]+):", text, re.M))
        assert set(parameters.parameters) <= set(re.findall(r"\w+", listed)), function
        assert "Returns:" in text or parameters.return_annotation is None, function
        assert "Example:" in text, function
