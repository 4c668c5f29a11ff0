"""`abreast check` on a script for each cause of each mistake, and on one for each healthy look-alike."""

import ast
import json
import re
import shutil
from collections import defaultdict
from pathlib import Path

import numpy as np
import pytest
from jobs import launch, line_of

from abreast.check.rules.registry import KINDS

CORPUS = Path(__file__).with_name("corpus")
SCRIPTS = {path.stem: ast.get_docstring(ast.parse(path.read_text())) for path in sorted(CORPUS.glob("*_*.py"))}
EXPECTED = {
    name: found for name, doc in SCRIPTS.items() if (found := re.match(r"(error|warning|note) (\S+): (.*)", doc))
}

# `make test` checks a few scripts. The others are marked as slow.
SAMPLE = {
    *("diverge_through_module", "data_without_sampler", "order_without_set_epoch", "leak_by_random_split"),
    *("random_augmentation", "mismatch_of_shapes", "scale_by_a_gather", "healthy_by_hand"),
}

# These confirm a fault from what the two ranks have written down themselves.
IS_REAL = {
    "replicas-diverge": lambda a, b: not np.allclose(a["weights"], b["weights"], atol=1e-4),
    "same-data": lambda a, b: len({*a["rows"]} & {*b["rows"]}) > 1,
    "same-order": lambda a, _: a["order by epoch"][0] == a["order by epoch"][1] != sorted(a["order by epoch"][0]),
    "eval-leak": lambda a, b: {*a["tested"]} & {*b["rows"]} and not {*a["tested"]} & {*a["rows"]},
    "same-randomness": lambda a, b: a["draws"] == b["draws"] and len({*a["draws"]}) > 1,
    "uneven-weighting": lambda a, b: a["counts"] != b["counts"],
    "write-race": lambda a, b: {*a["paths"]} & {*b["paths"]},
    "stale-optimizer": lambda a, _: a["is_stuck"] == [True],
    "padded-eval": lambda a, b: {*a["rows"]} & {*b["rows"]},
    "redundant-sync": lambda a, b: a["gradients"] == b["gradients"] != [],
    "gradient-scale": lambda a, b: not np.allclose(a["applied"], np.mean([a["own"], b["own"]], axis=0), rtol=0.1),
    "missed-data": lambda a, b: len({*a["rows"], *b["rows"]}) == 96 / 2,
    "different-data": lambda a, b: a["content"] != b["content"],
    "local-state": lambda a, b: a["content"] != b["content"],
    "idle-updates": lambda a, _: a["rates"].count(0) > len(a["rates"]) / 3,
}


def with_marks(names):
    return [pytest.param(name, marks=[] if name in SAMPLE else [pytest.mark.slow]) for name in names]


def proofs():
    ranks = [defaultdict(list), defaultdict(list)]
    for rank, facts in enumerate(ranks):
        path = Path(f"proof-{rank}.jsonl")
        for line in path.read_text().splitlines() if path.exists() else ():
            for name, values in json.loads(line).items():
                facts[name] += values
                facts[f"{name} by epoch"].append(values)
        path.unlink(missing_ok=True)
    return ranks


def checked(name, status):
    for file in (f"{name}.py", "common.py"):
        shutil.copy(CORPUS / file, file)
    launch("--json", "report.json", f"{name}.py", command="check", status=status)
    report = json.loads(Path("report.json").read_text())
    assert not [entry for entry in report["not_checked"] if "observation failed" in entry["reason"]]
    return report


@pytest.mark.parametrize("name", with_marks(EXPECTED))
def test_each_fault_is_found_once_and_is_real(name):
    level, kind, words = EXPECTED[name].groups()
    (finding,) = checked(name, int(level == "error"))["findings"]
    assert (finding["kind"], finding["level"], finding["ranks"]) == (kind, level, [0, 1])
    assert f"{finding['file']}:{finding['line']}" == line_of("# here", f"{name}.py")
    assert words in finding["message"]
    first, second = proofs()
    if kind == "collective-mismatch" and first["content"]:
        assert first["content"] != second["content"]
    elif kind == "collective-mismatch":
        launch("-n", 2, f"{name}.py", status=1)
    elif kind == "partial-eval":  # A file of each rank's own would make it healthy.
        assert len(set(re.findall(r"\d\.\d+", launch("-n", 2, f"{name}.py").out))) == 2
    elif first["first"]:
        launch(f"{name}.py")
        sizes = [np.linalg.norm(own["first by epoch"][0]) for own in (first, proofs()[0])]
        assert abs(np.log(sizes[0] / sizes[1])) > 0.4
    else:
        assert IS_REAL[kind](first, second)


@pytest.mark.parametrize("name", with_marks(name for name in SCRIPTS if name not in EXPECTED))
def test_no_look_alike_is_reported_and_checking_changes_no_bit(name):
    assert checked(name, 0)["findings"] == []
    if (under_check := proofs())[0]:
        launch("-n", 2, f"{name}.py")
        assert proofs() == under_check


def test_the_corpus_has_every_kind():
    assert SAMPLE.issubset(SCRIPTS)
    assert {found[2] for found in EXPECTED.values()} == {*KINDS}
