"""Frames change a sampler's coordinates, and never its density."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from numpyro import sample
from scipy import stats

import bayesbandit as bb
from bayesbandit.backend import lanes
from bayesbandit.tracing.coordinates import Frame

pytestmark = pytest.mark.extended
PRIORS = {
    "walk": lambda s: dist.GaussianRandomWalk(s, 4),
    "walks": lambda s: dist.GaussianRandomWalk(s * jnp.array([1.0, 3]), 4),
    "zero sum": lambda s: dist.ZeroSumNormal(s, (4,)),
    "Gumbel": lambda s: dist.Gumbel(1, s).expand([4]),
    "Weibull": lambda s: dist.Weibull(s, 2).expand([4]),
    "inverse Gamma": lambda s: dist.InverseGamma(3, s).expand([4]),
    "multivariate t": lambda s: dist.MultivariateStudentT(4, jnp.zeros(4), s * jnp.tri(4)),
}


def scaled(prior):
    def model(arm, reward=None):
        effect = sample("effect", prior(sample("scale", dist.HalfNormal(1))))
        sample("reward", dist.Normal(effect.ravel()[arm], 1), obs=reward)

    return bb.Model(model, 4)


@pytest.mark.parametrize("name", PRIORS)
def test_a_scale_leaves_no_funnel_and_the_density_is_kept(name, float64):
    coordinates = scaled(PRIORS[name]).bound((0, 1, 2, 3), None).coordinates
    vector, precision, slope = np.random.default_rng(0).uniform(0.2, 1, (3, coordinates.size))

    def measured(coordinates):
        frame, flat = Frame(precision, slope), Frame.non_centred(coordinates.size)
        point = coordinates.at_framed(vector, frame)
        plain = coordinates.at(point.position, frame).framed, coordinates.at(point.position)
        slopes = jax.jacobian(lambda v: coordinates.at_framed(v, frame).position)(vector)
        funnel = jax.grad(lambda v: coordinates.at_framed(v, flat).log_priors[1])(vector)[0]
        change = point.log_priors.sum() - plain[1].log_priors.sum()
        return plain[0], change - jnp.linalg.slogdet(slopes)[1], funnel

    back, *zeros = lanes.jit(measured, effort="none")(coordinates)
    np.testing.assert_allclose(back, vector)
    np.testing.assert_allclose(zeros, 0, atol=1e-9)


@pytest.mark.parametrize("rows", [1, 2000])
def test_a_random_walk_against_quadrature(rows):
    means, scales = np.array([0.1, 0.3, 0.2, 0.6]), np.linspace(1e-4, 5, 3000)
    priors = scales[:, None, None] ** 2 * (np.tri(4) @ np.tri(4).T)
    totals = priors + np.eye(4) / rows
    weights = stats.norm.pdf(scales) * [stats.multivariate_normal.pdf(means, cov=c) for c in totals]
    gains = priors @ np.linalg.inv(totals)
    mean = np.average(gains @ means, axis=0, weights=weights)
    second = (gains @ means) ** 2 + np.diagonal(gains, axis1=1, axis2=2) / rows
    sd = np.sqrt(np.average(second, axis=0, weights=weights) - mean**2)
    table = WALK.fit(range(4), means, weight=rows).summary()
    np.testing.assert_allclose((table["mean"] - mean) / sd, 0, atol=0.1)
    np.testing.assert_allclose(table.sd, sd, rtol=0.1)


WALK = scaled(PRIORS["walk"])
