"""Starts one worker, by fork or in a fresh interpreter, with torchrun's environment."""

import os
import pickle
import signal
import sys
from collections.abc import Callable, Mapping

from abreast.errors import UsageError
from abreast.launch import adapters, briefing, exiting, forking
from abreast.launch.ports import LOOPBACK
from abreast.launch.programs import Command
from abreast.launch.settings import Settings
from abreast.launch.worker import work

Program = Callable[[], object] | Command


def environment(settings: Settings, rank: int, attempt: int, port: int, address: str) -> dict[str, str]:
    """What a worker gets besides the launcher's own."""
    loopback = [name for name in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME") if name not in os.environ]
    told = briefing.Briefing(
        address=address,
        port=port,
        run_id=settings.run_id,
        worker=rank,
        workers=settings.workers,
        serve_gloo=settings.serve_gloo,
        pass_local_rank=settings.pass_local_rank,
        hang_timeout=settings.hang_timeout,
        loopback_variables=loopback,
    )
    variables = {
        **dict.fromkeys(("RANK", "LOCAL_RANK", "ROLE_RANK"), str(rank)),
        **dict.fromkeys(("WORLD_SIZE", "LOCAL_WORLD_SIZE", "ROLE_WORLD_SIZE"), str(settings.workers)),
        **dict.fromkeys(loopback, "lo" if sys.platform == "linux" else "lo0"),
        "GROUP_RANK": "0",
        "GROUP_WORLD_SIZE": "1",
        "ROLE_NAME": settings.role,
        "MASTER_ADDR": LOOPBACK,
        "MASTER_PORT": str(port),
        "TORCHELASTIC_USE_AGENT_STORE": "True",
        "TORCHELASTIC_RUN_ID": settings.run_id,
        "TORCHELASTIC_RESTART_COUNT": str(attempt),
        "TORCHELASTIC_MAX_RESTARTS": str(settings.max_restarts),
        "TORCHELASTIC_SIGNALS_TO_HANDLE": ",".join(settings.stop_signals),
        "TORCHELASTIC_ERROR_FILE": os.devnull,  # Without one, torch's @record logs every rank's traceback.
        "TORCH_NCCL_ASYNC_ERROR_HANDLING": os.environ.get("TORCH_NCCL_ASYNC_ERROR_HANDLING", "1"),
        briefing.VARIABLE: told.encode(),
    }
    if settings.virtual_local_rank:
        variables |= {"LOCAL_RANK": "0", "CUDA_VISIBLE_DEVICES": _own_gpu(rank)}
    return variables


def check(settings: Settings) -> None:
    """Before any worker runs."""
    if settings.virtual_local_rank:
        _own_gpu(settings.workers - 1)


def _own_gpu(rank: int) -> str:
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    if visible is None:
        return str(rank)
    names = [name.strip() for name in visible.split(",") if name.strip()]
    if rank >= len(names):
        raise UsageError(
            f"--virtual-local-rank gives each worker a GPU, but CUDA_VISIBLE_DEVICES names {len(names)}. "
            "Start fewer workers."
        )
    return names[rank]


def spawn(program: Program, variables: Mapping[str, str], streams: Mapping[int, int]) -> int:
    """`streams` gives the descriptor that is to become each standard one."""
    if isinstance(program, Command):
        words = list(program.words)
    else:
        words = [sys.executable, "-u", "-m", "abreast.launch.worker", pickle.dumps(program).hex(), str(os.getpid())]
    actions = [(os.POSIX_SPAWN_DUP2, source, target) for target, source in streams.items()]
    try:
        return os.posix_spawnp(
            words[0], words, os.environ | variables, file_actions=actions, setsigdef=(signal.SIGPIPE, signal.SIGXFSZ)
        )
    except OSError as error:
        raise UsageError(
            f"{words[0]!r} cannot be run: {error.strerror}. It has to be executable, and a script needs a #! line."
        ) from None


def fork(
    program: Callable[[], object], variables: Mapping[str, str], streams: Mapping[int, int], disown: Callable[[], None]
) -> int:
    """In the child this ends in SystemExit. `disown` drops there what is the launcher's."""
    launcher = os.getpid()
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
    if pid := os.fork():
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        return pid
    for target, source in streams.items():
        os.dup2(source, target)
    disown()
    os.environ.update(variables)
    forking.refresh(relayed=bool(streams))

    def adapted() -> None:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        adapters.install()
        exiting.shorten()
        program()

    return work(adapted, launcher)
