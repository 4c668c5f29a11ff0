"""How `abreast run` starts a program."""

import argparse
import json
import os
import socket
import sys
from pathlib import Path

import pytest
from commands import ABREAST, run, summary
from jobs import Job, launch, said, script

from abreast._utils import cores
from abreast.cli import run_flags
from abreast.launch.worker import preflight
from abreast.launch.worker.programs import Script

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


@pytest.mark.slow
def test_one_script_gives_the_same_bits_under_every_launcher():
    torchrun = "-m torch.distributed.run --nproc-per-node 2 --rdzv-backend c10d --rdzv-endpoint 127.0.0.1:0"
    launchers = {
        "python": [sys.executable],
        "abreast": [*ABREAST, "run", "-n", "3"],
        "without fork": [*ABREAST, "run", "-n", "2", "--start-method", "spawn"],
        "torchrun": [sys.executable, *torchrun.split(), "--local-addr", "127.0.0.1"],
    }
    for name, launcher in launchers.items():
        run(*launcher, script(TRAINING), name)
    found = [summary(name) for name in launchers]
    assert [(one["workers"], one["transport"]) for one in found] == [(1, "alone"), (3, "shm"), (2, "shm"), (2, "shm")]
    assert len({one["weights_sha256"] for one in found}) == 1


@pytest.mark.slow
@pytest.mark.parametrize(
    "target", [["my code/train.py"], ["-m", "my code.train"], ["my code"]], ids=["script", "module", "folder"]
)
def test_a_script_runs_as_under_python(target):
    text = """
        import atexit, os, pickle, signal, sys, threading, time, numpy, random, torch
        class Own: ...
        atexit.register(lambda: print("at exit", pickle.dumps(Own)))
        def outlive():
            threading.main_thread().join()  # Printed any earlier, its line could land inside another.
            time.sleep(0.1)
            print("joined")
        threading.Thread(target=outlive).start()
        print(__name__, sys.argv, sys.path[0], __file__, sorted(name for name in globals() if "__" in name))
        print(threading.active_count(), *map(signal.getsignal, (15, signal.SIGCHLD)), signal.pthread_sigmask(0, []))
        print(sys.stdout.name, sys.stdout.mode, sys.stdout.isatty(), __import__("gc").isenabled())
        torch.set_num_threads(2)
        print(torch.ones(500, 500).sum(), list(torch.utils.data.DataLoader(range(4), 2, num_workers=2)))
        unflushed = open(f"left open {os.environ.get('RANK')}", "w")
        unflushed.write(f"{torch.rand(()).item()} {numpy.random.rand()} {random.random()}")
    """
    script(text, "my code/train.py")
    script(text, "my code/__main__.py")
    arguments = [*target, "-n", "7", "--", "--help", "a b; $HOME"]
    plain = run(sys.executable, *arguments).stdout.splitlines()
    job = launch("-n", 2, *arguments)
    assert "joined" in plain
    assert said(job, 0) == said(job, 1) == plain
    assert len({draw for rank in "01" for draw in Path(f"left open {rank}").read_text().split()}) == 6


@pytest.mark.slow
@pytest.mark.parametrize("left", ["", "file = open('left', 'w'); file.write('kept')"], ids=["tidy", "untidy"])
def test_a_quick_exit_loses_nothing(left):
    text = f"""
        import ctypes, sys, torch, torch.distributed as dist
        dist.init_process_group("gloo", "file://" + sys.path[0] + "/store", rank=0, world_size=1)
        torch.nn.modules.module.register_module_forward_hook(lambda *_: None)  # It keeps the globals alive.
        {left}
        libc = ctypes.CDLL(None)
        libc.fopen.restype = ctypes.c_void_p
        libc.fputs(b"kept", ctypes.c_void_p(libc.fopen(b"from C", b"w")))
        sys.exit(7)
    """
    launch(script(text), status=7)
    assert Path("from C").read_text() == "kept"
    assert not left or Path("left").read_text() == "kept"


def test_what_c_code_prints_is_not_held_back():
    assert launch(script("import ctypes, os; ctypes.CDLL(None).puts(b'said'); os._exit(0)")).out == "said\n"


@pytest.mark.slow
def test_workers_get_torchruns_environment():
    text = """
        import json, os
        with open(f"{os.sys.argv[1]}{os.environ['RANK']}", "w") as file:
            json.dump(dict(os.environ), file)
    """
    flags = ["--nproc_per_node=2", "--max_restarts=2", "--role=trainer", "--rdzv_id=job", "--rdzv_backend=c10d"]
    flags += ["--rdzv_endpoint=127.0.0.1:0", "--local_addr=127.0.0.1", script(text)]
    run(sys.executable, "-m", "torch.distributed.run", *flags, "theirs")
    launch(*flags, "ours")
    for rank in range(2):
        ours, theirs = (json.loads(Path(f"{name}{rank}").read_text()) for name in ("ours", "theirs"))
        own_choice = {"MASTER_PORT", "TORCHELASTIC_ERROR_FILE", "OMP_NUM_THREADS", "TORCHELASTIC_USE_AGENT_STORE"}
        wanted = {name: value for name, value in theirs.items() if name not in {*os.environ, "LINES", "COLUMNS"}}
        assert {"RANK", "ROLE_NAME"} < wanted.keys() <= ours.keys()
        assert {name for name in wanted if ours[name] != wanted[name]} <= own_choice


