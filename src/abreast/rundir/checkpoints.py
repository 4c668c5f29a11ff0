"""The folder of a run's checkpoints. Each appears whole or not at all, and nothing of the user's is ever removed."""

import contextlib
import errno
import json
import math
import os
import re
import secrets
import shutil
import zlib
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

from abreast.errors import cannot_write, notify, refuse_newer
from abreast.rundir.checkpoint_files import BASE, Listing, StoredFile, files_by_object, stored_files
from abreast.rundir.fields import as_mapping
from abreast.rundir.formats import FORMAT, FORMAT_WITH_BASE, DamageError, read_json
from abreast.rundir.growing_json import GrowingEncoder
from abreast.rundir.retention import KeptCheckpoint, Order, Retention

MANIFEST = "checkpoint.json"
FINAL = "final"

_REWRITTEN = ".rewritten"
_NAME = re.compile(r"step-(?P<step>\d{8,})(?:\.(?P<suffix>\d+))?(?:\.rewritten)?")
_DRAFT_NAME = re.compile(r"\.abreast-[0-9a-f]{16}")


class FileContent(Protocol):
    def parts(self) -> Iterable[bytes | memoryview]: ...


NewFiles = Mapping[str, FileContent | StoredFile]
"""The files of a new checkpoint, by name. One that is already stored gets a hard link."""


class LinkError(OSError):
    """A hard link could not be made, so the checkpoint was not written."""


class ReplacedError(DamageError):
    """A checkpoint was removed or rewritten while another process read it."""

    def __init__(self) -> None:
        super().__init__("it was removed or rewritten while it was being read")


@dataclass(frozen=True)
class Checkpoint:
    path: Path
    contents: dict[str, Any]
    files: Listing

    @property
    def is_resumable(self) -> bool:
        """A checkpoint that is not resumable has only weights."""
        return "loops" in self.contents

    def files_by_object(self) -> dict[str, list[StoredFile]]:
        return files_by_object(self.path, self.files)

    def require_unreplaced(self) -> None:
        try:
            files = open_manifest(self.path).files
        except DamageError:
            files = None
        if files != self.files:
            raise ReplacedError


