"""YOLOX's own models, and its own inference."""

import torch

SHAPES = {
    "nano": (0.33, 0.25),
    "tiny": (0.33, 0.375),
    "s": (0.33, 0.5),
    "m": (0.67, 0.75),
    "l": (1, 1),
    "x": (1.33, 1.25),
}


def build(variant, classes=80):
    from yolox.models import YoloFpn, YoloPafpn, YoloxHead, YoloxModule

    if variant == "darknet53":
        model = YoloxModule(YoloFpn(), YoloxHead(classes, 1.0, in_channels=[128, 256, 512], act="lrelu"))
    else:
        (depth, width), depthwise = SHAPES[variant], variant == "nano"
        model = YoloxModule(
            YoloPafpn(depth, width, depthwise=depthwise), YoloxHead(classes, width, depthwise=depthwise)
        )
    for module in model.modules():
        if isinstance(module, torch.nn.BatchNorm2d):
            module.eps, module.momentum = 1e-3, 0.03
    return model


@torch.no_grad()
def detect(model, paths, size, score, batch=1):
    """As its demo does with a batch of 1. Gives each image's rows of box, objectness, class score and label."""
    import cv2
    from yolox.data.data_augment import preproc
    from yolox.utils import postprocess

    found = []
    for start in range(0, len(paths), batch):
        images, scales = zip(
            *(preproc(cv2.imread(str(path)), (size, size)) for path in paths[start : start + batch]), strict=True
        )
        outputs = postprocess(model(torch.stack(list(map(torch.from_numpy, images)))), 80, score, 0.65)
        for rows, scale in zip(outputs, scales, strict=True):
            found.append(torch.empty(0, 7) if rows is None else torch.cat([rows[:, :4] / scale, rows[:, 4:]], 1))
    return found
