"""The notebooks run, and their installer keeps the accelerator. CI also runs it on Colab's pins."""

import os
import sys
from pathlib import Path

import jax
import notebooks
import pytest
from matplotlib import pyplot

from bvdjax import devices
from experiments.notebooks import install

FIGURE, OWN_MODEL = notebooks.NOTEBOOKS
on_a_linux_cpu = pytest.mark.skipif(
    sys.platform != "linux" or not devices.on_cpu(), reason="stands in for NVIDIA's Linux tools"
)


@pytest.fixture(autouse=True)
def empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    yield
    pyplot.close("all")


def assert_drawn(names):
    assert list(names["run"].to_pandas().trials) == [notebooks.SMALL["TRIALS"]]
    assert any(ax.lines for n in pyplot.get_fignums() for ax in pyplot.figure(n).axes)


@pytest.mark.slow
def test_your_own_model_outside_colab():
    assert_drawn(notebooks.run_all(notebooks.code_cells(OWN_MODEL)))


def test_a_figure_on_drive_leaves_no_checkpoint_in_its_bin(monkeypatch):
    monkeypatch.setitem(sys.modules, "google.colab", notebooks.colab_module())
    drive, binned, watching = Path("drive").resolve(), [], [True]

    def note_binned_files(event, arguments):
        if watching and event in ("os.remove", "os.rename", "shutil.rmtree"):
            path = Path(arguments[event == "os.rename"]).resolve()
            if path.is_relative_to(drive) and path.exists():
                binned.extend([path] if path.is_file() else path.rglob("*"))

    sys.addaudithook(note_binned_files)
    try:
        cells = [cell for cell in notebooks.code_cells(FIGURE) if "install" not in cell[1]]
        names = notebooks.run_all(cells, IN_COLAB=True)
    finally:
        watching.clear()  # an audit hook cannot be removed
    assert_drawn(names)
    assert list(drive.rglob("*.npz")), "the finished weights are kept on Drive"
    assert not [path for path in binned if path.suffix == ".npz"]


def test_both_notebooks_install_alike():
    assert notebooks.code_cells(FIGURE)[0] == notebooks.code_cells(OWN_MODEL)[0]


def test_the_installer_asks_for_a_restart_until_there_has_been_one(monkeypatch):
    versions = {"numpy": "2.1.3"}
    monkeypatch.setattr(install, "version", versions.get)
    monkeypatch.setattr(install, "pip", lambda *arguments: versions.update(numpy="2.6.0"))
    monkeypatch.setattr(os, "environ", {})
    for _ in range(2):
        with pytest.raises(RuntimeError, match=r"Restart.*numpy"):
            install.install("cpu")
    os.environ.clear()  # as a restart does
    install.install("cpu")


def test_a_wrong_repository_stops_the_notebook(tmp_path):
    with pytest.raises(RuntimeError, match="Check REPOSITORY"):
        notebooks.run_all(notebooks.code_cells(FIGURE)[:1], str(tmp_path / "no; such folder"))


@pytest.fixture
def runtime(tmp_path, monkeypatch):
    """A runtime without an accelerator, where `nvidia-smi` fails. Returns that script."""
    script = tmp_path / "nvidia-smi"
    script.write_text("#!/bin/sh\nexit 9\n")
    script.chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    return script


@on_a_linux_cpu
def test_a_cpu_runtime_is_accepted(runtime, capsys):
    assert install.jax_requirement(install.accelerator()) == "jax"
    install.require(install.accelerator())
    assert "CPU core" in capsys.readouterr().out


@on_a_linux_cpu
@pytest.mark.parametrize("extra", ["cuda12", "cuda13"])
def test_a_gpu_runtime_keeps_its_cuda_and_stops_without_it(runtime, monkeypatch, tmp_path, extra):
    runtime.write_text("#!/bin/sh\necho 'Tesla T4, 580.82.07, 7.5'\n")
    (plugin := tmp_path / f"jax_{extra}_plugin-0.11.1.dist-info").mkdir()
    (plugin / "METADATA").write_text(f"Name: jax-{extra}-plugin\nVersion: 0.11.1\n")
    monkeypatch.setattr(sys, "path", [str(tmp_path)])
    assert install.jax_requirement(install.accelerator()) == f"jax[{extra}]"
    cause = "JAX_PLATFORMS set to cpu" if jax.config.jax_platforms else "plugin is version 0.11.1"
    with pytest.raises(RuntimeError, match=f"GPU is lost.*{cause}"):
        install.require(install.accelerator())


@on_a_linux_cpu
def test_a_tpu_runtime_gets_libtpu_and_stops_without_it(runtime, monkeypatch):
    monkeypatch.setenv("TPU_ACCELERATOR_TYPE", "v5e-1")
    assert install.jax_requirement(install.accelerator()) == "jax[tpu]"
    with pytest.raises(RuntimeError, match=r"TPU is lost.*libtpu"):
        install.require(install.accelerator())
