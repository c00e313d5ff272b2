import jax.numpy as jnp
import numpy as np
import pytest

import bayesbandit as bb

COINS = bb.envs.Bernoulli([0.7, 0.3])


class Listener(bb.Policy):
    """It adds up how late its rows are."""

    clock: int = -1
    lateness: float = 0.0
    squares: float = 0.0
    count: float = 0.0

    def act(self, key, context, space):
        return bb.Decision(jnp.zeros(1, int))

    def update(self, key, rows):
        late = rows.weights * (self.clock + 1 - rows.round)
        return Listener(
            self.clock + 1,
            self.lateness + late.sum(),
            self.squares + (late**2).sum(),
            self.count + rows.weights.sum(),
        )

    def diagnostics(self):
        return {"mean": self.lateness / self.count, "square": self.squares / self.count}


@pytest.mark.parametrize(("random", "square"), [(False, 25), (True, 25 + 20)])
def test_delays_have_their_distribution(random, square):
    late = bb.envs.Delayed(COINS, 5, random=random)
    result = bb.simulate(Listener(), late, rounds=5000, replicates=32, seed=0)
    assert result.diagnostics["mean"].mean() == pytest.approx(5, rel=0.01)
    assert result.diagnostics["square"].mean() == pytest.approx(square, rel=0.02)
    assert (result.pulls.sum("arm") == 4995).all()


@pytest.mark.parametrize(("random", "batch"), [(False, 1), (True, 7)])
@pytest.mark.extended
def test_a_delayed_log_is_the_prompt_one_in_order(random, batch):
    options = {"rounds": 60, "replicates": 2, "batch": batch, "seed": 0, "log": True}
    world = bb.envs.Linear(3, 2)
    prompt = bb.simulate(bb.Uniform(), world, **options).log(replicate=1)
    late = bb.simulate(bb.Uniform(), bb.envs.Delayed(world, 4, random=random), **options)
    kept = prompt[prompt.x0.round(5).isin(late.log(replicate=1).x0.round(5))]
    assert len(kept) == 56
    np.testing.assert_allclose(kept, late.log(replicate=1), atol=1e-5)


@pytest.mark.parametrize("gradual", [False, True])
def test_drift(gradual):
    world = bb.envs.Drifting(COINS, to={100: [0.7, 0.3], 50: {1: 0.7, 0: 0.3}}, gradual=gradual)
    result = bb.simulate(Listener(), world, rounds=200, replicates=2, seed=0, record=[50, 100])
    gap = np.interp(np.arange(200), [0, 50, 100], [-0.4, 0.4, -0.4])
    gap = gap if gradual else np.where(np.arange(200) // 50 == 1, 0.4, 0)
    np.testing.assert_allclose(result.regret[0, 0], gap.clip(0).cumsum()[[49, 99, 199]], atol=1e-4)


@pytest.mark.parametrize("gradual", [False, True])
def test_a_path_of_base_rates(gradual):
    path, rounds = [0.1, 0.4, 0.2], np.arange(40)
    base = np.interp(rounds if gradual else rounds // 10 * 10, [0, 10, 20], path)
    options = {"base": path, "every": 10, "gradual": gradual}
    rates = bb.envs.Drifting(bb.envs.Bernoulli([0.2, 0.3]), **options)
    result = bb.simulate(Listener(), rates, rounds=40, replicates=2, seed=0)
    np.testing.assert_allclose(result.regret[0, 0], np.cumsum(0.5 * base), rtol=1e-5)
    levels = bb.envs.Drifting(bb.envs.Gaussian([-3, 500], 0), **options)
    log = bb.simulate(bb.Uniform(), levels, rounds=40, replicates=1, seed=0, log=True).log()
    np.testing.assert_allclose(log.reward, base + 503 * log.arm)


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: bb.envs.Delayed(COINS, -1), "delay"),
        (lambda: bb.envs.Delayed([0.1], 1), "environment must be"),
        (lambda: bb.envs.Drifting(COINS, to={5: [0.1, 1.2]}), "between 0 and 1"),
        (lambda: bb.envs.Drifting(COINS, to={5: [0.1]}), "2 labels"),
        (lambda: bb.envs.Drifting(COINS, to=[0.1, 0.2]), "dict"),
        (lambda: bb.envs.Drifting(COINS, base=[0.1]), "every="),
        (lambda: bb.envs.Drifting(COINS, base=[], every=5), "list of means"),
        (lambda: bb.envs.Drifting(bb.envs.Bernoulli([0.1, 0.2]), base=[0.1, 0.6], every=5), "1.2"),
        (lambda: bb.envs.Drifting(bb.envs.Bernoulli([0, 0.2]), base=[0.1], every=5), "above 0"),
    ],
)
def test_mistakes(build, message):
    with pytest.raises((TypeError, ValueError), match=message):
        build()
