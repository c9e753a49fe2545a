"""The version of all that fastdet stores, and the one place where an older version becomes today's.

To add a field to a description, add it to its dataclass, and give it here the value that older files imply.
"""

from collections.abc import Callable, Mapping
from typing import Any, Literal

from fastdet.contract.pixels import BIT_DEPTH
from fastdet.contract.split import BY_POSITION

FORMAT_VERSION = 2
VERSION_KEY = "format_version"

Fields = dict[str, Any]
Kind = Literal["description", "state", "config"]


def _description_from_1(fields: Fields) -> Fields:
    fields = fields | {"split": BY_POSITION}
    return fields | {"preprocessing": fields["preprocessing"] | {"pixel_range": BIT_DEPTH, "turns": False}}


def _state_from_1(fields: Fields) -> Fields:
    return fields | {"start_ap": None}


def _config_from_1(fields: Fields) -> Fields:
    fields = fields | {"candidates": "center", "weigh_by_iou": fields.get("model") == "ota"}
    fields = {"fixed_statistics": False, "patience": 0} | fields
    if "squared_weight" in fields:
        return fields
    # The earliest runs, in which SSD's zoom was fixed.
    return fields | {"squared_weight": 0.0} | ({"scale": [0.25, 3.3]} if fields.get("ssd") else {})


# For each older version, what makes the next of it. A kind that is not listed did not change.
_UPGRADES: dict[int, dict[Kind, Callable[[Fields], Fields]]] = {
    1: {"description": _description_from_1, "state": _state_from_1, "config": _config_from_1},
}


def stamped(fields: Mapping[str, Any]) -> Fields:
    return {VERSION_KEY: FORMAT_VERSION, **fields}


def upgraded(kind: Kind, stored: Mapping[str, Any]) -> Fields:
    """Give the fields as today's version has them, without the version itself."""
    fields = {**stored}
    version = fields.pop(VERSION_KEY, 1 if kind == "config" else None)  # version 1's configs do not state it
    for older in range(checked_version(version), FORMAT_VERSION):
        fields = _UPGRADES[older].get(kind, dict)(fields)
    return fields


def checked_version(version: object) -> int:
    """It may be text, as from YAML."""
    if not str(version).isdecimal() or (number := int(str(version))) < 1:
        raise ValueError(f"its {VERSION_KEY} is {version!r:.40}, but must be a whole number from 1; it is damaged")
    if number > FORMAT_VERSION:
        raise ValueError(
            f"its format version is {number}, and this fastdet reads up to {FORMAT_VERSION}; upgrade fastdet"
        )
    return number
