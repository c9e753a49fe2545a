"""Batches of real images, for training the peers' models."""

import json
from typing import NamedTuple
from xml.etree import ElementTree

import torch


class Batch(NamedTuple):
    images: torch.Tensor  # [B, 3, size, size], BGR from 0 to 255
    boxes: list  # of [Gi, 4], xyxy
    labels: list  # of [Gi]

    def to(self, device):
        return Batch(self.images.to(device), *([tensor.to(device) for tensor in part] for part in self[1:]))


def _stretched(path, boxes, labels, size):
    import cv2

    image = cv2.imread(str(path))
    scale = size / torch.tensor(image.shape[1::-1]).repeat(2)
    pixels = torch.from_numpy(cv2.resize(image, (size, size))).permute(2, 0, 1).float()
    return pixels, torch.tensor(boxes).view(-1, 4) * scale, torch.tensor(labels, dtype=torch.int64)


def _batch(samples):
    images, boxes, labels = zip(*samples, strict=True)
    return Batch(torch.stack(images), list(boxes), list(labels))


def bccd(folder, steps, images=2, size=256):
    """The first images in order, with 3 classes."""

    def sample(path):
        objects = ElementTree.parse(path).findall("object")
        boxes = [
            [float(item.findtext(f"bndbox/{side}")) for side in ("xmin", "ymin", "xmax", "ymax")] for item in objects
        ]
        labels = [("RBC", "WBC", "Platelets").index(item.findtext("name")) for item in objects]
        return _stretched(folder / "JPEGImages" / f"{path.stem}.jpg", boxes, labels, size)

    paths = sorted(folder.glob("Annotations/*.xml"))
    return [_batch(map(sample, paths[step * images : (step + 1) * images])) for step in range(steps)]


def _coco_samples(path, size):
    data = json.loads(path.read_text())
    ids = [category["id"] for category in data["categories"]]
    for image in data["images"]:
        own = [item for item in data["annotations"] if item["image_id"] == image["id"] and not item["iscrowd"]]
        boxes = [[x, y, x + w, y + h] for x, y, w, h in (item["bbox"] for item in own)]
        labels = [ids.index(item["category_id"]) for item in own]
        yield _stretched(path.parents[1] / "images" / image["file_name"], boxes, labels, size)


def coco_mosaics(folder, images=4, size=640):
    """Four photos to an image, as Mosaic makes them, with 80 classes."""
    (path,) = folder.glob("annotations/instances*.json")
    samples, half = _coco_samples(path, size // 2), size // 2

    def mosaic():
        pixels, boxes, labels = zip(*(next(samples) for _ in range(4)), strict=True)
        shifts = torch.tensor([[0, 0], [half, 0], [0, half], [half, half]]).repeat(1, 2)
        tiled = torch.cat([torch.cat(pixels[:2], 2), torch.cat(pixels[2:], 2)], 1)
        return tiled, torch.cat([own + shift for own, shift in zip(boxes, shifts, strict=True)]), torch.cat(labels)

    return _batch(mosaic() for _ in range(images))


def crowded_nuclei(folder, images=4, size=640):
    """With 1 class."""
    return _batch(list(_coco_samples(folder / "annotations" / "instances_crowded.json", size))[:images])
