"""A progress bar that appears only when a job turns out to be long."""

import time
from collections.abc import Callable
from typing import Any

_PATIENCE_SECONDS = 3
_LAYOUT = "{l_bar}{bar}| {elapsed}<{remaining}"


class Progress:
    """`wanted` forces the bar on or off. One that was not asked for is erased at the end."""

    def __init__(
        self, wanted: bool | None, title: str, total: int, done: Callable[[], int]
    ) -> None:
        self._wanted, self._title, self._total, self._done = wanted, title, total, done
        self._began = time.perf_counter()
        self._bar: Any = None

    def refresh(self) -> None:
        done = self._done()
        is_long = time.perf_counter() - self._began > _PATIENCE_SECONDS and 0 < done < self._total
        if self._bar is None and (is_long if self._wanted is None else self._wanted):
            from tqdm import tqdm

            stays = bool(self._wanted)
            self._bar = tqdm(total=self._total, desc=self._title, leave=stays, bar_format=_LAYOUT)
        if self._bar is not None:
            self._bar.update(done - self._bar.n)

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()
