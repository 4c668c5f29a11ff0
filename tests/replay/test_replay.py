import json
import math
import os
import shutil
from pathlib import Path

import pytest
import spiky
import torch
import torch.nn.functional as F
from commands import history
from jobs import Job, launch, script
from spiky import CORRUPT, train

from abreast.rundir.digests import Digests

FIXTURES = Path(__file__).parents[1] / "fixtures"
SCRIPT = spiky.__file__


def replay(step, *words, status=0, run="run"):
    Path("replay.json").unlink(missing_ok=True)
    job = launch(run, "--step", step, "--json", "replay.json", *words, command="replay", status=status)
    return job.out + job.err, json.loads(Path("replay.json").read_text()) if Path("replay.json").exists() else None


def contents(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


def worst_step(among=slice(None)):
    losses = torch.tensor(Digests(Path("run")).losses.copy()).nan_to_num(nan=math.inf)
    return int(torch.arange(1, len(losses) + 1)[among][losses[among].argmax()])


def test_a_spike_on_three_workers_is_traced_to_its_sample_on_one():
    launch("-n", 3, SCRIPT, "run", "--corrupt", 300)
    before, step = contents("run"), worst_step(slice(10, None))
    said, found = replay(step, SCRIPT, "run", "--corrupt", 300)
    assert (found["step"], found["matches"], found["suspects"]) == (step, True, [CORRUPT])
    assert CORRUPT in found["micro_batches"][0]["indices"]
    assert len({index for one in found["micro_batches"] for index in one["indices"]}) == 24
    assert f"sample {CORRUPT}" in said
    assert f"step-{(step - 1) // 5 * 5:08d}" in said
    assert contents("run") == before


@pytest.mark.slow
def test_any_number_of_workers_finds_the_same_and_the_step_is_the_historys():
    train("run")
    _, found = replay(12, SCRIPT, "elsewhere")
    assert replay(12, "-n", 4, SCRIPT, "run")[1] == found
    logged = next(line["values"]["loss"] for line in history("run") if line["step"] == 12)
    assert sum(one["loss"] for one in found["micro_batches"]) / 6 == pytest.approx(logged)
    assert not Path("elsewhere").exists()


@pytest.mark.slow
def test_a_value_that_is_not_finite_is_traced_to_its_layer_and_sample():
    train("run", "--corrupt", "nan", "--keep", 1)
    said, found = replay(worst_step(), SCRIPT, "run", "--corrupt", "nan")
    assert (found["matches"], found["suspects"], found["first_layer_not_finite"]) == (True, [CORRUPT], "model.0")
    assert found["micro_batches"][0]["loss"] == "NaN"
    assert "model.0 (Linear), and its input was not finite already" in said
    assert "from the run's start" in said


@pytest.mark.slow
@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ("F.mse_loss", "F.l1_loss", "code"),
        ("options.lr,", "0.01,", "learning rate"),
        ("optimizer.step()", "nn.utils.clip_grad_norm_(model.parameters(), 0.01), optimizer.step()", "code"),
        ("manual_seed(0)", "manual_seed(1)", "data"),
    ],
)
def test_a_changed_script_does_not_match(old, new, cause):
    source = Path(SCRIPT).read_text()
    launch(script(source), "run")
    said, found = replay(11, script(source.replace(old, new)), "run", status=1)
    assert (found["matches"], found["first_different_step"]) == (False, 11)
    assert any(one.startswith(f"{cause}: ") for one in found["causes"])
    assert "does not match" in said


LOOPS = """
    import sys, abreast, torch
    from torch import nn
    def train(folder, how):
        with abreast.start(folder, save_every=2) as run:
            width = 2100 if how == "large" else 8  # A large model's gradients are folded early.
            model = nn.Sequential(nn.Linear(4, width), nn.Tanh(), nn.Linear(width, width))
            run.attach(model=model, optimizer=(optimizer := torch.optim.SGD(model.parameters(), 0.01)))
            data = torch.arange(48.0).view(12, 4).sin()
            torch.save((model.state_dict(), data), "first.pt")
            for batch in run.batches(data, size=12, micro=3, steps=9):
                if how == "joint":
                    batch.joint_backward(model, lambda rows: (rows @ rows.T).logsumexp(1).mean())
                for _ in range({"joint": 0, "twice": 2}.get(how, 1)):
                    for x in batch:
                        out = model(x)
                        loss = (out - out.detach()).abs().sqrt().mean() if how == "root" else out.square().mean()
                        batch.backward(loss, weight=batch.indices[0] + 1 if how == "large" else None)
                optimizer.step()
                optimizer.zero_grad()
                with open(f"{folder}/notes.txt", "a") as file:
                    print(run.step, file=file)
                if run.step == 3:
                    break
    for how in sys.argv[1:]:
        train(how, how)
"""


