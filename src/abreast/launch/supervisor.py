"""Watches one attempt at a job, decides when it is over and why, and stops it."""

import signal
import tempfile
from collections.abc import Callable
from dataclasses import dataclass

from abreast.errors import name_ranks
from abreast.launch import reports
from abreast.launch.crew import Crew
from abreast.launch.failure import Failure, Role, first_cause
from abreast.launch.guardian import Signals
from abreast.launch.oom import OomWatch
from abreast.launch.relay import Relay
from abreast.launch.settings import HANG_SECONDS, Settings

NOTICE_SECONDS = 60.0
# How long a failure that may be a mere consequence waits for its cause to be heard of.
_PATIENCE = {Role.CAUSE: 0.0, Role.SHARED: 0.25, Role.BYSTANDER: 1.0}
_GRACE_AFTER_SIGNAL = 30.0
_GRACE_AFTER_FAILURE = 5.0
_UNCLAIMED_SECONDS = 5.0


@dataclass(frozen=True)
class Ending:
    status: int = 0
    report: str = ""
    by_signal: bool = False


class Supervisor:
    def __init__(
        self, crew: Crew, settings: Settings, relay: Relay, signals: Signals, tell: Callable[[str], None]
    ) -> None:
        self._crew = crew
        self._settings = settings
        self._relay = relay
        self._signals = signals
        self._tell = tell
        self._stop_signals = {signal.Signals[name] for name in settings.stop_signals}
        self._received: list[int] = []
        self._failures: dict[int, Failure] = {}
        self._explained: set[int] = set()
        self._next_notice = 0.0
        self._oom = OomWatch()

    def watch(self) -> Ending:
        crew, failing_since = self._crew, None
        while True:
            self._step()
            if self._received:
                return self._obey(self._received[0])
            if cause := first_cause(self._failures.values()):
                failing_since = crew.now if failing_since is None else failing_since
                settled = not crew.running or crew.now - failing_since >= _PATIENCE[Role(cause.role)]
                if settled and not self._signals.pending:
                    report = self._explain(cause)
                    # Ctrl-C can be heard of from a worker first.
                    if not self._signals.pending:
                        return self._fail(cause.status, report)
            elif not crew.running and not self._signals.pending:
                self._show_unclaimed(after=0)
                return Ending()
            elif hang := self._look_for_hang():
                return self._fail(1, hang)

    def _step(self) -> None:
        crew = self._crew
        crew.pump(0.02 if self._failures or self._received else self._settings.monitor_interval)
        for number, had_it in self._signals.take():
            if number in self._stop_signals:
                self._received.append(number)
            if not had_it:
                crew.signal(number, crew.running)
        for contact in sorted(crew.contacts, key=lambda contact: contact.failed):
            # The failure of a worker's child counts only if the worker fails too.
            if contact.failure and (contact.is_worker or crew.workers[contact.worker].status):
                self._failures.setdefault(contact.failure.rank, contact.failure)
                self._explained.add(contact.worker)
        for worker in crew.workers:
            if worker.status and worker.rank not in self._explained:
                self._explained.add(worker.rank)
                self._failures.setdefault(worker.rank, Failure.from_status(worker.rank, worker.status))
        if not self._failures:
            self._show_unclaimed(after=_UNCLAIMED_SECONDS)

    def _show_unclaimed(self, after: float) -> None:
        for contact in self._crew.contacts:
            if contact.failure and not contact.connected and self._crew.now - contact.failed >= after:
                self._relay.announce(reports.of_failure(contact.failure, {}, "", None))
                contact.failure = None

    def _explain(self, cause: Failure) -> str:
        states = self._crew.survey(self._failures, final=True)
        # A shell around a rank hides its failure for as long as the shell goes on.
        better = first_cause([cause, *(state.failure for state in states.values() if state.failure)]) or cause
        advice = self._oom.explain(by_sigkill=better.status == 128 + signal.SIGKILL)
        return reports.of_failure(better, states, advice, self._save if self._settings.short_reports else None)

    def _save(self, text: str) -> str:
        try:
            with tempfile.NamedTemporaryFile(
                "w", prefix="abreast-", suffix=".txt", dir=self._relay.folder, delete=False
            ) as file:
                file.write(text + "\n")
        except OSError as error:
            return f"The whole text could not be saved: {error.strerror}."
        return f"The whole text is in {file.name}"

    def _look_for_hang(self) -> str | None:
        crew = self._crew
        contacts = [contact for contact in crew.contacts if contact.connected]
        if any(contact.sighting.in_debugger for contact in contacts):
            for contact in contacts:
                contact.waiting_since = None
            return None
        longest = max(map(crew.waited, contacts), default=0.0)
        limit = self._settings.hang_timeout or max([HANG_SECONDS, *(c.sighting.longest_timeout for c in contacts)])
        first_notice = min(NOTICE_SECONDS, limit / 2)
        if longest < first_notice:
            self._next_notice = first_notice
        elif longest >= min(limit, self._next_notice):
            final = longest >= limit
            states = crew.survey({}, final=final)
            if any(state.waited for state in states.values()):
                report = reports.of_hang(states, limit, final=final)
                if final:
                    return report
                self._relay.announce(report)
            self._next_notice = max(longest, first_notice) * 10
        return None

    def _fail(self, status: int, report: str) -> Ending:
        crew = self._crew
        # One that has reported is on its way out, running its exit handlers.
        crew.signal(signal.SIGTERM, [worker for worker in crew.running if worker.rank not in self._explained])
        crew.signal(signal.SIGCONT, crew.running)
        crew.drain()
        self._relay.finish_lines()
        self._tell(report)
        self._wait_for_exits(_GRACE_AFTER_FAILURE, signals=1)
        return Ending(status, report, by_signal=bool(self._received))

    def _obey(self, number: int) -> Ending:
        self._crew.signal(signal.SIGCONT, self._crew.running)
        self._wait_for_exits(_GRACE_AFTER_SIGNAL, signals=2)
        self._crew.drain()
        self._relay.finish_lines()
        # Such as a checkpoint that could not be written.
        cause = first_cause(failure for failure in self._failures.values() if failure.trace)
        if cause is not None and cause.role == Role.CAUSE and "KeyboardInterrupt" not in cause.trace[-200:]:
            self._relay.announce(f"while stopping, rank {cause.rank} {cause.summary}")
        report = f"stopped by {signal.Signals(number).name}"
        self._tell(report)
        return Ending(128 + number, report, by_signal=True)

    def _wait_for_exits(self, default: float, signals: int) -> None:
        """A script's handlers get their time, unless that many signals have come or all ranks just wait."""
        crew, began, said = self._crew, self._crew.now, False
        grace = default if self._settings.shutdown_timeout is None else self._settings.shutdown_timeout
        while crew.running and crew.now - began < grace and len(self._received) < signals:
            self._step()
            live = [contact for contact in crew.contacts_by_rank().values() if contact is None or contact.connected]
            if crew.now - began > 1 and live and all(contact and crew.waited(contact) > 1 for contact in live):
                return
            if crew.now - began > 3 and not said and self._received:
                said = True
                whom = name_ranks(worker.rank for worker in crew.running)
                self._relay.announce(f"giving {whom} up to {reports.duration(grace)} to end; Ctrl-C ends them now")
