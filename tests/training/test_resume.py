"""Whatever ends a run, the same command finishes it with the bits and the history of an uninterrupted one."""

import os
import signal
import sys
from functools import partial
from pathlib import Path

import pytest
import torch
from commands import document, history, run, summary
from jobs import Job, launch, script
from loops import LOOPS, Noisy, held_iterator, loop_for_each_epoch, network, one_loop, short_epochs, update, zipped
from resumes import CrashError, files_in, outcome, plain, train
from simulated.setups import ALONE, SETUPS
from workers import outcomes, rank, results

import abreast


@pytest.mark.slow
@pytest.mark.parametrize("name", LOOPS)
def test_a_crash_at_every_step_changes_nothing(name, capsys):
    train(LOOPS[name], "straight")
    for step in range(1, 13):
        train(LOOPS[name], "crashed", step, save_every=1 + step % 3)
    train(LOOPS[name], "crashed")
    assert outcome("crashed") == outcome("straight")
    attempts = document("crashed")["attempts"]
    assert [attempt["state"] for attempt in attempts] == ["failed"] * 12 + ["finished"]
    assert attempts[-1]["from_step"] >= 10

    before = files_in("crashed")
    train(LOOPS[name], "crashed")
    assert "is finished, at step 12" in capsys.readouterr().err
    assert files_in("crashed") == before


@pytest.mark.filterwarnings("error:Detected call")
@pytest.mark.parametrize("loop", [short_epochs, zipped, held_iterator])
def test_loops_that_are_left_resume_alike(loop):
    train(loop, "straight")
    for step in [*range(1, 13), None]:
        train(loop, "crashed", step, save_every=1 if loop is held_iterator else 4, maximize="best")
    assert outcome("crashed") == outcome("straight")


@pytest.mark.parametrize("loop", [short_epochs, zipped, held_iterator, one_loop])
def test_a_failure_after_the_last_checkpoint_only_needs_the_summary(loop, monkeypatch):
    def fail(*_):
        raise CrashError

    train(loop, "straight")
    with monkeypatch.context() as patch:
        patch.setattr("abreast.tracking.attempt.AttemptRecorder.write_summary", fail)
        train(loop, "crashed")
    train(loop, "crashed")
    assert outcome("crashed") == outcome("straight")


@pytest.mark.parametrize("name", ["one loop", "a stream that counts its epochs", "gradients kept over batches"])
def test_the_number_of_workers_and_the_transport_may_change(name, tmp_path):
    results(1, train, LOOPS[name], tmp_path / "straight")
    for workers, transport, step in [(2, "shm", 4), (3, "gloo", 8), (4, "shm", None)]:
        results(workers, train, LOOPS[name], tmp_path / "moved", step, transport=transport)
    assert outcome("moved") == outcome("straight")


@pytest.mark.slow
@pytest.mark.parametrize("name", LOOPS)
def test_they_may_change_on_a_device_too(name, tmp_path):
    ALONE.agreed(train, LOOPS[name], tmp_path / "straight")
    for setup, step in [(SETUPS["2 staged"], 3), (SETUPS["3 on NCCL"], 7), (ALONE, 9), (SETUPS["4 on NCCL"], None)]:
        setup.agreed(train, LOOPS[name], tmp_path / "moved", step)
    assert outcome("moved") == outcome("straight")


def test_a_run_moves_between_the_cpu_and_a_device(tmp_path):
    for devices, step in [(0, 3), (2, 5), (0, None)]:
        results(2, train, plain, tmp_path / "run", step, devices=devices)
    assert [attempt["from_step"] for attempt in document("run")["attempts"]] == [0, 2, 4]
    assert summary("run")["steps"] == 8


@pytest.mark.parametrize("loop", [one_loop, loop_for_each_epoch])
def test_more_epochs_may_be_asked_for(loop):
    train(partial(loop, epochs=3), "straight")
    for epochs in (1, 3, 2):
        train(partial(loop, epochs=epochs), "extended")
    assert outcome("extended") == outcome("straight")


def test_events_and_layers_are_cut_back_too():
    from tensorboard.backend.event_processing.event_file_loader import LegacyEventFileLoader

    def events(folder):
        loaded = (LegacyEventFileLoader(str(file)).Load() for file in sorted(Path(folder, "tensorboard").iterdir()))
        return [(event.step, event.summary) for some in loaded for event in some if event.HasField("summary")]

    for folder, step in [("straight", None), ("crashed", 4), ("crashed", 12), ("crashed", None)]:
        train(one_loop, folder, step, save_every=4, layer_stats=1)
    assert history("crashed", "layers.jsonl") == history("straight", "layers.jsonl")
    assert events("crashed") == events("straight")
    assert len(events("straight")) > 24


