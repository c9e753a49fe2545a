"""Small inputs with known answers, from cases.json."""

import builtins
import inspect
import json
from pathlib import Path

import numpy as np
import pytest
import torch

import fastdet

CASES = [pytest.param(case, id=case["name"]) for case in json.loads(Path(__file__).with_name("cases.json").read_text())]


def argument(name, value, case):
    dtype = torch.int64 if name in ("gt_labels", "idxs") else getattr(torch, case.get("dtype", "float32"))
    if isinstance(value, dict):
        return torch.zeros(value["shape"], dtype=dtype)
    return torch.from_numpy(np.array(value, dtype=np.float64)).to(dtype) if isinstance(value, list) else value


def check(case, op, call):
    names = inspect.signature(op).parameters
    arguments = [argument(name, value, case) for name, value in zip(names, case["args"], strict=False)]
    if "raises" in case:
        kind, text = case["raises"]
        with pytest.raises(getattr(builtins, kind), match=text):
            call(op, *arguments, **case["kwargs"])
        return
    result, expect = call(op, *arguments, **case["kwargs"]), case["expect"]
    fields = (
        [(getattr(result, name), expect[name]) for name in expect] if isinstance(expect, dict) else [(result, expect)]
    )
    for actual, expected in fields:
        expected = torch.from_numpy(np.array(expected, dtype=np.float64))
        torch.testing.assert_close(actual.double(), expected, rtol=0, atol=1e-5, equal_nan=True)


@pytest.mark.parametrize("case", CASES)
def test_kernels(case, backend):
    if case["name"] == "label_out_of_range" and backend.runs_cuda_sources:
        pytest.skip("a device-side assert there, which has its own test")
    check(case, getattr(fastdet, case["op"]), backend)


@pytest.mark.parametrize("case", CASES)
def test_reference(case):
    check(case, getattr(fastdet.reference, case["op"]), lambda op, *arguments, **options: op(*arguments, **options))
