"""Saving predictions: drawn, as JSON, or as YOLO text. Each is a context that gives `write(frame, prediction)`."""

import contextlib
import json
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import cv2
import torch

from fastdet.data.sources import File, Frame
from fastdet.engine.drawing import draw
from fastdet.engine.files import fresh_folder
from fastdet.engine.lettering import legible_names
from fastdet.engine.predictor import Prediction

Write = Callable[[Frame, Prediction], None]


def _new_file(folder: Path, name: str) -> Path:
    (path := folder / name).parent.mkdir(parents=True, exist_ok=True)
    return path


@contextlib.contextmanager
def pictures(folder: Path, class_names: Sequence[str]) -> Iterator[Write]:
    fresh_folder(folder)
    names = legible_names(class_names, folder)
    video, playing = cv2.VideoWriter(), list[File]()

    def write(frame: Frame, prediction: Prediction) -> None:
        if frame.pixels is None:
            return
        labels = prediction.labels.tolist()
        texts = (f"{names[label]} {score:.2f}" for label, score in zip(labels, prediction.scores.tolist(), strict=True))
        picture = draw(frame.pixels, prediction.boxes, labels, texts, prediction.masks or ())
        if frame.number is None:
            suffix = ".jpg" if max(picture.shape) <= 65500 else ".png"  # JPEG's limit
            _new_file(folder, frame.file.name + suffix).write_bytes(cv2.imencode(suffix, picture)[1].tobytes())
            return
        if playing != [frame.file]:
            path, playing[:] = _new_file(folder, f"{frame.file.name}.mp4"), [frame.file]
            fps = round(frame.fps, 2) if frame.fps >= 0.01 else 30  # MPEG-4 takes no finer rates
            if not video.open(
                str(path.absolute()), cv2.CAP_FFMPEG, cv2.VideoWriter.fourcc(*"mp4v"), fps, picture.shape[1::-1]
            ):
                raise OSError(f"cannot write the video {path}")
        video.write(picture)

    try:
        yield write
    finally:
        video.release()


@contextlib.contextmanager
def json_list(path: Path, _: Sequence[str]) -> Iterator[Write]:
    """It is closed even after an error or an interrupt, so what was found so far stays readable."""
    separators = iter(["\n"])

    def write(_: Frame, found: Prediction) -> None:
        rows = zip(
            found.boxes.double().round(decimals=2).tolist(),
            found.scores.tolist(),
            found.labels.tolist(),
            found.names,
            strict=True,
        )
        detections = [
            {"box": box, "score": round(score, 5), "label": label, "name": name} for box, score, label, name in rows
        ]
        for detection, mask in zip(detections, found.masks or (), strict=False):
            detection["segmentation"] = mask.rle()
        entry = {"path": str(found.path), "frame": found.frame, "width": found.width, "height": found.height}
        file.write(next(separators, ",\n") + json.dumps(entry | {"detections": detections, "error": found.error}))

    with _new_file(path.parent, path.name).open("w") as file:
        file.write("[")
        try:
            yield write
        finally:
            file.write("\n]\n")


@contextlib.contextmanager
def yolo_text(folder: Path, class_names: Sequence[str]) -> Iterator[Write]:
    def write(frame: Frame, found: Prediction) -> None:
        if found.error:
            return
        low, high = (found.boxes / torch.tensor([found.width, found.height] * 2)).split(2, 1)
        rows = zip(found.labels.tolist(), torch.cat([(low + high) / 2, high - low], 1).tolist(), strict=True)
        name = frame.file.name if frame.number is None else f"{frame.file.name}/{frame.number:06d}"
        _new_file(folder, f"{name}.txt").write_text(
            "".join(f"{label} {x:.6f} {y:.6f} {w:.6f} {h:.6f}\n" for label, (x, y, w, h) in rows)
        )

    fresh_folder(folder)
    _new_file(folder.parent, "classes.txt").write_text(
        "".join(f"{' '.join(name.splitlines())}\n" for name in class_names), "utf-8"
    )
    yield write


# What `save` may name: its writer, and what that makes in the output folder.
WRITERS = {
    "images": (pictures, ["images"]),
    "json": (json_list, ["detections.json"]),
    "txt": (yolo_text, ["labels", "classes.txt"]),
}
