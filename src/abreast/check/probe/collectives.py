"""Records each collective that Python starts, and those that DistributedDataParallel is about to make in C++."""

import functools
import inspect
import sys
import time
from collections import Counter
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch.distributed.algorithms.join import Join

from abreast._utils import callsite
from abreast._utils.patching import COLLECTIVES, observe
from abreast.check.probe.digests import is_plain
from abreast.check.probe.labels import labels_of
from abreast.check.probe.model.forwards import ForwardProbe
from abreast.check.probe.model.steps import StepProbe
from abreast.check.probe.model.weights import WeightTracker
from abreast.check.probe.recording import emit, guarded, user_site
from abreast.check.records import BackwardPass, Collective, Payload, ResultsShared, Site

_KINDS = ("collective-mismatch", "redundant-sync")
_SAME_TENSOR_ON_ALL_RANKS = ("all_reduce", "reduce", "broadcast")
_INPUTS = ("tensor", "tensors", "input_tensor", "input")
_MAX_CALLS_IN_A_STEP = 2000
_MAX_LABELLED = 200  # At one line.


class _Pending(NamedTuple):
    work: Any  # Holding it keeps its id from being reused.
    call: Collective
    weight_id: int | None


class CollectiveProbe:
    def __init__(self, steps: StepProbe, weights: WeightTracker, forwards: ForwardProbe) -> None:
        self._forwards = forwards
        self.count = 0
        self._steps = steps
        self._weights = weights
        self._in_collective = self._in_join = False
        self._pending: dict[int, _Pending] = {}
        self._weight_id: int | None = None  # The current call sends this weight's gradient.
        self._labelled: Counter[Site] = Counter()
        self._work_types: set[type] = set()

    def install(self) -> None:
        for name in (*COLLECTIVES, "all_reduce_coalesced"):
            if hasattr(dist, name):
                before = functools.partial(self._before, name, inspect.signature(getattr(dist, name)))
                observe(dist, name, before, always=self._after)
        observe(dist, "_broadcast_coalesced", self._on_buffers)
        observe(Join, "__enter__", lambda _: setattr(self, "_in_join", True))
        observe(Join, "__exit__", self._on_joined, always=lambda *_: setattr(self, "_in_join", False))
        self._steps.on_pass, self._steps.on_update = self._on_pass, self._on_update

    def _on_joined(self, *_: Any) -> None:
        self._steps.finish()
        self._steps.has_joined = True

    @guarded(*_KINDS)
    def _on_pass(self, backward: BackwardPass) -> None:
        if "synced" in backward.ddp.values():
            self._write(Collective("DDP's all-reduce of gradients", backward.site, by_ddp=True, payload="gradients"))

    @guarded(*_KINDS)
    def _on_buffers(self, *_: Any, **__: Any) -> None:
        in_forward = any(name == "forward" for _, _, name in callsite.places_around(sys._getframe())[-10:])
        what = "buffers in its forward pass" if in_forward else "the model"
        self._write(Collective(f"DDP's broadcast of {what}", user_site(), by_ddp=True))

    def _write(self, call: Collective) -> None:
        self.count += 1
        call.in_join = self._in_join
        emit(call)

    @guarded(*_KINDS)
    def _before(self, name: str, signature: inspect.Signature, *args: Any, **kwargs: Any) -> Collective | None:
        try:
            given = signature.bind(*args, **kwargs).arguments
        except TypeError:  # torch reports the wrong arguments itself.
            return None
        group = given.get("group")
        if self._in_collective or not dist.is_initialized() or group == dist.GroupMember.NON_GROUP_MEMBER:
            return None
        members = () if group in (None, dist.group.WORLD) else tuple(dist.get_process_group_ranks(group))
        call = Collective(_describe(name, given), user_site(), members)
        sent: Any = next((given[key] for key in _INPUTS if key in given), [])
        tensors = list(filter(torch.is_tensor, sent if isinstance(sent, list) else [sent]))
        self._add_to_step(call, tensors)
        # After the update, what only has a weight's shape may well be a metric.
        may_be_results = not call.payload or (call.phase == "after update" and call.is_guessed)
        if may_be_results and ("reduce" in name or "gather" in name or "all_to_all" in name):
            self._on_results(call, tensors)
        self._write(call)
        if not given.get("async_op"):  # A group's collectives end in order.
            self._mark_awaited(*self._pending)
        self._in_collective, call.seconds = True, time.perf_counter()
        return call

    def _on_results(self, call: Collective, tensors: list[torch.Tensor]) -> None:
        emit(ResultsShared(any(name == "gather_for_metrics" for _, _, name in callsite.places_around(sys._getframe()))))
        call.round = self._forwards.calls + self._steps.budget.passes
        self._labelled[call.site] += 1
        if tensors and is_plain(tensors[0]) and self._labelled[call.site] <= _MAX_LABELLED:
            call.labels = labels_of(tensors[0].detach())

    def _add_to_step(self, call: Collective, tensors: list[torch.Tensor]) -> None:
        steps = self._steps
        if steps.current is None or not tensors or len(steps.current.calls) >= _MAX_CALLS_IN_A_STEP:
            return
        call.elements = sum(tensor.numel() for tensor in tensors)
        call.payload, weight = self._identify(tensors[0], call.elements / max(1, steps.current.elements))
        call.is_guessed = weight is None
        self._weight_id = None if call.is_guessed else id(weight)
        steps.mark_progress(is_synced=bool(call.payload))
        if steps.in_backward:
            call.phase = "backward"
        elif call.payload:
            call.phase = "after update" if steps.has_updated(weight) else "before update"
            is_late_copy = call.is_guessed and call.phase == "after update"
            if is_late_copy and all(tracked.grad is None for tracked in self._weights.tracked().values()):
                call.payload = ""
        steps.current.calls.append(call)

    def _identify(self, tensor: torch.Tensor, share: float) -> tuple[Payload, Any]:
        """Return what a tensor holds, and of which weight. A flattened or copied gradient is known by its size."""
        tracked, address = self._weights.tracked().values(), _address(tensor)
        for weight in tracked:
            if weight.data_ptr() == address:
                return "weights", weight
            if weight.grad is not None and (weight.grad is tensor or _address(weight.grad) == (address or -1)):
                return "gradients", weight
        fits = 0.99 < share < 1.1 or (tensor.numel() > 1 and any(weight.shape == tensor.shape for weight in tracked))
        return "gradients" if fits and tensor.is_floating_point() else "", None

    @guarded(*_KINDS)
    def _after(self, call: Collective | None, work: Any) -> None:
        if call is None:
            return
        self._in_collective, call.seconds = False, time.perf_counter() - call.seconds
        is_needed = call.payload == "gradients" and call.phase != "after update"
        if isinstance(work, dist.Work) and is_needed and len(self._pending) < _MAX_CALLS_IN_A_STEP:
            call.is_pending = True
            self._pending[id(work)] = _Pending(work, call, self._weight_id)
            if type(work) not in self._work_types:
                self._work_types.add(type(work))
                for method in ("wait", "get_future", "is_completed"):
                    observe(type(work), method, lambda awaited, *_, **__: self._mark_awaited(id(awaited)))

    def _mark_awaited(self, *work_ids: int) -> None:
        for work_id in work_ids:
            if pending := self._pending.pop(work_id, None):
                pending.call.is_pending = False

    def _on_update(self, weight_ids: set[int]) -> None:
        """Forget the calls that send these weights' gradients, since a wait would now come too late."""
        too_late = {None, *weight_ids}
        self._pending = {key: pending for key, pending in self._pending.items() if pending.weight_id not in too_late}


def _address(tensor: torch.Tensor) -> int | None:
    return tensor.data_ptr() if tensor.layout is torch.strided else None


def _describe(name: str, given: dict[str, Any]) -> str:
    parts = []
    if name in _SAME_TENSOR_ON_ALL_RANKS and torch.is_tensor(tensor := given.get("tensor")):
        shape = [size for size in tensor.shape if size != 1]  # Scripts that work often mix [] and [1].
        parts.append(f"{str(tensor.dtype).removeprefix('torch.')} {shape}")
        if name != "broadcast":
            op = given.get("op", dist.ReduceOp.SUM)
            parts.append(str(getattr(op, "op", op)).rpartition(".")[2])
    return f"{name.replace('_into_tensor', '').replace('_single', '')}({', '.join(parts)})"
