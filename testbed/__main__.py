import argparse
import contextlib
import os
import subprocess
import sys

import testbed
from testbed import network, ray, slurm, ssh
from testbed.tools import UnavailableError

parser = argparse.ArgumentParser("python -m testbed", description=testbed.__doc__.splitlines()[0])
parser.add_argument("--hosts", type=int, default=2)
parser.add_argument("--rate", help="of each host's link, as in 100mbit")
parser.add_argument("part", choices=["network", "ssh", "slurm", "ray"])
parser.add_argument("command", nargs=argparse.REMAINDER, help="by default, a shell")
arguments = parser.parse_args()
try:
    with contextlib.ExitStack() as parts:
        hub, *hosts = parts.enter_context(network.hosts(arguments.hosts, arguments.rate))
        within = hub.command()
        for host in hosts:
            print(f"{host.name} is {host.address}: {' '.join(host.command('COMMAND'))}", flush=True)
        if arguments.part == "ssh":
            within = hub.command(f"PET_SSH={parts.enter_context(ssh.servers(hosts))}")
        elif arguments.part != "network":
            within = parts.enter_context((slurm.cluster if arguments.part == "slurm" else ray.head)(hosts[0]))
        sys.exit(subprocess.run([*within, *(arguments.command or [os.environ.get("SHELL", "sh")])]).returncode)
except UnavailableError as error:
    parser.error(str(error))
