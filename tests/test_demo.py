import numpy as np
import pytest

import fastdet
from fastdet import demo, scenes


@pytest.fixture
def arrays():
    return dict(zip(scenes.NPZ_ARRAYS, scenes.generate(images=2, size=96, boxes=4), strict=True))


def run(path, capsys):
    with pytest.raises(SystemExit) as stop:
        demo.main([str(path)])
    return stop.value.code, "".join(capsys.readouterr())


def test_it_reports_the_build_the_check_and_the_speed_up(arrays, tmp_path, capsys):
    np.savez(tmp_path / "scene.npz", **arrays)
    status, text = run(tmp_path / "scene.npz", capsys)
    assert status == 0
    for part in (
        "built for: baseline",
        "2 images, 189 anchors, 80 classes, 8 boxes",
        "equals the reference;",
        "x faster",
    ):
        assert part in text


def test_it_fails_on_a_wrong_result(arrays, tmp_path, capsys, monkeypatch):
    np.savez(tmp_path / "scene.npz", **arrays)
    assign = fastdet.simota_assign
    monkeypatch.setattr(fastdet, "simota_assign", lambda *scene, **options: assign(*scene, topk=2, **options))
    status, text = run(tmp_path / "scene.npz", capsys)
    assert status == 1
    assert "WRONG" in text


@pytest.mark.parametrize(
    ("write", "cause"),
    [
        (lambda path, arrays: None, "No such file"),
        (lambda path, arrays: path.write_text("boxes"), "not a zip file"),
        (lambda path, arrays: np.savez(path, anchors=arrays["anchors"]), "no array named pred_boxes, cls_logits"),
        (lambda path, arrays: np.savez(path, **arrays | {"anchors": np.ones((5, 3))}), "anchors has 5"),
        (lambda path, arrays: np.savez(path, **arrays | {"anchors": np.array([print])}), "allow_pickle=False"),
    ],
)
def test_a_bad_file_is_named(arrays, tmp_path, capsys, write, cause):
    write(tmp_path / "scene.npz", arrays)
    status, text = run(tmp_path / "scene.npz", capsys)
    assert status == 2
    assert "scene.npz" in text
    assert cause in text