def test_skipped_samples_are_not_loaded():
    class Counted(Noisy):
        def __getitem__(self, index):
            loaded.append(index)
            return super().__getitem__(index)

    loaded = []
    train(partial(plain, data=Counted(48)), "run", 6)
    skipped, loaded = loaded[:24], []
    train(partial(plain, data=Counted(48)), "run")
    assert sorted(skipped + loaded) == list(range(48))


class Made(torch.utils.data.Dataset):
    def __init__(self, make):
        self.make = make

    def __len__(self):
        return 23

    def __getitem__(self, index):
        return self.make(index) + torch.arange(4.0)


def other_rows():
    data = Noisy()
    data.rows += 1
    return data


@pytest.mark.parametrize(
    ("first", "second", "words"),
    [
        ({}, {"seed": 1}, "the seed was 0 and is now 1"),
        ({}, {"size": 7}, "the batch size was 6 and is now 7"),
        ({}, {"micro": 3}, "the micro-batch size was 2 and is now 3"),
        ({}, {"data": Noisy(24)}, "the data set's length was 23 and is now 24"),
        ({}, {"data": other_rows()}, "the data set's content has changed"),
        ({"data": Made(float)}, {"data": Made(lambda index: -index)}, "other samples for the next batch"),
        ({}, {"build": lambda: network().append(torch.nn.Tanh())}, "model.4 was absent and is now Tanh"),
        ({}, {"build": lambda: torch.nn.Sequential(torch.nn.Linear(4, 4))}, r"0.weight was float32 \[6, 4\] and is"),
        ({}, {"kind": torch.optim.SGD}, "optimizer was Adam and is now SGD"),
    ],
)
def test_a_change_is_refused_by_name_unless_it_is_forced(first, second, words, capsys):
    train(partial(plain, **first), "run", 4)
    before, seed = files_in("run"), second.get("seed", 0)
    changed = partial(plain, **{key: value for key, value in second.items() if key != "seed"})
    with pytest.raises(abreast.UsageError, match=f"cannot be resumed, since .*{words}.*force"):
        train(changed, "run", seed=seed)
    assert files_in("run") == before
    train(changed, "run", seed=seed, resume="force")
    assert "resuming although" in capsys.readouterr().err
    assert (summary("run")["steps"], document("run")["attempts"][-1]["from_step"]) == (8, 2)


def test_data_that_differs_at_every_load_is_no_change():
    for step in (4, None):
        train(partial(plain, data=Made(lambda _: os.urandom(4)[0] + os.urandom(1)[0] / 256)), "run", step)
    assert summary("run")["steps"] == 8


def test_a_cache_in_the_data_set_is_no_change():
    for step in (4, None):
        data = Noisy()
        data.cache, data.counts, data.rest = [step] * 23, torch.full((23,), step or 0), {step or 0: torch.rand(99)}
        train(partial(plain, data=data), "run", step)
    assert summary("run")["steps"] == 8


def test_an_optimizer_or_scheduler_that_is_not_attached_is_named(capsys):
    def kind(parameters, lr):
        return torch.optim.lr_scheduler.StepLR(torch.optim.SGD(parameters, lr), 1).optimizer

    def forgetful(run, tick):
        run.attach(model=(model := network()))
        optimizer = torch.optim.Adam(model.parameters())
        for batch in run.batches(Noisy(), size=6, micro=2):
            update(run, batch, model, optimizer, tick)

    for name in ("one loop", "phases"):
        train(LOOPS[name], name)
    assert "not attached" not in capsys.readouterr().err
    train(partial(plain, kind=kind), "run")
    assert "the scheduler of the SGD optimizer is not attached" in capsys.readouterr().err
    train(forgetful, "other")
    assert "the Adam optimizer is not attached" in capsys.readouterr().err


