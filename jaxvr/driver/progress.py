"""The progress bar."""

import sys
import time
from typing import Any

from tqdm import tqdm

_QUIET_SECONDS = 2.0
_REDRAW_SECONDS = 0.1


class Bar:
    """A progress bar that, unless asked for, appears only if a person has been kept waiting."""

    def __init__(self, wanted: bool | None, total: int, unit: str) -> None:
        self.wanted, self.total, self.unit = wanted, total, unit
        self.bar: Any = None
        self.began: float | None = None

    def show(self, done: int, note: str = "") -> None:
        now = time.perf_counter()
        self.began = self.began or now  # until the first report, the time was mostly compilation
        waited = self.wanted is None and now - self.began > _QUIET_SECONDS and _is_watched()
        if self.bar is None and (self.wanted or waited):
            self.bar = tqdm(
                total=self.total,
                initial=done,
                unit=self.unit,
                leave=False,
                mininterval=_REDRAW_SECONDS,
                miniters=0,
            )
        if self.bar is not None:
            self.bar.set_postfix_str(note, refresh=False)
            self.bar.update(done - self.bar.n)

    def __enter__(self) -> "Bar":
        return self

    def __exit__(self, *_: Any) -> None:
        if self.bar is not None:
            self.bar.refresh()  # The last report may have come too soon to be drawn.
            self.bar.close()


def _is_watched() -> bool:
    """Whether a person reads standard error, in a terminal or a notebook, rather than a log."""
    return sys.stderr is not None and (
        sys.stderr.isatty() or "ipykernel" in type(sys.stderr).__module__
    )
