"""Other libraries as variants. A library is imported only when its variant runs."""

from typing import Any, TypeAlias

# This stands for `torch.Tensor`, which cannot be named without importing PyTorch.
Tensor: TypeAlias = Any
