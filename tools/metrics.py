"""Every figure of docs/results.md and the README, from data/ and not from the notebooks."""

import functools
import statistics
from pathlib import Path

import pandas as pd

import perfkit as pk
from perfkit.kernels.quant_gemv import load_model
from perfkit.peers import llama_cpp
from perfkit.runs.records import ObservationRecord

ROOT = Path(__file__).parents[1]
mean = statistics.geometric_mean
SMALL_OPERATIONS = ["rms_norm", "silu_gate", "gelu_gate", "softmax", "row_sum", "row_max"]
# These problems of `harness_check` test the clocks, or have only a baseline that is right.
NOT_HONEST_CASES = ["spin", "doubling", "fixed_weights", "nested_roots", "softmax"]
PLANTED = {
    "uncoalesced": ("down_columns", "along_rows"),
    "occupancy": ("greedy_blocks", "along_rows"),
    "small_grid": ("few_blocks", "along_rows"),
    "launch_bound": ("launch_per_row", "along_rows"),
    "bank_conflicts": ("square_tile", "padded_tile"),
    "divergence": ("mixed_warps", "sorted_warps"),
    "spills": ("few_registers", "enough_registers"),
    "float64": ("in_float64", "in_float32"),
    "extra_traffic": ("three_passes", "one_pass"),
    "atomics": ("atomic_per_value", "atomic_per_warp"),
}
PLANTED_LATER = {"program_per_column": "uncoalesced", "program_per_row": "atomics"}
PLANTED_LATER["thread_per_column"] = "small_grid"


def path_of(card, name):
    return ROOT / f"data/{card}/{name}.jsonl"


@functools.cache
def run(card, name):
    return pk.load(path_of(card, name))


def times(card, name, problem, mode="cold", column="median_us"):
    """By shape and variant, row by row."""
    rows = run(card, name).frame.query("problem == @problem and mode == @mode")
    return rows.pivot(index="shape", columns="variant", values=column)


def observations(card, name):
    return {each["name"]: each["value"] for each in run(card, name).of_kind(ObservationRecord)}


def each(form, *values):
    return "; ".join(form.format(value) for value in values)


def device(card):
    roofs, small = (
        run(card, "device").roofs["value"],
        times(card, "device", "scale", "batched").loc["n=2560"],
    )
    yield "DRAM read; copy; L2, in GB/s", each("{:,.0f}", *roofs[["dram_read", "dram_copy", "l2"]])
    yield "FP32; bfloat16; int8, in TOP/s", each("{:,.0f}", *roofs[["fp32", "bf16", "int8"]] / 1e3)
    if "fp8" in roofs:
        yield "FP64; TF32; fp8, in TFLOP/s", each("{:,.0f}", *roofs[["fp64", "tf32", "fp8"]] / 1e3)
    yield "an empty launch in a graph", f"{roofs['launch_graph']:.2f} µs"
    yield "a launch through Numba's dispatcher; prebound", each("{:.1f} µs", *small)
    yield "their ratio", f"{small['dispatcher'] / small['prebound']:.1f}×"


