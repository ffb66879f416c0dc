"""The kinds for NumPy arrays and torch tensors. Memory and its views are separate objects, which preserves aliases."""

from __future__ import annotations

import mmap
import pickle
import sys
from collections.abc import Callable, Collection, Iterator
from contextlib import suppress
from functools import cache
from importlib import import_module
from typing import Any

from hopt.trial.snapshot.digests import compute_digest
from hopt.trial.snapshot.kind import CLASS_KEY, MISSING, Kind, State
from hopt.trial.snapshot.object_kinds import PartialKind
from hopt.trial.snapshot.pickled_kinds import PICKLED

_HEAD_BYTES = 4096
_DEVICE_CHUNK_BYTES = 1 << 26
_MAX_INSPECTED_OPERATIONS = 200


class BufferKind(Kind):
    """A block of memory. Its content is a flat array or tensor of bytes, which shares the memory."""

    has_content = True

    def get_size(self, value: Any) -> int:
        raise NotImplementedError

    def iterate_chunks(self, content: Any) -> Iterator[Any]:
        yield content

    def get_head_digest(self, value: Any) -> bytes:
        """Trained weights differ in their first bytes, so this digest saves a pass over the rest."""
        return compute_digest(self.iterate_chunks(self.get_content(value)[:_HEAD_BYTES]))

    def get_digest(self, value: Any) -> Any:
        content = self.get_content(value)
        return self.get_head_digest(value), len(content) > _HEAD_BYTES and compute_digest(self.iterate_chunks(content))


class ArrayKind(BufferKind):
    """An array that is not a view of another array or of a tensor."""

    name = "array"

    def select_kind(self, value: Any) -> Kind | None:
        numpy, base = import_module("numpy"), value.base
        if value.dtype.hasobject or type(value) not in (numpy.ndarray, numpy.memmap):
            return PICKLED
        if isinstance(base, mmap.mmap) and getattr(value, "mode", "c") != "c":
            return MEMORY_MAP
        is_view = isinstance(base, numpy.ndarray) or is_tensor(base)
        return ARRAY_VIEW if is_view else self if value.flags.forc else PICKLED

    def get_layout(self, value: Any) -> Any:
        return value.shape, value.dtype, "C" if value.flags.c_contiguous else "F"

    def create_object(self, cls: Any, layout: Any) -> Any:
        return import_module("numpy").zeros(*layout)

    def get_size(self, value: Any) -> int:
        return int(value.nbytes)

    def get_content(self, value: Any) -> Any:
        return import_module("numpy").asarray(value).ravel("K").view("uint8")

    def set_content(self, value: Any, content: Any) -> None:
        if value.flags.writeable:
            self.get_content(value)[:] = _to_array(content)


class ArrayViewKind(Kind):
    name, is_mutable, needs_restored_children = "array view", False, True

    def get_state(self, value: Any) -> State:
        base = value.base.untyped_storage() if is_tensor(value.base) else value.base
        offset = get_address(value) - get_address(base) if value.size else 0
        return {"base": base, "offset": offset, "dtype": value.dtype, "view": repr((value.shape, value.strides))}

    def build_object(self, layout: Any, state: State) -> Any:
        from ast import literal_eval

        numpy, base = import_module("numpy"), state["base"]
        memory = ARRAY.get_content(base) if isinstance(base, numpy.ndarray) else STORAGE.get_content(base).numpy()
        shape, strides = literal_eval(state["view"])
        return numpy.ndarray(shape, state["dtype"], memory, state["offset"], strides)


class MemoryMapKind(Kind):
    """A mapped file. Like any other file, it is neither read nor restored."""

    name = "memory map"

    def get_layout(self, value: Any) -> Any:
        mode = "r" if value.mode == "r" else "r+"
        return value.filename, value.dtype, mode, value.offset, value.shape, "C" if value.flags.c_contiguous else "F"

    def create_object(self, cls: Any, layout: Any) -> Any:
        return import_module("numpy").memmap(*layout) if layout[0] else MISSING


