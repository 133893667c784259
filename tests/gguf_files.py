"""Writes GGUF files: of a random design, or of a Hugging Face model as llama.cpp converts it."""

import gguf
import numpy as np
import pytest

from perfkit.kernels.quant_gemv import random_model
from perfkit.kernels.quant_gemv.random_models import Design

REAL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
# Its tokenizer gives these for "The capital of France is Paris. Gravity pulls every object toward
# the centre of the Earth, and that is why an apple falls from a tree when it is ripe."
REAL_TOKENS = [504, 3575, 282, 4649, 314, 7042, 30, 39315, 26648, 897, 1569, 1731, 260, 8560, 282]
REAL_TOKENS += [260, 2591, 28, 284, 338, 314, 1701, 354, 11977, 8227, 429, 253, 3187, 645, 357, 314]
REAL_TOKENS += [21333, 30]
ARCHITECTURES = {name: arch for arch, name in gguf.MODEL_ARCH_NAMES.items()}


def write(path, metadata, tensors, **settings):
    """`tensors` maps a name to its type and its data. `settings` go to gguf's writer."""
    writer = gguf.GGUFWriter(path, metadata["general.architecture"], **settings)
    for key, value in metadata.items():
        if key != "general.architecture":
            writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    for name, (kind, data) in tensors.items():
        writer.add_tensor(name, data, raw_dtype=gguf.GGMLQuantizationType[kind.upper()])
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def contents(design):
    model = random_model(design)
    tensors = {row.name: (row.type, model.data(row.name)) for row in model.tensors.itertuples()}
    return dict(model.metadata), tensors


def converted(model, path):
    """Writes a Q8_0 file, and rounds the Hugging Face model's own weights to the file's."""
    import torch

    config = model.config
    head_size = model.model.layers[0].self_attn.head_dim
    base = float(config.rope_parameters["rope_theta"])
    design = Design(
        config.model_type,
        config.num_hidden_layers,
        config.hidden_size,
        config.intermediate_size,
        config.num_attention_heads,
        config.num_key_value_heads,
        head_size,
        config.vocab_size,
        config.tie_word_embeddings,
        base,
        config.rms_norm_eps,
    )
    names = gguf.get_tensor_name_map(ARCHITECTURES[config.model_type], design.layers)
    tensors = {}
    for own_name, parameter in model.named_parameters():
        name = names.get_name(own_name, try_suffixes=(".weight", ".bias"))
        kind, data = "f32", parameter.detach().numpy()
        if data.ndim == 2:
            kind, data = "q8_0", gguf.quantize(data, gguf.GGMLQuantizationType.Q8_0)
            parameter.data = torch.from_numpy(gguf.dequantize(data, gguf.GGMLQuantizationType.Q8_0))
        if config.model_type == "llama" and name.endswith(("attn_q.weight", "attn_k.weight")):
            # Hugging Face pairs a head's two halves, and a llama file pairs neighbours.
            halves = data.reshape(-1, 2, head_size // 2, data.shape[1])
            data = halves.swapaxes(1, 2).reshape(data.shape)
        tensors[name] = kind, data
    if config.rope_parameters["rope_type"] == "llama3":
        plain = base ** (-np.arange(0, head_size, 2) / head_size)
        factors = plain / model.model.rotary_emb.inv_freq.numpy()
        tensors["rope_freqs.weight"] = "f32", factors.astype(np.float32)
    return write(path, design.metadata(), tensors)


def download_real_model(**settings):
    """Skips the test where the model is neither cached nor reachable, as on many GPU clusters."""
    transformers = pytest.importorskip("transformers")
    from huggingface_hub import hf_hub_download
    from huggingface_hub.errors import LocalEntryNotFoundError

    try:
        hf_hub_download(REAL_MODEL, "config.json")
    except LocalEntryNotFoundError:
        pytest.skip(f"{REAL_MODEL} is not cached, and huggingface.co cannot be reached")
    load = transformers.AutoModelForCausalLM.from_pretrained
    return load(REAL_MODEL, dtype="float32", **settings)


def real_model(path, layers=30, vocabulary=49_152):
    """Writes the real model, or for a smaller file its first layers and tokens."""
    model = download_real_model(num_hidden_layers=layers)
    model.resize_token_embeddings(vocabulary)
    return converted(model, path)
