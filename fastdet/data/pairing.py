"""Finding the image that a label is for, among all that have its name."""

import functools
import math
import os
import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from fastdet.data.account import Account
from fastdet.data.inventory import Inventory
from fastdet.data.splits import plain_split, standard_split

# Words that say what kind of file a folder holds, and not which ones.
_ROLES = re.compile(r"(jpeg|png)?images?|imgs?|labels?|annotations?|anns?|xmls?|txts?|jsons?|data")
# Pictures that are made from the images, and have their names.
_DERIVED = re.compile(r"segmentation(class|object).*|.*visuali[sz]ations?")


def stem_key(path: str) -> str:
    """What an image and its label file share, whatever their letter case and however their accents are encoded."""
    name = path[path.rfind("/") + 1 :]
    stem = name.rpartition(".")[0] or name
    return (stem if stem.isascii() else unicodedata.normalize("NFC", stem)).casefold()


def folder_of(path: str) -> str:
    return path[: path.rfind("/")]


def is_derived(folder_name: str) -> bool:
    return bool(_DERIVED.fullmatch(folder_name.lower()))


class Pairs(NamedTuple):
    label_files: dict[str, str]  # by image
    orphans: list[str]  # label files without one


class ImageIndex:
    def __init__(self, inventory: Inventory) -> None:
        self._inventory = inventory
        self._by_stem: dict[str, dict[str, list[str]]] = {}  # and then by folder
        self._by_route: dict[tuple[str, ...], list[str]] = defaultdict(list)  # the folders
        self._by_ending: dict[tuple[str, ...], list[str]] = defaultdict(list)  # of their routes
        for folder, paths in inventory.images.items():
            self._by_route[route := _route(folder)].append(folder)
            for start in range(len(route)):
                self._by_ending[route[start:]].append(folder)
            for path in paths:
                self._by_stem.setdefault(stem_key(path), {}).setdefault(folder, []).append(path)
        self._nearest = functools.cache(self._nearest_folders)
        self.share_names = functools.cache(self._share_names)

    def has_namesake(self, path: str) -> bool:
        return stem_key(path.replace("\\", "/")) in self._by_stem

    def named(self, written: str, near: str) -> list[str]:
        """Give the best candidates for a path as a label file has it, which may be another machine's."""
        written = written.replace("\\", "/")
        by_folder = self._by_stem.get(stem_key(written), {})
        alike = self._ending_like(os.path.dirname(written)) if len(by_folder) > 1 else ()
        paths = [path for own in [own for own in alike if own in by_folder] or by_folder for path in by_folder[own]]
        if len(paths) > 1:
            paths = _best(paths, lambda path: -_shared_tail(path, written))
            expected = f"{near}/{os.path.dirname(written)}"
            paths = _best(paths, lambda path: _distance(expected, folder_of(path), True))
        return self._told_apart([own for own in paths if _distance(near, folder_of(own), True) < math.inf], written)

    def pair(
        self,
        label_files: Mapping[str, str],
        account: Account,
        preferred: Collection[str] = (),  # images, such as those that a list names
        doubted: Collection[str] = (),  # folders of label files
    ) -> Pairs:
        """Each label file comes with the image's name that it states, or "". Its own name is the better guide."""
        homes: dict[str, float] = {}  # for each folder of images, how near its own label files are
        for folder in set(map(folder_of, label_files)):
            for own in self._nearest(folder):
                homes[own] = min(homes.get(own, math.inf), _distance(folder, own))

        chosen, rivals, orphans = dict[str, str](), defaultdict[str, list[str]](list), []
        for file, written in label_files.items():
            found = self._namesakes(file, stem_key(file), homes)
            if len(found) != 1:
                found = self._candidates(file, written.replace("\\", "/"), found, homes, preferred)
            if len(found) > 1 and (not preferred or found[0] in preferred):
                account.error(file, None, "its image could be {} or {}; move or rename one", *found[:2])
                account.settled.update(found)
            elif not found:
                orphans.append(file)
            elif chosen.setdefault(found[0], file) != file:
                rivals[found[0]].append(file)
        self._settle_rivals(chosen, rivals, doubted, account)
        return Pairs(chosen, orphans)

    def _nearest_folders(self, folder: str) -> list[str]:
        if same := self._by_route.get(_route(folder)):
            return same
        for candidates in self._ending_like(folder), self._inventory.images:
            if reachable := [own for own in candidates if _distance(folder, own) < math.inf]:
                return _best(reachable, lambda own: _distance(folder, own))
        return []

    def _ending_like(self, folder: str) -> list[str]:
        """Give the folders whose routes end most like this one's, which spares comparing it with thousands."""
        route = _route(folder)
        return next(filter(None, (self._by_ending.get(route[start:]) for start in range(len(route)))), [])

    def _share_names(self, first: str, second: str) -> bool:
        """Whether most of the smaller folder's images have namesakes in the other, as masks and previews do."""
        smaller, larger = sorted((first, second), key=lambda own: len(self._inventory.images.get(own, ())))
        paths = self._inventory.images.get(smaller, [])
        return sum(larger in self._by_stem[stem_key(path)] for path in paths) > len(paths) / 2

    def _namesakes(self, file: str, stem: str, homes: Mapping[str, float]) -> list[str]:
        if not (by_folder := self._by_stem.get(stem)):
            return []
        folder = folder_of(file)
        if near := [path for own in self._nearest(folder) for path in by_folder.get(own, ())]:
            return near
        # Farther away, an image is not this file's if its folder has label files of its own, or repeats the near one.
        free = [own for own in by_folder if _distance(folder, own) <= homes.get(own, 1e9)]
        free = [own for own in free if not any(self.share_names(own, home) for home in self._nearest(folder))]
        return [path for own in _best(free, lambda own: _distance(folder, own)) for path in by_folder[own]]

    def _candidates(
        self, file: str, written: str, found: list[str], homes: Mapping[str, float], preferred: Collection[str]
    ) -> list[str]:
        stem = os.path.splitext(os.path.basename(file))[0]  # which is the image's whole name in a.jpg.txt
        for name in filter(None, (stem, written)):
            if not found and "." in name:
                found, written = self._namesakes(file, stem_key(name), homes), name
        found = _best(found, lambda path: path not in preferred)
        found = _best(found, lambda path: os.path.splitext(os.path.basename(path))[0] != stem)
        return self._told_apart(_best(found, lambda path: -_shared_tail(path, written)), written)

    def _told_apart(self, paths: list[str], written: str) -> list[str]:
        if len(paths) < 2:
            return paths
        exact = _best(paths, lambda path: os.path.basename(path) != os.path.basename(written))
        return list({self._inventory.real(path): path for path in sorted(exact, reverse=True)}.values())[::-1]

    def _settle_rivals(
        self, chosen: dict[str, str], rivals: Mapping[str, list[str]], doubted: Collection[str], account: Account
    ) -> None:
        """An image goes with the nearest of its label files, and one in labels/ beats one beside it."""
        losers: list[str] = []
        for image, others in rivals.items():
            files = self._inventory.distinct([chosen[image], *others])
            best = _best(_best(files, lambda file: folder_of(file) in doubted), functools.partial(_claim, image))
            if len(best) > 1:
                account.error(best[1], None, "its image, {}, also goes with {}", image, best[0])
            chosen[image] = best[0]
            losers += (file for file in files if file not in best)
            account.settled.update(others, files)
        # A folder that mostly loses is another version of the labels, and must not fill this one's gaps.
        lost, won = Counter(map(folder_of, losers)), Counter(map(folder_of, chosen.values() if losers else ()))
        for image in [image for image, file in chosen.items() if losers and lost[own := folder_of(file)] > won[own]]:
            losers.append(chosen.pop(image))
        account.leave_out("files", "not labels of this format", (own for own in losers if folder_of(own) in doubted))
        versions = (own for own in losers if folder_of(own) not in doubted)
        account.leave_out("label files", "another version, farther from the images", versions, is_problem=True)


