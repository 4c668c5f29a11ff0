import os
import signal

import pytest

pytest.register_assert_rewrite("cases", "commands", "jobs", "workers")
# Workers that share two cores are unequal by chance. The tests of dealing by speed turn it on again.
os.environ["ABREAST_BALANCE"] = "0"
# A shell's background job ignores Ctrl-C, and the processes that the tests interrupt would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture(autouse=True)
def own_surroundings(monkeypatch, request, tmp_path):
    """No test is part of a job, uses a GPU unasked, writes into the checkout, or reaches the real mirrors."""
    for name in ("RANK", "WORLD_SIZE", "ABREAST_TRANSPORT", "ABREAST_RESUME", "RUN_UUID"):
        monkeypatch.delenv(name, raising=False)
    for name in [name for name in os.environ if name.startswith(("SLURM_", "PMI_", "OMPI_COMM_"))]:
        monkeypatch.delenv(name)
    if not request.node.get_closest_marker("cuda"):
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    monkeypatch.setenv("XDG_CACHE_HOME", os.fspath(tmp_path / "cache"))
    monkeypatch.setenv("ABREAST_MNIST_URL", (tmp_path / "no-mirror").as_uri())
    monkeypatch.chdir(tmp_path)