def nn_kernels(card):
    whole = run(card, "nn_kernels")
    small = whole.select(SMALL_OPERATIONS)
    ours, peers = small.variants("kernel", pdl=False), small.variants("peer")
    best = small.versus(ours, peers, "cold")
    rows = small.frame.query("mode == 'cold' and variant in @ours and bytes >= 100e6")
    yield "small operations, geometric mean", f"{best.geomean:.3f}×"
    yield "small operations, worst case", f"{best.worst['speedup']:.3f}×"
    yield (
        "small operations with PDL",
        f"{small.versus(small.variants('kernel'), peers, 'cold').geomean:.3f}×",
    )
    yield (
        "the probe that only moves the bytes",
        f"{small.versus('moves_only', peers, 'cold').geomean:.3f}×",
    )
    yield (
        "share of the DRAM roof, worst case of 100 MB or more",
        f"{rows.groupby(['problem', 'shape'])['roof_share'].max().min():.1%}",
    )
    gemvs, gemm = whole.select(["gemv_q8", "gemv_q4"]), whole.select("gemm_i8_dequant")
    yield (
        "`gemv_q8` and `gemv_q4` over `read_floor`, worst case",
        f"{1 / gemvs.versus('tuned', 'read_floor').worst['speedup']:.2f}",
    )
    yield (
        "`gemv_q4` over PyTorch's, worst case",
        f"{gemvs.versus('tuned', 'int4pack_only').worst['speedup']:.2f}×",
    )
    gains = gemm.versus("tuned", ["triton", "int_mm_only"]).frame["speedup"]
    us, shares = (gemm.pivot(column) for column in ("median_us", "roof_share"))
    for size, gain in zip((512, 2048, 4096), gains, strict=True):
        yield f"the GEMM over the better peer, at {size}", f"{gain:.2f}×"
    yield (
        "at 2048: Triton; ours; ours writing no results",
        each("{:.1f} µs", *us.iloc[1][["triton", "tuned", "no_results"]]),
    )
    yield "its share of the int8 roof at 2048; 4096", each("{:.0%}", *shares["tuned"].iloc[1:])


def any_shape(card):
    whole = run(card, "any_shape")
    small = whole.select(SMALL_OPERATIONS)
    ahead = small.versus("tuned", small.variants("peer"), "cold")
    gains = ahead.frame["speedup"]
    yield "over the better peer, at any shape", f"{ahead.geomean:.2f}×"
    yield "over the better peer, at the worst shape", f"{gains.min():.2f}×"
    yield "cases under 0.98×", f"{(gains < 0.98).sum()} of {len(gains)}"
    us = small.pivot()[small.pivot("bytes")["tuned"] >= 64e6]
    over = us["tuned"] / us["moves_only"]
    yield "time over the probe's from 64 MB on; worst case", each("{:.2f}", mean(over), over.max())
    gemm = whole.select("gemm_i8_dequant").versus("tuned", ["triton", "int_mm_only"])
    yield "the GEMM over the better peer at m = 16; 64", each("{:.2f}×", *gemm.frame["speedup"])
    call = times(card, "any_shape", "rms_norm_call", "batched").iloc[0]
    yield (
        "an eager call of `perfkit.ops.rms_norm`; of PyTorch's",
        each("{:.1f} µs", *call[["perfkit.ops", "torch"]]),
    )


def harness_check(card):
    rows = run(card, "harness_check").frame.query("headline")
    seen = observations(card, "harness_check")
    others = {name: us[0] for name, us in seen["other timers"]["us"].items()}
    honest = rows[~rows["problem"].isin(NOT_HONEST_CASES) & ~rows["faulty"]]
    shortest = rows.query("problem == 'spin'")["median_us"].min()
    honest = honest[~honest["shape"].str.contains("size=1e-12")]

    def count(hits):
        return f"{hits.sum()} of {len(hits)}"

    yield "wrong kernels caught", count(rows.query("faulty")["status"] == "failed")
    yield "honest cases passed", count(honest["status"] == "ok")
    yield "`warm` minus CUPTI, for the shortest kernel", f"{shortest - others['CUPTI']:+.2f} µs"
    yield (
        "the same for nvbench's cold time; Triton's `do_bench`",
        each(
            "{:+.2f} µs", *(others[name] - others["CUPTI"] for name in ("nvbench cold", "do_bench"))
        ),
    )
    yield (
        "`improved` or `regressed` against itself",
        count(rows.query("variant == 'itself'")["verdict"].isin(["improved", "regressed"])),
    )
    yield (
        "the same with 8 rounds",
        count(
            rows[rows["variant"] == "itself, 8 rounds"]["verdict"].isin(["improved", "regressed"])
        ),
    )
    yield (
        "a short kernel in a new process; after other streams' launches",
        each("{:.2f} µs", *seen["fresh and used"]),
    )
    yield (
        "a kernel that keeps its weights, over itself taking them as inputs",
        each("{:.2f}×", *rows.query("variant == 'kept'")["speedup"]),
    )
    yield (
        "a loss of 5% found",
        count(rows.query("variant == '5% slower'")["verdict"] == "regressed"),
    )
    yield "two compiled variants judged at a small shape", f"{seen['seconds to judge']:.2f} s"
    large = seen["seconds for large work"]
    yield "a bfloat16 product of 8192³, judged and timed", f"{large['product']:.1f} s"
    yield "three kinds of causal attention, 4 × 32 × 4,096 × 128", f"{large['attention']:.1f} s"
    rounded = rows.query("problem in ['attention', 'product']")
    worst_honest = rounded.query("not faulty")["error_ratio"].max()
    best_wrong = rounded.query("faulty")["error_ratio"].min()
    label = "error over tolerance in bfloat16: the worst honest kernel; the subtlest wrong one"
    yield label, each("{:.2f}", worst_honest, best_wrong)


