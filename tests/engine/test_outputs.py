"""Commands touch only what fastdet wrote, never share a folder, and leave no broken file."""

import contextlib
import itertools
import json
import os
import resource
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import cv2
import numpy as np
import pytest

from fastdet import engine, models
from fastdet.cli import main
from fastdet.engine.claims import claimed_file, claimed_folder, new_run
from fastdet.engine.files import DRAFT_PREFIX, replacing
from fastdet.engine.outputs import LEDGER, output_folder
from fastdet.engine.writers import _Video

ALL = ["images", "json", "txt"]
NOISE = np.random.default_rng(0).integers(256, size=(8, 96, 128, 3), dtype=np.uint8)


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="module")
def detector():
    return models.build("yolox-nano", class_names=["cat", "dog"]).eval()


@pytest.fixture(scope="module")
def media(tmp_path_factory):
    folder = tmp_path_factory.mktemp("media")
    for name, pixels in zip("ab", NOISE, strict=False):
        cv2.imwrite(str(folder / f"{name}.png"), pixels)
    video = cv2.VideoWriter(str(folder / "clip.avi"), cv2.VideoWriter.fourcc(*"FFV1"), 12, (128, 96))
    for frame in NOISE:
        video.write(frame)
    video.release()
    return folder


@pytest.fixture
def run(detector, media, data, monkeypatch):
    monkeypatch.setattr("matplotlib.figure.Figure.savefig", lambda _, path, **__: path.write_bytes(b"slow to draw"))

    def run(command, source="a.png", **options):
        options = {"out": "out", "size": 32} | options
        if command == "predict":
            return engine.predict(media / source, detector, **{"save": ALL, "score": 0, "max_detections": 2} | options)
        return getattr(engine, command)(data, detector, **options)

    return run


