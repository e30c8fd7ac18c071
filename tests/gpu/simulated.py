"""A CUDA device for machines that have none.

Its tensors are plain tensors on "cuda:0" whose memory is the host's, and each operation on them runs torch's CPU
kernel. Unlike fake tensors they hold values, so code that reads them runs too, as calibration and ``quantize`` do.
The device raises as CUDA does for mixed devices, for a CPU generator, and for an operation with no deterministic form.
It notes where the host would wait, and which streams were used. It says nothing of CUDA's own kernels.
"""

import _thread
import contextlib
import ctypes
import functools
import sys
import threading
from dataclasses import dataclass, field
from pathlib import Path
from unittest import mock

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils._python_dispatch import TorchDispatchMode

from fxquant.utils import lowering

CUDA, CPU = torch.device("cuda", 0), torch.device("cpu")
_HAS_PRIMARY_CONTEXT = 4  # Its place among the virtual methods in ATen/detail/AcceleratorHooksInterface.h.
_COMPOSITE = torch._C.DispatchKey.CompositeImplicitAutograd
_INDEXING = {"index", "index_put", "index_put_", "_index_put_impl_"}
# The host needs their result, or its size.
_WAITING = {"_local_scalar_dense", "equal", "nonzero", "masked_select", "bincount", "_unique2", "_linalg_check_errors"}
# From the documentation of torch.use_deterministic_algorithms: what raises on CUDA in any recent release.
_NOT_DETERMINISTIC = {
    *("histc", "kthvalue", "put", "put_", "nll_loss2d_forward", "max_unpool2d", "max_unpool3d"),
    *(f"reflection_pad{rank}d_backward" for rank in (1, 2, 3)),
    *(f"upsample_{mode}_backward" for mode in ("linear1d", "bicubic2d", "trilinear3d")),
    *(
        f"{name}{rank}d_backward"
        for name in ("_adaptive_avg_pool", "adaptive_max_pool", "fractional_max_pool", "grid_sampler_")
        for rank in (2, 3)
    ),
    "avg_pool3d_backward",
}


def _has_no_deterministic_form(name, args, kwargs):
    if name == "bincount":
        return len(args) > 1 and args[1] is not None
    if name in ("median", "nanmedian"):
        return len(args) > 1
    if name in ("scatter_reduce", "scatter_reduce_", "index_reduce", "index_reduce_"):
        return args[4] == "prod" or name.startswith("index")
    return name in _NOT_DETERMINISTIC


@dataclass
class Activity:
    """What the device has been asked to do. Each wait names the operation and the line that called it."""

    waits: list[str] = field(default_factory=list)
    streams: set[object] = field(default_factory=set)
    threads: set[int] = field(default_factory=set)


class _Current(threading.local):
    """As in CUDA, a new thread starts with the default stream."""

    stream = "default"


_current = _Current()


@functools.cache
def _is_composite(function):
    return torch._C._dispatch_has_kernel_for_dispatch_key(function.name(), _COMPOSITE)


def _map(function, value):
    """Apply ``function`` to each tensor in the arguments or results of an operation. pytree takes twice as long."""
    if isinstance(value, torch.Tensor):
        return function(value)
    return type(value)([_map(function, each) for each in value]) if isinstance(value, tuple | list) else value


def _device_storage(host):
    storage = torch._C._construct_storage_from_data_pointer(host.data_ptr(), CUDA, host.nbytes())
    storage.host = host
    return storage


def _on_device(x):
    layout = {"size": x.shape, "stride": x.stride(), "storage_offset": x.storage_offset(), "dtype": x.dtype}
    return torch._C._construct_CUDA_Tensor_From_Storage_And_Metadata(layout, _device_storage(x.untyped_storage()))


def _on_host(x):
    if not x.is_cuda:
        return x
    empty = torch.empty(0, dtype=x.dtype, device=CPU)
    return empty.set_(x.untyped_storage().host, x.storage_offset(), x.shape, x.stride())


