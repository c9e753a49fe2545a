"""Detectors' losses for a whole batch. None waits for the host."""

from fastdet.losses.box import box_loss
from fastdet.losses.yolox import YoloxLoss, decode_yolox, yolox_loss

__all__ = ["YoloxLoss", "box_loss", "decode_yolox", "yolox_loss"]
