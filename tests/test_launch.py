"""`abreast run` and `spawn`."""

import os
import signal
import subprocess
import sys
from pathlib import Path
from textwrap import dedent

import psutil
import pytest
from commands import ABREAST, run, summary

import abreast

TRAINING = """
import sys, torch, abreast
with abreast.start(sys.argv[1]) as run:
    model = torch.nn.Sequential(torch.nn.Linear(3, 9), torch.nn.Dropout(), torch.nn.Linear(9, 1))
    optimizer = torch.optim.AdamW(model.parameters())
    run.attach(model=model, optimizer=optimizer)
    for batch in run.batches(torch.randn(50, 3), size=16, micro=3):
        for x in batch:
            batch.backward(model(x).mean())
        optimizer.step()
        optimizer.zero_grad()
"""


def script(text, name="train.py"):
    Path(name).parent.mkdir(exist_ok=True)
    Path(name).write_text(dedent(text).lstrip())
    return name


def test_one_script_gives_the_same_bits_under_every_launcher():
    without_fork = "import abreast.launch.job as j, abreast.cli as c; j.FORK_IS_SAFE = False; c.main()"
    torchrun = "-m torch.distributed.run --nproc-per-node 2 --rdzv-backend c10d --rdzv-endpoint 127.0.0.1:0"
    launchers = {
        "python": [sys.executable],
        "abreast": [*ABREAST, "run", "-n", "3"],
        "without fork": [sys.executable, "-c", without_fork, "run", "-n", "2"],
        "torchrun": [sys.executable, *torchrun.split(), "--local-addr", "127.0.0.1"],
    }
    for name, launcher in launchers.items():
        run(*launcher, script(TRAINING), name)
    found = [summary(name) for name in launchers]
    assert [(one["workers"], one["transport"]) for one in found] == [(1, "alone"), (3, "shm"), (2, "shm"), (2, "shm")]
    assert len({one["weights_sha256"] for one in found}) == 1


@pytest.mark.parametrize("target", [["my code/train.py"], ["-m", "my code.train"]], ids=["script", "module"])
def test_a_script_runs_as_under_python(target):
    text = """
        import atexit, os, pickle, sys, numpy, torch, torch.distributed as dist
        class Own: ...
        atexit.register(lambda file: print("facts", __name__, sys.argv, sys.path[0], file, pickle.dumps(Own)), __file__)
        print("draws", torch.rand(()).item(), numpy.random.rand())
        torch.set_num_threads(2)
        torch.ones(500, 500).sum()
        if "RANK" in os.environ:
            dist.init_process_group("gloo")
            dist.barrier()
            dist.destroy_process_group()
    """
    script(text, "my code/train.py")
    arguments = [*target, "-n", "7", "--help", "a b; $HOME"]
    plain = sorted(run(sys.executable, *arguments).stdout.splitlines())
    first, second, *facts = sorted(run(*ABREAST, "run", "-n", 2, *arguments).stdout.splitlines())
    assert facts == [plain[1]] * 2
    assert set(first.split()) & set(second.split()) == {"draws"}


@pytest.mark.parametrize(
    ("fault", "status", "expected"),
    [
        ("1 / 0", 1, ["rank 1 failed", 'train.py", line 4', "ZeroDivisionError"]),
        ("os.kill(os.getpid(), 9)", 137, ["rank 1 was killed by SIGKILL"]),
        ("os._exit(3)", 3, ["rank 1 exited with status 3"]),
        ("raise SystemExit(3)", 3, ["rank 1 exited with status 3"]),
        ("run.batches([], size=1, micro=1)", 1, ["rank 1 stopped at train.py:4: The data set is empty"]),
        ("run.attach()", 1, ["out of step", "rank 1: run.attach (train.py:4)", "run.gather (train.py:5)"]),
    ],
)
def test_a_failure_is_told_once(fault, status, expected):
    text = f"""
        import os, abreast
        with abreast.start() as run:
            if run.rank == 1:
                {fault}
            run.gather(None)
    """
    said = run(*ABREAST, "run", "-n", 3, script(text), status=status).stderr
    assert [said.count(part) for part in ["abreast: ", *expected]] == [1] * (len(expected) + 1), said
    assert "abreast/launch" not in said


