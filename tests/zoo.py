"""Non-conjugate models with data, and their posteriors from long runs of NumPyro's NUTS."""

from collections.abc import Callable
from functools import cache, partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
from numpyro import deterministic, handlers, sample
from numpyro.infer import MCMC, NUTS
from scipy import special

import bayesbandit as bb
from tests.benchmarks.robust import robust_hierarchy

GRID = np.linspace(0, 1, 50)
DOSES = np.array([0, 0.25, 0.5, 1, 2, 4])


def logit_normal(arm, reward=None, centred=False, arms=8):
    mu = sample("mu", dist.Normal(-1, 1))
    tau = sample("tau", dist.HalfNormal(0.5))
    if centred:
        logits = sample("logits", dist.Normal(mu, tau).expand([arms]))
    else:
        logits = mu + tau * sample("z", dist.Normal(0, 1).expand([arms]))
    sample("reward", dist.Bernoulli(logits=logits[arm]), obs=reward)


def beta_shapes():
    mean = sample("mean", dist.Beta(2, 20))
    size = sample("size", dist.Pareto(1.0, 1.5))
    return mean * size, (1 - mean) * size


def beta_binomial(arm, reward=None, arms=8):
    rate = sample("rate", dist.Beta(*beta_shapes()).expand([arms]))
    sample("reward", dist.Bernoulli(rate[arm]), obs=reward)


def negative_binomial(arm, reward=None):
    log_mean = sample("log_mean", dist.Normal(1, 0.5).expand([4]))
    dispersion = sample("dispersion", dist.Gamma(2, 0.5))
    sample("reward", dist.NegativeBinomial2(jnp.exp(log_mean[arm]), dispersion), obs=reward)


def ordered_logistic(arm, reward=None):
    effect = sample("effect", dist.Normal(0, 0.5).expand([4]))
    ordered = dist.transforms.OrderedTransform()
    cuts = sample("cuts", dist.TransformedDistribution(dist.Normal(0, 0.7).expand([4]), ordered))
    stars = dist.OrderedLogistic(effect[arm], cuts)
    deterministic("expected_reward", stars.probs @ jnp.arange(1.0, 6))
    sample("reward", stars, obs=reward)


def pooled(name, centre):
    mu, tau = (
        sample(f"{name}_mu", dist.Normal(centre, 0.5)),
        sample(f"{name}_tau", dist.HalfNormal(0.3)),
    )
    return mu + tau * sample(f"{name}_z", dist.Normal(0, 1).expand([4]))


def hurdle(arm, bought=None, amount=None):
    logits, log_amount = pooled("buy", -1)[arm], pooled("spend", 3)[arm]
    sd = sample("sd", dist.HalfNormal(1))
    deterministic("expected_reward", jax.nn.sigmoid(logits) * jnp.exp(log_amount + sd**2 / 2))
    bought = sample("bought", dist.Bernoulli(logits=logits), obs=bought)
    sample("amount", dist.LogNormal(log_amount, sd).mask(bought == 1), obs=amount)


def dose_response(arm, reward=None):
    floor, top = sample("floor", dist.Normal(0, 1)), sample("top", dist.Normal(1, 1))
    half, sd = sample("half", dist.LogNormal(0, 1)), sample("sd", dist.HalfNormal(1))
    dose = jnp.asarray(DOSES)[arm]
    sample("reward", dist.Normal(floor + top * dose / (half + dose), sd), obs=reward)


def gaussian_process(arm, reward=None, centred=True):
    kernel = np.exp(-((GRID[:, None] - GRID) ** 2) / (2 * 0.15**2)) + 1e-4 * np.eye(50)
    amplitude, root = (
        sample("amplitude", dist.LogNormal(0, 0.3)),
        jnp.asarray(np.linalg.cholesky(kernel)),
    )
    if centred:
        curve = sample("curve", dist.MultivariateNormal(jnp.zeros(50), scale_tril=amplitude * root))
    else:
        curve = amplitude * (root @ sample("z", dist.Normal(0, 1).expand([50])))
    sample("reward", dist.Poisson(jnp.exp(curve[arm])), obs=reward)


def horseshoe(arm, x=None, reward=None, centred=False):
    tau, local = (
        sample("tau", dist.HalfCauchy(0.1)),
        sample("local", dist.HalfCauchy(1).expand([10])),
    )
    if centred:
        weights = sample("weights", dist.Normal(0, tau * local))
    else:
        weights = tau * local * sample("z", dist.Normal(0, 1).expand([10]))
    sample("reward", dist.Bernoulli(logits=x @ weights), obs=reward)


