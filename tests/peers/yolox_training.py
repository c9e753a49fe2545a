"""YOLOX's own training pipeline, from its own parts, on a data set of fastdet's."""

import copy

import cv2
import numpy as np
import torch

from tests.peers import yolox_models


def samples(dataset, size, *, cache, **settings):
    """Its Mosaic data set, over images that are read as its COCO one reads them."""
    from yolox.data import MosaicDetection, TrainTransform
    from yolox.data.datasets.datasets_wrapper import Dataset

    paths, objects = dataset.image_paths(), dataset.objects
    rows = np.column_stack([objects.boxes[:, :2], objects.boxes[:, :2] + objects.boxes[:, 2:], objects.label])
    scales = size / dataset.sizes.max(1)
    labels = [
        rows[(objects.image == index) & ~objects.is_crowd] * [*[scale] * 4, 1] for index, scale in enumerate(scales)
    ]

    def read(index):
        image = cv2.imread(str(paths[index]))
        return cv2.resize(image, (int(image.shape[1] * scales[index]), int(image.shape[0] * scales[index]))).astype(
            np.uint8
        )

    held = list(map(read, range(len(paths)))) if cache else None

    class Images(Dataset):
        def __len__(self):
            return len(paths)

        def load_anno(self, index):
            return labels[index]

        def pull_item(self, index):
            return (
                copy.deepcopy(held[index]) if cache else read(index),
                labels[index].copy(),
                (size, size),
                np.array([index]),
            )

    return MosaicDetection(Images((size, size)), (size, size), preproc=TrainTransform(max_labels=120), **settings)


def stepper(variant, classes, batch, device):
    """Give `step(images, targets)`, as its trainer takes one: float16 on a GPU, SGD, EMA, and a read of the loss."""
    from yolox.utils import ModelEMA

    model = yolox_models.build(variant, classes).to(device).train()
    model.head.initialize_biases(0.01)
    optimizer = torch.optim.SGD(model.parameters(), 0.01 * batch / 64, momentum=0.9, nesterov=True, weight_decay=5e-4)
    average, scaler = ModelEMA(model, 0.9998), torch.GradScaler(device, enabled=device == "cuda")

    def step(images, targets):
        dtype = torch.float16 if device == "cuda" else torch.float32
        with torch.autocast(device, enabled=device == "cuda"):
            loss = model(images.to(device, dtype), targets.to(device, dtype))["total_loss"]
        optimizer.zero_grad()
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        average.update(model)
        return float(loss.detach())

    return step
