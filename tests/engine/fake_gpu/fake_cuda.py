"""Two fake H100s, on which the engine's CUDA branches run. Only `cuda:1` may be used.

Its tensors are meta tensors that say they are on that GPU. (FakeTensorMode cannot index CUDA tensors in a CPU
build of PyTorch.) They have no values, so any read on the host raises, as does any shape that depends on one.
"""

import gc
import threading
import weakref
from collections import Counter
from contextlib import ExitStack, contextmanager, nullcontext
from functools import cache
from operator import itemgetter
from types import SimpleNamespace
from unittest.mock import patch

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from benchmarks.gpu.strict import CaptureError, refuse_host_work
from transom.engine import build
from transom.kernels.triton import router
from transom.kernels.triton.backend import TritonKernels
from transom.kernels.triton.tuning import Card

GPU, META = torch.device("cuda", 1), torch.device("meta")
GIB = 2**30
H100_BYTES = 81559 << 20
# Assumed, for what lies outside PyTorch's allocator.
CONTEXT_BYTES, GRAPH_BYTES = 600 << 20, 4 << 20
_remakes = {}


class WrongDevice(AssertionError):
    pass


class Pool:
    """Like a caching allocator, it keeps its peak. It does not fragment."""

    def __init__(self):
        self.live = self.reserved = self.graphs = 0


