"""Import an optional dependency, or say in one line how to get it."""

import importlib
from typing import Any


def optional(module: str, purpose: str, requirement: str) -> Any:
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        if (error.name or "").partition(".")[0] != module.partition(".")[0]:
            raise
        raise ModuleNotFoundError(f"{purpose} needs {requirement}", name=error.name) from None


def extra(name: str, package: str) -> str:
    return f"the '{name}' extra: pip install {package}"
