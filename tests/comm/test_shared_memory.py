"""What is particular to shared memory: privacy, lifetime, waiting, and the C kernel."""

import os
import shutil
import signal
import stat
import subprocess
import sys
import threading
import time
from pathlib import Path

import pytest
from cases import CASES, fingerprint
from workers import outcomes, results

import abreast
from abreast.comm.shm.segment import Segment

KERNEL = Path(__file__).parents[2] / "src/abreast/comm/shm/kernel"


@pytest.mark.root
def test_a_small_dev_shm_hinders_neither_gradients_nor_loaders():
    small = ["unshare", "--mount", "sh", "-c", 'mount -t tmpfs -o size=4k tmpfs /dev/shm && exec "$@"', "sh"]
    if not shutil.which("unshare") or subprocess.run([*small, "true"], capture_output=True).returncode:
        pytest.skip("needs the right to make a mount namespace")
    Path("wide.py").write_text(
        "import abreast, torch\n"
        "with abreast.start() as run:\n"
        "    model = torch.nn.Linear(100_000, 4)\n"
        "    run.attach(model=model)\n"
        "    for batch in run.batches(torch.ones(16, 100_000), size=8, micro=4, loaders=1):\n"
        "        for x in batch:\n"
        "            batch.backward(model(x).mean())\n"
    )
    command = [*small, sys.executable, "-m", "abreast", "run", "-n", "2", "wide.py"]
    done = subprocess.run(command, capture_output=True, text=True, env=os.environ | {"ABREAST_TRANSPORT": "shm"})
    assert (done.returncode, done.stderr) == (0, "")


def test_a_segment_is_private_and_has_no_name():
    segment = Segment.create(4096)
    status = os.fstat(segment.fileno())
    assert (stat.S_IMODE(status.st_mode), status.st_nlink) == (0o600, 0)
    with pytest.raises(FileNotFoundError):
        Segment.open(segment.handle().replace("abreast-", "another-"))
    segment.close()


def test_runs_one_after_another_leave_no_mapping_or_descriptor():
    def work():
        import gc

        counts = []
        for _ in range(3):
            fingerprint(CASES["dropout"])
            gc.collect()
            counts.append(
                (Path("/proc/self/maps").read_text().count("memfd:abreast"), len(os.listdir("/proc/self/fd")))
            )
        return counts

    for counts in results(2, work):
        assert counts == [(0, counts[0][1])] * 3


def test_a_wait_releases_the_gil_and_yields_to_signals(tmp_path):
    def work():
        with abreast.start() as run:
            if run.rank == 0:
                while not (tmp_path / "interrupted").exists():
                    time.sleep(0.01)
                return None
            threading.Timer(0.2, os.kill, (os.getpid(), signal.SIGINT)).start()
            with pytest.raises(KeyboardInterrupt):
                run.gather(None)
            (tmp_path / "interrupted").touch()
            return run.gather(None)

    assert "interrupted" in str(outcomes(2, work, transport="shm")[1])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("compiler", "flag", "runner"),
    [("gcc", "-fsanitize=thread", ["setarch", "-R"]), ("aarch64-linux-gnu-gcc", "-static", ["qemu-aarch64"])],
    ids=["ThreadSanitizer", "Arm"],
)
def test_the_kernel_by_itself(compiler, flag, runner):
    """ThreadSanitizer checks the C11 orderings, which are what make it right on any processor."""
    if missing := [program for program in (compiler, runner[0]) if not shutil.which(program)]:
        pytest.skip(f"needs {missing[0]}")
    without_python = [file for file in KERNEL.glob("*.c") if file.stem not in ("module", "unpack")]
    sources = [Path(__file__).parent / "native/stress.c", *without_python]
    options = ["-O3", "-g", "-Wall", "-Wextra", "-Werror", "-ffp-contract=off", "-pthread", flag, f"-I{KERNEL}"]
    subprocess.run([compiler, *options, *sources, "-o", "stress"], check=True)
    done = subprocess.run([*runner, "./stress"], capture_output=True, text=True)
    assert (done.returncode, done.stdout, done.stderr) == (0, "0 wrong values\n", "")
