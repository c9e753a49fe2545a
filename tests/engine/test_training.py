import csv
import errno
import itertools
import json
import os
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import cv2
import numpy as np
import pytest
import safetensors.torch
import torch

from fastdet import engine, models
from fastdet.data.reading import read_split
from fastdet.engine.learner import Learner
from fastdet.models.catalogue import adapt
from tests.data import shapes
from tests.data.coco_files import write
from tests.engine import counting_rank
from tests.engine.steps import recipe_for
from tests.inputs import assert_identical

QUICK = {
    "model": "yolox-nano",
    "epochs": 3,
    "batch": 2,
    "size": [64, 80],
    "eval_every": 1,
    "final_epochs": 1,
    "device": "cpu",
}


def outcome(folder):
    """All that must not depend on how a run went."""
    with (folder / "metrics.csv").open() as file:
        rows = [{name: value for name, value in row.items() if name != "seconds"} for row in csv.DictReader(file)]
    return rows, {
        name: safetensors.torch.load_file(folder / f"{name}.safetensors") for name in ("state", "best", "last")
    }


def assert_same_outcome(first, second):
    assert outcome(first)[0] == outcome(second)[0]
    assert_identical(outcome(first)[1], outcome(second)[1])


def test_fine_tuning_learns_and_leaves_all_its_files(tmp_path, data, nano_weights):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    run = engine.train(
        data, weights=nano_weights, out=tmp_path, epochs=20, batch=4, size=96, eval_every=10, mosaic=0, lr=3e-3, hsv=0
    )
    assert run.history[-1]["AP50"] > 0.8
    assert engine.evaluate(data, run.best).metrics["AP"] == pytest.approx(run.best_ap)
    assert engine.load(run.last).description.class_names == ("cat", "dog")
    assert {"config.yaml", "curves.png", "batch_1_1.jpg", "batch_16_1.jpg"} < {path.name for path in tmp_path.iterdir()}
    assert [row["loss/l1"] > 0 for row in run.history] == [False] * 15 + [True] * 5
    assert [event.step for event in EventAccumulator(str(tmp_path)).Reload().Scalars("AP")] == [10, 20]
    before, after = (engine.load(path).state_dict() for path in (nano_weights, run.last))
    assert [
        torch.equal(before[name], after[name])
        for name in ("backbone.stages.0.0.norm.running_mean", "neck.out3.join.conv.weight")
    ] == [True, False]
    with pytest.raises(FileExistsError, match="is not empty; pass --resume"):
        engine.train(data, out=tmp_path)


@pytest.mark.parametrize(
    "options",
    [
        {"optimizer": "sgd", "accumulate": 2, "multi_scale": [0.7, 1.3], "mixup": 1},
        {"freeze": 2},
        {"optimizer": "sgd", "precision": "float16"},
    ],
)
def test_a_run_stopped_at_any_write_resumes_bit_for_bit(tmp_path, data, monkeypatch, options):
    options, replace, writes = QUICK | options | {"epochs": 2}, Path.replace, []
    monkeypatch.setattr("fastdet.engine.plots.plot_history", lambda _, path: path.touch())  # it is slow
    engine.train(data, out=tmp_path / "whole", **options)

    def full_disk(draft, path):
        if path.suffix != ".jpg" and writes.count(path.name) < (2 if path.stem in ("state", "last", "best") else 1):
            writes.append(path.name)
            raise OSError(errno.ENOSPC, "No space left on device")
        return replace(draft, path)

    monkeypatch.setattr(Path, "replace", full_disk)
    for _ in range(12):
        try:
            engine.train(data, out=tmp_path / "broken", resume=True, **options)
            break
        except OSError as error:
            messages = str(error)
    assert len(writes) >= 8
    assert "No space left on device" in messages
    assert_same_outcome(tmp_path / "whole", tmp_path / "broken")


def command(data, out, *more):
    options = (str(part).replace("_", "-") for name, value in QUICK.items() for part in (f"--{name}", value))
    return ["-m", "fastdet", "train", str(data), "--out", str(out), *options, *more]


def test_a_killed_command_resumes_to_the_result_of_any_worker_count(tmp_path, data, set_threads):
    set_threads(1)
    engine.train(data, out=tmp_path / "whole", cache=True, **QUICK)
    arguments = [sys.executable, *command(data, out := tmp_path / "killed", "--workers", "2", "--cache", "false")]
    with subprocess.Popen(arguments, env=os.environ | {"OMP_NUM_THREADS": "1"}, start_new_session=True) as process:
        while not (out / "state.safetensors").exists() and process.poll() is None:
            time.sleep(0.005)
        os.killpg(process.pid, signal.SIGKILL)
    assert not (out / "batch_3_1.jpg").exists()
    engine.train(out=out, resume=True, workers=1, device="cpu")
    assert_same_outcome(tmp_path / "whole", out)


