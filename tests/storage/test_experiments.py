import os
import pickle
import shutil
import signal
import sqlite3
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
import pytest

import bayesbandit as bb
from bayesbandit.experiment import recorder
from tests import released
from tests.running import ARMS, BETA, beta, clicks, named, outcome, play, rewards_of

ROOT = Path(__file__).parents[2]
slow = pytest.mark.slow


@pytest.fixture
def path(tmp_path):
    return tmp_path / "a test #1?.db"


def python(script, *arguments, **options):
    command = [sys.executable, "-c", script, *map(str, arguments)]
    return subprocess.Popen(command, cwd=ROOT, stdout=subprocess.PIPE, **options)


def sql(path, script):
    with closing(sqlite3.connect(path)) as connection:
        connection.executescript(script)


def assert_same(first, second):
    for one, other in zip(first, second, strict=True):
        pd.testing.assert_frame_equal(one, other, check_exact=True)


@pytest.mark.parametrize(
    "name", ["conjugate", *(pytest.param(n, marks=slow) for n in ("DATS", "SMC", "NUTS", "SVI"))]
)
@pytest.mark.extended
def test_a_new_process_continues_as_if_never_stopped(name, path):
    play(named(name, path), 5).summary()
    script = """
import pickle, sys
from tests.running import *
sys.stdout.buffer.write(pickle.dumps(outcome(play(named(*sys.argv[1:]), 5))))"""
    continued = pickle.loads(python(script, name, path).communicate()[0])
    assert_same(continued, outcome(play(named(name), 10)))


@pytest.mark.extended
@pytest.mark.parametrize("seconds", [0, np.inf])
def test_a_checkpoint_only_saves_time(seconds, path, monkeypatch):
    monkeypatch.setattr(recorder, "_CHECKPOINT_SECONDS", seconds)
    for _ in range(4):
        live = play(named("DATS", path), 2)
    assert_same(outcome(live), outcome(play(named("DATS"), 8)))


def test_another_releases_checkpoint_is_refitted(path, monkeypatch):
    monkeypatch.setattr(recorder, "_CHECKPOINT_SECONDS", 0)
    before = outcome(play(beta(path=path), 4))
    sql(path, "UPDATE checkpoint SET layout = 'something else'")
    assert_same(outcome(beta(path=path)), before)


def test_a_version_1_file(path):
    released.restore("clicks", path)
    live = bb.Experiment(bb.Thompson(BETA), ["old", "新"], seed=3, path=path)
    summary = live.summary()
    assert list(summary.index) == ["old", "新", 7]
    assert summary.n.tolist() == [2, 101, 0]
    np.testing.assert_allclose(summary["mean"], [2 / 4, 32 / 103, 2 / 10])
    assert summary.retired.tolist() == [True, False, False]
    log = live.log()
    assert log.id.tolist() == [0, 1, 2, pd.NA]
    np.testing.assert_array_equal(log.reward, [0, 1, np.nan, 1])
    np.testing.assert_array_equal(log.p_新, [0.5, 0.5, 0.5, np.nan])
    assert log.time[0] == pd.Timestamp("2027-01-01 00:01", tz="UTC")
    live.observe(2, 1)
    assert live.choose().id == 6


@pytest.mark.extended
def test_the_same_line_reopens_after_changes(path):
    live = play(beta(path=path), 2)
    live.add_arm("d", prior={"alpha": 9})
    live.remove_arm("a")
    live.update("b", trials=10, successes=3)
    play(live, 2).close_pending()
    assert_same(outcome(beta(path=path)), outcome(live))
    assert_same(outcome(beta([*ARMS, "d"], path=path)), outcome(live))


@pytest.mark.extended
def test_features_and_labels_survive(path):
    def opened():
        arms = ["Robert'); DROP TABLE pulls;--", "δ\0", 3, 2.5, ("x", 1)]
        return bb.Experiment(bb.Thompson(bb.models.LinearGaussian(10)), arms, seed=0, path=path)

    opened()
    live, x = opened(), pd.DataFrame({"one": 1, "time": np.arange(20) / 7})
    live.observe(live.choose(20, x).id[:15], np.arange(15) - 3.5)
    assert_same(outcome(opened()), outcome(live))
    assert live.log().x_time.equals(x.time)