def _claim(image: str, file: str) -> tuple[float, bool, bool, bool]:
    """The lower, the stronger."""
    stem, own_stem = (os.path.splitext(os.path.basename(path))[0] for path in (image, file))
    is_beside = folder_of(file) == folder_of(image)
    return _distance(folder_of(file), folder_of(image)), stem_key(file) != stem_key(image), stem != own_stem, is_beside


def _best(items: Iterable[str], cost: Callable[[str], Any]) -> list[str]:
    costs = {item: cost(item) for item in items}
    least = min(costs.values(), default=None)
    return [item for item, own in costs.items() if own == least]


@functools.lru_cache(1 << 16)
def _route(folder: str) -> tuple[str, ...]:
    """What tells a folder's files from others of their kind: images/Valid and val_labels have the same route."""
    names = (re.findall(r"[^\W_]+", name) for name in folder.casefold().split("/"))
    kept = (" ".join(standard_split(word) for word in words if not _ROLES.fullmatch(word)) for words in names)
    return tuple(filter(None, kept))


@functools.lru_cache(1 << 16)
def _distance(labels: str, images: str, any_split: bool = False) -> float:
    """The number of names in which two folders' routes differ. It is infinite if they cannot belong together."""
    first, second = _route(labels), _route(images)
    start = _shared_start(first, second)
    end = _shared_start(first[start:][::-1], second[start:][::-1])
    own, other = first[start : len(first) - end], second[start : len(second) - end]
    splits = [set(map(plain_split, names)) - {None} for names in (own, other)]
    are_other_splits = all(splits) and splits[0].isdisjoint(splits[1])
    if any(map(is_derived, other)) or (are_other_splits and not any_split):
        return math.inf
    return len(own) + len(other) + are_other_splits


def _shared_start(first: Sequence[str], second: Sequence[str]) -> int:
    pairs = enumerate(zip(first, second, strict=False))
    return next((index for index, (a, b) in pairs if a != b), min(len(first), len(second)))


def _shared_tail(path: str, written: str) -> int:
    return _shared_start(path.casefold().split("/")[::-1], written.casefold().split("/")[::-1])
