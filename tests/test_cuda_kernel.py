"""`pk.cuda_kernel`: compiling and planning need no GPU, and the last tests launch on one."""

import ml_dtypes
import numpy as np
import pytest

import perfkit as pk
from perfkit.driver import View, dense_strides
from perfkit.fingerprint import fingerprint
from perfkit.lang.cache import compile_kernels

SCALE = """\
#include <cstdint>
#include <cstdio>
#include <cmath>
#include <cfloat>
#include <algorithm>
#include <cuda_runtime.h>
#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_fp8.h>
#include <mma.h>
#include <cooperative_groups.h>
#include "inc/factor.cuh"

// __global__ void scale(int commented_out);
namespace mine {
template <typename T, int PER = 1, bool UNUSED = (1 > 2)>
__global__ void __launch_bounds__(THREADS * (1)) scale(
    const T* __restrict__ X,  // the input, (first)
    T out[], const int32_t N, float alpha) {
  extern __shared__ float staged[];
  int64_t first = (blockIdx.x * THREADS + threadIdx.z * blockDim.x + threadIdx.x) * PER;
  for (int64_t i = first; i < std::min<int64_t>(first + PER, N); i++) {
    staged[first / PER % THREADS] = float(X[i]) * FACTOR * alpha;
    out[i] = T(std::isnan(alpha) ? -INFINITY + FLT_MAX : staged[first / PER % THREADS]);
  }
}
}

extern "C" __global__ void __maxnreg__(32) spilling(float* out, int n) {
  float held[96];
  for (int i = 0; i < 96; i++) held[i] = out[i * n];
  for (int step = 0; step < n; step++)
    for (int i = 0; i < 96; i++) held[i] = held[i] * held[(i + 7) % 96] + 1;
  for (int i = 0; i < 96; i++) out[i] = held[i];
}
"""
HOST_CODE = """
#include <iostream>
#include <torch/extension.h>
#define INLINE __device__ __forceinline__
INLINE float twice(float x) { return 2 * x; }
extern "C" {
__global__ void helped(float* out) { out[0] = twice(out[0]); }
void solve(float* out) { spilling<<<1, 1>>>(out, '}'); cudaDeviceSynchronize(); }
}
/* This is { a comment. */
#define LATE 1
template <class T> static torch::Tensor forward(torch::Tensor x) {
#if LATE
  for (auto each : {1, 2}) { std::cout << "} // " << each; }
#endif
  return x;
}
static_assert(LATE == 1);
PYBIND11_MODULE(NAME, m) { m.def("forward", &forward<int>); }
int main() { std::vector<float> host(3); }
"""
TYPES = [np.float32, np.float16, ml_dtypes.bfloat16, ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e5m2]
problem = pk.Problem(
    "scale",
    lambda rng, n, dtype: {"x": rng.standard_normal(n).astype(dtype), "alpha": 1.5},
    lambda x, alpha: 2 * alpha * x,
)


@pytest.fixture
def source(tmp_path):
    (tmp_path / "my kernels/inc").mkdir(parents=True)
    (tmp_path / "my kernels/inc/factor.cuh").write_text("#define FACTOR 2\n")
    (tmp_path / "my kernels/scale.cu").write_text(SCALE)
    return tmp_path / "my kernels/scale.cu"


