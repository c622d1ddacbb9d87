"""From what the user named to a GGUF file on disk."""

import json
import os
import sys
from pathlib import Path

import filelock
import huggingface_hub as hub
import platformdirs

from turnward.runtime.local.convert import FILES, convert, is_smollm2

_PREFERRED = ("q4_k_m", "q8_0", "")


def gguf_path(model: str) -> Path:
    """`model` is a file, or a Hugging Face repository with an optional `:part-of-a-file-name`."""
    path = Path(os.path.expanduser(model))
    if path.is_file():
        return path
    repository, _, wanted = model.partition(":")
    if (
        repository.lower().endswith(".gguf")
        or repository.count("/") != 1
        or model.startswith(("/", ".", "~"))
    ):
        raise ValueError("there is no such file, and it is not the name of a Hugging Face repository")
    cache = platformdirs.user_cache_path("turnward", ensure_exists=True)
    target = cache / f"{model.replace('/', '--').replace(':', '--')}.gguf"
    with filelock.FileLock(f"{target}.lock"):
        if not target.exists():
            partial = target.with_suffix(".partial")
            try:
                partial.unlink(missing_ok=True)
                _build(repository, wanted.lower(), partial)
                os.replace(partial, target)
            finally:
                partial.unlink(missing_ok=True)
    return target


def _build(repository: str, wanted: str, target: Path) -> None:
    print(f"Downloading {repository}. This happens once.", file=sys.stderr)
    files = sorted(hub.list_repo_files(repository))
    ready = [f for f in files if f.endswith(".gguf") and "mmproj" not in f and "-of-" not in f]
    if ready:
        found = [f for part in ([wanted] if wanted else _PREFERRED) for f in ready if part in f.lower()]
        if not found:
            raise ValueError(f"none of its files matches {wanted!r}: {', '.join(ready)}")
        folder = target.parent / "downloads"
        os.replace(hub.hf_hub_download(repository, found[0], local_dir=folder), target)
    elif set(FILES) <= set(files) and is_smollm2(
        json.loads(Path(hub.hf_hub_download(repository, FILES[0])).read_bytes())
    ):
        convert(Path(hub.snapshot_download(repository, allow_patterns=FILES)), target)
    else:
        raise ValueError("it has no single GGUF file, and only SmolLM2 models can be converted")