def _caller():
    frame = sys._getframe()
    while frame.f_back and frame.f_globals.get("__name__", "").startswith(("torch", __name__)):
        frame = frame.f_back
    return f"{frame.f_globals.get('__name__')}.{frame.f_code.co_name}:{frame.f_lineno}"


class _Device(TorchDispatchMode):
    def __init__(self, activity):
        super().__init__()
        self.activity = activity

    @classmethod
    def _should_skip_dynamo(cls):
        return False

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        kwargs, name, tensors = kwargs or {}, function.overloadpacket.__name__, []
        _map(tensors.append, [*args, *kwargs.values()])
        there, target = [each for each in tensors if each.is_cuda], kwargs.get("device")
        if types or not (there or (target and target.type == "cuda")):
            return function(*args, **kwargs)
        if _is_composite(function):  # Autograd would have taken it apart, but is off in inference mode.
            with self:
                return function._op_dk(_COMPOSITE, *args, **kwargs)
        if function.is_view or torch.Tag.inplace_view in function.tags:
            return function(*args, **kwargs)
        if torch._C._current_graph_task_id() < 0:  # A backward pass takes its streams from the forward pass.
            self.activity.streams.add(_current.stream)
            self.activity.threads.add(threading.get_ident())
        self._check(function, name, args, kwargs, tensors)
        stays = target is None or target.type == "cuda"
        hosts = {id(each): _on_host(each) for each in tensors}
        given = {id(hosts[id(each)]): each for each in tensors}
        args, values = _map(lambda x: hosts[id(x)], [args, list(kwargs.values())])
        kwargs = dict(zip(kwargs, values, strict=True))
        if name in ("mm", "bmm") and len(args) == 3:  # Only CUDA has the form that takes the result's type.
            function, args = function.overloadpacket, [each.to(args[2]) for each in args[:2]]
        with torch._C._DisableAutocast(), torch._C.DisableTorchFunction():
            result = function(*args, **(kwargs | {"device": CPU} if target and stays else kwargs))
        return _map(lambda x: given[id(x)] if id(x) in given else _on_device(x) if stays else x, result)

    def _check(self, function, name, args, kwargs, tensors):
        waits, here = name in _WAITING, [each for each in tensors if not each.is_cuda]
        if name == "_to_copy":
            waits = kwargs.get("device", args[0].device).type != args[0].device.type and not kwargs.get("non_blocking")
        elif name == "copy_":
            waits = bool(here) and not (len(args) > 2 and args[2])
        elif name in _INDEXING and args[0].is_cuda:
            indices = [each for each in args[1] if each is not None]
            waits = any(not each.is_cuda or each.dtype == torch.bool for each in indices)
            if len(args) > 2 and not args[2].is_cuda and args[2].numel() > 1:
                raise RuntimeError(f"{function} got values on the CPU for a tensor on cuda:0.")
        elif not name.endswith("_like") and not name.startswith("new_"):
            written = function._schema.is_mutable and torch.is_tensor(args[0]) and not args[0].is_cuda
            scalars_fit = torch.Tag.pointwise in function.tags or name.startswith(("masked_fill", "fill", "_foreach"))
            # Of the pointwise operations, those with three operands take no CPU scalars.
            scalars_fit = scalars_fit and not name.startswith(("clamp", "addcdiv"))
            if written or any(each.dim() or not scalars_fit for each in here):
                raise RuntimeError(f"Expected all tensors to be on the same device, but {function} got cuda:0 and cpu.")
        if kwargs.get("generator") is not None:
            raise RuntimeError(f"Expected a 'cuda' device type for the generator of {function}.")
        strict = torch.are_deterministic_algorithms_enabled()
        strict = strict and not torch.is_deterministic_algorithms_warn_only_enabled()
        if strict and _has_no_deterministic_form(name, args, kwargs):
            raise RuntimeError(f"{function} does not have a deterministic implementation.")
        if waits:
            self.activity.waits.append(f"{name} in {_caller()}")