class StorageKind(BufferKind):
    name = "storage"

    def get_layout(self, value: Any) -> Any:
        return value.nbytes(), str(value.device)

    def create_object(self, cls: Any, layout: Any) -> Any:
        torch = import_module("torch")
        return torch.zeros(layout[0], dtype=torch.uint8, device=layout[1]).untyped_storage()

    def get_size(self, value: Any) -> int:
        return int(value.nbytes())

    def get_content(self, value: Any) -> Any:
        torch = sys.modules["torch"]
        if value.device.type == "meta":
            return torch.empty(0, dtype=torch.uint8, device="cpu")
        return torch.empty(0, dtype=torch.uint8, device=value.device).set_(value)

    def iterate_chunks(self, content: Any) -> Iterator[Any]:
        import ctypes

        # Tensor.numpy() is avoided, because it makes a storage permanently non-resizable.
        for start in range(0, len(content), _DEVICE_CHUNK_BYTES):
            chunk = content[start : start + _DEVICE_CHUNK_BYTES].cpu()
            yield (ctypes.c_char * len(chunk)).from_address(chunk.data_ptr())

    def set_content(self, value: Any, content: Any) -> None:
        torch = sys.modules["torch"]
        if value.device.type == "meta" or not len(content):
            return
        source = (
            content.view(torch.uint8) if is_tensor(content) else torch.frombuffer(bytearray(content), dtype=torch.uint8)
        )
        if value.nbytes() != len(source):
            value.resize_(len(source))
        self.get_content(value).copy_(source)


class StorageViewKind(Kind):
    """A storage that ``torch.from_numpy`` created. Only ``graph_capture`` can tell which array it belongs to."""

    name, is_mutable, needs_restored_children = "storage view", False, True

    def build_object(self, layout: Any, state: State) -> Any:
        memory = ARRAY.get_content(state["base"])[state["offset"] : state["offset"] + state["size"]]
        return import_module("torch").from_numpy(memory).untyped_storage()


class TensorKind(Kind):
    name, needs_restored_children = "tensor", True

    def select_kind(self, value: Any) -> Kind | None:
        torch = sys.modules["torch"]
        if type(value).__name__ == "DTensor":
            return DISTRIBUTED_TENSOR
        is_wrapper = type(value).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__
        if isinstance(value, torch.nn.parameter.UninitializedTensorMixin):
            return self
        is_plain = value.layout == torch.strided and not (value.is_quantized or value.is_nested or value.is_conj())
        return self if is_plain and not is_wrapper else PICKLED

    def get_state(self, value: Any) -> State:
        with sys.modules["torch"]._C.DisableTorchFunctionSubclass():
            state = {
                CLASS_KEY: type(value),
                "storage": value.untyped_storage(),
                "dtype": value.dtype,
                "view": repr((value.storage_offset(), tuple(value.size()), value.stride())),
                **_get_gradient_state(value),
            }
        if vars(value) and type(value).__name__ != "FlatParameter":  # FSDP's attributes are tied to its process
            state["__dict__"] = vars(value)
        return state

    def set_state(self, value: Any, state: State) -> None:
        from ast import literal_eval

        torch, current_state = sys.modules["torch"], self.get_state(value)
        storage = state["storage"]
        if storage is not current_state["storage"] or any(
            state[key] != current_state[key] for key in ("dtype", "view")
        ):
            view = torch.empty(0, dtype=state["dtype"], device=storage.device)
            with torch._C.DisableTorchFunctionSubclass(), torch.inference_mode(value.is_inference()):
                _set_gradient_state(value, {"requires_grad": False})
                value.data = view.set_(storage, *literal_eval(state["view"]))
        if type(value) is not state[CLASS_KEY]:  # a lazy module's parameter changes its class
            value.__class__ = state[CLASS_KEY]
        if "__dict__" in state:
            value.__dict__ = state["__dict__"]
        _set_gradient_state(value, state)

    def get_layout(self, value: Any) -> Any:
        with sys.modules["torch"]._C.DisableTorchFunctionSubclass():
            return tuple(value.size()), str(value.dtype), str(value.device)

    def create_object(self, cls: Any, layout: Any) -> Any:
        torch = import_module("torch")
        return torch.Tensor._make_subclass(cls, torch.empty(0, device=layout[2]))


class DistributedTensorKind(Kind):
    """A ``DTensor``. Each rank saves its own shard, so no collective operation is needed."""

    name, needs_restored_children = "distributed tensor", True

    def get_state(self, value: Any) -> State:
        return {CLASS_KEY: type(value), "_local_tensor": value._local_tensor, **_get_gradient_state(value)}

    def set_state(self, value: Any, state: State) -> None:
        value._local_tensor = state["_local_tensor"]
        _set_gradient_state(value, state)

    def get_layout(self, value: Any) -> Any:
        return _DistributedLayout(value)

    def create_object(self, cls: Any, layout: Any) -> Any:
        spec = pickle.loads(layout.pickled_spec)
        local_tensor = sys.modules["torch"].empty(0, dtype=spec.tensor_meta.dtype, device=layout.device)
        return cls(local_tensor, spec, requires_grad=False)


