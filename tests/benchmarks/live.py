"""Live experiments: single calls, a million rows, many arms, and a day's update."""

import gc
import tempfile
from pathlib import Path

import numpy as np
import numpyro
import numpyro.distributions as dist
import psutil

import bayesbandit as bb
from tests.benchmarks.measuring import Row, best_seconds, seconds
from tests.benchmarks.robust import robust_hierarchy

RATES = np.linspace(0.1, 0.2, 10)
VISITS = 500


def beta_experiment(arms=10, path=None):
    return bb.Experiment(bb.Thompson(bb.models.BetaBernoulli()), arms, seed=0, path=path)


def visit_singly(live, visits=VISITS):
    for coin in np.random.default_rng(0).random(visits).tolist():
        choice = live.choose()
        live.observe(choice.id, float(coin < RATES[choice.arm]))


def visit_in_batches(live, batches, size):
    rng = np.random.default_rng(0)
    for _ in range(batches):
        visits = live.choose(size)
        live.observe(visits.id, rng.random(size) < RATES[visits.arm % 10])


def bayesianbandits_visits():
    from bayesianbandits import Agent, Arm, DirichletClassifier, ThompsonSampling

    arms = [
        Arm(arm, reward_function=lambda p: p[..., 1], learner=DirichletClassifier({0: 1, 1: 1}))
        for arm in range(10)
    ]
    agent = Agent(arms, ThompsonSampling(), random_seed=0)

    def visit():
        for coin in np.random.default_rng(0).random(VISITS).tolist():
            (arm,) = agent.pull()
            agent.update(np.array([int(coin < RATES[arm])]))

    return visit


def single_calls():
    new, old = beta_experiment(), beta_experiment()
    visit_in_batches(old, 10, 100_000)
    rival, early, late = best_seconds(
        bayesianbandits_visits(), lambda: visit_singly(new), lambda: visit_singly(old)
    )
    note = f"{early / VISITS * 1e6:.0f} us against {rival / VISITS * 1e6:.0f} us"
    yield Row("choose and observe, over bayesianbandits", rival / early, "x", least=2, note=note)
    yield Row("the same after 1e6 rows, as a share of the time", late / early, "x", most=1.1)
    with tempfile.TemporaryDirectory() as folder:
        live = beta_experiment(path=Path(folder) / "live.db")
        (stored,) = best_seconds(lambda: visit_singly(live, 50), repeats=2)
    yield Row("choose and observe, in a file", stored / 50 * 1e3, "ms")


def million_rows():
    for size in (1000, 10_000, 1_000_000):
        spent = seconds(lambda n=size: visit_in_batches(beta_experiment(), 10**6 // n, n))
        yield Row(f"1e6 rows in batches of {size:,}, with compiling", spent, "s", most=3)
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "live.db"
        spent = seconds(lambda: visit_in_batches(beta_experiment(path=path), 100, 10_000))
        note = f"{path.stat().st_size / 1e6:.0f} MB"
        yield Row("1e6 rows in batches of 10,000, in a file", spent, "s", most=15, note=note)
        yield Row("reopening that file", seconds(lambda: beta_experiment(path=path)), "s", most=5)


def many_arms():
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "live.db"
        live = beta_experiment(5000, path)
        (spent,) = best_seconds(lambda: visit_in_batches(live, 1, 10_000), repeats=4)
        yield Row("5,000 arms: a batch of 10,000, in a file", spent, "s")
        yield Row("5,000 arms: bytes a row", path.stat().st_size / 50_000, "B", most=200)
        yield Row("5,000 arms: summary", best_seconds(live.summary, repeats=1)[0], "s")


def clicks(arm, reward=None):
    mu = numpyro.sample("mu", dist.Normal(-2, 1))
    tau = numpyro.sample("tau", dist.HalfNormal(0.5))
    z = numpyro.sample("z", dist.Normal(0, 1).expand([10]))
    numpyro.sample("reward", dist.Bernoulli(logits=mu + tau * z[arm]), obs=reward)


def amounts(arm, reward=None):
    mu = numpyro.sample("mu", dist.Normal(0, 1))
    tau = numpyro.sample("tau", dist.HalfNormal(0.5))
    z = numpyro.sample("z", dist.Normal(0, 1).expand([10]))
    noise = numpyro.sample("noise", dist.HalfNormal(1))
    numpyro.sample("reward", dist.Normal(mu + tau * z[arm], noise), obs=reward)


def daily_update():
    for model in (clicks, amounts, robust_hierarchy):
        live, rng = (
            bb.Experiment(bb.Thompson(bb.Model(model, 10)), seed=0),
            np.random.default_rng(0),
        )
        days = []
        for _ in range(16):
            visits = live.choose(10_000)
            means = RATES[visits.arm]
            rewards = rng.random(10_000) < means if model is clicks else rng.normal(means)
            days.append(seconds(lambda e=live, v=visits, r=rewards: e.observe(v.id, r)))
        name = f"hierarchical {model.__name__}: 10,000 rows on 100,000"
        yield Row(name, max(days[10:]), "s", most=5, note="the slowest of six days")


def long_memory():
    """Growth over the last 16,000 of 20,000 calls. A live call's own row takes about 0.5 kB."""

    def live(inference):
        experiment = bb.Experiment(bb.Thompson(bb.models.BetaBernoulli(), inference), 3, seed=0)
        return lambda number: experiment.observe(experiment.choose().id, number % 5 == 0)

    def updates(inference):
        latest = [bb.models.BetaBernoulli(arms=3).fit([0], [1], inference=inference)]
        return lambda number: latest.append(latest.pop().update([number % 3], [number % 5 == 0]))

    def trials(method):
        run = bb.Search(dict.fromkeys("abcdef", range(6)), method)
        return lambda number: run.tell(run.ask(), np.sin(number))

    engines = ("conjugate", "smc", "nuts", "svi", "laplace")
    jobs = {f"choose and observe, {name}": (live, name) for name in engines}
    jobs |= {f"Posterior.update, {name}": (updates, name) for name in engines}
    jobs |= {"ask and tell": (trials, bb.AdditiveThompson())}
    for name, (make, setting) in jobs.items():
        call, sizes = make(setting), []
        for number in range(20_000):
            call(number)
            if number in (3_999, 16_999, 19_999):
                gc.collect()
                sizes.append(psutil.Process().memory_info().rss / 1e6)
        note = f"{sizes[2] - sizes[1]:.1f} MB over the last 3,000"
        yield Row(
            f"{name}: growth in 1,000 calls", (sizes[2] - sizes[0]) / 16, "MB", most=5, note=note
        )


BENCHMARKS = [single_calls, million_rows, many_arms, daily_update, long_memory]