def test_a_run_inside_its_data_is_not_read_as_data(tmp_path):
    shapes.yolo(tmp_path, list(map(shapes.rows_of, range(3))))
    for _ in range(2):
        engine.train(tmp_path, out=tmp_path / "train", resume=True, **QUICK | {"epochs": 1})
    assert engine.check(tmp_path).images == 3


def test_resuming_refuses_other_settings_or_labels(tmp_path):
    shapes.voc(tmp_path / "data", list(map(shapes.rows_of, range(3))))
    engine.train(tmp_path / "data", out=tmp_path / "run", **QUICK | {"epochs": 1})
    with pytest.raises(ValueError, match="has epochs 1, not 5"):
        engine.train(out=tmp_path / "run", resume=True, epochs=5)
    shapes.voc(tmp_path / "data", list(map(shapes.rows_of, range(1, 4))))
    with pytest.raises(ValueError, match="are not those that the run"):
        engine.train(out=tmp_path / "run", resume=True)


def test_a_damaged_state_is_named(tmp_path, data):
    engine.train(data, out=tmp_path, **QUICK | {"epochs": 1})
    (state := tmp_path / "state.safetensors").write_bytes(state.read_bytes()[:-9])
    with pytest.raises(ValueError, match=r"cannot resume from .*state.safetensors: it is truncated"):
        engine.train(out=tmp_path, resume=True)


def test_a_diverged_run_stops_with_its_last_good_weights(tmp_path, data, monkeypatch):
    monkeypatch.setattr(engine.Recipe, "learning_rate", lambda _, progress: 1e-3 if progress <= 1 else 1e30)
    with pytest.raises(
        FloatingPointError, match=r"diverged in epoch 2; try a lower --lr .* last good weights are .*last.safetensors"
    ):
        engine.train(data, out=tmp_path, **QUICK)
    assert len(outcome(tmp_path)[0]) == 1
    engine.load(tmp_path / "last.safetensors")


