"""A ledger in one SQLite file. docs/storage.md describes the tables."""

import io
import itertools
import json
import os
import sqlite3
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from bayesbandit.data import checks
from bayesbandit.data.checks import StorageError
from bayesbandit.data.schema import Schema
from bayesbandit.storage.ledger import PENDING, Call, Entry, Ledger, Setup

FORMAT = 2
_APPLICATION = 0x42616E64  # "Band"
_WAIT_SECONDS = 60
_ROWS_AT_ONCE = 50_000
_LARGEST_CHECKPOINT = 500_000_000  # SQLite refuses a value of over 1e9 bytes
_TABLES = {
    "calls": "call INTEGER PRIMARY KEY, kind TEXT NOT NULL, time REAL NOT NULL, details TEXT",
    "vectors": "vector INTEGER PRIMARY KEY, probs BLOB NOT NULL",
    "pulls": "id INTEGER PRIMARY KEY, call INTEGER NOT NULL, arm INTEGER NOT NULL, "
    "propensity REAL, vector INTEGER NOT NULL, round INTEGER NOT NULL, span INTEGER NOT NULL, x",
    "rewards": "arrival INTEGER PRIMARY KEY, id INTEGER NOT NULL, call INTEGER NOT NULL, "
    "count REAL NOT NULL, variance REAL, reward",
    "checkpoint": "call INTEGER NOT NULL, layout TEXT NOT NULL, arrays BLOB NOT NULL",
}
# Each format's steps from the one before. A new file is made in format 1, and then takes them all.
_MIGRATIONS = {
    2: (
        "ALTER TABLE pulls ADD COLUMN unit",
        "ALTER TABLE pulls ADD COLUMN time REAL",
        "ALTER TABLE rewards ADD COLUMN time REAL",
        "ALTER TABLE rewards ADD COLUMN metrics BLOB",
        "CREATE INDEX pulls_by_unit ON pulls (unit) WHERE unit IS NOT NULL",
    )
}
_PULL = ("id", "call", "arm", "propensity", "vector", "round", "span", "x")
_REWARD = ("id", "rewarded", "count", "variance", "reward")
_COLUMNS = {"pulls": ", ".join(_PULL), "rewards": "id, call, count, variance, reward"}
_ADVICE = {
    "SQLITE_FULL": "The disk is full. Free some space and repeat the call.",
    "SQLITE_IOERR": "The disk may be full or failing. Free some space and repeat the call.",
    "SQLITE_BUSY": "Another process has held the file for too long. Repeat the call.",
    "SQLITE_READONLY": "The file or its folder is read-only, or the file was moved.",
    "SQLITE_CANTOPEN": "Check that the file and its folder exist, and may be written to.",
    "SQLITE_NOTADB": "It is not a bayesbandit experiment. Choose another path.",
    "SQLITE_CORRUPT": "The file is damaged or cut short. Restore it from a copy.",
}


class Snapshot(NamedTuple):
    """The policy's arrays after a call. It only saves time: the rows determine them."""

    call: int
    code: str
    arrays: list[np.ndarray]


class File:
    """The SQLite file at `path`. It is open only during a transaction, so it needs no closing."""

    def __init__(self, path: Any) -> None:
        if not isinstance(path, str | os.PathLike) or str(path) in ("", ":memory:"):
            raise TypeError(f"path must be a file's name, or None, but it is {checks.brief(path)}.")
        self.path = Path(path).expanduser().absolute()
        self._arrivals = 0

    @contextmanager
    def transaction(self, ledger: Ledger, write: bool) -> Iterator["Transaction"]:
        """Lock the file, and bring `ledger` up to date with it."""
        mode = "rw" if ledger.calls else "rwc"
        try:
            with closing(
                sqlite3.connect(
                    f"{self.path.as_uri()}?mode={mode}",
                    timeout=_WAIT_SECONDS,
                    isolation_level=None,
                    uri=True,
                )
            ) as connection:
                connection.execute("BEGIN IMMEDIATE" if write else "BEGIN")
                transaction = Transaction(self, connection)
                transaction.load(ledger)
                yield transaction
        except sqlite3.Error as error:
            kind = "_".join(getattr(error, "sqlite_errorname", "").split("_")[:2])
            raise self.error(kind, f" ({error})") from error

    def error(self, kind: str, detail: str = "") -> StorageError:
        advice = _ADVICE.get(kind, _ADVICE["SQLITE_CORRUPT"])
        return StorageError(f"{self.path} could not be used{detail}. {advice} Nothing was changed.")


