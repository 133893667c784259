"""Turns a kernel's symbol into a name that a person can read."""

import ctypes
import re

MAX_LETTERS = 60
# In a long list of template arguments, a name like these says what the kernel computes.
OPERATION = re.compile(r"\w+(?:Functor\w*|Ops?|_kernel_cuda|_kernel_impl|_kernel|_functor)\b")
PLUMBING = re.compile(r"gpu_kernel|[AB]?(Unary|Binary)Functor$|ReduceOp$|func_wrapper")


def readable(symbol: str) -> str:
    """The name without its namespaces and parameters, and with its template arguments if short."""
    text = re.sub(r"\[abi:[^\]]*\]|\(anonymous namespace\)::|^void ", "", demangled(symbol))
    name, arguments = re.findall(r"([^<(]*)(.*)", text)[0]
    name = name.rpartition(":")[2].rpartition(" ")[2]
    template = re.sub(r"\w+::", "", _leading_template(arguments))
    if len(name + template) <= MAX_LETTERS:
        return name + template
    operations = [each for each in OPERATION.findall(template) if not PLUMBING.match(each)]
    return f"{name}<{operations[0] if operations else template[1:40] + '…'}>" if template else name


def stable(symbol: str) -> str:
    """What stays the same in another process. Numba adds a serial number and its options."""
    start, *rest = re.split(r"B\d+v\d+B", symbol)
    return f"{start}*" if rest and symbol.startswith("_ZN") else symbol


def demangled(symbol: str) -> str:
    """A symbol that is not C++'s stays as it is."""
    if not symbol.startswith("_Z"):
        return symbol
    demangle = ctypes.CDLL("libstdc++.so.6")["__cxa_demangle"]
    demangle.restype = ctypes.c_char_p
    return (demangle(symbol.encode(), None, None, None) or symbol.encode()).decode()


def _leading_template(text: str) -> str:
    depth = 0
    for at, letter in enumerate(text):
        depth += (letter == "<") - (letter == ">")
        if depth == 0:
            return text[: at + 1] if at else ""
    return ""
