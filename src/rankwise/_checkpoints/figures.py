"""What `rankwise.plot` and the `plot` command share."""

from typing import Any

from .._spectral.measure import measure
from .extras import extra, optional
from .table import HEADINGS

FIGURE = {"figsize": (7.5, 4.2), "layout": "constrained"}


def matplotlib(module: str) -> Any:
    return optional(f"matplotlib.{module}", "plotting", extra("plot", "matplotlib"))


def as_metric(metric: str, has_base: bool) -> str:
    """The key of a metric, given as that or as its heading in the table."""
    key = {heading: key for key, heading in HEADINGS.items()}.get(metric, metric)
    known = [*measure([[1.0]]), *(["relative_norm"] if has_base else [])]
    if key == "relative_norm" and not has_base:
        raise ValueError(f"{metric} is measured against a base: scan with --minus, or minus=")
    if key not in known:
        raise ValueError(f"no metric {metric!r}; choose from {', '.join(known)}")
    return key