class CheckpointStore:
    def __init__(self, path: Path) -> None:
        self.path = path
        self._damaged: list[Path] = []
        self._encoder = GrowingEncoder()
        # These spare each write a pass over the folder, in which only the holder of the run's lock makes checkpoints.
        self._retentions: dict[str, Retention] = {}
        self._suffixes: dict[str, int] | None = None

    def newest(self, run_id: str | None, *, before: float = math.inf) -> Checkpoint | None:
        """Find the last intact, resumable checkpoint of that run, or of any run. Only `tidy` renames damaged ones."""
        for path in self._newest_first():
            if _order(path).step >= before:
                continue
            try:
                checkpoint = open_manifest(path)
                if run_id in (None, checkpoint.contents["run"]) and checkpoint.is_resumable:
                    return _verified(checkpoint)
            except DamageError as damage:
                warn_of_damage(path, damage)
                self._damaged.append(path)
        return None

    def for_use(self, run_id: str | None, *, best: bool) -> Checkpoint | None:
        """Find the last intact checkpoint, even one that has only weights. With `best`, the best is tried first.

        Raises ReplacedError if a live run gets in the way, since an older checkpoint would be the wrong answer.
        """
        paths = [*self.path.glob(FINAL), *self._newest_first()]
        candidates = _open_each(paths, run_id)
        if best:
            candidates = _best_first(candidates)
        for checkpoint in candidates:
            with _passing_over_damage(checkpoint.path):
                return _verified(checkpoint)
        return None

    def unverified(self, run_id: str) -> Iterator[tuple[Path, dict[str, Any]]]:
        """Yield the path and contents of the run's checkpoints, newest first. No checksum or format is checked."""
        for path in self._newest_first():
            with contextlib.suppress(DamageError, OSError):
                contents = as_mapping(as_mapping(read_json(path / MANIFEST)).get("contents"))
                if contents.get("run") == run_id:
                    yield path, contents

    @property
    def has_damage(self) -> bool:
        return bool(self._damaged)

    @property
    def is_empty(self) -> bool:
        return not any((path / MANIFEST).exists() for path in self._newest_first())

    def tidy(self) -> None:
        """Prepare for training: rename damaged checkpoints, and remove unfinished ones and the final weights."""
        for path in filter(Path.exists, self._damaged):
            path.rename(self._unused_path(f"damaged-{path.name}"))
        self._damaged = []
        for path in list(self.path.glob(f"step-*{_REWRITTEN}")):
            if _NAME.fullmatch(path.name):
                self._finish_rewrite(path)
        for path in self.path.glob(".abreast-*"):
            if _DRAFT_NAME.fullmatch(path.name):
                shutil.rmtree(path, ignore_errors=True)
        self._remove_if_intact(self.path / FINAL)
        self.rescan()

    def rescan(self) -> None:
        """Forget what is known of the folder, in which the user may have added or removed something."""
        self._retentions = {}
        self._suffixes = None

    def kept(self, run_id: str) -> Retention:
        """The run's checkpoints, other than the final weights."""
        if run_id not in self._retentions:
            retention = Retention()
            for path in reversed(self._newest_first()):
                with contextlib.suppress(DamageError):
                    checkpoint = open_manifest(path)
                    if checkpoint.contents["run"] == run_id:
                        retention.add(_as_kept(checkpoint))
            self._retentions[run_id] = retention
        return self._retentions[run_id]

    def write(self, name: str, contents: dict[str, Any], files: NewFiles) -> Checkpoint:
        written = self._publish(self._unused_path(name), contents, files)
        if _NAME.fullmatch(name):
            self._last_suffixes()[name] = _order(written.path).suffix
            if contents["run"] in self._retentions:
                self._retentions[contents["run"]].add(_as_kept(written))
        return written

    def rewrite(self, path: Path, files: NewFiles) -> bool:
        """Give a checkpoint other files for the same tensors. Returns False if it is pinned, and stays as it was.

        A folder cannot be replaced in one step. So the new one first appears beside the old, as a checkpoint in its
        own right, and `tidy` completes what a kill interrupts.
        """
        old = open_manifest(path)
        if is_pinned(path, old.files):
            return False
        self.rescan()
        rewritten = self._publish(path.with_name(path.name + _REWRITTEN), old.contents, files).path
        try:
            return self._finish_rewrite(rewritten)
        except OSError as error:
            raise cannot_write(path, error) from error

    def prune(self, run_id: str, keep: int) -> Path | None:
        """Remove all but the best and the `keep` newest resumable checkpoints. Return the path of the best."""
        retention = self.kept(run_id)
        for checkpoint in retention.take_surplus(keep):
            self._remove(checkpoint.path, checkpoint.files)
        return retention.best.path if retention.best else None

    def _publish(self, path: Path, contents: dict[str, Any], files: NewFiles) -> Checkpoint:
        draft = self._draft_path()
        try:
            draft.mkdir(parents=True)
            # The links come first, so that nothing has been written in vain if one fails.
            listed = {name: _link(file, draft / name) for name, file in files.items() if isinstance(file, StoredFile)}
            for name, file in files.items():
                if not isinstance(file, StoredFile):
                    listed[name] = _write(draft / name, file.parts())
            _write(draft / MANIFEST, [_manifest(listed, self._encoder.encode(contents))])
            _sync(draft)
            draft.rename(path)
            _sync(self.path)
            _sync(self.path.parent)
        except LinkError:
            raise
        except OSError as error:
            raise cannot_write(path, error) from error
        finally:
            shutil.rmtree(draft, ignore_errors=True)
        return Checkpoint(path, contents, listed)

    def _finish_rewrite(self, rewritten: Path) -> bool:
        path = rewritten.with_suffix("")
        self._remove_if_intact(path)
        if os.path.lexists(path):  # It has been pinned meanwhile.
            self._remove_if_intact(rewritten)
            return False
        rewritten.rename(path)
        _sync(self.path)
        return True

    def _remove_if_intact(self, path: Path) -> None:
        with contextlib.suppress(DamageError):
            self._remove(path, open_manifest(path).files)

    def _remove(self, path: Path, files: Listing) -> None:
        with contextlib.suppress(OSError):
            if not is_pinned(path, files):
                shutil.rmtree(path.rename(self._draft_path()))

    def _unused_path(self, name: str) -> Path:
        """A name that has been used gets a higher suffix, since that orders two checkpoints of one step."""
        suffix = self._last_suffixes().get(name, 0) + 1
        while os.path.lexists(path := self.path / (name if suffix == 1 else f"{name}.{suffix}")):
            suffix += 1
        return path

    def _last_suffixes(self) -> dict[str, int]:
        if self._suffixes is None:
            oldest_first = map(_order, reversed(self._newest_first()))
            self._suffixes = {name_of(order.step): order.suffix for order in oldest_first}
        return self._suffixes

    def _draft_path(self) -> Path:
        return self.path / f".abreast-{secrets.token_hex(8)}"

    def _newest_first(self) -> list[Path]:
        paths = [path for path in self.path.glob("step-*") if _NAME.fullmatch(path.name)]
        return sorted(paths, key=_order, reverse=True)


