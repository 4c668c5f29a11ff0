"""Carries the workers' output to the launcher's streams and to log files."""

import contextlib
import os
import re
import selectors
import socket
import tempfile
import termios
import tty
from dataclasses import dataclass, field
from pathlib import Path
from string import Template
from typing import BinaryIO

from abreast.errors import UsageError
from abreast.launch.screen import Screen, Speaker
from abreast.launch.settings import STDERR, STDOUT, Output, Settings

_NAMES = {STDOUT: "stdout", STDERR: "stderr"}
# What a script's own child processes print when Ctrl-C reaches them.
_INTERRUPTION = re.compile(
    rb"^(\[rank\d+\]: )?(Traceback \(most recent|  File \"|    |KeyboardInterrupt|Process \S+:|Exception ignored|"
    rb"During handling of).*\n?",
    re.MULTILINE,
)


@dataclass
class _Stream:
    source: int
    sink: int | None
    speaker: Speaker
    screen: Screen | None
    is_stderr: bool
    log: BinaryIO | None = None
    wanted: tuple[bytes, ...] = ()
    collection: BinaryIO | None = None
    unsorted: bytearray = field(default_factory=bytearray)


class Relay:
    """Lasts for the whole job; `connect` and `close` frame each attempt."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._output = settings.output or Output()
        self._screens = {STDERR: Screen(STDERR)}
        self._screens[STDOUT] = self._screens[STDERR] if os.path.sameopenfile(STDOUT, STDERR) else Screen(STDOUT)
        self._streams: list[_Stream] = []
        self._size: tuple[int, int] | None = None
        self.hide_interruptions = False
        self.folder = self._make_folder()

    def _make_folder(self) -> Path | None:
        """Laid out as torchrun's."""
        output = self._output
        if not (output.log_dir or any([*output.redirected.values(), *output.teed.values(), *output.filters.values()])):
            return None
        try:
            if output.log_dir:
                os.makedirs(output.log_dir, exist_ok=True)
            name = re.sub(r"[^\w.-]", "_", self._settings.run_id)[:100]
            return Path(tempfile.mkdtemp(prefix=f"{name}_", dir=output.log_dir))
        except OSError as error:
            raise UsageError(
                f"Logs cannot go to {output.log_dir!r}: {error.strerror}. Give another --log-dir."
            ) from None

    def connect(self, rank: int, attempt: int) -> dict[int, int]:
        """The descriptors for a worker's standard streams."""
        if self._settings.output is None:
            return {}
        output = self._output
        sinks: dict[int, int] = {}
        names = {"rank": rank, "local_rank": rank, "role_name": self._settings.role, "hostname": socket.gethostname()}
        mark = os.fsencode(Template(output.mark).safe_substitute(names))
        for number in (STDERR, STDOUT):
            teed, redirected = output.teed.get(rank, 0) & number, output.redirected.get(rank, 0) & number
            shown = (teed or not redirected) and (output.shown_ranks is None or rank in output.shown_ranks)
            screen = self._screens[number] if shown else None
            if number == STDOUT and self.folder is None and screen is self._streams[-1].screen:
                sinks[number] = sinks[STDERR]  # One channel keeps the order between the two.
                continue
            # Behind a terminal of its own, a script still draws its bars and colours.
            source, sinks[number] = _terminal() if screen and screen.is_terminal else os.pipe()
            os.set_blocking(source, False)
            stream = _Stream(source, sinks[number], Speaker(mark), screen, number == STDERR)
            if teed or redirected:
                stream.log = self._open(f"attempt_{attempt}/{rank}/{_NAMES[number]}.log")
            if wanted := output.filters.get(number):
                stream.wanted = tuple(map(os.fsencode, wanted))
                stream.collection = self._open(f"attempt_{attempt}/filtered_{_NAMES[number]}.log")
            self._streams.append(stream)
        self._size = None
        self._follow_size()
        return sinks

    def variables(self) -> dict[str, str]:
        """For the worker just connected. Rich would measure the real terminal, through standard input."""
        if self._size is None or not self._size[1]:
            return {}
        return {"COLUMNS": os.environ.get("COLUMNS") or str(_narrowed(self._size, self._streams[-1])[1])}

    def _open(self, name: str) -> BinaryIO:
        assert self.folder is not None
        (self.folder / name).parent.mkdir(parents=True, exist_ok=True)
        return open(self.folder / name, "ab", buffering=0)

    def let_go(self) -> None:
        """Of the workers' ends, once they have them."""
        for stream in self._streams:
            if stream.sink is not None:
                os.close(stream.sink)
                stream.sink = None

    def serve(self, selector: selectors.BaseSelector) -> None:
        for stream in self._streams:
            selector.register(stream.source, selectors.EVENT_READ, lambda one=stream: self._read(one, selector))

    def _read(self, stream: _Stream, selector: selectors.BaseSelector) -> None:
        try:
            data = os.read(stream.source, 1 << 16)
        except BlockingIOError:
            return
        except OSError:  # A terminal's way of ending.
            data = b""
        self._log(stream, data)
        if stream.screen is not None:
            hide = self.hide_interruptions and stream.is_stderr
            stream.screen.say(stream.speaker, _INTERRUPTION.sub(b"", data) if hide else data)
        # When the reader of a pipe has gone, the worker finds out as if it had written there itself.
        if not data or (stream.screen is not None and stream.screen.is_broken and stream.log is None):
            selector.unregister(stream.source)
            self._streams.remove(stream)
            _close(stream)

    def _log(self, stream: _Stream, data: bytes) -> None:
        try:
            if stream.log is not None:
                stream.log.write(data)
            if stream.collection is not None:
                *lines, stream.unsorted = (stream.unsorted + (data or b"\n")).split(b"\n")
                found = [line for line in lines if any(text in line for text in stream.wanted)]
                stream.collection.write(b"".join(stream.speaker.mark + line + b"\n" for line in found))
        except OSError as error:
            self.announce(f"a log in {self.folder} cannot be written ({error.strerror}); its output is shown here")
            stream.log = stream.collection = None
            stream.screen = self._screens[STDERR if stream.is_stderr else STDOUT]

    @property
    def has_text_waiting(self) -> bool:
        return any(screen.has_text_waiting for screen in self._screens.values())

    def tick(self) -> None:
        self._follow_size()
        for screen in self._screens.values():
            screen.show_unfinished()

    def _follow_size(self) -> None:
        terminal = next((screen for screen in self._screens.values() if screen.is_terminal), None)
        with contextlib.suppress(termios.error):
            if terminal and self._streams and (size := termios.tcgetwinsize(terminal.descriptor)) != self._size:
                self._size = size
                for stream in self._streams:
                    if stream.screen is not None and stream.screen.is_terminal:
                        termios.tcsetwinsize(stream.source, _narrowed(size, stream))

    def finish_lines(self) -> None:
        """So that a report comes after all that led to it."""
        for stream in self._streams:
            if stream.screen is not None:
                stream.screen.finish(stream.speaker)

    def announce(self, message: str) -> None:
        self._screens[STDERR].announce(f"abreast: {message}")

    def disown(self) -> None:
        """In a forked worker."""
        self.let_go()
        for stream in self._streams:
            stream.screen = None
        self.close()

    def close(self) -> None:
        while self._streams:
            _close(self._streams.pop())


def _terminal() -> tuple[int, int]:
    try:
        source, sink = os.openpty()
    except OSError:
        return os.pipe()
    tty.setraw(sink)  # The real terminal does the translating.
    return source, sink


def _narrowed(size: tuple[int, int], stream: _Stream) -> tuple[int, int]:
    return size[0], size[1] and max(20, size[1] - len(stream.speaker.mark))


def _close(stream: _Stream) -> None:
    if stream.screen is not None:
        stream.screen.finish(stream.speaker)
    os.close(stream.source)
    for file in (stream.log, stream.collection):
        if file is not None:
            file.close()
