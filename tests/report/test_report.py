"""What the page of `abreast report` shows."""

import json
import math
import re
from pathlib import Path

import pytest
from folders import MARKUP, attempt, logged, snapshot, timed, unended, write_markup_run, write_run
from pages import report


def test_one_run():
    best = {"checkpoint": "checkpoints/step-00000008", "metric": "accuracy", "value": 0.93, "step": 8}
    page = report(write_run("a", comment="A first try", summary={"steps": 10, "samples": 640, "best": best}))
    for expected in (
        "a finished A first try Steps 10 loss 0.1 Samples 640",
        "train.py --data 'my data'",
        "c0ffee with uncommitted changes",
        "python 3.11.7, torch 2.13.0",
        "node (2 workers)",
        "accuracy 0.93 at step 8",
        "Config lr 0.1 Settings seed 0",
        "Rank 1 is slowest",
    ):
        assert expected in page.text
    assert list(page.charts) == ["Smoothed loss", "loss", "Throughput"]
    assert page.charts["loss"][0]["y"] == pytest.approx([1 / step for step in range(1, 11)], rel=1e-4)
    assert page.charts["Throughput"][0]["y"] == [320]
    links = [value for _, attributes in page.tags for name, value in attributes.items() if name in ("src", "href")]
    assert all(link.startswith(("#", "data:")) for link in links)


def test_runs_are_overlaid_and_their_differences_shown():
    write_run("a", config={"model": {"width": 8, "depth": 2}, "tag": 1})
    write_run("b", config={"model": {"depth": 2, "width": 16}, "tag": "1", "new": None}, settings={"seed": 3})
    page = report("a", "b")
    assert [line["key"] for line in page.charts["loss"]] == [0, 1]
    assert 'Key a b model.width 8 16 tag 1 "1" new \N{EN DASH} null seed settings 0 3 a Full config' in page.text


def test_many_runs_go_down_the_table_of_differences():
    page = report(*(write_run(f"r{seed}", settings={"seed": seed}) for seed in range(12)))
    assert "Run seed settings r0 0 r1 1 r2 2" in page.text


def test_equal_names_are_told_apart_and_a_run_is_shown_once():
    for folder in ("x/toy", "y/toy"):
        write_run(folder)
    assert [key["label"] for key in report(".", "x/toy").data["keys"]] == ["toy (x)", "toy (y)"]


def test_checkpoints_of_a_run_that_has_not_finished():
    folder = write_run("a", state="running", attempts=[unended()])
    for step in (2, 4, 6, 8):
        best = {"metric": "accuracy", "value": min(step, 4) / 10, "step": min(step, 4)}
        manifest = json.dumps({"format": 1, "contents": {"run": "id-1", "best": best, "is_best": step <= 4}})
        (path := folder / f"checkpoints/step-{step:08}").mkdir(parents=True)
        (path / "checkpoint.json").write_text(manifest if step < 8 else manifest[:20])
    expected = "accuracy 0.4 at step 4, in checkpoints/step-00000004 Last checkpoint checkpoints/step-00000006"
    assert expected in report(folder).text


def test_the_kept_run_of_format_1(capsys):
    assert "loss" in report(Path(__file__).parents[1] / "fixtures/format-1").charts
    assert not capsys.readouterr().err


def test_restarts():
    attempts = [unended(), attempt(from_step=4, state="failed", error="Out of memory", workers=1)]
    timing = [timed(3), timed(7), timed(6, attempt=1, seconds=1.0, ranks=[[0, 1, 0, 0]])]
    page = report(write_run("a", state="failed", attempts=attempts, timing=timing))
    assert page.data["keys"][0]["marks"] == [[4, "attempt 2 began at step 4"]]
    assert re.search("1 killed .* 0 ≥ 7 ≥ 3 2 shm 2 failed .* Out of memory", page.text)
    assert [page.charts["Throughput"][0][axis] for axis in "xy"] == [[3, 6], [320, 640]]
    assert re.search("on 2 workers .* on 1 worker", page.text)


def test_users_text_stays_text():
    page = report(write_markup_run(), write_run("plain"))
    assert "img" not in dict(page.tags)
    assert MARKUP + r"\x1b\u202e\ud800" in page.text
    assert MARKUP in page.charts
    assert page.data["keys"][0]["label"] == page.data["layer-data"][0]["kinds"]["gradient"][0][0] == MARKUP


def test_samples_keep_their_spaces_and_joiners():
    sample = "\n  a\u3000b\u200cc\n"
    assert f"<pre>\n{sample}</pre>" in report(write_run("a", history=[logged(1, sample=sample)])).source


def test_values_that_are_not_finite():
    values = [1.0, math.nan, math.inf, -1.7e308, 10**400, 1.7e308]
    history = [logged(step, loss=value) for step, value in enumerate(values)]
    page = report(write_run("a", history=history, layers=[snapshot(1, "w", [math.nan, 1, 1]), snapshot(2, "")]))
    assert page.charts["loss"] == [{"key": 0, "x": [0, 3, 5], "y": [1, -1.7e308, 1.7e308], "gaps": [1, 2, 4]}]
    assert page.data["layer-data"][0]["kinds"]["gradient"] == [["w", ["NaN", None], [1, None], [1, None]]]
