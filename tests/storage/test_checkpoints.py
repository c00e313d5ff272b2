import json
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest

import bayesbandit as bb
from bayesbandit.simulation import runner
from bayesbandit.storage import checkpoints

BETA = bb.models.BetaBernoulli()
THOMPSON, WORLD = bb.Thompson(BETA), bb.envs.Bernoulli([0.7, 0.6, 0.5])


def study(policies=THOMPSON, environment=WORLD, **options):
    options = {"rounds": 60, "replicates": 6, "seed": 0, "workers": 2} | options
    return bb.simulate(policies, environment, **options)


@pytest.fixture
def calls(monkeypatch):
    """The steps at which calls began. They play five, and fail after `calls.allowed` of them."""

    class Calls(list):
        allowed = np.inf

    def advance(run, block, state, step, advance=runner.Run._advance):
        if len(seen) >= seen.allowed:
            raise KeyboardInterrupt
        seen.append(step)
        run._stride = 5
        return advance(run, block, state, step)

    seen = Calls()
    monkeypatch.setattr(runner.Run, "_advance", advance)
    monkeypatch.setattr(checkpoints, "SAVE_SECONDS", 0)
    return seen


def interrupted(calls, allowed, **options):
    calls.allowed = allowed
    with pytest.raises(KeyboardInterrupt):
        study(**options)
    calls.allowed = np.inf
    calls.clear()


