"""A local Ray, on one of the test bed's hosts."""

import contextlib
import secrets
import sys
import tempfile
from importlib.util import find_spec
from pathlib import Path

from testbed.tools import UnavailableError, daemon, wait_until


@contextlib.contextmanager
def head(host):
    """Gives the words that go before a command which is to use it."""
    if find_spec("ray") is None:
        raise UnavailableError("Ray is not installed (pip install 'ray[train]')")
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        within = host.command("RAY_USAGE_STATS_ENABLED=0", "PYTHONUNBUFFERED=1", f"RAY_TMPDIR={folder}")
        within.append(f"RAY_AUTH_TOKEN={secrets.token_hex(16)}")
        start = [sys.executable, "-m", "ray.scripts.scripts", "start", "--head", "--block", "--num-cpus=4"]
        start += [f"--node-ip-address={host.address}", "--include-dashboard=false", "--object-store-memory=100000000"]
        with daemon([*within, *start], log := Path(folder, "log")):
            wait_until(lambda: "Ray runtime started" in log.read_text(), log)
            yield [*within, f"RAY_ADDRESS={host.address}:6379"]
