"""CVAT's own XML, "CVAT for images": one file for all images."""

from pathlib import Path

import numpy as np

from fastdet.data.account import Account
from fastdet.data.formats import drawn
from fastdet.data.formats.claim import Claim, Evidence
from fastdet.data.formats.drawn import LabelledImage, Shape
from fastdet.data.formats.places import names_of_files
from fastdet.data.formats.whole_files import claim_of, find_images, set_wide_files
from fastdet.data.formats.xml_text import Element, declared_size, number, read_xml
from fastdet.data.layout import head_of
from fastdet.data.masks import MOST_PIXELS
from fastdet.data.splits import UNSPLIT, standard_split

_SHAPES = {"box", "polygon", "ellipse", "mask"}


def survey(evidence: Evidence) -> Claim | None:
    account, contents = Account(), dict[str, Element]()
    files = [file for file in set_wide_files(evidence, ".xml") if b"<annotations" in head_of(file).lower()]
    for file in files:
        try:
            root = read_xml(file)
        except (OSError, ValueError) as error:
            account.unreadable(file, error)
            continue
        if root.find("track") is not None:
            account.error(file, None, 'it holds a video\'s tracks; export it as "CVAT for images"')
        elif root.tag == "annotations" and root.find("image") is not None:
            contents[file] = root
    if not contents and not account.problems:
        return None

    subsets = {file: _subsets(evidence, file, root, account) for file, root in contents.items()}
    declared = [name for root in contents.values() for name in _declared_classes(root)]
    names = drawn.class_names((image for own in subsets.values() for part in own.values() for image in part), declared)
    splits = {}
    for file, own_name in names_of_files(evidence.inventory, list(contents), names).items():
        for subset, images in subsets[file].items():
            name = own_name if subset == UNSPLIT else subset
            splits[f"{name}: {evidence.inventory.relative(file)}" if name in splits else name] = drawn.dataset_of(
                Path(file), names, images
            )
    return claim_of(evidence, splits, files, account)


def _declared_classes(root: Element) -> list[str]:
    """Without the labels that no object can have: tags, and a skeleton's points."""
    labels = root.iterfind("meta/*/labels/label")
    kept = (label for label in labels if label.findtext("type") != "tag" and not label.findtext("parent"))
    return list(filter(None, (" ".join((label.findtext("name") or "").split()) for label in kept)))


def _subsets(evidence: Evidence, file: str, root: Element, account: Account) -> dict[str, list[LabelledImage]]:
    """A project's export names each image's subset, and has a folder of images for each."""
    groups: dict[str, list[LabelledImage]] = {}
    for element in root.iterfind("image"):
        groups.setdefault(element.get("subset") or "", []).append(_image(element, file, account))
    subsets: dict[str, list[LabelledImage]] = {}
    for subset, images in groups.items():
        paths = find_images(evidence, file, [image.written for image in images], account, subset)
        name = UNSPLIT if subset.lower() in ("", "default") else standard_split(subset)
        subsets.setdefault(name, []).extend(own._replace(path=path) for own, path in zip(images, paths, strict=True))
    return subsets


def _image(element: Element, file: str, account: Account) -> LabelledImage:
    size, shapes = declared_size(element.get("width"), element.get("height")), []
    for item in element:
        if item.tag not in _SHAPES:
            account.leave_out_part("shapes", "tags, keypoints, lines and cuboids", file)
            continue
        try:
            shapes.append(_shape(item, size))
        except (ValueError, OverflowError) as error:
            account.error(file, item.sourceline, "the {} is unusable: {}", item.tag, error)
            continue
        if item.tag == "box" and number(item.get("rotation", "0"), "rotation"):
            account.leave_out_part("angles", "a turned box is read as the upright one around it", file)
    return LabelledImage(file, element.get("name", ""), size, drawn.joined_groups(shapes))


def _shape(item: Element, size: tuple[float, float]) -> Shape:
    def numbers(*names: str) -> list[float]:
        return [number(item.get(name), name) for name in names]

    name, line = " ".join(item.get("label", "").split()), item.sourceline or 0
    if not name:
        raise ValueError("it has no label")
    degrees = number(item.get("rotation", "0"), "rotation")
    if item.tag == "box":
        left, top, right, bottom = numbers("xtl", "ytl", "xbr", "ybr")
        box = left, top, right - left, bottom - top
        return Shape(name, drawn.box_around(drawn.turned(drawn.corners_of(*box), degrees)) if degrees else box, line)
    if item.tag == "ellipse":
        return drawn.polygon(name, drawn.turned(drawn.ellipse(*numbers("cx", "cy", "rx", "ry")), degrees), line)
    if item.tag == "polygon":
        points = np.array([point.split(",") for point in item.get("points", "").split(";")], np.float64)
        return drawn.polygon(name, points, line, None if item.get("group_id", "0") == "0" else item.get("group_id"))

    # A mask's runs go along the rows of its box, and begin with the background.
    left, top, width, height = map(int, numbers("left", "top", "width", "height"))
    runs = [int(run) for run in item.get("rle", "").split(",")]
    if not 0 < sum(runs) == width * height <= MOST_PIXELS or min(runs) < 0:
        raise ValueError(f"its runs add up to {sum(runs)} pixels, not {width} x {height}")
    patch = np.repeat(np.arange(len(runs)) % 2 == 1, runs).reshape(height, width)
    return drawn.painted(name, patch, left, top, size, line)
