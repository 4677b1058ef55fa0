"""The command for a borrowed GPU keeps to its time, resumes, and issues commands that parse."""

import importlib
import math

import pytest

import bvdjax
from benchmarks import gpu, gpu_sizes, gpu_steps, run
from benchmarks.gpu_sizes import Cost
from benchmarks.gpu_steps import Journal, Paused, Step
from bvdjax import devices
from bvdjax.cli import flags

HOUR = 3600


def python(name, code, **options):
    return Step(name, ["-c", code], **options)


def journal(folder, budget=HOUR, pause_after=math.inf, retry=False):
    return Journal(folder, budget, pause_after, retry)


def test_ended_steps_are_not_run_again_unless_a_failure_is_retried(tmp_path):
    good = python("good", "print('g', end='', file=open('calls', 'a')); print('3x faster')")
    bad = python("bad", "print('b', end='', file=open('calls', 'a')); exit('a typo')")
    for retry, calls in (False, "bg"), (False, "bg"), (True, "bgb"):
        steps = journal(tmp_path, retry=retry)
        steps.run(bad, until=HOUR)
        steps.run(good, until=HOUR)
        assert (tmp_path / "calls").read_text() == calls
    assert steps.statuses == {"bad": "failed", "good": "done"}
    assert "== good" in steps.report()
    assert "\n3x faster\n" in steps.report()


def test_a_step_waits_for_more_time_or_for_the_next_call(tmp_path):
    first, long = python("first", ""), python("long", "", needs=2 * HOUR)
    steps = journal(tmp_path)
    steps.run(long, until=HOUR)
    assert steps.statuses["long"] == "unfinished"
    steps = journal(tmp_path, budget=9 * HOUR, pause_after=HOUR)
    steps.run(first, until=9 * HOUR)
    with pytest.raises(Paused):
        steps.run(long, until=9 * HOUR)
    steps = journal(tmp_path, budget=9 * HOUR, pause_after=HOUR)
    steps.run(long, until=9 * HOUR)
    assert steps.statuses == {"long": "done", "first": "done"}


@pytest.mark.parametrize(("resumable", "status"), [(True, "unfinished"), (False, "failed")])
def test_an_endless_step_is_stopped(tmp_path, monkeypatch, resumable, status):
    monkeypatch.setattr(gpu_steps, "LONGEST", 0.05)
    steps = journal(tmp_path)
    steps.run(python("endless", "import time; time.sleep(600)", needs=0, resumable=resumable), 0.2)
    assert steps.statuses["endless"] == status
    assert journal(tmp_path).spent >= (0.2 if resumable else 0.05)


@pytest.mark.parametrize("minutes", [10, 30, 120, 6000])
def test_the_figures_are_as_large_as_the_time_allows(minutes):
    costs = dict.fromkeys(gpu_sizes.PRESETS, Cost(2e-5, 6e-7)) | {"cifar10": Cost(4e-3, 6e-6)}
    sizes = gpu_sizes.figure_sizes(costs, 60 * minutes)
    assert sum(costs[name].seconds(*size) for name, size in sizes.items()) <= 60 * minutes
    for name, size in sizes.items():
        recipe = bvdjax.preset(name)
        assert size.epochs == recipe.epochs
        assert minutes < 6000 or size == (recipe.widths, 50, recipe.epochs)
    assert (sizes["cifar10"].widths[-1] == 4096) == (minutes >= 30)


def test_the_steps_commands_parse(monkeypatch):
    class Parsed(Exception):
        pass

    def parse_only(*arguments, parse=flags.parse, **options):
        parse(*arguments, **options)
        raise Parsed

    monkeypatch.setattr(flags, "parse", parse_only)
    options = gpu.Options(data_dir="data")
    steps = [gpu.proofs()[0], *gpu.timings(tiny=False), gpu.precision(gpu_sizes.TINY, options)]
    for step in [*steps, gpu.training("mnist", gpu_sizes.TINY, options), gpu.drawing(1)]:
        module = step.arguments[1] if step.arguments[0] == "-m" else "bvdjax.cli.main"
        with pytest.raises(Parsed):
            importlib.import_module(module).main(step.arguments[2:])


def test_the_suites_that_it_needs_are_offered():
    assert {"training", "estimators", "precision"} <= set(run.SUITES)
    assert not {"run", "gpu", "measure"} & set(run.SUITES)


@pytest.mark.skipif(not devices.on_cpu(), reason="needs a machine without an accelerator")
def test_without_a_gpu_it_stops_at_once(tmp_path, capsys):
    with pytest.raises(SystemExit):
        gpu.main([f"--work={tmp_path}"])
    assert "JAX has no GPU" in capsys.readouterr().err
    assert not list(tmp_path.iterdir())
