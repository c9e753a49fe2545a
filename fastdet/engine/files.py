"""Writing without losing anything."""

import contextlib
import errno
import os
import shutil
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path

from fastdet.engine.claims import LOCK_FILE

DRAFT_PREFIX = ".fastdet-draft-"
NO_ROOM = errno.ENOSPC, errno.EDQUOT, errno.EFBIG


@contextlib.contextmanager
def replacing(path: Path, *, sync: bool = True) -> Iterator[Path]:
    """Give a draft to write. It takes the path's place only if the block ends well, and with `sync` is on the disk."""
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=path.parent, prefix=DRAFT_PREFIX) as folder:
            yield (draft := Path(folder, path.name))
            if sync:
                with draft.open("rb") as file:
                    os.fsync(file.fileno())
            draft.replace(path)
    except OSError as error:
        if error.errno in NO_ROOM and (error.filename is None or DRAFT_PREFIX in str(error.filename)):
            error.filename = str(path)
        raise


def remove_drafts(folder: Path) -> None:
    """Those of a command that was killed. The caller holds the folder's lock."""
    if any(folder.glob(f"{LOCK_FILE}-*")):  # one may be that of an export, which locks only its file
        return
    for draft in folder.glob(f"{DRAFT_PREFIX}*"):
        shutil.rmtree(draft)


def check_inputs_safe(paths: Iterable[Path], inputs: Iterable[Path]) -> None:
    """Refuse to write over an input, or into a folder of outputs that holds one."""
    existing = {path.resolve(): path for path in paths if path.exists()}
    for source in inputs if existing else ():
        for place in (resolved := source.resolve(), *resolved.parents):
            if place in existing:
                raise FileExistsError(
                    f"writing {existing[place]} could replace the input {source}; choose another --out"
                )


def check_replaceable(paths: Iterable[Path], *, overwrite: bool) -> None:
    for path in paths:
        if path.exists() and not overwrite:
            raise FileExistsError(f"{path} exists; choose another --out, or pass --overwrite")
