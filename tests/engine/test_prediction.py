import json
import shutil

import cv2
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import fastdet
from fastdet import engine
from fastdet.engine.tiling import is_whole, windows
from tests.peers import yolox_models
from tests.peers.frameworks import peer


def test_it_finds_what_yoloxs_own_code_does(require, nano_weights, photos):
    peer(require, "yolox")
    theirs = yolox_models.build("nano").eval()
    theirs.load_state_dict(torch.load(nano_weights)["model"])
    expected = yolox_models.detect(theirs, photos[:5], 416, 0.25)
    for found, rows in zip(engine.predict(photos[:5], nano_weights, batch=2), expected, strict=True):
        boxes = rows[:, :4].clamp(min=0).minimum(torch.tensor([found.width, found.height] * 2))
        torch.testing.assert_close(
            (found.boxes, found.scores, found.labels),
            (boxes, rows[:, 4] * rows[:, 5], rows[:, 6].long()),
            rtol=1e-4,
            atol=1e-2,
        )
    assert sum(map(len, expected)) > 10


def test_unreadable_files_are_named_and_the_rest_are_saved(tmp_path, nano, photos, caplog):
    (source := tmp_path / "in" / "sub").mkdir(parents=True)
    shutil.copy(photos[0], source / "b.jpg")
    for name in "a.jpg", "c.mp4":
        (source.parent / name).write_text("not pixels")
    cv2.imwrite(str(source / "blank.png"), np.zeros((9, 9), np.uint8))
    _, _, found, blank = engine.predict(
        source.parent, nano, out=tmp_path / "out", save=["images", "json", "txt"], batch=2
    )

    entries = json.loads((tmp_path / "out" / "detections.json").read_text())
    assert [bool(entry["error"]) and entry["path"] in caplog.text for entry in entries] == [True, True, False, False]
    assert [row["name"] for row in entries[2]["detections"]] == found.names != blank.names == []
    torch.testing.assert_close(
        torch.tensor([row["box"] for row in entries[2]["detections"]]), found.boxes, rtol=0, atol=0.006
    )
    rows = torch.from_numpy(np.loadtxt(tmp_path / "out" / "labels" / "sub" / "b.txt", np.float32, ndmin=2))
    corners = torch.cat([rows[:, 1:3] - rows[:, 3:] / 2, rows[:, 1:3] + rows[:, 3:] / 2], 1)
    torch.testing.assert_close(corners * torch.tensor([found.width, found.height] * 2), found.boxes, rtol=0, atol=0.01)
    assert (tmp_path / "out" / "labels" / "sub" / "blank.txt").read_text() == ""
    drawn, original = (
        cv2.imread(str(path)).astype(int) for path in (tmp_path / "out" / "images" / "sub" / "b.jpg", photos[0])
    )
    assert 0 < (abs(drawn - original) > 60).mean() < 0.2


def test_a_video_gives_a_video(tmp_path, nano, photos):
    frames = [cv2.resize(cv2.imread(str(path)), (320, 240)) for path in photos[:5]]
    video = cv2.VideoWriter(str(tmp_path / "clip.avi"), cv2.VideoWriter.fourcc(*"FFV1"), 12, (320, 240))
    for frame in frames:
        video.write(frame)
    video.release()
    found = engine.predict(tmp_path / "clip.avi", nano, out=tmp_path / "out", save=["images", "txt"], batch=2, size=224)
    alone = list(map(engine.Predictor(nano, score=0.25, size=224), frames))
    torch.testing.assert_close([own.boxes for own in found], [own.boxes for own in alone], rtol=0, atol=0.01)
    assert (
        [own.frame for own in found]
        == [int(path.stem) for path in sorted(tmp_path.glob("out/labels/clip/*"))]
        == [0, 1, 2, 3, 4]
    )
    drawn = cv2.VideoCapture(str(tmp_path / "out" / "images" / "clip.mp4"))
    assert [drawn.get(key) for key in (cv2.CAP_PROP_FRAME_COUNT, cv2.CAP_PROP_FPS, cv2.CAP_PROP_FRAME_WIDTH)] == [
        5,
        12,
        320,
    ]


