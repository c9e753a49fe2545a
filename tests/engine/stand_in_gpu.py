"""Streams, events and caching allocators by CUDA's and torch's rules, on the CPU. Work runs late, as on a GPU.

Nothing queued runs until the host waits for it, and then only what that wait depends on. With `uploads_race`, side
streams run at once instead. Between them, the two orders show a missing wait, and memory that is reused too soon.
"""

import contextlib
import math
import weakref

import numpy as np
import torch
from torch.overrides import TorchFunctionMode

POISON = 0x5A


class Event:
    def __init__(self, stream):
        self.stream, self.position = stream, len(stream.tasks)

    def query(self):
        return self.stream.done >= self.position

    def complete(self):
        while not self.query():
            self.stream.tasks[self.stream.done]()
            self.stream.tasks[self.stream.done] = None
            self.stream.done += 1

    def synchronize(self):
        self.stream.gpu.log.append("wait")
        self.complete()


class Stream:
    def __init__(self, gpu, device, races=False):
        self.gpu, self.device, self.races, self.tasks, self.done = gpu, device, races, [], 0

    def enqueue(self, task):
        self.tasks.append(task)
        if self.races:
            self.record_event().complete()

    def record_event(self):
        return Event(self)

    def wait_stream(self, other):
        self.enqueue(other.record_event().complete)


class Block:
    """Memory of a stream's pool, or pinned if `stream` is None. It is free once its tensors die and its events pass."""

    def __init__(self, size, stream):
        self.memory, self.stream = np.full(size, POISON, np.uint8), stream
        self.is_held, self.other_streams, self.events = False, set(), []

    def release(self):
        self.is_held, self.events = False, [stream.record_event() for stream in self.other_streams]
        self.other_streams = set()

    def is_free(self):
        return not self.is_held and all(event.query() for event in self.events)


class StandInGpu(TorchFunctionMode):
    """Two devices, of which 0 is current. Tensors on them are CPU tensors in its blocks."""

    def __init__(self, monkeypatch, *, uploads_race):
        super().__init__()
        self.blocks, self.log, self.index = {}, [], 0
        self.streams = [Stream(self, torch.device("cuda", index)) for index in range(2)]
        monkeypatch.setattr(torch.cuda, "Stream", lambda device: Stream(self, device, uploads_race))
        monkeypatch.setattr(torch.cuda, "current_stream", lambda: self.streams[self.index])
        monkeypatch.setattr(torch.cuda, "device", self.using_device)
        monkeypatch.setattr(torch.cuda, "stream", self.using_stream)
        monkeypatch.setattr(torch.Tensor, "record_stream", lambda *arguments: self.record_stream(*arguments))

    @contextlib.contextmanager
    def using_device(self, device):
        before, self.index = self.index, device.index
        yield
        self.index = before

    @contextlib.contextmanager
    def using_stream(self, stream):
        with self.using_device(stream.device):
            before, self.streams[self.index] = self.streams[self.index], stream
            yield
            self.streams[self.index] = before

    def allocate(self, shape, dtype, stream):
        size = max(math.prod(shape) * dtype.itemsize, 8)
        fitting = (block for block in self.blocks.values() if block.stream is stream and len(block.memory) == size)
        block = next(filter(Block.is_free, fitting), None) or Block(size, stream)
        self.blocks[block.memory.ctypes.data], block.is_held = block, True
        weakref.finalize(lease := block.memory[:], block.release)
        return torch.empty(0, dtype=dtype).set_(torch.from_numpy(lease).untyped_storage(), 0, shape)

    def block_of(self, tensor):
        return self.blocks[tensor.untyped_storage().data_ptr()]

    def pointer(self, tensor):
        """The same memory, as a kernel has it: this does not keep the block from being freed."""
        storage = torch.from_numpy(self.block_of(tensor).memory).untyped_storage()
        return tensor.new_empty(0).set_(storage, tensor.storage_offset(), tensor.shape, tensor.stride())

    def kernel(self, name, function, *inputs):
        """Queue a function of tensors that gives a list of tensors, whose shapes do not depend on the values."""
        stream, sources = self.streams[self.index], list(map(self.pointer, inputs))
        assert all(self.block_of(tensor).stream.device == stream.device for tensor in inputs), "another is current"
        outputs = [self.allocate(like.shape, like.dtype, stream) for like in function(*sources)]
        targets = list(map(self.pointer, outputs))
        stream.enqueue(lambda: list(map(torch.Tensor.copy_, targets, function(*sources))))
        self.log.append(name)
        return outputs

    def _copy(self, name, target, source, pinned, on_device, non_blocking):
        assert non_blocking
        stream = self.streams[self.block_of(on_device).stream.device.index]
        into, out_of = self.pointer(target), self.pointer(source)
        assert self.block_of(pinned).stream is None
        self.block_of(pinned).other_streams.add(stream)  # as torch's copy tells its pinned allocator
        stream.enqueue(lambda: into.copy_(out_of))
        self.log.append(name)
        return target

    def _is_on_device(self, tensor):
        block = self.blocks.get(tensor.untyped_storage().data_ptr())
        return block is not None and block.stream is not None

    def __torch_function__(self, function, types, arguments=(), options=None):
        options = options or {}
        if function is torch.empty and options.get("pin_memory"):
            return self.allocate(arguments[0], options["dtype"], None)
        if function is torch.Tensor.to and getattr(arguments[-1], "type", None) == "cuda":
            source, device = arguments
            target = self.allocate(source.shape, source.dtype, self.streams[device.index])
            return self._copy("upload", target, source, source, target, **options)
        if function is torch.Tensor.copy_ and options and self._is_on_device(arguments[1]):
            return self._copy("download", *arguments, *arguments, **options)
        if function is torch.cat and self._is_on_device(arguments[0][0]):
            return self.kernel("pack", lambda *parts: [torch.concatenate(parts)], *arguments[0])[0]
        return function(*arguments, **options)

    def record_stream(self, tensor, stream):
        self.block_of(tensor).other_streams.add(stream)
