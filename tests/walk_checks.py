"""Walks in NumPy, and runs the kernels as a user would, on the GPU or simulated."""

import numpy as np
from gemv_checks import here, there

import perfkit as pk
from perfkit.harness.check.case import Case

PROBLEM, VARIANTS = pk.builtin("walk_on_spheres")
KERNEL_VARIANTS = [name for name, variant in VARIANTS.items() if variant.role == "kernel"]


def philox(counter, key):
    c0, c1, c2, c3, k0, k1 = (np.asarray(word, np.uint64) for word in (*counter, *key))
    for _ in range(10):
        (ph, pl), (qh, ql) = np.divmod(c0 * 0xD2511F53, 2**32), np.divmod(c2 * 0xCD9E8D57, 2**32)
        c0, c1, c2, c3 = qh ^ c1 ^ k0, ql, ph ^ c3 ^ k1, pl
        k0, k1 = (k0 + 0x9E3779B9) % 2**32, (k1 + 0xBB67AE85) % 2**32
    return c0.astype(np.uint32)


def walked(case, spread=1.0):
    """The outputs in float64 arithmetic, from the same random numbers."""
    keys, z = case.keys, case.inputs["starts"] @ np.array([1, 1j])
    steps, live = np.zeros(len(z), "i4"), np.arange(len(z))
    for step in range(keys["cap"]):
        live = live[1 - abs(z[live]) > keys["epsilon"]]
        words = philox((live, 0, step, 0), (keys["seed_a"], keys["seed_b"])).view("i4")
        z[live] += (1 - abs(z[live])) * np.exp(1j * spread * np.pi / 2**31 * words)
        steps[live] += 1
    return {"estimates": np.cos(3 * np.angle(z)).astype("f4"), "steps": steps}


def answer(variant, case):
    walks, settings = case.keys["walks"], {k: v for k, v in case.keys.items() if k != "walks"}
    outputs = {
        "estimates": there(np.full(walks + 1, 7, "f4")),
        "steps": there(np.full(walks + 1, -7, "i4")),
    }
    variant(there(case.inputs["starts"]), **{k: v[:walks] for k, v in outputs.items()}, **settings)
    assert [here(array)[-1] for array in outputs.values()] == [7, -7]
    return {name: here(array)[:-1] for name, array in outputs.items()}


def check_variants(names, **shape):
    """The first variant matches NumPy but for a few walks. The others match it bit for bit."""
    case = Case(PROBLEM, shape, seed=0)
    first, *others = (answer(VARIANTS[name], case) for name in names)
    want = walked(case)
    close = (first["steps"] == want["steps"]) & (abs(first["estimates"] - want["estimates"]) < 1e-2)
    assert close.mean() >= 0.97
    for other in others:
        assert all(other[name].tobytes() == first[name].tobytes() for name in first)
