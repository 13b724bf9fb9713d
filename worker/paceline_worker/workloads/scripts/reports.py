"""A script's metrics: finds them in its output, and passes them on at a rate that the database can take."""

import re
import signal
import time
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from functools import lru_cache
from typing import Annotated

from pydantic import BaseModel, Field

from paceline.plane.records import Step
from paceline.spec.script import value_group
from paceline_worker.messages import MetricsReport, ProgressReport, RankChannel

MAX_NAMES = 500
BURST = 10_000
PER_SECOND = 20
"""Past the burst, so many reports a second are stored."""
MATCH_SECONDS = 1.0
_SYNONYMS = {"eval": "val", "valid": "val", "validation": "val", "training": "train", "acc": "accuracy"}

Warn = Callable[[str, str], None]
"""Takes a topic and a message. Only the first message on each topic becomes an event."""


class Report(BaseModel):
    rank: int
    values: dict[Annotated[str, Field(min_length=1, max_length=200)], float]
    step: Step | None = None
    epoch: Step | None = None
    total_steps: Step | None = None
    printed: bool = False
    ages: dict[str, float] = {}
    """For the values of TensorBoard events, how many seconds ago each was logged."""


class Ration:
    """How many more points may be stored now."""

    def __init__(self) -> None:
        self._left, self._counted_at = float(BURST), time.monotonic()

    def left(self) -> float:
        before, self._counted_at = self._counted_at, time.monotonic()
        self._left = min(BURST, self._left + (self._counted_at - before) * PER_SECOND)
        return self._left

    def take(self, points: int) -> None:
        self._left = max(0.0, self._left - points)


@lru_cache(4 * MAX_NAMES)
def _meaning(name: str) -> frozenset[str]:
    """The same for `val/loss`, `eval_loss` and `Loss/validation`."""
    words = re.findall(r"[^\W_]+", re.sub(r"learning.rate", "lr", name.lower())) or [name]
    return frozenset(_SYNONYMS.get(word, word) for word in words)


class Reports:
    def __init__(self, channel: RankChannel, step: int, warn: Warn, printed: Collection[str] = ()) -> None:
        """`printed` has the names of the spec's `metrics`."""
        self.progress = ProgressReport(step=step)
        self.latest: dict[str, float | None] = {}
        self._channel, self._warn = channel, warn
        self._ranks: dict[str, int] = {}
        self._nodes: dict[str, int] = {}
        """For each name, the lowest rank that has reported it, and the lowest node whose events have it."""
        self._counts_steps = False
        self._held: MetricsReport | None = None
        self._ration = Ration()
        self._sent_at = time.monotonic()
        self._own = set(map(_meaning, printed))
        """What the script reports or prints. Its TensorBoard events add only other curves."""
        self.follows_events = not printed
        """Those events count the job's steps, until the script does so itself."""
        self._resumed_step = step
        self._first: tuple[int, float] | None = None
        self._shown = self.progress

    def add(self, report: Report) -> MetricsReport | None:
        """Returns the point that it makes, if any."""
        values = {name: value for name, value in report.values.items() if self._accepts(name, report.rank, self._ranks)}
        if not values and (report.values or report.rank):
            return None
        self._own.update(map(_meaning, values))
        self.stop_following_events()
        self._counts_steps |= report.step is not None and not report.printed
        step = report.step
        if step is None:
            step = self.progress.step + int(bool(values) and not (report.printed and self._counts_steps))
        if report.rank == 0 or step > self.progress.step:
            self.advance(step, report.epoch, report.total_steps)
        if values:
            earlier = self._held.values if self._held else {}
            self._held = MetricsReport(step=step, epoch=report.epoch, values=earlier | values)
            self.latest |= self._held.values
            self._send_held()
        return MetricsReport(step=step, values=values) if values else None

    def add_logged(self, report: Report, leader: str | None) -> MetricsReport | None:
        """A step of TensorBoard events, which have a ration of their own. The curve `leader` has the job's steps."""
        others = {name: value for name, value in report.values.items() if _meaning(name) not in self._own}
        values = {name: value for name, value in others.items() if self._accepts(name, report.rank, self._nodes)}
        if not values or report.step is None:
            return None
        if self.follows_events and leader in values:
            self.advance(report.step)
        before, self._sent_at = self._sent_at, time.monotonic()
        self._channel.send(point := MetricsReport(step=report.step, values=values, seconds=self._sent_at - before))
        self.latest |= point.values
        return point

    def stop_following_events(self) -> None:
        if self.follows_events:
            self.follows_events, self._first = False, None
            self.progress = ProgressReport(step=self._resumed_step)

    def _accepts(self, name: str, rank: int, lowest: dict[str, int]) -> bool:
        if name not in lowest and len(self._ranks) + len(self._nodes) >= MAX_NAMES:
            self._warn("names", f"A job may report {MAX_NAMES} metrics, so {name} and any further ones are dropped.")
            return False
        lowest[name] = min(rank, lowest.get(name, rank))
        return lowest[name] == rank

    def advance(self, step: int, epoch: int | None = None, total_steps: int | None = None) -> None:
        first_step, first_at = self._first = self._first or (step, time.monotonic())
        total, eta = total_steps or self.progress.total_steps, None
        if total and first_step < step <= total:
            eta = (total - step) * (time.monotonic() - first_at) / (step - first_step)
        changes = {"step": step, "epoch": epoch or self.progress.epoch, "total_steps": total, "eta_seconds": eta}
        self.progress = self.progress.model_copy(update=changes)

    def _send_held(self, at_any_rate: bool = False) -> None:
        clock = time.monotonic()
        if self._held and (self._ration.left() >= 1 or at_any_rate):
            self._channel.send(self._held.model_copy(update={"seconds": clock - self._sent_at}))
            self._held, self._sent_at = None, clock
            self._ration.take(1)
        elif self._held:
            limit = f"After the first {BURST:,}, only {PER_SECOND} reports a second are stored"
            self._warn("rate", f"{limit}, each with the latest values. Report less often to choose them yourself.")

    def flush(self, at_any_rate: bool = False) -> None:
        self._send_held(at_any_rate)
        if self.progress != self._shown:
            self._channel.send(self.progress)
            self._shown = self.progress


