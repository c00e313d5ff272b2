"""The way round our interpreters, and round XLA options that a later JAX may lack."""

import jax
import numpy as np
import pandas as pd
import pytest

import bayesbandit as bb
from bayesbandit.backend import plain
from bayesbandit.backend.lanes import compiling, mapping
from tests.running import beta, clicks, outcome, play

M = bb.models
BERNOULLI = bb.envs.Bernoulli([0.2, 0.5, 0.6])


def study(policy, world, **options):
    options = {"rounds": 60, "replicates": 4, "seed": 0, "precision": "float64"} | options
    return [bb.simulate(policy, world, **options).regret.to_dataframe()]


def contextual():
    live, x = bb.Experiment(bb.Thompson(M.LinearGaussian()), 2, seed=0), np.linspace(-1, 1, 20)
    live.observe(live.choose(20, x[:, None]).id, x)
    live.choose(20, x[:, None])
    return [live.log().drop(columns="time"), live.summary()]


def fitted():
    model = bb.Model(clicks, 3)
    return [model.fit(np.arange(90) % 3, np.arange(90) % 4 == 0, inference="laplace").summary()]


extended = pytest.mark.extended
JOBS = [
    pytest.param(lambda: study(bb.Thompson(M.BetaBernoulli()), BERNOULLI), id="Thompson"),
    pytest.param(lambda: outcome(play(beta(), 3)), id="live", marks=extended),
    pytest.param(
        lambda: study(
            bb.WithPropensities(bb.UCB()),
            bb.envs.Delayed(BERNOULLI, 3),
            batch=10,
            stop=bb.StopRule(),
        ),
        id="batches",
        marks=extended,
    ),
    pytest.param(
        lambda: study(bb.Thompson(M.LinearGaussian()), bb.envs.Linear(3, 2)),
        id="linear",
        marks=extended,
    ),
    pytest.param(
        lambda: study(bb.Thompson(M.BetaBernoulli(), "smc"), BERNOULLI), id="SMC", marks=extended
    ),
    pytest.param(contextual, id="live with features", marks=extended),
    pytest.param(fitted, id="fit", marks=extended),
]


@pytest.fixture
def forget_programs(monkeypatch):
    """Compiled programs remember the path that made them."""

    def forget():
        compiling._compiled.cache_clear()
        jax.clear_caches()

    monkeypatch.setattr(plain, "_is_on", plain.is_on())
    yield forget
    forget()


def assert_close(first, second):
    for one, other in zip(first, second, strict=True):
        pd.testing.assert_frame_equal(one, other, rtol=1e-5)


@pytest.mark.parametrize("job", JOBS)
def test_the_switch_changes_no_result(job, forget_programs, monkeypatch):
    expected = job()
    forget_programs()
    monkeypatch.setattr(plain, "_is_on", True)
    monkeypatch.setattr(mapping, "_evaluate", None)
    assert_close(job(), expected)


@pytest.mark.extended
@pytest.mark.skipif(plain.is_on(), reason="nothing is interpreted")
def test_an_unknown_jax_takes_the_plain_path_and_says_so(forget_programs, monkeypatch):
    def renamed(*_):
        raise KeyError("cond_nconsts")

    expected = study(bb.UCB(), BERNOULLI, workers=1)
    forget_programs()
    monkeypatch.setattr(mapping, "flatten", renamed)
    with pytest.warns(RuntimeWarning, match="does not understand JAX") as caught:
        assert_close(study(bb.UCB(), BERNOULLI, workers=1), expected)
    assert len(caught) == 1


def test_an_option_that_xla_refuses_is_dropped(monkeypatch):
    monkeypatch.setitem(compiling._FOR_RIGHT_ANSWERS, "xla_cpu_no_such_option", "")
    assert compiling.jit(lambda value: value + 1)(1) == 2
    assert compiling._is_accepted("xla_disable_hlo_passes", "cse")
