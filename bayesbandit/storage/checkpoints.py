"""A folder in which a study saves its blocks, so that the same call can resume it."""

import io
import json
import os
import time
import uuid
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import jax
import numpy as np

from bayesbandit.data.checks import StorageError
from bayesbandit.storage import identity
from bayesbandit.storage.identity import build

FORMAT = 1
SAVE_SECONDS = 30.0
_CLAIM_SECONDS = 5.0
_RULE = "stop.control"  # a setting that the stopping rule of 0.1.0 lacked
_OLD_FLAGS = "diagnostics/not finite at site "  # 0.1.0 saved these, which were always false

Arrays = dict[str, np.ndarray]


class Checkpoint:
    """Opens the folder, and checks that it holds this study or none.

    Parameters
    ----------
    settings
        What the study is, in terms that last across releases.
    programs
        A digest of each policy's traced code, which notices more, but only within one build.

    Attributes
    ----------
    has_old_rule
        Whether it holds a study with the stopping rule of 0.1.0, which must not be extended.
    """

    def __init__(self, path: Any, settings: dict[str, Any], programs: dict[str, str]) -> None:
        if not isinstance(path, str | os.PathLike):
            raise TypeError(f"checkpoint must be the path of a folder, but it is {path!r}.")
        self.folder = Path(path).expanduser()
        given = settings | {f"the code of {name} in {build()}": programs[name] for name in programs}
        about = self.folder / "study.json"
        with self._reporting(about):
            self.folder.mkdir(parents=True, exist_ok=True)
            if any(self.folder.glob("[!.]*")) and not about.exists():
                raise StorageError(f"{self.folder} holds other files. Give a new folder.")
            stored = _claimed(about, {"format": FORMAT, "study": given})
            if stored["format"] > FORMAT:
                raise StorageError(f"{self.folder} has a newer format. Upgrade bayesbandit.")
            known = stored.get("study", {})
        self.has_old_rule = known.get("stop") == "StopRule" and _RULE not in known
        if self.has_old_rule:
            known = known | {_RULE: "None", "stop.constant_rates": "False"}
            del known["replicates"]  # so that the finished ones can be asked for
        if (found := identity.difference(known, given)) is not None:
            found = found.partition(f" in {build()}")[0] + (" differs" if build() in found else "")
            raise ValueError(
                f"{self.folder} holds another study: {found}. Repeat the first call, or give a new "
                "folder."
            )
        if identity.is_first_release(known):
            given = {name: value for name, value in given.items() if name != identity.RELEASE}
        if not (self.has_old_rule or known.keys() >= given.keys()):
            self._write(about, json.dumps({"format": FORMAT, "study": given | known}).encode())

    def save(self, run: int, block: range, outputs: Arrays, paused: Arrays | None) -> None:
        """Keep a block's outputs so far, and unless it is finished, what it needs to go on."""
        data, arrays = io.BytesIO(), outputs | (paused or {})
        np.savez(data, **arrays)  # type: ignore[arg-type]
        self._write(self._file(run, block, "paused" if paused else "done"), data.getvalue())
        if not paused:
            self._file(run, block, "paused").unlink(missing_ok=True)

    def finished(self, run: int) -> Iterator[tuple[range, Arrays]]:
        """The outputs of every finished block, whatever its size."""
        for file in sorted(self.folder.glob(f"{run}-*-*.done.npz")):
            yield range(*map(int, file.name.partition(".")[0].split("-")[1:])), self._read(file)

    def paused(self, run: int, block: range) -> Arrays | None:
        """What was last saved of this unfinished block."""
        file = self._file(run, block, "paused")
        return self._read(file) if file.exists() else None

    def _file(self, run: int, block: range, state: str) -> Path:
        return self.folder / f"{run}-{block.start}-{block.stop}.{state}.npz"

    def _read(self, file: Path) -> Arrays:
        with self._reporting(file), file.open("rb") as stream:
            arrays = np.load(stream, allow_pickle=False)
            return {name: arrays[name] for name in arrays if not name.startswith(_OLD_FLAGS)}

    def _write(self, file: Path, data: bytes) -> None:
        """The file is whole or as it was, whenever the process dies."""
        draft = self.folder / f".{uuid.uuid4().hex}"
        with self._reporting(file):
            try:
                with draft.open("wb") as stream:
                    stream.write(data)
                    stream.flush()
                    os.fsync(stream.fileno())
                draft.replace(file)
            finally:
                draft.unlink(missing_ok=True)

    @contextmanager
    def _reporting(self, file: Path) -> Iterator[None]:
        try:
            yield
        except StorageError:
            raise
        except OSError as error:
            raise StorageError(f"{file} could not be used: {error}.") from error
        except (zipfile.BadZipFile, EOFError, ValueError, KeyError, TypeError) as error:
            fix = "Delete it, to play that block again" if file.suffix == ".npz" else None
            raise StorageError(f"{file} is damaged. {fix or 'Give a new folder'}.") from error


def is_from_first_release(path: Any) -> bool:
    """Whether a folder holds a study of 0.1.0, which must go on with the models of that release."""
    try:
        return identity.is_first_release(
            json.loads(Path(path, "study.json").expanduser().read_bytes())["study"]
        )
    except (OSError, ValueError, KeyError, TypeError):
        return False  # opening it reports any fault


def _claimed(file: Path, own: dict[str, Any]) -> Any:
    """What the file holds, which is `own` if this process is the first to make it."""
    try:
        with file.open("xb") as stream:
            stream.write(json.dumps(own).encode())
            stream.flush()
            os.fsync(stream.fileno())
    except FileExistsError:
        deadline = time.monotonic() + _CLAIM_SECONDS
        while not file.stat().st_size and time.monotonic() < deadline:
            time.sleep(0.01)
        if not file.stat().st_size:  # its maker died before writing
            file.unlink(missing_ok=True)
            return _claimed(file, own)
    return json.loads(file.read_bytes())


def restored(like: jax.Array, array: Any) -> jax.Array:
    """The reverse of `identity.plain`, on the devices of `like`."""
    if identity.is_key(like):
        array = jax.random.wrap_key_data(array, impl=jax.random.key_impl(like))
    return jax.device_put(array, like.sharding if like.committed else None)
