"""An sshd on each host, with keys made for the occasion."""

import contextlib
import tempfile
from pathlib import Path

from testbed.tools import call, daemon, find, wait_until


@contextlib.contextmanager
def servers(hosts):
    """Gives the ssh command that knows them by their names, which no name server does."""
    sshd, ssh, _ = find("sshd", "ssh", "ssh-keygen")
    Path("/run/sshd").mkdir(exist_ok=True)
    with contextlib.ExitStack() as cleanup:
        folder = Path(cleanup.enter_context(tempfile.TemporaryDirectory()))
        call("ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", key := folder / "key")
        (folder / "known").write_text(f"* {Path(f'{key}.pub').read_text()}")
        aliases = "".join(f"Host {host.name}\n  HostName {host.address}\n" for host in hosts)
        (folder / "config").write_text(f"{aliases}Host *\n  IdentityFile {key}\n  UserKnownHostsFile {folder}/known\n")
        for host in hosts:
            settings = {"ListenAddress": host.address, "HostKey": key, "AuthorizedKeysFile": f"{key}.pub"}
            settings |= {"StrictModes": "no", "UsePAM": "no", "PidFile": "none", "PasswordAuthentication": "no"}
            settings |= {"SetEnv": f"ABREAST_HOST={host.name} HOME={folder} CUDA_VISIBLE_DEVICES="}
            options = [f"-o{name}={value}" for name, value in settings.items()]
            log = folder / f"{host.name}.log"
            cleanup.enter_context(daemon(host.command(sshd, "-D", "-e", "-f", "/dev/null", *options), log))
            wait_until(lambda log=log: "listening" in log.read_text(), log)
        yield f"{ssh} -F {folder}/config"
