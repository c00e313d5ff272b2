"""A ledger and its file, kept in step. Experiments and searches both write through it."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from bayesbandit.backend import lanes
from bayesbandit.storage.ledger import Entry, Ledger
from bayesbandit.storage.sqlite import File, Snapshot, Transaction


class Journal:
    """A `ledger` that threads take turns at, as do processes if it has a `file`."""

    def __init__(self, path: Any) -> None:
        self.ledger, self.file = Ledger(), None if path is None else File(path)
        self.lock = threading.RLock()
        self._transaction: Transaction | None = None

    @contextmanager
    def call(self, write: bool = True) -> Iterator[Ledger]:
        """One transaction, which starts from all that any process has recorded."""
        lanes.check_not_forked()
        with self.lock:
            if self.file is None or self._transaction is not None:
                yield self.ledger
                return
            try:
                with self.file.transaction(self.ledger, write) as self._transaction:
                    yield self.ledger
            finally:
                self._transaction = None

    def commit(
        self,
        entries: list[Entry],
        snapshot: Snapshot | None = None,
        then: Callable[[], None] = lambda: None,
    ) -> None:
        """Write entries, and only then keep them and call `then`, which must bear repeating."""
        ledger, transaction = self.ledger, self._transaction
        calls, vectors = len(ledger.calls), ledger.vector_count

        def keep() -> None:
            ledger.add(entries, calls, vectors)
            then()
            if transaction is not None:
                transaction.acknowledge()

        try:
            if transaction is not None:
                transaction.commit(ledger, entries, snapshot)
            keep()
        except KeyboardInterrupt:  # a call is kept whole or not at all
            if transaction is None or not transaction.connection.in_transaction:
                keep()
            raise

    def snapshot(self, after: int) -> Snapshot | None:
        """The file's snapshot, if it was taken after that many calls."""
        return None if self._transaction is None else self._transaction.checkpoint(after)
