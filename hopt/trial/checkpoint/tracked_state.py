"""Gets the state of the objects that a trial tracks, and restores it in place."""

from __future__ import annotations

import copy
import hashlib
import sys
from collections.abc import Callable
from typing import Any

from hopt.errors import HoptError
from hopt.trial.snapshot.libraries import has_own_state_dict

KeyPath = tuple[Any, ...]
"""The keys and indexes that lead from a tracked dict or list to one of its parts."""

_MAX_PART_DEPTH = 4
_SHARED_TENSOR_PREFIX = "hopt: as on rank 0, tensor "  # checkpoints store this text
_MIN_SHARED_ELEMENTS = 1024


def validate_trackable(name: str, value: Any) -> None:
    has_state_dict = hasattr(value, "state_dict") and hasattr(value, "load_state_dict")
    if not (has_state_dict or isinstance(value, dict | list) or _is_tensor(value) or _is_array(value)):
        raise HoptError(
            f"trial.track cannot restore {name}={type(value).__name__} in place. Put it in a dict and track the dict: "
            f"state = {{{name!r}: ...}}; trial.track(state=state)."
        )


def get_state(value: Any) -> Any:
    if hasattr(value, "state_dict"):
        return value.state_dict()
    # Models in a container are restored in place individually, so that optimizers' references remain valid.
    if isinstance(value, dict):
        return {key: item.state_dict() if _is_stateful(item) else item for key, item in value.items()}
    if isinstance(value, list):
        return [item.state_dict() if _is_stateful(item) else item for item in value]
    return value.detach() if _is_tensor(value) else value


def load_own_states(value: Any, state: Any) -> None:
    """Call the ``load_state_dict`` methods in ``value`` that may restore more than a snapshot does."""
    if has_own_state_dict(value):
        value.load_state_dict(state)
    elif isinstance(value, dict | list) and not hasattr(value, "state_dict"):
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            if has_own_state_dict(item):
                item.load_state_dict(state[key])


def restore_state(value: Any, state: Any) -> None:
    if _is_optimizer(value):
        _restore_optimizer(value, state)
    elif hasattr(value, "load_state_dict"):
        value.load_state_dict(state)
    elif isinstance(value, dict):
        items = {key: _restore_item(value.get(key), item_state) for key, item_state in state.items()}
        value.clear()
        dict.update(value, items) if type(value).__name__ == "Counter" else value.update(items)
    elif isinstance(value, list):
        value[:] = [
            _restore_item(value[index] if index < len(value) else None, item_state)
            for index, item_state in enumerate(state)
        ]
    elif _is_tensor(value):
        value.data.copy_(state)
    else:
        value[...] = state


def _restore_item(item: Any, state: Any) -> Any:
    """Return ``item`` restored in place if it is stateful or trainable, or else ``state`` as its replacement."""
    if _is_stateful(item) or _is_trainable(item):
        restore_state(item, state)
        return item
    return state


def _restore_optimizer(optimizer: Any, state: dict[str, Any]) -> None:
    """Copy into the existing state tensors: a CUDA graph holds their addresses, and new tensors need more memory."""
    groups = list(optimizer.param_groups)
    used_addresses = {_get_address(parameter) for group in groups for parameter in group["params"]}

    def reuse_tensors(current_state: Any, saved_state: Any) -> Any:
        if isinstance(current_state, dict) and type(saved_state) is dict:
            return {key: reuse_tensors(current_state.get(key), item) for key, item in saved_state.items()}
        if not _is_same_layout(current_state, saved_state) or _get_address(current_state) in used_addresses:
            return saved_state
        used_addresses.add(_get_address(current_state))
        return current_state.detach().copy_(saved_state)

    optimizer.load_state_dict(
        reuse_tensors(optimizer.state_dict() if getattr(optimizer, "state", None) else None, state)
    )
    # load_state_dict leaves a tensor lr on the CPU. _reattach_parts later copies it into the original tensor.
    for group, loaded_group in zip(groups, optimizer.param_groups, strict=False):
        for key, item in loaded_group.items():
            if _is_tensor(item) and _is_tensor(group.get(key)):
                loaded_group[key] = item.to(group[key].device)


def _restore_gradient(parameter: Any, gradient: Any) -> None:
    if _is_same_layout(parameter.grad, gradient):
        parameter.grad.detach().copy_(gradient)
    else:
        parameter.grad = None if gradient is None else gradient.to(parameter.device, copy=True)


