"""Every policy, engine and interface in a new process: cold, warm, and the peak memory."""

from tests.benchmarks.measuring import Row, in_new_process

SETUP = """
from bayesbandit import envs, models
from tests.benchmarks.robust import robust_hierarchy
means, rng = np.linspace(0.1, 0.9, 10), np.random.default_rng(0)
clicks, gaussian, linear = envs.Bernoulli(means), envs.Gaussian(means), envs.Linear(10, 10)
beta, normal = models.BetaBernoulli(), models.NormalNormal()
robust = lambda made=[]: (made or made.append(bb.Model(robust_hierarchy, 10)) or made)[0]
seats = lambda feedback: envs.Collisions(means, 3, feedback=feedback)
queues = envs.Queues([0.3] * 4, [1, 0.2, 0.2, 0.2])
arm = rng.integers(0, 10, 10_000)
"""
# A study, as source, and its replicates. Each plays 1,000 rounds.
CONJUGATE = {
    "bb.Thompson(beta), clicks": 4096,
    "bb.Thompson(normal), gaussian": 4096,
    "bb.Thompson(models.LinearGaussian()), linear": 1024,
    "bb.Thompson(models.NormalInverseGamma()), gaussian": 4096,
    "bb.Thompson(m := models.GammaPoisson(arms=10)), m": 4096,
    "bb.Thompson(m := models.GammaExponential(arms=10)), m": 4096,
    "bb.Thompson(models.DirichletCategorical([0, 1])), clicks": 4096,
    "bb.LinUCB(models.LinearGaussian()), linear": 1024,
    "bb.UCB(), clicks": 4096,
    "bb.KLUCB(), clicks": 4096,
    "bb.BayesUCB(beta), clicks": 512,
    "bb.Uniform(), clicks": 4096,
    "bb.Greedy(), clicks": 4096,
    "bb.EpsilonGreedy(0.1), clicks": 4096,
    "bb.EpsilonDecreasing(5), clicks": 4096,
    "bb.EpsilonFirst(0.1), clicks": 4096,
    "bb.ExploreThenCommit(20), clicks": 4096,
    "bb.Exp3(), clicks": 4096,
    "bb.Exp3P(), clicks": 4096,
    "bb.Discounted(bb.Thompson(beta), 0.99), clicks": 4096,
    "bb.VBOS(normal), gaussian": 2048,
    "bb.VBOS(beta), clicks": 2048,
    "bb.DATS(), gaussian": 1024,
    "bb.IDS(beta), clicks": 64,
    "bb.TopTwoThompson(beta), clicks": 64,
    "bb.WithPropensities(bb.Thompson(beta)), clicks": 64,
}
OTHERS = {
    **{f"bb.Thompson(robust(), {e!r}), robust()": 8 for e in ("smc", "nuts", "svi", "laplace")},
    "bb.VBOS(beta, constraints=bb.Constraints(min_share=0.01)), clicks": 32,
    "bb.VBOS(normal), envs.MatrixGame(np.eye(3))": 32,
    "bb.Thompson(beta), envs.Delayed(clicks, 50)": 1024,
    "bb.Thompson(beta), envs.Bernoulli(means, space=bb.spaces.TopK(3))": 1024,
    "bb.Thompson(beta), envs.Bernoulli(np.eye(8) / 2, space=bb.spaces.Matching(8, 8))": 256,
    "bb.RankOneThompson(), envs.RankOne(means)": 256,
    "bb.AdaptiveMatching(), envs.RankOne(means)": 256,
    "bb.Players(bb.MCTopM()), seats('sensing')": 256,
    "bb.Players(bb.MusicalChairs(200)), seats('collision')": 256,
    "bb.Players(bb.ADeQuA()), queues": 8,
    "bb.CentralScheduler(queues.service), queues": 256,
}
CALLS = {
    "fit and summary, 10,000 clicks": "models.BetaBernoulli(arms=10).fit(arm, arm % 2).summary()",
    **{
        f"fit and summary, {engine}, 1,000 rows": "robust().fit(arm[:1000], "
        f"rng.normal(means[arm[:1000]]), inference={engine!r}).summary()"
        for engine in ("smc", "nuts", "svi", "laplace")
    },
    "Experiment and estimate, 10,000 rows": "live = bb.Experiment(bb.Thompson(beta), 10, seed=0); "
    "[live.observe(live.choose(1000).id, arm[:1000] % 2) for _ in range(10)]; "
    "bb.estimate(live.log())",
    "search, 100 trials": "bb.search(dict.fromkeys('abcdefgh', range(3)), lambda n: n['a'], 100)",
}


def studies():
    for cases, most in (CONJUGATE, 3), (OTHERS, None):
        for study, replicates in cases.items():
            call = f"bb.simulate({study}, rounds=1000, replicates={replicates}, seed=0).summary()"
            cold, warm, peak = in_new_process(SETUP, call, 2)
            name = study.replace("bb.", "").replace("models.", "").replace("envs.", "")[:44]
            note = f"warm {warm / replicates * 1e6:,.1f} ns a decision; {peak:.2f} GB"
            yield Row(f"{name}: first call", cold, "s", most=most, note=note)


def interfaces():
    for name, call in CALLS.items():
        cold, warm, peak = in_new_process(SETUP, call, 2)
        yield Row(f"{name}: first call", cold, "s", note=f"warm {warm:.3f} s; {peak:.2f} GB")


def importing():
    took = [in_new_process("", "import bayesbandit", 1, "numpyro, pandas")[0] for _ in range(3)]
    yield Row("import, after NumPyro and pandas", min(took), "s", most=0.5)


BENCHMARKS = [studies, interfaces, importing]
