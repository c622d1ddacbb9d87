"""Gets the GGUF file of a local model: from disk, by downloading it, or by converting SmolLM2's weights."""

import json
import os
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import filelock
import gguf
import huggingface_hub as hub
import numpy as np
import platformdirs
from numpy.typing import NDArray
from tqdm import tqdm

FILES = ["config.json", "tokenizer.json", "tokenizer_config.json", "model.safetensors"]


def is_smollm2(config: dict[str, Any]) -> bool:
    return (config.get("model_type"), config.get("vocab_size")) == ("llama", 49_152)


def convert(source: Path, target: Path) -> None:
    """Write SmolLM2's safetensors as a Q8_0 GGUF file. It knows this one family, on purpose."""
    config = json.loads((source / "config.json").read_bytes())
    tokenizer = json.loads((source / "tokenizer.json").read_bytes())
    chat = json.loads((source / "tokenizer_config.json").read_bytes())
    heads = config["num_attention_heads"]
    kv_heads = config["num_key_value_heads"]
    writer = gguf.GGUFWriter(target, "llama")
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(heads)
    writer.add_head_count_kv(kv_heads)
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_rope_freq_base(config["rope_theta"])
    writer.add_rope_dimension_count(config["hidden_size"] // heads)
    writer.add_file_type(gguf.LlamaFileType.MOSTLY_Q8_0)

    vocabulary = tokenizer["model"]["vocab"]
    tokens = sorted(vocabulary, key=vocabulary.get)
    special = {token["content"] for token in tokenizer["added_tokens"] if token["special"]}
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(tokens)
    writer.add_token_types(
        [gguf.TokenType.CONTROL if t in special else gguf.TokenType.NORMAL for t in tokens]
    )
    writer.add_token_merges([m if isinstance(m, str) else " ".join(m) for m in tokenizer["model"]["merges"]])
    writer.add_bos_token_id(config["bos_token_id"])
    writer.add_eos_token_id(config["eos_token_id"])
    writer.add_add_bos_token(False)
    writer.add_chat_template(chat["chat_template"])

    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    for name, weights in _tensors(source / "model.safetensors"):
        if name.endswith(("q_proj.weight", "k_proj.weight")):
            # llama.cpp rotates adjacent pairs, where transformers rotates the two halves of a head.
            count = heads if "q_proj" in name else kv_heads
            weights = weights.reshape(count, 2, -1, weights.shape[1]).swapaxes(1, 2).reshape(weights.shape)
        renamed = str(names.get_name(name, try_suffixes=(".weight",)))
        kind = gguf.GGMLQuantizationType.Q8_0 if weights.ndim == 2 else gguf.GGMLQuantizationType.F32
        writer.add_tensor(renamed, gguf.quantize(weights, kind), raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def _tensors(path: Path) -> Iterator[tuple[str, NDArray[np.float32]]]:
    """Each tensor, read by hand, because numpy, and so the safetensors package, has no bfloat16."""
    with path.open("rb") as file:
        size = int.from_bytes(file.read(8), "little")
        header = json.loads(file.read(size))
        header.pop("__metadata__", None)
        for name, entry in tqdm(header.items(), "Converting", disable=None):
            if entry["dtype"] != "BF16":
                raise ValueError(f"{name} is {entry['dtype']}, and only BF16 weights can be converted")
            start, end = entry["data_offsets"]
            file.seek(8 + size + start)
            halves = np.frombuffer(file.read(end - start), "<u2")
            yield name, (halves.astype(np.uint32) << 16).view(np.float32).reshape(entry["shape"])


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