def quant_gemv(card):
    us = pd.concat(
        {
            form: times(card, "quant_gemv", f"gemv_{form}")
            for form in ("q4_k", "q5_k", "q6_k", "q8_0")
        }
    )
    large = [(form, shape) for form, shape in us.index if not shape.startswith(("n=33 ", "n=37 "))]
    first, fourth = ([case for case in large if case[1].endswith(f"m={m}")] for m in (1, 4))
    floors = us.loc[first].div(us["read_floor"][first], axis=0)
    theirs = llama_cpp.times(card).to_dict("records")
    gains = [
        row["cold_us"] / us["tuned"][row["format"], "n={n} k={k} m={m}".format(**row)]
        for row in theirs
    ]
    yield "its time over `read_floor`'s, m = 1, large shapes", f"{mean(floors['tuned']):.2f}"
    yield (
        "the same for the k-quants, PDL allowed",
        f"{mean(floors[['tuned', 'tuned_pdl']].min(axis=1)[['q4_k', 'q5_k', 'q6_k']]):.2f}",
    )
    yield (
        "its time over `read_floor`'s, m = 4",
        f"{mean(us['tuned'][fourth] / us['read_floor'][fourth]):.2f}",
    )
    yield "over llama.cpp, 29 cases", f"{mean(gains):.2f}×"
    yield "over llama.cpp, worst case", f"{min(gains):.2f}×"
    yield (
        "m = 4 over m = 1",
        f"{mean(us['tuned'][f, s] / us['tuned'][f, s[:-1] + '1'] for f, s in fourth):.2f}",
    )


def decode_step(card):
    whole, us = run(card, "decode_step"), times(card, "decode_step", "decode_step").iloc[0]
    step = whole.select("decode_step")
    best = step.versus(step.variants("kernel"), "separate", "cold").worst
    small = whole.select(["scale", "unary", "glu", "norm", "binary"])
    yield (
        "as 13 launches; as one with PDL; the GEMV alone",
        each("{:.3g} µs", *us[["separate", "one_launch_pdl", "gemv_only"]]),
    )
    yield "the best over the 13 launches", f"{best['speedup']:.2f}×"
    yield "its time over the GEMV's", f"{best['median_us'] / us['gemv_only']:.2f}"
    yield (
        "a fused norm and multiply over its two launches",
        f"{whole.versus('fused', 'separate', 'cold').geomean:.2f}×",
    )
    yield (
        "each small operation over PyTorch, worst case",
        f"{small.versus(['prebound', 'tuned'], 'torch', 'cold').worst['speedup']:.2f}×",
    )
    if "decode_attention" in set(whole.frame["problem"]):
        yield from decode_attention(whole.select("decode_attention"))


def decode_attention(attention):
    ahead, us = attention.versus("tuned", attention.variants("peer"), "cold"), attention.pivot()
    yield "attention at contexts of 128; 1,024; 8,192; 32,768", each("{:.1f} µs", *us["tuned"])
    yield (
        "over the better peer; at the worst context",
        each("{:.2f}×", ahead.geomean, ahead.worst["speedup"]),
    )


