"""What a training step takes."""

import torch

from fastdet.data.batches import Batch
from fastdet.engine.recipe import choose_recipe
from fastdet.models.catalogue import entry_of


def recipe_for(model, images=118_000, is_fine_tuning=False, ranks=1, **given):
    defaults = {**entry_of(model).recipe, "size": entry_of(model).size, "precision": "float32"}
    return choose_recipe(given, defaults, images=images, val_images=5000, is_fine_tuning=is_fine_tuning, ranks=ranks)


def batch_of(boxes, size=64, images=2):
    """Noise, with that many boxes of three classes in each image."""
    random = torch.Generator().manual_seed(boxes)
    pixels = torch.randint(256, (images, size, size, 3), dtype=torch.uint8, generator=random).permute(0, 3, 1, 2)
    corners, sides = torch.rand(2, images, boxes, 2, generator=random) * size / 2
    labels = torch.randint(3, (images, boxes), generator=random)
    return Batch(pixels, torch.cat([corners, corners + sides + 4], -1), labels)
