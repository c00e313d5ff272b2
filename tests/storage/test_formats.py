"""Files of format 1 open whole, and become format 2 at their first write, or not at all."""

import signal
import sqlite3
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import pandas as pd
import pytest

from tests import released

DIES_WHILE_MIGRATING = """
import signal, sqlite3, sys
from tests import released
connect = sqlite3.connect

def doomed(*arguments, **options):
    connection = connect(*arguments, **options)
    connection.execute("PRAGMA cache_size = 0")  # so that half the work reaches the disk
    connection.set_trace_callback(lambda sql: sys.argv[2] in sql and signal.raise_signal(9))
    return connection

sqlite3.connect = doomed
released.revenue(sys.argv[1]).close_pending(500)
"""


@pytest.fixture
def path(tmp_path):
    return released.restore("revenue", tmp_path / "a.db")


def query(path, sql):
    with closing(sqlite3.connect(path)) as connection, connection:
        return connection.execute(sql).fetchall()


def test_reading_changes_nothing_and_writing_migrates(path):
    before = path.read_bytes()
    live, other = released.revenue(path), released.revenue(path)
    log = live.log(pending=500)
    assert path.read_bytes() == before
    live.close_pending(500)
    assert query(path, "PRAGMA user_version") == [(2,)]
    assert query(path, "SELECT count(*) FROM pulls WHERE unit IS NULL AND time IS NULL") == [(8,)]
    for experiment in (other, released.revenue(path)):
        pd.testing.assert_frame_equal(experiment.log(), log)


@pytest.mark.parametrize(
    "step", ["ADD COLUMN metrics", pytest.param("INSERT INTO rewards", marks=pytest.mark.extended)]
)
@pytest.mark.extended
def test_a_migration_that_is_killed_loses_nothing(step, path):
    log = released.revenue(path).log()
    command = [sys.executable, "-c", DIES_WHILE_MIGRATING, path, step]
    assert subprocess.run(command, cwd=Path(__file__).parents[2]).returncode == -signal.SIGKILL
    live = released.revenue(path)
    pd.testing.assert_frame_equal(live.log(), log)
    assert query(path, "PRAGMA user_version") == [(1,)]
    assert live.close_pending(500) == 2


def test_of_two_rewards_for_a_pull_the_later_holds(path):
    released.revenue(path).close_pending(500)
    query(
        path,
        "INSERT INTO rewards SELECT NULL, id, call, 1, 0, 450, 0, NULL FROM rewards WHERE id = 6",
    )
    assert released.revenue(path).log().reward[6:].tolist() == [450, 500]