def find_mutable_parts(value: Any, path: KeyPath = ()) -> dict[KeyPath, Any]:
    """Return the containers and arrays in a dict, a list or an optimizer's parameter groups, outermost first.

    The trial may hold references to these parts, so a restore must preserve their identity.
    """
    parts: dict[KeyPath, Any] = {}
    container = _get_container(value)
    if isinstance(container, dict | list) and len(path) < _MAX_PART_DEPTH:
        for key, part in container.items() if isinstance(container, dict) else enumerate(container):
            is_restored_optimizer = not path and _is_optimizer(part)  # deeper optimizers are pickled by value
            if type(part) in (dict, list, set) or _is_array(part) or is_plain_tensor(part) or is_restored_optimizer:
                parts |= {(*path, key): part, **find_mutable_parts(part, (*path, key))}
    return parts


def _get_container(value: Any) -> Any:
    # An optimizer that overrides load_state_dict may share param_groups with an inner optimizer, so it is skipped.
    has_default_load_method = _is_optimizer(value) and type(value).load_state_dict.__module__ == "torch.optim.optimizer"
    return value.param_groups if has_default_load_method else value


def _reattach_parts(value: Any, initial_parts: dict[KeyPath, Any], unreplaced_paths: list[KeyPath]) -> None:
    """Move the restored content at each of ``unreplaced_paths`` into the object that was initially at that path.

    A part that the trial had replaced is excluded, because its initial object may also be at another path.
    """
    for path in (path for path in unreplaced_paths if path in initial_parts):
        container, initial_part = _get_container(value), initial_parts[path]
        for key in path[:-1]:
            container = _get_container(container[key])
        if (restored_part := container[path[-1]]) is initial_part:
            continue
        if isinstance(initial_part, dict | set):
            initial_part.clear()
            initial_part.update(restored_part)
        elif isinstance(initial_part, list):
            initial_part[:] = restored_part
        else:
            restore_state(initial_part, restored_part)
        container[path[-1]] = initial_part


def get_auxiliary_state(value: Any) -> Any:
    """Return the data that ``get_state`` omits: a module's training flags and gradients, or else tensor devices."""
    if _is_module(value):
        return [module.training for module in value.modules()], [parameter.grad for parameter in value.parameters()]
    if _is_optimizer(value):
        return None  # load_state_dict moves the state to the parameters' devices
    return [str(tensor.device) for tensor in find_tensors(get_state(value))]


def restore_object(
    value: Any, state: Any, auxiliary_state: Any, initial_parts: dict[KeyPath, Any], unreplaced_paths: list[KeyPath]
) -> None:
    """Restore ``state`` and ``auxiliary_state`` in place. Both are on the CPU, which saves GPU memory."""
    if _is_module(value):
        restore_state(value, state)
        training_flags, gradients = auxiliary_state
        for module, is_training in zip(value.modules(), training_flags, strict=False):
            module.training = is_training
        for parameter, gradient in zip(value.parameters(), gradients, strict=False):
            _restore_gradient(parameter, gradient)
        return
    # A tensor that is restored in place stays on the CPU. Every other tensor is moved to its original device.
    items = value.items() if isinstance(value, dict) else enumerate(value) if isinstance(value, list) else ()
    in_place_item_paths = {
        (key,) for key, item in items if _is_module(item) or _is_optimizer(item) or _is_trainable(item)
    }
    in_place_paths, devices = initial_parts.keys() & unreplaced_paths, iter(auxiliary_state or ())

    def move_tensor(leaf: Any, path: KeyPath) -> Any:
        if not _is_tensor(leaf):
            return leaf
        device = next(devices, "cpu")
        return (
            leaf if _is_tensor(value) or path in in_place_paths or path[:1] in in_place_item_paths else leaf.to(device)
        )

    restore_state(value, _map_leaves_with_paths(state, move_tensor))
    _reattach_parts(value, initial_parts, unreplaced_paths)


def is_sharded(value: Any) -> bool:
    if _is_optimizer(value):
        parameters = [parameter for group in value.param_groups for parameter in group["params"]]
    elif _is_module(value):
        parameters = list(value.parameters())
    else:
        return False
    return any(
        type(parameter).__name__ in ("DTensor", "FlatParameter") or hasattr(parameter, "_fsdp_flattened")
        for parameter in parameters
    )


def map_leaves(tree: Any, transform: Callable[[Any], Any]) -> Any:
    return _map_leaves_with_paths(tree, lambda leaf, path: transform(leaf))


def _map_leaves_with_paths(tree: Any, transform: Callable[[Any, KeyPath], Any], path: KeyPath = ()) -> Any:
    if isinstance(tree, dict):
        mapped_tree = copy.copy(tree)  # preserves the class, and the `_metadata` of a module's state
        for key, subtree in tree.items():
            mapped_tree[key] = _map_leaves_with_paths(subtree, transform, (*path, key))
        return mapped_tree
    if type(tree) in (list, tuple):
        return type(tree)(_map_leaves_with_paths(item, transform, (*path, index)) for index, item in enumerate(tree))
    return transform(tree, path)