def horseshoe_reference(arm, x=None, reward=None):
    """The same model. Plain non-centring diverges at large scales, so it is eased off there."""
    tau, local = (
        sample("tau", dist.HalfCauchy(0.1)),
        sample("local", dist.HalfCauchy(1).expand([10])),
    )
    spread = (1 / (tau * local) ** 2 + 50) ** -0.5
    weights = spread * sample("z", dist.Normal(0, 1).expand([10]).mask(False))
    numpyro.factor("prior", dist.Normal(0, tau * local).log_prob(weights) + jnp.log(spread))
    sample("reward", dist.Bernoulli(logits=x @ weights), obs=reward)


def network(arm, x=None, reward=None):
    first = sample("first", dist.Normal(0, 1).expand([2, 8]))
    bias = sample("bias", dist.Normal(0, 1).expand([8]))
    second = sample("second", dist.Normal(0, 0.5).expand([3, 8]))
    sample(
        "reward", dist.Normal((jnp.tanh(x @ first + bias) * second[arm]).sum(-1), 0.2), obs=reward
    )


class Case(NamedTuple):
    """`rewards(rng, arm, x, far)` makes data, far in the prior's tail if asked."""

    function: Callable
    arms: int
    rewards: Callable
    reference: Any = None
    features: int | None = None


def clicks(rng, arm, x, far):
    return rng.random(arm.size) < (0.985 - 0.002 * arm if far else 0.1 + 0.02 * arm)


def revenue(rng, arm, x, far):
    bought = rng.random(arm.size) < 0.25 + 0.03 * arm + 0.6 * far
    return {
        "bought": bought,
        "amount": np.where(bought, rng.lognormal(3 + 0.1 * arm + 5 * far, 0.8), 1),
    }


def sparse_clicks(rng, arm, x, far):
    weights = np.r_[[6, -5, 4, 4, -3] if far else [1.5, -1, 0, 0, 0], np.zeros(5)]
    return rng.random(arm.size) < special.expit(x @ weights)


def marginal_beta_binomial(arm, reward, arms):
    trials, wins = np.bincount(arm, minlength=arms), np.bincount(arm, reward, arms)
    alpha, beta = beta_shapes()
    sample("wins", dist.BetaBinomial(alpha, beta, trials), obs=wins.astype(int))
    deterministic("shapes", jnp.stack([alpha + wins, beta + trials - wins]))


CASES = {
    "logit-normal": Case(logit_normal, 8, clicks),
    "centred logit-normal": Case(partial(logit_normal, centred=True), 8, clicks, logit_normal),
    "beta-binomial": Case(beta_binomial, 8, clicks, marginal_beta_binomial),
    "Student-t": Case(
        robust_hierarchy,
        10,
        lambda rng, arm, x, far: 0.1 * arm + 12 * far + rng.standard_t(4, arm.size),
    ),
    "negative binomial": Case(
        negative_binomial,
        4,
        lambda rng, arm, x, far: rng.negative_binomial(3, 3 / (3 + (2 + arm) * 100**far)),
    ),
    "ordered logistic": Case(
        ordered_logistic,
        4,
        lambda rng, arm, x, far: np.digitize(rng.logistic(0.3 * arm + 5 * far), [-1, 0, 1, 2.5]),
    ),
    "hurdle-lognormal": Case(hurdle, 4, revenue),
    "dose-response": Case(
        dose_response,
        6,
        lambda rng, arm, x, far: rng.normal(
            8 * far + (1 + 9 * far) * DOSES[arm] / (0.7 + DOSES[arm]), 0.5
        ),
    ),
    "Gaussian process": Case(
        gaussian_process,
        50,
        lambda rng, arm, x, far: rng.poisson(np.exp(np.sin(7 * GRID[arm]) + 4 * far)),
        partial(gaussian_process, centred=False),
    ),
    "horseshoe": Case(horseshoe, 6, sparse_clicks, horseshoe_reference, 10),
    "centred horseshoe": Case(
        partial(horseshoe, centred=True), 6, sparse_clicks, horseshoe_reference, 10
    ),
}