@pytest.mark.slow
def test_each_of_a_scripts_runs_can_be_replayed_whatever_its_loop():
    words = [script(LOOPS), "joint", "twice", "root", "large"]
    launch(*words)
    before = [contents(folder) for folder in words[1:]]
    joint, twice, root = (replay(3, *words, run=folder) for folder in words[1:4])
    assert [found["matches"] for _, found in (joint, twice, root)] == [True] * 3
    assert len({one["loss"] for one in joint[1]["micro_batches"]}) == 1
    assert sorted(one["pass"] for one in twice[1]["micro_batches"]) == [0] * 4 + [1] * 4
    assert "the forward pass is finite, and the backward pass first is not at the output of model" in root[0]

    _, found = replay(1, *words, run="large")
    assert found["matches"]
    state, data = torch.load("first.pt")
    for micro in found["micro_batches"]:
        weights = [tensor.clone().requires_grad_() for tensor in state.values()]
        loss = F.linear(F.linear(data[micro["indices"]], *weights[:2]).tanh(), *weights[2:]).square().mean()
        norm = torch.cat([one.flatten() for one in torch.autograd.grad(loss, weights)]).double().norm()
        assert (micro["loss"], micro["gradient_norm"]) == pytest.approx((loss.item(), norm.item()), rel=1e-4)
    assert [contents(folder) for folder in words[1:]] == before


@pytest.mark.slow
def test_a_recipe_needs_no_script():
    launch("toy", "-n", 2, "--out", "run", "--steps", 30, "--save-every", 10, "--lr", 0.003, command="train")
    assert replay(25)[1]["matches"] is True


@pytest.mark.slow
def test_a_fork_begins_at_its_parent():
    train("parent", "--steps", 10)
    words = ["run", "--fork", "parent", "--lr", 0.01]
    train(*words)
    assert replay(12, SCRIPT, *words)[1]["matches"] is True
    assert "forked from" in replay(10, SCRIPT, *words, status=2)[0]


@pytest.mark.slow
def test_a_run_of_the_first_release_is_compared_by_its_losses():
    shutil.copytree(FIXTURES / "format-1/interrupted", "run")
    step = history("run")[-1]["step"]
    said, found = replay(step, FIXTURES / "format-1/train.py", "run", status=None)
    assert found["compared"] == "losses"  # Whether they match depends on the processor that made the fixture.
    assert "The run has no digests" in said

    train("new")
    Path("new/digests.bin").unlink()
    assert [replay(step, SCRIPT, "new", run="new")[1]["matches"] for step in (8, 9)] == [True, None]
    assert replay(8, SCRIPT, "new", "--lr", 0.01, run="new", status=1)[1]["matches"] is False


@pytest.mark.slow
def test_the_step_in_which_a_run_failed_can_be_run_again():
    with pytest.raises(ValueError, match="planted"):
        train("run", "--fail", 9)
    said, _ = replay(9, SCRIPT, "run", "--fail", 9, status=2)
    assert "gradient norm" in said
    assert "ValueError: planted" in said


@pytest.mark.slow
@pytest.mark.parametrize("end", ["continue", "quit"])
def test_pdb_stops_in_the_scripts_loop_in_that_step(end):
    train("run")
    with Job("run", "--step", 8, "--pdb", SCRIPT, "run", command="replay", terminal=os.openpty()) as job:
        job.expect("(Pdb)")
        assert "# The first line of the loop." in job.out
        job.type("next\np f'at {batch.step + 1}, {loss.dim()}'\n")
        job.expect("'at 8, 0'")
        job.type(f"{end}\n")
        assert ("matches the record" in job.finish().out) == (end == "continue")


def test_what_cannot_be_replayed_gets_a_clear_error():
    train("run")
    assert "There is no step 21: run has steps 1 to 20" in replay(21, SCRIPT, "run", status=2)[0]
    assert "name the script that trained it" in replay(3, status=2)[0]
    assert "There is no file 'gone.py'" in replay(3, "gone.py", status=2)[0]
    Path("run/run.json").write_text("{")
    assert "run.json is damaged" in replay(3, SCRIPT, "run", status=2)[0]


@pytest.mark.slow
def test_a_recorded_command_is_never_run_and_a_damaged_checkpoint_is_passed_over():
    launch(script("open('ran', 'a').write('once')\n" + Path(SCRIPT).read_text()), "run")
    assert "train.py run" in replay(3, status=2)[0]
    assert Path("ran").read_text() == "once"
    Path("run/checkpoints/step-00000010/model.safetensors").write_bytes(b"")
    said, found = replay(12, "train.py", "run")
    assert found["matches"]
    assert "is damaged and is passed over" in said
    assert "ended after step 10" in replay(12, "train.py", "run", "--steps", 10, status=2)[0]
    assert "has not started this run" in replay(12, script("pass"), status=2)[0]
