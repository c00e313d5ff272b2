"""The reference custom model, and what refitting it with NUTS costs an expert."""

import time

import jax
import numpy as np
import numpyro
import numpyro.distributions as dist
from numpyro.infer.hmc import hmc
from numpyro.infer.util import initialize_model


def robust_hierarchy(arm, reward=None, arms=10):
    """The reference non-conjugate model: ten pooled arms, Student-t noise."""
    centre = numpyro.sample("centre", dist.Normal(0, 1))
    spread = numpyro.sample("spread", dist.HalfNormal(1.0))
    z = numpyro.sample("z", dist.Normal(0, 1).expand([arms]))
    numpyro.sample("reward", dist.StudentT(4.0, centre + spread * z[arm], 1.0), obs=reward)


def nuts_refit_seconds(rounds: int = 1000, warmup: int = 100, probes: int = 20) -> float:
    """Mean seconds per round of a warm-started NUTS refit, compiled once on padded data."""

    def padded(arm, reward, valid):
        latents = numpyro.handlers.block(robust_hierarchy, hide=["reward"])
        with numpyro.handlers.trace() as sites:
            latents(arm, reward)
        centre, spread, z = (sites[name]["value"] for name in ("centre", "spread", "z"))
        noise = dist.StudentT(4.0, centre + spread * z[arm], 1.0)
        numpyro.sample("seen", noise.mask(valid), obs=reward)

    rng = np.random.default_rng(0)
    arm = rng.integers(0, 10, rounds)
    reward = (0.1 * arm + rng.standard_t(4, rounds)).astype("f4")
    data = lambda t: (arm, reward, np.arange(rounds) < t)  # noqa: E731
    info = initialize_model(jax.random.key(0), padded, model_args=data(1), dynamic_args=True)
    start, step = hmc(potential_fn_gen=info.potential_fn, algo="NUTS")

    @jax.jit
    def refit(key, position, args):
        state = start(position, warmup, model_args=args, rng_key=key)
        return jax.lax.fori_loop(0, warmup + 1, lambda _, s: step(s, model_args=args), state).z

    position = jax.block_until_ready(refit(jax.random.key(0), info.param_info.z, data(1)))
    began = time.perf_counter()
    for t in np.linspace(0, rounds, probes + 2, dtype=int)[1:-1]:
        position = jax.block_until_ready(refit(jax.random.key(t), position, data(t)))
    return (time.perf_counter() - began) / probes
