"""Fetch the weights of a model on the Hugging Face Hub, and nothing else of it."""

import os
import re
from functools import partial
from pathlib import Path
from typing import Any

from .._text import first_line
from .extras import extra, optional
from .folders import INDEX, USUAL_FILES, shards_of, weight_files
from .formats import READERS
from .lora import ADAPTER_CONFIG

_HUB_ID = re.compile(r"(?P<repo>(?P<owner>\w[\w.-]*)/\w[\w.-]*)(@(?P<revision>.+))?")


def is_hub_id(text: str) -> bool:
    """Whether text is `owner/name[@revision]`. What looks like a mistyped path is not sent."""
    match = _HUB_ID.fullmatch(text)
    looks_like_a_file = text.lower().endswith((*READERS, ".json"))
    return match is not None and not looks_like_a_file and not os.path.exists(match["owner"])


def download(hub_id: str) -> Path:
    """The local path of the weights. Without a connection, the cached copy is used."""
    purpose = f"{hub_id} is no file or folder, and fetching it from the hub"
    hub = optional("huggingface_hub", purpose, extra("hub", "huggingface_hub"))
    repo, _, revision = hub_id.partition("@")
    try:
        return _download(hub, repo, revision or None)
    except Exception as error:  # the client's errors have no common base
        raise OSError(f"{hub_id} is no file or folder, and {_cause(hub, error)}") from None


def _download(hub: Any, repo: str, revision: str | None) -> Path:
    try:
        names = [name for name in hub.list_repo_files(repo, revision=revision) if "/" not in name]
    except Exception:
        for name in USUAL_FILES:
            if isinstance(path := hub.try_to_load_from_cache(repo, name, revision=revision), str):
                return Path(path)
        raise
    chosen = weight_files(names)
    if len(chosen) != 1:
        found = f"several models ({', '.join(chosen[:3])})" if chosen else "no weight files"
        raise ValueError(f"its top folder holds {found}; download the one to scan")
    fetch = partial(hub.hf_hub_download, repo, revision=revision)
    path = Path(fetch(chosen[0]))
    shards = set(shards_of(path).values()) if path.name.endswith(INDEX) else set()
    for name in sorted(shards | ({ADAPTER_CONFIG} & set(names))):
        fetch(name)
    return path


def _cause(hub: Any, error: Exception) -> str:
    if isinstance(error, hub.errors.GatedRepoError):
        return "on the hub it is gated; accept its terms there and log in"
    if isinstance(error, hub.errors.RepositoryNotFoundError):
        return "the hub has no such model that you may read"
    return f"fetching it from the hub failed: {first_line(error)}"
