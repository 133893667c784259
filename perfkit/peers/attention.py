"""Attention for one token, by the back ends of PyTorch's `scaled_dot_product_attention`."""

from perfkit.driver import Card
from perfkit.peers import Tensor
from perfkit.spec.variant import Variant

BACK_ENDS = {"cudnn": ("CUDNN_ATTENTION", "cuDNN"), "flash": ("FLASH_ATTENTION", "FlashAttention")}


def _supports(card: Card) -> str | None:
    return None if card.kind == "gpu" and card.arch >= 80 else "it needs a GPU of sm_80 or later"


def _peer(name: str) -> Variant:
    back_end, title = BACK_ENDS[name]

    def attention(query: Tensor, keys: Tensor, values: Tensor, context: int) -> Tensor:
        from torch.nn.attention import SDPBackend, sdpa_kernel
        from torch.nn.functional import scaled_dot_product_attention

        cache = keys[None, :, :context], values[None, :, :context]
        with sdpa_kernel(getattr(SDPBackend, back_end)):
            out = scaled_dot_product_attention(query[None, :, None], *cache, enable_gqa=True)
        return out[0, :, 0]

    return Variant(
        attention,
        name=name,
        arrays="torch",
        role="peer",
        supports=_supports,
        limits={"shorter": "it takes the length from the host, so a graph serves only one"},
        about=f"PyTorch's scaled_dot_product_attention, by {title}.",
    )


def peers(problem: str) -> list[Variant]:
    return [_peer(name) for name in BACK_ENDS] if problem == "decode_attention" else []
