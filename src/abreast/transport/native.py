"""Joins the processes of one host in a group of the C kernel, or finds out why they cannot be."""

import json
import os
import socket
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from torch.distributed import Store

from abreast import cores
from abreast.transport.lookout import Lookout
from abreast.transport.segment import Segment

if TYPE_CHECKING:
    from abreast.transport._kernel import Group
    from abreast.transport.presence import Presence

# Longer than the usual gap between two workers' steps: waking a sleeping core costs up to 0.1 ms.
_SPIN_NS = 3_000_000


class UnavailableError(Exception):
    """Raised on every member together, with the reason."""

    def __init__(self, reason: str, *, one_host: bool) -> None:
        super().__init__(reason)
        self.one_host = one_host


@dataclass
class Membership:
    group: "Group"
    presence: "Presence"
    segment: Segment
    lookout: Lookout

    def leave(self, error: BaseException | None) -> None:
        self.presence.leave(error)
        self.close()

    def close(self) -> None:
        self.presence.withdraw()
        self.segment.close()


def obstacle() -> str | None:
    """Why this process cannot use shared memory at all, if it cannot."""
    if sys.platform != "linux" or not hasattr(os, "memfd_create"):
        return "shared memory needs Linux with memfd_create"
    try:
        import abreast.transport._kernel  # noqa: F401
    except ImportError:
        return "abreast was installed without its C kernel (install a C compiler, then abreast again)"
    return None


def join(store: Store, rank: int, ranks: Sequence[int], crowd: int, note_bytes: int = 32 << 10) -> Membership:
    """Whether members share a host is decided by really sharing a segment.

    `rank` counts within the group. `ranks` are the members' numbers in the whole job, of `crowd` workers.
    """
    members = len(ranks)
    segment, presence = None, None
    problem = obstacle()
    try:
        if problem is None:
            from abreast.transport import _kernel
            from abreast.transport.presence import FAREWELL_BYTES, Presence

            control_bytes = _kernel.control_bytes(members, note_bytes)
            if rank == 0:
                segment = Segment.create(control_bytes + members * FAREWELL_BYTES)
                segment.reserve(0, len(segment.memory))
                store.set("ticket", segment.ticket())
            elif ticket := store.get("ticket").decode():
                segment = Segment.open(ticket)
            if segment is not None:
                presence = Presence(segment, control_bytes, rank, ranks)
    except OSError as error:
        problem = (
            f"rank {rank} could not {'open the' if rank else 'create a'} shared segment ({error.strerror or error})"
        )
    if rank == 0 and problem:
        store.set("ticket", "")

    usable = cores.usable()
    store.set(f"member/{rank}", json.dumps([problem, socket.gethostname(), usable]))
    problems, hosts, everyones = zip(
        *(json.loads(store.get(f"member/{other}")) for other in range(members)), strict=True
    )
    if segment is None or presence is None or any(problems):
        if segment is not None:
            segment.close()
        raise UnavailableError(next(filter(None, problems)), one_host=len(set(hosts)) == 1)

    # A member that spins while another waits for a core only delays that one.
    crowded = crowd > min(len({core for theirs in everyones for core in theirs}), cores.quota())
    lookout = Lookout(presence, ranks)
    group = _kernel.Group(segment.memory, rank, members, note_bytes, 0 if crowded else _SPIN_NS, lookout)
    return Membership(group, presence, segment, lookout)
