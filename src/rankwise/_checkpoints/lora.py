"""Recognise the two factors of a LoRA update, and find the scale of their product."""

import json
import math
import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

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


@dataclass(frozen=True)
class Pair:
    name: str
    up: Tensor
    down: Tensor
    alpha: Tensor | None  # kohya stores it beside the factors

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
        return Pair(self.name, replace(up, lora_scale=None), replace(down, lora_scale=fixed), None)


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
            adapter = (match["adapter"] or "").replace(".default", "")
            yield Pair(f"{match['layer']}.lora{adapter}".lstrip("."), up, down, alpha)


def with_adapter_config(tensors: list[Tensor], folder: Path) -> list[Tensor]:
    """The tensors, with the scales from the folder's PEFT configuration if it has one."""
    path = folder / ADAPTER_CONFIG
    if not path.is_file():
        return tensors
    try:
        config = json.loads(path.read_bytes())
        if "lora_alpha" not in config:
            return tensors
        power = 0.5 if config.get("use_rslora") else 1.0
        alphas = [*(config.get("alpha_pattern") or {}).items(), (".*", config["lora_alpha"])]
        patterns = [(re.compile(rf"(.*\.)?({key})"), float(alpha)) for key, alpha in alphas]
    except (ValueError, TypeError, AttributeError, re.error) as error:
        raise ValueError(f"cannot read {path}: {error}") from None

    def scaled(tensor: Tensor) -> Tensor:
        layer = tensor.name.rpartition(".lora_")[0].removeprefix("base_model.model.")
        alpha = next((alpha for key, alpha in patterns if key.fullmatch(layer)), patterns[-1][1])
        return replace(tensor, lora_scale=partial(_scale, alpha, power))

    return [scaled(tensor) if ".lora_" in tensor.name else tensor for tensor in tensors]


def _scale(alpha: float, power: float, rank: int) -> float:
    return alpha / rank**power
