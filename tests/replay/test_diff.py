import json
import shutil
import sys
from pathlib import Path

import pytest
import spiky
from commands import document
from jobs import launch
from spiky import train

from abreast import cli


@pytest.fixture
def diff(monkeypatch, capsys):
    def run(first="a", second="b", status=1):
        capsys.readouterr()
        monkeypatch.setattr(sys, "argv", ["abreast", "diff", first, second, "--json", "diff.json"])
        with pytest.raises(SystemExit) as end:
            cli.main()
        said = "".join(capsys.readouterr())
        assert end.value.code == status, said
        return said, json.loads(Path("diff.json").read_text()) if status < 2 else None

    return run


def kinds(found):
    return {cause.partition(":")[0] for cause in found["causes"]}


def edit(folder, change):
    run = document(folder)
    change(run)
    Path(folder, "run.json").write_text(json.dumps(run))


def test_runs_that_agree_as_far_as_both_go(diff):
    train("a")
    train("b", "--steps", 13)
    said, found = diff(status=0)
    assert (found["first_different_step"], found["causes"]) == (None, [])
    assert "agree up to step 13" in said
    assert "a has 20 steps, and b has 13" in said


@pytest.mark.parametrize(
    ("flags", "step", "expected", "words"),
    [
        (["--slow-down", 7], 7, {"learning rate"}, "lr is 0.05 against 0.025"),
        (["--decay", 0.1], 1, {"settings"}, "weight decay"),
        (["--seed", 1], 1, {"settings", "data"}, "seed is 0 against 1"),
        (["--micro", 8], 1, {"settings", "data"}, "micro is 4 against 8"),
        (["--flip", 11], 11, set(), "the loss is the same, but the weights after the update are not"),
    ],
)
def test_the_first_different_step_and_its_cause(diff, flags, step, expected, words):
    train("a")
    train("b", *flags)
    said, found = diff()
    assert (found["first_different_step"], kinds(found)) == (step, expected)
    assert f"part at step {step}:" in said
    assert words in said


def test_one_changed_sample_is_found_at_its_step(diff):
    train("a")
    train("b", "--corrupt", 1.001)
    _, found = diff()
    assert 1 < found["first_different_step"] <= 10
    assert kinds(found) == {"data"}


def test_the_build_and_the_processor_are_those_of_the_attempt_that_did_the_step(diff):
    train("a")
    train("b", "--steps", 10)
    train("b", "--flip", 12)
    edit("b", lambda run: run["attempts"][1]["settings"].update(torch="1.0", processor="other"))
    edit("b", lambda run: run["attempts"][0]["versions"].update(numpy="0.1"))
    assert kinds(diff()[1]) == {"build", "processor"}


@pytest.mark.slow
def test_a_changed_script_is_a_cause(diff):
    source = Path(spiky.__file__).read_text()
    for folder, text in [("a", source), ("b", source.replace("F.mse_loss", "F.l1_loss"))]:
        Path("train.py").write_text(text)
        launch("train.py", folder)
    assert diff()[1]["causes"] == ["code: there are changes in the script"]


def test_without_digests_the_histories_are_compared_and_that_is_said(diff):
    train("a")
    train("b", "--slow-down", 6)
    train("c")
    Path("a/digests.bin").unlink()
    said, found = diff()
    assert found["first_different_step"] == 8
    assert "between steps 7 and 8" in said
    assert "a has no digests" in said
    assert "a has no digests" in diff("a", "c", status=0)[0]


def test_a_run_of_the_first_release_is_compared_with_its_continuation(diff):
    for folder in "ab":
        shutil.copytree(Path(__file__).parents[1] / "fixtures/format-1/interrupted", folder)
    said, _ = diff(status=0)
    assert "b has no digests" in said


def test_final_weights_that_differ_are_no_agreement(diff):
    train("a")
    train("b", "--flip", 20)
    Path("b/digests.bin").unlink()
    assert "final weights differ" in diff()[0]


def test_what_is_no_whole_run_is_refused(diff):
    train("a")
    shutil.copytree("a", "damaged")
    Path("damaged/run.json").write_text('{"format": 1, "id"')
    Path("empty").mkdir()
    assert "missing does not exist" in diff("a", "missing", 2)[0]
    assert "empty is no run's folder" in diff("empty", "a", 2)[0]
    assert "run.json is damaged" in diff("a", "damaged", 2)[0]
