import numpy as np
import pytest

import bayesbandit as bb

SIX = np.array([0, -0.05, 0.15, 0.02, 0.28, 0.2])
WORLDS = {
    "six arms": bb.envs.Gaussian(SIX, 0.64),
    "scaled by 0.01": bb.envs.Gaussian(SIX * 0.01, 0.0064),
    "scaled by 100": bb.envs.Gaussian(SIX * 100, 64),
    "rare clicks": bb.envs.Bernoulli([0.010, 0.012, 0.02]),
    "noisy best arm": bb.envs.Gaussian(SIX, [0.1, 0.1, 0.1, 0.1, 1, 0.1]),
    "quiet best arm": bb.envs.Gaussian(SIX, [1, 1, 1, 1, 0.1, 1]),
}


def study(policy, world, rounds=10_000, replicates=1000, **options):
    return bb.simulate(
        policy, world, rounds=rounds, replicates=replicates, seed=0, progress=False, **options
    )


def lost_best(result, world):
    return result.diagnostics.removed.isel(arm=world.means.argmax()).mean("replicate")


@pytest.mark.parametrize("replicates", [100, pytest.param(1000, marks=pytest.mark.slow)])
@pytest.mark.parametrize("name", WORLDS)
@pytest.mark.extended
def test_regret_and_keeping_the_best_arm(name, replicates):
    world = WORLDS[name]
    result = study(bb.DATS(), world, replicates=replicates)
    regret = result.summary().regret.item()
    print(
        f"{name}: regret {regret:.4g}, lost the best arm in {lost_best(result, world).item():.1%}"
    )
    assert lost_best(result, world) <= 0.01
    if name.startswith(("six", "scaled")):
        assert regret * 0.28 / world.means.max() < 200


@pytest.mark.extended
def test_the_form_with_units_matches_an_independent_simulation():
    result = study(bb.DATS(c=1), WORLDS["six arms"], replicates=200)
    row = result.summary().iloc[0]
    assert abs(row.regret - 456) < 4 * np.hypot(row.se, 36)
    assert abs(lost_best(result, WORLDS["six arms"]) - 0.25) < 4 * np.sqrt(
        0.25 * 0.75 * (1 / 200 + 1 / 400)
    )


@pytest.mark.parametrize("batch", [1, 50])
@pytest.mark.extended
def test_floor_and_removal(batch):
    result = study(bb.DATS(0.06), bb.envs.Gaussian([0, 1, 1.02]), 3000, 1, batch=batch, log=True)
    probs = result.log().filter(like="p_").to_numpy()[max(batch, 6) :]
    active = probs > 0
    np.testing.assert_allclose(probs.sum(axis=1), 1, rtol=1e-5)
    assert (probs >= active * 0.06 / active.sum(axis=1, keepdims=True) * (1 - 1e-5)).all()
    assert (np.diff(active * 1, axis=0) <= 0).all()
    assert (
        active[-1].tolist()
        == [False, True, True]
        == (result.diagnostics.removed[0, 0] == 0).values.tolist()
    )


@pytest.mark.extended
def test_units_and_origin_do_not_matter():
    def arms(policy, scale, shift):
        world = bb.envs.Gaussian(SIX * scale + shift, 0.64 * scale)
        return study(policy, world, 300, 1, log=True, precision="float64").log().arm.tolist()

    assert arms(bb.DATS(), 1, 0) == arms(bb.DATS(), 1e-3, 50)
    assert arms(bb.DATS(c=1), 1, 0) == arms(bb.DATS(c=100), 10, 5) != arms(bb.DATS(c=1), 10, 5)


@pytest.mark.extended
def test_variants_learn():
    policies = {
        "TS-DR": bb.DATS(estimator="dr"),
        "TS-IPW": bb.DATS(estimator="ipw"),
        "clipped": bb.DATS(0, clip=0.001),
    }
    result = study(policies, bb.envs.Gaussian([0, 1]), 1000, 32)
    assert (result.summary().regret < 100).all()
    assert not result.diagnostics.removed.sel(policy="clipped").any()


@pytest.mark.extended
def test_rewards_without_noise():
    assert study(bb.DATS(), bb.envs.Gaussian([0, 1], 0), 100, 4).regret.max() < 10
    assert abs(study(bb.DATS(), bb.envs.Bernoulli([0, 0]), 400, 4).pulls - 200).max() < 45
