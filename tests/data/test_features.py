"""Features by name and type, at every entry point."""

import io

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpyro import sample

import bayesbandit as bb
from bayesbandit.data import features

RNG = np.random.default_rng(0)
REGIONS = ["south", "north", "west"]
TABLE = pd.DataFrame(
    {
        "name": [f"visitor {number}" for number in range(300)],
        "region": RNG.choice(REGIONS, 300),
        "age": RNG.integers(-2, 3, 300),
        "arm": np.arange(300) % 2,
    }
)
DESIGN = np.c_[np.eye(2)[TABLE.arm], TABLE.region.to_numpy()[:, None] == REGIONS, TABLE.age].astype(
    float
)
TABLE["reward"] = RNG.normal(DESIGN @ [0, 0.5, 1, -1, 0, 0.3])
WEIGHTS = np.linalg.solve(DESIGN.T @ DESIGN + np.eye(6), DESIGN.T @ TABLE.reward)


def spend(arm, age, region, reward=None):
    base, local = (
        sample("base", dist.Normal().expand([2])),
        sample("local", dist.Normal().expand([3])),
    )
    mean = base[arm] + local[region] + sample("slope", dist.Normal()) * age
    sample("reward", dist.Normal(mean, 1), obs=reward)


MODEL = bb.Model(spend, 2, levels={"region": REGIONS})


def assert_right(source, age=2):
    found = source.summary({"region": "north", "age": age})["mean"]
    np.testing.assert_allclose(found, WEIGHTS[:2] + WEIGHTS[3] + age * WEIGHTS[5])


FORMS = {
    "pandas": TABLE,
    "categorical": TABLE.astype({"region": "category"}),
    "nullable": TABLE.convert_dtypes(dtype_backend="pyarrow"),
    "respelt": TABLE.rename(columns={"age": " Age"}),
    "dict": TABLE.to_dict("list"),
    "polars": pl.from_pandas(TABLE),
    "polars categorical": pl.from_pandas(TABLE).cast({"region": pl.Categorical}),
    "arrow": pa.Table.from_pandas(TABLE.astype({"region": "category"})),
}


@pytest.mark.parametrize("form", FORMS)
def test_every_table_gives_the_least_squares_posterior(form):
    x, live = FORMS[form], bb.Experiment(bb.Thompson(MODEL), seed=0)
    assert_right(MODEL.fit(x["arm"], x["reward"], x))
    live.update(x["arm"], x["reward"], x)
    assert_right(live)


@pytest.mark.extended
def test_integers_stay_integers_until_a_fraction_comes():
    kinds = set()

    def watched(arm, age, region, reward=None):
        kinds.add(age.dtype.kind + region.dtype.kind)
        spend(arm, age, region, reward)

    model = bb.Model(watched, 2, levels={"region": REGIONS})
    posterior = model.fit(TABLE.arm, TABLE.reward, TABLE)
    assert kinds == {"ii"}
    assert_right(posterior, 0.5)
    live = bb.Experiment(bb.Thompson(model), seed=0)
    live.update(TABLE.arm, TABLE.reward, TABLE)
    assert_right(live, 0.5)
    live.choose(x={"age": 0.5, "region": "west"})
    assert live.log().age.iloc[-1] == 0.5


@pytest.mark.parametrize(
    ("column", "levels"),
    [
        (pd.Categorical(["b", "a"], ["c", "b", "a"]), ("c", "b", "a")),
        (pl.Series(["b", "a"], dtype=pl.Enum(["c", "b", "a"])), ("c", "b", "a")),
        (pl.Series(["20", "10", "30"], dtype=pl.Categorical), ("10", "20", "30")),
        (pd.cut([1, 7], [0, 5, 9]), ("(0, 5]", "(5, 9]")),
        (["b", "a"], ("a", "b")),
    ],
)
def test_the_order_of_levels(column, levels):
    make = pl.DataFrame if isinstance(column, pl.Series) else pd.DataFrame
    x, schema = features.read(make({"group": column}))
    assert schema.features[0].levels == levels
    assert [levels[int(code)] for code in x[:, 0]] == [str(value) for value in column]


@given(
    st.lists(
        st.tuples(
            st.integers(-(2**50), 2**50), st.floats(-1e9, 1e9), st.sampled_from(["a", "é b", "=b"])
        ),
        min_size=1,
    )
)
def test_a_table_comes_back_as_it_went_in(rows):
    table = pd.DataFrame(rows, columns=["count", "price", "kind"])
    x, schema = features.read(table)
    pd.testing.assert_frame_equal(pd.DataFrame(schema.table(x)), table.astype({"kind": "category"}))
    np.testing.assert_array_equal(schema.indicators(x), pd.get_dummies(table, dtype=float))
    assert schema.with_indicators().headings == tuple(pd.get_dummies(table, prefix_sep="="))


