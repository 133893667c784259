"""PyTorch work that the tests run on the CPU, and again on a GPU."""

import functools

import pytest

import perfkit as pk

torch = pytest.importorskip("torch", reason="PyTorch is not installed, so its paths go untested")
nn = torch.nn
F = nn.functional
PLACES = {"cpu": "cpu", "gpu": "cuda"}


def bench(device, variants, inputs, shapes=None, **options):
    return pk.bench(
        variants, inputs, shapes, **{"device": device, "rounds": 4, "warmup": 0} | options
    )


def normal(device, *shapes, dtype=torch.float32, grad=False):
    """An `inputs` that draws a tensor of each shape."""
    draw = functools.partial(torch.randn, device=PLACES[device])
    return lambda: [draw(shape).to(dtype).requires_grad_(grad) for shape in shapes]


def outcomes(run):
    """Each variant's "ok", or else its status and its reason."""
    rows = run.frame[run.frame["headline"]]
    return [
        "ok" if row.status == "ok" else f"{row.status}: {row.reason}" for row in rows.itertuples()
    ]


def alike(make, device, count=2):
    """Modules with the same weights."""
    modules = []
    for _ in range(count):
        torch.manual_seed(0)
        modules.append(make().to(PLACES[device]))
    return modules


class Block(nn.Module):
    """A transformer block, with a causal mask as a buffer."""

    def __init__(self, width=64, heads=4, length=32):
        super().__init__()
        self.norm = nn.LayerNorm(width)
        self.attention = nn.MultiheadAttention(width, heads, batch_first=True)
        self.mlp = nn.Sequential(
            nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        )
        self.register_buffer("mask", torch.ones(length, length, dtype=torch.bool).triu(1))

    def forward(self, x):
        y = self.norm(x)
        x = x + self.attention(y, y, y, attn_mask=self.mask, need_weights=False)[0]
        return x + self.mlp(self.norm(x))
