"""The docs' pictures."""

import matplotlib
import torch
from matplotlib.figure import Figure
from matplotlib.patches import Rectangle

import fastdet
from benchmarks.report import OURS, duration, ratio_text

INK, GREY, COLOURS = "#1f2328", "#8c959f", ("#0969da", "#bc4c00")
# Each bar's name, and its table, row and peer in the results.
HEADLINES = {
    "SimOTA, against MMDetection": ("SimOTA, 8 real images", "box_or_center", "mmdet"),
    "SimOTA, against today's YOLOX": ("SimOTA, 8 real images", "center", "yolox"),
    "SimOTA, against compiled PyTorch": ("SimOTA, 8 real images", "box_or_center", "compiled"),
    "Task-aligned assignment, against Ultralytics": ("Assigners, 8 real images", "task_aligned_assign", "stock"),
    "YOLOX's loss, against YOLOX": ("YOLOX's loss and backward, 8 real images", "yolox", "stock"),
    "NMS of 30,000 boxes, against torchvision": ("nms", "30,000 clustered", "torchvision"),
    "The same, against lsnms": ("nms", "30,000 clustered", "lsnms"),
    "Post-processing from logits, against Ultralytics": ("postprocess, 8 real images", "score 0.01", "Ultralytics"),
    "YOLOX-Nano on photos, against YOLOX": ("predict", "yolox-nano, 27 photos", "YOLOX"),
}


def save(figure, path):
    """The same bytes each time."""
    with matplotlib.rc_context({"svg.hashsalt": "fastdet", "svg.fonttype": "none"}):
        figure.savefig(path, metadata={"Date": None, "Creator": None})


def draw_speed(timings, path):
    seconds, axes = {own[:3]: own.seconds for own in timings}, Figure((8.6, 3.3), layout="constrained").subplots()
    pairs = [(seconds[table, row, OURS], seconds[table, row, peer]) for table, row, peer in HEADLINES.values()]
    bars = axes.barh(list(HEADLINES), [theirs / ours - 1 for ours, theirs in pairs], left=1, color=COLOURS[0], log=True)
    axes.bar_label(bars, [f"{ratio_text(theirs / ours)}, in {duration(ours)}" for ours, theirs in pairs], padding=4)
    axes.set(xlim=(1, 2e4), xlabel="Times as fast, on one CPU core, with the same results")
    axes.set_xticks([1, 10, 100, 1000], ["1x", "10x", "100x", "1,000x"])
    axes.invert_yaxis()
    axes.tick_params(which="both", length=0)
    axes.spines[["top", "right"]].set_visible(False)
    save(axes.figure, path)


def draw_assignment(path):
    """Two objects on one level. The predictions are made up, and the assignment is `simota_assign`'s."""
    random, anchors = torch.Generator().manual_seed(3), fastdet.anchor_grid((112, 160), strides=(8,))
    objects, points = torch.tensor([[14.0, 18, 92, 94], [78, 46, 138, 82]]), anchors[:, :2]
    nearest = torch.cdist(points, (objects[:, :2] + objects[:, 2:]) / 2).min(1)
    spread = 0.7 * (nearest.values + 14 * nearest.indices)[:, None]  # the second object is the harder one
    boxes = objects[nearest.indices] + torch.randn(len(points), 4, generator=random) * spread * 0.5
    logits = 2 * (nearest.indices[:, None] == torch.arange(2)) - 1.0
    result = fastdet.simota_assign(boxes, logits, None, anchors, objects, torch.arange(2))
    in_box, in_center = fastdet.candidate_masks(anchors, objects)
    pool = (in_box | in_center).any(0)
    best = fastdet.box_iou(objects, boxes).where(pool, 0).topk(10)

    titles = (
        "1. Candidates: in the box or near its centre.\nThose in both are preferred.",
        "2. k is the sum of the ten highest IoUs\nof the predicted boxes.",
        "3. Each object takes its k cheapest\nanchors, by class score and IoU.",
    )
    figure = Figure((10.5, 3), layout="constrained")
    first, second, third = panels = figure.subplots(1, 3)
    for axes, title in zip(panels, titles, strict=True):
        axes.scatter(*points.T, 2, GREY, linewidths=0)
        axes.set(xlim=(0, 160), ylim=(112, 0), xticks=[], yticks=[], aspect=1)
        axes.set_title(title, fontsize=10, color=INK)
    for index, (box, colour) in enumerate(zip(objects, COLOURS, strict=True)):
        outlines = [(axes, box, 2) for axes in panels] + [(second, own, 0.4) for own in boxes[best.indices[index]]]
        for axes, own, width in outlines:
            axes.add_patch(Rectangle(own[:2], *(own[2:] - own[:2]), fill=False, color=colour, linewidth=width))
        first.scatter(*points[in_box[index] | in_center[index]].T, 16, "none", edgecolors=colour, linewidths=0.7)
        first.scatter(*points[in_box[index] & in_center[index]].T, 16, colour)
        second.text(
            box[0] + 22 * index,
            108,
            f"sum {best.values[index].sum():.1f}, k = {int(best.values[index].sum())}",
            color=colour,
        )
        third.scatter(*points[result.gt_index == index].T, 36, colour)
    save(figure, path)
