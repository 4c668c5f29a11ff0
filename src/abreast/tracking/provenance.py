"""What was run, from which source, and with what."""

import contextlib
import os
import platform
import subprocess
import sys
import zlib
from importlib.metadata import PackageNotFoundError, version
from itertools import islice
from types import ModuleType
from typing import Any

from abreast._utils import callsite

_MOST_SOURCES = 200
_GIT_STATUS = "git --no-optional-locks -c core.fsmonitor=false status --porcelain=v2 --branch -uno"


def gather() -> dict[str, Any]:
    import numpy
    import torch

    try:
        own = version("abreast")
    except PackageNotFoundError:
        own = "unknown"
    script = getattr(sys.modules["__main__"], "__file__", None) or ""
    is_abreast = "abreast" in (os.path.basename(script), os.path.basename(os.path.dirname(script)))
    return {
        "command": ["abreast", *sys.argv[1:]] if is_abreast else list(sys.argv),
        "directory": os.getcwd(),
        "git": _git(os.path.dirname(script) if os.path.isfile(script) and not is_abreast else ""),
        "sources": _sources(),
        "versions": {
            "python": platform.python_version(),
            "torch": str(torch.__version__),
            "numpy": numpy.__version__,
            "abreast": own,
        },
    }


def _sources() -> dict[str, int]:
    """A checksum of each of the user's modules that has been imported, by its name."""
    checksums = {}
    for name, module in list(sys.modules.items()):
        path = vars(module).get("__file__") if type(module) is ModuleType else None
        if isinstance(path, str) and path.endswith(".py") and callsite.is_users(path):
            with contextlib.suppress(OSError), open(path, encoding="latin-1") as file:  # It evens out line endings.
                checksums[name] = zlib.crc32(file.read().encode())
    checksums.pop("__mp_main__", None)
    return dict(islice(sorted(checksums.items(), key=lambda item: item[0].count(".")), _MOST_SOURCES))


def _git(folder: str) -> dict[str, Any] | None:
    command = _GIT_STATUS.split()
    try:
        done = subprocess.run(command, cwd=folder or None, stdin=subprocess.DEVNULL, capture_output=True, timeout=10)
    except (OSError, subprocess.TimeoutExpired):
        return None
    lines = done.stdout.decode(errors="replace").splitlines()
    commit = next((line.split()[-1] for line in lines if line.startswith("# branch.oid ")), "(initial)")
    return None if commit == "(initial)" else {"commit": commit, "dirty": any(line[0] != "#" for line in lines)}