class Transaction:
    """The reads and writes of one call. Closing its connection undoes what was not committed."""

    def __init__(self, file: File, connection: sqlite3.Connection) -> None:
        self.file, self.execute, self.connection = file, connection.execute, connection
        self.is_new, self._format = False, 1

    def load(self, ledger: Ledger) -> None:
        """Read what `ledger` lacks."""
        known = len(ledger.calls)
        self.is_new = not known and self._is_empty()
        if self.is_new:
            return
        self._check(thorough=not known)
        calls = self.execute("SELECT kind, time, details FROM calls WHERE call >= ?", [known])
        if known and (calls.fetchone() or [])[:2] != ledger.calls[-1][:2]:
            raise StorageError(
                f"{self.file.path} was replaced while this experiment had it open. Open it again."
            )
        for kind, time, details in calls:
            ledger.add_call(Call(kind, time, details and _details(kind, json.loads(details))))
        if not ledger.calls:
            raise self.file.error("SQLITE_CORRUPT")
        vectors = self.execute("SELECT probs FROM vectors WHERE vector >= ?", [ledger.vector_count])
        for size, group in itertools.groupby((probs for (probs,) in vectors), len):
            ledger.add_vectors(_array(list(group), (size // 8,)))
        for cells in self._chunks(
            f"SELECT {_COLUMNS['pulls']} FROM pulls WHERE id >= ?", ledger.size
        ):
            rows = np.zeros(len(cells[0]), ledger.rows.dtype)
            rows["reward"] = np.nan
            ledger.put_rows(_filled(rows, _PULL, cells))
        for arrivals, *cells in self._chunks(
            f"SELECT arrival, {_COLUMNS['rewards']} FROM rewards WHERE arrival > ?",
            self.file._arrivals,
        ):
            latest_first = _filled(ledger.rows[list(cells[0])], _REWARD, cells)[::-1]
            ledger.put_rows(latest_first[np.unique(latest_first["id"], return_index=True)[1]])
            self.file._arrivals = arrivals[-1]

    def checkpoint(self, after: int) -> Snapshot | None:
        found = self.execute("SELECT * FROM checkpoint WHERE call > ?", [after]).fetchone()
        if found is None:
            return None
        with np.load(io.BytesIO(found[2])) as archive:
            return Snapshot(found[0], found[1], list(archive.values()))

    def commit(self, ledger: Ledger, entries: list[Entry], checkpoint: Snapshot | None) -> None:
        """Write entries that `ledger` does not yet hold."""
        if self.is_new:
            self.execute(f"PRAGMA application_id = {_APPLICATION}")
            for name, columns in _TABLES.items():
                self.execute(f"CREATE TABLE {name} ({columns})")
        self._migrate()
        for number, ((kind, time, details), rows, vectors) in enumerate(entries, ledger.next_call):
            text = None if details is None else json.dumps(_plain(details), ensure_ascii=False)
            self.execute("INSERT INTO calls VALUES (?, ?, ?, ?)", (number, kind, time, text))
            if vectors is not None:
                self.connection.executemany(
                    "INSERT INTO vectors VALUES (?, ?)",
                    enumerate((v.astype("<f8").tobytes() for v in vectors), ledger.vector_count),
                )
            if rows is not None:
                self._insert("pulls", rows[rows["call"] == number], _PULL)
                self._insert("rewards", rows[rows["rewarded"] != PENDING], _REWARD)
        if checkpoint and sum(array.nbytes for array in checkpoint.arrays) < _LARGEST_CHECKPOINT:
            archive = io.BytesIO()
            np.savez(archive, *checkpoint.arrays)
            self.execute("DELETE FROM checkpoint")
            self.execute(
                "INSERT INTO checkpoint VALUES (?, ?, ?)", (*checkpoint[:2], archive.getvalue())
            )
        self._arrivals = self._one("SELECT coalesce(max(arrival), 0) FROM rewards")
        self.execute("COMMIT")

    def acknowledge(self) -> None:
        """Note that the ledger now holds what was committed. Otherwise it is read back later."""
        self.file._arrivals = self._arrivals

    def _migrate(self) -> None:
        """Within the transaction of the first write, so that it is done whole or not at all."""
        for number in range(self._format + 1, FORMAT + 1):
            for step in _MIGRATIONS[number]:
                self.execute(step)
            self.execute(f"PRAGMA user_version = {number}")
        self._format = FORMAT

    def _is_empty(self) -> bool:
        self._one("PRAGMA schema_version")  # reading first undoes an interrupted write
        return self.file.path.stat().st_size == 0

    def _check(self, thorough: bool) -> None:
        if self._one("PRAGMA application_id") != _APPLICATION:
            raise self.file.error("SQLITE_NOTADB")
        self._format = self._one("PRAGMA user_version")
        if self._format > FORMAT:
            raise StorageError(
                f"{self.file.path} has format {self._format}, and this release reads up to "
                f"{FORMAT}. Upgrade bayesbandit. Nothing was changed."
            )
        # SQLite reads the missing end of a last page as zeros.
        if thorough and (
            self.file.path.stat().st_size % self._one("PRAGMA page_size")
            or self._one("PRAGMA quick_check(1)") != "ok"
        ):
            raise self.file.error("SQLITE_CORRUPT")

    def _one(self, query: str) -> Any:
        return self.execute(query).fetchall()[0][0]

    def _chunks(self, query: str, start: int) -> Iterator[list[Any]]:
        cursor = self.execute(query, [start])
        while found := cursor.fetchmany(_ROWS_AT_ONCE):
            yield [[row[i] for row in found] for i in range(len(found[0]))]

    def _insert(self, table: str, rows: np.ndarray, fields: tuple[str, ...]) -> None:
        for start in range(0, len(rows), _ROWS_AT_ONCE):
            chunk = rows[start : start + _ROWS_AT_ONCE]
            columns = [_cells(chunk, name) for name in fields]
            marks = ", ".join("?" * len(fields))
            self.connection.executemany(
                f"INSERT INTO {table} ({_COLUMNS[table]}) VALUES ({marks})",
                zip(*columns, strict=True),
            )


def _cells(rows: np.ndarray, name: str) -> list[Any]:
    """One number for each row, or the bytes of several."""
    if name not in (rows.dtype.names or ()):
        return [None] * len(rows)
    values = rows[name].reshape(len(rows), -1)
    if values.shape[1] == 1:
        return values[:, 0].tolist()
    return np.ascontiguousarray(values, "<f8").view(f"V{8 * values.shape[1]}")[:, 0].tolist()


def _array(cells: Any, shape: tuple[int, ...], dtype: Any = float) -> np.ndarray:
    """The reverse of `_cells`. NULL is NaN."""
    packed = isinstance(cells[0], bytes)
    values = np.frombuffer(b"".join(cells), "<f8") if packed else np.array(cells, dtype)
    return values.reshape(len(cells), *shape)


def _filled(rows: np.ndarray, fields: tuple[str, ...], cells: list[Any]) -> np.ndarray:
    for name, column in zip(fields, cells, strict=True):
        if name in (rows.dtype.names or ()):
            rows[name] = _array(column, rows[name].shape[1:], rows[name].dtype)
    return rows


def _plain(details: Any) -> Any:
    if not isinstance(details, Setup):
        return details
    return details._asdict() | {"features": details.features and details.features.as_json()}


def _details(kind: str, plain: Any) -> Any:
    """The reverse of `_plain`."""
    if kind != "setup":
        return plain
    features = plain["features"] and Schema.from_json(plain["features"])
    return Setup(**{name: _tuples(value) for name, value in plain.items()})._replace(
        features=features
    )


def _tuples(value: Any) -> Any:
    return tuple(map(_tuples, value)) if isinstance(value, list) else value
