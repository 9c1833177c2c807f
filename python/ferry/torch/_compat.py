"""All of PyTorch's private names that this package uses. `test_compat.py` checks each of them."""

import contextlib
import ctypes
import functools
import inspect
import re
import sys
import traceback
import weakref
from collections.abc import Callable, Iterator
from typing import Any, Final, TypeVar

import torch

OLDEST_VERSION: Final = (2, 6)

if tuple(map(int, re.findall(r"\d+", torch.__version__)[:2])) < OLDEST_VERSION:
    raise ImportError(
        "ferry.torch needs PyTorch {}.{} or later, and this is {}; upgrade it, or use the rest of "
        "ferry, which takes any version's tensors".format(*OLDEST_VERSION, torch.__version__)
    )

_C: Final = torch._C
_Function = TypeVar("_Function", bound=Callable[..., Any])

IncompatibleKeys: Final = torch.nn.modules.module._IncompatibleKeys
without_subclasses: Final = _C.DisableTorchFunctionSubclass
outside_inference_mode: Final = functools.partial(_C._InferenceMode, False)
# Whether `torch.func` has wrapped a tensor, as vmap does. Such a tensor has no storage.
is_transformed: Final = _C._functorch.is_functorch_wrapped_tensor

# Storages and tensors


def storage_id(tensor: torch.Tensor) -> int:
    """A number that tensors have in common if they share a storage, while that is alive."""
    return int(tensor.untyped_storage()._cdata)


def _read_use_count(address: int) -> int:
    # Old builds for the CPU alone lack the call. The count follows the pointer to the vtable.
    return ctypes.c_uint32.from_address(address + ctypes.sizeof(ctypes.c_void_p)).value


_use_count: Final[Callable[[int], int]] = getattr(_C, "_storage_Use_Count", _read_use_count)


def _references(tensor: torch.Tensor) -> int:
    storage = tensor.untyped_storage()
    return _use_count(storage._cdata) + sys.getrefcount(storage)


_OWN_REFERENCES: Final = _references(torch.empty(1, device="cpu"))


def other_users(tensor: torch.Tensor) -> int:
    """How many other tensors, in Python or C++, and variables refer to a tensor's storage."""
    return _references(tensor) - _OWN_REFERENCES


def base_of(tensor: torch.Tensor) -> torch.Tensor | None:
    """The tensor that a view was taken from, and keeps alive."""
    return tensor._base


def cpp_references(tensor: torch.Tensor) -> int:
    """How often C++ code refers to this very tensor, as a view of it or a DLPack capsule does."""
    return int(tensor._use_count()) - 1


# Makes a tensor from a weak reference safe to use, if only C++ was holding it.
revive: Final = torch.Tensor._fix_weakref


def version_of(tensor: torch.Tensor) -> int:
    """Autograd's count of writes. It misses those through `.data`, NumPy and collectives."""
    return int(tensor._version)


def with_class(kind: type, tensor: torch.Tensor, requires_grad: bool) -> torch.Tensor:
    """A new leaf of class `kind` on the memory of `tensor`. No constructor of `kind` runs."""
    return torch.Tensor._make_subclass(kind, tensor, requires_grad)


def without_memory(kind: type, like: torch.Tensor, device: torch.device) -> Any:
    """A tensor of a class with `__torch_dispatch__`, with the shape, strides and type of `like`."""
    return torch.Tensor._make_wrapper_subclass(
        kind, like.shape, strides=like.stride(), dtype=like.dtype, device=device
    )


def is_operator(function: Any) -> bool:
    """Whether this is one of the dispatcher's operators, and no function of Python's interface."""
    return isinstance(function, torch._ops.OpOverload)


def writes_argument(operator: Any) -> bool:
    return bool(operator._schema.is_mutable)


def set_data(tensor: torch.Tensor, value: torch.Tensor) -> None:
    """Gives `tensor` the memory, strides and device of `value`, which is no inference tensor."""
    with without_subclasses(), without_interception():
        assign_data(tensor, value)


def assign_data(tensor: torch.Tensor, value: torch.Tensor) -> None:
    """As `set_data`, for a caller that has entered its two contexts once for many tensors."""
    if tensor.is_inference() or tensor.is_meta != value.is_meta:
        # Assigning would leave it without a count of its writes, or be refused.
        _become(tensor, value)
    else:
        tensor.data = value


def drop_base(tensor: torch.Tensor) -> None:
    """Makes a view let go of the tensor that it was taken from, unless C++ refers to the view."""
    with without_subclasses():
        if tensor._is_view() and not tensor.requires_grad and not cpp_references(tensor):
            _become(tensor, tensor)


def _become(tensor: torch.Tensor, value: torch.Tensor) -> None:
    with torch.inference_mode(False):
        _C._swap_tensor_impl(tensor, value.data.requires_grad_(tensor.requires_grad))