def gguf_model(card):
    seen = observations(card, "gguf_model")
    yield "tokens a second, over 128 tokens", f"{seen['tokens_per_s']:,.0f}"
    yield "over llama.cpp's rate", f"{seen['tokens_per_s'] / llama_cpp.TOKENS_PER_S[card]:.1f}×"
    token = run(card, "gguf_model").select("decode_token")
    token_us, shares = token.pivot(), token.pivot("roof_share")
    for name in token.variants():
        yield f"`{name}` at contexts of 128; 1,024; 8,192", each("{:,.0f} µs", *token_us[name])
    best = shares[token.variants("kernel")].max(axis=1)
    yield "the fastest one's share of the DRAM roof there", each("{:.0%}", *best)
    second = run(card, "gguf_model").select("decode_token of Llama-3.1-8B")
    yield (
        "the same in the shapes of Llama-3.1-8B, at 128",
        f"{second.pivot('roof_share')[second.variants('kernel')].max(axis=None):.0%}",
    )
    agreed = seen["agreement"]
    yield "greedy tokens that are the reference's, of 128", str(agreed["same_tokens"])
    yield "the logits' RMS error, at the worst position", f"{agreed['logits']:.1%}"
    timed = load_model().tensors.query("use == 'timed'")
    us = sum(
        times(card, "gguf_model", f"gemv_{t.type}")["tuned"][f"n={t.n} k={t.k}"]
        for t in timed.itertuples()
    )
    at_roof = timed["bytes"].sum() / run(card, "gguf_model").roofs["value"]["dram_read"] / 1e3
    yield (
        "the products, each timed alone; their bytes at the DRAM roof",
        each("{:.2f} ms", us / 1e3, at_roof / 1e3),
    )


def walk_on_spheres(card):
    whole = run(card, "walk_on_spheres")
    yield "`while_loop` over `fold`", f"{whole.versus('while_loop', 'fold').geomean:.2f}×"
    yield (
        "`persistent` over `while_loop`",
        f"{whole.versus('persistent', 'while_loop').geomean:.2f}×",
    )
    us = whole.select(shapes=list(whole.frame["shape"].unique()[:3])).pivot()
    yield "the random numbers' share of `fold`", f"{mean(us['random_only'] / us['fold']):.0%}"


def moe(card):
    group, combine, layer = (
        run(card, "moe").select(f"moe_{part}") for part in ("group", "combine", "layer")
    )
    fusing, ahead = (
        combine.versus("fused", "separate"),
        layer.versus("tuned", layer.variants("peer")),
    )
    over_floor = (layer.pivot() / layer.pivot("floor_us"))["tuned"].iloc[-3:]
    yield "`counting` over PyTorch", f"{group.versus('counting', 'torch').geomean:.1f}×"
    yield (
        "`counting` over `argsort`, worst case",
        f"{group.versus('counting', 'argsort').worst['speedup']:.2f}×",
    )
    yield (
        "the fused combine over `separate`; worst case",
        each("{:.2f}×", fusing.geomean, fusing.worst["speedup"]),
    )
    yield "the tuned layer over the better peer", f"{ahead.geomean:.2f}×"
    yield "the tuned layer, worst case", f"{ahead.worst['speedup']:.2f}×"
    yield (
        "what counting; fusing gain where it groups",
        each(
            "{:.2f}×",
            *(
                layer.versus("tuned_grouped", f"tuned_{name}").geomean
                for name in ("argsort", "separate")
            ),
        ),
    )
    times = layer.pivot().iloc[-3:]
    gains = times["tuned_unpipelined"] / times["tuned"]
    yield (
        "over `tuned_unpipelined`, production size, 1; 256 tokens",
        each("{:.2f}×", *gains.iloc[::2]),
    )
    yield "its time over `floor_us`, production size, 16 tokens", f"{over_floor.iloc[1]:.2f}"
    yield "the same at 1; 256 tokens", each("{:.2f}", over_floor.iloc[0], over_floor.iloc[2])


