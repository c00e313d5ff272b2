import signal
import subprocess
import sys
import threading
import time
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
import pytest
from scipy import stats

import bayesbandit as bb
from bayesbandit.simulation import sizing

THOMPSON = bb.Thompson(bb.models.BetaBernoulli())
THREE = bb.envs.Bernoulli([0.7, 0.6, 0.5])


def study(policies=THOMPSON, environment=THREE, **options):
    return bb.simulate(
        policies, environment, **{"rounds": 60, "replicates": 6, "seed": 0} | options
    )


class Scored(bb.Policy):
    scores: Any

    def act(self, key, context, space):
        return bb.Decision(space.best(key, jnp.where(context.round < 4, 0, self.scores)))


class Fixed(bb.Policy):
    arm: Any

    def act(self, key, context, space):
        return bb.Decision(self.arm)


class Tiring(bb.Environment):
    """Each pull of an arm lowers its mean by `wear`."""

    means: Any
    wear: float = 1.0

    def problem(self):
        return bb.Problem((0, 1), bb.spaces.TopK(1).prepare(2))

    def step(self, key, context, decision):
        rows = bb.Rows.answering(context, decision, self.means[decision.arm] * 1.0)
        worn = self.replace(means=self.means - self.wear * (jnp.arange(2) == decision.arm[0]))
        return worn, rows, bb.envs.regret_metrics(self.means, decision.arm)


@pytest.mark.parametrize("batch", [1, 7])
@pytest.mark.extended
def test_a_replicate_depends_only_on_the_seed(batch):
    model = bb.models.BetaBernoulli(arms=3)
    whole = study({"TS": THOMPSON, "UCB": bb.UCB()}, model, replicates=70, batch=batch)
    for replicates, workers in [(1, 1), (5, 1), (40, 3)]:
        part = study({"TS": THOMPSON}, model, replicates=replicates, workers=workers, batch=batch)
        assert (part.pulls.values[0] == whole.pulls.values[0, :replicates]).all()
        np.testing.assert_allclose(part.regret[0], whole.regret[0, :replicates], rtol=1e-5)
    assert (
        not study({"TS": THOMPSON}, model, replicates=70, batch=batch, seed=2**40)
        .pulls[0]
        .equals(whole.pulls[0])
    )


@pytest.mark.extended
def test_many_arms_are_counted_and_ranked_alike_in_any_block():
    world = bb.envs.Gaussian(np.linspace(0, 30, 300), sd=0.1)
    alone, many = (study(bb.UCB(), world, rounds=400, replicates=n, log=True) for n in (1, 40))
    pd.testing.assert_frame_equal(alone.log(), many.log(), atol=1e-5)
    arms = many.log(replicate=39).arm
    assert sorted(arms[:300]) == list(range(300))
    assert arms[300:].min() > 270
    assert many.pulls[0, 39].values.tolist() == np.bincount(arms).tolist()


def test_a_longer_run_extends_a_shorter_one():
    short, long = study(rounds=30, log=True), study(rounds=300, log=True, record=[30])
    pd.testing.assert_frame_equal(short.log(replicate=3), long.log(replicate=3)[:30])
    assert long.regret["round"].values.tolist() == [30, 300]
    np.testing.assert_array_equal(
        study(rounds=300, record=300).regret.sel(round=[30, 300]), long.regret
    )


def test_policies_meet_the_same_noise():
    environment = bb.envs.Gaussian([0, 5], sd=[1, 2])
    result = study({"a": Fixed(0), "b": Fixed(1)}, environment, log=True, rounds=2000)
    noise = result.log("a").reward
    np.testing.assert_allclose(result.log("b").reward, 5 + 2 * noise, atol=1e-5)
    assert stats.kstest(noise, "norm").pvalue > 1e-4
    assert abs(np.corrcoef(noise, result.log("a", 1).reward)[0, 1]) < 4 / np.sqrt(2000)