def test_a_worker_that_never_starts_is_named_and_its_children_are_ended():
    text = """
        import os, subprocess, abreast
        if os.environ["RANK"] == "1":
            subprocess.Popen(["sleep", "600"])
        else:
            with abreast.start():
                pass
    """
    said = run(*ABREAST, "run", "-n", 2, script(text), status=1, timeout=90).stderr  # `sleep` holds the pipes.
    assert said.startswith("abreast: Rank 1 exited without calling abreast.start")


@pytest.mark.parametrize(
    ("victim", "number"),
    [("launcher", signal.SIGKILL), ("launcher", signal.SIGTERM), ("group", signal.SIGINT), ("worker", signal.SIGKILL)],
)
def test_nothing_outlives_a_job(victim, number):
    text = """
        import os, time, abreast
        with abreast.start() as run:
            for batch in run.batches(range(99), size=2, micro=1, loaders=1):
                if run.gather(None) and run.rank == 0:
                    print(os.getpid())
                time.sleep(600)
    """
    command = [*ABREAST, "run", "-n", "2", script(text)]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, start_new_session=True) as launcher:
        try:
            worker = int(launcher.stdout.readline())
            family = psutil.Process(launcher.pid).children(recursive=True)
            sockets = [link for p in [psutil.Process(launcher.pid), *family] for link in p.net_connections()]
            assert len(family) == 4
            assert {link.laddr.ip for link in sockets if link.status == psutil.CONN_LISTEN} == {"127.0.0.1"}
            os.kill({"launcher": launcher.pid, "group": -launcher.pid, "worker": worker}[victim], number)
            # All of them hold these pipes, which therefore close only when the last has gone.
            _, said = launcher.communicate(timeout=30)
        finally:
            launcher.kill()
    assert launcher.returncode in (-number, 128 + number)
    assert b"Traceback" not in said


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("run -n 0 train.py", "number of workers is 0"),
        ("run -n 99999 train.py", "at most 1,024"),
        ("run -n 2 missing.py", "no file 'missing.py'"),
        ("run -n 2", "no script"),
        ("run --nnodes=2 train.py", "no option '--nnodes=2'"),
        ("train cifar", "invalid choice"),
        ("train mnist -n 2 --micro 0", "--micro is 0"),
    ],
)
def test_a_bad_command_is_refused(arguments, message):
    script(TRAINING)
    assert message in run(*ABREAST, *arguments.split(), status=2).stderr


@pytest.mark.parametrize("command", [[], ["run"], ["train"]])
def test_help_does_not_import_torch(command):
    done = run(sys.executable, "-X", "importtime", "-m", "abreast", *command, "--help")
    assert "usage: abreast" in done.stdout
    assert "argparse" in done.stderr
    assert "torch" not in done.stderr


def test_spawn_needs_no_main_guard_and_works_after_threads_have_run():
    text = """
        import abreast, torch
        torch.set_num_threads(2)
        torch.ones(500, 500).sum()
        class Result(list): ...
        def work(offset):
            with abreast.start(threads=2) as run:
                return Result(run.gather(run.rank + offset + torch.zeros(500, 500).sum().item()))
        result = abreast.spawn(work, 3, 10)
        print(isinstance(result, Result), result)
    """
    assert run(sys.executable, "-", input=dedent(text)).stdout == "True [10.0, 11.0, 12.0]\n"


def test_spawn_raises_the_failing_ranks_traceback():
    def work():
        with abreast.start() as run:
            run.gather({0: "fine"}[run.rank])

    with pytest.raises(abreast.WorkerError, match=r'(?s)rank 1 failed.*test_launch.py.*\{0: "fine"\}.*KeyError: 1'):
        abreast.spawn(work, 2)


def test_spawn_refuses_what_it_cannot_send():
    with pytest.raises(abreast.UsageError, match="cannot be sent"):
        abreast.spawn(print, 2, (number for number in range(3)))


def test_spawn_does_not_recurse_through_an_unguarded_module():
    script("import abreast\ndef work(): ...\nabreast.spawn(work, 1)\n", "unguarded.py")
    assert "calls spawn again" in run(sys.executable, "-c", "import unguarded", status=1).stderr
