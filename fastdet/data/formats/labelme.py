"""LabelMe's format: a JSON file for each image."""

import base64
import math
from pathlib import Path
from typing import Any

import cv2
import numpy as np

from fastdet.data.account import Account
from fastdet.data.formats import drawn
from fastdet.data.formats.claim import Claim, Evidence
from fastdet.data.formats.coco_json import has_key, read_json
from fastdet.data.formats.drawn import LabelledImage, Shape
from fastdet.data.formats.xml_text import declared_size

_WITHOUT_AREA = {"point", "points", "line", "linestrip"}
_NO_OBJECT = {"__ignore__", "_background_"}


def survey(evidence: Evidence) -> Claim | None:
    return drawn.survey_files(evidence, ".json", _parse, rb'"shapes"')


def _parse(file: str, account: Account) -> LabelledImage | None:
    if not has_key(file, "shapes", "imagePath", "imageData"):
        return None
    content = read_json(Path(file), Any)
    if not (isinstance(content, dict) and isinstance(content.get("shapes"), list)):
        return None
    size, shapes = declared_size(content.get("imageWidth"), content.get("imageHeight")), []
    for position, item in enumerate(content["shapes"], 1):
        try:
            kind, name = str(item.get("shape_type") or "polygon"), " ".join(str(item["label"]).split())
            if name in _NO_OBJECT:
                account.leave_out_part("shapes", f"labelled {name}", file)
            elif kind in _WITHOUT_AREA:
                account.leave_out_part("shapes", "keypoints and lines, which have no area", file)
            else:
                shapes.append(_shape(item, kind, name, size))
                if kind in ("rotation", "oriented_rectangle"):
                    account.leave_out_part("angles", "a turned box is read as a polygon", file)
        except (AttributeError, KeyError, TypeError, ValueError, OverflowError) as error:
            cause = f"it has no {error}" if isinstance(error, KeyError) else error
            account.error(file, None, "its shape number {} is unusable: {}", position, cause)
    return LabelledImage(file, str(content.get("imagePath") or ""), size, drawn.joined_groups(shapes))


def _shape(item: dict[str, Any], kind: str, name: str, size: tuple[float, float]) -> Shape:
    if not name:
        raise ValueError("its label is empty")
    points = np.array(item["points"], np.float64)
    box = drawn.box_around(points)
    if kind == "rectangle":  # any two opposite corners, or all four
        return Shape(name, box)
    if kind in ("polygon", "rotation", "oriented_rectangle"):
        return drawn.polygon(name, points, group=item.get("group_id"))
    if kind == "circle":
        centre, rim = points.tolist()
        radius = math.dist(centre, rim)
        return drawn.polygon(name, drawn.ellipse(centre[0], centre[1], radius, radius))
    if kind == "mask":
        encoded = np.frombuffer(base64.b64decode(item["mask"]), np.uint8)
        if not encoded.size or (patch := cv2.imdecode(encoded, cv2.IMREAD_GRAYSCALE)) is None:
            raise ValueError("its mask is not an image")
        return drawn.painted(name, patch > 0, int(box[0]), int(box[1]), size)
    raise ValueError(f"fastdet knows no shape_type {kind!r:.40}")
