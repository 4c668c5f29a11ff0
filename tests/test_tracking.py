"""The run's folder, and what it shows."""

import argparse
import json
import math
import os
import pty
import sys
from pathlib import Path

import pytest
import torch
from cases import mlp
from commands import summary
from workers import results

import abreast


def history(folder):
    return [
        json.loads(line, parse_constant=pytest.fail) for line in Path(folder, "history.jsonl").read_text().splitlines()
    ]


def test_logging_on_one_rank_waits_for_nobody_and_is_written_once(tmp_path):
    def work():
        with abreast.start(tmp_path, seed=7, config=argparse.Namespace(data=Path("a b"), sizes=(1, 2))) as run:
            for batch in run.batches(range(4), size=2, micro=1):
                list(batch)
                run.log(everyone=torch.tensor([run.rank + 0.5]))
            if run.rank == 0:
                run.log(loss=math.nan, step=99, note="naïve\n")

    results(2, work)
    last = {"loss": "NaN", "step": 99, "note": "naïve\n"}
    assert history(tmp_path) == [
        *({"step": n, "values": {"everyone": 0.5}} for n in (1, 2)),
        {"step": 2, "values": last},
    ]
    expected = {"steps": 2, "workers": 2, "transport": "shm", "metrics": {"everyone": 0.5, **last}, "seed": 7}
    expected |= {"size": 2, "micro": 1, "threads": 1, "config": {"data": "a b", "sizes": [1, 2]}, "format": 1}
    assert summary(tmp_path).items() >= expected.items()


def test_the_hash_follows_every_weight_and_buffer():
    def hashed(change):
        with abreast.start("run") as run:
            model = mlp(torch.nn.BatchNorm1d(9))
            run.attach(model=model)
            change(model)
        return summary("run")["weights_sha256"]

    changes = [id, id, lambda model: model[3].bias.data[2:].neg_(), lambda model: model[1].running_var.mul_(2)]
    first, again, *changed = map(hashed, changes)
    assert first == again
    assert len({first, *changed}) == 3


def test_with_no_folder_nothing_is_written_or_shown(capsys):
    with abreast.start() as run:
        run.log(loss=1.0)
    assert (os.listdir(), capsys.readouterr()) == ([], ("", ""))


def test_an_earlier_run_in_the_folder_is_kept():
    for loss in (1, 2, 3):
        with abreast.start("run") as run:
            run.log(loss=loss)
    assert [summary(f"run/{place}")["metrics"]["loss"] for place in ("earlier-1", "earlier-2", "")] == [1, 2, 3]


def show_hostile_text():
    with abreast.start(progress=True) as run:
        for _ in run.batches(range(4), size=2, micro=1):
            run.log(**{"[red]loss[/]": 0.25, "\x1b]0;title\a": "\x1b[2J"})


def test_progress_is_plain_lines_off_a_terminal(capsys):
    show_hostile_text()
    lines = capsys.readouterr().out.splitlines()
    assert [line[:36] for line in lines] == [f"epoch 1  step {step}/2  [red]loss[/] 0.25" for step in (1, 2)]
    assert all(line.isprintable() for line in lines)


def test_progress_is_a_bar_on_a_terminal_where_text_stays_text():
    def work():
        os.environ.update(TERM="xterm", COLUMNS="160")
        screen, terminal = pty.openpty()
        sys.stdout = open(terminal, "w", encoding="utf-8")  # noqa: SIM115
        show_hostile_text()
        print("done", flush=True)
        shown = b""
        while b"done" not in shown:
            shown += os.read(screen, 1 << 16)
        return shown.decode()

    (shown,) = results(1, work)
    assert "━" in shown
    assert "[red]loss[/] 0.25" in shown
    assert "\a" not in shown
    assert "\x1b[2J" not in shown
