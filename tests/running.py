"""Experiments that the tests run, here and in other processes."""

import numpy as np
import numpyro
import numpyro.distributions as dist

import bayesbandit as bb

ARMS = ["a", "b", "c"]
RATES = {"a": 0.2, "b": 0.4, "c": 0.6, "d": 0.8}
BETA = bb.models.BetaBernoulli()


def clicks(arm, reward=None, arms=3, centre=0.0):
    mu = numpyro.sample("mu", dist.Normal(centre, 1))
    z = numpyro.sample("z", dist.Normal(0, 1).expand([arms]))
    numpyro.sample("reward", dist.Bernoulli(logits=mu + z[arm]), obs=reward)


def beta(arms=ARMS, seed=0, **options):
    return bb.Experiment(bb.Thompson(BETA), arms, seed=seed, **options)


def rewards_of(visits):
    """Rewards that depend only on the id and the arm."""
    coins = np.array([np.random.default_rng(id).random() for id in visits.id])
    return coins < visits.arm.map(RATES).to_numpy()


def play(live, days, size=10):
    """Each day's rewards come the next day, in reverse."""
    for _ in range(days):
        late = live.pending()[::-1]
        live.choose(size)
        live.observe(late.id, rewards_of(late))
    return live


def outcome(live):
    return live.log().drop(columns="time"), live.summary()


def unusual():
    """Every option off its default."""
    model = bb.models.BetaBernoulli({"a": 2, "b": 1, "c": 0.5}, 3)
    return bb.WithPropensities(bb.Discounted(bb.Thompson(model), 0.98), floor=0.5, decay=0.4)


POLICIES = {
    "conjugate": unusual,
    "DATS": lambda: bb.DATS(0.05),
    "SMC": lambda: bb.Thompson(bb.Model(lambda arm, reward=None: clicks(arm, reward), ARMS)),
    "NUTS": lambda: bb.Thompson(bb.Model(clicks, ARMS), bb.NUTS(400, 100, 1)),
    "SVI": lambda: bb.Thompson(bb.Model(clicks, ARMS), "svi"),
}


def named(name, path=None):
    return bb.Experiment(POLICIES[name](), ARMS, seed=7, horizon=500, path=path)