@pytest.mark.parametrize(("batch", "slots"), [(1, 1), (25, 1), (7, 2)])
def test_log_agrees_with_the_totals(batch, slots):
    means = {"a": 0.7, "b": 0.6, 3: 0.5}
    environment = bb.envs.Bernoulli(means, space=bb.spaces.TopK(slots))
    result = study(bb.EpsilonGreedy(0.5), environment, batch=batch, log=True)
    log = result.log(replicate=5)
    assert log.batch.tolist() == (np.arange(60).repeat(slots) // batch).tolist()
    assert log.arm.value_counts()[list(means)].tolist() == result.pulls.values[0, 5].tolist()
    gaps = [0.7, 1.3][slots - 1] - log.arm.map(means).to_numpy(float).reshape(60, slots).sum(1)
    rounds = result.regret["round"].values
    np.testing.assert_allclose(result.regret[0, 5], gaps.cumsum()[rounds - 1], atol=1e-5)
    np.testing.assert_allclose(result.best_share[0, 5], (gaps < 1e-9).cumsum()[rounds - 1] / rounds)
    if slots == 1:
        assert log.propensity.tolist() == [row[f"p_{row.arm}"] for _, row in log.iterrows()]


@pytest.mark.extended
def test_each_round_of_a_batch_gets_its_own_draw(monkeypatch):
    whole = study(rounds=900, batch=900, replicates=2)
    assert abs(whole.pulls - 300).max() < 4.5 * np.sqrt(200)
    monkeypatch.setattr(sizing, "_PIECE_CELLS", 200)
    assert study(rounds=900, batch=900, replicates=2).pulls.equals(whole.pulls)


@pytest.mark.parametrize("batch", [1, 4])
def test_an_environment_can_keep_state(batch):
    result = study(Fixed(0), Tiring(np.array([3, 0]), 0.5), rounds=10, batch=batch, log=True)
    assert result.log().reward.tolist() == (3 - 0.5 * np.arange(10)).tolist()
    assert result.summary().regret.item() == 0.5 + 1 + 1.5


def test_instances_by_replicate():
    means = np.array([[1, 0], [0, 1], [0.5, 0.25]])
    given = bb.models.BetaBernoulli(arms=2).environment({"rate": means})
    for environment in (bb.envs.Bernoulli(means), given):
        assert study(Fixed(1), environment, replicates=3).regret[0, :, -1].values.tolist() == [
            60,
            0,
            15,
        ]


@pytest.mark.parametrize(
    ("model", "truth", "distribution"),
    [
        (bb.models.GammaPoisson(arms=1), {"rate": [20]}, stats.poisson(20)),
        (bb.models.GammaExponential(arms=1), {"rate": [4]}, stats.expon(scale=0.25)),
        (bb.models.NormalInverseGamma(arms=1), {"mu": [1], "variance": [4]}, stats.norm(1, 2)),
        (
            bb.models.DirichletCategorical([1, 5], arms=1),
            {"probs": [[0.8, 0.2]]},
            stats.rv_discrete(values=([1, 5], [0.8, 0.2])),
        ),
    ],
)
@pytest.mark.extended
def test_model_environments_draw_from_the_likelihood(model, truth, distribution):
    result = study(
        bb.Thompson(model),
        model.environment(truth),
        rounds=20_000,
        batch=500,
        replicates=1,
        log=True,
    )
    points = distribution.ppf([0.1, 0.5, 0.9])
    seen, expected = (
        (result.log().reward.to_numpy()[:, None] <= points).mean(0),
        distribution.cdf(points),
    )
    assert (abs(seen - expected) <= 4 * np.sqrt(expected * (1 - expected) / 20_000)).all()


@pytest.mark.extended
def test_sweeps_compile_nothing(compilations):
    def sweep(x):
        model = bb.models.BetaBernoulli(x, 2 * x)
        policies = {
            0: bb.Thompson(model),
            1: bb.EpsilonGreedy(x / 10),
            2: bb.UCB(x),
            3: bb.ExploreThenCommit(int(x + 1)),
        }
        study(policies, bb.envs.Bernoulli([x / 10, 0.2, 0.3]), rounds=int(100 * x), seed=int(x))

    with compilations() as first:
        jax.clear_caches()
        sweep(1)
    with compilations() as later:
        sweep(0.5)
        sweep(7.0)
    assert first
    assert not later


def test_global_settings_are_left_alone():
    assert study(environment=bb.envs.Gaussian([1e6, 0]), policies=bb.UCB()).precision == "float64"
    assert jnp.zeros(1).dtype == np.float32


def test_progress_bar(capsys):
    study(progress=False)
    assert not capsys.readouterr().err
    study(progress=True)
    assert "100%" in capsys.readouterr().err


@pytest.mark.extended
def test_interrupt_stops_the_workers():
    """The run would take days, so the test ends only if the interrupt reaches the threads."""
    study(replicates=2000)
    threading.Timer(
        0.5, signal.pthread_kill, (threading.main_thread().ident, signal.SIGINT)
    ).start()
    with pytest.raises(KeyboardInterrupt):
        study(replicates=2000, rounds=2**24, progress=False)
    deadline = time.monotonic() + 60
    while any(thread.name.startswith("bayesbandit") for thread in threading.enumerate()):
        assert time.monotonic() < deadline
        time.sleep(0.05)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"rounds": 0}, "rounds must be a whole number of at least 1"),
        ({"rounds": 10**10}, "rounds must be at most"),
        ({"replicates": 1.5}, "replicates must be a whole number"),
        ({"batch": np.nan}, "batch must be a whole number"),
        ({"seed": None}, "seed must be a whole number"),
        ({"record": [5], "batch": 2}, "multiples of batch=2"),
        ({"precision": "half"}, "precision must be"),
        ({"policies": {}}, "policies is empty"),
        ({"policies": {"u": bb.UCB}}, r"policies\['u'\] must be a policy"),
        ({"environment": [0.1, 0.2]}, "environment must be"),
        (
            {"environment": bb.envs.Gaussian([0, 1])},
            "rewards that are 0 or 1.*can be finite numbers",
        ),
        ({"environment": bb.envs.Bernoulli(np.zeros((5, 2)))}, "Pass replicates=5"),
        (
            {"policies": bb.Thompson(bb.models.BetaBernoulli(arms=2))},
            "has 2 arms, but the environment has 3",
        ),
        ({"replicates": 10**9}, "Lower replicates or record"),
        ({"rounds": 10**8, "replicates": 10**4, "log": True}, "Pass log=False"),
        ({"policies": Scored("high")}, r"Scored.scores is 'high'.*static=True"),
        ({"policies": Fixed(0.5)}, "must choose 1 integer arm"),
    ],
)
def test_bad_input(options, message):
    with pytest.raises((ValueError, TypeError, MemoryError), match=message):
        study(**options)


