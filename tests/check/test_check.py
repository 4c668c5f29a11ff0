"""`abreast check` as a command: its bounds, the user's files, and scripts that fail."""

import os
import signal
from importlib.util import find_spec
from pathlib import Path

import pytest
import torch
from checks import HEAD, check, copy_common
from jobs import Job, launch, line_of, script

from abreast.check.rules.removed import REPLACEMENTS

LONG = """
    rank, _ = join()
    model, optimizer = wrapped()
    train, test = torch.utils.data.random_split(table(40_000), [30_001, 9_999])  # split
    loader = DataLoader(train, 8, sampler=DistributedSampler(train))  # One batch shows the order, on any machine.
    for epoch in range(5):
        for x, y in loader:  # loop
            step(model, optimizer, x, y)
        with torch.no_grad():
            for x, _ in sharded(test, 2):
                model(x)
        if rank == 0:
            torch.save(model.state_dict(), "best.pt")
            torch.save(model.state_dict(), f"epoch-{epoch}.pt")
    print("the end")
"""


@pytest.mark.parametrize(("flags", "most_steps"), [(["--steps", 12], 12), (["--seconds", 2], 7500)])
def test_a_long_job_is_shortened_and_the_users_files_are_kept(flags, most_steps):
    Path("best.pt").write_text("weeks of work")
    report, job = check(LONG, *flags, status=1)
    errors = [("eval-leak", "error", line_of("# split")), ("same-order", "error", line_of("# loop"))]
    assert [one for one in report["found"] if one[1] == "error"] == errors
    assert report["shortened"]
    assert report["steps"] <= most_steps
    assert Path("best.pt").read_text() == "weeks of work"
    assert not list(Path().glob("epoch-*"))
    assert "really runs" in job.err
    assert "Put back as they were: best.pt" in " ".join(job.out.split())


def test_a_shortened_epoch_keeps_uneven_counts_and_spares_a_bare_next():
    text = """
        rank, _ = join()
        model, optimizer = wrapped()
        batches = iter(DataLoader(table(9000, seed=rank), 2))
        for _ in range(8):
            step(model, optimizer, *next(batches))
        for x, y in DataLoader(table(9000 + 2 * rank, seed=rank), 2):  # loop
            step(model, optimizer, x, y)
        dist.barrier()
    """
    assert check(text, "--steps", 15, status=1)[0]["found"] == [("collective-mismatch", "error", line_of("# loop"))]


def test_a_whole_run_keeps_its_new_files_and_says_what_it_could_not_check():
    text = """
        rank, _ = join()
        model, optimizer = wrapped()
        for x, y in sharded(table(96)):
            step(model, optimizer, x, y)
        for turn in range(3):
            if rank == turn:
                open("log.txt", "w").close()
            dist.barrier()
    """
    report, job = check(text, "-n", 3, "--strict", status=1)
    assert [(one["kind"], one["level"], one["ranks"]) for one in report["findings"]] == [
        ("write-race", "warning", [0, 1, 2])
    ]
    assert Path("log.txt").exists()
    assert {"kind": "same-order", "reason": "no second epoch was seen"} in report["not_checked"]
    assert "eval-leak: no evaluation was seen" in job.out


@pytest.mark.slow
@pytest.mark.parametrize(
    ("forward", "end", "status", "words"),
    [
        ("model.module", "1 / (rank - 1)", 1, "rank 1 failed at"),
        ("model", "1 / (rank - 1)", 2, "ZeroDivisionError"),
        ("model", "rank and os.kill(os.getpid(), 9)", 2, "rank 1 was killed by SIGKILL"),
        ("model", "time.sleep(600 * rank)", 2, "the job hangs"),
    ],
)
def test_a_script_that_fails_gets_its_findings_so_far(forward, end, status, words):
    text = f"""
        rank, _ = join()
        model, optimizer = wrapped()
        for x, y in sharded(table()):
            step({forward}, optimizer, x, y)
        dist.barrier()  # Around DDP, nothing else keeps rank 1 from failing before rank 0 has trained.
        {end}
        dist.barrier()
    """
    report, job = check(text, "--hang-timeout", 1.5, status=status)
    assert [kind for kind, *_ in report["found"]] == ["replicas-diverge"] * (status == 1)
    assert words in report["obstacle"]
    assert "The check is incomplete" in job.out


def test_a_script_that_trains_nothing_is_no_pass():
    report, _ = check("print('hello')", status=2)
    assert "0 ranks made a backward pass" in report["obstacle"]


def test_ctrl_c_puts_the_files_back_and_reports():
    Path("best.pt").write_text("weeks of work")
    copy_common()
    text = HEAD + "torch.save(1, 'best.pt'); print('saved'); time.sleep(600)"
    with Job(script(text), command="check") as job:
        job.expect("saved", 2)
        os.killpg(job.pid, signal.SIGINT)
        assert "It was interrupted" in job.finish(None).out
    assert job.status in (1, 2)
    assert Path("best.pt").read_text() == "weeks of work"


def test_removed_calls_are_named_with_their_replacements():
    text = """
        join()
        dist.all_reduce_multigpu([torch.ones(1)])  # first
        dist.broadcast_multigpu([torch.ones(1)], 0)  # second
    """
    report, job = check(text, status=1)
    assert report["found"] == [
        ("removed-call", "error", line_of("# first")),
        ("removed-call", "warning", line_of("# second")),
    ]
    assert "Fix: dist.all_reduce(tensor)" in job.out
    assert not any(find_spec(name) if "." in name else hasattr(torch.distributed, name) for name in REPLACEMENTS)


