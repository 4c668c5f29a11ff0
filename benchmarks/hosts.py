"""The MLP's step on 2 hosts of 2 workers over slow links: abreast beside DDP and its hooks, and beside its prediction.

    sudo python benchmarks/hosts.py [--rates 1gbit 100mbit] [--workers 2] [--accuracy MNIST_FOLDER]

The hosts are the test bed's network namespaces. With --accuracy, the MNIST recipe is also trained with each kind of
compression.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

from figures import spread, turns

sys.path.append(str(Path(__file__).parents[1]))
from testbed import network

ABREAST = [sys.executable, "-m", "abreast"]
SETTLING_STEPS = 11
"""PowerSGD sends its first 10 in full, so those are made before the link is throttled."""


def sent_bytes():
    line = next(line for line in Path("/proc/net/dev").read_text().splitlines() if "eth0:" in line)
    return int(line.split()[9])


def contenders():
    from loads import LOADS, abreast_steps, ddp_steps
    from torch.distributed.algorithms.ddp_comm_hooks import default_hooks, powerSGD_hook

    load, power = LOADS["mlp"], powerSGD_hook.PowerSGDState(None, 4, start_powerSGD_iter=10)
    return {
        "DDP": ddp_steps(load),
        "DDP, float16 hook": ddp_steps(load, (None, default_hooks.fp16_compress_hook)),
        # With several buckets, this hook's callbacks take all of Gloo's threads and wait for ever.
        "DDP, PowerSGD hook": ddp_steps(load, (power, powerSGD_hook.powerSGD_hook), bucket_cap_mb=100),
        "abreast": abreast_steps(load),
        "abreast, bfloat16": abreast_steps(load, exact=False, compress="bfloat16"),
        "abreast, PowerSGD": abreast_steps(load, exact=False, compress="powersgd"),
    }


def measure(parser, arguments):
    """On every worker."""
    import torch.distributed as dist
    from loads import join_on_gloo, time_turn

    def turn(length, steps):
        before, milliseconds = sent_bytes(), time_turn(steps, length, settle=False)
        return milliseconds, (sent_bytes() - before) / length / 1e6

    join_on_gloo(parser)
    steps, medians = contenders(), {}
    for name, own in steps.items():
        time_turn(own, SETTLING_STEPS if "PowerSGD" in name else 2)
    for rate in arguments.rates:
        if os.environ["LOCAL_RANK"] == "0":
            network.Host("", "", os.environ["NAMESPACE"]).throttle(rate)
        dist.barrier()
        is_fast = "gbit" in rate
        results = turns(steps, arguments.rounds * (2 if is_fast else 1), partial(turn, 2 if is_fast else 1))
        times = {name: [milliseconds for milliseconds, _ in own] for name, own in results.items()}
        medians[rate] = statistics.median(times["abreast"])
        for name, own in times.items() if dist.get_rank() == 0 else ():
            ratios = [theirs / ours for theirs, ours in zip(times["DDP"], own, strict=True)]
            megabytes = statistics.median(sent for _, sent in results[name])
            print(f"{rate:8}{name:20}{spread(own):28} ms {spread(ratios)} x DDP's speed {megabytes:6.2f} MB a host")
    if dist.get_rank() == 0:
        Path(arguments.medians).write_text(json.dumps(medians))
    dist.destroy_process_group()


def on_hosts(hosts, command, *words):
    place = ["--nnodes", 2, "--master-addr", hosts[0].address, "--node-rank"]
    jobs = [
        subprocess.Popen(host.command(f"NAMESPACE={host.namespace}", *ABREAST, command, *place, rank, *words))
        for rank, host in enumerate(hosts)
    ]
    assert [job.wait() for job in jobs] == [0, 0]


def compare_with_prediction(arguments, medians, path):
    study = [
        "scale",
        __file__,
        "--weak",
        "--workers",
        f"1,{2 * arguments.workers}",
        "--per-host",
        str(arguments.workers),
    ]
    study += ["--link", ",".join(arguments.rates), "--json", path, "--", "--study"]
    subprocess.run([*ABREAST, *study], check=True, capture_output=True)
    predictions = json.loads(path.read_text())["predictions"]
    linked = [one for one in predictions if one["link_bits_per_second"] and one["workers"] == 2 * arguments.workers]
    for rate, one in zip(arguments.rates, linked, strict=True):
        predicted = one["step_seconds"] * 1e3
        print(
            f"{rate:8}predicted {predicted:.0f} ms, measured {medians[rate]:.0f}: {predicted / medians[rate] - 1:+.0%}"
        )


def compare_accuracy(hosts, arguments, folder):
    for compress in ("none", "bfloat16", "powersgd"):
        flags = ["--data", arguments.accuracy, "--out", folder / compress, "--log-interval", 10**6]
        on_hosts(
            hosts, "train", "mnist", "-n", arguments.workers, *flags, *["--compress", compress] * (compress != "none")
        )
        summary = json.loads((folder / compress / "summary.json").read_text())
        accuracy, weights = summary["metrics"]["accuracy"], summary["weights_sha256"][:16]
        print(f"compression {compress}: accuracy {accuracy:.2%}, weights {weights}")


def main(arguments):
    with tempfile.TemporaryDirectory() as folder, network.hosts(2) as (_, *hosts):
        if arguments.accuracy:
            compare_accuracy(hosts, arguments, Path(folder))
        if arguments.rates:
            flags = ["-n", arguments.workers, "--keep-gloo", "--hang-timeout", 120, "--log-line-prefix-template", ""]
            on_hosts(hosts, "run", *flags, *sys.argv, "--medians", path := Path(folder, "medians.json"))
            compare_with_prediction(arguments, json.loads(path.read_text()), path)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--rates", nargs="*", default=["1gbit", "100mbit"])
    parser.add_argument("--workers", type=int, default=2, help="on each host")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--accuracy", metavar="MNIST_FOLDER")
    parser.add_argument("--medians", help=argparse.SUPPRESS)
    parser.add_argument("--study", action="store_true", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.study:
        from loads import LOADS, abreast_steps

        for _ in abreast_steps(LOADS["mlp"], size=LOADS["mlp"].micro):
            pass
    elif "RANK" in os.environ:
        measure(parser, arguments)
    else:
        main(arguments)
