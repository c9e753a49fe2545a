"""Parsing XML, in whatever encoding it declares."""

import math
import re

from lxml import etree

Element = etree._Element


class XmlError(ValueError):
    lineno: int | None = None


def read_xml(file: str) -> Element:
    """Give the root, with every tag in lower case and without its namespace.

    libxml2 refuses deep nesting and entities that multiply, and nothing outside the file is loaded.
    """
    with open(file, "rb", buffering=0) as stream:
        content = stream.read().lstrip()
    try:
        root = etree.fromstring(
            content, etree.XMLParser(resolve_entities="internal", remove_comments=True, remove_pis=True)
        )
    except etree.XMLSyntaxError as error:
        problem = XmlError(f"it is not valid XML: {error.msg}")
        problem.lineno = error.lineno
        raise problem from error
    for element in root.iter(etree.Element):
        if (tag := str(element.tag)) != (plain := tag.rpartition("}")[2].lower()):
            element.tag = plain
    return root


def number(text: str | None, name: str) -> float:
    """A comma before one or two digits is a decimal one."""
    text = (text or "").strip()
    if re.fullmatch(r"[-+]?(\d+\.?\d*|\.\d+|\d+,\d{1,2})([eE][-+]?\d+)?", text):
        value = float(text.replace(",", "."))
        if math.isfinite(value):
            return value
    raise ValueError(f"its {name} is {text!r:.40}, not a number")


def declared_size(width: object, height: object) -> tuple[float, float]:
    """0 by 0 where a side is missing."""
    try:
        size = number(str(width), "width"), number(str(height), "height")
    except ValueError:
        return 0, 0
    return size if min(size) > 0 else (0, 0)
