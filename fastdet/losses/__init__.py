"""Detectors' losses for a whole batch. None waits for the host."""

from fastdet.losses.atss import atss_loss, decode_atss
from fastdet.losses.box import box_loss
from fastdet.losses.fcos import decode_fcos, fcos_loss
from fastdet.losses.focal import focal_loss, varifocal_loss
from fastdet.losses.foveabox import decode_foveabox, foveabox_loss
from fastdet.losses.fsaf import decode_fsaf, fsaf_loss
from fastdet.losses.ghm import ghm_c_loss, ghm_loss, ghm_r_loss
from fastdet.losses.one_to_one import one_to_one_loss
from fastdet.losses.ota import ota_loss
from fastdet.losses.pyramid import DenseLoss
from fastdet.losses.retinanet import decode_retinanet, retinanet_anchors, retinanet_loss
from fastdet.losses.vfnet import decode_vfnet, vfnet_loss
from fastdet.losses.yolov1 import YoloV1Loss, decode_yolov1, yolov1_loss
from fastdet.losses.yolox import YoloxLoss, yolox_loss
from fastdet.ops.yolox_loss import decode_yolox

__all__ = [
    "DenseLoss",
    "YoloV1Loss",
    "YoloxLoss",
    "atss_loss",
    "box_loss",
    "decode_atss",
    "decode_fcos",
    "decode_foveabox",
    "decode_fsaf",
    "decode_retinanet",
    "decode_vfnet",
    "decode_yolov1",
    "decode_yolox",
    "fcos_loss",
    "focal_loss",
    "foveabox_loss",
    "fsaf_loss",
    "ghm_c_loss",
    "ghm_loss",
    "ghm_r_loss",
    "one_to_one_loss",
    "ota_loss",
    "retinanet_anchors",
    "retinanet_loss",
    "varifocal_loss",
    "vfnet_loss",
    "yolov1_loss",
    "yolox_loss",
]