class _DistributedLayout:
    """Snapshots store this class's import path."""

    def __init__(self, tensor: Any) -> None:
        self.description, self.device = f"{tensor.shape} {tensor.dtype} {tensor.placements}", str(tensor.device)
        self.pickled_spec = pickle.dumps(tensor._spec)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _DistributedLayout) and other.description == self.description

    def __repr__(self) -> str:
        return self.description


class ScriptModuleKind(Kind):
    """A TorchScript module, which keeps its tensors in C++."""

    name, must_be_restored = "script module", True

    def get_state(self, value: Any) -> State:
        return {**dict(value.named_parameters()), **dict(value.named_buffers()), "training": value.training}

    def set_state(self, value: Any, state: State) -> None:
        value.train(state["training"])

    def get_read_only_keys(self, state: State) -> Collection[Any]:
        return state.keys() - {"training"}


def _get_gradient_state(tensor: Any) -> State:
    if not tensor.is_leaf:
        return {}
    hooks = {name: getattr(tensor, name) for name in ("_backward_hooks", "_post_accumulate_grad_hooks")}
    return {"requires_grad": tensor.requires_grad, "grad": tensor.grad} | {
        name: hook for name, hook in hooks.items() if hook
    }


def _set_gradient_state(tensor: Any, state: State) -> None:
    if tensor.is_leaf:
        if tensor.requires_grad != state.get("requires_grad", False):
            tensor.requires_grad = not tensor.requires_grad
        for name in ("grad", "_backward_hooks", "_post_accumulate_grad_hooks"):
            if getattr(tensor, name) is not state.get(name) and (name == "grad" or name in state):
                setattr(tensor, name, state.get(name))


def has_pending_backward(tensor: Any) -> bool:
    """Whether ``tensor`` has an autograd graph that no backward pass has freed. Such a graph cannot be saved."""
    operations = [tensor.grad_fn] if tensor.grad_fn else []
    has_saved_tensors = False
    for operation in operations:
        for name in _list_saved_tensor_names(operation.__class__):
            try:
                has_saved_tensors |= getattr(operation, name) is not None
            except RuntimeError:
                return False
        if len(operations) < _MAX_INSPECTED_OPERATIONS:
            operations += [source for source, _ in operation.next_functions if source and source not in operations]
    return has_saved_tensors


def call_on_backward(tensor: Any, callback: Callable[[], None]) -> None:
    """Give ``tensor`` an autograd graph whose only effect is that a backward pass calls ``callback``."""
    torch = sys.modules["torch"]
    zero = torch.zeros((), dtype=tensor.dtype, device=tensor.device, requires_grad=True)
    zero.register_hook(lambda _: callback())
    with torch.enable_grad(), suppress(RuntimeError):  # an expanded tensor cannot be changed in place
        tensor.sub_(zero)


@cache
def _list_saved_tensor_names(cls: type) -> list[str]:
    return [
        name.removeprefix("_raw")
        for name in dir(cls)
        if name.startswith("_raw_saved_") and name != "_raw_saved_tensors"
    ]


def get_address(buffer: Any) -> int:
    return int(buffer.data_ptr() if hasattr(buffer, "data_ptr") else buffer.__array_interface__["data"][0])


def is_tensor(value: Any) -> bool:
    return "torch" in sys.modules and issubclass(type(value), sys.modules["torch"].Tensor)


def _to_array(content: Any) -> Any:
    if isinstance(content, bytes):
        return import_module("numpy").frombuffer(content, "uint8")
    return ARRAY.get_content(content.view(sys.modules["torch"].uint8).numpy() if is_tensor(content) else content)


ARRAY, ARRAY_VIEW, MEMORY_MAP = ArrayKind(), ArrayViewKind(), MemoryMapKind()
STORAGE, TENSOR, DISTRIBUTED_TENSOR = StorageKind(), TensorKind(), DistributedTensorKind()
STORAGE_VIEW, SCRIPT_MODULE = StorageViewKind(), ScriptModuleKind()
MODULE_WRAPPER = PartialKind(
    "module wrapper",
    ("_modules", "_parameters", "_buffers", "training", "require_backward_grad_sync", "require_forward_param_sync"),
)
