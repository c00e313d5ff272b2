"""Other libraries' samplers, in JAX's default precision. Each returns its draws and its seconds.

Draws are unconstrained, by site, and are None if they did not come in time.
"""

import time
from concurrent.futures import ThreadPoolExecutor

import jax
import numpy as np
import numpyro
import optax
from jax.flatten_util import ravel_pytree
from numpyro import diagnostics, handlers
from numpyro.infer import NUTS
from numpyro.infer.util import initialize_model, unconstrain_fn
from scipy import special, stats

WARMUP, ENOUGH, PATIENCE = 300, 400, 120


def on_counts(job, power=1.0):
    """The job's model, with each distinct row counted by its weight."""
    given = job.reward if isinstance(job.reward, dict) else {"reward": job.reward}
    arguments = given | {"arm": job.arm} | ({} if job.x is None else {"x": job.x})

    def model():
        if job.weight is None and power == 1:
            job.function(**arguments)
            return
        with handlers.block(hide=[*given]), handlers.trace() as sites:
            job.function(**arguments)
        weight = power * (1 if job.weight is None else job.weight)
        numpyro.factor("counted", weight * sites["reward"]["fn"].log_prob(job.reward))

    return model


def until_enough(began, step, states, length, skipped=0):
    """Run each of `states` on a core until every latent has a bulk effective sample size of 400.

    `step` gives the next state, and draws by site with the chains first. Checking is not timed.
    """

    def stretch(state):
        return jax.lax.scan(lambda state, _: step(state), state, length=length)

    compiled, draws = jax.jit(stretch).lower(states[0]).compile(), []
    with ThreadPoolExecutor(2) as pool:
        while time.perf_counter() - began < PATIENCE:
            states, new = zip(*pool.map(lambda s: jax.device_get(compiled(s)), states), strict=True)
            draws.append(jax.tree.map(lambda *chains: np.hstack(chains), *new))
            paused = time.perf_counter()
            if kept := draws[skipped // length :]:
                free = jax.tree.map(lambda *parts: np.concatenate(parts).swapaxes(0, 1), *kept)
                if min(map(least_bulk_size, free.values())) >= ENOUGH:
                    return {k: v.reshape(-1, *v.shape[2:]) for k, v in free.items()}, paused - began
            began += time.perf_counter() - paused
    return None, PATIENCE


def least_bulk_size(draws):
    halves = draws.reshape(2 * len(draws), draws.shape[1] // 2, -1)
    flat = halves.reshape(-1, halves.shape[-1])
    scores = special.ndtri((stats.rankdata(flat, axis=0) - 0.5) / len(flat))
    with np.errstate(all="ignore"):
        sizes = diagnostics.effective_sample_size(scores.reshape(halves.shape))
    return np.nan_to_num(sizes[~(sizes < 0)]).min(initial=np.inf)


def nuts(job):
    began, kernel = time.perf_counter(), NUTS(on_counts(job))
    states = [kernel.init(jax.random.key(n), WARMUP, None, (), {}) for n in range(2)]

    def step(state):
        state = kernel.sample(state, (), {})
        return state, jax.tree.map(lambda value: value[None], state.z)

    return until_enough(began, step, states, 50, WARMUP)


def flattened(job, power=1.0):
    """The log density of a vector, that vector's size, and the sites `[chains, ...]` of many."""
    found = initialize_model(jax.random.key(0), on_counts(job, power))
    vector, unravel = ravel_pytree(found.param_info.z)
    return lambda v: -found.potential_fn(unravel(v)), vector.size, jax.vmap(unravel)


def chees(job, chains=16):
    import blackjax

    began, (density, size, by_site) = time.perf_counter(), flattened(job)
    key, starts = jax.random.key(0), np.random.default_rng(0).uniform(-1, 1, (chains, size))
    tuning = blackjax.chees_adaptation(density, chains, mass_matrix_estimation="diagonal")
    (state, tuned), _ = tuning.run(key, jax.numpy.asarray(starts), 0.01, optax.adam(0.05), WARMUP)
    kernel = jax.vmap(blackjax.dynamic_hmc(density, **tuned).step)

    def step(carry):
        keys = jax.random.split(carry[0], chains // 2 + 1)
        state = kernel(keys[1:], carry[1])[0]
        return (keys[0], state), by_site(state.position)

    halves = [jax.tree.map(lambda leaf, n=n: leaf[n::2], state) for n in range(2)]
    return until_enough(began, step, [(jax.random.PRNGKey(n), halves[n]) for n in range(2)], 20)


def mclmc(job):
    import blackjax

    began, (density, size, by_site) = time.perf_counter(), flattened(job)
    key, module = jax.random.key(0), blackjax.mcmc.mclmc
    state, tuned, _ = blackjax.mclmc_find_L_and_step_size(
        module.build_kernel(),
        10_000,
        module.init(jax.numpy.zeros(size), density, key),
        key,
        density,
    )
    kernel = blackjax.mclmc(
        density, tuned.L, tuned.step_size, inverse_mass_matrix=tuned.inverse_mass_matrix
    )

    def step(carry):
        keys = jax.random.split(carry[0], 11)
        state = jax.lax.scan(lambda s, key: (kernel.step(key, s)[0], None), carry[1], keys[1:])[0]
        return (keys[0], state), by_site(state.position[None])

    return until_enough(began, step, [(jax.random.PRNGKey(n), state) for n in range(2)], 50)


def smc(job, particles=2048):
    """Adaptive tempering, with three moves of ten steps, scaled to the particles' spread."""
    import blackjax

    began, (posterior, _, by_site) = time.perf_counter(), flattened(job)
    prior, model = flattened(job, 0.0)[0], on_counts(job, 0.0)

    def draw(key):
        sites = handlers.trace(handlers.seed(model, key)).get_trace()
        free = [k for k, s in sites.items() if s["type"] == "sample" and not s["is_observed"]]
        return ravel_pytree(unconstrain_fn(model, (), {}, {k: sites[k]["value"] for k in free}))[0]

    def sampler(cloud):
        settings = {
            "step_size": 0.1,
            "inverse_mass_matrix": cloud.var(0),
            "num_integration_steps": 10,
        }
        return blackjax.adaptive_tempered_smc(
            prior,
            lambda vector: posterior(vector) - prior(vector),
            blackjax.hmc.build_kernel(),
            blackjax.hmc.init,
            blackjax.smc.extend_params(settings),
            blackjax.smc.resampling.systematic,
            0.5,
            num_mcmc_steps=3,
        )

    cloud = jax.jit(jax.vmap(draw))(jax.random.split(jax.random.key(0), particles))
    state, step = (
        sampler(cloud).init(cloud),
        jax.jit(lambda k, s: sampler(s.particles).step(k, s)[0]),
    )
    while state.tempering_param < 1:
        if time.perf_counter() - began > PATIENCE:
            return None, PATIENCE
        state = step(jax.random.key(int(1e6 * state.tempering_param)), state)
    kept = np.random.default_rng(0).multinomial(
        particles, special.softmax(np.log(np.float64(state.weights)))
    )
    return by_site(np.repeat(state.particles, kept, axis=0)), time.perf_counter() - began
