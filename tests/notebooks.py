"""Running a notebook's cells in a small form, as Colab would.

`python tests/notebooks.py REPOSITORY` runs both notebooks, install cell included, in the current
folder. Each may ask for one restart. It changes the packages of the Python that runs it, so give it
an environment of its own.
"""

import importlib
import json
import multiprocessing
import sys
import types
from pathlib import Path

FOLDER = Path(__file__).resolve().parent.parent / "experiments" / "notebooks"
NOTEBOOKS = sorted(FOLDER.glob("*.ipynb"))
SMALL = {"PRESET": "digits", "WIDTHS": [4], "TRIALS": 4, "EPOCHS": 2}
ASKS_FOR_RESTART = 3  # an exit status
IMPORTED_BY_COLAB = [
    "IPython",
    "numpy",
    "pandas",
    "matplotlib.pyplot",
    "psutil",
    "pyarrow",
    "requests",
]


def code_cells(notebook):
    """The source and the tags of each cell of code."""
    cells = json.loads(notebook.read_text("utf-8"))["cells"]
    code = (cell for cell in cells if cell["cell_type"] == "code")
    return [("".join(cell["source"]), cell["metadata"].get("tags", [])) for cell in code]


def run_all(cells, repository="", **names):
    """Run the cells in order, and return the names that they leave."""
    names["__name__"] = "__main__"
    for source, tags in cells:
        exec(source.replace('REPOSITORY = ""', f"REPOSITORY = {repository!r}"), names)
        if "parameters" in tags:
            names |= SMALL
    return names


def colab_module():
    """A stand-in for `google.colab`, whose Drive is a plain folder."""

    def mount(folder):
        Path(folder, "MyDrive").mkdir(parents=True, exist_ok=True)

    # JAX imports `output` for its debugger.
    return types.SimpleNamespace(drive=types.SimpleNamespace(mount=mount), output=None)


def run_in_colab(repository, notebook):
    """Choose "Run all" in this process, which has imported what Colab's kernel has."""
    for module in IMPORTED_BY_COLAB:
        importlib.import_module(module)
    sys.modules["google.colab"] = colab_module()
    try:
        run = run_all(code_cells(notebook), repository)["run"]
    except RuntimeError as error:
        if "Restart" not in str(error):
            raise
        print(error)
        sys.exit(ASKS_FOR_RESTART)
    assert list(run.to_pandas().trials) == [SMALL["TRIALS"]]
    print(run)


def in_new_process(*arguments):
    """The exit status of `run_in_colab`."""
    process = multiprocessing.get_context("spawn").Process(target=run_in_colab, args=arguments)
    process.start()
    process.join()
    return process.exitcode


if __name__ == "__main__":
    for notebook in NOTEBOOKS:
        if (status := in_new_process(sys.argv[1], notebook)) == ASKS_FOR_RESTART:
            status = in_new_process(sys.argv[1], notebook)
        assert status == 0, notebook