def test_every_box_and_batches_without_any_are_trained_on(tmp_path, monkeypatch, caplog):
    crowd = [
        (0, 5 * (index % 13), 6 * (index // 13), 5 * (index % 13) + 4, 6 * (index // 13) + 5) for index in range(130)
    ]
    shapes.yolo(tmp_path / "data", [crowd, [], [], [], []])
    counts, step = [], Learner.step
    monkeypatch.setattr(
        Learner,
        "step",
        lambda self, parts, *rest: counts.append(int((parts[0].labels >= 0).sum())) or step(self, parts, *rest),
    )
    engine.train(tmp_path / "data", out=tmp_path / "run", **QUICK | {"epochs": 1, "size": [70, 90]})
    assert sorted(counts) == [0, 0, 130]
    assert "no validation split, and too few different images with objects" in caplog.text


@pytest.mark.parametrize("workers", [0, 1])
def test_a_bad_image_is_named_when_it_is_met(tmp_path, workers):
    for split in "train", "val":
        shapes.coco(tmp_path, list(map(shapes.rows_of, range(2))), split)
    (tmp_path / "train" / "1.png").write_bytes(b"")
    with pytest.raises(ValueError, match=r"^\S+1.png is empty$"):
        engine.train(tmp_path, out=tmp_path / "run", workers=workers, cache=False, **QUICK)


TORCHRUN = [
    "-m",
    "torch.distributed.run",
    "--nproc-per-node=2",
    "--rdzv-backend=c10d",
    "--rdzv-endpoint=127.0.0.1:0",
    "--local-addr=127.0.0.1",
]


def run_two_ranks(*arguments):
    root, environment = Path(__file__).parents[2], os.environ | {"GLOO_SOCKET_IFNAME": "lo"}
    subprocess.run([sys.executable, *arguments], check=True, cwd=root, env=environment)


@pytest.mark.parametrize("launcher", ["--devices", "torchrun"])
def test_two_ranks_score_uneven_shards_as_one_does(tmp_path, nano_weights, launcher):
    # The second rank's one validation image is blank, and its share of a batch sometimes has no objects.
    shapes.coco(data := tmp_path / "data", [*map(shapes.rows_of, range(3)), []], "train")
    shapes.coco(data, [shapes.rows_of(0), [], shapes.rows_of(1)], "val")
    more = (
        "--weights",
        str(nano_weights),
        "--epochs",
        "8",
        "--eval-every",
        "8",
        "--batch",
        "4",
        "--mosaic",
        "0",
        "--lr",
        "0.003",
    )
    arguments = command(data, tmp_path / "run", *more)
    run_two_ranks(*([*TORCHRUN, *arguments] if launcher == "torchrun" else [*arguments, "--devices", "2"]))
    ap = engine.evaluate(data, tmp_path / "run" / "last.safetensors").metrics["AP"]
    assert float(outcome(tmp_path / "run")[0][-1]["AP"]) == pytest.approx(ap, abs=1e-6)
    assert ap > 0


def test_a_rank_that_detects_nothing_leaves_the_metrics_those_of_one_process(tmp_path, real_data, nano_weights):
    # The second rank's one image is blanked, but keeps its labels, which must count as missed.
    photos = read_split(real_data("coco_photos"))
    content, data = json.loads(photos.source.read_bytes()), tmp_path / "data"
    chosen = np.unique(photos.objects.image)[:3]
    ids = [photos.image_ids[index] for index in chosen]
    content["images"] = [image for image in content["images"] if image["id"] in ids]
    content["annotations"] = [item for item in content["annotations"] if item["image_id"] in ids]
    for split in "train", "val":
        write(data / split / "labels.json", content)
        paths = [shutil.copy(photos.image_paths()[index], data / split) for index in chosen]
    cv2.imwrite(paths[1], np.full_like(cv2.imread(paths[1]), 114))

    run_two_ranks(*TORCHRUN, "-m", counting_rank.__name__, data, nano_weights, tmp_path)
    ranks = [json.loads((tmp_path / f"{number}.json").read_text()) for number in range(2)]
    # The first rank scores the starting weights on each split, and then the epoch.
    assert [(own["images"], own["detections"] > 0, own["scorings"]) for own in ranks] == [(2, True, 3), (1, False, 0)]
    alone = engine.evaluate(data, tmp_path / "run" / "last.safetensors", score=counting_rank.SCORE).metrics
    assert 0 < alone["AP"] < 1
    for own, name in itertools.product(ranks, ("AP", "AP50", "AP75")):
        assert own[name] == pytest.approx(alone[name], abs=1e-6)


def test_coco_from_scratch_gets_the_published_recipe(require):
    from tests.peers.frameworks import peer

    recipe, steps = recipe_for("yolox-s", 118_272, ranks=8), 1848
    assert (recipe.epochs, recipe.batch, recipe.accumulate, recipe.optimizer, recipe.mixup, recipe.scale) == (
        300,
        64,
        1,
        "sgd",
        1,
        (0.1, 2),
    )
    theirs = peer(require, "yolox.utils").LRScheduler(
        "yoloxwarmcos", 0.01, steps, 300, warmup_epochs=5, no_aug_epochs=15, min_lr_ratio=0.05
    )
    for step in 1, 5000, 9240, 200_000, 530_000:
        assert recipe.learning_rate(step / steps) == pytest.approx(theirs.update_lr(step))
    assert recipe.ema_decay(2000) == pytest.approx(0.9998 * (1 - 1 / torch.e))
    for model, sides in (
        ("yolox-s", range(480, 801, 32)),
        ("yolox-nano", range(320, 641, 32)),
        ("yolov1-r18", range(192, 641, 32)),
    ):
        requests = recipe_for(model, 118_272).requests(0, 118_272, 0, 1)
        assert {request.size for request in requests} == {(side, side) for side in sides}


def test_ranks_and_parts_share_out_the_same_samples():
    def samples(recipe, ranks):
        requests = itertools.chain(*(recipe.requests(1, 21, rank, ranks) for rank in range(ranks)))
        return sorted(pair for request in requests for pair in zip(request.places, request.images, strict=True))

    alone = samples(recipe_for("yolox-s", 21), 1)
    assert samples(recipe_for("yolox-s", 21, ranks=2, accumulate=2), 2) == alone
    assert (len(alone), {image for _, image in alone}) == (24, set(range(21)))


def test_a_known_class_keeps_its_predictor(nano):
    adapt(nano, target := models.build("yolox-nano", class_names=["yeti", "Dog"]))
    old, new = (model.head.levels[1] for model in (nano, target))
    assert_identical((new.cls.weight[1], new.obj.weight), (old.cls.weight[16], old.obj.weight))
    assert float(new.cls.bias[0].detach().sigmoid()) == pytest.approx(0.01)


@pytest.mark.parametrize("model", ["yolox-nano", "yolov1-r18"])
def test_assign_lists_the_objects_that_get_nothing(tmp_path, model):
    shapes.voc(tmp_path / "data", [[(0, 10, 10, 50, 50), (1, 10, 10, 50, 50), (1, 70, 2, 78, 9)]])
    detector = models.build(model, class_names=shapes.NAMES)
    for level in detector.head.levels:
        level.cls.bias.data[0] += 3  # the cat wins every contest
    first, twin, small = engine.assign(tmp_path / "data", detector, size=[64, 80], out=tmp_path / "out")
    assert (first.positives, twin.positives, twin.name, twin.size) == (first.k, 0, "dog", 40)
    assert (first.candidates, small.positives) == (22 if "nano" in model else 1, 1)
    assert len(list(tmp_path.glob("out/pictures/*.jpg"))) == 1
