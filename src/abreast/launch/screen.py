"""Puts several workers' text on one terminal or file, with no line mixed into another."""

import os
import re
import select
import time

_BREAKS = re.compile(rb"([\r\n]|\x1b\[[0-9;?]*[A-Za-ln-z])")  # All that moves the cursor or erases; not colours.
_DEBUGGER = re.compile(rb"(\(Pdb\+*\)|pdb>|>>>) $")
_QUESTION = re.compile(rb"[:?>)\]] ?$")
_ERASE = b"\r\x1b[K"
_LONGEST_LINE = 64 << 20
# `print` writes its text and its newline apart.
_SETTLE_SECONDS = 0.03


class Speaker:
    """One stream of one worker."""

    def __init__(self, mark: bytes) -> None:
        self.mark = mark
        self.unfinished = bytearray()
        self.since = 0.0
        """When the unfinished line began to differ from what is shown; 0 if it does not."""
        self.needs_mark = True


class Screen:
    def __init__(self, descriptor: int) -> None:
        self.descriptor = descriptor
        self.is_terminal = os.isatty(descriptor)
        self.is_broken = False
        self._attended = os.isatty(0)
        self._holder: Speaker | None = None
        """The one whose unfinished line the cursor stands in."""
        self._waiting: dict[Speaker, None] = {}

    @property
    def has_text_waiting(self) -> bool:
        return any(speaker.since for speaker in self._waiting)

    def say(self, speaker: Speaker, text: bytes) -> None:
        if speaker is self._holder:
            rest_of_line, newline, text = text.partition(b"\n")
            self._write(self._marked(speaker, rest_of_line + newline))
            speaker.unfinished += rest_of_line
            if not newline:
                # A progress bar's earlier states need not be drawn again.
                del speaker.unfinished[: max(0, speaker.unfinished.rstrip(b"\r").rfind(b"\r"))]
                return
            speaker.unfinished.clear()
            self._holder = None
        end = text.rfind(b"\n") + 1
        if not self.is_terminal:  # In a file, each state of a progress bar is a line.
            end = max(end, text.rfind(b"\r", 0, len(text) - 1) + 1)
        if end or len(speaker.unfinished) > _LONGEST_LINE:
            self._write_lines(speaker, bytes(speaker.unfinished) + text[:end])
            speaker.unfinished.clear()
            speaker.since = 0.0
        speaker.unfinished += text[end:]
        self._waiting.pop(speaker, None)
        if speaker.unfinished:
            speaker.since = speaker.since or time.monotonic()
            self._waiting[speaker] = None

    def show_unfinished(self) -> None:
        """Progress bars and prompts. On a terminal the latest has the last line, and yields it to whole lines."""
        now = time.monotonic()
        for speaker in [one for one in self._waiting if one.since and now - one.since >= _SETTLE_SECONDS]:
            speaker.since = 0.0
            end = bytes(speaker.unfinished[-16:])
            if self.is_terminal or _DEBUGGER.search(end) or (self._attended and _QUESTION.search(end)):
                self._clear()
                del self._waiting[speaker]
                self._holder, speaker.needs_mark = speaker, True
                self._write(self._marked(speaker, bytes(speaker.unfinished)))

    def finish(self, speaker: Speaker) -> None:
        """It will say no more."""
        if speaker.unfinished:
            self.say(speaker, b"\n")

    def announce(self, text: str) -> None:
        self._write_lines(Speaker(b""), text.encode(errors="backslashreplace") + b"\n")

    def _write_lines(self, speaker: Speaker, text: bytes) -> None:
        interrupted = self._clear()
        if self.is_terminal:
            speaker.needs_mark = True
            self._write(self._marked(speaker, text if text.endswith(b"\n") else text + b"\n"))
        else:
            lines = text.replace(b"\r\n", b"\n").lstrip(b"\r").replace(b"\n\r", b"\n").splitlines()
            self._write(b"".join(speaker.mark + line + b"\n" for line in lines))
        if interrupted is not None:
            interrupted.since = time.monotonic()

    def _clear(self) -> Speaker | None:
        """Free the cursor's line. Returns the speaker whose text has to be drawn again."""
        holder, self._holder = self._holder, None
        if holder is None:
            return None
        if not self.is_terminal:
            holder.unfinished.clear()
            self._write(b"\n")
            return None
        self._write(_ERASE)
        self._waiting[holder] = None
        return holder

    def _marked(self, speaker: Speaker, text: bytes) -> bytes:
        parts = []
        for index, part in enumerate(_BREAKS.split(text)):
            if index % 2:
                speaker.needs_mark |= part in b"\r\n"
            elif part and speaker.needs_mark:
                parts.append(speaker.mark)
                speaker.needs_mark = False
            parts.append(part)
        return b"".join(parts)

    def _write(self, data: bytes) -> None:
        rest = memoryview(data)
        while rest and not self.is_broken:
            try:
                rest = rest[os.write(self.descriptor, rest) :]
            except BlockingIOError:
                select.select([], [self.descriptor], [])
            except OSError:
                self.is_broken = True