def coin(a=1.0, link=lambda rate: rate):
    def model(arm, reward=None):
        rate = numpyro.sample("rate", dist.Beta(a, 1).expand([3]))
        numpyro.sample("reward", dist.Bernoulli(rate[arm]), obs=reward)
        numpyro.deterministic("expected_reward", link(rate[arm]))

    return bb.Thompson(bb.Model(model, ARMS))


@pytest.mark.extended
def test_differences_on_reopening_are_noticed(path):
    before = outcome(play(bb.Experiment(coin(), seed=0, path=path), 2))
    content = path.read_bytes()
    for policy, options, message in [
        (coin(a=1.001), {}, "site 'rate' differs"),
        (coin(link=lambda rate: 2 * rate), {}, "expected reward differs"),
        (bb.WithPropensities(coin(), decay=0.5), {}, "decay was 0.7, and is now 0.5"),
        (bb.UCB(), {}, "was 'Thompson', and is now 'UCB'"),
        (bb.UCB(), {"arms": ARMS[::-1]}, r"has the arms \['a', 'b', 'c'\]"),
        (bb.UCB(), {"arms": [*ARMS, "d"]}, "add_arm"),
        (coin(), {"seed": 1}, "seed=0"),
        (coin(), {"horizon": 9}, "horizon was None"),
    ]:
        with pytest.raises(ValueError, match=message):
            bb.Experiment(policy, **{"arms": ARMS, "seed": 0, "path": path} | options)
    assert path.read_bytes() == content
    assert_same(outcome(bb.Experiment(coin(), seed=0, path=path)), before)


def test_switching_policy_keeps_the_rows_and_tells_other_notebooks(path):
    stale = play(beta(path=path), 3)
    policy = bb.Thompson(bb.models.BetaBernoulli(5, 5))
    switched = bb.Experiment(policy, ARMS, seed=0, path=path, refit=True)
    log = switched.log().dropna().groupby("arm").reward
    np.testing.assert_allclose(switched.summary()["mean"], (log.sum() + 5) / (log.size() + 10))
    with pytest.raises(ValueError, match="switched elsewhere"):
        stale.choose()
    with pytest.raises(ValueError, match="refit=True"):
        beta(path=path)
    assert len(bb.Experiment(policy, ARMS, seed=0, path=path).log()) == 30


@pytest.mark.extended
def test_two_notebooks_take_turns(path):
    first, second = beta(path=path), beta(path=path)
    for _ in range(3):
        play(first, 1), play(second, 1)
    assert_same(outcome(first), outcome(play(beta(), 6)))
    first.add_arm("d")
    assert second.arms == [*ARMS, "d"]

    def visit(live):
        for _ in range(30):
            live.observe(live.choose().id, 1)

    with ThreadPoolExecutor(3) as pool:
        list(pool.map(visit, [first, second, second]))
    assert first.log().id.tolist() == list(range(150))
    assert second.summary().n.sum() == 140


def test_bad_files_are_refused_and_left_alone(path, tmp_path):
    play(beta(path=path), 3, size=500)
    whole, other = path.read_bytes(), tmp_path / "other.db"
    sql(other, "CREATE TABLE customers (name)")
    shutil.copy(path, newer := tmp_path / "newer.db")
    sql(newer, "PRAGMA user_version = 3")
    cuts = [1, 50, 100, 4096, len(whole) // 2, len(whole) - 4096, len(whole) - 1]
    for content, message in [
        *((whole[:size], "cut short|not a bayesbandit") for size in cuts),
        (b"arm,reward\n" * 100, "not a bayesbandit experiment"),
        (other.read_bytes(), "not a bayesbandit experiment"),
        (newer.read_bytes(), "format 3.*Upgrade"),
    ]:
        path.write_bytes(content)
        with pytest.raises(bb.StorageError, match=message):
            beta(path=path)
        assert path.read_bytes() == content
    with pytest.raises(bb.StorageError, match="folder exist"):
        beta(path=tmp_path / "no folder" / "a.db")


def test_a_file_that_vanishes_or_is_replaced(path):
    live = play(beta(path=path), 1)
    path.unlink()
    with pytest.raises(bb.StorageError, match="exist"):
        live.choose()
    play(beta(path=path), 2)
    with pytest.raises(bb.StorageError, match="replaced"):
        live.choose()


def test_bad_arguments_leave_no_file(path):
    with pytest.raises(ValueError, match="horizon="):
        bb.Experiment(bb.DATS(), ARMS, seed=0, path=path)
    assert not path.exists()


@pytest.mark.skipif(os.name != "posix", reason="needs a limit on file size")
def test_a_full_disk_changes_nothing(path):
    import resource

    live = play(beta(path=path), 2)
    before, limits = outcome(live), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (path.stat().st_size + 100_000, limits[1]))
    try:
        for call in (lambda: live.choose(50_000), lambda: live.update("a", np.ones(50_000))):
            with pytest.raises(bb.StorageError, match="full"):
                call()
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert_same(outcome(beta(path=path)), before)
    assert_same(outcome(play(live, 2)), outcome(play(beta(), 4)))


