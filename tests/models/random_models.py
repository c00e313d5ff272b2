"""Small random models, and a check that whatever is called exact agrees with NumPyro's density."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from numpyro import sample
from numpyro.infer.util import log_density
from scipy import stats

import bayesbandit as bb
from bayesbandit.backend import lanes

ARMS, ROWS, POINTS = 3, 12, 5


@jax.custom_jvp
def misleading(value):
    return value


misleading.defjvp(lambda values, slopes: (values[0], 3 * slopes[0]))

NAMES = {"jnp": jnp, "jax": jax, "dist": dist, "sample": sample, "misleading": misleading}
INDICES = ["arm"] * 4 + ["arm // 2", "2 - arm", "(arm + 1) % 3", "(x[:, 1] > 3).astype(int)"]
CONDITIONS = ["arm == 1", "x[:, 0] > 0", "x[:, 1] % 7 >= 5", "x[:, 1].astype(int) == 2"]
FACTORS = [
    *(f"({condition})" for condition in CONDITIONS),
    *(f"({condition}).astype(float)" for condition in CONDITIONS),
    "x[:, 0]",
    "x[:, 0] ** 2",
    "jnp.maximum(x[:, 0], 0)",
    "jnp.floor(x[:, 1] / 3)",
    "jnp.array([0.0, 2, -1])[arm]",
    "-0.5",
]
# These leave a value as it is, at least where it is positive and not large.
DISGUISES = [
    "{0}",
    "({0}) ** 1",
    "({0}) ** 1.0",
    "-(-({0}))",
    "(({0}) * 2 / 2)",
    "(2 * ({0}) - ({0}))",
    "({0}).astype('float32').astype(float)",
    "jax.lax.stop_gradient({0})",
    "misleading({0})",
    "jax.jit(lambda v: v)({0})",
    "(1 / (1 / ({0})))",
    "jnp.sqrt(({0}) ** 2)",
    "(({0}) ** 2) ** 0.5",
    "jnp.sqrt({0}) ** 2",
    "jnp.abs({0})",
    "jnp.clip({0}, -2.5, 2.9)",
    "jax.nn.relu({0})",
    "({0}).astype('bfloat16').astype(float)",
    "jnp.where(({0}) > -1, {0}, 0.5)",
]


def source(seed):
    """The text of a model, about half of which are conjugate."""
    rng = np.random.default_rng(seed)

    def pick(options):
        return options[rng.integers(len(options))]

    def disguised(text):
        return pick(DISGUISES).format(text) if rng.random() < 0.4 else text

    def entry(name):
        index = pick(INDICES)
        reads = [f"{name}[{index}]"] * 3 + [f"(jnp.eye(3)[{index}] @ {name})"]
        return disguised(pick([*reads, f"jnp.where({pick(CONDITIONS)}, {name}[0], {name}[arm])"]))

    def term():
        weight = pick([disguised("b"), disguised("b"), entry("w")])
        return pick(
            [f"{weight} * {pick(FACTORS)}"] * 4
            + [
                f"jnp.where({pick(CONDITIONS)}, {weight}, 0.3)",
                f"jnp.where(x[:, 0] > 0, {weight} * jnp.log(x[:, 0]), 0)",
                f"jnp.where(x[:, 1] > 0, {weight} / x[:, 1], 1)",
                f"{weight} * {pick(['1', 'b', 'mu[arm]'])}",
            ]
        )

    def normal(name, sd="1.5", shape="[3]"):
        return f"{name} = sample('{name}', dist.Normal(0.2, {sd}).expand({shape}))"

    kind = pick(["linear"] * 4 + ["normal", "noise", "clicks", "counts", "waits"])
    if kind == "linear":
        mean = " + ".join([entry("mu"), *(term() for _ in range(rng.integers(1, 3)))])
        noise = pick(["1.0", "1.0 + arm", "0.5 + x[:, 0] ** 2"])
        lines, reward = (
            [normal("mu"), normal("w"), normal("b", shape="[]")],
            f"Normal({mean}, {noise})",
        )
    elif kind == "normal":
        lines, reward = [normal("mu")], f"Normal({entry('mu')}, 0.5 + arm)"
    elif kind == "noise":
        lines = ["v = sample('v', dist.InverseGamma(3, 2).expand([3]))", normal("mu", "2 * v**0.5")]
        reward = f"Normal({entry('mu')}, jnp.sqrt({entry('v')}))"
    else:
        prior = "Beta(2, 3)" if kind == "clicks" else "Gamma(2, 0.7)"
        family = {"clicks": "Bernoulli", "counts": "Poisson", "waits": "Exponential"}[kind]
        lines, reward = [f"p = sample('p', dist.{prior}.expand([3]))"], f"{family}({entry('p')})"
    lines.append(f"sample('reward', dist.{reward}, obs=reward)")
    return "\n    ".join(["def model(arm, x=None, reward=None):", *lines])


def check(text, seed=0):
    """Whether the model is called exact, and then the largest error of its log density."""
    names, rng = dict(NAMES), np.random.default_rng(seed)
    exec(text, names)
    arm = rng.permutation(ROWS) % ARMS
    x = np.c_[rng.normal(size=ROWS), rng.permutation(ROWS) % 7]
    reward = rng.integers(2, size=ROWS) if "Beta" in text else rng.integers(1, 5, ROWS)
    reward = reward - 4.5 * ("Normal" in text)
    try:
        posterior = bb.Model(names["model"], ARMS).fit(arm, reward, x, "conjugate")
    except bb.ModelError as refusal:
        if "its density on the rows" in str(refusal):  # the guard caught a false proof
            return True, np.inf
        return False, 0.0
    points = {
        site.name: {"p": rng.beta(1, 1, size) if "Beta" in text else rng.gamma(2, 2, size),
                    "v": rng.gamma(2, 2, size)}.get(site.name, rng.normal(0, 3, size))
        for site in posterior._program.latents
        for size in [(POINTS, *site.shape)]
    }  # fmt: skip

    def density(point):
        return log_density(names["model"], (jnp.asarray(arm), jnp.asarray(x), reward), {}, point)[0]

    with jax.enable_x64(True):
        true = np.asarray(lanes.jit(jax.vmap(density))(points))
    claimed = np.array(
        [_claimed(posterior, {k: v[i] for k, v in points.items()}) for i in range(POINTS)]
    )
    return True, float(np.ptp(true - claimed) / (1 + np.ptp(true)))


def _claimed(posterior, point):
    """The exact posterior's log density, by SciPy, up to a constant."""
    belief = getattr(posterior._belief, "groups", posterior._belief)
    family = posterior._binding.proof.family
    if family == "linear-Gaussian":
        names = [site.name for site in posterior._program.latents]
        weights = (np.concatenate([np.ravel(point[name]) for name in names]) - 0.2) / 1.5
        weights = weights if belief.blocks is None else np.append(weights, 0)[belief.blocks]
        errors = (belief.factor[..., :-1] * weights.reshape(belief.shape)).sum(axis=-1)
        return -((errors - belief.factor[..., -1]) ** 2).sum() / 2
    with jax.enable_x64(True):
        if family == "Normal-Inverse-Gamma":
            loc, kappa, alpha, beta = belief._posterior()
            means = stats.norm.logpdf(point["mu"], loc, np.sqrt(point["v"] / kappa))
            return (means + stats.invgamma.logpdf(point["v"], alpha, scale=beta)).sum()
        arms = belief.marginals()
    if family == "Normal-Normal":
        return stats.norm.logpdf(point["mu"], arms.loc, arms.scale).sum()
    if family == "Beta-Bernoulli":
        return stats.beta.logpdf(point["p"], arms.alpha, arms.beta).sum()
    rate = arms.rate if family == "Gamma-Poisson" else arms.scale
    return stats.gamma.logpdf(point["p"], arms.shape, scale=1 / rate).sum()
