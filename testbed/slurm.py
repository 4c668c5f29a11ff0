"""A Slurm cluster of one node, on one of the test bed's hosts."""

import contextlib
import os
import socket
import subprocess
import tempfile
from pathlib import Path

from testbed.tools import daemon, find, wait_until

_CONFIG = """ClusterName=testbed
SlurmctldHost={name}({address})
AuthInfo=socket={folder}/munge
SlurmUser=root
StateSaveLocation={folder}
SlurmdSpoolDir={folder}
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/slurmd.pid
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
MailProg=/bin/true
SlurmdParameters=config_overrides
NodeName={name} NodeAddr={address} CPUs=4
PartitionName=all Nodes=ALL Default=YES
"""


@contextlib.contextmanager
def cluster(host):
    """Gives the words that go before `srun` or `sbatch`."""
    munged, slurmctld, slurmd, sinfo, _ = find("munged", "slurmctld", "slurmd", "sinfo", "srun")
    with contextlib.ExitStack() as cleanup:
        folder = Path(cleanup.enter_context(tempfile.TemporaryDirectory()))
        folder.chmod(0o755)
        (folder / "slurm.conf").write_text(
            _CONFIG.format(name=socket.gethostname().partition(".")[0], address=host.address, folder=folder)
        )
        (folder / "cgroup.conf").write_text("CgroupPlugin=cgroup/v1\n")
        (key := folder / "key").touch(0o600)
        key.write_bytes(os.urandom(128))
        within, log = host.command(f"SLURM_CONF={folder}/slurm.conf"), folder / "log"
        files = [f"--{name}-file={folder}/munge.{name}" for name in ("pid", "log", "seed")]
        cleanup.enter_context(
            daemon([munged, "-F", "-f", f"--key-file={key}", f"--socket={folder}/munge", *files], log)
        )
        wait_until((folder / "munge").exists, log)
        for program in (slurmctld, slurmd):
            cleanup.enter_context(daemon([*within, program, "-D"], log))
        wait_until(lambda: b"idle" in subprocess.run([*within, sinfo], capture_output=True).stdout, log)
        yield within
