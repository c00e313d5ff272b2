"""The default engine against long runs of NumPyro's NUTS."""

import warnings

import jax
import numpy as np
import pytest

import bayesbandit as bb
from bayesbandit.backend import lanes
from bayesbandit.inference import automatic
from tests import zoo


def assert_close(posterior, data, reference):
    mean, sd = zoo.errors(posterior, data, reference)
    print(f"mean off by {mean:.3f} sd; sd off by {sd:.1%}")
    assert mean < 0.2
    assert sd < 0.2


@pytest.mark.extended
@pytest.mark.parametrize("name", ["centred logit-normal", "hurdle-lognormal", "dose-response"])
def test_a_sample_of_the_models(name):
    model, data, reference = zoo.prepared(name, False)
    assert_close(model.fit(*data.rows(slice(None))), data, reference)


@pytest.mark.parametrize("name", zoo.CASES)
@pytest.mark.slow
def test_models(name):
    for far in (False, True):
        model, data, reference = zoo.prepared(name, far)
        assert_close(model.fit(*data.rows(slice(None))), data, reference)
        # The first few rows can leave a posterior with several modes, which is reported.
        with warnings.catch_warnings(action="ignore", category=bb.FitWarning):
            posterior = zoo.one_by_one(model, data)
        assert_close(posterior, data, reference)
    jax.clear_caches()


@pytest.mark.parametrize("name", zoo.CASES)
@pytest.mark.slow
def test_models_by_chains(name, monkeypatch):
    monkeypatch.setattr(automatic, "_MANY_LATENTS", 0)
    for far in (False, True):
        model, data, reference = zoo.prepared(name, far)
        posterior = model.fit(*data.rows(slice(None)))
        assert posterior.engine.startswith("HMC")
        assert_close(posterior, data, reference)


@pytest.mark.slow
def test_batting(data):
    case, rows = zoo.batting(data)
    model, reference = bb.Model(case.function, case.arms), zoo.long_nuts(case, rows)
    assert_close(model.fit(rows.arm, rows.reward), rows, reference)

    # There are too many rows for a Python loop, so they are fed one by one in a compiled one.
    def feed(belief, rows):
        def step(belief, row):
            key, arm, reward = row
            return belief.update(key, bb.Rows(arm[None], reward[None], np.ones(1, bool))), None

        return jax.lax.scan(step, belief, rows)[0]

    posterior = model.fit(rows.arm[:1], rows.reward[:1])
    with jax.enable_x64(True):
        keys = jax.random.split(jax.random.key(0), rows.arm.size - 1)
        rest = keys, rows.arm[1:].astype("int32"), rows.reward[1:] * 1.0
        posterior._belief = jax.device_get(lanes.jit(feed)(posterior._belief, rest))
    assert_close(posterior, rows, reference)


@pytest.mark.slow
def test_intervals_cover_truth_drawn_from_the_prior():
    model, covered = zoo.model_of("centred logit-normal"), []
    rng = np.random.default_rng(0)
    for seed in range(400):
        logits = rng.normal(rng.normal(-1, 1), abs(rng.normal(0, 0.5)), 8)
        truth, arm = 1 / (1 + np.exp(-logits)), rng.integers(0, 8, 200)
        table = model.fit(arm, rng.random(200) < truth[arm], seed=seed).summary(level=0.9)
        covered.append((table.lower <= truth) & (truth <= table.upper))
    print(f"coverage {np.mean(covered):.3f}")
    assert 0.87 <= np.mean(covered) <= 0.93


@pytest.mark.parametrize("engine", ["smc", "nuts"])
@pytest.mark.parametrize("family", [bb.models.BetaBernoulli, bb.models.NormalNormal])
@pytest.mark.slow
def test_intervals_cover_during_adaptive_sampling(family, engine):
    class Covering(bb.Thompson):
        """Reports its last 90% intervals."""

        def diagnostics(self):
            arms = self.belief.marginals(bb.Context(0))
            bounds = {"lower": arms.upper(0.95), "upper": arms.upper(0.05)}
            return {f"{name} {k}": values[k] for name, values in bounds.items() for k in range(10)}

    model, rng = family(arms=10), np.random.default_rng(0)
    is_beta = family is bb.models.BetaBernoulli
    truth = rng.random((150, 10)) if is_beta else rng.normal(size=(150, 10))
    world = model.environment({"rate" if is_beta else "mu": truth})
    result = bb.simulate(
        Covering(model, engine), world, rounds=300, replicates=150, seed=0, progress=False
    )
    lower, upper = (
        np.stack([result.diagnostics[f"{end} {k}"][0] for k in range(10)], 1)
        for end in ("lower", "upper")
    )
    coverage = ((lower <= truth) & (truth <= upper)).mean()
    print(f"coverage {coverage:.3f}")
    assert 0.87 <= coverage <= 0.93


@pytest.mark.slow
def test_a_network_learns_under_svi():
    model = bb.Model(zoo.network, 3)
    world = model.environment(context=lambda key: jax.random.normal(key, (2,)))
    policies = {"SVI": bb.Thompson(model, "svi"), "uniform": bb.Uniform()}
    table = bb.simulate(policies, world, rounds=400, replicates=6, seed=0, progress=False).summary()
    print(table)
    assert table.regret["SVI"] < 0.3 * table.regret["uniform"]
