"""Runs commands as a user would."""

import json
import subprocess
import sys
from pathlib import Path

ABREAST = [sys.executable, "-m", "abreast"]


def run(*command, status=0, **options):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)
    assert done.returncode == status, done.stdout + done.stderr
    return done


def summary(folder):
    return json.loads(Path(folder, "summary.json").read_text())
