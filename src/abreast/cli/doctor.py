"""`abreast doctor`."""

import argparse
import signal
import sys
from pathlib import Path

from abreast.cli import host_flags, outputs
from abreast.cli.flags import adder, number
from abreast.errors import UsageError, notify
from abreast.launch.config import MAX_WORKERS


def add_to(commands: "argparse._SubParsersAction[argparse.ArgumentParser]") -> None:
    parser = commands.add_parser(
        "doctor",
        help="try abreast on this machine, and print a summary for a bug report",
        usage="abreast doctor [-n N] [--json FILE] [OPTION ...]",
        description="Try the same bits on 1 and N workers, a kill and resume, and a step against DDP. "
        "It takes about a minute. The exit status is 0 if all trials pass.",
        allow_abbrev=False,
    )
    add = parser.add_argument
    text = "on all hosts together (default: one for each GPU, and at least 2)"
    add("-n", "--workers", type=number(int, 1, MAX_WORKERS), metavar="N", help=text)
    add("--json", type=Path, metavar="FILE", help="also write the summary there")
    add("--timeout", type=number(float, 1, 1e6), default=120, metavar="SECONDS", help="for each job (default: 120)")
    host_flags.add_ssh(adder(parser.add_argument_group("several hosts")))
    parser.set_defaults(command=_doctor)


def _doctor(arguments: argparse.Namespace, unknown: list[str]) -> None:
    from abreast.doctor import jobs, summary
    from abreast.doctor.privacy import Redactor
    from abreast.doctor.trials import Examination

    if unknown:
        raise UsageError(f"`abreast doctor` cannot take {unknown[0]!r}. `abreast doctor --help` lists its options.")
    outputs.require_writable("json", arguments.json)
    remotes = host_flags.remotes(arguments)
    destinations = [remote.destination for remote in remotes]
    redactor = Redactor(destination.rpartition("@")[0] for destination in destinations)
    jobs.forget_foreign_variables()
    runner = jobs.JobRunner(destinations, host_flags.ssh_flags(arguments), arguments.timeout)
    examination = Examination(runner, arguments.workers, [remote.workers for remote in remotes])

    verdicts, interrupted = [], False
    outputs.stop_as_on_ctrl_c()
    try:
        for verdict in examination.run(notify):
            verdicts.append(verdict)
    except KeyboardInterrupt:
        interrupted = True
    document = summary.document(examination, verdicts, redactor, interrupted=interrupted)
    outputs.show(summary.as_text(document))
    outputs.write_json(arguments.json, document)
    sys.exit(128 + signal.SIGINT if interrupted else 0 if document["passed"] else 1)
