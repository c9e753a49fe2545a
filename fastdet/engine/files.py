"""Writing without losing anything."""

import contextlib
import os
import shutil
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path

from fastdet.data.layout import OUTPUT_MARK

DRAFT_PREFIX = ".fastdet-draft-"


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Give a draft to write. It takes the path's place only if the block ends well."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=path.parent, prefix=DRAFT_PREFIX) as folder:
        yield (draft := Path(folder, path.name))
        with draft.open("rb") as file:
            os.fsync(file.fileno())
        draft.replace(path)


def check_writable(paths: Iterable[Path], *, overwrite: bool, inputs: Iterable[Path] = ()) -> None:
    """Refuse to replace what exists, and always to write over an input or into its folder of outputs."""
    existing = {path.resolve(): path for path in paths if path.exists()}
    for source in inputs if existing else ():
        for place in (resolved := source.resolve(), *resolved.parents):
            if place in existing:
                raise FileExistsError(
                    f"writing {existing[place]} could replace the input {source}; choose another --out"
                )
    for path in existing.values():
        if path.is_dir() and not (path / OUTPUT_MARK).exists():
            raise FileExistsError(f"{path} exists, and is not from an earlier run; choose another --out")
    if existing and not overwrite:
        raise FileExistsError(f"{next(iter(existing.values()))} exists; choose another --out, or pass --overwrite")


def mark_if_new(folder: Path) -> None:
    """Make a command's output folder, so marked that it is never read back as data. A user's own stays unmarked."""
    folder.mkdir(parents=True, exist_ok=True)
    if not any(folder.iterdir()) and not folder.samefile(Path.cwd()):
        (folder / OUTPUT_MARK).touch()


def fresh_folder(path: Path) -> None:
    """Make it, or empty that of an earlier run, which check_writable has allowed."""
    if (path / OUTPUT_MARK).exists():
        shutil.rmtree(path)
    path.mkdir(parents=True)
    (path / OUTPUT_MARK).touch()