def test_labels_reach_arviz():
    data = MODEL.fit(TABLE.arm, TABLE.reward, TABLE).to_arviz(pointwise=False)
    assert data.posterior["base"].dims[2:] == ("arm",)
    assert float(data.posterior["local"].sel(region="north").mean()) == pytest.approx(
        WEIGHTS[3], abs=0.03
    )
    assert data.constant_data["region"].values.tolist() == TABLE.region.tolist()


@pytest.mark.extended
def test_a_regression_encodes_text_and_names_its_weights():
    x, names = TABLE[["region", "age"]], ("region=north", "region=south", "region=west", "age")
    model = bb.models.LinearGaussian({"age": 2, "region": 1}, arms=2)
    posterior = model.fit(TABLE.arm, TABLE.reward, x)
    by_hand = model.with_params(sd=[1, 1, 1, 2]).fit(
        TABLE.arm, TABLE.reward, pd.get_dummies(x).iloc[:, [1, 2, 3, 0]]
    )
    found = posterior.summary({"region": "west", "age": 1})["mean"]
    np.testing.assert_allclose(found, by_hand.summary([0, 0, 1, 1])["mean"])
    weights = posterior.to_arviz(pointwise=False).posterior["weights"]
    assert weights.dims[2:] == ("arm", "feature")
    assert posterior.x_names == tuple(weights.feature.values) == names


@pytest.mark.extended
def test_visitors_come_one_at_a_time_and_levels_can_be_added(tmp_path):
    def opened(*levels):
        model = bb.models.LinearGaussian(levels={"region": levels} if levels else None)
        return bb.Experiment(
            bb.Thompson(model), ["a", "b"], seed=0, path=tmp_path / f"{bool(levels)}.db"
        )

    with pytest.raises(ValueError, match="Give the model levels="):
        opened().choose(x={"region": "north", "age": 1})
    live = opened("south", "north")
    for region in ("north", "south"):
        live.observe(live.choose(x={"region": region, "age": 1}).id, 0.5)
    with pytest.raises(ValueError, match="'west' in row 0"):
        live.choose(x={"region": "west", "age": 1})
    live.refit(bb.models.LinearGaussian(levels={"region": REGIONS[::-1]}))
    live.choose(x={"region": "west", "age": 2})
    log = opened(*REGIONS[::-1]).log()
    assert log.region.tolist() == ["north", "south", "west"]
    assert log.age.dtype == np.int64


def by_day(arm, x, reward=None):
    effect = sample("effect", dist.Normal().expand([10]))
    sample("reward", dist.Normal(effect[x[:, 0].astype(int)] + arm, 1), obs=reward)


def by_named_day(arm, day, reward=None):
    effect = sample("effect", dist.Normal().expand([10]))
    sample("reward", dist.Normal(jnp.where(day == 99, 0, effect[day]) + arm, 1), obs=reward)


@pytest.mark.parametrize(
    ("function", "day"), [(by_day, 13), (by_named_day, 10), (by_named_day, -1), (by_named_day, 0.5)]
)
def test_an_index_that_its_array_lacks_is_refused_with_the_row(function, day):
    model, x = bb.Model(function, 2), pd.DataFrame({"day": [3.0, 9, day]})
    log = x.assign(arm=[0, 1, 0], reward=0.0, propensity=0.5)
    for call in (
        lambda: model.fit(log.arm, log.reward, x),
        lambda: bb.Experiment(bb.Thompson(model), seed=0).choose(3, x),
        lambda: model.environment(context=x),
        lambda: bb.evaluate(log, bb.Thompson(model), context="day"),
    ):
        with pytest.raises(ValueError, match="row 2"):
            call()


