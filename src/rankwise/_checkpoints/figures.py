"""What `rankwise.plot` and the `plot` command share."""

from typing import Any

from .._spectral.measure import measure
from .extras import extra, optional

FIGURE = {"figsize": (7.5, 4.2), "layout": "constrained"}


def matplotlib(module: str) -> Any:
    return optional(f"matplotlib.{module}", "plotting", extra("plot", "matplotlib"))


def check_metric(metric: str, has_base: bool) -> None:
    known = [*measure([[1.0]]), *(["relative_norm"] if has_base else [])]
    if metric not in known:
        raise ValueError(f"no metric {metric!r}; choose from {', '.join(known)}")