def test_every_flag_of_torchrun_is_known():
    from torch.distributed.run import get_args_parser

    commands = argparse.ArgumentParser().add_subparsers()
    run_flags.add_to(commands)
    assert get_args_parser()._option_string_actions.keys() <= commands.choices["run"]._option_string_actions.keys()


def test_variables_stand_for_flags_and_flags_win(monkeypatch):
    for name, value in {"PET_NPROC_PER_NODE": "3", "PET_ROLE": "a", "PET_MODULE": "1", "PET_NO_PYTHON": "0"}.items():
        monkeypatch.setenv(name, value)
    script("import os; print(os.environ['WORLD_SIZE'], os.environ['ROLE_NAME'])")
    assert said(launch("--role", "b", "train"), 2) == ["3 b"]
    monkeypatch.setenv("PET_NNODES", "two")
    assert "--nnodes two (from PET_NNODES) is no number of hosts" in launch("train", status=2).err


@pytest.mark.slow
def test_auto_starts_a_worker_for_each_core_and_cores_are_shared_out(monkeypatch):
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    script("import os, torch; print(os.environ['WORLD_SIZE'], torch.get_num_threads())")
    lines = run(*ABREAST, "run", "-n", "auto", "train.py").stdout.splitlines()
    assert [line.split()[-2:] for line in lines] == [[str(cores.count()), "1"]] * cores.count()


@pytest.mark.parametrize(
    "text",
    [
        "p = argparse.ArgumentParser(); p.add_argument('--local_rank', type=int); rank = p.parse_args().local_rank",
        "p = argparse.ArgumentParser(); p.add_argument('--local-rank', default=-1); rank = p.parse_args().local_rank",
        "from options import rank",
        "rank = sys.argv[1].removeprefix('--local_rank=')",
        "argparse.ArgumentParser().parse_args(); import options; rank = options.rank",
    ],
)
def test_an_old_script_gets_its_local_rank(text):
    options = "p = argparse.ArgumentParser(); p.add_argument('--local_rank'); rank = p.parse_args().local_rank"
    script(f"import argparse; {options}", "options.py")
    job = launch("-n", 2, script(f"import argparse, sys\n{text}\nprint(rank)"))
    assert [said(job, 0), said(job, 1)] == [["0"], ["1"]]


@pytest.mark.parametrize(
    "meeting",
    [
        "os.environ.update(MASTER_ADDR='localhost', MASTER_PORT=port); dist.init_process_group()",
        "dist.init_process_group('gloo', f'tcp://127.0.0.1:{port}', rank=rank, world_size=2)",
        "dist.init_process_group('cpu:gloo', f'file://{os.getcwd()}/store{turn}', rank=rank, world_size=2)",
        "dist.init_process_group('abreast')",
    ],
)
def test_a_script_may_meet_in_its_own_way_again_and_again(meeting):
    text = f"""
        import os, sys, torch, torch.distributed as dist
        rank, port = int(os.environ["RANK"]), sys.argv[1]
        for turn in range(3):
            {meeting}
            dist.all_reduce(total := torch.ones(()))
            print(total.item(), type(dist.group.WORLD).__module__)
            dist.destroy_process_group()
    """
    with socket.create_server(("127.0.0.1", 0)) as taken:
        job = launch("-n", 2, script(text), taken.getsockname()[1])
    assert (said(job, 1), job.err) == (["2.0 abreast.backend.group"] * 3, "")


@pytest.mark.slow
def test_a_script_may_spawn_its_own_workers():
    text = """
        import os, torch, torch.distributed as dist, torch.multiprocessing as mp
        class Result(tuple): ...
        def work(rank, results):
            os.environ.update(MASTER_ADDR="localhost", MASTER_PORT="12355")
            dist.init_process_group("gloo", rank=rank, world_size=2)
            dist.all_reduce(total := torch.ones(()))
            results.put(Result((total.item(), type(dist.group.WORLD).__module__)))
        if __name__ == "__main__":
            mp.spawn(work, (results := mp.get_context("spawn").SimpleQueue(),), nprocs=2)
            print(*results.get(), isinstance(results.get(), Result))
    """
    assert launch(script(text)).out == "2.0 abreast.backend.group True\n"


def test_ranks_of_two_jobs_can_meet_at_a_scripts_own_loopback_port():
    text = """
        import sys, psutil, torch, torch.distributed as dist
        dist.init_process_group("gloo", f"tcp://localhost:{sys.argv[1]}", rank=int(sys.argv[2]), world_size=2)
        print({link.laddr.ip for link in psutil.Process().net_connections() if link.status == "LISTEN"})
        dist.barrier()
    """
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    with Job(script(text), port, 0) as first, Job("train.py", port, 1) as second:
        assert first.finish().out == second.finish().out == "{'127.0.0.1'}\n"


