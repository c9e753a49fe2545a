"""Parsing COCO's JSON. Most of a large file is masks, which stay text until they are asked for."""

import contextlib
import json
from pathlib import Path
from typing import Any, TypedDict

import msgspec

from fastdet.data.layout import head_of
from fastdet.data.masks import unpacked
from fastdet.data.memory import collector_paused


class _Annotation(TypedDict, total=False):
    """Any value passes here: the reader's own checks can name the annotation."""

    id: Any
    image_id: Any
    category_id: Any
    bbox: Any
    area: Any
    iscrowd: Any
    segmentation: msgspec.Raw
    keypoints: msgspec.Raw
    attributes: Any


class AnnotationFile(TypedDict):
    images: Any
    annotations: list[_Annotation]
    categories: Any


def is_object(file: str) -> bool:
    """By its first bytes, which spares parsing a large list of results."""
    return head_of(file, 4096).lstrip(b"\xef\xbb\xbf\xfe\xff \t\r\n").startswith(b"{")


def has_key(file: str, *keys: str) -> bool:
    """Whether the file begins as an object with one of these, which tells the kind of even a damaged one."""
    head = head_of(file)
    return is_object(file) and any(f'"{key}"'.encode() in head for key in keys)


@collector_paused()
def read_json(path: Path, likely: Any = AnnotationFile) -> Any:
    """Parse any JSON, and that of the `likely` type fast."""
    data = path.read_bytes()
    try:
        text = data if data.isascii() else data.decode(json.detect_encoding(data), "surrogatepass")
        with contextlib.suppress(ValueError, msgspec.DecodeError):
            return msgspec.json.decode(text, type=likely)
        return json.loads(text)  # which also takes NaN, and gives the line of a fault
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{path} is not valid JSON: {error}") from error


def as_text(item: Any) -> str:
    return json.dumps(item, default=unpacked)
