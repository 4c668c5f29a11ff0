"""Starts one worker, by fork or in a fresh interpreter, with torchrun's environment."""

import os
import pickle
import signal
import sys
from collections.abc import Callable, Mapping

from abreast._utils import network
from abreast.errors import UsageError
from abreast.launch.config import LaunchConfig
from abreast.launch.layout import JobLayout
from abreast.launch.worker import env, forking, hooks, main, shutdown
from abreast.launch.worker.programs import Command, Program

# With -m, a file abreast.py in the working directory would hide the package. The program sets sys.path[0] later.
_RUN_WORKER = f"""
import os, pickle, sys
if not sys.flags.safe_path:
    sys.path[0] = os.devnull
from {main.__name__} import run_worker
run_worker(pickle.loads(bytes.fromhex(sys.argv[1])), int(sys.argv[2]))
"""


def environment(config: LaunchConfig, layout: JobLayout, rank: int, heartbeat_address: str) -> dict[str, str]:
    """Returns the variables that a worker gets on top of the launcher's own."""
    local_rank = rank - layout.ranks.start
    interface = network.interface_of(layout.address)
    nccl_interface = f"={interface}" if len(layout.hosts) > 1 else interface  # Without "=", NCCL takes it as a prefix.
    interfaces = {"GLOO_SOCKET_IFNAME": interface, "NCCL_SOCKET_IFNAME": nccl_interface}
    unset = {name: value for name, value in interfaces.items() if name not in os.environ and interface and value}
    worker_env = env.WorkerEnv(
        heartbeat_address=heartbeat_address,
        store_address=layout.master[0],
        store_port=layout.master[1],
        run_id=layout.run_id,
        worker_rank=rank,
        workers=layout.world_size,
        replace_gloo=config.replace_gloo,
        pass_local_rank=config.pass_local_rank,
        hang_timeout=config.hang_timeout,
        interface_variables=list(unset),
        imitated_gpus=config.imitated_gpus,
    )
    variables = {
        **dict.fromkeys(("RANK", "ROLE_RANK"), str(rank)),
        **dict.fromkeys(("WORLD_SIZE", "ROLE_WORLD_SIZE"), str(layout.world_size)),
        **unset,
        "LOCAL_RANK": str(local_rank),
        "LOCAL_WORLD_SIZE": str(config.workers),
        "GROUP_RANK": str(layout.host_index),
        "GROUP_WORLD_SIZE": str(len(layout.hosts)),
        "ROLE_NAME": config.role,
        "MASTER_ADDR": layout.master[0],
        "MASTER_PORT": str(layout.master[1]),
        "TORCHELASTIC_USE_AGENT_STORE": "True",
        "TORCHELASTIC_RUN_ID": layout.run_id,
        "ABREAST_LAUNCH_ID": layout.launch_id,
        "TORCHELASTIC_RESTART_COUNT": str(layout.attempt),
        "TORCHELASTIC_MAX_RESTARTS": str(config.max_restarts),
        "TORCHELASTIC_SIGNALS_TO_HANDLE": ",".join(config.stop_signals),
        "TORCHELASTIC_ERROR_FILE": os.devnull,  # Without one, torch's @record logs every rank's traceback.
        "TORCH_NCCL_ASYNC_ERROR_HANDLING": os.environ.get("TORCH_NCCL_ASYNC_ERROR_HANDLING", "1"),
        env.VARIABLE: worker_env.encode(),
    }
    if config.imitated_gpus:
        variables |= {"CUDA_VISIBLE_DEVICES": "", "ABREAST_DEVICE": "cpu"}
    if config.hash_seeds_from is not None:
        variables["PYTHONHASHSEED"] = os.environ.get("PYTHONHASHSEED") or str(config.hash_seeds_from + rank)
    if config.virtual_local_rank:
        variables |= {"LOCAL_RANK": "0", "CUDA_VISIBLE_DEVICES": visible_gpu(local_rank)}
    return variables


def visible_gpu(rank: int) -> str:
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
    """Starts a fresh process and returns its id. `streams` maps each standard descriptor to the one to put there."""
    if isinstance(program, Command):
        words = list(program.words)
    else:
        words = [sys.executable, "-u", "-c", _RUN_WORKER, pickle.dumps(program).hex(), str(os.getpid())]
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
    program: Callable[[], object],
    variables: Mapping[str, str],
    streams: Mapping[int, int],
    close_in_child: Callable[[], None],
) -> int:
    """Returns the worker's process id. The worker calls `close_in_child` first, and leaves by SystemExit."""
    launcher = os.getpid()
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
    if pid := os.fork():
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        return pid
    for target, source in streams.items():
        os.dup2(source, target)
    close_in_child()
    os.environ.update(variables)
    forking.reset_after_fork(relayed=bool(streams))

    def run_program() -> None:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        hooks.install()
        shutdown.skip_torch_teardown()
        program()

    return main.run_worker(run_program, launcher)
