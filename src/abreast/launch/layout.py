"""Where one attempt's workers are."""

import re
from dataclasses import dataclass
from typing import NamedTuple

from abreast.errors import name_ranks

_MOST_LISTED = 6


class Host(NamedTuple):
    name: str
    ranks: range


@dataclass(frozen=True)
class Layout:
    hosts: tuple[Host, ...]
    index: int
    """This host's."""
    address: str
    """This host's, on the interface that reaches the others."""
    master: tuple[str, int]
    """The address and port of the workers' store, which is on the first host."""
    run_id: str
    launch_id: str
    attempt: int
    failures: int
    """The earlier attempts that count against --max-restarts."""

    @property
    def ranks(self) -> range:
        return self.hosts[self.index].ranks

    @property
    def workers(self) -> int:
        return self.hosts[-1].ranks.stop

    def describe(self, index: int) -> str:
        return f"{self.hosts[index].name} ({name_ranks(self.hosts[index].ranks)})"

    def describe_all(self) -> str:
        more = f" and {len(self.hosts) - _MOST_LISTED} more" * (len(self.hosts) > _MOST_LISTED)
        return ", ".join(map(self.describe, range(len(self.hosts))[:_MOST_LISTED])) + more

    def with_hosts(self, report: str) -> str:
        """Of many hosts, only those of the ranks that its first line names."""
        if len(self.hosts) == 1:
            return report
        named = set(map(int, re.findall(r"ranks? (\d+)", report.partition("\n")[0], re.IGNORECASE)))
        is_short = len(self.hosts) <= _MOST_LISTED
        shown = [index for index, host in enumerate(self.hosts) if is_short or named.intersection(host.ranks)]
        return f"{report}\nHosts: {', '.join(map(self.describe, shown))}" if shown else report
