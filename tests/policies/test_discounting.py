import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest

import bayesbandit as bb

M = bb.models
RNG = np.random.default_rng(0)
ARM, REWARD, X = RNG.integers(2, size=60), RNG.normal(size=60), RNG.normal(size=(60, 2))
REWARD[30:] += 3
WEIGHTS = 0.9 ** np.arange(59, -1, -1)
COUNTS, SUMS = np.bincount(ARM, WEIGHTS), np.bincount(ARM, WEIGHTS * REWARD)


def fed(policy, rewards=REWARD, x=None, step=4):
    live = bb.Experiment(bb.Discounted(policy, 0.9), 2, seed=0)
    for i in range(0, 60, step):
        live.update(
            ARM[i : i + step], rewards[i : i + step], None if x is None else x[i : i + step]
        )
    return live


@pytest.mark.extended
def test_normal_inverse_gamma():
    summary = fed(bb.Thompson(M.NormalInverseGamma(alpha=2))).summary()
    squares = np.bincount(ARM, WEIGHTS * REWARD**2) - SUMS**2 / (1 + COUNTS)
    np.testing.assert_allclose(summary["mean"], SUMS / (1 + COUNTS))
    np.testing.assert_allclose(summary.sd**2, (1 + squares / 2) / (1 + COUNTS / 2) / (1 + COUNTS))


@pytest.mark.extended
def test_linear_gaussian_is_weighted_ridge_regression():
    summary = fed(bb.Thompson(M.LinearGaussian(sd=2, per_arm=False)), x=X).summary(np.eye(2))
    covariance = np.linalg.inv(np.eye(2) / 4 + X.T @ (WEIGHTS[:, None] * X))
    np.testing.assert_allclose(summary["mean"], covariance @ X.T @ (WEIGHTS * REWARD))
    np.testing.assert_allclose(summary.sd**2, np.diag(covariance))


def normal(arm, reward=None):
    numpyro.sample(
        "reward", dist.Normal(numpyro.sample("mu", dist.Normal().expand([2]))[arm]), obs=reward
    )


NORMAL = bb.Model(normal, 2)


@pytest.mark.parametrize(
    ("engine", "step"),
    [
        ("smc", 1),
        ("smc", 15),
        *(pytest.param(e, 4, marks=pytest.mark.slow) for e in ("nuts", "laplace")),
    ],
)
@pytest.mark.extended
def test_engines_forget_as_the_exact_posterior_does(engine, step):
    summary = fed(bb.Thompson(NORMAL, engine), step=step).summary()
    sd = (1 + COUNTS) ** -0.5
    assert (abs(summary["mean"] - SUMS / (1 + COUNTS)) < 0.15 * sd).all()
    np.testing.assert_allclose(summary.sd, sd, rtol=0.1)


@pytest.mark.extended
def test_hypotheses():
    def which(arm, reward=None):
        good = numpyro.sample("good", dist.Categorical(np.array([0.2, 0.8])))
        numpyro.sample("reward", dist.Normal(0.1 * (arm == good), 1), obs=reward)

    odds = 4 * np.exp(np.diff(0.1 * SUMS - 0.005 * COUNTS)[0])
    assert fed(bb.Thompson(bb.Model(which, 2))).summary().prob_best[1] == pytest.approx(
        odds / (1 + odds)
    )


@pytest.mark.extended
def test_age_runs_from_the_choice_however_late_the_reward():
    first, second = (
        bb.Experiment(bb.Discounted(bb.Thompson(M.NormalNormal()), 0.9), 2, seed=0) for _ in "12"
    )
    first.observe(first.choose(60).id, REWARD)
    for id in second.choose(60).id[::-1]:
        second.observe(id, REWARD[id])
    np.testing.assert_allclose(first.summary()["mean"], second.summary()["mean"])


@pytest.mark.extended
def test_totals_are_spread_over_their_rounds():
    live = bb.Experiment(bb.Discounted(bb.Thompson(M.BetaBernoulli()), 0.99), 1, seed=0)
    live.update(0, trials=10**6, successes=10**6)
    assert live.summary()["mean"][0] == pytest.approx(101 / 102)


@pytest.mark.extended
def test_discounting_follows_a_swap():
    thompson = bb.Thompson(M.BetaBernoulli())
    policies = {
        "plain": thompson,
        "TS": bb.Discounted(thompson, 0.99),
        "Exp3": bb.Discounted(bb.Exp3(), 1),
    }
    swap = bb.envs.Drifting(bb.envs.Bernoulli([0.9, 0.5]), to={1000: [0.1, 0.5]})
    regret = bb.simulate(policies, swap, rounds=2000, replicates=64, seed=0).summary().regret
    assert regret["TS"] < regret["plain"] / 3
