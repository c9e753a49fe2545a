"""Keeping commands that run at once out of each other's files."""

import contextlib
import itertools
from collections.abc import Iterator
from pathlib import Path

import filelock

from fastdet.data.layout import RUNS

LOCK_FILE = ".fastdet-lock"


@contextlib.contextmanager
def new_run(command: str) -> Iterator[Path]:
    """Make a folder in runs/ that no other command is given. It is removed if it stays empty."""
    with _made(Path(RUNS)):
        for number in itertools.count(1):
            path = Path(RUNS, command if number == 1 else f"{command}-{number}")
            with contextlib.suppress(FileExistsError):
                path.mkdir(parents=True)  # of those who try at once, only one succeeds
                break
        try:
            yield path
        finally:
            _remove_if_empty(path)


def claimed_folder(folder: Path) -> contextlib.AbstractContextManager[None]:
    return _locked(folder / LOCK_FILE, folder)


def claimed_file(path: Path) -> contextlib.AbstractContextManager[None]:
    return _locked(path.with_name(f"{LOCK_FILE}-{path.name}"), path)


@contextlib.contextmanager
def _locked(lock_file: Path, claimed: Path) -> Iterator[None]:
    """The system frees the lock of a killed process, and filelock keeps it from forked workers, who may live on."""
    with _made(lock_file.parent):
        lock = filelock.FileLock(lock_file.absolute(), thread_local=False)  # any thread may close a stream
        try:
            lock.acquire(blocking=False)
        except filelock.Timeout:
            raise FileExistsError(
                f"{claimed} is in use by another fastdet command; wait for that to end, or choose another --out"
            ) from None
        try:
            yield
        finally:
            if lock.is_locked:  # not in a forked child
                # While it is held: whoever has opened it meanwhile sees that it is gone, and makes a new one.
                with contextlib.suppress(OSError):
                    Path(lock.lock_file).unlink()
                lock.release()


@contextlib.contextmanager
def _made(folder: Path) -> Iterator[None]:
    """Make the folder and its parents, and afterwards remove the new ones that are empty."""
    if folder.is_file():
        raise FileExistsError(f"{folder} is a file, not a folder; choose another --out")
    missing = [path.absolute() for path in (folder, *folder.parents) if not path.exists()]
    try:
        folder.mkdir(parents=True, exist_ok=True)
        yield
    finally:
        for path in missing:
            _remove_if_empty(path)


def _remove_if_empty(folder: Path) -> None:
    with contextlib.suppress(OSError):
        folder.rmdir()
