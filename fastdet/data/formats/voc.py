"""Pascal VOC's format: an XML file for each image."""

from fastdet.data.account import Account
from fastdet.data.formats.claim import Claim, Evidence
from fastdet.data.formats.drawn import LabelledImage, Shape, box_around, corners_of, survey_files, turned
from fastdet.data.formats.xml_text import Element, declared_size, number, read_xml


def survey(evidence: Evidence) -> Claim | None:
    return survey_files(evidence, ".xml", _parse, rb"(?i)<annotation[\s>]")


def _parse(file: str, account: Account) -> LabelledImage | None:
    root = read_xml(file)
    if root.tag != "annotation":
        return None
    shapes = []
    for item in root.iter("object"):
        try:
            shapes.append(_shape(item, file, account))
        except ValueError as error:
            account.error(file, item.sourceline, "the object is unusable: {}", error)
        account.leave_out_part("parts", "of objects, such as a head or a hand", file, len(item.findall("part")))
    size = declared_size(root.findtext("size/width"), root.findtext("size/height"))
    return LabelledImage(file, (root.findtext("filename") or "").strip(), size, shapes)


def _shape(item: Element, file: str, account: Account) -> Shape:
    sides = (number(item.findtext(f"bndbox/{tag}"), f"<bndbox/{tag}>") for tag in ("xmin", "ymin", "xmax", "ymax"))
    left, top, right, bottom = sides
    if not (name := " ".join((item.findtext("name") or "").split())):
        raise ValueError("it has no <name>")
    box = left, top, right - left, bottom - top
    for attribute in item.iterfind("attributes/attribute"):  # CVAT's
        if attribute.findtext("name") == "rotation" and (degrees := number(attribute.findtext("value"), "rotation")):
            box = box_around(turned(corners_of(*box), degrees))
            account.leave_out_part("angles", "a turned box is read as the upright one around it", file)
    return Shape(name, box, item.sourceline or 0, _polygon(item, file, account))


def _polygon(item: Element, file: str, account: Account) -> list[list[float]] | None:
    """Roboflow and labelImg's relatives write <polygon> with <x1>, <y1> and so on."""
    if (points := item.find("polygon")) is None:
        return None
    try:
        return [[number(point.text, "point") for point in points]]
    except ValueError:
        account.leave_out_part("polygons", "not a list of numbers; the box is used", file)
        return None