def current_stream(device: int) -> Any:
    """As `torch.cuda.current_stream`, but it reuses the objects, which are slow to make."""
    return _stream_object(*_C._cuda_getCurrentStream(device))


@functools.lru_cache(maxsize=256)
def _stream_object(number: int, device: int, kind: int) -> Any:
    return torch.cuda.Stream(stream_id=number, device_index=device, device_type=kind)


@contextlib.contextmanager
def on_stream(stream: Any) -> Iterator[None]:
    """As `torch.cuda.stream`, but it makes no new stream objects."""
    if stream is None:
        yield
        return
    before, device = current_stream(stream.device_index), _C._cuda_getDevice()
    try:
        torch.cuda.set_stream(stream)
        yield
    finally:
        torch.cuda.set_stream(before)
        # Setting a stream also sets its device.
        if device != stream.device_index:
            torch.cuda.set_device(device)


HAS_POOLS_FOR_ONE_THREAD: Final = hasattr(_C, "_cuda_beginAllocateCurrentThreadToPool")


def allocator_of(allocate: int, free: int) -> Any:
    """What a `MemPool` takes, from the addresses of two C functions."""
    return _C._cuda_customAllocator(allocate, free)


# Placeholders

# PyTorch reserves this key for use within one process, and gives it no kernels of its own.
_KEY_NAME: Final = "TESTING_ONLY_GenericWrapper"
_KEYS: Final = _C.DispatchKeySet(_C._dispatch_key_parse(_KEY_NAME))
_LIBRARY: Final = torch.library.Library("_", "IMPL")
without_interception: Final = functools.partial(_C._ExcludeDispatchKeyGuard, _KEYS)
# What `a.data = b` asks the dispatcher before it takes the memory of `b`.
ASSIGNMENT_CHECK: Final = torch.ops.aten._has_compatible_shallow_copy_type.default


class _Placeholder(torch.Tensor):  # type: ignore[misc]
    __torch_function__ = _C._disabled_torch_function_impl

    @classmethod
    def __torch_dispatch__(cls, *_: object, **__: object) -> Any:
        return NotImplemented


def intercept_placeholders(handler: Callable[[Any, Any, dict[str, Any]], Any]) -> None:
    """Hands `handler` each operator that gets a placeholder, from C++ and autograd too."""

    def fallback(_keys: Any, operator: Any, *args: Any, **kwargs: Any) -> Any:
        return handler(operator, args, kwargs)

    _LIBRARY.fallback(outside_compiler(fallback), _KEY_NAME, with_keyset=True)


def placeholder(geometry: Any, device: torch.device, message: str) -> torch.Tensor:
    """A value for `set_data` that has no memory. Asking for its address raises `message`."""
    with torch.inference_mode(False), without_interception():
        made = torch.empty(0, dtype=geometry.dtype, device=device)
        # Only this call makes a tensor with no memory. Assigning leaves its subclass behind.
        made.data = torch.Tensor._make_wrapper_subclass(
            _Placeholder,
            geometry.shape,
            strides=geometry.strides,
            storage_offset=geometry.offset,
            dtype=geometry.dtype,
            device=device,
            _extra_dispatch_keys=_KEYS,
        )
    # Builds for the CPU alone lack this call, and give a null address.
    if forbid := getattr(_C, "_set_storage_data_ptr_access_error_msg", None):
        forbid(storage_id(made), message)
    return made


def wait_for_collective(result: Any) -> None:
    """Waits for the `Work` that an operator of `torch.distributed` returned."""
    torch.distributed.Work.unbox(result[-1] if isinstance(result, tuple) else result).wait()


def on_bare_tensors(function: _Function) -> _Function:
    """Keeps `torch.func` and subclasses' `__torch_function__` out of a function's calls."""

    @functools.wraps(function)
    def bare(*args: Any, **kwargs: Any) -> Any:
        with _C._DisableFuncTorch(), without_subclasses():
            return function(*args, **kwargs)

    return bare  # type: ignore[return-value]


# Autograd


def backward_pass() -> int | None:
    """A number for the backward pass that this thread is running, if any."""
    number = int(_C._current_graph_task_id())
    return None if number < 0 else number


def after_backward_pass(callback: Callable[[], object]) -> None:
    """Has this thread's backward pass make a call at its end, unless it fails."""
    torch.autograd.Variable._execution_engine.queue_callback(callback)


# PyTorch 2.8 added this call, without which hooks for saved tensors would hide the program's own.
SHOWS_SAVING_HOOKS: Final = hasattr(_C._autograd, "_top_saved_tensors_default_hooks")
# They are not allowed under `torch.func`.
allows_saving_hooks: Final = _C._autograd._saved_tensors_hooks_is_enabled


def saving_hooks() -> Any:
    """The functions that now pack and unpack saved tensors, or None."""
    return _C._autograd._top_saved_tensors_default_hooks(True)


