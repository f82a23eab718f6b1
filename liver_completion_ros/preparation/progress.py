"""Progress of a long job on standard error: a bar on a terminal, a line now and then in a log."""

import time
from datetime import timedelta

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn

PREPARE_STAGES = {"simulating": 0.07, "training": 0.3, "validating": 0.27, "trying negatives": 0.22, "tracking": 0.14}
UPGRADE_STAGES = {"validating": 0.43, "trying negatives": 0.35, "tracking": 0.22}
_LOG_EVERY_S = 15.0


class StageProgress:
    """Estimates the time left for all stages from this run's own pace, so work found done does not count."""

    def __init__(self, shares: dict[str, float]) -> None:
        """`shares` are the stages in order, each with its rough share of the time."""
        self._shares = shares
        self._console = Console(stderr=True, highlight=False)
        self._bar = Progress(BarColumn(), TextColumn("{task.description}"), console=self._console, transient=True)
        self._task = self._bar.add_task("", total=1.0)
        self._stage, self._found_done, self._began, self._logged = "", 0.0, 0.0, 0.0
        self._pace_s = 0.0  # for the whole job

    def __call__(self, stage: str, done: int, total: int) -> None:
        now, names = time.monotonic(), list(self._shares)
        share = sum(self._shares[name] for name in names[: names.index(stage)]) + self._shares[stage] * done / total
        if stage != self._stage:
            self._stage, self._found_done, self._began, self._logged = stage, share, now, 0.0
        if share > self._found_done and now - self._began > 3:
            self._pace_s = (now - self._began) / (share - self._found_done)
        left = f", about {timedelta(seconds=round(self._pace_s * max(1 - share, 0)))} left" if self._pace_s else ""
        text = f"{stage} {done}/{total}, {share:.0%} in all{left}"
        if self._console.is_terminal:
            self._bar.update(self._task, completed=share, description=text)
            self._bar.start()
        elif now - self._logged > _LOG_EVERY_S:
            self._console.print(text)
            self._logged = now

    def close(self) -> None:
        if self._console.is_terminal:
            self._bar.stop()
