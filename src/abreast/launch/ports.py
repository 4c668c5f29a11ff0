"""Listening on this host only."""

import contextlib
import errno
import ipaddress
import socket

import psutil

from abreast.errors import UsageError
from abreast.launch.settings import MAX_WORKERS

LOOPBACK = "127.0.0.1"
_PICK = "Leave the port out, and abreast picks a free one."


def listen(port: int, remedy: str = _PICK) -> socket.socket:
    """With port 0, on a free one."""
    try:
        return socket.create_server((LOOPBACK, port), backlog=MAX_WORKERS)
    except OSError as error:
        if error.errno == errno.EADDRINUSE:
            raise UsageError(f"Port {port} is in use{_holder(port)}. {remedy}") from None
        raise UsageError(f"Port {port} cannot be opened: {error.strerror}. {remedy}") from None


def _holder(port: int) -> str:
    with contextlib.suppress(psutil.Error):
        for link in psutil.net_connections("tcp"):
            if link.status == psutil.CONN_LISTEN and link.laddr and link.laddr.port == port and link.pid:
                return f" by process {link.pid} ({psutil.Process(link.pid).name()!r})"
    return ""


def is_loopback(host: str) -> bool:
    try:
        address = ipaddress.ip_address(host.strip("[]"))
    except ValueError:
        return host.lower() == "localhost"
    return address.is_loopback or address.is_unspecified


def is_this_host(host: str) -> bool:
    """Without asking a name server."""
    name = socket.gethostname().lower()
    if is_loopback(host) or host.lower() == name or host.lower().startswith(name + "."):
        return True
    return any(host.strip("[]") == own.address for links in psutil.net_if_addrs().values() for own in links)
