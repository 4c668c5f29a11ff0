"""`abreast doctor` with real jobs, on a healthy machine and with planted faults."""

import json
import os
import re
import signal
import subprocess
from pathlib import Path

import psutil
import pytest
from commands import run
from jobs import script

from abreast.launch.worker.programs import ABREAST_COMMAND

pytestmark = pytest.mark.timeout(600)
DOCTOR = [*ABREAST_COMMAND, "doctor"]
NAMES = ["start", "same bits", "resume", "speed"]
# Any of these would derail a job that the doctor did not shield from it.
FOREIGN = {
    "ABREAST_RESUME": "never",
    "RANK": "5",
    "WORLD_SIZE": "8",
    "MASTER_PORT": "nonsense",
    "PET_NNODES": "3",
    "PET_REDIRECTS": "3",
    "PYTHON_EXEC": "false",
}


@pytest.fixture(autouse=True)
def temporary(tmp_path, monkeypatch):
    """The doctor's temporary files go here, and none of them may stay."""
    (folder := tmp_path / "temporary").mkdir()
    monkeypatch.setenv("TMPDIR", str(folder))
    yield folder
    assert list(folder.iterdir()) == []


def plant(at_start="", in_workers=""):
    """Returns variables under which `at_start` runs in each launcher, and `in_workers` before each worker's program."""
    in_launchers = f"""
        import os, sys, time
        if "run" in sys.orig_argv:
            os.environ["ABREAST_OBSERVER"] = "faults"
            {at_start}
    """
    script(in_launchers, "planted/sitecustomize.py")
    script(in_workers, "planted/faults.py")
    return {"PYTHONPATH": os.path.abspath("planted")}


def doctor(*arguments, status, variables):
    text = run(*DOCTOR, "--json", "out/doctor.json", *arguments, status=status, env=os.environ | variables).stdout
    found = json.loads(Path("out/doctor.json").read_text())
    assert [trial["name"] for trial in found["trials"]] == NAMES
    assert found["passed"] == (status == 0)
    return text, found, {trial["name"]: trial for trial in found["trials"]}


@pytest.mark.slow
def test_it_passes_on_two_hosts_whatever_is_around_it():
    ssh = Path(script('#!/bin/sh\nfor command; do :; done\nexec sh -c "$command"', "ssh"))
    ssh.chmod(0o755)
    script("raise SystemExit('hidden')", "abreast.py")
    before = set(os.listdir())
    text, found, trials = doctor("--hosts", "a:2,b", "--ssh", ssh.absolute(), status=0, variables=FOREIGN)
    assert set(os.listdir()) - before == {"out"}
    assert (found["workers"], found["transport"], len(found["hosts"])) == (3, "shm", 2)
    assert trials["same bits"]["detail"] == "1 and 3 workers gave the same bits, in float32 and bfloat16."
    assert "Killed at step 5 on 3 workers" in trials["resume"]["detail"]
    assert " on 2, with the bits" in trials["resume"]["detail"]
    assert "with DDP on gloo" in trials["speed"]["detail"]
    for part in ("abreast 0.", "torch 2.", "CUDA ", "NCCL ", "driver", "cores", "/dev/shm", "C kernel   present"):
        assert text.count(part) == 1
    assert "ABREAST_RESUME=never" in text
    assert text.endswith("All trials passed.\n")


FAULTS = """
    import os, sys, torch

    def install():
        if "train" in sys.orig_argv and os.environ["RANK"] == "1":  # One worker rounds in another way.
            relu = torch.nn.functional.relu
            torch.nn.functional.relu = lambda x, inplace=False: relu(x) * 1.000001
        if "kill-and-resume" in sys.orig_argv:  # The optimizer's moments are lost.
            torch.optim.AdamW.load_state_dict = lambda *_: None
        if "time" in sys.orig_argv and os.environ["RANK"] == "1":
            torch.nn.parallel.DistributedDataParallel = fail

    def fail(*_, **__):
        os.write(1, b"NCCL WARN the cause\\n")
        details = "".join(f"\\ndetail {number}" for number in range(50))  # The launcher's report leaves most out.
        raise RuntimeError(f"no luck in {os.environ['HOME']}/work with {os.environ['HF_TOKEN']}{details}")
"""