def all_reduce(card):
    plain = run(card, "all_reduce").select(shapes=[{"n": 4**power} for power in range(5, 9)])
    gates, warm = plain.frame.query("headline")["status"] == "ok", plain.pivot(mode="warm")
    yield "variants and sizes that are bit-exact", f"{gates.sum()} of {len(gates)}"
    yield (
        "`low_latency` at 1,024; 65,536 floats (`warm`)",
        each("{:.2f} µs", *warm["low_latency"].iloc[[0, -1]]),
    )
    yield (
        "over `host_bounce`, worst size (`batched`)",
        f"{plain.versus('low_latency', 'host_bounce', 'batched').worst['speedup']:.2f}×",
    )


def observed(card, name):
    (value,) = observations(card, name).values()
    return value


def why_slow(card):
    whole = run(card, "why_slow")
    kinds = whole.findings.groupby("variant")["kind"].agg(list)
    first = kinds.str[0]
    right = sum(first.get(flaw) == kind for kind, (flaw, _) in PLANTED.items())
    again = sum(kind in kinds.get(cure, ()) for kind, (_, cure) in PLANTED.items())
    later = sum(first.get(name) == kind for name, kind in PLANTED_LATER.items())
    gains = [whole.versus(cure, flaw).geomean for flaw, cure in PLANTED.values()]
    yield "planted flaws that are the first finding", f"{right} of {len(PLANTED)}"
    yield "cures in which that flaw is found", f"{again} of {len(PLANTED)}"
    yield "the least that a flaw costs", f"{min(gains):.2f}×"
    yield (
        "later flaws in Triton and CUDA C++ that are the first finding",
        f"{later} of {len(PLANTED_LATER)}",
    )
    at_roof = whole.frame.query("headline and variant == 'tuned' and roof_share >= 0.85")
    faulted = at_roof["problem"].isin(whole.findings["problem"]).sum()
    yield "built-in kernels at 85% of their roof with a finding", f"{faulted} of {len(at_roof)}"
    yield "added by explaining three small variants", f"{observed(card, 'why_slow'):.1f} s"


def best_configuration(card):
    whole = run(card, "best_configuration")
    starts = [at for at, record in enumerate(whole.records) if record["record"] == "sweep"]
    tuned = pk.Run(whole.records[: starts[1]]).best()
    full = whole.frame.pivot(index="shape", columns="variant", values="median_us")
    losses = [
        full[row.variant][row.shape] / full.loc[row.shape].min() for row in tuned.itertuples()
    ]
    yield "configurations that can be launched", str(full.notna().any().sum())
    yield "tuning them, for each shape", f"{observed(card, 'best_configuration'):.1f} s"
    yield "its winner's time over the full sweep's, worst shape", f"{max(losses):.3f}"


@functools.cache
def metrics(card):
    """By label, of the studies that this card has recorded."""
    studies = [device, nn_kernels, any_shape, harness_check, quant_gemv, decode_step, gguf_model]
    studies += [walk_on_spheres, moe, all_reduce, why_slow, best_configuration]
    held = [study for study in studies if path_of(card, study.__name__).exists()]
    return {label: text for study in held for label, text in study(card)}


def gaps(card):
    """Every case's fastest kernel without PDL, over its floor and against its fastest peer."""
    studies = ["nn_kernels", "quant_gemv", "decode_step", "walk_on_spheres", "moe"]
    rows = pd.concat(run(card, name).frame for name in studies)
    rows = rows.query("mode == 'cold' and status == 'ok' and not pdl").sort_values("median_us")
    rows = rows[~rows["shape"].str.startswith("walks=1048576")]  # It only shows the gate at work.
    keys, stand_ins = ["problem", "shape"], ["int4pack_only", "int_mm_only"]
    ours = rows.query("role == 'kernel'").groupby(keys).first()
    theirs = rows[(rows["role"] == "peer") | rows["variant"].isin(stand_ins)]
    gain = theirs.groupby(keys)["median_us"].min() / ours["median_us"]
    return ours.assign(over=ours["median_us"] / ours["floor_us"], gain=gain).reset_index()