def find_tensors(tree: Any) -> list[Any]:
    tensors: list[Any] = []
    if "torch" in sys.modules:
        map_leaves(tree, lambda leaf: tensors.append(leaf) if _is_tensor(leaf) else None)
    return tensors


def copy_to_cpu(tree: Any) -> Any:
    """Return a deep copy of ``tree`` on the CPU, which training cannot modify during a background write."""
    storage_copies: dict[Any, Any] = {}
    other_copies: dict[int, Any] = {}

    def copy_leaf(leaf: Any) -> Any:
        if not is_plain_tensor(leaf):
            return leaf.detach().to("cpu", copy=True) if _is_tensor(leaf) else copy.deepcopy(leaf, other_copies)
        storage = leaf.untyped_storage()
        key = (storage.data_ptr(), storage.nbytes(), leaf.device)  # tensors that share a storage share its copy
        if key not in storage_copies:
            flat_tensor = leaf.new_empty(0, dtype=sys.modules["torch"].uint8).set_(storage)
            storage_copies[key] = flat_tensor.to("cpu", copy=True).untyped_storage()
        tensor_copy = leaf.new_empty(0, device="cpu")
        return tensor_copy.set_(storage_copies[key], leaf.storage_offset(), leaf.shape, leaf.stride())

    return map_leaves(tree, copy_leaf)


def compute_tensor_digests(tree: Any) -> dict[str, int]:
    """Map the digest of each large tensor to its index in ``find_tensors(tree)``."""
    return {digest: index for index, tensor in enumerate(find_tensors(tree)) if (digest := _compute_digest(tensor))}


def replace_shared_tensors(tree: Any, rank_0_digests: dict[str, int]) -> Any:
    """Replace each tensor that rank 0 also saves with a reference, so that replicas use no disk space."""

    def replace_leaf(leaf: Any) -> Any:
        digest = _compute_digest(leaf)
        return f"{_SHARED_TENSOR_PREFIX}{rank_0_digests[digest]}" if digest in rank_0_digests else leaf

    return map_leaves(tree, replace_leaf)


def resolve_shared_tensors(tree: Any, rank_0_tree: Any) -> Any:
    """Replace each reference that ``replace_shared_tensors`` put in ``tree`` with the tensor in ``rank_0_tree``."""
    tensors = find_tensors(rank_0_tree)

    def resolve_leaf(leaf: Any) -> Any:
        is_reference = isinstance(leaf, str) and leaf.startswith(_SHARED_TENSOR_PREFIX)
        return tensors[int(leaf.removeprefix(_SHARED_TENSOR_PREFIX))].clone() if is_reference else leaf

    return map_leaves(tree, resolve_leaf)


def _compute_digest(leaf: Any) -> str:
    """Return the digest of ``leaf`` if it is a large tensor; otherwise the empty string."""
    if not is_plain_tensor(leaf) or leaf.numel() < _MIN_SHARED_ELEMENTS:
        return ""
    data = leaf.detach().cpu().contiguous().view(-1).view(sys.modules["torch"].uint8).numpy()
    return f"{leaf.dtype}{leaf.shape}{hashlib.sha256(data).hexdigest()}"


def _get_address(tensor: Any) -> int:
    return (is_plain_tensor(tensor) and tensor.data_ptr()) or id(tensor)


def _is_same_layout(tensor: Any, other_tensor: Any) -> bool:
    are_plain_tensors = is_plain_tensor(tensor) and is_plain_tensor(other_tensor)
    return are_plain_tensors and (tensor.shape, tensor.dtype) == (other_tensor.shape, other_tensor.dtype)


def _is_trainable(value: Any) -> bool:
    return _is_tensor(value) and value.requires_grad and value.is_leaf


def _is_stateful(value: Any) -> bool:
    return hasattr(type(value), "state_dict") and hasattr(type(value), "load_state_dict")


# These type checks import nothing: no instance of a library's class exists unless the trial has imported the library.


def is_plain_tensor(value: Any) -> bool:
    torch = sys.modules.get("torch")
    return bool(
        torch
        and type(value) in (torch.Tensor, torch.nn.Parameter)
        and value.layout == torch.strided
        and not value.is_quantized
    )


def _is_tensor(value: Any) -> bool:
    return "torch" in sys.modules and isinstance(value, sys.modules["torch"].Tensor)


def _is_array(value: Any) -> bool:
    return "numpy" in sys.modules and isinstance(value, sys.modules["numpy"].ndarray)


def _is_module(value: Any) -> bool:
    return "torch.nn" in sys.modules and isinstance(value, sys.modules["torch.nn"].Module)


def _is_optimizer(value: Any) -> bool:
    return "torch.optim" in sys.modules and isinstance(value, sys.modules["torch.optim"].Optimizer)
