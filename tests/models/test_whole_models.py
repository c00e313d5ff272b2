"""Every part of a model is honoured, or named in an error."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
import xarray as xr
from numpyro import handlers, sample
from numpyro.contrib.control_flow import scan
from numpyro.infer.reparam import LocScaleReparam

import bayesbandit as bb


def means():
    return sample("mu", dist.Normal(0, 1).expand([3]))


def normal(mean_of=means, sd_of=lambda: 1.0):
    def model(arm, reward=None):
        sample("reward", dist.Normal(mean_of()[arm], sd_of()), obs=reward)

    return model


def subsampled():
    with numpyro.plate("arms", 9, subsample_size=3):
        return sample("mu", dist.Normal(0, 1))


def walk():
    return scan(lambda at, _: (sample("mu", dist.Normal(at, 1)),) * 2, 0.0, None, length=3)[1]


def counted():
    return numpyro.primitives.mutable("calls", {"sd": 1.0})["sd"]


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (normal(sd_of=lambda: numpyro.param("net", {"sd": 1.0})["sd"]), "'net' .* numpyro.param"),
        (normal(lambda: means() + jax.random.normal(numpyro.prng_key())), "prng_key"),
        (normal(sd_of=counted), "'calls' .* mutable"),
        (normal(subsampled), "'arms' .* subsamples"),
        (normal(walk), "scan or cond"),
        (normal(handlers.substitute(means, {"mu": jnp.ones(3)})), "'mu' .* from a handler"),
    ],
    ids=["param", "prng_key", "mutable", "subsample", "scan", "substitute"],
)
def test_what_would_be_left_out_is_refused(model, message):
    with pytest.raises(bb.ModelError, match=message):
        bb.Model(model, 3)


def test_what_changes_nothing_is_accepted():
    def unused():
        numpyro.param("spare", 1.0), numpyro.prng_key()
        return means()

    for mean_of in (unused, handlers.reparam(means, {"mu": LocScaleReparam()})):
        assert bb.Model(normal(mean_of), 3).labels == (0, 1, 2)


@pytest.mark.extended
def test_a_scaled_prior_is_the_prior():
    posterior = bb.Model(normal(handlers.scale(means, 4.0)), 3).fit([0], [2.0])
    table = posterior.summary()
    np.testing.assert_allclose(table["mean"], [0.4, 0, 0], atol=0.06)
    np.testing.assert_allclose(table.sd, [5**-0.5, 0.5, 0.5], rtol=0.1)


def censored(arm, reward=None):
    rate = sample("rate", dist.Gamma(2, 2).expand([3]))
    is_cut = arm == 1
    numpyro.deterministic("expected_reward", 1 / rate[arm])
    sample(
        "reward", dist.RightCensoredDistribution(dist.Exponential(rate[arm]), is_cut), obs=reward
    )


def two_faced(arm, reward=None):
    sample("reward", dist.Normal(means()[arm], 1 if reward is None else 2), obs=reward)


def tempered(arm, reward=None):
    mean = means()[arm]
    with handlers.scale(scale=0.5):
        sample("reward", dist.Normal(mean, 1), obs=reward)


def penalised(arm, reward=None):
    mean = means()[arm]
    numpyro.factor("penalty", -((sample("reward", dist.Normal(mean, 1), obs=reward) - mean) ** 2))


@pytest.mark.parametrize("model", [censored, two_faced, tempered, penalised])
def test_a_world_must_draw_from_the_density_that_is_fitted(model):
    with pytest.raises(bb.ModelError, match="cannot serve as an environment"):
        bb.Model(model, 3).environment()


@pytest.mark.parametrize("validates", [True, False])
@pytest.mark.extended
def test_a_bound_holds_without_numpyros_validation(validates):
    def model(arm, reward=None):
        top = sample("top", dist.LogNormal(0, 1).expand([1]))
        sample("reward", dist.Uniform(0, top[arm], validate_args=validates or None), obs=reward)

    with numpyro.validation_enabled(validates):
        table = bb.Model(model, 1).fit([0] * 20, np.linspace(0.1, 1.99, 20)).summary()
    top = np.linspace(1.99, 5, 10**5)
    exact = np.average(top, weights=top**-21 * np.exp(-(np.log(top) ** 2) / 2))
    assert 2 * table["mean"][0] == pytest.approx(exact, abs=0.02)


@pytest.mark.extended
def test_an_index_that_says_what_to_do_past_the_end():
    def model(arm, reward=None, mode="clip"):
        mean = jnp.take(means(), arm, mode=mode, fill_value=0 if mode == "fill" else None)
        sample("reward", dist.Normal(mean, 1), obs=reward)

    clipped = bb.Model(model, 5).fit([4], [2.0]).summary()
    np.testing.assert_allclose(clipped["mean"], [0, 0, 1, 1, 1])
    assert bb.Model(model, 5, {"mode": "fill"}).fit([4], [2.0]).summary()["mean"][4] == 0
    with pytest.raises(bb.ModelError, match="past the end"):
        bb.Model(model, 5, {"mode": None})


def test_scoped_sites_and_mixed_labels_are_exported_and_saved(tmp_path):
    model = bb.Model(normal(handlers.scope(means, "prior")), ["control", 10, 20])
    posterior = model.fit([10], [2.0]).to_arviz()["posterior"]
    draws = posterior if isinstance(posterior, xr.Dataset) else posterior.to_dataset()
    draws.to_netcdf(tmp_path / "draws.nc")
    saved = xr.load_dataset(tmp_path / "draws.nc")
    assert saved["prior.mu"].sel(arm="10").mean() == pytest.approx(1, abs=0.05)
    assert saved.sizes["chain"] == 1
