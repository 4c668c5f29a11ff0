"""What the checker and the studies share: the probes' config, the wrappers, and the runner of a trial."""

import os
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest
from jobs import script

from abreast._utils.patching import observe, patch
from abreast.instrument.trial import ProbeConfig, Trial
from abreast.launch import file_rollback


@dataclass(frozen=True)
class ToyConfig(ProbeConfig):
    module = "toy.probe"
    steps: int | None


def test_a_config_passes_through_the_environment(monkeypatch):
    config = ToyConfig(Path("some folder"), None)
    for name, value in config.to_environment().items():
        monkeypatch.setenv(name, value)
    assert ToyConfig.from_environment() == config
    assert "toy.probe" in config.to_environment().values()


def test_callbacks_run_in_order_and_only_always_follows_an_error():
    owner, seen = SimpleNamespace(invert=lambda number: 1 / number), []
    observe(
        owner,
        "invert",
        before=lambda number: f"token {number}",
        after=lambda result, number: seen.append(("after", result, number)),
        always=lambda token, result: seen.append((token, result)),
    )
    assert owner.invert(2) == 0.5
    with pytest.raises(ZeroDivisionError):
        owner.invert(0)
    assert seen == [("token 2", 0.5), ("after", 0.5, 2), ("token 0", None)]


def test_a_function_that_this_torch_lacks_is_skipped():
    owner = SimpleNamespace()
    patch(owner, "missing", lambda original: print)
    assert vars(owner) == {}


def test_a_trial_gives_the_status_and_the_errors_of_a_job_that_ends():
    trial = Trial("trial-", os.getcwd())
    trial.spawn(["no-such-command"], {})
    assert trial.wait(lambda: False, 120, 0.02) == 2
    assert "no-such-command" in trial.error_file.read_text()
    trial.remove_folder()
    assert not trial.folder.exists()


def test_a_trial_kills_its_job_once_it_is_done():
    text = "import os, time; os.symlink(str(os.getpid()), os.environ['PID_LINK']); time.sleep(600)"
    trial = Trial("trial-", os.getcwd())
    trial.spawn(["run", "-n", "1", script(text)], {"PID_LINK": "pid"})
    assert trial.wait(Path("pid").is_symlink, 120, 0.02) is None
    worker = int(os.readlink("pid"))
    assert worker not in [p.pid for p in psutil.process_iter(["status"]) if p.info["status"] != psutil.STATUS_ZOMBIE]


def test_a_trial_kills_a_job_that_takes_too_long():
    before = set(psutil.Process().children())
    trial = Trial("trial-", os.getcwd())
    trial.spawn(["run", "-n", "1", script("import time; time.sleep(600)")], {})
    with pytest.raises(TimeoutError):
        trial.wait(lambda: False, 0.1, 0.02)
    assert set(psutil.Process().children()) <= before


def test_what_native_code_wrote_to_a_new_folder_goes_and_what_it_moved_there_stays():
    Path("trial").mkdir()
    Path("notes").write_text("weeks of work")
    text = """
        import os, pathlib
        from abreast.launch.file_rollback import FileBackup
        FileBackup(pathlib.Path("trial"), lambda: True).install()
        os.makedirs("out/new")
        os.makedirs("out/old")
        os.system("echo weights > out/new/model; mv notes out/old")
    """
    subprocess.run([sys.executable, script(text)], check=True)
    assert file_rollback.restore(Path("trial")).removed == [Path("out/new/model").resolve()]
    assert sorted(map(str, Path("out").rglob("*"))) == ["out/old", "out/old/notes"]
