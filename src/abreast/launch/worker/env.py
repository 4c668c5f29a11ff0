"""What the launcher tells the processes of a job. It is in their environment, so their children inherit it."""

import json
import os
from dataclasses import asdict, dataclass

VARIABLE = "ABREAST_WORKER_ENV"


@dataclass(frozen=True)
class WorkerEnv:
    heartbeat_address: str
    store_address: str
    store_port: int
    run_id: str
    worker_rank: int  # The rank of the worker that this process is, or descends from.
    workers: int  # The number on all hosts together.
    replace_gloo: bool
    pass_local_rank: bool
    hang_timeout: float | None
    interface_variables: list[str]  # The variables that the launcher has set to give Gloo and NCCL their interface.
    imitated_gpus: int = 0

    def encode(self) -> str:
        return json.dumps(asdict(self))


def read() -> WorkerEnv | None:
    """Returns None outside a job, and also under another launcher that runs within a job."""
    if not (text := os.environ.get(VARIABLE)):
        return None
    worker_env = WorkerEnv(**json.loads(text))
    return worker_env if os.environ.get("TORCHELASTIC_RUN_ID", worker_env.run_id) == worker_env.run_id else None
