"""What the numbers in YOLO's rows stand for. That is decided once, for the whole data set."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

Table = NDArray[np.float64]  # [M, N]: rows of one length, without their classes

ROW_KINDS = "box", "polygon", "pose"  # what a user can say that they are
MOST = 0.9  # the share of rows that must bear out a reading
SLACK = 0.05  # by how much a box may leave its image, or a keypoint its box


class Meaning(NamedTuple):
    name: str
    has_polygons: bool = False  # otherwise a row begins with a box
    trailing: int = 0  # the numbers after a polygon: a score, a track's id, or both
    lengths: tuple[int, ...] | None = None  # that a row with a box may have, without its class; None for any
    unused: str = ""  # what each longer row loses, in the plural


class AmbiguousRowsError(ValueError):
    pass


def meaning_of(
    values: NDArray[np.float64],
    starts: NDArray[np.int64],  # [M], of each row's first number after its class
    lengths: NDArray[np.int64],  # [M], likewise
    keypoint_numbers: int | None,
    stated: str | None,
) -> Meaning:
    if stated in ("box", "pose"):
        return Meaning("boxes", unused="keypoint sets" if stated == "pose" else "trailing numbers")
    if keypoint_numbers is not None and stated is None:
        return _keypoints(4 + keypoint_numbers)
    is_long = lengths > 5
    if not is_long.any():
        return _boxes(values[starts[lengths == 5] + 4])
    commonest = int(np.bincount(lengths[is_long]).argmax())
    table = values[starts[lengths == commonest, None] + np.arange(commonest)]
    is_typical = len(table) >= 0.8 * len(lengths)  # the others may be damaged
    if stated is None and (found := _box_with_more(table, is_typical=is_typical)):
        return found
    return _polygons(table, lengths, values[(starts + lengths - 1)[is_long]])


def _keypoints(length: int) -> Meaning:
    return Meaning("boxes with keypoints", lengths=(4, length, length + 1, length + 2), unused="keypoint sets")


def _boxes(fifth: NDArray[np.float64]) -> Meaning:
    if not len(fifth):
        return Meaning("boxes", lengths=(4,))
    if _are_shares(fifth).all() or _are_ids(fifth).all():
        return Meaning("boxes with a score or a track's id", lengths=(4, 5), unused="trailing numbers")
    raise AmbiguousRowsError(
        "the number after each box is neither a score nor a track's id. If it is an angle, give the four corners "
        "instead; to ignore it, pass --format yolo-box"
    )


def _box_with_more(table: Table, *, is_typical: bool) -> Meaning | None:
    """Rows of one length may be polygons, or begin with a box. An id or a flag of 2 settles it: no point lies there."""
    centres, sides, rest = table[:, :2], table[:, 2:4], table[:, 4:]
    fits = ((sides > 0) & (abs(centres - 0.5) + sides / 2 <= 0.5 + SLACK)).all(1)
    may_be_boxes, count = is_typical and fits.mean() >= MOST, rest.shape[1]
    is_tracked = count == 2 and any(_are_shares(a).all() and _are_ids(b).all() for a, b in (rest.T, rest.T[::-1]))
    if is_tracked and (may_be_boxes or rest.max() >= 2):
        return Meaning("boxes with a score and a track's id", lengths=(4, 5, 6), unused="trailing numbers")
    flags = rest[:, 2::3]
    are_flags = flags.size and np.isin(flags, (0, 1, 2)).all()
    if are_flags and flags.max() == 2 and (flags.shape[1] > 1 or _has_points_inside(table, 3)):
        return _keypoints(4 + count - count % 3)
    if not may_be_boxes:
        return None
    if are_flags and _has_points_inside(table, 3):
        return _keypoints(4 + count - count % 3)

    has_spikes = _spikes(table, 1).mean() >= 0.5  # which is where a box has its sides
    if not has_spikes and _are_outlines(table):
        return None
    if not _has_points_inside(table, 2):  # a confidence may stand in each flag's place
        return _keypoints(4 + count - count % 3) if _has_points_inside(table, 3) else None
    if has_spikes:
        return _keypoints(4 + count - count % 2)
    raise AmbiguousRowsError(
        "its rows could be polygons, or boxes with keypoints; pass --format yolo-polygon or --format yolo-pose"
    )


def _has_points_inside(table: Table, step: int) -> bool:
    """Whether the rows are boxes, then points in them of `step` numbers each. 0, 0 is a point that is not seen."""
    if not (count := (table.shape[1] - 4) // step):
        return False
    points = table[:, 4 : 4 + count * step].reshape(len(table), count, step)[..., :2]
    is_inside = (abs(points - table[:, None, :2]) <= table[:, None, 2:4] / 2 + SLACK).all(2) | ~points.any(2)
    return bool((is_inside.mean(1) >= MOST).mean() >= MOST)


def _polygons(table: Table, lengths: NDArray[np.int64], last: NDArray[np.float64]) -> Meaning:
    """Boxes may lie among them, as Roboflow writes them."""
    are_odd = (lengths % 2).mean() > 0.5 and (lengths[lengths > 5] % 2).mean() > 0.5
    # An id of 1 could be the image's edge, but then the "point" that it ends lies far from the others.
    end_in_ids = _are_ids(last).all() and (last.max() >= 2 or (last.all() and _spikes(table, -1).mean() >= 0.5))
    trailing = 1 if are_odd else 2 if end_in_ids and table.shape[1] >= 8 else 0
    boxes, unused = (4, 5, 6) if trailing == 2 else (4, 5), "trailing numbers" if trailing else ""
    if len(table) == len(last) and table.shape[1] - trailing == 8 and _are_turned_boxes(table[:, :8].reshape(-1, 4, 2)):
        return Meaning("oriented boxes, read as polygons", True, trailing, boxes, "angles")
    name = "polygons" if len(last) == len(lengths) else "boxes and polygons"
    return Meaning(f"{name} with a score or a track's id" if trailing else name, True, trailing, boxes, unused)


def _are_shares(column: NDArray[np.float64]) -> NDArray[np.bool_]:
    return (column >= 0) & (column <= 1)


def _are_ids(column: NDArray[np.float64]) -> NDArray[np.bool_]:
    whole: NDArray[np.bool_] = column == column.round()
    return whole & (column >= -1)


def _spikes(table: Table, point: int) -> NDArray[np.bool_]:
    """Whether, in each row read as a polygon, that point lies far from the others, as numbers of another kind do."""
    points = table[:, : table.shape[1] // 2 * 2].reshape(len(table), -1, 2)
    reach = np.linalg.norm(points - points[:, :1], axis=2) * points.any(2)  # 0, 0 is a keypoint that is not seen
    is_far: NDArray[np.bool_] = reach[:, point] > 2 * np.delete(reach, point, 1).max(1)
    return is_far


def _are_outlines(table: Table) -> bool:
    """Joined in their order, keypoints zigzag. An outline goes once around, and gently."""
    points = table[:, : table.shape[1] // 2 * 2].reshape(len(table), -1, 2) @ np.array([1, 1j])
    edges = np.roll(points, -1, 1) - points
    turns = np.angle(np.roll(edges, -1, 1) * edges.conj())
    goes_round = abs(abs(turns.sum(1)) - 2 * np.pi) < 0.1
    is_smooth = abs(turns).mean(1) <= np.pi / 2 + 1e-6  # as a convex quadrilateral is, and no triangle
    return bool((goes_round & is_smooth).mean() >= MOST)


def _are_turned_boxes(corners: NDArray[np.float64]) -> bool:
    """In shares of an image that is not square, a rectangle is a parallelogram."""
    is_parallelogram = abs(corners[:, 0] + corners[:, 2] - corners[:, 1] - corners[:, 3]).max(1) < 0.01
    is_upright = abs(corners[:, 1] - corners[:, 0]).min(1) < 1e-6
    return bool(is_parallelogram.mean() >= MOST and not is_upright.all())
