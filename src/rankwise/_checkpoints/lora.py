"""Recognise the two factors of a LoRA update, and find the scale of their product."""

import json
import math
import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from .._arrays.backend import Array, namespace
from .._arrays.dtypes import widen
from .tensors import Tensor

ADAPTER_CONFIG = "adapter_config.json"

# As PEFT, loralib, kohya and diffusers name the factor of shape (r, inputs).
_DOWN = re.compile(
    r"(?P<layer>.*?)(?:^|[._])lora[._](?:embedding_)?(?P<side>A|down)"
    r"(?P<adapter>\.(?!weight$)[^.]+)?(?:\.weight)?"
)
# The other factor, and a third one with which the product of the two is not the update.
_OTHERS = {"A": ("B", "E"), "down": ("up", "mid")}
_EXPERTS = re.compile(r"experts(\.base_layer)*\.lora_")

# A report keeps how a pair was read as text, which `Pair.read_as` writes from these.
_PRODUCT = "LoRA product of rank "
UNSCALED = "scale unknown, taken as 1"
DORA = "without DoRA's magnitudes"


@dataclass(frozen=True)
class Pair:
    name: str
    up: Tensor
    down: Tensor
    alpha: Tensor | None  # kohya stores it beside the factors
    is_dora: bool

    @property
    def is_stacked(self) -> bool:
        """For a stack of experts, PEFT joins the factors of all. Their product means nothing."""
        if self.down.lora_rank is None:
            return _EXPERTS.search(self.down.name) is not None
        return self.down.lora_rank != self.down.shape[0]

    @property
    def read_as(self) -> str:
        scale = self.scale()
        scaled = UNSCALED if scale is None else f"scale {scale:g}"
        return f"{_PRODUCT}{self.down.shape[0]}, {scaled}" + (f", {DORA}" if self.is_dora else "")

    def scale(self) -> float | None:
        """The factor of up @ down, if the source says."""
        rank = self.down.shape[0]
        if self.alpha is not None:
            alpha = widen(self.alpha.read())
            return float(namespace(alpha).sum(alpha)) / rank
        return None if self.down.lora_scale is None else self.down.lora_scale(rank)

    def loaded(self, move: Callable[[Array], Array]) -> "Pair":
        scale = self.scale()
        up, down = (factor.holding(move(factor.read())) for factor in (self.up, self.down))
        fixed = None if scale is None else partial(_scale, scale, 0.0)
        up, down = replace(up, lora_scale=None), replace(down, lora_scale=fixed)
        return replace(self, up=up, down=down, alpha=None)


def rank_in(read_as: str) -> int | None:
    """The rank of the pair that a row was read from; None for any other row."""
    match = re.match(f"{_PRODUCT}([0-9]+)", read_as)
    return int(match[1]) if match else None


def pairs_in(tensors: Mapping[str, Tensor]) -> Iterator[Pair]:
    for name, down in tensors.items():
        if "lora" not in name or (match := _DOWN.fullmatch(name)) is None:
            continue
        start, end = match.span("side")
        up, middle = (tensors.get(name[:start] + s + name[end:]) for s in _OTHERS[match["side"]])
        if up is None or middle is not None or min(len(up.shape), len(down.shape)) < 2:
            continue
        if math.prod(up.shape[1:]) == down.shape[0]:
            alpha = tensors.get(f"{match['layer']}.alpha")
            alpha = alpha if alpha is not None and math.prod(alpha.shape) == 1 else None
            layer, adapter = match["layer"], match["adapter"] or ""
            magnitudes = f"lora_magnitude_vector{adapter}"
            leaves = magnitudes, f"{magnitudes}.weight", "dora_scale"
            is_dora = any(f"{layer}.{leaf}".lstrip(".") in tensors for leaf in leaves)
            label = f"{layer}.lora{adapter.replace('.default', '')}".lstrip(".")
            yield Pair(label, up, down, alpha, is_dora)


def with_adapter_config(tensors: list[Tensor], folder: Path) -> list[Tensor]:
    """The tensors, with the scales and ranks of the folder's PEFT configuration if it has one."""
    path = folder / ADAPTER_CONFIG
    if not path.is_file():
        return tensors
    try:
        config = json.loads(path.read_bytes())
        if "lora_alpha" not in config:
            return tensors
        power = 0.5 if config.get("use_rslora") else 1.0
        alphas = _by_layer(config, "alpha_pattern", "lora_alpha")
        may_stack = config.get("target_parameters") and "r" in config
        ranks = _by_layer(config, "rank_pattern", "r") if may_stack else None
    except (ValueError, TypeError, AttributeError, re.error) as error:
        raise ValueError(f"cannot read {path}: {error}") from None

    def scaled(tensor: Tensor) -> Tensor:
        layer = tensor.name.rpartition(".lora_")[0].removeprefix("base_model.model.")
        rank = int(ranks(layer)) if ranks else None
        return replace(tensor, lora_scale=partial(_scale, alphas(layer), power), lora_rank=rank)

    return [scaled(tensor) if ".lora_" in tensor.name else tensor for tensor in tensors]


def _by_layer(config: Mapping[str, Any], patterns: str, default: str) -> Callable[[str], float]:
    items, usual = (config.get(patterns) or {}).items(), float(config[default])
    values = [(re.compile(rf"(.*\.)?({key})"), float(value)) for key, value in items]
    return lambda layer: next((value for key, value in values if key.fullmatch(layer)), usual)


def _scale(alpha: float, power: float, rank: int) -> float:
    return alpha / rank**power