class Data(NamedTuple):
    """Rows, and the features `at` which to compare the arms."""

    arm: np.ndarray
    reward: Any
    x: Any = None
    at: Any = None

    def rows(self, part):
        return jax.tree.map(lambda column: column[part], (self.arm, self.reward, self.x))


def make_data(case, far, rows=400):
    """Arms are pulled unevenly, as a bandit pulls them."""
    rng, shares = np.random.default_rng(0), np.geomspace(1, 30, case.arms)
    arm = rng.choice(case.arms, rows, p=shares / shares.sum())
    x = at = None
    if case.features:
        x, at = (
            rng.normal(size=(rows, case.features)),
            0.3 * rng.normal(size=(case.arms, case.features)),
        )
    return Data(arm, jax.tree.map(lambda r: r * 1, case.rewards(rng, arm, x, far)), x, at)


def batting(folder):
    """The hierarchical model of 308 players, with a row for each of their at-bats."""
    table = pd.read_csv(folder / "batting_al_2006.csv")
    arm = np.repeat(table.index, table.at_bats).to_numpy()
    hit = np.concatenate(
        [np.arange(n) < hits for n, hits in zip(table.at_bats, table.hits, strict=True)]
    )
    order = np.random.default_rng(0).permutation(arm.size)

    def players(arm, reward=None):
        mu, tau = sample("mu", dist.Normal(-1, 1)), sample("tau", dist.HalfNormal(0.5))
        logits = mu + tau * sample("z", dist.Normal(0, 1).expand([308]))
        deterministic("expected_reward", jax.nn.sigmoid(logits))
        sample(
            "hits",
            dist.Binomial(table.at_bats.to_numpy(), logits=logits),
            obs=table.hits.to_numpy(),
        )

    case = Case(partial(logit_normal, centred=True, arms=308), 308, None, players)
    return case, Data(arm[order], hit[order] * 1)


def long_nuts(case, data):
    """Draws `[S, K]` of the expected rewards, by NumPyro alone, from a run without divergences."""
    function = case.reference or case.function
    rewards = data.reward if isinstance(data.reward, dict) else {"reward": data.reward}
    rows = rewards | ({} if data.x is None else {"x": data.x})
    rows |= {"arms": case.arms} if function is marginal_beta_binomial else {}
    with jax.enable_x64(True):
        for accept in (0.95, 0.995, 0.9995):
            kernel = NUTS(
                function, target_accept_prob=accept, max_tree_depth=12, dense_mass=case.arms == 50
            )
            run = MCMC(kernel, num_warmup=1500, num_samples=6000, progress_bar=False)
            run.run(
                jax.random.key(0),
                data.arm.copy(),
                **jax.tree.map(lambda v: np.copy(v) if np.ndim(v) else v, rows),
            )
            if not run.get_extra_fields()["diverging"].any():
                break
        else:
            raise AssertionError("The reference run diverged.")
        draws = run.get_samples()
        if function is marginal_beta_binomial:
            return np.random.default_rng(0).beta(*np.moveaxis(np.asarray(draws["shapes"]), 1, 0))
        draws.pop("expected_reward", None)

        def expected(latents):
            model = handlers.substitute(handlers.seed(function, 0), latents)
            at = {} if data.at is None else {"x": data.at.copy()}
            sites = handlers.trace(model).get_trace(jnp.arange(case.arms), **at)
            return (
                sites["expected_reward"]["value"]
                if "expected_reward" in sites
                else sites["reward"]["fn"].mean
            )

        result = np.asarray(jax.jit(jax.vmap(expected))(draws))
    assert numpyro.diagnostics.effective_sample_size(result[None]).min() > 800
    return result


@cache
def prepared(name, far):
    """The model, its data, and the reference draws."""
    case = CASES[name]
    data = make_data(case, far)
    return model_of(name), data, long_nuts(case, data)


@cache
def model_of(name):
    return bb.Model(CASES[name].function, CASES[name].arms)


def one_by_one(model, data, inference="auto", step=1):
    posterior = model.fit(*data.rows(slice(step)), inference=inference)
    for row in range(step, data.arm.size, step):
        posterior = posterior.update(*data.rows(slice(row, row + step)))
    return posterior


def errors(posterior, data, reference):
    """The largest error of an arm's mean, in posterior sds, and of its sd, as a share."""
    table, sd = posterior.summary(data.at), reference.std(axis=0)
    return (abs(table["mean"] - reference.mean(axis=0)) / sd).max(), abs(table["sd"] / sd - 1).max()
