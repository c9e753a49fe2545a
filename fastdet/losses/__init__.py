"""Detectors' losses for a whole batch. None waits for the host."""

from fastdet.losses.box import box_loss
from fastdet.losses.yolov1 import YoloV1Loss, decode_yolov1, yolov1_loss
from fastdet.losses.yolox import YoloxLoss, decode_yolox, yolox_loss

__all__ = ["YoloV1Loss", "YoloxLoss", "box_loss", "decode_yolov1", "decode_yolox", "yolov1_loss", "yolox_loss"]
