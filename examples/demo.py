"""What `make demo` shows: one worker, and two workers of which one is killed, train the same autocomplete to the bit.

python examples/demo.py [OPTION OF THE CODE RECIPE ...]
"""

import json
import re
import shlex
import subprocess
import sys
from pathlib import Path

import psutil

ALONE, TOGETHER, REPORT = "runs/demo/one-worker", "runs/demo/two-workers", "runs/demo/report.html"
SMALL = "--steps 500 --width 64 --layers 2 --length 128 --lr 0.008 --test-interval 250 --test-tokens 30000"
PROMPT = """\
class Account:
    def __init__(self, owner, balance):
        self.owner = owner
        self.balance = balance

    def deposit(self, amount):
        self.balance += amount
        return self.balance

    def withdraw(se"""


def abreast(*words, kill_halfway=False):
    print(f"\n$ abreast {shlex.join(words)}".replace(shlex.quote(PROMPT), "PROMPT"), flush=True)
    with subprocess.Popen([sys.executable, "-u", "-m", "abreast", *words], stdout=subprocess.PIPE, text=True) as job:
        for line in job.stdout:
            progress = re.search(r"step (\d+)/(\d+)", line)
            print(line, end="", flush=True)
            if kill_halfway and progress and int(progress[1]) > int(progress[2]) / 2:
                kill_halfway = False
                worker = max(psutil.Process(job.pid).children(recursive=True), key=lambda one: one.cpu_times().user)
                print(f"\n$ kill -9 {worker.pid}  # one of the two workers", flush=True)
                worker.kill()
    if job.returncode:
        sys.exit(job.returncode)
    if kill_halfway:
        sys.exit("The run was too short to be killed on its way.")


def main():
    train = ["train", "code", *SMALL.split(), "--log-interval", "50", "--resume", "never", *sys.argv[1:]]
    abreast(*train, "--out", ALONE)
    abreast(*train, "--out", TOGETHER, "-n", "2", "--max-restarts", "1", kill_halfway=True)
    print("\nThe SHA-256 digests of the final weights:")
    for folder in (ALONE, TOGETHER):
        print(f"  {json.loads(Path(folder, 'summary.json').read_text())['weights_sha256']}  {folder}")
    abreast("diff", ALONE, TOGETHER)
    abreast("complete", TOGETHER, PROMPT, "--tokens", "12")
    abreast("report", ALONE, TOGETHER, "-o", REPORT)
    print(f"\nOpen {REPORT} in a browser to see both runs.")


if __name__ == "__main__":
    main()
