"""The matrix-vector products of a whole model: a GGUF file's, or those of a made-up one."""

import os
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from perfkit.errors import UsageError, describe
from perfkit.kernels import quantize_q8
from perfkit.kernels.quant_gemv import problems
from perfkit.kernels.quant_gemv.formats import FORMATS
from perfkit.spec.problem import Problem

if TYPE_CHECKING:
    from gguf import ReaderTensor

COLUMNS = ["name", "type", "n", "k", "bytes", "use"]
Row = tuple[str, str, int, int, int, str]

# These are the values of the column `use`.
TIMED = "timed"
OTHER_TYPE = "a matrix of another type"
EXPERTS = "experts, or more than a matrix"
LOOKUP = "a table that is only looked up"
VECTOR = "a vector"

# The made-up model has the shapes of Qwen3-4B. Each matrix of a layer is given as (n, k).
LAYER = {
    "attn_q": (4096, 2560),
    "attn_k": (1024, 2560),
    "attn_v": (1024, 2560),
    "attn_output": (2560, 4096),
    "ffn_gate": (9728, 2560),
    "ffn_up": (9728, 2560),
    "ffn_down": (2560, 9728),
}
LAYERS = 36
VOCABULARY = 151936


@dataclass(frozen=True, eq=False)
class Model:
    """A model's tensors.

    name: the file's name. It is empty for the made-up model.
    tensors: a row for every tensor. The column `use` says that it is timed, or why it is not.
    """

    name: str
    tensors: pd.DataFrame
    # The file's tensors are memory-mapped, so only those that are used are read.
    _data: dict[str, np.ndarray] = field(default_factory=dict, repr=False)

    def __fingerprint__(self) -> object:
        return self.name, self.tensors.to_csv(lineterminator="\n")

    def sweeps(self) -> Iterator[tuple[str, Problem, list[dict[str, int]]]]:
        """Yields, for each timed type, its built-in problem's name, the problem, and its shapes."""
        timed = self.tensors[self.tensors["use"] == TIMED]
        for kind, matrices in timed.groupby("type", sort=False):
            shapes = matrices[["n", "k"]].drop_duplicates().to_dict("records")
            yield f"gemv_{kind}", self._problem(kind), shapes

    def _problem(self, kind: str) -> Problem:
        def inputs(rng: np.random.Generator, n: int, k: int, m: int = 1) -> dict[str, np.ndarray]:
            """Each draw takes one of the matrices of this type and shape."""
            wanted = self.tensors[["use", "type", "n", "k"]] == [TIMED, kind, n, k]
            problems.check_shape(FORMATS[kind], n, k, m)
            if not wanted.all(axis=1).any():
                raise UsageError(f"{self.name} has no {kind} matrix of {n} by {k}.")
            weights = self._data[rng.choice(self.tensors["name"][wanted.all(axis=1)])]
            activations = quantize_q8.reference(**quantize_q8.inputs(rng, k, m))
            return {"weights": np.array(weights).reshape(n, -1), **activations}

        random = problems.problem(FORMATS[kind])
        # The problem is renamed, so that no recording of random weights can pass for this file's.
        return replace(random, name=f"{kind} of the model", inputs=inputs) if self.name else random


def load_model(path: str | os.PathLike[str] = "") -> Model:
    """Memory-maps a GGUF file. With no path, it returns a 4B model of random weights."""
    if not os.fspath(path):
        return Model("", pd.DataFrame(list(_made_up()), columns=COLUMNS))
    file = Path(os.path.expanduser(path))
    tensors = _tensors_of(file)
    tied = all(tensor.name != "output.weight" for tensor in tensors)
    rows = pd.DataFrame([_row(tensor, tied) for tensor in tensors], columns=COLUMNS)
    return Model(file.name, rows, {tensor.name: tensor.data for tensor in tensors})


def _tensors_of(file: Path) -> list["ReaderTensor"]:
    import gguf

    class Reader(gguf.GGUFReader):
        """Stops at the file's end. gguf's own reader goes on as far as a damaged count says."""

        def _get(self, offset: int, dtype: Any, count: int = 1, override_order: Any = None) -> Any:
            found = super()._get(offset, dtype, count, override_order)
            if len(found) < count:
                raise EOFError("it ends too early")
            return found

    try:
        with file.open("rb") as opened:
            magic = opened.read(4)
    except OSError as error:
        raise UsageError(f"Cannot read the model {file.absolute()}: {error.strerror}.") from None
    if magic != b"GGUF":
        raise UsageError(f"{file.name} is not a GGUF file: it does not start with those letters.")
    try:
        reader = Reader(file)
        parts = reader.fields["split.count"].contents() if "split.count" in reader.fields else 1
    except Exception as error:  # The reader trusts every count in the file.
        why = "is cut off or damaged, or is newer than the gguf package"
        raise UsageError(f"{file.name} {why} ({describe(error, 100)}).") from None
    faults = {
        "is big-endian": reader.endianess != gguf.GGUFEndian.LITTLE,
        f"is one of {parts} parts: join them with llama-gguf-split --merge": parts not in (0, 1),
        "holds no tensors": not reader.tensors,
    }
    for fault, found in faults.items():
        if found:
            raise UsageError(f"{file.name} {fault}.")
    return reader.tensors


def _row(tensor: "ReaderTensor", tied: bool) -> Row:
    """`tied` says that the embedding table also serves as the output matrix."""
    k, n, *more = [*map(int, tensor.shape), 1, 1]
    kind = tensor.tensor_type.name.lower()
    table = tensor.name.endswith(("_embd.weight", "token_types.weight"))
    if any(size > 1 for size in more):
        use = EXPERTS
    elif n <= 1 or not k:
        use = VECTOR
    elif table and not (tied and tensor.name == "token_embd.weight"):
        use = LOOKUP
    else:
        use = TIMED if kind in FORMATS else OTHER_TYPE
    return tensor.name, kind, n, k, int(tensor.n_bytes), use


def _made_up() -> Iterator[Row]:
    """Much as in llama.cpp's Q4_K_M, the output and half of attn_v and ffn_down are q6_k."""
    found = [("token_embd.weight", "q6_k", VOCABULARY, LAYER["attn_q"][1])]
    for layer in range(LAYERS):
        for name, (n, k) in LAYER.items():
            finer = layer % 2 and name in ("attn_v", "ffn_down")
            found.append((f"blk.{layer}.{name}.weight", "q6_k" if finer else "q4_k", n, k))
    for name, kind, n, k in found:
        yield name, kind, n, k, n * FORMATS[kind].row_bytes(k), TIMED
