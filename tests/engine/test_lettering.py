"""Class names in pictures."""

import warnings

import cv2
import numpy as np
import pytest
import torch
from matplotlib.figure import Figure

from fastdet import engine, models
from fastdet.engine import lettering
from fastdet.engine.drawing import draw
from tests.data.coco_files import labels, write


@pytest.fixture(autouse=True)
def _with_matplotlibs_font_alone(monkeypatch):
    files = lettering._font_files()[:1]
    monkeypatch.setattr(lettering, "_font_files", lambda: files)
    lettering._font_with.cache_clear()
    yield
    lettering._font_with.cache_clear()


def test_only_names_that_cannot_be_drawn_become_numbers(tmp_path):
    names = ["a\nb", "猫", "Кошка", "cafe\u0301", "قطة"]
    assert lettering.legible_names(names, tmp_path) == ["a b", "#1", "Кошка", "café", "#4"]
    assert (tmp_path / lettering.KEY_FILE).read_text("utf-8") == "#1 猫\n#4 قطة\n"
    lettering.legible_names(["cat"], tmp_path)
    assert not list(tmp_path.iterdir())


def test_another_font_is_found_past_a_damaged_one(tmp_path):
    (tmp_path / "bad.ttf").write_bytes(b"no font")
    files = lettering._font_files()
    files += [str(tmp_path / "bad.ttf"), files[0].replace("DejaVuSans", "STIXGeneral")]
    assert lettering.font_for("\N{CIRCLED LATIN CAPITAL LETTER A}") == files[-1]


@pytest.mark.parametrize(
    ("names", "shown"), [(["猫", "Кошка"], ["#0", "Кошка"]), (["_cat", r"$\bad{$"], ["_cat", r"$\bad{$"])]
)
def test_plots_show_every_class_without_a_missing_glyph(tmp_path, monkeypatch, caplog, names, shown):
    figures, save = [], Figure.savefig
    monkeypatch.setattr(Figure, "savefig", lambda own, *args, **kw: (figures.append(own), save(own, *args, **kw)))
    content = labels(categories=[{"id": id_, "name": name} for id_, name in zip((3, 7), names, strict=True)])
    results = write(tmp_path / "b.json", [item | {"score": 1} for item in content["annotations"]])
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "Glyph")
        engine.evaluate(write(tmp_path / "a.json", content), results=results, out=tmp_path / "out")
    curves, confusion = (figure.axes[0] for figure in figures)
    assert [text.get_text() for text in curves.get_legend().get_texts()[1:]] == [f"{name} 1.000" for name in shown]
    assert [text.get_text() for text in confusion.get_yticklabels()] == [*shown, "background"]
    assert caplog.text.count("has the key") == (tmp_path / "out" / lettering.KEY_FILE).exists() == (names != shown)


def test_captions_beyond_ascii_are_told_apart():
    blank, box = np.zeros((40, 30, 3), np.uint8), torch.tensor([[5.0, 25, 20, 35]])
    assert (draw(blank, box, [0], ["λύκος"]) != draw(blank, box, [0], ["ψάρια"])).any()


def test_predicted_pictures_have_their_key(tmp_path):
    cv2.imwrite(str(tmp_path / "a.png"), np.zeros((32, 32, 3), np.uint8))
    detector = models.build("yolox-nano", class_names=["猫"])
    (found,) = engine.predict(tmp_path / "a.png", detector, size=32, score=0, out=tmp_path / "out")
    assert set(found.names) == {"猫"}
    assert (tmp_path / "out" / "images" / lettering.KEY_FILE).read_text("utf-8") == "#0 猫\n"