def scale(source, **changes):
    settings = {
        "grid": lambda n, THREADS, PER: -(-n // (THREADS * PER)),
        "block": lambda THREADS: (THREADS // 2, 1, 2),
        "shared_bytes": 60_000,
        "defines": {"THREADS": 128},
        "template": {"T": lambda dtype: dtype, "PER": 2},
    }
    return pk.cuda_kernel(source, "mine::scale", **settings | changes)


def plan(variant, dtype="float32", **changes):
    def array(address):
        return View(address, (1000,), dense_strides((1000,), 4), np.dtype("float32"))

    given = {
        "n": 1000,
        "dtype": dtype,
        "x": array(4096),
        "alpha": 1.5,
        "out": array(8192),
    } | changes
    return variant.fn.plan(given, lambda copy: given, 1, 90)


def test_arguments_are_matched_by_name_and_packed_by_the_signature(source):
    kernel, config, cells = plan(scale(source))
    assert kernel.entry == "mine::scale<float, 2>"
    assert (config.grid, config.threads, config.shared_bytes) == ((4,), (64, 1, 2), 60_000)
    assert cells.tolist() == [[4096, 8192, 1000, np.float32(1.5).view(np.int32)]]


@pytest.mark.parametrize(
    "arguments",
    [["out", "x", lambda x: x.size // 2, 0], {"X": "out", "out": "x", "N": 500, "alpha": 0}],
)
def test_arguments_may_be_listed(source, arguments):
    assert plan(scale(source, arguments=arguments))[2].tolist() == [[8192, 4096, 500, 0]]


@pytest.mark.parametrize(
    ("settings", "changes", "message"),
    [
        (
            {},
            {"dtype": "float16"},
            r"Parameter 1 .* const __half\*, but gets 'x', an array of float32",
        ),
        ({}, {"n": 2**31}, "is int, but gets 'n', 2147483648, which it cannot hold"),
        ({"arguments": ["x", "out", "alpha", "n"]}, {}, "gets 'alpha', 1.5, which it cannot hold"),
        ({"arguments": ["x", "n", "out", 1]}, {}, r"is float\*, but gets 'n', the value 1000"),
        ({"arguments": ["x", "out", "x", 1]}, {}, "is int, but gets 'x', no number"),
        (
            {"arguments": ["x", "out"]},
            {},
            r"takes 4 arguments \(const float\*, float\*, int, float\)",
        ),
        ({"arguments": {"N": "count"}}, {}, "Unknown argument 'count'"),
        ({"arguments": {"M": "n"}}, {}, "Unknown parameter of mine::scale, 'M'"),
        ({"grid": lambda n: n / 256}, {}, "The grid of mine::scale is 3.9.*whole numbers"),
        ({"block": (64, 32)}, {}, "1 to 1024 threads, not 2048"),
        ({"template": {"PER": 1}}, {}, "mine::scale needs T"),
        ({"template": {"TT": 1}}, {}, "Did you mean 'T'"),
    ],
)
def test_what_does_not_fit_the_signature_is_named(source, settings, changes, message):
    with pytest.raises(pk.UsageError, match=message):
        plan(scale(source, **settings), **changes)


def test_defines_and_template_arguments_are_swept(source):
    variants = pk.grid(scale(source), THREADS=[64, 256], PER=[1, 4])
    assert variants[1].name == "mine::scale(THREADS=64, PER=4)"
    kernels, configs, _ = zip(*map(plan, variants), strict=True)
    assert kernels[1].name == "mine::scale<float, 4> -DTHREADS=64"
    assert [config.grid[0] for config in configs] == [16, 4, 4, 1]
    assert len({kernel.artifacts[90].machine_code for kernel in kernels}) == 4
    with pytest.raises(pk.UsageError, match="Did you mean 'THREADS'"):
        pk.grid(scale(source), THREDS=[1])


def test_a_swept_constant_wins_over_a_shape_key_of_its_name(source):
    variants = pk.grid(scale(source, arguments=["x", "out", "PER", "alpha"]), PER=[1, 4])
    kernels, configs, cells = zip(*(plan(each, PER=2) for each in variants), strict=True)
    assert [kernel.entry for kernel in kernels] == [f"mine::scale<float, {n}>" for n in (1, 4)]
    assert [config.grid[0] for config in configs] == [8, 2]
    assert [each[0, 2] for each in cells] == [1, 4]


def test_defines_may_have_any_name_and_value():
    text = "#define rows 2\n__global__ void k(T* out) { out[uint(N) * rows] = LOW; }"
    defines = {"T": np.float32, "N": 4, "LOW": -np.inf}
    ptx = pk.cuda_kernel(text, "k", grid=1, block=1, defines=defines).fn.compile().ptx
    assert "+32]" in ptx and str(np.float32(-np.inf).view(np.int32)) in ptx


def test_a_define_that_the_source_overrides_is_refused():
    text = "#define TILE 32\n__global__ void k(int* out) { *out = TILE; }"
    with pytest.raises(pk.UsageError, match="overrides the given TILE"):
        pk.cuda_kernel(text, "k", grid=1, block=1, defines={"TILE": 64}).fn.compile()


@pytest.mark.parametrize("arch", [80, 90, 120])
def test_each_kernel_of_a_file_reports_its_own_registers_and_spills(source, arch):
    spilling = pk.cuda_kernel(source, "spilling", grid=1, block=1, defines={"THREADS": 32})
    heavy = spilling.fn.compile(arch)
    light = scale(source).fn.compile(arch, dtype="bfloat16")
    assert (heavy.entry, heavy.registers) == ("spilling", 32) and heavy.spill_bytes > 0
    assert light.registers > 0 and light.spill_bytes == 0 and "bf16" in light.ptx


@pytest.mark.parametrize(
    ("name", "added", "message"),
    [
        ("scale.cu", "\nint x = ;", r"scale\.cu:37: expected an expression"),
        ("inc/factor.cuh", "nonsense;", r"factor\.cuh:2: "),
        ("scale.cu", "#include <mpi.h>", r"scale\.cu:36: .*mpi\.h.*#ifndef __CUDACC_RTC__"),
        (
            "scale.cu",
            HOST_CODE + "int x = ;",
            rf"scale\.cu:{36 + HOST_CODE.count(chr(10))}: expected",
        ),
    ],
)
def test_errors_have_their_file_and_line(source, name, added, message):
    with (source.parent / name).open("a") as file:
        file.write(added)
    with pytest.raises(pk.UsageError, match=message):
        scale(source).fn.compile(dtype="float32")


def test_host_code_is_left_out(source):
    source.write_text(SCALE + HOST_CODE)
    helped = pk.cuda_kernel(source, "helped", grid=1, block=1, defines={"THREADS": 1})
    assert ".entry helped" in helped.fn.compile().ptx


def test_a_missing_file_or_kernel_is_named(source):
    with pytest.raises(pk.UsageError, match=r"There is no file gone\.cu"):
        pk.cuda_kernel("gone.cu", "k", grid=1, block=1)
    with pytest.raises(pk.UsageError, match=r"Unknown kernel 'scal'\. Did you mean 'scale'"):
        pk.cuda_kernel(source, "scal", grid=1, block=1).fn.compile()
    bare = pk.cuda_kernel("namespace a { __global__ void k() {} }", "k", grid=1, block=1)
    with pytest.raises(pk.UsageError, match="with its namespaces"):
        bare.fn.compile()


def test_text_and_files_as_windows_saves_them_give_the_same_code(source):
    clean = scale(source).fn.compile(dtype="float32").machine_code
    text = scale(SCALE, include=[source.parent])
    source.write_bytes(b"\xef\xbb\xbf// 5 \xb5s\r\n" + SCALE.replace("\n", "\r\n").encode())
    (source.parent / "inc/factor.cuh").write_text('#include "two.h"\r\n', "utf-8-sig")
    (source.parent / "inc/two.h").write_text("#define FACTOR 2\r\n", "utf-8-sig")
    assert [each.fn.compile(dtype="float32").machine_code for each in (text, scale(source))] == [
        clean
    ] * 2


@pytest.mark.parametrize("name", ["scale.cu", "inc/factor.cuh"])
def test_an_edit_is_stale_and_is_compiled_even_by_the_same_variant(source, name):
    variant = scale(source)

    def state():
        return fingerprint(variant), variant.fn.compile(dtype="float32").machine_code

    before = state()
    assert state() == before
    path = source.parent / name
    path.write_text(path.read_text().replace("FACTOR 2", "FACTOR 3").replace("* alpha", "+ alpha"))
    assert all(new != old for new, old in zip(state(), before, strict=True))


def test_on_the_cpu_it_is_skipped_once_its_names_are_checked(source):
    def reason(variant):
        shapes = [{"n": 9, "dtype": "float32"}]
        return pk.compare(problem, [variant], shapes, device="cpu").frame["reason"][0]

    assert reason(scale(source)) == "it needs a GPU"
    with pytest.raises(pk.UsageError, match="No parameter of mine::scale gets 'out'"):
        reason(scale(source, arguments={"out": "x"}))


def test_a_kernel_that_does_not_compile_does_not_cancel_the_others(monkeypatch):
    monkeypatch.setattr("perfkit.lang.cache.core_count", lambda: 2)
    texts = [f"__global__ void fill(int* out) {{ *out = {value}; }}" for value in "?123"]
    kernels = [pk.cuda_kernel(text, "fill", grid=1, block=1).kernels()[0] for text in texts]
    with pytest.raises(pk.UsageError, match="does not compile"):
        compile_kernels(kernels, 90)
    assert [90 in kernel.artifacts for kernel in kernels] == [False, True, True, True]


@pytest.mark.gpu
def test_it_runs_in_every_type_and_its_faults_are_caught(source):
    def is_float32(dtype):
        return dtype == "float32"

    variants = [
        pk.grid(scale(source), PER=[1, 4]),
        scale(source, name="short", arguments={"N": lambda n: n - 1}),
        scale(source, name="long", arguments={"N": lambda n: n + 1}),
        scale(source, name="broken", options=["-Dstaged=0"], supports=is_float32),
    ]
    shapes = [{"n": 100_003, "dtype": np.dtype(each).name} for each in TYPES]
    run = pk.compare(problem, variants, shapes, rounds=4)
    frame = run.frame.query("status != 'skipped'")
    each_type = ["ok", "ok", "failed", "failed"]
    assert frame["status"].tolist() == [*each_type, "failed", *each_type * 4], [*frame["reason"]]
    for words, reason in zip(
        ["unwritten", "past its end", "scale.cu:20"], frame["reason"][2:], strict=False
    ):
        assert words in reason
    assert set(frame["clock"][:2]) == {"graph"} and (run.artifacts["registers"] > 0).all()
    assert {"scale.cu", "factor.cuh"} <= set(run.sources["name"])


@pytest.mark.gpu
def test_it_joins_pytorch_variants_and_can_be_called_and_isolated(source):
    torch = pytest.importorskip("torch")

    def inputs(n, dtype):
        return torch.randn(n, dtype=dtype, device="cuda"), 1.5

    shapes = [{"n": 5000, "dtype": torch.bfloat16}]
    eager = lambda x, alpha: x * (2 * alpha)  # noqa: E731
    for isolate, variants in [(False, [eager, scale(source)]), (True, [scale(source)])]:
        run = pk.bench(variants, inputs, shapes, reference=eager, rounds=4, isolate=isolate)
        assert set(run.frame["status"]) == {"ok"}, run.frame["reason"].tolist()
    x, out = torch.ones(2, 70, device="cuda")
    scale(source)(x=x, out=out, n=70, alpha=2.0, dtype="float32")
    assert out.tolist() == [4] * 70
