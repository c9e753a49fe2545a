"""Which split a name, or a place among folders, stands for."""

import functools
import re
from collections import defaultdict
from collections.abc import Collection, Iterable

SPLIT_WORDS = {"train": "train|training", "val": "val|valid|validation", "test": "test|testing"}
UNSPLIT = "all"

# Words that leave no doubt about a split's word beside them, as in obj_train_data or instances_val2017.
_FILLER = "(?:set|split|part|data|dataset|images?|imgs?|labels?|annotations?|instances|obj|coco|voc|yolo|dev|list)*"

Place = tuple[str, ...]  # the names from the top folder down


def standard_split(name: str) -> str:
    """Give "val" for "Valid" and the like, and any other name as it is."""
    return next((split for split, words in SPLIT_WORDS.items() if re.fullmatch(words, name, re.IGNORECASE)), name)


@functools.lru_cache(4096)
def plain_split(name: str) -> str | None:
    """The split of a name that can mean nothing else, such as "train2017" or "ValImages"."""
    letters = re.sub(r"[\W\d_]", "", name).lower()
    return next(
        (own for own, words in SPLIT_WORDS.items() if re.fullmatch(f"{_FILLER}(?:{words}){_FILLER}", letters)), None
    )


@functools.lru_cache(4096)
def split_word(name: str) -> str | None:
    """The split whose word is in a name. That may be chance, as in "test_tube"."""
    found = {standard_split(word) for word in _words(name)} & SPLIT_WORDS.keys()
    return plain_split(name) or (found.pop() if len(found) == 1 else None)


def splits_of(places: Iterable[Place], class_names: Collection[str]) -> dict[Place, str]:
    """A name with a split's word is that split if it is plain, or if a sibling has another split's word.

    A class's name is none. Any other sibling of a training split is a split of its own name.
    """
    places, siblings = list(places), defaultdict[Place, set[str]](set)
    for place in places:
        for depth, name in enumerate(place):
            siblings[place[:depth]].add(name)
    classes = {_words(name) for name in class_names}
    levels = {parent: _splits_among(names, classes) for parent, names in siblings.items()}

    def split_of(place: Place) -> str:
        split = UNSPLIT
        for depth, name in enumerate(place):
            level = levels[place[:depth]]
            # Inside a split's folder, only a plain division into splits counts, as in training/train and training/val.
            if split in SPLIT_WORDS and not level.is_plainly_divided:
                continue
            split = level.splits.get(name, name if level.has_train else split)
        return split

    return {place: split_of(place) for place in places}


class _Level:
    def __init__(self, splits: dict[str, str]) -> None:
        self.splits = splits  # by the names of those siblings that are one
        self.has_train = "train" in splits.values()
        self.is_plainly_divided = len(set(map(plain_split, splits)) - {None}) > 1


def is_class(name: str, class_names: Collection[str]) -> bool:
    return _words(name) in map(_words, class_names)


def _splits_among(names: set[str], classes: set[tuple[str, ...]]) -> _Level:
    worded = {name: split for name in names if (split := split_word(name))}
    plain = {name: split for name, split in worded.items() if plain_split(name)}
    # Many data sets have a class called train, so it takes other classes beside it to show that it is meant.
    of_classes = {name for name in names if _words(name) in classes}
    if len(of_classes) > len(names) / 2 and of_classes - plain.keys() and len(set(plain.values())) < 2:
        return _Level({})
    worded = {name: split for name, split in worded.items() if name in plain or name not in of_classes}
    found = set(worded.values())
    # Among other names, train_station and test_tube are chance. No ordinary name has "val" for a word.
    is_divided = len(found) > 1 and ("val" in found or bool(plain) or len(worded) == len(names))
    return _Level(worded if is_divided else plain)


def _words(name: str) -> tuple[str, ...]:
    return tuple(re.findall(r"[^\W\d_]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).casefold()))
