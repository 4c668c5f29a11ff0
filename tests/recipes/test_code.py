"""The code recipe from its commands: training, resuming, completing and typing."""

import email
import json
import os
import shutil
from argparse import Namespace
from pathlib import Path
from unittest import mock

import pytest
from commands import document, history, summary
from jobs import Job, launch
from marks import slow
from workers import results

import abreast
from abreast.cli import keystrokes

SMALL = ["--width", 32, "--layers", 1, "--length", 32, "--vocabulary", 400, "--test-tokens", 2000, "--lr", 0.02]
CORPUS = Path(email.__file__).parent


def train(*options, data=CORPUS, **expectations):
    return launch("code", "--data", data, *SMALL, *options, command="train", **expectations)


def outcome(folder):
    return summary(folder)["weights_sha256"], history(folder)


def complete(*arguments, typed=b"", status=0):
    with Job(*arguments, command="complete") as job:
        os.write(job.keyboard, typed)
        os.dup2(nothing := os.open(os.devnull, os.O_WRONLY), job.keyboard)
        os.close(nothing)
        job.finish(status)
        return job.err if status else job.out


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    folder = tmp_path_factory.mktemp("trained")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_CACHE_HOME", os.fspath(folder / "cache"))
        patch.setenv("CUDA_VISIBLE_DEVICES", "")
        shown = train("-n", 2, "--steps", 300, "--test-interval", 200, "--out", folder / "run").out
    shutil.rmtree(folder / "cache")
    return folder / "run", shown


def test_it_learns_and_shows_it(trained):
    folder, shown = trained
    metrics = summary(folder)["metrics"]
    assert 1.5 < metrics["bits_per_byte"] < 3.8
    assert 0.1 < metrics["accuracy"] < 1
    assert [line["step"] for line in history(folder) if "sample" in line["values"]] == [200, 300]
    assert complete(folder, "def train(", "--tokens", 25).rstrip("\n") == metrics["sample"].rstrip("\n")
    assert len(history(folder, "layers.jsonl")) == 3
    for part in ("held out", "accuracy", "bits_per_byte", "  sample ", "Try it: abreast complete"):
        assert part in shown


@pytest.mark.parametrize(
    "options",
    [
        "--dropout 0.1 --schedule noam",
        slow("--dropout 0.1 --schedule noam --model lstm --layers 2 --tokens bytes"),
        slow("--schedule noam --precision bfloat16"),
    ],
)
def test_the_same_bits_on_more_workers_and_after_a_resume(options):
    options = [*options.split(), "--test-interval", 3, "--log-interval", 1]
    train(*options, "--steps", 6, "--out", "alone")
    train(*options, "--steps", 3, "-n", 3)
    shutil.rmtree("cache")
    train(*options, "--steps", 6, "-n", 2)
    assert document("runs/code")["attempts"][-1]["from_step"] == 3
    assert outcome("runs/code") == outcome("alone")


@pytest.mark.slow
def test_the_reference_gives_the_same_bits_on_two_workers():
    """At its own width and depth. Shorter samples keep this quick."""
    options = ["code", "--preset", "reference", "--data", CORPUS, "--steps", 2, "--length", 8, "--test-tokens", 50]
    launch(*options, "--out", "alone", command="train")
    launch(*options, "-n", 2, command="train")
    assert outcome("runs/code") == outcome("alone")
    assert summary("alone")["config"].items() >= {"layers": 6, "width": 512, "micro": 12, "warmup": 2000}.items()


def test_a_forced_resume_on_other_files_keeps_the_tokenizer():
    train("--steps", 2)
    before = abreast.load("runs/code")["corpus"]
    assert "cannot be resumed" in train("--steps", 3, "--vocabulary", 300, status=1).err
    assert "cannot be resumed" in train("--steps", 3, data=CORPUS / "mime", status=1).err
    train("--steps", 3, "--resume", "force", data=CORPUS / "mime")
    after = abreast.load("runs/code")["corpus"]
    assert after["tokenizer"] == before["tokenizer"]
    assert after["held_out"] != before["held_out"]


def test_the_least_corpus_trains_and_less_is_explained():
    Path("src").mkdir()
    Path("src/a.py").write_text("a")
    said = train("-n", 2, data="src", status=1).err
    assert said.count("too little source") == 1
    assert "Traceback" not in said
    Path("src/b.py").write_text("b")
    train("-n", 2, data="src")
    assert summary("runs/code")["steps"] == 100


@pytest.mark.slow
@pytest.mark.parametrize("search", [[], ["--beams", 3], slow(["--temperature", 0.8, "--seed", 1])], ids=str)
def test_any_prompt_is_completed(trained, search):
    for prompt in ["", "    retu", "größe = '日本", "x = 1\n" * 5000 + "def "]:
        added = complete(trained[0], *search, "--no-echo", prompt)
        assert added.strip("\n")
        assert complete(trained[0], *search, typed=prompt.replace("\n", "\r\n").encode("utf-8-sig")) == prompt + added


def test_a_name_that_only_the_prompt_knows_is_suggested(trained):
    prompt = "zq_vexing = 1\nprint(zq_vexing)\nprint(zq_v"
    assert complete(trained[0], "--suggest", prompt).startswith(prompt + "exing")


def test_a_prompt_stays_text(trained):
    assert complete(trained[0], "--tokens", 1, "--", "-\x1b[2J").startswith("-\\x1b[2J")


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["def", "f"], "Put the whole prompt in quotes"),
        (["x", "--tokens", 0], "--tokens is 0"),
        (["x", "--temperature", "nan"], "--temperature is nan"),
        (["x", "--top-p", 0.5], "Add --temperature"),
        (["-"], "not text"),
    ],
)
def test_a_wrong_request_is_explained(trained, arguments, words):
    assert words in complete(trained[0], *arguments, typed=b"\xff\x00", status=2)


def test_another_folder_is_explained():
    assert "is not a folder" in complete("none", "x", status=2)
    launch("toy", "--steps", 1, command="train")
    assert "not a run of the code recipe" in complete("runs/toy", "x", status=2)


@pytest.mark.slow
def test_keystrokes_are_saved_alike_on_any_workers(trained):
    def typed(*options):
        return json.loads(launch(trained[0], "--json", *options, command="keystrokes").out)

    alone = typed("-n", 1, "--characters", 1000)
    assert alone == typed("-n", 2, "--characters", 1000)
    assert 0.05 < alone["keystrokes_saved"] == 1 - alone["keys"] / alone["characters"] < 0.7
    assert alone["keys"] > alone["mixture_one_word"]["keys"] > alone["mixture"]["keys"]
    Path("mine.py").write_text("import os\n")
    assert typed("-n", 1, "mine.py")["characters"] == 10


def test_keystrokes_loads_the_checkpoint_once_on_each_worker(trained):
    def count_loads():
        arguments = Namespace(run=trained[0], paths=[], all=False, characters=100, json=True)
        with mock.patch.object(abreast, "load", wraps=abreast.load) as load:
            keystrokes._simulate_typing(arguments)
        return load.call_count

    assert results(2, count_loads) == [1, 1]


def test_held_out_files_that_have_changed_are_not_typed():
    shutil.copytree(CORPUS / "mime", "src")
    train("--steps", 1, data="src")
    for path in Path("src").glob("*.py"):
        path.write_text(path.read_text() + "pass\n")
    assert "have all changed" in launch("runs/code", "-n", 2, command="keystrokes", status=1).err