@pytest.mark.parametrize(
    "options",
    [
        {"policies": {"TS": THOMPSON, ("Exp", 3): bb.Exp3()}, "log": True},
        {
            "environment": bb.envs.Delayed(WORLD, 4),
            "batch": 2,
            "replicates": 1,
            "stop": bb.StopRule(),
        },
        pytest.param({"policies": bb.Thompson(BETA, "smc")}, marks=pytest.mark.slow),
        pytest.param(
            {"policies": bb.Players(THOMPSON), "environment": bb.envs.Queues([0.4], [0.3, 0.5])},
            marks=pytest.mark.slow,
        ),
    ],
)
@pytest.mark.extended
def test_a_resumed_study_is_the_unbroken_one(options, calls, tmp_path):
    whole, needed = study(**options), len(calls)
    calls.clear()
    interrupted(calls, needed // 2 + 1, checkpoint=tmp_path, **options)
    for played in (needed - needed // 2 - 1, 0):
        resumed = study(checkpoint=tmp_path, **options)
        assert len(calls) <= played
        calls.clear()
        for part in ("metrics", "pulls", "diagnostics"):
            assert getattr(resumed, part).identical(getattr(whole, part))
        if "log" in options:
            pd.testing.assert_frame_equal(resumed.log(("Exp", 3), 5), whole.log(("Exp", 3), 5))
    assert not [*tmp_path.glob("*paused*")]


@pytest.mark.extended
def test_other_blocks_and_other_builds_keep_what_is_finished(calls, tmp_path, monkeypatch):
    interrupted(calls, 15, checkpoint=tmp_path)
    study(checkpoint=tmp_path, workers=1)
    monkeypatch.setattr(checkpoints, "build", lambda: "a later build")
    calls.clear()
    resumed = study(checkpoint=tmp_path)
    assert not calls
    assert resumed.pulls.identical(study().pulls)
    with pytest.raises(ValueError, match="model's site 'rate' differs"):
        study(bb.Thompson(bb.models.BetaBernoulli(2)), checkpoint=tmp_path)


def test_another_study_is_refused(tmp_path):
    def fixed(arm):
        class Fixed(bb.Policy):
            def act(self, key, context, space):
                return bb.Decision(np.int32(arm))

        return Fixed()

    study(fixed(0), checkpoint=tmp_path)
    for change, message in [
        ({"seed": 1}, "seed was 0, and is now 1"),
        ({"rounds": 61}, "rounds was 60"),
        ({"environment": bb.envs.Bernoulli([0.7, 0.6, 0.4])}, "environment.means differs"),
        ({"policies": fixed(1)}, "the code of policy 'Fixed' or its environment differs"),
    ]:
        with pytest.raises(ValueError, match=message):
            study(**{"policies": fixed(0)} | change, checkpoint=tmp_path)


@pytest.mark.extended
def test_other_actions_are_noticed_in_any_build(tmp_path, monkeypatch):
    def pull(space, folder):
        study(bb.Uniform(), bb.envs.Bernoulli([0.5] * 3, space=space), checkpoint=tmp_path / folder)

    pull(bb.spaces.Partition([[0], [1, 2]]), "groups")
    pull(bb.spaces.Oracle(lambda w: w.argmax(), 1, in_python=True), "oracle")
    monkeypatch.setattr(checkpoints, "build", lambda: "a later build")
    with pytest.raises(ValueError, match="definition differs"):
        pull(bb.spaces.Partition([[0, 1], [2]]), "groups")
    with pytest.raises(ValueError, match="definition differs"):
        pull(bb.spaces.Oracle(lambda w: w[:2].argmax(), 1, in_python=True), "oracle")


@pytest.mark.extended
def test_a_new_process_knows_the_study(tmp_path, calls):
    script = (
        "import sys, bayesbandit as bb; bb.simulate(bb.Thompson(bb.models.BetaBernoulli()), "
        "bb.envs.Bernoulli([0.7, 0.6, 0.5]), rounds=60, replicates=6, seed=0, "
        "checkpoint=sys.argv[1])"
    )
    subprocess.run([sys.executable, "-c", script, tmp_path], check=True)
    assert study(checkpoint=tmp_path).pulls.sum() == 360
    assert not calls


def test_format_1_opens(tmp_path):
    about = {"format": 1, "study": {"seed": [0.0], "rounds": [2.0], "policies['UCB']": "UCB"}}
    (tmp_path / "study.json").write_text(json.dumps(about))
    arrays = {"pulls": [[1, 1, 0]], "metrics/regret": [[0, 0.1]], "metrics/best": [[1.0, 1]]}
    np.savez(tmp_path / "0-0-1.done.npz", **arrays)
    summary = study(bb.UCB(), rounds=2, replicates=1, checkpoint=tmp_path).summary()
    assert summary.loc["UCB", ["regret", "best_share"]].tolist() == [0.1, 0.5]


def test_the_first_stopping_rule_loads_but_is_never_extended(tmp_path):
    stored = {"rounds": [60.0], "replicates": [4.0], "stop": "StopRule", "stop.level": [0.95]}
    about = json.dumps({"format": 1, "study": stored})
    (tmp_path / "study.json").write_text(about)
    arrays = {"pulls": [[30, 30, 0]] * 2, "metrics/regret": [[3.0]] * 2}
    found = {"winner": [0.0, -1], "stop_round": [20.0, 60], "winner_lead": [0.1, -0.2]}
    arrays |= {f"diagnostics/{name}": values for name, values in found.items()}
    np.savez(tmp_path / "0-0-2.done.npz", **arrays)

    def load(replicates=4, **rule):
        options = {"replicates": replicates, "record": 1, "checkpoint": tmp_path}
        return study(bb.Uniform(), stop=bb.StopRule(**rule), **options).stopping().iloc[0]

    with pytest.raises(ValueError, match=r"must not be mixed.*replicates=2"):
        load()
    assert load(2)[["power", "mean_round"]].tolist() == [0.5, 40]
    with pytest.raises(ValueError, match=r"stop\.control was"):
        load(2, control=0)
    np.savez(tmp_path / "0-2-4.done.npz", **arrays)
    assert "rule of 0.1.0" in load().method
    assert (tmp_path / "study.json").read_text() == about
    assert len([*tmp_path.iterdir()]) == 3


@pytest.mark.extended
def test_bad_folders(tmp_path):
    study(checkpoint=tmp_path / "study")
    with pytest.raises(bb.StorageError, match="holds other files"):
        study(checkpoint=tmp_path)
    with pytest.raises(bb.StorageError, match="could not be used"):
        study(checkpoint=tmp_path / "study" / "study.json")
    block = next(tmp_path.glob("*/*.npz"))
    block.write_bytes(block.read_bytes()[:100])
    with pytest.raises(bb.StorageError, match=r"is damaged\. Delete it"):
        study(checkpoint=block.parent)
    (block.parent / "study.json").write_text('{"format": 2}')
    with pytest.raises(bb.StorageError, match="newer format"):
        study(checkpoint=block.parent)