class FakeCuda(ExitStack):
    """`counts` has the launches that the host has made, and the bytes handed to each process group."""

    def __init__(self, total=H100_BYTES, neighbours=0):
        super().__init__()
        self.total, self.neighbours = total, neighbours
        self.counts, self.launch_hook = Counter(), None
        self.peak_live = self.peak_reserved = 0
        self.capture = None
        self._eager, self._pools = Pool(), []
        self._storages, self._pinned = weakref.WeakSet(), set()
        self._thread = threading.local()

    @property
    def live(self):
        """Graphs' pools count whole."""
        return self._eager.live + sum(pool.reserved for pool in self._pools)

    @property
    def reserved(self):
        return sum(pool.reserved for pool in [self._eager, *self._pools])

    @property
    def free(self):
        graphs = sum(pool.graphs for pool in self._pools)
        return self.total - self.neighbours - CONTEXT_BYTES - graphs * GRAPH_BYTES - self.reserved

    @contextmanager
    def counting(self):
        """Yields what is counted meanwhile. Its `bytes` is the rise of the live bytes at their peak."""
        self.counts, before = Counter(), self.live
        self.peak_live = before
        yield self.counts
        self.counts["bytes"] = self.peak_live - before

    def __enter__(self):
        card = SimpleNamespace(major=9, minor=0, multi_processor_count=132, name="NVIDIA H100")
        runtime = SimpleNamespace(
            cudaHostRegister=lambda address, *_: self._pinned.add(address),
            cudaHostUnregister=self._pinned.discard,
        )
        event = SimpleNamespace(record=lambda: None, synchronize=lambda: None)
        stubs = {
            "is_available": lambda: True,
            "device_count": lambda: 2,
            "set_device": lambda device: setattr(self._thread, "index", torch.device(device).index),
            "current_device": self._current_device,
            "get_device_capability": self._on_gpu(lambda: (9, 0)),
            "get_device_name": self._on_gpu(lambda: card.name),
            "get_device_properties": self._on_gpu(lambda: card),
            "synchronize": self._on_gpu(lambda: None),
            "mem_get_info": self._on_gpu(lambda: (self.free, self.total)),
            "memory_reserved": self._on_gpu(lambda: self.reserved),
            "max_memory_reserved": self._on_gpu(lambda: self.peak_reserved),
            "reset_peak_memory_stats": self._on_gpu(lambda: setattr(self, "peak_reserved", self.reserved)),
            "empty_cache": self._empty_cache,
            "cudart": lambda: runtime,
            "check_error": lambda _: None,
            "Event": lambda **_: event,
            "Stream": self._on_gpu(object),
            "stream": lambda _: nullcontext(),
            "graph_pool_handle": Pool,
            "CUDAGraph": lambda: _Graph(self),
            "graph": self._capturing,
        }
        self.enter_context(patch.multiple(torch.cuda, **stubs))
        self.enter_context(patch.object(TritonKernels, "launch", self._launch))
        self.enter_context(patch.object(build, "select_kernels", lambda *_: TritonKernels(Card.current())))
        self.enter_context(patch.object(build, "bind_to_gpu", lambda _: None))
        # These two read values, once, at start-up.
        self.enter_context(patch.object(build, "check_kernels", lambda *_: None))
        self.enter_context(patch.object(router, "bfloat16_terms", lambda w: torch.cat([w.bfloat16()] * 3)))
        self.enter_context(_Disguise(self))
        self.enter_context(_Watch(self))
        return self

    def require(self, device):
        index = device if isinstance(device, int) else torch.device(device or "cuda").index
        if (index := self._current_device() if index is None else index) != GPU.index:
            raise WrongDevice(f"cuda:{index} was used")

    def allocate(self, storage):
        if storage in self._storages:
            return
        self._storages.add(storage)
        pool, size = self.capture.pool if self.capture else self._eager, -(-storage.nbytes() // 512) * 512
        if pool.live + size - pool.reserved > max(0, self.free):
            raise torch.OutOfMemoryError(f"{size} more bytes do not fit")
        pool.live += size
        pool.reserved = max(pool.reserved, pool.live)
        self.peak_live, self.peak_reserved = (
            max(self.peak_live, self.live),
            max(self.peak_reserved, self.reserved),
        )
        weakref.finalize(storage, lambda: setattr(pool, "live", pool.live - size))

    def count(self, name, amount=1):
        (self.capture.counts if self.capture else self.counts)[name] += amount

    def _current_device(self):
        return getattr(self._thread, "index", 0)

    def _on_gpu(self, function):
        def call(device=None):
            self.require(device)
            return function()

        return call

    def _empty_cache(self):
        self._eager.reserved = self._eager.live
        self._pools = [pool for pool in self._pools if pool.graphs]

    @contextmanager
    def _capturing(self, graph, pool, stream=None, **_):
        assert not gc.isenabled(), "the collector could free another graph during this capture"
        self._empty_cache()
        self._pools += [] if pool in self._pools else [pool]
        graph.pool, graph.stream, self.capture = pool, stream, graph
        pool.graphs += 1
        weakref.finalize(graph, lambda: setattr(pool, "graphs", pool.graphs - 1))
        try:
            yield
        finally:
            self.capture = None

    def _launch(self, kernel, grid, *arguments, **options):
        self.require(None)  # Triton launches on the thread's current device
        with torch._C.DisableTorchFunction():
            for tensor in _tensors(arguments):
                if not tensor.is_meta and tensor.untyped_storage().data_ptr() not in self._pinned:
                    raise WrongDevice(
                        f"{kernel.__name__} was given a tensor in host memory that is not pinned"
                    )
            if self.launch_hook:
                self.launch_hook(kernel, grid, *arguments, **options)
        self.count("launches")


class _Graph:
    def __init__(self, cuda):
        self._cuda, self.counts = cuda, Counter()

    def replay(self):
        self._cuda.counts.update({name: count for name, count in self.counts.items() if name != "launches"})
        self._cuda.counts.update(launches=1, replayed_launches=self.counts["launches"])


class _Disguise(TorchFunctionMode):
    def __init__(self, cuda):
        super().__init__()
        self._cuda = cuda

    def __torch_function__(self, function, types, args=(), kwargs=None):
        name, kwargs = function.__name__, kwargs or {}
        if name == "__get__" and isinstance(args[0], torch.Tensor) and args[0].is_meta:
            if (answer := {"device": GPU, "is_cuda": True}.get(function.__self__.__name__)) is not None:
                return answer
        elif name == "pin_memory":
            return args[0]
        elif name == "to":
            args = [self._translate(argument) for argument in args]
        if "device" in kwargs:
            kwargs = kwargs | {"device": self._translate(kwargs["device"])}
        if name in ("tensor", "as_tensor") and kwargs.get("device") == META:  # unseen by the dispatcher
            return function(*args, **kwargs | {"device": "cpu"}).to(META)
        return function(*args, **kwargs)

    def _translate(self, device):
        if isinstance(device, torch.device | str) and torch.device(device).type == "cuda":
            self._cuda.require(device)
            return META
        return device


class _Watch(TorchDispatchMode):
    def __init__(self, cuda):
        super().__init__()
        self._cuda = cuda

    @classmethod
    def _should_skip_dynamo(cls):
        return False  # or PyTorch imports its compiler, and wraps every call

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        with torch._C.DisableTorchFunction():
            return self._run(operator, args, kwargs or {})

    def _run(self, operator, args, kwargs):
        cuda, name, tensors = (
            self._cuda,
            operator.overloadpacket.__name__,
            _tensors((args, [*kwargs.values()])),
        )
        if _is_composite(operator):
            with self:
                return operator.decompose(*args, **kwargs)
        target = args[0].device if name == "copy_" else kwargs.get("device")
        source = args[1] if name == "copy_" else args[0] if name == "_to_copy" else None
        crosses = source is not None and target not in (None, source.device)
        if cuda.capture:
            refuse_host_work(operator, args)
            if crosses:
                raise CaptureError(f"{name} copies between the host and the device")
        if crosses:
            cuda.count("launches")
            cuda.count("waits", not (args[2] if len(args) > 2 else kwargs.get("non_blocking")))
            if source.is_meta:
                return args[0] if name == "copy_" else torch.zeros(source.shape, dtype=source.dtype)
        elif name == "index" and args[0].is_meta:  # indices may come from the host, at the price of a wait
            cuda.count("waits", not all(tensor.is_meta for tensor in tensors))
        elif len({tensor.device for tensor in tensors if tensor.dim() or tensor.is_meta}) > 1:
            raise WrongDevice(f"{name} was given tensors on both the CPU and the GPU")
        result = _compute(operator, args, kwargs, tensors)
        if operator.namespace == "c10d":
            group = next(a for a in args if isinstance(a, torch.ScriptObject))
            ranks = torch.distributed.get_process_group_ranks(torch.distributed.ProcessGroup.unbox(group))
            cuda.count(range(ranks[0], ranks[-1] + 1, ranks[1] - ranks[0]), tensors[-1].nbytes)
        outputs = [tensor for tensor in _tensors(result) if tensor.is_meta]
        writes = operator._schema.is_mutable or operator.namespace == "c10d"
        if outputs and (writes or not _is_view(outputs[0], tensors)) and not (crosses or "empty" in name):
            cuda.count("launches")
        for tensor in outputs:
            cuda.allocate(tensor.untyped_storage())
        return result


@cache
def _is_composite(operator):
    return torch._C._dispatch_has_kernel_for_dispatch_key(operator.name(), "CompositeImplicitAutograd")


def _tensors(tree):
    if isinstance(tree, list | tuple):
        return [tensor for branch in tree for tensor in _tensors(branch)]
    return [tree] if isinstance(tree, torch.Tensor) else []


def _signature(tree):
    if isinstance(tree, list | tuple):
        return tuple(map(_signature, tree))
    return (tree.shape, tree.stride(), tree.dtype) if isinstance(tree, torch.Tensor) else (type(tree), tree)


def _compute(operator, args, kwargs, tensors):
    """Most meta kernels are slow Python, so what each gave for these shapes is remembered."""
    if operator.is_view or operator.namespace != "aten" or not any(tensor.is_meta for tensor in tensors):
        return operator(*args, **kwargs)
    key = operator, _signature((args, [*kwargs.items()]))
    if remake := _remakes.get(key):
        return remake(tensors)
    result = operator(*args, **kwargs)
    if isinstance(result, torch.Tensor) and result.is_meta:
        shape, strides, dtype = _signature(result)
        if place := [place for place, tensor in enumerate(tensors) if tensor is result]:
            _remakes[key] = itemgetter(place[0])
        elif not _is_view(result, tensors):
            _remakes[key] = lambda _: torch.empty_strided(shape, strides, dtype=dtype, device=META)
    return result


def _is_view(result, tensors):
    return any(result.untyped_storage() is tensor.untyped_storage() for tensor in tensors)
