"""Saving predictions: drawn, as JSON, or as YOLO text. Each is a context that gives `write(frame, prediction)`."""

import contextlib
import json
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import cv2
import torch

from fastdet.data.images import Pixels
from fastdet.data.sources import File, Frame
from fastdet.data.videos import is_complete
from fastdet.engine.drawing import draw
from fastdet.engine.lettering import KEY_FILE, legible_names
from fastdet.engine.outputs import OutputFolder
from fastdet.engine.predictor import Prediction

Write = Callable[[Frame, Prediction], None]


class _Video:
    """OpenCV reports no failure to write, so the file is read back before it is kept."""

    def __init__(self, folder: OutputFolder) -> None:
        self._folder, self._writer, self._finishing = folder, cv2.VideoWriter(), contextlib.ExitStack()
        self._name, self._frames = "", 0

    def write(self, name: str, fps: float, picture: Pixels) -> None:
        if name != self._name:
            self.close()
            self._name, self._frames = name, 0
            draft = self._finishing.enter_context(self._folder.writing(name))
            self._finishing.callback(self._check, draft)
            fps = round(fps, 2) if fps >= 0.01 else 30  # MPEG-4 takes no finer rates
            codec = cv2.VideoWriter.fourcc(*"mp4v")
            if not self._writer.open(str(draft.absolute()), cv2.CAP_FFMPEG, codec, fps, picture.shape[1::-1]):
                self.close()  # which raises
        try:
            self._writer.write(picture)
        finally:
            self._frames += 1  # an interrupt is raised only when OpenCV has returned

    def close(self) -> None:
        self._writer.release()
        self._finishing.close()

    def _check(self, draft: Path) -> None:
        path = self._folder.path / self._name
        if not self._frames:
            raise OSError(f"cannot start the video {path}; the disk may be full, or its frames too large for MPEG-4")
        if not is_complete(draft, self._frames):
            raise OSError(f"cannot write all of the video {path}, so it was not kept; the disk may be full")


@contextlib.contextmanager
def pictures(folder: OutputFolder, class_names: Sequence[str]) -> Iterator[Write]:
    """After an error or an interrupt, a video keeps the frames that it has."""
    with folder.leaving_to_others(f"images/{KEY_FILE}"):
        names, video = legible_names(class_names, folder.subfolder("images")), _Video(folder)

    def write(frame: Frame, prediction: Prediction) -> None:
        if frame.pixels is None:
            return
        labels = prediction.labels.tolist()
        texts = (f"{names[label]} {score:.2f}" for label, score in zip(labels, prediction.scores.tolist(), strict=True))
        picture = draw(frame.pixels, prediction.boxes, labels, texts, prediction.masks or ())
        if frame.number is None:
            suffix = ".jpg" if max(picture.shape) <= 65500 else ".png"  # JPEG's limit
            with folder.writing(f"images/{frame.file.name}{suffix}") as draft:
                draft.write_bytes(cv2.imencode(suffix, picture)[1].tobytes())
        else:
            video.write(f"images/{frame.file.name}.mp4", frame.fps, picture)

    with contextlib.closing(video):
        yield write


@contextlib.contextmanager
def json_list(folder: OutputFolder, _: Sequence[str]) -> Iterator[Write]:
    """After an error or an interrupt, what was found so far is kept, unless it is this file that failed."""
    separators, is_worth_keeping = iter(["\n"]), False

    def write(_: Frame, found: Prediction) -> None:
        nonlocal is_worth_keeping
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
        try:
            file.write(next(separators, ",\n") + json.dumps(entry | {"detections": detections, "error": found.error}))
            is_worth_keeping = True
        except OSError:
            is_worth_keeping = False
            raise

    with contextlib.ExitStack() as stack:
        file = stack.enter_context(stack.enter_context(folder.writing("detections.json")).open("w"))
        file.write("[")
        try:
            yield write
        finally:
            if is_worth_keeping:
                file.write("\n]\n")
                stack.close()  # as if all had gone well


@contextlib.contextmanager
def yolo_text(folder: OutputFolder, class_names: Sequence[str]) -> Iterator[Write]:
    def write(frame: Frame, found: Prediction) -> None:
        if found.error:
            return
        low, high = (found.boxes / torch.tensor([found.width, found.height] * 2)).split(2, 1)
        rows = zip(found.labels.tolist(), torch.cat([(low + high) / 2, high - low], 1).tolist(), strict=True)
        name = frame.file.name if frame.number is None else f"{frame.file.name}/{frame.number:06d}"
        with folder.writing(f"labels/{name}.txt") as draft:
            draft.write_text("".join(f"{label} {x:.6f} {y:.6f} {w:.6f} {h:.6f}\n" for label, (x, y, w, h) in rows))

    folder.subfolder("labels")
    with folder.writing("classes.txt") as draft:
        draft.write_text("".join(f"{' '.join(name.splitlines())}\n" for name in class_names), "utf-8")
    yield write


def _picture_names(_: Path, file: File) -> list[str]:
    return [f"images/{file.name}{'.mp4' if file.is_video else '.jpg'}"]


def _label_names(folder: Path, file: File) -> list[str]:
    """A video's length is not known yet, so give those of its frames that exist."""
    if not file.is_video:
        return [f"labels/{file.name}.txt"]
    existing = (folder / "labels" / file.name).glob("*.txt")
    return [f"labels/{file.name}/{path.name}" for path in existing if path.stem.isdecimal()]


class Writer(NamedTuple):
    open: Callable[[OutputFolder, Sequence[str]], contextlib.AbstractContextManager[Write]]
    names: list[str]  # what it makes in the output folder
    names_for: Callable[[Path, File], list[str]]  # what it makes below those for a source, to refuse before any work


# What `save` may name.
WRITERS = {
    "images": Writer(pictures, ["images"], _picture_names),
    "json": Writer(json_list, ["detections.json"], lambda *_: []),
    "txt": Writer(yolo_text, ["labels", "classes.txt"], _label_names),
}