@pytest.mark.extended
def test_an_index_is_checked_in_every_round_unless_where_discards_it():
    model = bb.Model(by_named_day, 2)
    world = model.environment(
        context=lambda key, round: {"day": jnp.where(round < 3, 99, round // 2)}
    )
    log = bb.simulate(bb.Uniform(), world, rounds=20, replicates=2, seed=0, log=True).log()
    assert log.day.tolist() == [99] * 3 + [round // 2 for round in range(3, 20)]
    with pytest.raises(IndexError, match="round 21 of replicate"):
        bb.simulate(bb.Uniform(), world, rounds=21, replicates=2, seed=0, log=True)


def test_mistakes_are_named():
    rows = TABLE.arm, TABLE.reward
    with pytest.raises(ValueError, match=r"'nort' in row 5.*Did you mean 'north'"):
        MODEL.fit(*rows, TABLE.assign(region=TABLE.region.mask(TABLE.index == 5, "nort")))
    with pytest.raises(ValueError, match="'age', which it lacks"):
        MODEL.fit(*rows, TABLE.drop(columns="age"))
    with pytest.raises(TypeError, match="a table or a dict"):
        MODEL.fit(*rows, DESIGN[:, :2])
    with pytest.raises(ValueError, match=r"needs the features \['age', 'region'\]"):
        MODEL.fit(*rows)
    with pytest.raises(ValueError, match="levels names 'regoin'"):
        bb.Model(spend, 2, levels={"regoin": REGIONS})


@pytest.mark.extended
def test_real_visitors_as_a_world_and_their_log():
    def choice(arm, region, reward=None):
        rate = sample("rate", dist.Normal().expand([2, 3]))
        sample("reward", dist.Normal(rate[arm, region], 0.3), obs=reward)

    truth = {"rate": [[1, 0, 0], [0, 1, 1]]}  # arm 0 is for the south
    world = bb.Model(choice, 2, levels={"region": REGIONS}).environment(truth, context=TABLE)
    reordered = bb.Thompson(bb.Model(choice, 2, levels={"region": REGIONS[::-1]}))
    policies = {"own": reordered, "uniform": bb.Uniform()}
    result = bb.simulate(policies, world, rounds=1000, replicates=2, seed=0, log=True)
    assert result.summary().regret["own"] < 20
    log = pd.read_csv(io.StringIO(result.log("uniform").to_csv(index=False)))
    assert log.reward[(log.arm == 0) == (log.region == "south")].mean() == pytest.approx(
        1, abs=0.06
    )
    shares = log.region.value_counts(normalize=True) - TABLE.region.value_counts(normalize=True)
    assert shares.abs().max() < 0.06
    assert bb.evaluate(log, reordered).estimate["snipw"] > 0.9


@pytest.mark.extended
def test_a_vector_for_each_row():
    def embedded(arm, taste, reward=None):
        weights = sample("weights", dist.Normal().expand([2, 3]))
        sample("reward", dist.Normal((weights[arm] * taste).sum(axis=1), 1), obs=reward)

    taste = RNG.normal(size=(300, 3))
    plain = bb.models.LinearGaussian(intercept=False, arms=2).fit(TABLE.arm, TABLE.reward, taste)
    for x in ({"taste": taste}, pl.DataFrame({"taste": taste})):
        found = bb.Model(embedded, 2).fit(TABLE.arm, TABLE.reward, x).summary({"taste": [1, 2, 3]})
        np.testing.assert_allclose(found["mean"], plain.summary([1, 2, 3])["mean"])


@pytest.mark.extended
def test_a_number_of_trials_may_come_as_a_float():
    def batches(arm, x, reward=None):
        rate = sample("rate", dist.Beta(1, 1).expand([2]))
        sample("reward", dist.Binomial(x[:, 0], rate[arm]), obs=reward)

    model = bb.Model(batches, 2)
    drawn = model.prior_predictive([0, 1], [[4], [40]]).prior_predictive["reward"]
    np.testing.assert_allclose(drawn.mean(["chain", "draw"]), [2, 20], rtol=0.05)
    world = model.environment(
        {"rate": [1, 1]}, context=lambda key: jax.random.randint(key, (1,), 1, 9)
    )
    log = bb.simulate(bb.Uniform(), world, rounds=20, replicates=1, seed=0, log=True).log()
    assert log.reward.equals(log.x0)


def with_mean(mean):
    def model(arm, vip, region, reward=None):
        gain = sample("gain", dist.Normal(0, 100).expand([2]))
        sample("reward", dist.Normal(mean(gain, arm, vip), 1), obs=reward)

    x = {"vip": [False, False, True, True] * 9, "region": ["north", "west"] * 18}
    return bb.Model(model, 2).fit([0, 1] * 18, [1, 2, 0, 0] * 9, x)


@pytest.mark.extended
def test_a_flag_is_a_boolean_unless_it_is_an_index():
    at = {"vip": False, "region": "west"}
    opposite = with_mean(lambda gain, arm, vip: gain[arm] * ~vip)
    np.testing.assert_allclose(opposite.summary(at)["mean"], [1, 2], rtol=1e-4)
    index = with_mean(lambda gain, arm, vip: gain[vip])
    np.testing.assert_allclose(index.summary(at)["mean"], 1.5, rtol=1e-4)
    with pytest.raises(bb.ModelError, match=r"vip.astype\(int\)"):
        with_mean(lambda gain, arm, vip: gain[vip] * ~vip)


def test_codes_are_not_compared_with_text():
    def model(arm, region, reward=None):
        gain = sample("gain", dist.Normal().expand([2]))
        sample("reward", dist.Normal(gain[arm] * (region == "west"), 1), obs=reward)

    with pytest.raises(bb.ModelError, match=r"labels.index\('west'\)"):
        bb.Model(model, 2).fit(TABLE.arm, TABLE.reward, TABLE)
