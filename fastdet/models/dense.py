"""What one-stage detectors share."""

from torch import Tensor, nn

from fastdet.models.detector import Detector, padded_size
from fastdet.reference.anchors import anchor_grid


class DenseDetector(Detector):
    output_names: tuple[str, ...] = ("regression", "class_logits", "objectness_logits")

    def __init__(self, backbone: nn.Module, neck: nn.Module, head: nn.Module, strides: tuple[int, ...]) -> None:
        super().__init__()
        self.backbone, self.neck, self.head, self.strides = backbone, neck, head, strides

    def forward(self, images: Tensor) -> tuple[Tensor, ...]:
        outputs: tuple[Tensor, ...] = self.head(self.neck(self.backbone(self.padded(images))))
        return outputs

    def stages(self) -> list[nn.Module]:
        return list(self.backbone.parts())  # type: ignore[operator]

    def anchors(self, size: tuple[int, ...], like: Tensor) -> Tensor:
        return anchor_grid(padded_size((size[-2], size[-1])), self.strides, device=like.device)