@contextlib.contextmanager
def _with_a_context():
    """Autograd asks the driver whether the device has a context, through a C++ object that Python cannot patch."""
    hooks = ctypes.CDLL(str(Path(torch.__file__).parent / "lib/libtorch_cpu.so"))._ZN2at6detail12getCUDAHooksEv
    hooks.restype = ctypes.POINTER(ctypes.c_void_p)
    own, answer = hooks(), ctypes.CFUNCTYPE(ctypes.c_bool)(lambda: True)
    original = own[0]
    table = (ctypes.c_void_p * 128).from_buffer_copy(ctypes.string_at(original - 16, 128 * 8))
    table[2 + _HAS_PRIMARY_CONTEXT] = ctypes.cast(answer, ctypes.c_void_p)
    own[0] = ctypes.addressof(table) + 16
    try:
        yield
    finally:
        own[0] = original


@contextlib.contextmanager
def simulated_cuda():
    """Make "cuda" a device in this thread and in those that it starts, and yield its ``Activity``."""
    activity, start, bootstrap = Activity(), _thread.start_new_thread, threading.Thread._bootstrap_inner
    clone, show = torch.UntypedStorage.clone, torch.Tensor.__repr__

    def with_device(function):
        def run(*args):
            with _Device(activity):
                function(*args)

        return run

    def backward_here(*args, run=torch.autograd._engine_run_backward, **kwargs):
        """Autograd has no thread for this device if an earlier test ran first. Leaving inference mode asks for one."""
        with torch.autograd.set_multithreading_enabled(False):
            return run(*args, **kwargs)

    replacements = {
        "torch.autograd._engine_run_backward": backward_here,
        "torch.cuda._lazy_init": lambda: None,
        "torch.cuda.get_rng_state": lambda device: torch.get_rng_state(),
        "torch.cuda.set_rng_state": lambda state, device: torch.set_rng_state(state),
        "torch.cuda.current_stream": lambda device=None: _current.stream,
        "torch.cuda.default_stream": lambda device=None: _Current.stream,
        "torch.cuda.set_stream": lambda stream: setattr(_current, "stream", stream),
        "torch.cuda.is_initialized": lambda: True,
        "torch.cuda.device_count": lambda: 1,
        "torch.cuda.current_device": lambda: 0,
        "torch.cuda.set_device": lambda device: None,
        "torch.Tensor.__repr__": lambda own, **_: show(own.cpu() if own.is_cuda else own),
        "torch.cuda.is_bf16_supported": lambda including_emulation=True: True,
        "torch.cuda.amp.common.amp_definitely_not_available": lambda: False,
        "torch.UntypedStorage.clone": lambda own: _device_storage(clone(own.host)) if own.is_cuda else clone(own),
        "threading.Thread._bootstrap_inner": with_device(bootstrap),
        "_thread.start_new_thread": lambda function, args: start(with_device(function), args),
    }
    torch._C._ensureCUDADeviceGuardSet()
    with contextlib.ExitStack() as stack:
        for name, replacement in replacements.items():
            stack.enter_context(mock.patch(name, replacement))
        stack.enter_context(mock.patch.object(lowering, "kernel_mode", "eager"))
        stack.callback(torch._C._set_cudnn_enabled, torch.backends.cudnn.enabled)
        torch._C._set_cudnn_enabled(False)
        stack.callback(setattr, _current, "stream", _current.stream)
        stack.enter_context(sdpa_kernel(SDPBackend.MATH))
        stack.callback(torch._C._set_only_lift_cpu_tensors, torch._C._only_lift_cpu_tensors())
        torch._C._set_only_lift_cpu_tensors(True)  # Else torch.tensor would allocate by itself.
        stack.enter_context(_with_a_context())
        stack.enter_context(_Device(activity))
        yield activity