@pytest.mark.slow
def test_each_trial_finds_its_fault_and_the_summary_tells_no_secret():
    private = {"HOME": "/somewhere/alice", "USER": "alice", "HF_TOKEN": "hf_abcdefgh"}
    text, _, trials = doctor(status=1, variables=plant(in_workers=FAULTS) | private | FOREIGN)
    assert [trial["passed"] for trial in trials.values()] == [True, False, False, False]
    assert "On 2 workers, the bits are not those of 1. In float32, rank 0 first" in trials["same bits"]["detail"]
    assert "without the bits of an uninterrupted run" in trials["resume"]["detail"]
    assert "SIGKILL" in trials["resume"]["output"]
    assert re.search(r"from step [2-6]$", trials["resume"]["output"])  # No warning follows that would mislead.
    assert re.search(r"rank 0: .* at \S*doctor/worker/timing.py:\d+", trials["speed"]["output"])
    assert "rank 1" in trials["speed"]["detail"]
    assert "no luck in ~/work with <hidden>" in trials["speed"]["detail"]
    assert "NCCL WARN the cause" in text
    assert "detail 49" in text
    assert text.endswith("3 of 4 trials failed.\n")
    for secret in ("alice", "hf_abcdefgh"):
        assert secret not in text + Path("out/doctor.json").read_text()


@pytest.mark.slow
def test_a_hang_does_not_stop_the_later_trials():
    text, _, trials = doctor("--timeout", 1, status=1, variables=plant("time.sleep(600)"))
    assert all("had not ended after 1 s" in trial["detail"] for trial in trials.values())
    assert "torch 2." in text


@pytest.mark.parametrize(("status", "cause"), [(0, "without a result from rank 0"), (3, "ended with status 3")])
def test_a_job_that_ends_at_once_is_a_failure(status, cause):
    _, _, trials = doctor(status=1, variables=plant(f"os._exit({status})"))
    assert not any(trial["passed"] for trial in trials.values())
    assert cause in trials["same bits"]["detail"]


STUCK = """
    import pathlib, time

    def install():
        pathlib.Path("stuck").write_text("")
        time.sleep(600)
"""


@pytest.mark.slow
@pytest.mark.parametrize(("send", "number"), [(os.killpg, signal.SIGINT), (os.kill, signal.SIGTERM)])
def test_an_interruption_leaves_nothing_behind(send, number):
    os.mkfifo("stuck")
    environment = os.environ | plant(in_workers=STUCK)
    with subprocess.Popen(DOCTOR, env=environment, stdout=subprocess.PIPE, text=True, start_new_session=True) as job:
        Path("stuck").read_text()
        processes = psutil.Process(job.pid).children(recursive=True)
        send(job.pid, number)
        assert "The doctor was interrupted" in job.stdout.read()
    assert (job.returncode, len(processes)) == (130, 3)
    assert all(not one.is_running() or one.status() == psutil.STATUS_ZOMBIE for one in processes)


@pytest.mark.parametrize(
    ("arguments", "complaint"),
    [
        (["-n", 0], "not a whole number from 1 to 1,024"),
        (["--timeout", "nan"], "not a number from 1"),
        (["--json", "."], "cannot be written"),
        (["--hosts", "a:0"], "Write HOST"),
        (["train.py"], "cannot take 'train.py'"),
    ],
)
def test_bad_arguments_are_refused_before_any_trial(arguments, complaint):
    errors = run(*DOCTOR, *arguments, status=2).stderr
    assert complaint in errors
    assert "trial 1" not in errors
