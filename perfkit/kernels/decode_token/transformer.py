"""Reads a decoder-only transformer's structure from a model's metadata and tensors."""

import functools
import math
import numbers
from typing import Any

import numpy as np

from perfkit.device.host_memory import host_free_bytes
from perfkit.errors import UnsupportedError, UsageError
from perfkit.kernels.decode_attention import checked_heads
from perfkit.kernels.quant_gemv.formats import FORMATS, Format, dequantized, in_slices
from perfkit.kernels.quant_gemv.model import EXPERTS, Model
from perfkit.kernels.quantize_q8 import BLOCK

# For each architecture, this says whether the rotary embedding turns neighbouring dimensions
# together. Otherwise it pairs a head's first half with its second, as GPT-NeoX does.
ROTATES_NEIGHBOURS = {"llama": True, "qwen2": False, "qwen3": False}
# The kernels serve only these values of settings that would change the result.
USUAL_SETTINGS = {"attention.causal": True, "rope.scaling.attn_factor": 1}
VECTOR_TYPES = ("f32", "f16")
EMBEDDING = "token_embd.weight"
OUTPUT = "output.weight"
OUTPUT_NORM = "output_norm.weight"
FREQUENCY_FACTORS = "rope_freqs.weight"
# A layer's tensors are named `blk.N.` and one of these. Each group is stored in this order.
PROJECTIONS = "attn_q.weight", "attn_k.weight", "attn_v.weight"
BIASES = "attn_q.bias", "attn_k.bias", "attn_v.bias"
HEAD_NORMS = "attn_q_norm.weight", "attn_k_norm.weight"
GATE_AND_UP = "ffn_gate.weight", "ffn_up.weight"


def in_layer(layer: int, *names: str) -> list[str]:
    return [f"blk.{layer}.{name}" for name in names]


