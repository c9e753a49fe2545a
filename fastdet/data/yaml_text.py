"""YAML whose scalars stay text, since only their reader knows whether `no` or `010` is a name or a number."""

import dataclasses
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import yaml

MAX_DEPTH = 32
MAX_ALIASED_SIZE = 1_000_000  # the values and characters that all aliases stand for, together

_NULLS = ("", "~", "null", "Null", "NULL")
_PLAIN_TAGS = {None, "!"} | {
    f"tag:yaml.org,2002:{name}" for name in ("str", "int", "float", "bool", "null", "seq", "map", "python/tuple")
}


def read_yaml(path: Path) -> Any:
    """Give dicts, lists and text, and None for an unquoted `null`, `~` or nothing. Keys are always text."""
    try:
        return parse_yaml(path.read_bytes())
    except (ValueError, OverflowError) as error:
        raise ValueError(f"{path} is not valid YAML: {error}") from error


def parse_yaml(content: bytes | str) -> Any:
    try:
        # Not libyaml's parser, which refuses the escapes that PyYAML writes for a path that is not UTF-8.
        return _build(yaml.parse(content, yaml.BaseLoader))
    except yaml.reader.ReaderError as error:
        raise ValueError(f"{error.reason} at position {error.position}; save it as UTF-8 text") from error
    except yaml.MarkedYAMLError as error:
        raise ValueError(f"line {error.problem_mark.line + 1}: {error.problem}") from error


@dataclasses.dataclass
class _Node:
    event: Any  # the one that began it
    value: Any = None
    children: list["_Node"] = dataclasses.field(default_factory=list)
    size: int = 1  # with aliases written out, as is the depth
    depth: int = 0


def _build(events: Iterable[Any]) -> Any:
    """From events, as PyYAML's own loaders recurse, and expand merge keys without limit."""
    documents = _Node(None)
    unfinished, aliased_size = [documents], 0
    anchors: dict[str, _Node] = {}
    for event in events:
        if getattr(event, "tag", None) not in _PLAIN_TAGS:
            raise _refusal(event, f"the tag {event.tag} is not plain data")
        if isinstance(event, yaml.CollectionStartEvent):
            unfinished.append(_Node(event))
            _check_depth(event, len(unfinished) - 1)
            continue
        if isinstance(event, yaml.CollectionEndEvent):
            node = unfinished.pop()
            is_list = isinstance(event, yaml.SequenceEndEvent)
            node.value = [child.value for child in node.children] if is_list else _mapping(node.children)
            node.size += sum(child.size for child in node.children)
            node.depth = 1 + max((child.depth for child in node.children), default=0)
        elif isinstance(event, yaml.ScalarEvent):
            is_null = _is_plain(event) and event.value in _NULLS
            node = _Node(event, None if is_null else event.value, size=1 + len(event.value))
        elif isinstance(event, yaml.AliasEvent):
            if event.anchor not in anchors:
                raise _refusal(
                    event, f"*{event.anchor} is not defined before it; put text that starts with * in quotes"
                )
            node = anchors[event.anchor]
            _check_depth(event, len(unfinished) - 1 + node.depth)
            if (aliased_size := aliased_size + node.size) > MAX_ALIASED_SIZE:
                raise _refusal(event, f"aliases expand to more than {MAX_ALIASED_SIZE:,} characters")
        else:
            continue
        if node.event.anchor and not isinstance(event, yaml.AliasEvent):
            anchors[node.event.anchor] = node
        unfinished[-1].children.append(node)
    filled = [document for document in documents.children if document.value is not None]
    if len(filled) > 1:
        raise _refusal(filled[1].event, "a second document begins; remove the --- before it")
    return filled[0].value if filled else None


def _mapping(children: list[_Node]) -> dict[str, Any]:
    merged: dict[str, Any] = {}
    written: dict[str, Any] = {}
    for key, node in zip(children[::2], children[1::2], strict=True):
        if not isinstance(key.event, yaml.ScalarEvent):
            raise _refusal(key.event, "a key must be text")
        name = key.event.value
        if name == "<<" and _is_plain(key.event):
            for source in node.value if isinstance(node.value, list) else [node.value]:
                if not isinstance(source, dict):
                    raise _refusal(key.event, "<< merges only mappings")
                for inherited, value in source.items():
                    merged.setdefault(inherited, value)
        elif name in written:
            raise _refusal(key.event, f"{name} is given twice; keep one")
        else:
            written[name] = node.value
    return merged | written


def _is_plain(scalar: Any) -> bool:
    """Neither quoted nor tagged."""
    return bool(scalar.implicit[0])


def _check_depth(event: Any, depth: int) -> None:
    if depth > MAX_DEPTH:
        raise _refusal(event, f"it is nested more than {MAX_DEPTH} deep")


def _refusal(event: Any, problem: str) -> ValueError:
    return ValueError(f"line {event.start_mark.line + 1}: {problem}")