def is_checkpoint_hook(pack: Any) -> bool:
    """Whether this packs tensors for either run of a checkpoint with `use_reentrant=False`."""
    return getattr(pack, "__module__", None) == "torch.utils.checkpoint"


def saved_by(node: Any) -> Iterator[torch.Tensor]:
    """The tensors that a node of the graph holds for the backward pass. It runs no hook."""
    for name in dir(node):
        if name.startswith("_raw_saved_"):
            try:
                saved = getattr(node, name)
            except RuntimeError:  # The backward pass has freed them.
                continue
            for each in saved if isinstance(saved, tuple) else [saved]:
                # PyTorch 2.6 does not show them.
                if isinstance(tensor := getattr(each, "data", None), torch.Tensor):
                    yield tensor


# Operations on lists of tensors

norm_of_each: Final = torch._foreach_norm
copy_each: Final = torch._foreach_copy_
multiply_each: Final = torch._foreach_mul_


def works_on_each(function: Any) -> bool:
    """Whether this takes lists, and treats the tensors at each position on their own."""
    prefixes = "_foreach_", "_amp_foreach_", "_fused_ada", "_fused_sgd"
    return str(getattr(function, "__name__", "")).startswith(prefixes)


def norm_being_clipped_to() -> float | None:
    """The `max_norm` of the call of `clip_grad_norm_` that this thread is in, if any."""
    for frame, _ in traceback.walk_stack(inspect.currentframe()):
        if frame.f_code.co_name == "_clip_grads_with_norm_":
            return float(frame.f_locals["max_norm"])
    return None


def supports_foreach(kind: type) -> bool:
    """Whether optimizers use their `foreach` kernels by default for weights of this class."""
    return kind in sys.modules["torch.optim.optimizer"]._foreach_supported_types


def allow_in_lists(kind: type) -> None:
    """Lets optimizers and clipping use the same kernels for a subclass as for plain tensors."""
    for name in "torch.utils._foreach_utils", "torch.optim.optimizer":
        sys.modules[name]._foreach_supported_types.append(kind)


# Optimizers

_SCHEDULER_MARK: Final = "_wrapped_by_lr_sched"


def has_foreign_step(optimizer: torch.optim.Optimizer) -> bool:
    """Whether something other than a scheduler has replaced this very optimizer's `step`."""
    return "step" in vars(optimizer) and not hasattr(optimizer.step, _SCHEDULER_MARK)


def step_without_hooks(kind: Any) -> Callable[..., Any]:
    step: Callable[..., Any] = inspect.unwrap(kind.step, stop=lambda f: not hasattr(f, "hooked"))
    return step


def replace_step(optimizer: torch.optim.Optimizer, step: Callable[..., Any]) -> None:
    """Makes `step(optimizer, closure)` the optimizer's step, for its hooks and schedulers too."""
    hooked = torch.optim.Optimizer.profile_hook_step(step)
    # A cycle would keep the state in memory until Python's next collection.
    reference = weakref.ref(optimizer)

    def replacement(closure: Callable[[], Any] | None = None) -> Any:
        vars(reference())["_opt_called"] = True
        return hooked(reference(), closure)

    setattr(replacement, _SCHEDULER_MARK, True)
    vars(optimizer)["step"] = outside_compiler(replacement)


# Modules

SAVE_METHOD: Final = "_save_to_state_dict"
APPLY_METHOD: Final = "_apply"
REPLICATE_METHOD: Final = "_replicate_for_data_parallel"
WEIGHT_TABLES: Final = ("_parameters", "_buffers")


def is_compiled(module: torch.nn.Module) -> bool:
    return "_orig_mod" in module._modules or module._compiled_call_impl is not None


# The compiler. Its own `disable` imports all of it, which takes seconds.

_FRAMES: Final = _C._dynamo.eval_frame


def is_compiler_inspecting() -> bool:
    return torch._guards.CompileContext.try_get() is not None


def not_compiled(function: _Function) -> _Function:
    """Keeps the compiler from tracing this function. It still compiles those that this calls."""
    if hasattr(_FRAMES, "skip_code"):
        _FRAMES.skip_code(function.__code__)
    else:
        strategy = _FRAMES._FrameExecStrategy(
            _FRAMES._FrameAction.SKIP, _FRAMES._FrameAction.DEFAULT
        )
        _FRAMES.set_code_exec_strategy(function.__code__, strategy)
    vars(function)["_torchdynamo_disable"] = True
    return function


def outside_compiler(function: _Function) -> _Function:
    """Keeps the compiler from this function, and from all that it calls."""

    @functools.wraps(function)
    def uncompiled(*args: Any, **kwargs: Any) -> Any:
        compiler = _FRAMES.set_eval_frame(None)
        try:
            return function(*args, **kwargs)
        finally:
            _FRAMES.set_eval_frame(compiler)

    return not_compiled(uncompiled)  # type: ignore[return-value]