class LineMatcher:
    """Applies the spec's `metrics` to lines of output. It must run in the main thread."""

    def __init__(self, expressions: dict[str, str], rank: int, warn: Warn) -> None:
        self._patterns = {name: re.compile(expression) for name, expression in expressions.items()}
        self._rank, self._warn = rank, warn
        self.unmatched = set(expressions)

    def reports(self, lines: list[str]) -> Iterator[Report]:
        found: dict[int, list[tuple[str, re.Match[str]]]] = {}
        for name, pattern in list(self._patterns.items()):
            try:
                with _time_limit(MATCH_SECONDS):
                    matches = list(map(pattern.search, lines))
            except TimeoutError:
                del self._patterns[name]
                self._warn(
                    name, f"The expression for {name} took over {MATCH_SECONDS:g} s, so it is no longer applied."
                )
                continue
            for number, match in enumerate(matches):
                if match:
                    found.setdefault(number, []).append((name, match))
        for number in sorted(found):
            if (report := self._report(found[number])).values:
                yield report

    def _report(self, matches: list[tuple[str, re.Match[str]]]) -> Report:
        report = Report(rank=self._rank, values={}, printed=True)
        for name, match in matches:
            self.unmatched.discard(name)
            text = match[value_group(match.re) or 0] or ""
            try:
                value = float(text.strip("([ ").rstrip(",;.)]%|"))
                counts = {key: int(each) for key in ("step", "epoch") if (each := match.groupdict().get(key))}
                report = Report.model_validate(dict(report) | counts | {"values": report.values | {name: value}})
            except ValueError:
                self._warn(name, f'The expression for {name} matched "{match[0][:100]}", which gives no number.')
        return report


@contextmanager
def _time_limit(seconds: float) -> Iterator[None]:
    """Of CPU time. A signal is the only thing that interrupts a regular expression."""

    def give_up(*_: object) -> None:
        raise TimeoutError

    signal.signal(signal.SIGVTALRM, give_up)
    signal.setitimer(signal.ITIMER_VIRTUAL, seconds)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)