def test_a_stream_reads_only_a_little_ahead(nano, photos, monkeypatch):
    read = []
    monkeypatch.setattr(
        "fastdet.data.sources.read_image", lambda path: read.append(path) or np.zeros((9, 9, 3), np.uint8)
    )
    next(engine.Predictor(nano, batch=2, size=32).stream(photos))
    assert 2 <= len(read) <= 5


def test_nothing_is_written_over(tmp_path, nano, photos):
    (tmp_path / "images").mkdir()
    shutil.copy(photos[0], tmp_path / "images")
    with pytest.raises(FileExistsError, match="could replace the input"):
        engine.predict(tmp_path / "images", nano, out=tmp_path, overwrite=True)
    with pytest.raises(FileExistsError, match="images exists, and is not from an earlier run"):
        engine.predict(photos[0], nano, out=tmp_path, overwrite=True)
    assert (tmp_path / "images" / photos[0].name).read_bytes() == photos[0].read_bytes()


def test_a_run_reads_no_earlier_output_and_replaces_it_whole(tmp_path, nano, photos):
    for path in photos[:2]:
        shutil.copy(path, tmp_path)
    (tmp_path / "latest").symlink_to(".")
    engine.predict(tmp_path, nano, out=tmp_path / "out", size=64)
    with pytest.raises(FileExistsError, match="pass --overwrite"):
        engine.predict(tmp_path, nano, out=tmp_path / "out")
    assert len(engine.predict(tmp_path, nano, size=64)) == 2
    engine.predict(photos[2], nano, out=tmp_path / "out", size=64, overwrite=True)
    assert [path.name for path in tmp_path.glob("out/images/*.jpg")] == [photos[2].name]


def test_tiles_find_a_small_object_once(nano, real_data):
    photo = cv2.resize(cv2.imread(str(real_data("coco_photos/images/000000397133.jpg"))), (416, 277))
    options = {"classes": ["Person"], "score": 0.6, "size": 256}
    (expected,) = engine.Predictor(nano, **options)(photo).boxes
    image = np.full((900, 2400, 3), 114, np.uint8)
    image[500:777, 1230:1646] = photo
    assert len(engine.Predictor(nano, **options)(image).boxes) == 0
    (found,) = engine.Predictor(nano, tile=416, **options)(image).boxes
    assert fastdet.box_iou(found[None], expected[None] + torch.tensor([1230, 500] * 2)) > 0.7


@given(st.integers(1, 3000), st.integers(1, 3000), st.sampled_from([100, 416]), st.data())
def test_every_object_is_whole_and_not_tiny_in_some_tile(width, height, tile, data):
    (left, right), (top, bottom) = (
        sorted(data.draw(st.tuples(*[st.integers(0, side)] * 2))) for side in (width, height)
    )
    box = torch.tensor([[left, top, right, bottom]]).float()
    holders = [window for window in windows(width, height, tile, 0.25) if is_whole(box, window, width, height)]
    smallest = min(max(window.right - window.left, window.bottom - window.top) for window in holders)
    assert smallest <= max(tile, 10 * max(right - left, bottom - top))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"classes": ["unicorn"]}, "no class 'unicorn'; theirs are person, bicycle"),
        ({"score": 25}, "score is 25 but must be from 0 to 1"),
        ({"size": 64000}, "size is 64000"),
        ({"batch": 0}, "batch is 0"),
        ({"tile": 2}, "tile is 2"),
        ({"device": "gpu"}, "device 'gpu' is not available"),
        ({"model": "yolox-s"}, "those of yolox-nano, not yolox-s"),
        ({"names": ["a"]}, "the weights have 80 classes"),
        ({"save": ["xml"]}, "save is 'xml'"),
    ],
)
def test_a_bad_option_is_named(nano, photos, options, message):
    with pytest.raises(ValueError, match=message):
        engine.predict(photos[0], nano, **options)


def test_a_predictor_keeps_what_predict_does_and_a_prediction_counts_it(nano, photos):
    predictor = engine.Predictor(nano)
    (found,), (expected,) = predictor.stream(photos[0]), engine.predict(photos[0], nano)
    (every,) = engine.predict(photos[0], nano, score=nano.description.score_threshold)
    assert len(found) == len(expected) == len(found.boxes) == (every.scores >= 0.25).sum() < len(every)
    assert found
    assert not predictor(np.zeros((9, 9, 3), np.uint8))
