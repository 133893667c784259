"""What a frontend tells the harness about the function of a variant that it has made."""

import dataclasses
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Mapping
from typing import Any, NamedTuple

from perfkit.arrays import Array


class Weight(NamedTuple):
    """An array that belongs to one variant. If it `is_state`, the variant may update it."""

    array: Array
    is_state: bool


class Adapter(ABC):
    """Stands between the harness, which passes arguments by name, and code of another kind."""

    needs_gpu = False

    @abstractmethod
    def names(self, inputs: list[str], outputs: list[str], keys: list[str]) -> list[str]:
        """The arguments that it takes, of those that the case has. `inputs` has its weights too."""

    @abstractmethod
    def bind(self, /, **arguments: Any) -> Callable[[], object]:
        """Does all that can be done ahead, and returns the launch."""

    def __call__(self, /, **arguments: Any) -> object:
        return self.bind(**arguments)()

    def weights(self, place: str) -> dict[str, Weight]:
        """Arrays of its own, which then get buffers as inputs do. `place` is "cuda" or "cpu"."""
        return {}

    def output_types(self, place: str, inputs: Mapping[str, Any]) -> list[Any]:
        """If it is a reference: the types that the variants return, where those may be others."""
        return []

    def hint(self) -> str:
        """A sentence that may explain why it gave wrong values."""
        return ""

    def settings_for(self, values: Mapping[str, object]) -> dict[str, Any] | None:
        """The settings of a `Variant` that `grid` must replace, if it has parameters to sweep."""
        return None


def named_results(result: object, inputs: Collection[str] = ()) -> dict[str, Any]:
    """Names all that a function returned, however that is nested. None is left out.

    A single value is `out`, a sequence's are `out0`, `out1` and so on, and those of a dict or a
    dataclass have their keys. A name that one of the `inputs` has gets the ending `_out`.
    """

    def leaves(value: object, name: str) -> dict[str, Any]:
        is_array = hasattr(value, "strides")  # A `View` is a dataclass too.
        if dataclasses.is_dataclass(value) and not isinstance(value, Mapping) and not is_array:
            value = {each.name: getattr(value, each.name) for each in dataclasses.fields(value)}
        if isinstance(value, Mapping):
            parts = {f"{name}_{key}" if name else str(key): each for key, each in value.items()}
        elif isinstance(value, tuple | list):
            stem = f"{name}_" if name else "out"
            parts = {f"{stem}{at}": each for at, each in enumerate(value)}
        else:
            return {} if value is None else {name or "out": value}
        return {k: v for part, each in parts.items() for k, v in leaves(each, part).items()}

    return {f"{k}_out" if k in inputs else k: v for k, v in leaves(result, "").items()}
