"""What the parts share."""

import os
import shutil
import subprocess
import time
from contextlib import contextmanager

_PATH = os.pathsep.join([os.environ.get("PATH", ""), "/usr/sbin", "/sbin"])


class UnavailableError(Exception):
    """Says which right or program is missing."""


def find(*programs):
    found = [shutil.which(program, path=_PATH) for program in programs]
    if None in found:
        raise UnavailableError(f"{programs[found.index(None)]} is not installed")
    return found


def call(program, *arguments, **options):
    return subprocess.run(
        [*find(program), *map(str, arguments)], check=True, capture_output=True, text=True, **options
    ).stdout


@contextmanager
def daemon(command, log, **options):
    with open(log, "ab") as output:
        process = subprocess.Popen(
            list(map(str, command)), stdin=subprocess.DEVNULL, stdout=output, stderr=output, **options
        )
    try:
        yield process
    finally:
        process.terminate()
        try:
            process.wait(10)
        except subprocess.TimeoutExpired:
            process.kill()
            process.wait()


def wait_until(is_ready, log, seconds=60):
    deadline = time.monotonic() + seconds
    while not is_ready():
        if time.monotonic() > deadline:
            raise TimeoutError(f"It did not come up:\n{log.read_text()[-3000:]}")
        time.sleep(0.05)