WRITER = """
import os, sys, time
from tests.running import *
from bayesbandit.experiment import recorder
recorder._CHECKPOINT_SECONDS = 0.002
for path in sys.stdin:  # forking saves the imports
    if os.fork() == 0:
        live = beta(path=path.strip())
        os.write(1, b"pid %d\\n" % os.getpid())
        for size in [1, 1, 200] * 10**4:
            visits = live.choose(size)
            os.write(1, b"chose %d\\n" % visits.id.max())
            live.observe(visits.id, visits.id % 2)
            os.write(1, b"saw %d\\n" % visits.id.max())
    os.wait()
    os.write(1, b"dead 0\\n")
"""


@pytest.mark.skipif(os.name != "posix", reason="needs fork and SIGKILL")
@pytest.mark.parametrize("kills", [2, pytest.param(200, marks=slow)])
@pytest.mark.extended
def test_kill_9_loses_no_acknowledged_row(kills, tmp_path):
    rng, interrupted = np.random.default_rng(0), 0
    with python(WRITER, stdin=subprocess.PIPE, text=True) as server:
        for kill in range(kills):
            path = tmp_path / f"{kill // 10}.db"
            print(path, file=server.stdin, flush=True)
            lines = [server.stdout.readline().split() for _ in range(7)]  # past compiling
            time.sleep(rng.uniform(0, 0.05))
            os.kill(int(lines[0][1]), signal.SIGKILL)
            while lines[-1][0] != "dead":
                lines.append(server.stdout.readline().split())
            interrupted += Path(f"{path}-journal").exists()
            log = beta(path=path).log()
            assert log.id.tolist() == list(range(len(log)))
            assert len(log) > max(int(id) for word, id in lines if word == "chose")
            first = int(lines[1][1])
            seen = log[first : max(int(id) for word, id in lines if word == "saw") + 1]
            assert (seen.reward == seen.id % 2).all()
    assert interrupted >= kills // 20


@slow
def test_a_larger_model_is_asked_for_on_reopening(path):
    small = bb.Thompson(bb.Model(clicks, ARMS))
    large = bb.Model(clicks, [*ARMS, "d"], {"arms": 4})
    live = play(bb.Experiment(small, seed=0, path=path), 3)
    live.add_arm("d", model=large)
    visits = live.choose(40)
    live.observe(visits.id, rewards_of(visits))
    with pytest.raises(ValueError, match="all 4 arms"):
        bb.Experiment(small, seed=0, path=path)
    assert_same(outcome(bb.Experiment(bb.Thompson(large), seed=0, path=path)), outcome(live))


@pytest.mark.extended
def test_a_changed_threshold_on_a_feature_is_noticed(path):
    def opened(limit):
        def model(arm, x=None, reward=None):
            effect = numpyro.sample("effect", dist.Normal().expand([2]))
            numpyro.sample("reward", dist.Normal(effect[arm] * (x[:, 0] > limit)), obs=reward)

        return bb.Experiment(bb.Thompson(bb.Model(model, 2)), seed=0, path=path)

    opened(30).update([0], [1.0], [[45.0]])
    with pytest.raises(ValueError, match="differs"):
        opened(32)
