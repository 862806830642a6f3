"""Checks that make a bad argument fail at the call, not later inside some task."""

import math


def check_duration(seconds: float) -> None:
    if math.isnan(seconds):
        raise ValueError("a duration must be a number of seconds, not NaN")


def check_limit(value: float, name: str) -> None:
    # Not `value < 1`, which is false for NaN and would let it through.
    if not value >= 1:
        raise ValueError(f"{name} must be at least 1, not {value}")
