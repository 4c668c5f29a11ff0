"""Records the buffers that training changes, and finds out whether a module's output depends on them."""

from collections import Counter
from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.nn.modules.batchnorm import _NormBase
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from abreast._utils.uncompiled import transparent
from abreast.check.probe.budget import Budget
from abreast.check.probe.digests import is_plain, sketch
from abreast.check.probe.recording import emit, emit_once, guarded, user_site
from abreast.check.records import EARLY_STEPS, BufferRead, BufferState, Site, Sketches

KIND = "local-state"
_WATCHED_PASSES = 4  # After these, only the buffers that have changed are followed.
_TRACED_CALLS = 2


class BufferProbe:
    def __init__(self, budget: Budget) -> None:
        self._budget = budget
        self._seen: dict[int, tuple[int, bool]] = {}  # For the id of each outermost module, its last call's moment.
        self._first: Sketches = {}
        self._changed: set[str] = set()
        self._traces: Counter[str] = Counter()

    @transparent
    def call(self, module: nn.Module, forward: Callable[[], Any]) -> Any:
        """Call an outermost module. Its buffers are read before DDP can overwrite them with rank 0's."""
        is_due = self._budget.passes < (EARLY_STEPS if self._changed else _WATCHED_PASSES)
        if not is_due or not (buffers := self._record(module)):
            return forward()
        with _DataFlow(buffers) as flow:
            output = forward()
        self._on_output(module, flow, output)
        return output

    @guarded(KIND)
    def _record(self, module: nn.Module) -> dict[str, torch.Tensor]:
        """Return the buffers whose flow into the output is to be traced in this call."""
        moment = self._budget.passes, module.training
        if self._seen.get(id(module)) == moment or self._budget.is_library:
            return {}
        self._seen[id(module)] = moment
        traced: dict[str, torch.Tensor] = {}
        owners = [owner for owner in module.modules() if not isinstance(owner, _NormBase)]
        for number, owner in enumerate(owners):
            for key, buffer in owner._buffers.items():
                name = f"{type(owner).__name__}.{key}#{type(module).__name__}{number}"
                if buffer is None or not is_plain(buffer) or buffer.is_sparse:
                    continue
                if name in self._changed or (module.training and self._budget.passes < _WATCHED_PASSES):
                    now = sketch(buffer)
                    if self._first.setdefault(name, now) != now or name in self._changed:
                        self._changed.add(name)
                        emit(BufferState(name, moment, tuple(buffer.shape), now))
                        if module.training and self._traces[name] < _TRACED_CALLS:
                            self._traces[name] += 1
                            traced[name] = buffer
        is_compiled = any(hasattr(owner, "_orig_mod") or owner._compiled_call_impl for owner in owners)
        return {} if is_compiled else traced

    @guarded(KIND)
    def _on_output(self, module: nn.Module, flow: "_DataFlow", output: Any) -> None:
        """What a model returns without a gradient is for the log."""
        has_parameters = any(parameter.requires_grad for parameter in module.parameters())
        outputs = [one for one in tree_leaves(output) if torch.is_tensor(one) and one.requires_grad >= has_parameters]
        for name in flow.sources_of(outputs):
            emit_once(BufferRead(name, flow.sites.get(name) or user_site()))


class _DataFlow(TorchFunctionMode):
    """Knows, for each storage that is written while it is active, which buffers' values have gone into it."""

    def __init__(self, buffers: dict[str, torch.Tensor]) -> None:
        super().__init__()
        self.sites: dict[str, Site] = {}  # Where each buffer is changed, or else where it is first read.
        self._names = {_storage(buffer): name for name, buffer in buffers.items()}
        # Holding the tensors keeps their addresses from being used again.
        self._sources = {_storage(buffer): (buffer, {name}) for name, buffer in buffers.items()}

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        self._follow(getattr(func, "__name__", ""), args, kwargs, result)
        return result

    def sources_of(self, values: Any) -> set[str]:
        known = (self._sources.get(_storage(one)) for one in tree_leaves(values))
        return {name for found in known if found for name in found[1]}

    @guarded(KIND)
    def _follow(self, operation: str, args: Any, kwargs: Any, result: Any) -> None:
        takes_only_a_type = operation.endswith("_like") or operation.startswith("new_")
        read = () if takes_only_a_type else args[:1] if operation in ("to", "type_as") else (args, kwargs)
        written = args[0] if operation == "__setitem__" else result
        for name in (names := self.sources_of(read)):
            self.sites.setdefault(name, user_site())
        for tensor in tree_leaves(written) if names else ():
            if (storage := _storage(tensor)) is not None:
                self._sources[storage] = tensor, names | self.sources_of(tensor)
                if storage in self._names and operation.endswith(("_", "__setitem__")) and operation[:5] != "__get":
                    self.sites[self._names[storage]] = user_site()


def _storage(value: Any) -> int | None:
    return value.untyped_storage().data_ptr() or None if is_plain(value) and not value.is_sparse else None
