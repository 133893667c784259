"""The matrix-vector products of a whole model: a GGUF file's, or those of a random one."""

import os
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from perfkit.errors import UsageError
from perfkit.kernels import quantize_q8
from perfkit.kernels.parts import operands
from perfkit.kernels.quant_gemv import gguf_file, problems
from perfkit.kernels.quant_gemv.formats import FORMATS
from perfkit.kernels.quant_gemv.gguf_file import FileTensors
from perfkit.kernels.quant_gemv.random_models import DESIGNS, Design, RandomTensors
from perfkit.spec.problem import Problem

COLUMNS = ["name", "type", "n", "k", "bytes", "use"]
Row = tuple[str, str, int, int, int, str]

# These are the values of the column `use`.
TIMED = "timed"
OTHER_TYPE = "a matrix of another type"
EXPERTS = "experts, or more than a matrix"
LOOKUP = "a table that is only looked up"
VECTOR = "a vector"

DEFAULT_DESIGN = "Qwen3-4B"


@dataclass(frozen=True, eq=False)
class Model:
    """A model's tensors.

    name: the file's name. It is empty for a random model.
    tensors: a row for every tensor. The column `use` says that it is timed, or why it is not.
    metadata: the file's keys and values, apart from arrays.
    """

    name: str
    tensors: pd.DataFrame
    # The file's tensors are memory-mapped, so only those that are used are read.
    _data: Mapping[str, np.ndarray] = field(default_factory=dict, repr=False)
    metadata: Mapping[str, Any] = field(default_factory=dict, repr=False)

    def __fingerprint__(self) -> object:
        return self.name, self.tensors.to_csv(lineterminator="\n"), {} if self.name else self._data

    def data(self, name: str) -> np.ndarray:
        """A tensor as the file holds it. A quantised matrix is rows of bytes."""
        return np.asarray(self._data[name])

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
    """Memory-maps a GGUF file, or all parts of a split one. With no path, see `random_model`."""
    if not os.fspath(path):
        return random_model()
    file = Path(os.path.expanduser(path))
    metadata, tensors = gguf_file.read(file)
    described = [
        (each.name, each.tensor_type.name.lower(), [*map(int, each.shape)], int(each.n_bytes))
        for each in tensors
    ]
    return Model(file.name, _table(described), FileTensors(file, tensors), metadata)


def random_model(design: str | Design = DEFAULT_DESIGN) -> Model:
    """Random weights, in the shapes and types of a real model's Q4_K_M file or of a `Design`."""
    if isinstance(design, str):
        operands.choice("model", design, DESIGNS)
        design = DESIGNS[design]
    described = [
        (name, kind, [k, n], n * FORMATS[kind].row_bytes(k) if kind in FORMATS else 4 * k)
        for name, kind, n, k in design.tensors()
    ]
    return Model("", _table(described), RandomTensors(design), design.metadata())


def _table(tensors: list[tuple[str, str, list[int], int]]) -> pd.DataFrame:
    """Each tensor is given as its name, its type, its shape as GGUF lists it, and its bytes."""
    tied = all(name != "output.weight" for name, *_ in tensors)
    return pd.DataFrame([_row(*tensor, tied) for tensor in tensors], columns=COLUMNS)


def _row(name: str, kind: str, shape: list[int], nbytes: int, tied: bool) -> Row:
    """`tied` says that the embedding table also serves as the output matrix."""
    k, n, *more = [*shape, 1, 1]
    table = name.endswith(("_embd.weight", "token_types.weight"))
    if any(size > 1 for size in more):
        use = EXPERTS
    elif n <= 1 or not k:
        use = VECTOR
    elif table and not (tied and name == "token_embd.weight"):
        use = LOOKUP
    else:
        use = TIMED if kind in FORMATS else OTHER_TYPE
    return name, kind, n, k, nbytes, use