@pytest.mark.slow
def test_a_rank_in_the_arguments_and_a_compiled_model():
    text = """
        import sys
        dist.init_process_group("gloo", "tcp://localhost:29513", rank=int(sys.argv[1]), world_size=int(sys.argv[2]))
        model, optimizer = wrapped()
        model, scripted = torch.compile(model, backend="eager"), torch.jit.script(nn.Dropout(0.0))
        for x, y in DataLoader(table(), 8):
            step(model, optimizer, scripted(x), y)
    """
    assert [kind for kind, *_ in check(text, status=1, arguments=["{rank}", "{world_size}"])[0]["found"]] == [
        "same-data"
    ]


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["missing.py"], "There is no file 'missing.py'"),
        (["-n", 1, "common.py"], "at least 2"),
        (["--json", ".", "common.py"], "cannot be written"),
        (["--step", "common.py"], "no option '--step'"),
    ],
)
def test_a_bad_command_is_explained(arguments, words):
    copy_common()
    assert words in launch(*arguments, command="check", status=2).err


@pytest.mark.parametrize(
    ("model", "sync", "found"),
    [
        ("wrapped()[0].module", "pass", [("replicas-diverge", "error")]),
        ("network()", "number % 8 or average(p.data for p in model.parameters())", [("replicas-diverge", "note")]),
    ],
    ids=["around the wrapper", "local SGD"],
)
def test_an_epoch_is_not_cut_before_its_updates_and_averages(model, sync, found):
    text = f"""
        join()
        model = {model}
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        for epoch in range(9):
            for number, (x, y) in enumerate(sharded(table(400), 2), 1):
                F.cross_entropy(model(x), y).backward()
                if number % 4 == 0:
                    optimizer.step()
                    optimizer.zero_grad()
                {sync}
    """
    assert [one[:2] for one in check(text, "--steps", 8, status=None)[0]["found"]] == found


@pytest.mark.slow
def test_a_whole_run_keeps_the_last_version_of_its_own_file_and_leaves_no_store_behind():
    text = """
        dist.init_process_group("gloo", f"file://{os.getcwd()}/store", rank=int(os.environ["RANK"]), world_size=2)
        model, optimizer = wrapped()
        for number, (x, y) in enumerate(sharded(table(96))):
            if dist.get_rank() == 0:
                torch.save(number, "last.pt")
            step(model, optimizer, x, y)
    """
    check(text, "--steps", 2, "--whole-epochs")
    assert not Path("store").exists()
    assert not Path("last.pt").exists()
    check(text)
    assert torch.load("last.pt") == 5


@pytest.mark.slow
def test_accelerates_padding_with_whole_batches_is_no_shared_data():
    text = """
        accelerator = __import__("accelerate").Accelerator(cpu=True)
        model = network()
        parts = accelerator.prepare(model, torch.optim.SGD(model.parameters(), 0.1), DataLoader(table(50), 8, True))
        for x, y in parts[2]:
            step(*parts[:2], x, y)
    """
    assert check(text)[0]["findings"] == []


def test_the_timeout_stops_a_script_that_never_trains():
    report, _ = check("time.sleep(600)", "--timeout", 1, status=2)
    assert report["ending"] == "stopped"
    assert report["obstacle"] == "the script was stopped early, since --timeout ended it after 1 s"


def test_a_script_that_starts_its_own_workers_is_run_again_once():
    text = """
        def work(rank):
            dist.init_process_group("gloo", f"file://{os.getcwd()}/store", rank=rank, world_size=2)
            model, optimizer = wrapped()
            for x, y in DataLoader(table(), 8):  # loader
                step(model, optimizer, x, y)
        torch.multiprocessing.start_processes(work, nprocs=2, start_method="fork")
    """
    report, job = check(text, status=1)
    assert report["found"] == [("same-data", "error", line_of("# loader"))]
    assert "run again, once" in job.err


@pytest.mark.slow
def test_a_checkpoint_that_native_code_wrote_and_the_script_deleted_is_not_put_back():
    report, _ = check("""
        import shutil
        rank, _ = join()
        model, optimizer = wrapped()
        for number, (x, y) in enumerate(sharded(table())):
            step(model, optimizer, x, y)
            if rank == 0:
                os.makedirs(f"out/{number}")
                os.system(f"echo weights > out/{number}/model")
                shutil.rmtree(f"out/{number - 1}", ignore_errors=True)
    """)
    assert report["put_back"] == []
    assert list(map(str, Path("out").rglob("model"))) == ["out/2/model"]


def test_the_run_on_one_worker_does_not_resume_from_the_checkpoint_of_the_first():
    report, _ = check("""
        rank, world = join()
        model, optimizer = wrapped()
        if not os.path.exists("out/last.pt"):
            for x, y in sharded(table(), 16 // world):
                optimizer.zero_grad()
                (model(x).square().mean() / world).backward()
                optimizer.step()
            if rank == 0:
                os.mkdir("out")
                torch.save(world, "out/last.pt")
    """)
    assert [kind for kind, *_ in report["found"]] == ["gradient-scale"]
    assert torch.load("out/last.pt") == 2
