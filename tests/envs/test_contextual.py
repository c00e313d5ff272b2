import io

import numpy as np
import pandas as pd
import pytest
from scipy import stats

import bayesbandit as bb
from tests.helpers import assert_frequencies

CSV = "size,colour,kind\n1.5,red,a\n2.5,blue,b\n-3.0,red,b\n"


def read(text, **options):
    return bb.envs.Classification(pd.read_csv(io.StringIO(text), **options), "kind")


def test_linear_environment():
    result = bb.simulate(
        bb.Uniform(), bb.envs.Linear(4, 3, sd=0.5), rounds=4000, replicates=1, seed=0, log=True
    )
    log = result.log()
    x = log[["x0", "x1", "x2"]].to_numpy()
    assert stats.kstest(x.ravel() * np.sqrt(3), "norm").pvalue > 1e-4
    weights, (squares,) = np.linalg.lstsq(x, log.reward)[:2]
    assert np.sqrt(squares / 4000) == pytest.approx(0.5, rel=0.05)
    best_of_four = 1.029375  # the expected maximum of four standard normals
    expected = 4000 * best_of_four * np.linalg.norm(weights) / np.sqrt(3)
    assert result.summary().regret.item() == pytest.approx(expected, rel=0.08)


@pytest.mark.parametrize("size", [3, 70])
@pytest.mark.extended
def test_each_pass_shows_every_row_once_in_a_random_order(size):
    world = bb.envs.Classification({"row": np.arange(size)}, np.arange(size) % 2)
    result = bb.simulate(bb.Uniform(), world, rounds=2 * size, replicates=600, seed=0, log=True)
    logs = [result.log(replicate=replicate) for replicate in range(600)]
    order = np.array([log.row for log in logs], int).reshape(-1, size)
    assert (np.sort(order) == np.arange(size)).all()
    assert_frequencies(order[:, 0], np.full(size, 1 / size))
    assert_frequencies((order[:, 1] - order[:, 0]) % size - 1, np.full(size - 1, 1 / (size - 1)))
    assert (logs[0].reward == (logs[0].arm == logs[0].row % 2)).all()
    assert result.regret[0, 0, -1] == (1 - logs[0].reward).sum()


def test_text_columns_become_indicators():
    world = read(CSV)
    assert world.problem().x_names == ("intercept", "size", "colour=blue", "colour=red")
    assert world.table.tolist() == [[1, 1.5, 0, 1], [1, 2.5, 1, 0], [1, -3, 0, 1]]
    assert world.problem().labels == ("a", "b")


@pytest.mark.parametrize("text", [CSV + ",,\n,,\n", CSV.replace("\n", ",\n")])
def test_blank_rows_and_columns_are_dropped(text):
    assert read(text).table.tolist() == read(CSV).table.tolist()


@pytest.mark.parametrize(
    ("text", "options", "message"),
    [
        (CSV.replace(",", ";"), {}, "separator"),
        (CSV.replace(",", ";").replace(".", ","), {"sep": ";"}, "decimal=','"),
        (CSV.replace("2.5", "?"), {}, r"row 1 has '\?'"),
        (CSV.replace("2.5", ""), {}, "row 1 has nan"),
        (CSV.replace("blue", ""), {}, "missing in row 1"),
        (CSV.replace("blue", "Red "), {}, "only in case or spaces"),
        (pd.read_csv(io.StringIO(CSV)).to_csv(), {}, "index_col=0"),
    ],
)
def test_ambiguous_tables_name_the_cause(text, options, message):
    with pytest.raises(ValueError, match=message):
        read(text, **options)


@pytest.mark.extended
def test_shuttle(data):
    world = bb.envs.Classification(
        pd.read_csv(data / "shuttle.csv.gz").drop(columns="split"), "class"
    )
    policy = bb.Thompson(bb.models.LinearGaussian(noise=0.3))
    result = bb.simulate(policy, world, rounds=10_000, replicates=4, seed=0, progress=False)
    assert 700 < result.regret[0, :, -1].min() <= result.regret.max() < 1000


@pytest.mark.extended
def test_mushroom(data):
    world = bb.envs.Classification(pd.read_csv(data / "mushroom.csv.gz"), "class", intercept=False)
    assert world.problem().x_shape == (117,)
    policy = bb.Thompson(bb.models.LinearGaussian(noise=0.3))
    assert (
        bb.simulate(policy, world, rounds=2000, replicates=2, seed=0, progress=False).regret.max()
        < 150
    )
