import triton
import triton.language as tl


@triton.jit
def kernel(x, out, n, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out + at, 2 * tl.load(x + at, at < n), at < n)


def double_by_triton(x, out, block):
    kernel[(triton.cdiv(x.numel(), block),)](x, out, x.numel(), BLOCK=block)
