"""Studies on several devices and processes, which need processes of their own, and for CUDA."""

import re
import socket
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import pandas as pd
import pytest

import bayesbandit as bb
from bayesbandit.backend import lanes
from bayesbandit.backend.lanes import compiling
from bayesbandit.simulation import loop, runner
from tests.simulation import spread


def start(*arguments):
    command = [sys.executable, "-W", "error", "-m", spread.__name__, *map(str, arguments)]
    return subprocess.Popen(command, cwd=Path(__file__).parents[2])


def assert_as_on_one_device(processes, files):
    try:
        expected = spread.studies()
        assert [process.wait(600) for process in processes] == [0] * len(processes)
    finally:
        for process in processes:
            process.kill()
    for file in files:
        with np.load(file) as found:
            assert found.keys() == expected.keys()
            for name, values in expected.items():
                np.testing.assert_allclose(found[name], values, rtol=1e-5, err_msg=name)


@pytest.mark.extended
def test_four_devices(tmp_path):
    assert_as_on_one_device([start(tmp_path, 4)], [tmp_path / "0.npz"])


@pytest.mark.extended
def test_two_processes(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    processes = [start(tmp_path, 2, port, number) for number in range(2)]
    assert_as_on_one_device(processes, [tmp_path / "0.npz", tmp_path / "1.npz"])


def test_devices_are_checked():
    with pytest.raises(ValueError, match="devices must list some of"):
        spread.study(devices=2)


@pytest.fixture
def as_if_on_a_gpu(monkeypatch):
    for module in (lanes, compiling):
        monkeypatch.setattr(module, "on_cpu", lambda: False)
    yield
    jax.clear_caches()


class Lowered(Exception):
    pass


BETA, LINEAR = bb.models.BetaBernoulli(arms=4), bb.models.LinearGaussian()
QUEUES = bb.envs.Queues([0.2, 0.1], [0.5, 0.3])


@pytest.mark.extended
@pytest.mark.parametrize(
    ("policy", "world", "batch"),
    [
        (bb.Thompson(BETA), BETA, 1),
        (bb.UCB(), bb.envs.Gaussian([0, 1, 2], space=bb.spaces.TopK(2)), 10),
        (bb.Thompson(LINEAR), bb.envs.Linear(4, 3), 1),
        (bb.VBOS(BETA), BETA, 1),
        (bb.DATS(), BETA, 1),
        (bb.Thompson(BETA, "smc"), BETA, 1),
        (bb.Thompson(BETA, "laplace"), BETA, 1),
        (bb.Players(bb.ADeQuA()), QUEUES, 1),
        pytest.param(bb.Thompson(BETA, "nuts"), BETA, 1, marks=pytest.mark.slow),
        pytest.param(bb.Thompson(BETA, "svi"), BETA, 1, marks=pytest.mark.slow),
    ],
    ids=lambda value: type(value).__name__,
)
def test_the_loop_lowers_for_cuda(policy, world, batch, as_if_on_a_gpu, monkeypatch):
    def lower(runs, *_):
        (run,) = runs
        plan, study, zero = run.plan, run.study, np.int32(0)

        def whole(policy, environment, space, seed, step, stops):
            instances = loop.draw_instances(plan, step, environment, seed)
            state = loop.begin(plan, instances, policy, space)
            return jax.tree.leaves(loop.advance(plan, state, step, stops, step, step))

        given = run.policy, study.environment, study.space, np.zeros(2, np.uint32), zero
        leaves, structure = jax.tree.flatten((*given, np.zeros(plan.stops, np.int32)))
        flat = compiling._compiled(
            lambda *x: whole(*structure.unflatten(x)), False, "full", (), False
        )
        with jax.enable_x64(plan.float64):
            raise Lowered(plan, jax.export.export(flat, platforms=["cuda"])(*leaves).mlir_module())

    monkeypatch.setattr(runner, "play", lower)
    with pytest.raises(Lowered) as caught:
        bb.simulate(policy, world, rounds=100, replicates=20_000, batch=batch, seed=0)
    plan, module = caught.value.args
    assert plan.lanes >= 256
    assert "stablehlo.while" in module
    assert not re.search("callback|lapack|infeed|outfeed", " ".join(re.findall(r"@\w+", module)))
    assert all("HIGHEST, HIGHEST" in line for line in module.splitlines() if ".dot_general" in line)


@pytest.mark.extended
def test_a_gpu_plays_approximate_posteriors_side_by_side(request):
    policy, options = bb.Thompson(BETA, "smc"), {"rounds": 30, "replicates": 3, "seed": 0}
    alone = bb.simulate(policy, BETA, **options, precision="float64")
    request.getfixturevalue("as_if_on_a_gpu")
    together = bb.simulate(policy, BETA, **options, precision="float64")
    assert alone.diagnostics.refits.min() > 0
    pd.testing.assert_frame_equal(together.summary(), alone.summary())
