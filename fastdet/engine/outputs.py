"""The folder that predict, eval or assign saves in. It may also hold the user's files, which are never touched."""

import contextlib
import hashlib
import json
import logging
import os
import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from fastdet.data.layout import OUTPUT_MARK, head_of
from fastdet.engine.claims import LOCK_FILE, claimed_folder
from fastdet.engine.files import check_inputs_safe, check_replaceable, remove_drafts, replacing

LEDGER = ".fastdet-files"  # a line for each file written: ["its path in the folder", "its SHA-256"]
_MARK_TEXT = "fastdet saves here, and does not read this folder as data.\n"  # the marks of 0.1.0 are empty
_YOLO_ROWS = re.compile(rb"(\d+( \d\.\d{6}){4}\r?\n)*")


@contextlib.contextmanager
def output_folder(
    out: str | Path | None, names: Sequence[str], *, overwrite: bool, inputs: Iterable[Path] = ()
) -> Iterator["OutputFolder | None"]:
    """Lock the folder, and refuse it unless the files and subfolders of these names may be written."""
    if out is None:
        yield None
        return
    path = Path(out).expanduser()
    with claimed_folder(path):
        check_inputs_safe(paths := [path / name for name in names], inputs)
        folder = OutputFolder(path, names)
        folder.check_free(name for name in names if not (path / name / OUTPUT_MARK).exists())
        check_replaceable(paths, overwrite=overwrite)
        try:
            yield folder
        except BaseException:
            folder.unmark_if_unused()
            raise
        folder.name_leftovers()


class OutputFolder:
    """A file is fastdet's only if the ledger has its name and contents. One that was edited is the user's."""

    def __init__(self, path: Path, names: Sequence[str]) -> None:
        self.path, self._ledger = path, path / LEDGER
        self._entries = set(_read_ledger(self._ledger))
        self._new_marks, self._has_written = list[Path](), False
        self._subfolders = [path / name for name in names if (path / name / OUTPUT_MARK).exists()]
        loose = [path / name for name in names if (path / name).is_file()]
        nested = [file for subfolder in self._subfolders for file in _files_in(subfolder)]
        listed = {name for name, _ in self._entries}
        self._earlier = {
            file for file in loose + nested if self._name(file) in listed and self._entry(file) in self._entries
        }
        # 0.1.0 kept no ledger. What may be its work is replaced by a file of the same name, but never swept away.
        self._unproven = {
            file for file in loose + nested if self._name(file) not in listed and _may_be_from_0_1(path, file)
        }

    def check_free(self, names: Iterable[str]) -> None:
        for name in names:
            if os.path.lexists(path := self.path / name) and path not in self._earlier and path not in self._unproven:
                raise FileExistsError(
                    f"{path} exists, and is not from an earlier run, or was changed since; "
                    "move it, or choose another --out"
                )

    def begin(self) -> None:
        """Remove the earlier results. Call it only when the options and inputs have proved good."""
        if {entry.name for entry in self.path.iterdir()} <= {LOCK_FILE} and not self.path.samefile(Path.cwd()):
            self._mark(self.path)  # a folder of the user's stays unmarked
        self._unproven -= (loose := {file for file in self._unproven if file.parent == self.path})
        for file in self._earlier | loose:
            file.unlink()
        for folder in self.path, *{parent for own in self._subfolders for parent in _folders_in(own)}:
            remove_drafts(folder)
        emptied = {self.path / parent for file in self._earlier for parent in Path(self._name(file)).parents[:-1]}
        for folder in sorted(emptied, reverse=True):
            with contextlib.suppress(OSError):  # it has a mark, or the user's files
                folder.rmdir()
        if removed := set(map(self._name, self._earlier)):
            with replacing(self._ledger) as draft:
                draft.write_text("".join(_line(entry) for entry in sorted(self._entries) if entry[0] not in removed))
        self._earlier = set()

    def subfolder(self, name: str) -> Path:
        """Make it, so marked that it is never read back as data."""
        (folder := self.path / name).mkdir(exist_ok=True)
        self._mark(folder)
        return folder

    @contextlib.contextmanager
    def writing(self, name: str) -> Iterator[Path]:
        """Give a draft, as `replacing` does. Waiting for the disk would slow a command that saves thousands."""
        with replacing(path := self.path / name, sync=False) as draft:
            yield draft
            self.check_free([name])
            self._list((self._name(path), _digest(draft)))  # first, so that a kill leaves no file unlisted
        self._unproven.discard(path)

    @contextlib.contextmanager
    def leaving_to_others(self, *names: str) -> Iterator[None]:
        """For code that writes these files, or some of them, by itself."""
        self.check_free(names)
        try:
            yield
        finally:
            for path in (self.path / name for name in names):
                self._unproven.discard(path)
                if path.exists():
                    self._list(self._entry(path))

    def unmark_if_unused(self) -> None:
        for mark in [] if self._has_written else reversed(self._new_marks):
            mark.unlink(missing_ok=True)
            for folder in [] if mark.parent == self.path else sorted(_folders_in(mark.parent), reverse=True):
                with contextlib.suppress(OSError):
                    folder.rmdir()
        if self._ledger.exists() and not any(_read_ledger(self._ledger)):
            self._ledger.unlink()

    def name_leftovers(self) -> None:
        if self._unproven:
            logging.getLogger("fastdet").warning(
                "kept %d files, such as %s, that are not this run's: they may be yours, or from fastdet 0.1.0",
                len(self._unproven),
                min(self._unproven),
            )

    def _mark(self, folder: Path) -> None:
        if not (mark := folder / OUTPUT_MARK).exists():
            self._new_marks.append(mark)
        with replacing(mark, sync=False) as draft:
            draft.write_text(_MARK_TEXT)

    def _name(self, file: Path) -> str:
        return file.relative_to(self.path).as_posix()

    def _entry(self, file: Path) -> tuple[str, str]:
        return self._name(file), "" if file.is_symlink() else _digest(file)

    def _list(self, entry: tuple[str, str]) -> None:
        with self._ledger.open("a") as file:
            file.write(_line(entry))
        self._has_written = True