def test_labels_in_another_order_are_refused():
    with pytest.raises(ValueError, match="same labels in the same order"):
        study(
            bb.Thompson(bb.models.BetaBernoulli(arms=["a", "b"])),
            bb.envs.Bernoulli({"b": 0, "a": 1}),
        )


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: bb.envs.Bernoulli([0.5, 1.2]), r"means\[1\] is 1.2"),
        (lambda: bb.envs.Gaussian([[0, 1], [np.nan, 0]]), r"means\[1, 0\] is nan"),
        (lambda: bb.envs.Bernoulli([]), "at least one arm"),
        (lambda: bb.envs.Bernoulli([[0.1], [0.1, 0.2]]), "rectangular"),
        (lambda: bb.envs.Gaussian([0, 1], sd=-1), "sd must be at least 0"),
        (lambda: bb.envs.Gaussian([0, 1], sd=[1, 1, 1]), "one for each arm"),
    ],
)
def test_bad_environments(build, message):
    with pytest.raises((ValueError, TypeError), match=message):
        build()


@pytest.mark.parametrize("batch", [1, 10])
@pytest.mark.parametrize("scores", [[0, np.nan, 1], [-np.inf] * 3])
def test_a_score_that_cannot_be_ranked_stops_the_run(scores, batch):
    with pytest.raises(bb.SimulationError, match="'Scored' chose no valid arm in round 5"):
        study(Scored(np.array(scores)), batch=batch)


def test_other_faults_stop_the_run():
    with pytest.raises(bb.SimulationError, match="outside 0 to 2"):
        study(Fixed(3))
    with pytest.raises(bb.SimulationError, match="reward that is not finite in round 1"):
        study(Fixed(0), Tiring(np.array([np.inf, 0])))


def test_state_that_changes_shape_is_named():
    class Growing(Fixed):
        def update(self, key, rows):
            return self.replace(arm=jnp.zeros(2, int))

    with pytest.raises(TypeError, match=r"Growing.update changes the shape of \.arm"):
        study(Growing(0))


@pytest.mark.extended
def test_command_line(tmp_path):
    command = [
        sys.executable,
        "-W",
        "error",
        "-m",
        "bayesbandit",
        "--rounds",
        "50",
        "--replicates",
        "8",
    ]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=True)
    assert "Thompson" in done.stdout
    assert (tmp_path / "regret.png").read_bytes().startswith(b"\x89PNG")


def test_integer_labels_in_another_order_are_refused():
    with pytest.raises(ValueError, match="same labels in the same order"):
        study(bb.Thompson(bb.models.BetaBernoulli(arms=[1, 0])), bb.envs.Bernoulli([0, 1]))


@pytest.mark.extended
def test_estimated_marginals_favour_no_arm():
    def revalued(arm, reward=None):
        rate = numpyro.sample("rate", dist.Beta(1, 1).expand([3]))[arm]
        numpyro.deterministic("expected_reward", rate)
        numpyro.sample("reward", dist.Bernoulli(rate), obs=reward)

    pulls = study(bb.Greedy(bb.Model(revalued, 3)), rounds=1, replicates=900).pulls
    assert abs(pulls.sum("replicate") - 300).max() < 4.5 * np.sqrt(200)
