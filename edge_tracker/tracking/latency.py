"""Keeps updates within a latency budget: first by keeping fewer tokens, then by skipping secondary targets."""

from __future__ import annotations

import logging
import time
from collections.abc import Iterable

import numpy as np

from edge_tracker.model import KeepRatioLevel, Model

_SLOWDOWN_GAIN = 0.5
_RECOVERY_GAIN = 0.05
_MAX_SLOWDOWN_STEP = 1.5  # limits the effect of a single system stall
_MAX_CONSECUTIVE_OVERRUNS = 30  # before the warning
_TIMING_RUN_COUNT = 3

log = logging.getLogger("edge_tracker")


class LatencyController:
    """Times each search graph once. Thermal throttling and load then change one slowdown factor for all of them."""

    def __init__(self, model: Model, budget_ms: float) -> None:
        self._budget_s = budget_ms / 1000
        self._costs_s = {
            level: min(_time_search(model, level) for _ in range(_TIMING_RUN_COUNT)) for level in KeepRatioLevel
        }
        self._slowdown_factor = 1.0
        self._overrun_count = 0
        self._has_warned = False

    def plan_update(self, target_count: int) -> tuple[KeepRatioLevel, int]:
        """Return the highest keep ratio level, and the number of targets to search, which is at least 1."""
        available_s = self._budget_s / self._slowdown_factor
        if levels := [level for level, cost_s in self._costs_s.items() if cost_s * target_count <= available_s]:
            return max(levels), target_count
        return KeepRatioLevel.LOW, max(int(available_s / self._costs_s[KeepRatioLevel.LOW]), 1)

    def allows_second_search(self, level: KeepRatioLevel, target_count: int) -> bool:
        """Return whether each target has time for the ratio test's search, after its own at `level`."""
        cost_s = self._costs_s[level] + self._costs_s[min(level, KeepRatioLevel.DEFAULT)]
        return cost_s * target_count * self._slowdown_factor <= self._budget_s

    def record_latency(self, latency_s: float, levels: Iterable[KeepRatioLevel]) -> None:
        """Record the duration of an update that ran one search at each of `levels`."""
        expected_s = sum(self._costs_s[level] for level in levels)
        factor = min(latency_s / expected_s, _MAX_SLOWDOWN_STEP * self._slowdown_factor)
        gain = _SLOWDOWN_GAIN if factor > self._slowdown_factor else _RECOVERY_GAIN
        self._slowdown_factor += (factor - self._slowdown_factor) * gain
        self._overrun_count = self._overrun_count + 1 if latency_s > self._budget_s else 0
        if self._overrun_count >= _MAX_CONSECUTIVE_OVERRUNS and not self._has_warned:
            self._has_warned = True
            log.warning(
                "updates take %.1f ms at the lowest keep ratio, which is over the budget of %g ms; use a smaller model",
                latency_s * 1000,
                self._budget_s * 1000,
            )


def _time_search(model: Model, level: KeepRatioLevel) -> float:
    image = np.zeros((model.spec.search_pixels, model.spec.search_pixels, 3), np.uint8)
    start_time = time.perf_counter()
    model.search(image, None, level)
    return time.perf_counter() - start_time
