"""Reports, as the metrics that a trainer logs."""

from statistics import fmean

from crosscard.sync.report import Report

_unlogged: list[Report] = []
_lags: list[int] = []


def record(report: Report) -> None:
    _unlogged.append(report)


def record_lag(batches: int) -> None:
    _lags.append(batches)


def take() -> dict[str, float]:
    """The mean of each figure over the syncs since the last call."""
    values: dict[str, list[float]] = {}
    for report in _unlogged:
        figures = {
            "seconds": report.seconds,
            "pause_seconds": report.pause_seconds,
            "wire_bytes": report.wire_bytes,
            "delta": report.mode == "delta",
            "changed": report.changed,
            "repaired": len(report.repaired),
        } | {f"stages/{stage}": seconds for stage, seconds in report.stages.items()}
        for name, value in figures.items():
            if value is not None:
                values.setdefault(f"crosscard/{name}", []).append(value)
    metrics = {name: fmean(each) for name, each in values.items()}
    if _unlogged:
        metrics["crosscard/version"] = _unlogged[-1].version
    if _lags:
        metrics["crosscard/lag"] = fmean(_lags)
    _unlogged.clear()
    _lags.clear()
    return metrics
