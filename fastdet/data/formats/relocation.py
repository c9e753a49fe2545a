"""Finding what a description or a list names, which may be by another machine's folders or in another letter case."""

import functools
import itertools
import os
from collections.abc import Iterator, Sequence
from pathlib import PureWindowsPath


class Relocator:
    def __init__(self, home: str, bases: Sequence[str] = ()) -> None:
        """A path is tried from each of `bases` and from `home`, and then by ever shorter ends below `home`."""
        self._home, self._bases = home, [*bases, home]
        self._folders: dict[str, str] = {}  # as written, and as found
        self._listing = functools.cache(_names_in)

    def find(self, written: str) -> str | None:
        folder, _, name = written.replace("\\", "/").rpartition("/")
        if folder in self._folders and os.path.exists(path := f"{self._folders[folder]}/{name}"):
            return path  # as for all but a few lines of a list
        places = list(map(os.path.normpath, self._places(written)))
        found = next(itertools.chain(filter(os.path.exists, places), filter(None, map(self.in_any_case, places))), None)
        if found and os.path.isfile(found):
            self._folders[folder] = os.path.dirname(found)
        return found

    def in_any_case(self, path: str) -> str | None:
        if os.path.exists(path):
            return path
        folder, name = os.path.split(path)
        parent = self.in_any_case(folder) if name else None
        return os.path.join(parent, own) if parent and (own := self._listing(parent).get(name.casefold())) else None

    def _places(self, written: str) -> Iterator[str]:
        path = PureWindowsPath(written)  # it takes either separator
        parts = [part for part in path.parts[bool(path.anchor) :] if part != ".."]
        # A folder's last name alone, such as "images", says too little.
        ends = [
            os.path.join(self._home, *parts[start:])
            for start in range(len(parts) - (len(parts) > 1 and not path.suffix))
        ]
        if written.startswith(".."):  # Roboflow writes ../train/images for ./train/images
            yield from ends[:1]
        yield from (os.path.join(base, path.as_posix()) for base in self._bases)
        yield from ends


def _names_in(folder: str) -> dict[str, str]:
    try:
        return {name.casefold(): name for name in sorted(os.listdir(folder))}
    except OSError:
        return {}
