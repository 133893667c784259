"""Tunes a row operation with `pk.tune`, and shows what its launch rule gives up at each shape.

python tools/tune_rows.py softmax bfloat16 64x4097 8x120000
"""

import argparse

import perfkit as pk
from perfkit.kernels import rms_norm, softmax
from perfkit.kernels.parts import launch_rule, row_reduce, tiling
from perfkit.lang import Array, Stream, ceil_div, launcher

SPACE = {
    "layout": ["rule", "vectors", "scalar", "staged"],
    "per_thread": [1, 2, 4, 8, 16],  # vectors, or elements
    "threads": [128, 256, 512],  # in a block
}
MAX_CLUSTER = 16


def configuration(name, x, out, layout, per_thread, threads):
    """Returns None for a point of the space that cannot run, or that repeats another."""
    reduces = name.startswith("row_")
    if layout == "rule":
        weights = [x.flat(0, x.shape[1])] if name == "rms_norm" else []
        if (per_thread, threads) != (1, 128):
            return None
        if reduces:
            return launch_rule.for_reduction(x, out)
        return launch_rule.for_rewriting(x, out, *weights, pdl=False)
    layout = tiling.widest_layout(x) if layout == "vectors" else layout
    width = tiling.width_of(x.dtype.name, layout)
    per_row = tiling.power_of_two(ceil_div(max(x.shape[1] // width, 1), per_thread))
    if width == 1:
        fits = per_row <= 32 and (layout == "scalar" or threads == 256)
    else:
        fits = per_thread * width <= 32 and (per_row <= 32 or per_row >= threads)
    if not fits or per_row > MAX_CLUSTER * threads or per_thread >= 2 * max(x.shape[1] // width, 1):
        return None
    return tiling.fitted_to(tiling.Tiling(x.dtype.name, layout, per_row, per_thread, threads), x)


def tune(name, shapes):
    problem, variants = pk.builtin(name)
    examples = variants["tuned"].kernels.example_arguments

    def plan(x, out, weight, *point):
        config = configuration(name, x, out, *point)
        if name == "rms_norm":
            return rms_norm.launches(x, weight, out, rms_norm.EPS, config)
        if name == "softmax":
            return softmax.launches(x, out, config)
        return row_reduce.launches(name.removeprefix("row_"), x, out, config)

    @launcher
    def tiled(
        x: Array,
        out: Array,
        layout: str,
        per_thread: int,
        threads: int,
        weight: Array | None = None,
        stream: Stream = None,
    ):
        return plan(x, out, weight, layout, per_thread, threads)

    def kernels(rows, cols, dtype, layout, per_thread, threads):
        arrays = examples(rows, cols, dtype)
        given = arrays["x"], arrays["out"], arrays.get("weight")
        return [each.kernel for each in plan(*given, layout, per_thread, threads)]

    def allowed(rows, cols, dtype, layout, per_thread, threads):
        arrays = examples(rows, cols, dtype)
        return bool(configuration(name, arrays["x"], arrays["out"], layout, per_thread, threads))

    variant = pk.Variant(tiled, kernels=kernels)
    return pk.tune(problem, variant, SPACE, shapes, constraint=allowed, rounds=12)


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("problem", choices=["rms_norm", "softmax", "row_sum", "row_max"])
    parser.add_argument("dtype")
    parser.add_argument("shapes", nargs="+", metavar="ROWSxCOLS")
    given = parser.parse_args(arguments)
    sizes = [map(int, each.split("x")) for each in given.shapes]
    run = tune(given.problem, [{"rows": r, "cols": c, "dtype": given.dtype} for r, c in sizes])
    # The rule is the first configuration, and so the baseline of every speedup.
    best = run.best()[["shape", "variant"]].merge(run.frame)
    print(best[["shape", "variant", "median_us", "speedup"]].to_string(index=False))
    return run


if __name__ == "__main__":
    main()
