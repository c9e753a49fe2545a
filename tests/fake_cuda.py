"""CUDA tensors with shapes, dtypes and devices but no values, and a watch on what would go wrong on a real GPU."""

import collections
import contextlib
import graphlib
import traceback
from pathlib import Path
from unittest import mock

import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import fastdet

aten = torch.ops.aten
PACKAGE = str(Path(fastdet.__file__).parent)
INDEXING = aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_


class MixedDevicesError(Exception):
    pass


def _caller():
    """The innermost function of fastdet's, past the ops' wrappers."""
    for frame, _ in traceback.walk_stack(None):
        code = frame.f_code
        if code.co_filename.startswith(PACKAGE) and "/ops/" not in code.co_filename and code.co_name[0] != "<":
            return f"{Path(code.co_filename).stem}.{code.co_name}"
    return "elsewhere"


class Watch(TorchDispatchMode):
    """Counts each wait for the device as "op in function". Where values decide a size, it answers `rows`."""

    def __init__(self):
        super().__init__()
        self.rows, self.waits = 5, collections.Counter()
        self.calls = []  # each op, its caller, and the shapes and dtypes of its inputs and of its results

    def wait(self, what):
        self.waits[f"{what} in {_caller()}"] += 1

    def __torch_dispatch__(self, op, types, arguments=(), options=None):
        options, packet = options or {}, op.overloadpacket
        if op.namespace == "prim":
            return op(*arguments, **options)
        inputs = _tensors((arguments, options))
        on_gpu = [tensor for tensor in inputs if tensor.is_cuda]
        if packet in (aten._to_copy, aten.copy_):
            result = op(*arguments, **options)
            source = arguments[packet is aten.copy_]
            is_asynchronous = options.get("non_blocking") or arguments[2:] == (True,)
            if source.is_cuda and not result.is_cuda:
                self.wait("download")
            elif result.is_cuda and not source.is_cuda and not is_asynchronous:
                self.wait("upload")
        elif on_gpu and any(tensor.dim() and not tensor.is_cuda for tensor in inputs):
            raise MixedDevicesError(f"{op} in {_caller()}")  # stricter than torch, which uploads indices in silence
        elif on_gpu and torch.Tag.data_dependent_output in op.tags:
            self.wait("item")
            return 1
        elif on_gpu and packet in (aten.nonzero, torch.ops.fastdet.nms):
            self.wait(packet.__name__)
            shape = (self.rows, on_gpu[0].dim()) if packet is aten.nonzero else (self.rows,)
            return on_gpu[0].new_empty(shape, dtype=torch.int64)
        else:
            if packet in INDEXING and any(index.dtype == torch.bool for index in _tensors(arguments[1])):
                self.wait("mask")
            result = op(*arguments, **options)  # any other size that depends on values raises
        self.calls.append((packet.__name__, _caller(), _layouts(on_gpu), _layouts(_tensors(result))))
        return result


def _tensors(tree):
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor)]


def _layouts(tensors):
    return [(tuple(tensor.shape), tensor.dtype) for tensor in tensors]


class _PythonData(TorchFunctionMode):
    """Lists go to and from a device without passing the dispatcher."""

    def __init__(self, watch):
        super().__init__()
        self.watch = watch

    def __torch_function__(self, function, types, arguments=(), options=None):
        result = function(*arguments, **options or {})
        is_factory = function in (torch.tensor, torch.as_tensor, torch.Tensor.new_tensor)
        if is_factory and result.is_cuda and not isinstance(arguments[-1], torch.Tensor):
            self.watch.wait("upload")
        return result


@contextlib.contextmanager
def fake_cuda():
    """Within it, tensors may be made on "cuda", and its autocast works."""
    if not torch.backends.cuda.is_built():
        pytest.skip("fake CUDA tensors need a CUDA build of torch, though no GPU")
    with (
        mock.patch("torch.cuda.amp.common.amp_definitely_not_available", return_value=False),
        mock.patch("torch.cuda.is_bf16_supported", return_value=True),
        mock.patch("fastdet.ops.library.why_no_kernels", return_value=None),  # as in a build with nvcc
        FakeTensorMode(allow_non_fake_inputs=True),
    ):
        yield


@contextlib.contextmanager
def watched():
    with Watch() as watch, _PythonData(watch):
        yield watch


def on_fake_cuda(module):
    """Move what `Module.to` would, which cannot swap a real tensor for a fake one."""
    for part in module.modules():
        for tensors in part._parameters, part._buffers:
            for name, old in tensors.items():
                if old is not None:
                    new = torch.empty_strided(old.shape, old.stride(), dtype=old.dtype, device="cuda")
                    tensors[name] = torch.nn.Parameter(new, old.requires_grad) if tensors is part._parameters else new
    return module


@torch.no_grad()
def backward(loss):
    """Run the graph's nodes in order, and give the gradients by their leaves. Torch's engine asks for a driver."""
    consumers, stack = {loss.grad_fn: set()}, [loss.grad_fn]
    while stack:
        node = stack.pop()
        for producer, _ in node.next_functions:
            if producer is not None:
                stack += [producer] * (producer not in consumers)
                consumers.setdefault(producer, set()).add(node)

    gradients, leaves = {(loss.grad_fn, 0): torch.ones_like(loss)}, {}
    for node in graphlib.TopologicalSorter(consumers).static_order():
        upstream = [gradients.pop((node, slot), None) for slot in range(len(node._input_metadata))]
        if hasattr(node, "variable"):
            leaves[node.variable] = upstream[0]
            continue
        results = getattr(node, "apply", node)(*upstream)
        results = results if isinstance(results, tuple) else (results,)
        if hasattr(node, "apply"):  # a Python function also answers for its arguments that are not tensors
            results = [result for result, needed in zip(results, node.needs_input_grad, strict=False) if needed]
        edges = [edge for edge in node.next_functions if edge[0] is not None or not hasattr(node, "apply")]
        for edge, gradient in zip(edges, results, strict=True):
            if edge[0] is not None and gradient is not None:
                expected = edge[0]._input_metadata[edge[1]]
                gradient = gradient.sum_to_size(expected.shape).to(expected.dtype)
                gradients[edge] = gradients[edge] + gradient if edge in gradients else gradient
    return leaves
