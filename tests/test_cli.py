import json
import subprocess
import sys
from pathlib import Path

import pytest

from fastdet.cli import main
from tests.data import shapes
from tests.data.coco_files import labels, write


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def run(*arguments):
    return main(list(map(str, arguments)))


def test_eval_prints_one_json_object_and_nothing_else(real_data):
    files = [real_data(f"coco_eval/instances_val2014_{name}.json") for name in ("100", "fakebbox100_results")]
    command = [Path(sys.executable).with_name("fastdet"), "eval", files[0], "--results", files[1], "--json"]
    assert json.loads(subprocess.check_output(command))["AP"] == pytest.approx(0.505, abs=5e-4)


def test_class_names_stay_text_in_the_table(tmp_path, capsys):
    content = labels(categories=[{"id": 7, "name": "[/b]:dog:\x1b[2J"}, {"id": 3, "name": "cat"}])
    assert run("eval", write(tmp_path / "a.json", content), "--results", write(tmp_path / "b.json", [])) == 0
    assert "[/b]:dog:?[2J" in capsys.readouterr().out


def test_a_config_gives_options_and_each_run_has_its_own_folder(real_data, nano_weights):
    photo = real_data("coco_photos/images/000000397133.jpg")
    Path("a.yaml").write_text(
        f"weights: {nano_weights}\n"
        "save: json\nclasses: 0\nmax-detections: 1\nscore: 2e-1\nagnostic: true\nsize: [288, 416]"
    )
    assert run("predict", photo, "--config", "a.yaml") == 0
    assert run("predict", photo, "--config", "a.yaml", "--classes", "bowl", "--max-detections", "2") == 0
    found = {
        path.parent.name: [row["name"] for row in json.loads(path.read_text())[0]["detections"]]
        for path in Path("runs").glob("*/*.json")
    }
    assert found == {"predict": ["person"], "predict-2": ["bowl", "bowl"]}


@pytest.mark.parametrize(
    "text",
    [
        "weights: {class_path: os.mkdir, init_args: {path: ran}}",
        "weights: !!python/object/apply:os.mkdir [ran]",
        "wieghts: a",
    ],
)
def test_a_config_holds_only_known_plain_values(text):
    Path("a.yaml").write_text(text)
    with pytest.raises(SystemExit, match=r"1|2"):
        sys.exit(run("export", "--config", "a.yaml"))
    assert not Path("ran").exists()


def test_a_runs_config_starts_the_same_run_and_check_prints_json(tmp_path, capsys):
    shapes.yolo(tmp_path / "data", list(map(shapes.rows_of, range(3))))
    assert run("train", "data", "--model", "yolox-nano", "--epochs", "1", "--size", "64", "--batch", "2") == 0
    assert run("train", "--config", "runs/train/config.yaml") == 0
    assert Path("runs/train/last.safetensors").read_bytes() == Path("runs/train-2/last.safetensors").read_bytes()
    assert run("assign", "data", "--weights", "runs/train/best.safetensors") == 0
    assert "got none" in capsys.readouterr().out
    assert run("check", "data", "--json") == 0
    assert json.loads(capsys.readouterr().out)["boxes"] == 6
    Path("data/images/1.png").write_bytes(b"")
    assert run("check", "data") == 1
    assert "error: data/images/1.png: it is empty" in capsys.readouterr().out


@pytest.mark.parametrize("command", ["predict", "eval", "export"])
def test_help_explains_the_options(command, capsys):
    with pytest.raises(SystemExit, match="0"):
        run(command, "--help")
    text = " ".join(capsys.readouterr().out.split())
    assert "--nms NMS The IoU above which" in text
    assert "null" not in text


def test_an_error_is_one_line(nano_weights, capsys):
    Path("a.jpg").touch()
    assert run("predict", "a.jpg", "--weights", "best.pth") == 1
    assert (
        capsys.readouterr().err
        == "fastdet: error: there is no weights file best.pth; give a .safetensors or .pth file, or coco\n"
    )
    assert run("predict", "a.jpg", "--weights", nano_weights) == 1


@pytest.mark.parametrize(
    ("missing", "extra"), [("docstring_parser", "train"), ("cv2", "train"), ("onnxscript", "export")]
)
def test_a_missing_extra_is_named(nano_weights, missing, extra):
    code = f"import sys; sys.modules[{missing!r}] = None; from fastdet.cli import main; sys.exit(main())"
    done = subprocess.run(
        [sys.executable, "-c", code, "export", "--weights", nano_weights], capture_output=True, text=True
    )
    assert done.returncode == 1
    assert done.stderr.endswith(f'run: pip install ".[{extra}]"\n')