def name_of(step: int) -> str:
    return f"step-{step:08d}"


def is_pinned(path: Path, files: Listing) -> bool:
    """A checkpoint is left as it is if it is a symbolic link, or if the user has put a file in it."""
    return path.is_symlink() or not set(os.listdir(path)) <= {MANIFEST, *files}


def open_verified(path: Path) -> Checkpoint:
    return _verified(open_manifest(path))


def warn_of_damage(path: Path, damage: DamageError) -> None:
    if path.exists():  # Otherwise it has just been removed.
        notify(f"the checkpoint {path} is damaged and is passed over: {damage}")


def _order(path: Path) -> Order:
    match = _NAME.fullmatch(path.name)
    assert match is not None
    return Order(int(match["step"]), int(match["suffix"] or 1))


def _as_kept(checkpoint: Checkpoint) -> KeptCheckpoint:
    is_best = bool(checkpoint.contents.get("is_best"))
    return KeptCheckpoint(_order(checkpoint.path), checkpoint.path, checkpoint.files, checkpoint.is_resumable, is_best)


def _open_each(paths: Iterable[Path], run_id: str | None) -> Iterator[Checkpoint]:
    for path in paths:
        with _passing_over_damage(path):
            checkpoint = open_manifest(path)
            if run_id in (None, checkpoint.contents["run"]):
                yield checkpoint


def _best_first(newest_first: Iterator[Checkpoint]) -> Iterator[Checkpoint]:
    newer = []
    for checkpoint in newest_first:
        if checkpoint.contents.get("is_best"):
            yield checkpoint
            break
        newer.append(checkpoint)
    yield from newer
    yield from newest_first


@contextlib.contextmanager
def _passing_over_damage(path: Path) -> Iterator[None]:
    try:
        yield
    except DamageError as damage:
        if isinstance(damage, ReplacedError) or not os.path.lexists(path):
            raise ReplacedError from None
        warn_of_damage(path, damage)


@contextlib.contextmanager
def noticing_removal() -> Iterator[None]:
    """On NFS, even an open file goes stale when another host removes it."""
    try:
        yield
    except OSError as error:
        if error.errno in (errno.ENOENT, errno.ESTALE):
            raise ReplacedError from None
        raise


def open_manifest(path: Path) -> Checkpoint:
    """Read and check the manifest, but not the files that it lists."""
    with noticing_removal():
        try:
            manifest = read_json(path / MANIFEST)
        except DamageError:
            manifest = {}
    if manifest is None:
        raise DamageError(f"{MANIFEST} is missing")
    refuse_newer(manifest.get("format"), FORMAT_WITH_BASE, path)
    body = _body(manifest.get("files"), json.dumps(manifest.get("contents")))
    if manifest.get("crc32") != zlib.crc32(body) or manifest.get("format") != _format_of(manifest["files"]):
        raise DamageError(f"{MANIFEST} does not match its checksum")
    return Checkpoint(path, manifest["contents"], manifest["files"])


def _verified(checkpoint: Checkpoint) -> Checkpoint:
    try:
        with noticing_removal():
            for file in stored_files(checkpoint.path, checkpoint.files).values():
                file.verify()
    except DamageError:
        checkpoint.require_unreplaced()
        raise
    return checkpoint


def _format_of(files: Listing) -> int:
    return FORMAT_WITH_BASE if any(name.endswith(BASE) for name in files) else FORMAT


def _body(files: object, contents: str) -> bytes:
    return f'{{"files": {json.dumps(files)}, "contents": {contents}}}'.encode()


def _manifest(files: Listing, contents: str) -> bytes:
    body = _body(files, contents)
    return b'{"format": %d, "crc32": %d, ' % (_format_of(files), zlib.crc32(body)) + body.removeprefix(b"{")


def _link(file: StoredFile, path: Path) -> dict[str, int]:
    try:
        os.link(file.path.resolve(), path)
    except OSError as error:
        raise LinkError(error.errno, error.strerror) from error
    return {"bytes": file.nbytes, "crc32": file.crc32}


def _write(path: Path, parts: Iterable[bytes | memoryview]) -> dict[str, int]:
    crc32 = 0
    with open(path, "xb") as file:
        for part in parts:
            crc32 = zlib.crc32(part, crc32)
            file.write(part)
        file.flush()
        os.fsync(file.fileno())
        return {"bytes": file.tell(), "crc32": crc32}


def _sync(folder: Path) -> None:
    with contextlib.suppress(OSError):  # Not every system can sync a folder.
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
