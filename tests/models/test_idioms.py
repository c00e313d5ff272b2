"""Each idiom in a fit, in ArviZ, in a simulation and live, and against NumPyro's own samplers."""

import inspect
from contextlib import nullcontext
from functools import cache

import jax
import numpy as np
import pandas as pd
import pytest
from numpyro.infer import MCMC, NUTS, DiscreteHMCGibbs, init_to_median

import bayesbandit as bb
from tests.idioms import IDIOMS

ARM, DAYS = np.arange(90) % 3, pd.DataFrame({"day": np.arange(90) // 9})
IN_CI = ("spike_and_slab",)
FITS_ONLY = ("flat_prior", "param")
EACH = [
    pytest.param(name, marks=pytest.mark.extended if name in IN_CI else pytest.mark.slow)
    for name in IDIOMS
]


def features(function):
    return DAYS if "day" in inspect.signature(function).parameters else None


@cache
def prepared(name):
    """The model, its features, and rewards from one truth."""
    function, _, world, _ = IDIOMS[name]
    model, x = bb.Model(function, 3), features(function)
    source = model if world is function else bb.Model(world, 3)
    (drawn,) = source.prior_predictive(ARM, x)["prior_predictive"].data_vars.values()
    return model, x, drawn.to_numpy()[0, 0]


def reference(name):
    """Draws `[S, 3]` of the expected rewards on day 5, by NumPyro alone."""
    (_, function, _, argument), (_, x, reward) = IDIOMS[name], prepared(name)
    rows = {argument: reward} | ({} if x is None else {"day": x.day.to_numpy()})
    with jax.enable_x64(True):
        kernel = NUTS(function, target_accept_prob=0.95, init_strategy=init_to_median)
        if name in ("spike_and_slab", "change_point"):
            kernel = DiscreteHMCGibbs(kernel)
        run = MCMC(kernel, num_warmup=1000, num_samples=8000, progress_bar=False)
        run.run(jax.random.key(0), ARM, **rows)
        return np.asarray(run.get_samples()["expected_reward"])[:, 45:48]


def assert_close(table, draws):
    np.testing.assert_allclose((table["mean"] - draws.mean(0)) / draws.std(0), 0, atol=0.2)
    np.testing.assert_allclose(table.sd, draws.std(0), rtol=0.2)


@pytest.mark.filterwarnings("ignore:Continuous inference poorly handles circular")  # NumPyro's
@pytest.mark.parametrize("name", EACH)
def test_an_idiom(name):
    (model, x, reward), draws = prepared(name), reference(name)
    at, posterior = None if x is None else {"day": 5}, model.fit(ARM, reward, x)
    assert_close(posterior.summary(at), draws)
    data = posterior.to_arviz()
    (observed,), (likelihood,) = (
        data[g].data_vars.values() for g in ("observed_data", "log_likelihood")
    )
    np.testing.assert_equal(observed.to_numpy(), reward)
    assert likelihood.shape[2:] == ARM.shape
    assert np.isfinite(likelihood).all()
    if name in FITS_ONLY:
        with pytest.raises(bb.ModelError, match=r"before there are data.*numpyro.sample"):
            bb.Experiment(bb.Thompson(model), seed=0)
        with pytest.raises(bb.ModelError, match=r"a world draws it.*numpyro.sample"):
            model.environment()
        return

    live = bb.Experiment(bb.Thompson(model), seed=0)
    live.update(ARM, reward, x)
    assert_close(live.summary(at), draws)
    live.observe(live.choose(x=at).id, reward[45])
    assert live.summary(at).n.sum() == 91

    world = bb.Model(IDIOMS[name].world, 3).environment(context=x)
    # After one reward, a vague prior on the noise leaves a funnel hundreds of e-folds deep.
    with pytest.warns(bb.FitWarning) if name == "vague_prior" else nullcontext():
        result = bb.simulate(bb.Thompson(model), world, rounds=200, replicates=8, seed=0)
    lost = result.regret.mean("replicate").squeeze()
    assert lost.isel(round=-1) < 2 * lost.sel(round=100, method="nearest")
