"""Times a job's steps from inside its workers. The launcher calls `install` before the script starts."""

import atexit
import multiprocessing
import os

from abreast.scale.probe import library, saves, stock
from abreast.scale.probe.recorder import Recorder
from abreast.scale.timeline import VARIABLE, Orders


def install() -> None:
    orders = Orders.decode(os.environ[VARIABLE])
    saves.divert(orders.folder / "saves")
    if multiprocessing.parent_process() is not None or orders.is_claimed():  # A child of a worker.
        return
    recorder = Recorder(orders)
    atexit.register(recorder.hand_in)
    stock.watch(recorder)
    library.watch(recorder, orders.batch_factor)
