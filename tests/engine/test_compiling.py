"""`train --compile`. Inductor takes minutes, so here the graphs that it would get are run as they are."""

import contextlib
import copy
import functools

import pytest
import torch
from functorch.compile import make_boxed_func
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch._dynamo.backends.common import aot_autograd

from fastdet import engine, models
from fastdet.data.batches import Batch
from fastdet.engine import compiling
from fastdet.engine.learner import Learner
from fastdet.losses.yolox import yolox_loss
from fastdet.models.blocks import Style
from fastdet.models.catalogue import CATALOGUE
from fastdet.models.heads import DecoupledHead
from fastdet.models.yolox import Yolox
from tests.engine.steps import batch_of, recipe_for

CPU = torch.device("cpu")


class SmallBackbone(nn.Sequential):
    def parts(self):
        return list(self)

    def forward(self, images):
        return [super().forward(images)]


def small_yolox(classes):
    head = DecoupledHead([8], 8, classes, Style(), stems=False, objectness_with_classes=False)
    for level in head.levels:
        level.cls_tower = level.reg_tower = nn.Identity()
    return Yolox(SmallBackbone(Style().spatial(3, 8, 2), Style().spatial(8, 8, 4)), nn.Identity(), head, (8,))


@pytest.fixture
def small(monkeypatch):
    monkeypatch.setitem(CATALOGUE, "small", CATALOGUE["yolox-s"]._replace(make=small_yolox))
    return "small"


@pytest.fixture
def graphs(monkeypatch):
    seen = []
    monkeypatch.setattr("torch._inductor.compile", lambda graph, *_: seen.append(graph) or graph)
    yield seen
    torch.compiler.reset()


def overwriting(graph, inputs, options):
    """As CUDA graphs do, each forward pass spoils all that the passes before it gave."""
    given_out = []

    def compiler(is_forward):
        def compile_pass(module, _):
            def run(*arguments):
                while is_forward and given_out:
                    given_out.pop().fill_(255)  # NaN, in any float
                results = module(*arguments)
                borrowed = {own.untyped_storage().data_ptr() for own in arguments if torch.is_tensor(own)}
                storages = (own.untyped_storage() for own in results if torch.is_tensor(own))
                given_out.extend(storage for storage in storages if storage.data_ptr() not in borrowed)
                return results

            return make_boxed_func(run)

        return compile_pass

    return aot_autograd(fw_compiler=compiler(True), bw_compiler=compiler(False))(graph, inputs)


@given(st.integers(0, 3000))
def test_padding_keeps_the_boxes_and_has_few_sizes(count):
    batch = Batch(torch.empty(0), torch.rand(2, count, 4), torch.ones(2, count, dtype=torch.int64))
    _, boxes, labels, _ = compiling.with_padded_boxes(batch)
    assert labels.shape[1] == next(size for size in (32, 64, 128, 256, 512, 1024, 2048, 4096) if size >= count)
    assert torch.equal(boxes[labels >= 0], batch.boxes.flatten(0, 1))


@pytest.mark.parametrize("options", [{"precision": "float32", "freeze": 1}, {"precision": "float16", "clip": 1}])
def test_compiled_steps_learn_the_same_though_each_replay_overwrites_the_last(small, monkeypatch, options):
    monkeypatch.setattr("torch._inductor.compile", overwriting)
    torch.manual_seed(0)
    detector, recipe = models.build(small, 3), recipe_for(small, ema=0.9, **options)
    plain, compiled = (Learner(copy.deepcopy(detector), recipe, CPU, compile=flag) for flag in (False, True))
    for learner in plain, compiled:
        learner.scaler = torch.GradScaler("cpu", 8.0, enabled=learner.scaler.is_enabled())  # so that none is skipped
    steps = [[batch_of(count) for count in counts] for counts in ([3, 0, 40], [1], [70, 2])]
    losses = [
        [learner.step(parts, 0.01 / number, number) for number, parts in enumerate(steps, 1)]
        for learner in (plain, compiled)
    ]
    compiled.close()
    tolerance = 1e-4 if options["precision"] == "float32" else 1e-2
    torch.testing.assert_close(*losses, rtol=tolerance, atol=tolerance)
    torch.testing.assert_close(plain.state(), compiled.state(), rtol=tolerance, atol=tolerance)
    assert not torch.equal(detector.head.levels[0].obj.bias, compiled.detector.head.levels[0].obj.bias)


def test_a_run_makes_a_graph_for_each_size_and_phase_and_leaves_none(
    tmp_path, data, small, graphs, fetched, monkeypatch
):
    monkeypatch.setattr("fastdet.engine.recipe.STEPS_A_SIZE", 1)
    options = {"epochs": 3, "final_epochs": 1, "batch": 2, "size": 64, "multi_scale": [1, 1.5], "precision": "float32"}
    plain, compiled = (
        engine.train(data, model=small, out=tmp_path / str(flag), compile=flag, device="cpu", **options)
        for flag in (False, True)
    )
    recipe = recipe_for(small, **options)
    kinds = {
        (request.size, recipe.is_final(epoch)) for epoch in range(3) for request in recipe.requests(epoch, 4, 0, 1)
    }
    assert len(graphs) == len(kinds) > 2
    for ours, theirs in zip(compiled.history, plain.history, strict=True):
        assert ours | {"seconds": 0} == pytest.approx(theirs | {"seconds": 0}, rel=1e-3)
    assert (tmp_path / "True" / "config.yaml").read_text() == (tmp_path / "False" / "config.yaml").read_text()
    assert not torch._dynamo.eval_frame._debug_get_cache_entry_list(compiling._loss)


def test_torchs_own_limit_on_graphs_does_not_apply(small, graphs):
    loss = compiling.CompiledLoss(models.build(small, 3), CPU)
    with torch._dynamo.config.patch(recompile_limit=1, accumulated_recompile_limit=1):
        for size in 32, 64:
            loss(batch_of(2, size))
        assert (len(graphs), torch._dynamo.config.recompile_limit) == (2, 1)


def test_a_graph_break_is_an_error_with_its_cure(small, graphs, monkeypatch):
    monkeypatch.setattr(Yolox, "loss", lambda *_: torch._dynamo.graph_break())
    with pytest.raises(ValueError, match=r"cannot compile small here; .* without --compile"):
        compiling.CompiledLoss(models.build(small, 3), CPU)(batch_of(2))


def test_two_stages_are_refused_before_anything_is_written(tmp_path, data):
    with pytest.raises(ValueError, match=r"faster-rcnn has two stages.* without --compile"):
        engine.train(data, model="faster-rcnn", out=tmp_path, compile=True)
    assert not any(tmp_path.iterdir())


def test_ranks_accumulate_and_their_collectives_are_seen(small, graphs, tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    monkeypatch.setattr("fastdet.models.yolox.yolox_loss", functools.partial(yolox_loss, average_over_ranks=True))
    detector, parts, states = models.build(small, 3), [batch_of(count) for count in (3, 40, 1)], []

    def step():
        with contextlib.closing(Learner(copy.deepcopy(detector), recipe_for(small), CPU, compile=True)) as learner:
            learner.step(parts, 0.01, 1)
            states.append(learner.state())

    step()
    torch.distributed.init_process_group("gloo", (tmp_path / "store").as_uri(), rank=0, world_size=1)
    try:
        step()
    finally:
        torch.distributed.destroy_process_group()
    torch.testing.assert_close(*states)
    assert list(map(compiling.has_collective, graphs)) == [False, True]