def contents(folder="out"):
    return {str(path.relative_to(folder)): path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


def visible(folder="out"):
    return {name for name in contents(folder) if ".fastdet" not in name}


@contextlib.contextmanager
def files_of_at_most(size):
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


def test_commands_that_start_together_get_a_folder_each():
    with contextlib.ExitStack() as stack, ThreadPoolExecutor(8) as pool:
        assert len(set(pool.map(lambda _: stack.enter_context(new_run("train")), range(32)))) == 32


@pytest.mark.parametrize("command", ["predict", "evaluate", "assign"])
def test_a_folder_in_use_is_refused(run, command):
    with claimed_folder(Path("out")), pytest.raises(FileExistsError, match="out is in use by another fastdet command"):
        run(command, overwrite=True)
    assert not os.listdir()


def test_an_export_in_progress_is_refused(detector):
    with claimed_file(Path("a.safetensors")), pytest.raises(FileExistsError, match="is in use"):
        engine.export(detector, out="a.safetensors", overwrite=True)
    engine.export(detector, out="a.safetensors")
    assert os.listdir() == ["a.safetensors"]


def test_a_killed_commands_drafts_are_removed_but_not_those_of_an_export(run):
    with claimed_file(path := Path("out/a.onnx")), replacing(path) as draft:
        draft.touch()
        run("predict")
    for parent in "out", "out/images":
        Path(parent, f"{DRAFT_PREFIX}left").mkdir()
    run("predict", overwrite=True)
    assert path.exists()
    assert not list(Path("out").rglob(f"{DRAFT_PREFIX}*"))


def test_a_stream_holds_its_folder_and_keeps_what_it_found_when_closed(run, detector, media):
    stream = engine.predictions(media / "clip.avi", detector, out="out", size=32)
    assert len(list(itertools.islice(stream, 3))) == 3
    with pytest.raises(FileExistsError, match="is in use"):
        run("predict", overwrite=True)
    stream.close()
    assert len(json.loads(Path("out/detections.json").read_text())) == 3
    assert cv2.VideoCapture("out/images/clip.mp4").get(cv2.CAP_PROP_FRAME_COUNT) == 3
    run("predict", overwrite=True)


@pytest.mark.parametrize("out", [[], ["--out", "new/deep"]])
@pytest.mark.parametrize("command", ["train", "predict", "eval", "assign"])
def test_an_early_failure_leaves_no_folder(data, command, out, capsys):
    assert main([command, str(data), "--weights", "missing.pth", *out]) == 1
    assert "there is no weights file" in capsys.readouterr().err
    assert not os.listdir()


def test_a_failure_before_the_first_result_leaves_no_folder(run, monkeypatch):
    monkeypatch.setattr(engine.Predictor, "_run", lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        run("predict", save=["images", "json"])
    assert not os.listdir()


def test_overwriting_removes_only_what_fastdet_wrote(run):
    run("predict", ".")
    shutil.copytree("out", "copy", copy_function=shutil.copy)  # with new times
    own = ["labels/notes.txt", "labels/b.txt", "labels/clip/000001.txt", "images/mine/c.jpg"]
    for name in own:
        Path("copy", name).parent.mkdir(exist_ok=True)
        Path("copy", name).write_text("0 0.500000 0.500000 0.100000 0.100000\n")
    run("predict", out="copy", overwrite=True)
    assert visible("copy") == {*own, "labels/a.txt", "images/a.jpg", "classes.txt", "detections.json"}


@pytest.mark.parametrize(
    ("command", "name"),
    [
        *(("predict", name) for name in ("labels/a.txt", "labels/clip/000002.txt", "images/clip.mp4", "classes.txt")),
        *(("evaluate", name) for name in ("metrics.json", "confusion.png", "class_numbers.txt")),
        ("assign", "pictures/00000_0.jpg"),
    ],
)
def test_a_file_of_the_users_in_the_way_stops_it_before_anything_changes(run, command, name):
    run(command, ".")
    run(command, ".", overwrite=True)
    Path("out", name).write_text("corrected by hand")
    before = contents()
    with pytest.raises(FileExistsError, match=f"{name} exists, and is not from an earlier run, or was changed"):
        run(command, ".", overwrite=True)
    assert contents() == before


@pytest.mark.parametrize("command", ["predict", "evaluate", "assign"])
def test_a_folder_of_the_first_release_is_overwritten_but_not_swept(run, command, caplog):
    run(command, ".")
    for name in LEDGER, ".fastdet-output":
        Path("out", name).unlink()
    for mark in Path("out").glob("*/.fastdet-output"):
        mark.write_bytes(b"")
        mark.with_name("mine.jpg").write_text("mine")
    before = visible()
    for _ in range(2):
        run(command, overwrite=True)
        assert visible() == before
    assert caplog.text.count("that are not this run's") == (command != "evaluate")


def test_a_users_config_is_no_run_to_resume(data):
    Path("exp").mkdir()
    Path("exp/config.yaml").write_text(text := f"# mine\ndata: {data}\nmodel: yolox-nano\nepochs: 1\nsize: 64\n")
    for resume in False, True:
        with pytest.raises(FileExistsError, match="not empty; it holds no run to resume"):
            engine.train(data, out="exp", resume=resume)
    assert contents("exp") == {"config.yaml": text.encode()}


def test_a_video_that_lacks_any_of_its_bytes_is_an_error():
    def write():
        with output_folder("out", ["a.mp4"], overwrite=False) as folder, contextlib.closing(_Video(folder)) as video:
            for frame in NOISE:
                video.write("a.mp4", 10, frame)

    write()
    size = Path("out/a.mp4").stat().st_size
    shutil.rmtree("out")
    for room in 0, 100, size // 2, *range(size - 1000, size, 111):
        with pytest.raises(OSError, match=r"the video out/a.mp4.* the disk may be full"), files_of_at_most(room):
            write()
        assert not os.listdir()


@pytest.mark.parametrize(
    ("command", "source", "options", "name"),
    [
        ("predict", "a.png", {"save": "images"}, "a.jpg"),
        ("predict", "clip.avi", {"save": "images"}, "clip.mp4"),
        ("predict", "a.png", {"save": "json", "max_detections": 20}, "detections.json"),
        ("predict", "clip.avi", {"save": "json", "max_detections": 200, "size": 128}, "detections.json"),
        ("predict", "a.png", {"save": "txt", "max_detections": 20}, "a.txt"),
        ("evaluate", None, {}, "metrics.json"),
        ("assign", None, {}, "00000_0.jpg"),
    ],
)
def test_a_full_disk_names_the_file_and_leaves_none_of_it(run, command, source, options, name):
    with pytest.raises(OSError, match=f"out/.*{name}"), files_of_at_most(300):
        run(command, source, **options)
    assert not [path for path in Path().rglob("*") if path.name == name or "draft" in path.name]
    run(command, source, overwrite=True, **options)
