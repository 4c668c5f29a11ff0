"""A run's folder on hosts that do not share it. Each writes its own copy, so that any of them can resume the run."""

import contextlib
import os
import secrets
import shutil
import zlib
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from abreast.comm import Communicator
from abreast.errors import UsageError, cannot_write
from abreast.rundir import formats
from abreast.rundir.checkpoints import CheckpointStore
from abreast.rundir.folder import RunFolder

_ACTIVITY = "abreast.start"
_PIECE_BYTES = 16 << 20
_LOGS = (formats.HISTORY, formats.LAYERS, formats.TIMING, formats.DIGESTS, formats.SUMMARY)


class _StoredRun(NamedTuple):
    """The run in one host's folder."""

    id: str | None
    step: int
    attempts: int
    history: int
    """A checksum of as many bytes of its history as rank 0's has."""

    def may_replace(self, first: "_StoredRun") -> bool:
        """A script may log on rank 0 only. So a copy of the same attempt must have all of rank 0's history."""
        has_all = self.attempts == first.attempts and self.history == first.history
        return self.id == first.id and (has_all or self.attempts > first.attempts)


def find_writers(comm: Communicator, path: Path) -> list[int]:
    """The first rank of each distinct folder, found by leaving markers and looking for the others'."""
    if not comm.hosts:
        return [0]
    token = comm.all_gather(_ACTIVITY, secrets.token_hex(8))[0]
    markers = {rank: path / f".abreast-{token}-{rank}" for rank, *_ in comm.hosts}
    is_writer = comm.rank in markers
    try:
        if is_writer:
            path.mkdir(parents=True, exist_ok=True)
            markers[comm.rank].touch()
    except OSError:  # Rank 0 will say why. Any other does without a copy.
        is_writer = comm.rank == 0
    comm.all_gather(_ACTIVITY)
    is_writer = is_writer and not any(os.path.exists(marker) for rank, marker in markers.items() if rank < comm.rank)
    writers = [rank for rank, writes in enumerate(comm.all_gather(_ACTIVITY, is_writer)) if writes]
    with contextlib.suppress(OSError, KeyError):
        markers[comm.rank].unlink()
    return writers


def explain(path: str, hosts: list[str], writers: list[int], source: int | None, *, is_sharded: bool) -> str:
    others = ", ".join(hosts[rank] for rank in writers[1:6]) + (" and more" if writers[6:] else "")
    message = f"the folder {path} on {hosts[0]} is not shared with {others}, so "
    if is_sharded:
        message += "with a sharded optimizer only the first gets new checkpoints"
    else:
        message += "each keeps a copy of the run, and any of them can resume it"
    return message if source is None else f"{message}; the latest was on {hosts[source]}"


def spread_newest(comm: Communicator, folder: RunFolder | None) -> int | None:
    """Gives every writer the latest state of the run. Returns the rank that it came from, if rank 0 lacked it."""
    nbytes = comm.all_gather(_ACTIVITY, folder and _history_bytes(folder))[0]
    stored = [run and _StoredRun(*run) for run in comm.all_gather(_ACTIVITY, folder and _stored_run(folder, nbytes))]
    candidates = {rank: run for rank, run in enumerate(stored) if run and run.step}
    if first := candidates.get(0):
        candidates = {0: first} | {rank: run for rank, run in candidates.items() if run.may_replace(first)}
    source = max(candidates, key=lambda rank: candidates[rank].step, default=None)
    stored = [run and run._replace(history=0) for run in stored]  # No copy is replaced for that alone.
    if source is None or all(run in (None, stored[source]) for run in stored):
        return None
    own = stored[comm.rank]
    draft = folder.path / f".abreast-copy-{secrets.token_hex(8)}" if folder and own != stored[source] else None
    try:
        _send(comm, source, folder, draft)
        if folder is not None and draft is not None:
            _install(folder, draft, is_same_run=own.id == stored[source].id, keeps_logs=comm.rank == 0)
    except OSError as error:
        raise cannot_write(folder and folder.path, error) from error
    finally:
        if draft is not None:
            shutil.rmtree(draft, ignore_errors=True)
    return source if stored[0] != stored[source] else None


def _history_bytes(folder: RunFolder) -> int:
    path = folder.path / formats.HISTORY
    return path.stat().st_size if path.exists() else 0


def _stored_run(folder: RunFolder, history_bytes: int) -> _StoredRun:
    document = folder.read_run() or {}
    run_id = document.get("id")
    newest = CheckpointStore(folder.path / formats.CHECKPOINTS).newest(run_id) if run_id else None
    checksum = 0
    with contextlib.suppress(FileNotFoundError), open(folder.path / formats.HISTORY, "rb") as history:
        for start in range(0, history_bytes, _PIECE_BYTES):
            checksum = zlib.crc32(history.read(min(_PIECE_BYTES, history_bytes - start)), checksum)
    return _StoredRun(run_id, newest.contents["step"] if newest else 0, len(document.get("attempts", ())), checksum)


def _files(folder: RunFolder) -> list[tuple[str, int]]:
    store, run = CheckpointStore(folder.path / formats.CHECKPOINTS), (folder.read_run() or {}).get("id")
    checkpoints = {one.path for one in (store.newest(run), store.for_use(run, best=True)) if one is not None}
    paths = [folder.path / name for name in (formats.RUN, *_LOGS)]
    paths += [path for parent in (*checkpoints, folder.path / formats.EVENTS) for path in sorted(parent.glob("*"))]
    return [(path.relative_to(folder.path).as_posix(), path.stat().st_size) for path in paths if path.is_file()]


def _send(comm: Communicator, source: int, folder: RunFolder | None, draft: Path | None) -> None:
    own = folder if comm.rank == source else None
    for name, nbytes in comm.all_gather(_ACTIVITY, own and _files(own))[source]:
        if PurePosixPath(name).is_absolute() or ".." in PurePosixPath(name).parts:
            raise UsageError(f"Rank {source} has offered the file {name!r}, which lies outside the run's folder.")
        with contextlib.ExitStack() as files:
            reading = own and files.enter_context(open(own.path / name, "rb"))
            if draft is not None:
                (draft / name).parent.mkdir(parents=True, exist_ok=True)
            writing = draft and files.enter_context(open(draft / name, "wb"))
            for _ in range(0, nbytes, _PIECE_BYTES):
                piece = comm.all_gather_bytes(reading.read(_PIECE_BYTES) if reading else b"")[source]
                if writing:
                    writing.write(piece)


def _install(folder: RunFolder, draft: Path, *, is_same_run: bool, keeps_logs: bool) -> None:
    """The checkpoints come last, so that a kill leaves none without its history."""
    if not is_same_run:
        folder.set_run_aside(has_checkpoints=not CheckpointStore(folder.path / formats.CHECKPOINTS).is_empty)
    files = [draft / name for name in (formats.RUN, *_LOGS)]
    for path in [*files, *draft.glob(f"{formats.EVENTS}/*"), *draft.glob(f"{formats.CHECKPOINTS}/*")]:
        target = folder.path / path.relative_to(draft)
        is_kept = path.is_dir() or (keeps_logs and path.name in (formats.HISTORY, formats.LAYERS))
        if is_kept and target.exists():  # Perhaps damaged, and in any case not lost.
            target.rename(target.with_name(f"replaced-{secrets.token_hex(4)}-{target.name}"))
        if path.exists():
            target.parent.mkdir(exist_ok=True)
            path.replace(target)
