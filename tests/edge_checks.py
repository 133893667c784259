"""A small shape of every built-in problem, for the tests of their edge cases."""

ROWS = {"rows": 3, "cols": 260}
HALF = {"dtype": "float16"}  # It has the least range, so its edge cases differ.
ROUTES = {"experts": 4, "tokens": 5, "routing": "random", "top": 2, "hidden": 64}
SHAPES = {
    **dict.fromkeys(["scale", "all_reduce"], ({"n": 516},)),
    **dict.fromkeys(["silu_gate", "gelu_gate"], ({"n": 516}, {"n": 70} | HALF)),
    **dict.fromkeys(["rms_norm", "softmax", "row_sum", "row_max"], (ROWS, ROWS | HALF)),
    **dict.fromkeys(["gemv_q4_k", "gemv_q5_k", "gemv_q6_k", "gemv_q8_0"], ({"n": 16, "k": 256},)),
    **dict.fromkeys(["gemv_q8", "gemv_q4"], ({"rows": 16, "cols": 256},)),
    **dict.fromkeys(["moe_group", "moe_combine"], (ROUTES,)),
    "moe_layer": [ROUTES | {"intermediate": 64}],
    "unary": [
        {"op": op, "n": 516} for op in ["silu", "gelu", "relu", "sigmoid", "tanh", "exp", "neg"]
    ],
    "glu": [{"op": op, "n": 516} for op in ["silu", "gelu", "relu"]],
    "norm": [{"op": op, "n": 260} for op in ["rms", "l2"]],
    "binary": [{"op": op, "n": 260} for op in ["add", "sub", "mul", "div"]],
    "norm_mul": [{"n": 260}],
    "quantize_q8": [{"k": 256}],
    "gemm_i8_dequant": [{"m": 24, "n": 16, "k": 2048}],
    "decode_step": [{"n": 32, "k": 256, "width": 32, "pairs": 2}],
    "decode_attention": [{"context": 20, "heads": 2, "kv_heads": 1, "head_size": 64}],
    "decode_token": [{"context": 20}],
    "walk_on_spheres": [{"walks": 256, "epsilon": 0.05, "cap": 32}],
}