@pytest.mark.parametrize(
    ("before", "fresh"),
    [
        ("os.environ['OMP_NUM_THREADS'] = '3'", True),
        ("os.environ.setdefault('TORCH_LOGS', 'dynamo')", True),
        ("os.environ.update(MKL_NUM_THREADS='1')", True),
        ("os.environ[name] = '1'", True),
        ("from prepare import threads", True),
        ("from dotenv import load_dotenv", True),
        ("os.environ['CUDA_VISIBLE_DEVICES'] = os.environ['OMP_NUM_THREADS']", False),
        ("import torch.nn; os.environ['OMP_NUM_THREADS'] = '3'", False),
        ("import torch; os.environ['TORCH_COMPILE_DISABLE'] = '1'", True),
        ("import torch, caches", True),
        ("env = os.environ; env['OMP_NUM_THREADS'] = '3'", True),
        ("import prepare.deep.module", True),
        ("import model; os.environ['OMP_NUM_THREADS'] = '3'", False),
        ("this is no Python", False),
    ],
)
def test_a_script_that_prepares_for_torchs_import_needs_a_fresh_interpreter(before, fresh):
    script("from os import environ\nenviron['OMP_NUM_THREADS'] = '3'", "prepare/threads.py")
    script("from .. import threads", "prepare/deep/module.py")
    script("import os; os.environ.setdefault('TORCHINDUCTOR_CACHE_DIR', 'cache')", "caches.py")
    script("import torch", "model.py")
    assert preflight.needs_fresh_interpreter(Script(script(f"import os\n{before}\nimport torch"), ())) is fresh


def test_a_scripts_own_module_is_not_hidden_by_one_that_the_launcher_has_loaded():
    script("OWN = True", "psutil.py")
    assert launch(script("import psutil; print(psutil.OWN)")).out == "True\n"


@pytest.mark.parametrize(
    ("fault", "status", "expected"),
    [
        ("1 / 0", 1, ["rank 1 failed", 'train.py", line 4', "ZeroDivisionError"]),
        ("os.kill(os.getpid(), 9)", 137, ["rank 1 was killed by SIGKILL"]),
        ("run.batches([], size=1, micro=1)", 1, ["rank 1 stopped at train.py:4: The data set is empty"]),
        ("run.attach()", 1, ["out of step", "rank 1: run.attach (train.py:4)", "run.gather (train.py:5)"]),
    ],
)
def test_a_failure_in_a_run_is_told_once(fault, status, expected):
    text = f"""
        import os, abreast
        with abreast.start() as run:
            if run.rank == 1:
                {fault}
            run.gather(None)
    """
    report = launch("-n", 3, script(text), status=status).err
    assert [report.count(part) for part in ["abreast: ", *expected]] == [1] * (len(expected) + 1), report


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("run -n 0 train.py", "number of workers is 0"),
        ("run -n 99999 train.py", "at most 1,024"),
        ("run -n 2 missing.py", "no file 'missing.py'"),
        ("run -n 2", "no script"),
        ("run -n many train.py", "'many' is no number of workers"),
        ("run -n gpu train.py", "torch finds none"),
        ("run --max-restart 2 train.py", "Did you mean --max-restarts?"),
        ("run --hang-timeout nan train.py", "'nan' is not a number"),
        ("run --node_rank=1 train.py", "--node-rank 1 needs more hosts than one"),
        ("run --local-addr other.invalid train.py", "--local-addr other.invalid is not an address of this host"),
        ("run --rdzv-backend etcd train.py", "--rdzv-backend etcd cannot be honoured"),
        ("run --numa-binding node train.py", "--numa-binding node cannot be honoured"),
        ("run --tee 4 train.py", "--tee 4 names no streams"),
        ("run --log-dir train.py train.py", "Logs cannot go to 'train.py'"),
        ("run --signals-to-handle SIGKILL train.py", "cannot take 'SIGKILL'"),
        ("run --no-python train.py", "no executable 'train.py'"),
        ("train cifar", "invalid choice"),
        ("train mnist -n 2 --micro 0", "--micro is 0"),
    ],
)
def test_a_bad_command_is_refused(arguments, message):
    script(TRAINING)
    command, *rest = arguments.split()
    assert message in launch(*rest, command=command, status=2).err


def test_too_few_gpus_are_found_before_any_worker_runs(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0")
    job = launch("-n", 2, "--virtual-local-rank", "--log-dir", "logs", script("pass"), status=2)
    assert "CUDA_VISIBLE_DEVICES names 1" in job.err
    assert not Path("logs").exists()


@pytest.mark.parametrize("command", [[], ["run"], ["train"]])
def test_help_does_not_import_torch(command):
    done = run(sys.executable, "-X", "importtime", "-m", "abreast", *command, "--help")
    assert "usage: abreast" in done.stdout
    assert "argparse" in done.stderr
    assert "torch" not in done.stderr
