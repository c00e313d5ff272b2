"""Models in the idioms of NumPyro's documentation, each with three arms."""

from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from numpyro import deterministic, plate, sample
from numpyro.contrib.control_flow import scan
from numpyro.contrib.hsgp.approximation import hsgp_squared_exponential
from numpyro.contrib.module import random_eqx_module, random_flax_module
from numpyro.distributions import constraints, transforms
from numpyro.infer.reparam import TransformReparam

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


@idiom()
def flax_network(arm, day, reward=None):
    linen = pytest.importorskip("flax.linen")
    layers = linen.Sequential([linen.Dense(3), jnp.tanh, linen.Dense(1)])
    network = random_flax_module("net", layers, dist.Normal(0, 0.5), input_shape=(4,))
    inputs = jnp.column_stack([jax.nn.one_hot(arm, 3), day / 10])
    sample("reward", dist.Normal(worth(network(inputs)[:, 0]), 1), obs=reward)


@idiom(argument="y")
def eight_schools(arm, y=None):
    centre, tau = sample("centre", dist.Normal(0, 5)), sample("tau", dist.HalfCauchy(1))
    with plate("schools", 3), numpyro.handlers.reparam(config={"theta": TransformReparam()}):
        shift = transforms.AffineTransform(centre, tau)
        theta = sample("theta", dist.TransformedDistribution(dist.Normal(0.0, 1.0), shift))
    with plate("pupils", len(arm)):
        sample("obs", dist.Normal(worth(theta[arm]), 3), obs=y)


@idiom(argument="rating")
def ordered_cutpoints(arm, rating=None):
    ordered = dist.TransformedDistribution(dist.Normal().expand([3]), transforms.OrderedTransform())
    stars = dist.OrderedLogistic(means()[arm], sample("cutpoints", ordered))
    worth(stars.probs @ jnp.arange(4.0))
    sample("Y", stars, obs=rating)


@idiom()
def zero_inflated(arm, reward=None):
    gate, rate = sample("gate", dist.Beta(2, 4)), jnp.exp(1 + means()[arm])
    worth((1 - gate) * rate)
    sample("reward", dist.ZeroInflatedPoisson(gate, rate), obs=reward)


@idiom(argument="hits")
def partial_pooling(arm, day, hits=None):
    level, kappa = sample("level", dist.Uniform(0, 1)), sample("kappa", dist.Pareto(5, 1.5))
    with plate("players", 3):
        chance = sample("chance", dist.Beta(level * kappa, (1 - level) * kappa))
    sample("obs", dist.Binomial(day + 1, probs=worth(chance[arm])), obs=hits)


@idiom()
def correlated_slopes(arm, day, reward=None):
    scales, root = (
        sample("scales", dist.HalfNormal(1).expand([2])),
        sample("L", dist.LKJCholesky(2)),
    )
    with plate("arms", 3):
        line = sample(
            "line", dist.MultivariateNormal(jnp.zeros(2), scale_tril=scales[:, None] * root)
        )
    sample("reward", dist.Normal(worth(line[arm, 0] + line[arm, 1] * day / 10), 1), obs=reward)


@idiom(argument="Y")
def kernel(arm, Y=None):
    height, length = (
        sample("height", dist.LogNormal(0, 0.5)),
        sample("length", dist.LogNormal(0, 0.5)),
    )
    gaps = jnp.arange(3.0)[:, None] - jnp.arange(3.0)
    covariance = height * jnp.exp(-0.5 * jnp.power(gaps / length, 2.0)) + 1e-3 * jnp.eye(3)
    curve = sample("curve", dist.MultivariateNormal(jnp.zeros(3), covariance_matrix=covariance))
    sample("Y", dist.Normal(worth(curve[arm]), 1), obs=Y)


@idiom()
def hilbert_space(arm, day, reward=None):
    length = sample("length", dist.InverseGamma(6, 3))
    trend = hsgp_squared_exponential(x=day / 5 - 1, alpha=0.5, length=length, ell=2.0, m=6)
    sample("reward", dist.Normal(worth(means()[arm] + trend), 1), obs=reward)


def sticks():
    breaks = sample("breaks", dist.Beta(1, 1).expand([2]))
    weights = jnp.append(breaks, 1) * jnp.append(1, jnp.cumprod(1 - breaks))
    return weights, sample("rates", dist.LogNormal(jnp.array([0.0, 2, 4]), 0.2)), means(0.3)


def summed_sticks(arm, reward=None):
    weights, rates, mu = sticks()
    worth(jnp.exp(mu[arm]) * (weights @ rates))
    parts = dist.Poisson(jnp.exp(mu[arm, None]) * rates)
    sample("reward", dist.MixtureSameFamily(dist.Categorical(weights), parts), obs=reward)


@idiom(summed_sticks)
def stick_breaking(arm, reward=None):
    weights, rates, mu = sticks()
    with plate("data", len(arm)):
        cluster = sample("cluster", dist.Categorical(weights))
        sample("obs", dist.Poisson(jnp.exp(mu[arm]) * rates[cluster]), obs=reward)


def scanned(arm, reward=None):
    def step(before, _):
        return (sample("mu", dist.Normal(memory * before, 1)),) * 2

    memory = sample("memory", dist.Uniform(0, 1))
    sample("reward", dist.Normal(worth(scan(step, 0.0, None, length=3)[1][arm]), 1), obs=reward)


@idiom(scanned)
def autoregression(arm, reward=None):
    """The rewrite that the error for `scanned` asks for."""
    memory = sample("memory", dist.Uniform(0, 1))
    mu = jax.lax.scan(lambda before, noise: (memory * before + noise,) * 2, 0.0, means())[1]
    sample("reward", dist.Normal(mu[arm], 1), obs=reward)


@idiom()
def angles(arm, reward=None):
    heading = sample("heading", dist.VonMises(jnp.zeros(3), 4.0))
    worth(jnp.cos(heading[arm]))
    sample("reward", dist.VonMises(heading[arm], sample("focus", dist.Gamma(4, 1))), obs=reward)
