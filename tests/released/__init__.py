"""Files that 0.1.0 wrote, and the lines that made them. Every release must open them."""

import sqlite3
from contextlib import closing
from pathlib import Path
from shutil import copytree

import bayesbandit as bb

FOLDER = Path(__file__).parent


def restore(name, path):
    """A stored experiment from its SQL, or a copy of a checkpoint's folder."""
    if (FOLDER / name).is_dir():
        return copytree(FOLDER / name, path)
    with closing(sqlite3.connect(path)) as connection:
        connection.executescript((FOLDER / f"{name}.sql").read_text(encoding="utf-8"))
    return path


def regression(path, **settings):
    model = bb.models.LinearGaussian(**settings)
    return bb.Experiment(bb.Thompson(model), ["a", "b"], seed=0, path=path)


def revenue(path):
    return bb.Experiment(bb.Thompson(bb.models.NormalNormal()), ["a", "b"], seed=0, path=path)


def visitors(folder, **settings):
    model = bb.models.LinearGaussian(arms=2, **settings)
    world = model.environment(context=lambda key: bb.random.normal(key, (2,)))
    policy = bb.Thompson(model)
    return bb.simulate(policy, world, rounds=20, replicates=4, record=2, seed=0, checkpoint=folder)
