"""Masks are most of a large set's labels, and training needs none, so they stay as compact as they were read."""

import json
from typing import Any

import msgspec
import numpy as np


def unpacked(stored: Any) -> Any:
    """Give polygons or COCO's run lengths, or None, from those, their JSON, or one polygon's points."""
    if isinstance(stored, np.ndarray):
        return [stored.ravel().tolist()]
    return (json.loads(bytes(stored)) if isinstance(stored, msgspec.Raw) else stored) or None


def detached(stored: Any) -> Any:
    """A view would keep all the other masks in memory."""
    return stored.copy() if isinstance(stored, np.ndarray | msgspec.Raw) else stored
