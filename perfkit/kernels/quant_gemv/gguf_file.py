"""Opens a GGUF file, or all the parts of a split one, without parsing its vocabulary."""

import re
import struct
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from perfkit.errors import UsageError, describe

if TYPE_CHECKING:
    from gguf import GGUFReader, ReaderTensor

# This is how llama-gguf-split names the parts.
PART_NAME = re.compile(r"(?P<stem>.*)-\d{5}-of-\d{5}\.gguf", re.DOTALL)
STRING_LENGTH = struct.Struct("<Q")


class FileTensors(dict[str, np.ndarray]):
    """Each tensor's data by its name. Another process maps the file again, and gets no copy."""

    def __init__(self, file: Path, tensors: list["ReaderTensor"] | None = None) -> None:
        super().__init__({tensor.name: tensor.data for tensor in tensors or read(file)[1]})
        self._file = file.absolute()

    def __reduce__(self) -> tuple[Any, ...]:
        return FileTensors, (self._file,)


def read(file: Path) -> tuple[dict[str, Any], list["ReaderTensor"]]:
    """Returns the metadata that are no arrays, and the memory-mapped tensors.

    `file` may be any part of a split model.
    """
    metadata, tensors = _read_part(file)
    count = metadata.get("split.count", 1)
    if isinstance(count, int) and count > 1:
        parts = [_read_part(path) for path in _parts(file, count)]
        metadata = parts[0][0]
        tensors = [tensor for _, own in parts for tensor in own]
        names = {tensor.name for tensor in tensors}
        if not len(names) == len(tensors) == metadata.get("split.tensors.count", len(tensors)):
            raise UsageError(f"{file.name} and the other parts are not of the same model.")
    if not tensors:
        raise UsageError(f"{file.name} holds no tensors.")
    return metadata, tensors


def _parts(file: Path, count: int) -> Iterator[Path]:
    named = PART_NAME.fullmatch(file.name)
    if not named:
        advice = f"so its name must end like -00001-of-{count:05}.gguf"
        raise UsageError(f"{file.name} is one of {count} parts, {advice}.")
    for number in range(1, count + 1):
        yield file.with_name(f"{named['stem']}-{number:05}-of-{count:05}.gguf")


def _read_part(file: Path) -> tuple[dict[str, Any], list["ReaderTensor"]]:
    import gguf

    try:
        with file.open("rb") as opened:
            header = opened.read(8)
    except OSError as error:
        raise UsageError(f"Cannot read the model {file.absolute()}: {error.strerror}.") from None
    if header[:4] != b"GGUF":
        raise UsageError(f"{file.name} is not a GGUF file: it does not start with those letters.")
    if header[4:6] == b"\0\0":  # The version is a small number.
        raise UsageError(f"{file.name} is big-endian.")
    try:
        reader = _reader(file)
        metadata = {}
        for key, field in reader.fields.items():
            if field.types == [gguf.GGUFValueType.STRING]:  # It may be cut in mid-character.
                metadata[key] = bytes(field.parts[-1]).decode(errors="replace")
            elif field.types != [gguf.GGUFValueType.ARRAY]:
                metadata[key] = field.contents()
        return metadata, reader.tensors
    except Exception as error:  # The reader trusts every count in the file.
        why = "is cut off or damaged, or is newer than the gguf package"
        raise UsageError(f"{file.name} {why} ({describe(error, 100)}).") from None


def _reader(file: Path) -> "GGUFReader":
    import gguf

    kinds = gguf.GGUFValueType

    class Reader(gguf.GGUFReader):
        def _get(self, offset: int, dtype: Any, count: int = 1, override_order: Any = None) -> Any:
            """Stops at the file's end. gguf's own reader goes on as far as a damaged count says."""
            found = super()._get(offset, dtype, count, override_order)
            if len(found) < count:
                raise EOFError("it ends too early")
            return found

        def _get_field_parts(self, start: int, kind: int) -> Any:
            """Skips an array, of which gguf's own reader makes several objects for each item."""
            if kind != kinds.ARRAY:
                return super()._get_field_parts(start, kind)
            memory = memoryview(self.data)
            item_kind, count = struct.unpack_from("<IQ", memory, start)
            end = start + struct.calcsize("<IQ")
            if item_kind == kinds.STRING:
                for _ in range(count):
                    end += STRING_LENGTH.size + STRING_LENGTH.unpack_from(memory, end)[0]
            elif item_kind == kinds.ARRAY:
                for _ in range(count):
                    end += self._get_field_parts(end, item_kind)[0]
            else:
                end += count * np.dtype(self.gguf_scalar_to_np[item_kind]).itemsize
            if end > len(memory):
                raise EOFError("it ends too early")
            return end - start, [], [], [kinds.ARRAY]

    return Reader(file)
