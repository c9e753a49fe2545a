"""What only a real GPU can show of predicting."""

import functools
from pathlib import Path

import numpy as np
import pytest
import torch

from fastdet import engine, models
from fastdet.data.sources import File, Frame
from fastdet.engine.transfers import CudaTransfers, Transfers

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
CYCLES = 200_000_000  # about a tenth of a second


def frames(count):
    images = np.random.default_rng(0).integers(256, size=(count, 96, 128, 3), dtype=np.uint8)
    return [functools.partial(Frame, File(Path(str(number)), ""), image) for number, image in enumerate(images)]


def predictor_of(name, device="cuda", **options):
    detector = models.build(name, 3, **{} if "yolo" in name else {"backbone": "resnet18"})
    return engine.Predictor(detector, device=device, size=128, score=0, max_detections=20, batch=2, **options)


def found_by(predictor):
    return [
        (found.boxes, found.scores, found.labels, [mask.array() for mask in found.masks or ()])
        for _, found in predictor.detect(frames(7))
    ]


@pytest.mark.parametrize("device", ["cuda:0", "cuda:1"])
@pytest.mark.parametrize("name", ["retinanet", "mask-rcnn"])
def test_overlapping_changes_no_result(name, device):
    if torch.device(device).index >= torch.cuda.device_count():
        pytest.skip("needs two GPUs")
    predictor = predictor_of(name, device)
    overlapped = found_by(predictor)
    assert torch.cuda.current_device() == 0
    assert all(len(boxes) and not boxes.is_pinned() for boxes, *_ in overlapped)
    predictor._transfers = Transfers(torch.device(device))
    torch.testing.assert_close(overlapped, found_by(predictor))


@pytest.mark.parametrize("slow", ["upload", "work"])
def test_each_batch_keeps_its_bytes_however_late_the_device_is(slow):
    transfers = CudaTransfers(torch.device("cuda"))

    def work(batch):
        torch.cuda._sleep(CYCLES * (slow == "work"))
        return [batch.amin(), batch.amax()]

    def launch(value):
        with torch.cuda.stream(transfers._upload_stream):
            torch.cuda._sleep(CYCLES * (slow == "upload"))
        return transfers.launch(work, transfers.host_buffer(1 << 20).fill_(value))

    with torch.cuda.stream(torch.cuda.Stream()):
        for first in 0, 10:  # the second time, the allocators have blocks to reuse
            launched = [launch(first + number) for number in range(4)]
            assert [list(map(int, awaited())) for awaited in launched] == [[first + number] * 2 for number in range(4)]


@pytest.mark.parametrize("precision", ["float32", "float16"])
def test_launching_a_batch_never_waits(precision):
    predictor = predictor_of("yolox-nano", precision=precision)
    found_by(predictor)  # loading kernels and pinning memory may wait
    torch.cuda._sleep(10 * CYCLES)
    (busy := torch.cuda.Event()).record()
    next(predictor._launches(read() for read in frames(2)))
    assert not busy.query()
    torch.cuda.synchronize()


@pytest.mark.parametrize("precision", ["float32", "bfloat16", "float16"])
def test_nano_keeps_its_ap(real_data, nano_weights, precision):
    if precision == "bfloat16" and not torch.cuda.is_bf16_supported(including_emulation=False):
        pytest.skip("this GPU has no bfloat16")
    evaluation = engine.evaluate(real_data("coco_photos"), nano_weights, device="cuda", precision=precision)
    assert evaluation.metrics["AP"] == pytest.approx(0.292, abs=0.015 if precision == "bfloat16" else 0.005)


@pytest.mark.parametrize("name", ["yolox-nano", "yolov1-r18", "fcos", "vfnet", "grid-rcnn", "htc"])
def test_each_kind_of_model_runs_in_float16(name):
    _, found = next(predictor_of(name, precision="float16").detect(frames(1), clip=False))
    assert len(found.boxes)
    assert found.boxes.dtype == torch.float32
    assert found.boxes.isfinite().all()
