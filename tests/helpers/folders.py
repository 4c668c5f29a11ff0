"""Writes runs' folders as docs/folder.md describes them, without training."""

import json
import sys
from pathlib import Path
from unittest import mock

from abreast import cli
from abreast.rundir.formats import plain

BEGAN = 1_790_000_000.0
MARKUP = "</script></pre><img src=x>\"'{{ 7 * 7 }}<!--"


def attempt(**changes):
    return {
        "began": BEGAN,
        "ended": BEGAN + 10,
        "state": "finished",
        "error": None,
        "from_step": 0,
        "to_step": 10,
        "workers": 2,
        "hosts": ["node", "node"],
        "transport": "shm",
        "command": ["train.py", "--data", "my data"],
        "directory": "/project",
        "git": {"commit": "c0ffee", "dirty": True},
        "versions": {"python": "3.11.7", "torch": "2.13.0"},
    } | changes


def unended(**changes):
    return attempt(state="running", ended=None, to_step=None) | changes


def logged(step, **values):
    return {"step": step, "samples": 64 * step, "tokens": 0, "smoothed_loss": values.get("loss"), "values": values}


def timed(step, **changes):
    row = {"attempt": 0, "time": BEGAN + step, "step": step, "total_steps": 10, "samples": 640, "seconds": 2.0}
    return row | {"ranks": [[0.1, 1.0, 0.1, 0.8], [0.1, 1.8, 0.1, 0.0]]} | changes


def snapshot(step, names, triple=(0.0, 1.0, 2.0)):
    return {"step": step, "gradient": dict.fromkeys(names, triple), "parameter": {}, "activation": {}}


def write_run(folder, *, history=None, timing=None, layers=(), summary=None, **run):
    folder = Path(folder)
    folder.mkdir(parents=True, exist_ok=True)
    usual = {"format": 1, "id": "id-1", "name": folder.name, "comment": None, "state": "finished"}
    usual |= {"config": {"lr": 0.1}, "settings": {"seed": 0}, "attempts": [attempt()]}
    (folder / "run.json").write_text(json.dumps(plain(usual | run), indent=2))
    if summary:
        (folder / "summary.json").write_text(json.dumps(plain({"format": 1} | summary)))
    logs = {
        "history": [logged(step, loss=1 / step) for step in range(1, 11)] if history is None else history,
        "timing": [timed(10)] if timing is None else timing,
        "layers": layers,
    }
    for name, rows in logs.items():
        if lines := "".join(json.dumps(plain(row)) + "\n" for row in rows):
            (folder / f"{name}.jsonl").write_text(lines)
    return folder


def write_markup_run():
    words = attempt(error=MARKUP, command=[MARKUP], directory=MARKUP, hosts=[MARKUP, "b"], versions={MARKUP: MARKUP})
    return write_run(
        "<img src=x>",
        name=MARKUP,
        comment=MARKUP + "\x1b\u202e\ud800",
        config={MARKUP: MARKUP},
        attempts=[words, words],
        history=[logged(1, **{MARKUP: 1.0}), logged(2, **{MARKUP: MARKUP})],
        layers=[snapshot(1, [MARKUP])],
    )


def abreast(*arguments):
    """The command's exit status. It runs in this process, which saves starting Python."""
    with mock.patch.object(sys, "argv", ["abreast", *map(str, arguments)]):
        try:
            cli.main()
        except SystemExit as stop:
            return stop.code
    return 0
