"""Hosts as network namespaces on a bridge, which has a namespace of its own. The machine's network is not touched."""

import contextlib
import json
import os
import secrets
import signal
import subprocess
from dataclasses import dataclass

from testbed.tools import UnavailableError, call, find

_CUT = """table inet cut {
    chain in { type filter hook input priority 0; iifname "eth0" drop; }
    chain out { type filter hook postrouting priority 0; oifname "eth0" drop; }
}"""


@dataclass(frozen=True)
class Host:
    name: str
    address: str
    namespace: str

    def command(self, *words):
        """Namespaces can share memory, so each also gets a name of its own."""
        return [*find("ip"), "netns", "exec", self.namespace, "env", f"ABREAST_HOST={self.name}", *map(str, words)]

    def call(self, program, *arguments, **options):
        return call("ip", "netns", "exec", self.namespace, *find(program), *arguments, **options)

    def throttle(self, rate):
        self.call("tc", *f"qdisc replace dev eth0 root tbf rate {rate} burst 256kb latency 50ms".split())

    def cut_off(self):
        self.call("nft", "-f", "-", input=_CUT)

    def heal(self):
        self.call("nft", "delete", "table", "inet", "cut")

    def sent_bytes(self):
        return json.loads(call("ip", "-n", self.namespace, "-s", "-j", "link", "show", "eth0"))[0]["stats64"]["tx"][
            "bytes"
        ]

    def processes(self):
        return list(map(int, call("ip", "netns", "pids", self.namespace).split()))

    def power_off(self):
        """All that runs in this namespace was started for it."""
        while processes := self.processes():
            for process in processes:
                with contextlib.suppress(ProcessLookupError):
                    os.kill(process, signal.SIGKILL)


@contextlib.contextmanager
def hosts(count, rate=None):
    """Gives the bridge's own host, and that many more, named a, b and so on."""
    find("ip", "tc", "nft")
    prefix = f"abreast-{secrets.token_hex(4)}"
    with contextlib.ExitStack() as cleanup:

        def add(name, number):
            host = Host(name, f"10.77.0.{number}", f"{prefix}-{name}")
            try:
                call("ip", "netns", "add", host.namespace)
            except subprocess.CalledProcessError as error:
                raise UnavailableError(f"network namespaces need root ({error.stderr.strip()})") from None
            cleanup.callback(call, "ip", "netns", "delete", host.namespace)
            cleanup.callback(host.power_off)
            return host

        def configure(host, *lines):
            own = ["link set lo up", f"address add {host.address}/24 dev eth0", "link set eth0 up"]
            call("ip", "-n", host.namespace, "-batch", "-", input="\n".join([*lines, *own, ""]))

        hub, made = add("hub", 254), [add(chr(ord("a") + at), at + 1) for at in range(count)]
        links = [f"link add to-{host.name} up master eth0 type veth peer eth0 netns {host.namespace}" for host in made]
        configure(hub, "link add eth0 type bridge", *links)
        for host in made:
            configure(host)
            if rate:
                host.throttle(rate)
        yield hub, *made
