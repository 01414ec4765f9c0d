"""What has entered the log since some moment, such as the start of a cell."""

from __future__ import annotations

import functools

from magpy_nb.report.events import EventLog, Times, Use
from magpy_nb.report.gains import Gain


class Mark:
    """Where a log stood."""

    def __init__(self, log: EventLog) -> None:
        self._records = [(record.hits, record.seconds) for record in log.records]
        self._times, self._costs = _times(log), _costs(log)

    def times(self, log: EventLog) -> Times:
        return _times(log).plus(self._times, -1)

    def uses(self, log: EventLog) -> list[Use]:
        """Of the records that have hit since, or been captured."""
        earlier = zip(log.records, self._records, strict=False)
        uses = [
            Use(record, record.hits - hits, record.seconds - seconds, record.tier)
            for record, (hits, seconds) in earlier
            if record.hits != hits
        ]
        later = log.records[len(self._records) :]
        return uses + [Use(record, record.hits, record.seconds, record.tier) for record in later]

    def gain(self, log: EventLog, uses: list[Use], is_compiling: bool = False) -> Gain:
        costs = (now - was for now, was in zip(_costs(log), self._costs, strict=True))
        capturing, waiting, missing, charged, worker = costs
        return gain_of(uses, is_compiling)._replace(
            capturing=capturing,
            waiting=waiting,
            missing=missing,
            preparing=max(charged - capturing, 0.0),
            worker=worker,
        )


def gain_of(uses: list[Use], is_compiling: bool = False) -> Gain:
    """Before costs. The timing of a turn's first record covers those that go on after its cuts."""
    gains, starts = [], [use for use in uses if use.hits and use.record.starts_region]
    covered = {id(use.record.region) for use in starts if use.record.timing}
    for record, hits, seconds, _ in uses:
        if hits and (timing := record.timing):
            gains.append(timing.gain(hits, seconds, is_compiling))
        elif record.starts_region or id(record.region) not in covered:
            gains.append(Gain(untimed=seconds))
    return functools.reduce(Gain.plus, gains) if gains else Gain()


def _times(log: EventLog) -> Times:
    return Times(*map(sum, zip(*(region.times for region in list(log.regions)), strict=True)))


def _costs(log: EventLog) -> tuple[float, ...]:
    account = log.account
    capturing = sum(region.capture_seconds for region in log.regions)
    missing = sum(region.miss_seconds for region in log.regions)
    return capturing, log.waited_seconds, missing, account.one_off_seconds, account.worker_seconds