class Transformer:
    """A model that can be decoded. For any other, this raises UnsupportedError with the reason.

    shapes: the rows and columns of every tensor, in the order of their use.
    frequencies: the radians by which each pair of a head's dimensions turns per position.
    """

    def __init__(self, model: Model) -> None:
        self.model = model
        self.architecture = str(model.metadata.get("general.architecture", "unnamed"))
        if self.architecture not in ROTATES_NEIGHBOURS:
            known = ", ".join(ROTATES_NEIGHBOURS)
            raise UnsupportedError(f"its architecture is {self.architecture}, and not {known}")
        self._tensors = {row.name: row for row in model.tensors.itertuples()}
        self.rotates_neighbours = ROTATES_NEIGHBOURS[self.architecture]
        self.layers = self._count("block_count")
        self.width = self._count("embedding_length")
        self.feed_forward = self._count("feed_forward_length")
        self.eps = self._number("attention.layer_norm_rms_epsilon")
        heads = self._count("attention.head_count")
        kv_heads = self._count("attention.head_count_kv", heads)
        head_size = self._count("attention.key_length", self.width // heads)
        try:
            self.heads = checked_heads(heads, kv_heads, head_size)
        except UsageError as error:
            raise UnsupportedError(str(error).lower().removesuffix(".")) from None
        for key, usual in USUAL_SETTINGS.items():
            if self._setting(key, usual) != usual:
                raise UnsupportedError(f"its {self.architecture}.{key} is not {usual}")
        if self.layers > len(self._tensors):
            raise UnsupportedError(f"it has too few tensors for {self.layers} layers")
        if self.width % BLOCK or self.feed_forward % BLOCK:
            raise UnsupportedError(f"its widths are not multiples of {BLOCK}")
        self.vocabulary = int(self._tensor(EMBEDDING).n)
        self.output = OUTPUT if OUTPUT in self._tensors else EMBEDDING
        self.has_biases = in_layer(0, *BIASES)[0] in self._tensors
        self.has_head_norms = self.architecture == "qwen3"
        self.shapes = self._expected_shapes()
        self._check_tensors()
        self.frequencies = self._frequencies()
        self._dequantized: dict[str, np.ndarray] = {}

    def __fingerprint__(self) -> object:
        return self.model, dict(self.model.metadata), Transformer

    def __reduce__(self) -> tuple[object, ...]:
        return Transformer, (self.model,)

    def form(self, name: str) -> Format:
        return FORMATS[self._tensors[name].type]

    def vector(self, name: str) -> np.ndarray:
        return self.model.data(name).astype(np.float32).reshape(-1)

    def times(self, name: str, x: np.ndarray) -> np.ndarray:
        """Returns x @ matrix.T in float32, on the host.

        Dequantising takes most of the time. So matrices are cached in float32, until the cache is
        as large as the host's free memory. Any others are dequantised again, a slice at a time.
        """
        to_float32 = functools.partial(dequantized, self.form(name))
        if name not in self._dequantized:
            cached = sum(each.nbytes for each in self._dequantized.values())
            needed = 2 * 4 * math.prod(self.shapes[name])  # The slices and the whole exist at once.
            data = self.model.data(name)
            if cached + needed > host_free_bytes():
                # Unlike a matrix product, `vecdot` starts no threads of its own.
                return in_slices(lambda rows: np.vecdot(to_float32(rows)[:, None], x), data).T
            self._dequantized[name] = in_slices(to_float32, data)
        return x @ self._dequantized[name].T

    @property
    def matrices(self) -> list[str]:
        """The matrices that every token reads whole, in the order of their use."""
        in_layers = [k for k, (rows, _) in self.shapes.items() if rows > 1 and k.startswith("blk.")]
        return [*in_layers, self.output]

    @property
    def weight_bytes(self) -> int:
        """The size of `matrices` in the file."""
        return sum(int(self._tensors[name].bytes) for name in self.matrices)

    def _setting(self, key: str, default: object = None) -> Any:
        return self.model.metadata.get(f"{self.architecture}.{key}", default)

    def _number(self, key: str, default: float | None = None) -> float:
        value = self._setting(key, default)
        if not isinstance(value, numbers.Real) or not 0 < float(value) < math.inf:
            raise UnsupportedError(f"its {self.architecture}.{key} is not one positive number")
        return float(value)

    def _count(self, key: str, default: int | None = None) -> int:
        return math.ceil(self._number(key, default))

    def _tensor(self, name: str) -> Any:
        if name not in self._tensors:
            raise UnsupportedError(f"it lacks the tensor {name}")
        return self._tensors[name]

    def _expected_shapes(self) -> dict[str, tuple[int, int]]:
        width, size = self.width, self.heads.size
        rows = [count * size for count in (self.heads.query_count, *[self.heads.kv_count] * 2)]
        layer = {"attn_norm.weight": (1, width)}
        layer |= {name: (n, width) for name, n in zip(PROJECTIONS, rows, strict=True)}
        if self.has_biases:
            layer |= {name: (1, n) for name, n in zip(BIASES, rows, strict=True)}
        if self.has_head_norms:
            layer |= dict.fromkeys(HEAD_NORMS, (1, size))
        layer["attn_output.weight"] = width, rows[0]
        layer["ffn_norm.weight"] = 1, width
        layer |= dict.fromkeys(GATE_AND_UP, (self.feed_forward, width))
        layer["ffn_down.weight"] = width, self.feed_forward
        shapes = dict.fromkeys([EMBEDDING, self.output], (self.vocabulary, width))
        if FREQUENCY_FACTORS in self._tensors:
            shapes[FREQUENCY_FACTORS] = 1, size // 2
        for number in range(self.layers):
            shapes |= zip(in_layer(number, *layer), layer.values(), strict=True)
        return shapes | {OUTPUT_NORM: (1, width)}

    def _check_tensors(self) -> None:
        for name in self._tensors:
            if name not in self.shapes:
                raise UnsupportedError(f"no kernel here uses its tensor {name}")
        for name, (rows, columns) in self.shapes.items():
            tensor = self._tensor(name)
            if (tensor.n, tensor.k) != (rows, columns):
                found = f"{name} is {tensor.n} by {tensor.k}"
                raise UnsupportedError(f"{found}, where its metadata imply {rows} by {columns}")
            if tensor.use == EXPERTS:
                raise UnsupportedError(f"{name} has more than two dimensions")
            types = VECTOR_TYPES if rows == 1 else FORMATS
            if tensor.type not in types:
                raise UnsupportedError(f"{name} is {tensor.type}, and not {', '.join(types)}")

    def _frequencies(self) -> np.ndarray:
        size = self.heads.size
        if self._count("rope.dimension_count", size) != size:
            raise UnsupportedError("its rotary embedding turns only a part of each head")
        factor = self._setting("rope.scaling.factor", self._setting("rope.scale_linear"))
        scaling = self._setting("rope.scaling.type", "linear")
        if scaling not in ("none", "linear"):
            raise UnsupportedError(f"its rotary embedding has {scaling} scaling")
        frequencies = self._number("rope.freq_base", 1e4) ** (-np.arange(0, size, 2) / size)
        if scaling == "linear" and factor:
            frequencies /= self._number("rope.scaling.factor", factor)
        if FREQUENCY_FACTORS in self.shapes:
            if not (self.vector(FREQUENCY_FACTORS) > 0).all():
                raise UnsupportedError(f"{FREQUENCY_FACTORS} is not positive")
            frequencies /= self.vector(FREQUENCY_FACTORS)
        return frequencies