def _line(entry: tuple[str, str]) -> str:
    return "\n" + json.dumps(entry)  # the break comes first, in case the last line was cut short


def _read_ledger(path: Path) -> Iterator[tuple[str, str]]:
    for line in path.read_bytes().splitlines() if path.exists() else ():
        with contextlib.suppress(ValueError, TypeError):  # cut short by a kill or a full disk
            name, digest = json.loads(line)
            yield str(name), str(digest)


def _digest(path: Path) -> str:
    digest = hashlib.sha256()
    with path.open("rb") as file:
        while block := file.read(2**20):
            digest.update(block)
    return digest.hexdigest()


def _folders_in(folder: Path) -> list[Path]:
    """With itself, but without drafts or what links lead to."""
    return [Path(parent) for parent, _, _ in os.walk(folder) if not Path(parent).name.startswith(".fastdet-")]


def _files_in(folder: Path) -> list[Path]:
    entries = (entry for parent in _folders_in(folder) for entry in parent.iterdir())
    return [entry for entry in entries if entry.name != OUTPUT_MARK and entry.is_file()]


def _may_be_from_0_1(folder: Path, file: Path) -> bool:
    """That release marked only its subfolders. Its other files are told by their neighbours, or their first bytes."""

    def has_empty_mark(subfolder: str) -> bool:
        return (mark := folder / subfolder / OUTPUT_MARK).exists() and not mark.stat().st_size

    def starts(name: str, pattern: bytes) -> bool:
        return bool(re.match(pattern, head_of(str(folder / name), 64)))

    if file.is_symlink():
        return False
    match file.relative_to(folder).parts:
        case ["images" | "pictures" as subfolder, *_]:
            return has_empty_mark(subfolder) and file.suffix in (".jpg", ".png", ".mp4")
        case ["labels", *_]:
            return has_empty_mark("labels") and file.suffix == ".txt" and bool(_YOLO_ROWS.fullmatch(file.read_bytes()))
        case ["classes.txt"]:
            return has_empty_mark("labels")
        case ["objects.json"]:
            return has_empty_mark("pictures")
        case ["detections.json"]:
            return starts(file.name, rb'\[\r?\n(\{"path": |\])')
        case ["metrics.json" | "results.json" | "precision_recall.png" | "confusion.png"]:
            return not (folder / LEDGER).exists() and starts("metrics.json", rb'\{\r?\n  "AP": [^,]+,\r?\n  "AP50": ')
    return False
