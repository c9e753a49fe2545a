"""The folders that hold no data, and reading text files."""

import codecs
from pathlib import Path

RUNS = "runs"  # the commands' default folder
OUTPUT_MARK, RUN_MARK = ".fastdet-output", ".fastdet-run"  # a file in each folder that they fill
STUFF_FOLDER = "stuffthingmaps"  # its PNG files are no images to learn from


def is_output(folder: Path) -> bool:
    """What fastdet wrote is never to be read back as data."""
    return (folder / OUTPUT_MARK).exists() or (folder / RUN_MARK).exists()


def head_of(path: str, size: int = 1 << 16) -> bytes:
    """Give the first bytes, by which to tell a file's kind, or none. Without zeros, UTF-16's ASCII reads as UTF-8's."""
    try:
        with open(path, "rb", buffering=0) as file:
            return file.read(size).replace(b"\0", b"")
    except OSError:
        return b""


def read_bytes(path: str | Path) -> bytes:
    """Without a buffer, since setting one up takes longer than reading a label file."""
    with open(path, "rb", buffering=0) as file:
        return file.read()


def read_lines(path: str | Path) -> list[str]:
    """With any line ending."""
    data = read_bytes(path).removeprefix(codecs.BOM_UTF8)
    try:
        return data.decode().replace("\r\n", "\n").replace("\r", "\n").split("\n")
    except UnicodeDecodeError as error:
        raise ValueError(f"{path} is not UTF-8 text; save it as that") from error