def test_what_only_voids_the_promise_is_said_in_a_line(capsys):
    train(plain, "run", 4)
    train(partial(plain, lr=0.2), "run", threads=2)
    assert capsys.readouterr().err.splitlines() == [
        "abreast: the bits may differ from an uninterrupted run's, since threads was 1 and is now 2",
        f"abreast: resuming the run in {Path('run').absolute()} from step 2",
        "abreast: the checkpoint's values stay in force, although optimizer.lr was 0.1 and is now 0.2. To use yours, "
        'pass resume="adapt" (--resume adapt for a recipe, or ABREAST_RESUME=adapt)',
    ]


def test_never_begins_anew_and_keeps_the_earlier_run():
    train(plain, "run")
    before = outcome("run")
    train(plain, "run", seed=1, resume="never")
    assert outcome("run/earlier-1") == before != outcome("run")


def test_despite_never_a_restart_resumes_the_run_of_its_own_launch_and_no_other(monkeypatch):
    train(plain, "run")
    monkeypatch.setenv("ABREAST_LAUNCH_ID", "second")
    for restarts in "12":
        monkeypatch.setenv("TORCHELASTIC_RESTART_COUNT", restarts)
        train(plain, "run", resume="never")
        assert [path.name for path in Path("run").glob("earlier-*")] == ["earlier-1"]


def test_a_loop_that_was_left_goes_on():
    def leaving(run, tick, at):
        model = network()
        run.attach(model=model, optimizer=(optimizer := torch.optim.Adam(model.parameters())))
        for batch in run.batches(Noisy(), size=6, micro=2, epochs=2):
            update(run, batch, model, optimizer, tick)
            if run.step == at:
                break

    for folder, at in [("straight", None), ("left", 3), ("left", None)]:
        train(partial(leaving, at=at), folder, save_every=None)
    assert outcome("left") == outcome("straight")


def test_a_second_job_on_a_live_folder_is_refused_on_all_its_workers(tmp_path):
    with abreast.start("run"):
        for error in outcomes(2, train, plain, tmp_path / "run"):
            assert f"is live, in process {os.getpid()}" in str(error)
        with pytest.raises(abreast.UsageError, match="is live"):
            train(plain, "run")
    train(plain, "run")


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT, signal.SIGUSR1])
def test_a_signal_to_any_worker_saves_at_the_steps_end(number, tmp_path):
    def work():
        try:
            with abreast.start(tmp_path / "run") as run:
                plain(run, lambda run: run.step == 3 and rank() == 1 and os.kill(os.getpid(), number))
        except (SystemExit, KeyboardInterrupt) as stop:
            return repr(stop)

    expected = {signal.SIGTERM: "SystemExit(143)", signal.SIGINT: "KeyboardInterrupt()"}.get(number)
    assert results(2, work) == [expected] * 2
    assert document("run")["state"] == ("interrupted" if expected else "finished")
    assert sorted(os.listdir("run/checkpoints")) == ["step-00000004"] + ["step-00000008"] * (not expected)


def test_the_signal_to_save_spares_a_process_that_the_script_has_forked():
    with abreast.start("run"):
        if not (child := os.fork()):
            os.kill(os.getpid(), signal.SIGUSR1)
            os._exit(7)
        assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 7


@pytest.mark.slow
def test_ctrl_c_and_restarts_under_the_launcher():
    text = f"""
        import os, sys, time, abreast
        sys.path.append({str(Path(__file__).parents[1] / "helpers")!r})
        from loops import one_loop
        def tick(run):
            if run.step == 3 and run.rank == 0 and sys.argv[2] == "pause":
                print("ready")
                sys.stdin.readline()
            if run.step == 9 and run.rank == 1 and os.environ["TORCHELASTIC_RESTART_COUNT"] == "0":
                os.kill(os.getpid(), 9)
        with abreast.start(sys.argv[1], save_every=5) as run:
            one_loop(run, tick, loaders=1)
    """
    launch(script(text), "straight", "go")
    with Job("-n", 2, "train.py", "run", "pause") as job:
        job.expect("ready")
        os.killpg(job.pid, signal.SIGINT)
        job.expect("saving at the end of this step")
        job.type("\n")
        assert "Traceback" not in job.finish(130).err
    launch("-n", 3, "--max-restarts", 1, "train.py", "run", "go")
    assert outcome("run") == outcome("straight")
    assert [attempt["from_step"] for attempt in document("run")["attempts"]][:2] == [0, 4]


@pytest.mark.slow
def test_kills_at_random_moments():
    kills = Path(__file__).parents[2] / "benchmarks/kills.py"
    assert "5 kills" in run(sys.executable, kills, "--kills", 5, "--seed", 1).stdout
