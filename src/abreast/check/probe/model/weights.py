"""Finds the tensors that a script trains, and gives each the same name on every rank."""

import gc
import re
import sys
import weakref
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import nn
from torch.autograd.graph import get_gradient_edge
from torch.nn.modules import module as module_hooks
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from abreast._utils import callsite
from abreast._utils.patching import observe
from abreast.check.probe.budget import Budget
from abreast.check.probe.digests import is_plain, sketch
from abreast.check.probe.recording import emit, emit_once, guarded, user_site
from abreast.check.records import Site, Sketches, Unobserved, WeightInfo

_WRAPPERS = re.compile(r"^((module|_orig_mod|_forward_module|_original_module)\.)+")
_MAX_SEARCHES = 50
_SHARDED = "the parameters are sharded, so no two ranks hold the same ones"


class DdpInfo(NamedTuple):
    site: Site
    trained: dict[int, bool]  # For the id of each parameter that DDP found, whether it was trainable.
    ignored: set[int]
    group_size: int
    nodes: dict[int, Any]  # By a parameter's id, the autograd node on which DDP has put its hook.


class WeightTracker:
    def __init__(self, budget: Budget) -> None:
        self._budget = budget
        self.optimizers: weakref.WeakKeyDictionary[Optimizer, Site] = weakref.WeakKeyDictionary()
        self.wrappers: weakref.WeakKeyDictionary[DistributedDataParallel, DdpInfo] = weakref.WeakKeyDictionary()
        self.has_modules = False  # Whether a module with trainable parameters has been called.
        self.is_sharded = False
        self.created_at: dict[int, Site] = {}  # The keys are ids: torch cannot swap a tensor with a weak reference.
        self.first_seen: Sketches = {}
        self._tensors: weakref.WeakValueDictionary[str, torch.Tensor] = weakref.WeakValueDictionary()
        self._names: dict[int, str] = {}
        self._roots: weakref.WeakSet[nn.Module] = weakref.WeakSet()
        self._labels: weakref.WeakKeyDictionary[nn.Module, str] = weakref.WeakKeyDictionary()
        self._used_labels: Counter[str] = Counter()
        self._displaced: weakref.WeakSet[nn.Module] = weakref.WeakSet()
        self._searches = 0

    def install(self) -> None:
        module_hooks.register_module_parameter_registration_hook(self._on_parameter)
        module_hooks.register_module_module_registration_hook(self._on_module)
        observe(DistributedDataParallel, "__init__", after=self._on_wrapper)
        observe(Optimizer, "__init__", after=self._on_optimizer)

    @guarded("replicas-diverge")
    def _on_parameter(self, _module: nn.Module, _name: str, parameter: nn.Parameter) -> None:
        """Record the line that makes the model, which is more useful than the line in its constructor."""
        frame = sys._getframe(1)
        while frame.f_back and (frame.f_code.co_name == "__init__" or not callsite.is_users(frame.f_code.co_filename)):
            frame = frame.f_back
        self.created_at[id(parameter)] = callsite.users_line(frame)

    @guarded("replicas-diverge")
    def _on_wrapper(self, _result: None, model: DistributedDataParallel, *_: Any, **__: Any) -> None:
        if not hasattr(model, "reducer") and not getattr(model, "_use_python_reducer", False):  # It reduces nothing.
            return
        named = dict(model.module.named_parameters())
        ignored = {id(named[name]) for name in model.parameters_to_ignore if name in named}
        if 1 < model.process_group.size() < dist.get_world_size():
            emit_once(Unobserved(("replicas-diverge",), "a model is replicated on some ranks only"))
            ignored = set(map(id, named.values()))
        trained = {id(p): p.requires_grad for p in named.values()}
        nodes = {id(p): get_gradient_edge(p).node for p in named.values() if p.requires_grad and is_plain(p)}
        self.wrappers[model] = DdpInfo(user_site(), trained, ignored, model.process_group.size(), nodes)

    def is_wrapped(self, tensor: torch.Tensor) -> bool:
        return any(id(tensor) in wrapper.trained for wrapper in self.wrappers.values())

    def unhooked(self, nodes: list[Any]) -> list[str]:
        """Return the names of the weights that have other nodes by now than those that DDP has hooked."""
        pairs = (
            (node, wrapper.nodes.get(id(node.variable), node)) for wrapper in self.wrappers.values() for node in nodes
        )
        return [self.name_of(node.variable) or "" for node, hooked in pairs if node is not hooked]

    @guarded("stale-optimizer")
    def _on_module(self, parent: nn.Module, name: str, module: nn.Module) -> None:
        if isinstance(old := parent._modules.get(name), nn.Module) and old is not module:
            self._displaced.add(old)

    def displaced_ids(self) -> set[int]:
        """Return the ids of the parameters in layers that have been replaced, and that the script still holds."""
        return {id(p) for module in self._displaced if module in self._roots for p in module.parameters()}

    @guarded("stale-optimizer")
    def _on_optimizer(self, _result: None, optimizer: Optimizer, *_: Any, **__: Any) -> None:
        self.optimizers[optimizer] = user_site()
        self._budget.optimizers += 1

    def name_of(self, tensor: torch.Tensor) -> str | None:
        name = self._names.get(id(tensor))
        return name if name is not None and self._tensors.get(name) is tensor else None

    def tracked(self) -> dict[str, torch.Tensor]:
        return {name: tensor for name, tensor in list(self._tensors.items()) if is_plain(tensor)}

    def sketches(self) -> Sketches:
        return {name: sketch(tensor) for name, tensor in self.tracked().items()}

    def ids_in_optimizers(self) -> set[int]:
        return {id(p) for optimizer in list(self.optimizers) for p in parameters_of(optimizer)}

    def track_leaves(self, leaves: list[torch.Tensor]) -> dict[str, torch.Tensor]:
        """Return, by name, those of a graph's leaves that are weights, and not inputs that need a gradient."""
        if not self.is_sharded and (new := [leaf for leaf in leaves if self.name_of(leaf) is None]):
            held = self.ids_in_optimizers()
            if weights := [leaf for leaf in new if isinstance(leaf, nn.Parameter) or id(leaf) in held]:
                self._name(weights)
            elif not self.has_modules and not held and not any(isinstance(leaf, nn.Parameter) for leaf in leaves):
                for number, leaf in enumerate(leaves):  # Such a script may make new tensors in every step.
                    self._track(f"tensor {number} of shape {list(leaf.shape)}", leaf)
        return {name: leaf for leaf in leaves if (name := self.name_of(leaf)) is not None}

    def _name(self, weights: list[torch.Tensor]) -> None:
        owners = self.owners()
        if any(id(weight) not in owners for weight in weights) and self._searches < _MAX_SEARCHES:
            self.find_roots()
            owners = self.owners()
        if self.is_sharded:
            return
        ignored = {ident for wrapper in self.wrappers.values() for ident in wrapper.ignored}
        for weight in weights:
            if id(weight) not in ignored:
                root, path = owners.get(id(weight), (None, ""))
                self._track(self._unique(self._full_name(root, path, weight)), weight)

    def _full_name(self, root: nn.Module | None, path: str, weight: torch.Tensor) -> str:
        if root is None:
            return f"a tensor of shape {list(weight.shape)}"
        prefix = _WRAPPERS.match(path)
        inner = root.get_submodule(prefix[0].rstrip(".")) if prefix else root
        if inner not in self._labels:
            self._labels[inner] = self._unique(type(inner).__name__)
        return f"{self._labels[inner]}.{_WRAPPERS.sub('', path)}"

    def _unique(self, label: str) -> str:
        self._used_labels[label] += 1
        return label if self._used_labels[label] == 1 else f"{label}#{self._used_labels[label]}"

    def _track(self, name: str, tensor: torch.Tensor) -> None:
        self._tensors[name], self._names[id(tensor)] = tensor, name
        if name not in self.first_seen and is_plain(tensor):
            self.first_seen[name] = sketch(tensor)
            emit(self._describe(name, tensor))

    def _describe(self, name: str, tensor: torch.Tensor) -> WeightInfo:
        site = self.created_at.get(id(tensor))
        for model, wrapper in list(self.wrappers.items()):
            if id(tensor) in wrapper.trained:
                was_trained = wrapper.trained[id(tensor)]
                return WeightInfo(
                    name, site, "wrapped" if was_trained else "unfrozen", wrapper.site, wrapper.group_size
                )
            if any(parameter is tensor for parameter in model.parameters()):
                return WeightInfo(name, site, "added", wrapper.site)
        return WeightInfo(name, site, "", None)

    def find_roots(self) -> None:
        """Find the modules that are part of no other. It asks the collector, since copies have passed no hook."""
        self._searches += 1
        modules = [obj for obj in gc.get_objects() if issubclass(type(obj), nn.Module) and "_modules" in vars(obj)]
        parts = {id(child) for module in modules for child in module._modules.values()}
        self._roots = weakref.WeakSet(module for module in modules if id(module) not in parts)
        kinds = {kind.__name__ for module in modules for kind in type(module).__mro__}
        if kinds & {"FSDPModule", "FullyShardedDataParallel"}:
            self.is_sharded = True
            emit_once(Unobserved(("replicas-diverge", "gradient-scale"), _SHARDED))

    def owners(self) -> dict[int, tuple[nn.Module, str]]:
        """Map each parameter's id to the largest root module that has it, and to its path there."""
        named = [(root, list(root.named_parameters())) for root in self._roots]
        named.sort(key=lambda pair: (len(pair[1]), type(pair[0]).__name__))
        return {id(parameter): (root, path) for root, parameters in named for path, parameter in parameters}

    def model_parameters(self, tensors: Iterable[torch.Tensor] | None) -> Iterator[tuple[str, torch.Tensor]]:
        """Yield all parameters, frozen or not, of the models that have any of those tensors. None means all models."""
        ids = set(map(id, tensors or ()))
        for root in list(self._roots):
            named = list(root.named_parameters())
            if tensors is None or any(id(parameter) in ids for _, parameter in named):
                yield from ((self._full_name(root, path, parameter), parameter) for path, parameter in named)


def parameters_of(optimizer: Optimizer) -> list[torch.Tensor]:
    return [parameter for group in getattr(optimizer, "param_groups", ()) for parameter in group["params"]]
