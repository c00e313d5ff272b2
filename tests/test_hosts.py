"""Processes, limits and settings that the user or the machine chose."""

import gc
import os
import threading
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import bayesbandit as bb
from bayesbandit.backend import lanes, machine
from bayesbandit.storage.checkpoints import Checkpoint
from tests.running import BETA, beta, named


@pytest.mark.extended
@pytest.mark.parametrize(
    "setting", [(jax.numpy_rank_promotion, "raise"), (jax.debug_nans, True)], ids=["ranks", "NaN"]
)
def test_stricter_jax_settings_change_nothing(setting):
    def results():
        live = beta()
        live.observe(live.choose(50).id, np.arange(50) % 2)
        study = bb.simulate(bb.UCB(), bb.envs.Bernoulli([0.2, 0.6]), rounds=9, replicates=3, seed=0)
        return live.summary(), bb.estimate(live.log(), control="a"), study.summary()

    with setting[0](setting[1]):
        strict = results()
    assert all(one.equals(other) for one, other in zip(strict, results(), strict=True))


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_a_forked_child_is_refused_before_it_locks_the_file(tmp_path):
    live = beta(path=tmp_path / "test.db")
    live.choose()
    with warnings.catch_warnings(action="ignore"):
        child = os.fork()
    if child == 0:
        code = 1
        try:
            live.choose()
        except RuntimeError as error:
            code = int("spawn" not in str(error))
        finally:
            os._exit(code)
    assert os.waitpid(child, 0)[1] == 0
    assert live.choose().id == 1


@pytest.mark.parametrize(
    ("membership", "files"),
    [
        (
            "0::/job/step",
            {"job/memory.max": 10**9, "job/step/memory.max": "max", "cpu.max": "50 100"},
        ),
        (
            "4:memory:/job\n3:cpu,cpuacct:/",
            {
                "memory/job/memory.limit_in_bytes": 10**9,
                "cpu/cpu.cfs_quota_us": 100,
                "cpu/cpu.cfs_period_us": 100,
            },
        ),
    ],
    ids=["version 2", "version 1"],
)
def test_the_jobs_own_limits_hold(membership, files, tmp_path, monkeypatch):
    for name, text in (files | {"own": membership}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
    monkeypatch.setattr(machine, "_MEMBERSHIP", tmp_path / "own")
    monkeypatch.setattr(machine, "_GROUPS", tmp_path)
    monkeypatch.setattr(machine, "_read", machine._read.__wrapped__)
    assert (machine.memory(), machine.cores()) == (10**9, 1)
    with pytest.raises(MemoryError, match=r"can spare 0\.8 GB"):
        bb.simulate(bb.UCB(), bb.envs.Bernoulli([0.5] * 2), rounds=500, replicates=10**6, seed=0)


def test_of_two_studies_that_start_at_once_one_is_refused(tmp_path):
    def start(folder, seed):
        barrier.wait()
        try:
            Checkpoint(folder, {"seed": [seed]}, {})
        except ValueError:
            refused.append(folder)

    barrier, refused = threading.Barrier(2), []
    folders = [tmp_path / str(number) for number in range(40)]
    for folder in folders:
        threads = [threading.Thread(target=start, args=(folder, seed)) for seed in (0, 1)]
        [thread.start() for thread in threads], [thread.join() for thread in threads]
    assert refused == folders


@pytest.mark.extended
def test_calls_keep_no_earlier_states():
    def components():
        gc.collect()
        return sum(issubclass(type(each), bb.Belief | bb.Policy) for each in gc.get_objects())

    live, counts = named("SMC"), []
    for _ in range(2):
        for _ in range(20):
            live.observe(live.choose().id, 1)
            bb.Thompson(BETA).replace(inference="smc")
        counts.append(components())
    assert counts[1] <= counts[0]


def test_a_narrow_index_does_not_wrap():
    table, index = jnp.arange(300.0), jnp.array([0, 44, 200, 255], "uint8")

    def read(index):
        return jax.lax.dynamic_slice(table, (index,), (1,)), table.at[index].get(mode="clip")

    mapped = lanes.vmap(read)(lanes.Lanes(index))
    assert [each.data.ravel().tolist() for each in mapped] == [index.tolist()] * 2
