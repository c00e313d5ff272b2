"""Models in the idioms of NumPyro's documentation, each with three arms."""

from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from numpyro import deterministic, plate, sample
from numpyro.contrib.module import random_eqx_module
from numpyro.distributions import constraints, transforms

IDIOMS = {}


class Idiom(NamedTuple):
    """`plain` is the same model as NUTS can fit it, and `world` one that can draw its rewards."""

    function: Any
    plain: Any
    world: Any
    argument: str


def idiom(plain=None, world=None, argument="reward"):
    def register(function):
        IDIOMS[function.__name__] = Idiom(function, plain or function, world or function, argument)
        return function

    return register


def means(sd=1.0):
    return sample("mu", dist.Normal(0, sd).expand([3]))


def worth(values):
    return deterministic("expected_reward", values)


@idiom(argument="y")
def another_name(arm, y=None):
    sample("obs", dist.Normal(worth(means()[arm]), sample("sd", dist.HalfNormal(1))), obs=y)


def lognormal(arm, reward=None):
    revenue = dist.LogNormal(6 + means()[arm], sample("sd", dist.HalfNormal(0.5)))
    worth(revenue.mean)
    sample("reward", revenue, obs=reward)


@idiom(lognormal)
def logarithm(arm, reward=None):
    logs = dist.Normal(6 + means()[arm], sample("sd", dist.HalfNormal(0.5)))
    sample("reward", logs, obs=jnp.log(reward))


def unscaled(arm, reward=None):
    sample("reward", dist.StudentT(5, worth(500 + 40 * means()[arm]), 40), obs=reward)


@idiom(unscaled)
def standardised(arm, reward=None):
    sample("z", dist.StudentT(5, means()[arm]), obs=(reward - 500) / 40)


def logit_normal(arm, reward=None):
    logits = means()[arm]
    nodes, weights = np.polynomial.hermite_e.hermegauss(40)
    worth(jax.nn.sigmoid(logits[:, None] + 0.8 * nodes) @ weights / weights.sum())
    sample("reward", dist.Normal(logits, 0.8), obs=jax.scipy.special.logit(reward))


@idiom(logit_normal)
def transformed_distribution(arm, reward=None):
    normal = dist.Normal(means()[arm], 0.8)
    sample(
        "reward", dist.TransformedDistribution(normal, transforms.SigmoidTransform()), obs=reward
    )


def summed_mixture(arm, reward=None):
    share, mu = sample("share", dist.Beta(2, 4).expand([3]))[arm], means()[arm]
    parts = dist.Normal(jnp.stack([mu, mu + 5], -1), 1)
    worth(mu + 5 * share)
    choice = dist.Categorical(jnp.stack([1 - share, share], -1))
    sample("reward", dist.MixtureSameFamily(choice, parts), obs=reward)


@idiom(summed_mixture)
def enumerated_mixture(arm, reward=None):
    share, mu = sample("share", dist.Beta(2, 4).expand([3])), means()
    with plate("rows", len(arm)):
        is_keen = sample("keen", dist.Bernoulli(share[arm]), infer={"enumerate": "parallel"})
        sample("reward", dist.Normal(mu[arm] + 5 * is_keen, 1), obs=reward)


@idiom()
def effect_for_each_row(arm, reward=None):
    mu, sd = 2 + means()[arm], sample("sd", dist.LogNormal(-0.5, 0.3))
    with plate("rows", len(arm)):
        effect = sample("effect", dist.Normal(0, 1))
        worth(jnp.exp(mu + sd**2 / 2))
        sample("reward", dist.Poisson(jnp.exp(mu + sd * effect)), obs=reward)


@idiom()
def spike_and_slab(arm, reward=None):
    is_real = sample("real", dist.Bernoulli(sample("share", dist.Beta(2, 2))).expand([3]))
    sample("reward", dist.Normal(worth((is_real * means(0.5))[arm]), 1), obs=reward)


@idiom()
def change_point(arm, day, reward=None):
    when = sample("when", dist.DiscreteUniform(1, 9))
    rate = jnp.exp(1 + means(0.5)[arm] + sample("jump", dist.Normal(0, 0.5)) * (day >= when))
    sample("reward", dist.Poisson(worth(rate)), obs=reward)


@idiom()
def multivariate_normal(arm, reward=None):
    mu, root = sample("mu", dist.Normal().expand([3, 2])), sample("root", dist.LKJCholesky(2, 2.0))
    worth(mu[arm] @ jnp.array([1, -0.5]))
    sample("reward", dist.MultivariateNormal(mu[arm], scale_tril=root), obs=reward)


@idiom(argument="votes")
def dirichlet_multinomial(arm, votes=None):
    alpha = sample("alpha", dist.LogNormal(1, 0.5).expand([3, 4]))[arm]
    worth(alpha @ jnp.arange(4.0) / alpha.sum(-1))
    sample("obs", dist.DirichletMultinomial(alpha, 10), obs=votes)


@idiom()
def right_censored(arm, day, reward=None):
    times = dist.Weibull(5 * jnp.exp(means(0.5))[arm], sample("shape", dist.LogNormal(0, 0.3)))
    worth(times.mean)
    sample("reward", dist.RightCensoredDistribution(times, reward >= 10.0 - day), obs=reward)


@idiom()
def tobit(arm, reward=None):
    wish = dist.Normal(worth(means()[arm]), 1)
    sample("reward", dist.LeftCensoredDistribution(wish, reward == 0), obs=reward)


@idiom(world=unscaled)
def flat_prior(arm, reward=None):
    mu = sample("mu", dist.ImproperUniform(constraints.real, (), (3,)))
    sd = sample("sd", dist.ImproperUniform(constraints.positive, (), ()))
    sample("reward", dist.Normal(worth(mu[arm]), sd), obs=reward)


def flat_noise(arm, reward=None):
    sd = sample("sd", dist.ImproperUniform(constraints.positive, (), ()))
    sample("reward", dist.Normal(worth(500 + 40 * means()[arm]), sd), obs=reward)


@idiom(flat_noise, unscaled)
def param(arm, reward=None):
    sd = numpyro.param("sd", 1.0, constraint=constraints.positive)
    sample("reward", dist.Normal(500 + 40 * means()[arm], sd), obs=reward)


NETWORK = eqx.nn.MLP(4, "scalar", 3, 1, jnp.tanh, key=jax.random.key(0))


@idiom()
def equinox_network(arm, day, reward=None):
    network = random_eqx_module("net", NETWORK, dist.Normal(0, 0.5))
    inputs = jnp.column_stack([jax.nn.one_hot(arm, 3), day / 10])
    sample("reward", dist.Normal(worth(jax.vmap(network)(inputs)), 1), obs=reward)


@idiom()
def random_walk(arm, reward=None):
    walk = sample("walk", dist.GaussianRandomWalk(sample("scale", dist.HalfNormal(1)), 3))
    sample("reward", dist.Bernoulli(worth(jax.nn.sigmoid(walk)[arm])), obs=reward)


@idiom(world=unscaled)
def vague_prior(arm, reward=None):
    noise = sample("precision", dist.Gamma(0.001, 0.001)) ** -0.5
    sample("reward", dist.Normal(worth(means(1000.0)[arm]), noise), obs=reward)
