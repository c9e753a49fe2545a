"""What is wrong with a data set, and what of it goes unused."""

import dataclasses
import logging
import os
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

MOST_EXAMPLES = 3


class Problem(NamedTuple):
    file: Path
    line: int | None  # JSON has none to speak of, so its messages name the record
    message: str
    is_error: bool = True  # otherwise the rest is usable

    @property
    def place(self) -> str:
        """From the working folder, if it lies below that."""
        file = str(self.file).removeprefix(os.path.join(os.getcwd(), ""))
        return f"{file}:{self.line}" if self.line else file

    def __str__(self) -> str:
        return f"{self.place}: {self.message}"


@dataclasses.dataclass
class LeftOut:
    what: str  # in the plural, such as "images"
    reason: str
    count: int = 0
    files: list[str] = dataclasses.field(default_factory=list)  # those, or the ones that hold them

    def __str__(self) -> str:
        return f"{counted(self.count, self.what)} ({self.reason})"


class Account:
    """A problem is given as a template and its values. Those with one template are of one kind."""

    def __init__(self) -> None:
        self._problems: list[tuple[str, Problem]] = []
        self._left_out: dict[tuple[str, str], LeftOut] = {}
        self.settled: set[str] = set()  # the files that are used, or whose reason is given

    @property
    def problems(self) -> list[Problem]:
        return [problem for _, problem in self._problems]

    @property
    def left_out(self) -> list[LeftOut]:
        return list(self._left_out.values())

    def error(self, file: str | Path, line: int | None, template: str, *values: object) -> None:
        self._problems.append((template, Problem(Path(file), line, template.format(*values))))
        self.settled.add(str(file))

    def warn(self, file: str | Path, line: int | None, template: str, *values: object) -> None:
        self._problems.append((template, Problem(Path(file), line, template.format(*values), is_error=False)))

    def unreadable(self, file: str | Path, error: Exception, *, is_error: bool = True) -> None:
        """The error's message may begin with the file's name."""
        cause = str(error).removeprefix(f"{file}: ")
        if cause.startswith(f"{file} "):
            cause = "it" + cause.removeprefix(str(file))
        (self.error if is_error else self.warn)(file, getattr(error, "lineno", None), "{}", cause)
        self._problems[-1] = cause.partition(":")[0], self._problems[-1][1]

    def leave_out(self, what: str, reason: str, files: Iterable[str], *, is_problem: bool = False) -> None:
        """Whole files or folders. It is a problem if the user probably meant them to be used."""
        files = list(files)
        self.settled.update(files)
        self._add(what, reason, len(files), files)
        for file in files if is_problem else ():
            self.warn(file, None, f"it is left out: {_escaped(reason)}")

    def leave_out_part(self, what: str, reason: str, file: str | Path, count: int = 1) -> None:
        """Rows, shapes or annotations of a file."""
        self._add(what, reason, count, [str(file)])

    def _add(self, what: str, reason: str, count: int, files: list[str]) -> None:
        if count:
            entry = self._left_out.setdefault((what, reason), LeftOut(what, reason))
            entry.count += count
            entry.files += files if entry.files[-1:] != files else ()

    def lines(self, *, errors: bool, ignored: Collection[Path] = ()) -> Iterator[str]:
        """Give one for each kind of error, or of warning."""
        kinds: dict[str, list[Problem]] = {}
        for kind, problem in self._problems:
            if problem.is_error == errors and problem.file not in ignored:
                kinds.setdefault(kind, []).append(problem)
        for first, *others in kinds.values():
            places = list(dict.fromkeys(own.place for own in others if own.place != first.place))
            elsewhere = f", such as {examples(places)}" if places else ""
            yield f"{first} ({len(others):,} more of this kind{elsewhere})" if others else str(first)

    def refuse_errors(self, ignored: Collection[Path] = ()) -> None:
        if lines := list(self.lines(errors=True, ignored=ignored)):
            more = f". `fastdet check` lists {len(lines) - 1} more kinds of error" if len(lines) > 1 else ""
            raise ValueError(lines[0] + more)

    def log_warnings(self) -> None:
        for line in self.lines(errors=False):
            logging.getLogger("fastdet").warning("%s", line)


def counted(count: int, plural: str) -> str:
    return f"{count:,} {plural.removesuffix('s') if count == 1 else plural}"


def examples(paths: Collection[str]) -> str:
    """Name the first few, each by its folder and name."""
    first = (os.path.join(*Path(path).parts[-2:]) for path, _ in zip(paths, range(MOST_EXAMPLES), strict=False))
    return ", ".join(first) + (", ..." if len(paths) > MOST_EXAMPLES else "")


def _escaped(text: str) -> str:
    return text.replace("{", "{{").replace("}", "}}")
