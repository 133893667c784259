"""Each case is a small project. `@@` in its files stands for 2 before an edit, and for 3 after."""

import importlib
import sys
import tempfile
import threading
from pathlib import Path

import pytest

import perfkit as pk
from perfkit.fingerprint import fingerprint, trace

JIT = "from numba import cuda, njit\n"
LAUNCH = "\ndef k(x): g[1, 1](x)"
EDITS = {
    "constant": "N = @@\ndef k(x): return x * N",
    "helper": "def f(x): return x * @@\ndef k(x): return f(x)",
    "closure": "def make(n):\n return lambda x: x * n\nk = make(@@)",
    "default": "N = @@\ndef k(x, n=N): return x * n",
    "partial": "import functools\nk = functools.partial(lambda x, n: x * n, n=@@)",
    "second lambda of a line": "j, k = lambda x: x + 1, lambda x: x + @@",
    "text with spaces": "CODE = 'y = x * @@;'\ndef k(x): return CODE",
    "private table": "_TILES = {'rows': @@}\ndef k(x): return x * _TILES['rows']",
    "private registry": (
        "_ALL = {}\ndef register(f): _ALL['f'] = f\n@register\ndef f(x): return x * @@\n"
        "def k(x): return _ALL['f'](x)"
    ),
    "attribute of a function": "def k(x): return x * k.n\nk.n = @@",
    "bind": "def k(x): pass\nk.bind = lambda x: @@",
    "array": "import numpy as np\nW = np.full(4, @@)\ndef k(x): return x * W",
    "array of objects": "import numpy as np\nW = np.array([@@, 'a'], object)\ndef k(x): W",
    "set of functions": "F = {lambda: @@, abs}\ndef k(x): return F",
    "deque": "import collections\nQ = collections.deque([@@])\ndef k(x): return Q[0]",
    "Fraction": "import fractions\nF = fractions.Fraction(1, @@)\ndef k(x): return x * F",
    "pattern": "import re\nP = re.compile('a{@@}')\ndef k(x): return P",
    "itemgetter": "import operator\nG = operator.itemgetter(@@)\ndef k(x): return G(x)",
    "bound method of a dict": "get = {'n': @@}.get\ndef k(x): return get('n')",
    "generator's seed": "import numpy as np\nR = np.random.default_rng(@@)\ndef k(x): R.random()",
    "frame": "import pandas as pd\nT = pd.DataFrame({'n': [@@]})\ndef k(x): return T",
    "choice of ufunc": "import numpy as np\nF = {2: np.exp, 3: np.tanh}[@@]\ndef k(x): F(x)",
    "choice of module": "import math, cmath\nM = {2: math, 3: cmath}[@@]\ndef k(x): M.exp(x)",
    "library's function of the same name": (
        "import shutil, copy\nf = {2: shutil.copy, 3: copy.copy}[@@]\ndef k(x): f(x)"
    ),
    "library's class of the same name": (
        "import queue, asyncio\nQ = {2: queue.Queue, 3: asyncio.Queue}[@@]\ndef k(x): Q()"
    ),
    "NumPy function": "import numpy as np\nF = {2: np.sum, 3: np.mean}[@@]\ndef k(x): F(x)",
    "list for a tuple": "AT = {2: [0, 1], 3: (0, 1)}[@@]\ndef k(x): return x[AT]",
    "set that its functions use": "F = {lambda: (F, @@), lambda: (F, 0)}\ndef k(x): return F",
    "private table that is named like another module's cache": {
        "m.py": "import helper\n_TILES = {1: @@}\ndef k(x): return helper.f(_TILES[x])",
        "helper.py": "_TILES = {}\ndef f(x): return _TILES.setdefault(x, x)",
    },
    "namespace": "import types\nC = types.SimpleNamespace(n=@@)\ndef k(x): return x * C.n",
    "slots": (
        "import dataclasses\n@dataclasses.dataclass(slots=True)\nclass C: n: int\n"
        "c = C(@@)\ndef k(x): return x * c.n"
    ),
    "dataclass default": (
        "import dataclasses\n@dataclasses.dataclass(slots=True)\nclass C: n: int = @@\n"
        "def k(x): return x * C().n"
    ),
    "NamedTuple method": (
        "import typing\nclass T(typing.NamedTuple):\n n: int\n def f(self): return @@\n"
        "t = T(1)\ndef k(x): return t.f()"
    ),
    "enumeration": "import enum\nclass E(enum.Enum): A = @@\ndef k(x): return E.A.value",
    "private class constant": "class K:\n _N = @@\n def __call__(s, x): return x * s._N\nk = K()",
    "base class": "class A: N = @@\nclass K(A):\n def __call__(s, x): return s.N\nk = K()",
    "property": "class C:\n @property\n def n(s): return @@\nc = C()\ndef k(x): return c.n",
    "static method": "class C:\n @staticmethod\n def f(): return @@\ndef k(x): return C.f()",
    "own decorator": (
        "import functools\ndef times(n):\n def wrap(f):\n  @functools.wraps(f)\n"
        "  def g(x): return n * f(x)\n  return g\n return wrap\nN = @@\n@times(N)\ndef k(x): x"
    ),
    "library's decorator": (
        "import numpy as np\nMODE = {2: 'raise', 3: 'ignore'}[@@]\n"
        "@np.errstate(all=MODE)\ndef k(x): return x"
    ),
    "singledispatch": (
        "import functools\n@functools.singledispatch\ndef f(x): pass\n"
        "@f.register\ndef _(x: int): return @@\ndef k(x): return f(x)"
    ),
    "vectorize": "import numpy as np\nf = np.vectorize(lambda x: x - @@)\ndef k(x): return f(x)",
    "built by exec": "exec('def k(x): return x * @@')",
    "module built by exec": (
        "import types\nM = types.ModuleType('M')\nexec('N = @@', vars(M))\ndef k(x): return M.N"
    ),
    "Numba type": "import numba\nT = {2: numba.float32, 3: numba.float64}[@@]\ndef k(x): T(x)",
    "njit": JIT + "@njit\ndef f(x): return x * @@\ndef k(x): return f(x)",
    "njit option": JIT + "f = njit(lambda x: x, fastmath=@@ > 2)\ndef k(x): return f(x)",
    "njit signature": JIT + "f = njit('f%d(f4)' % 2**@@)(lambda x: x)\ndef k(x): return f(x)",
    "Numba's vectorize": "import numba\n@numba.vectorize\ndef f(x): return x * @@\ndef k(x): f(x)",
    "overload": (
        "from numba.extending import overload\ndef f(x): pass\n"
        "@overload(f)\ndef impl(x): return lambda x: x * @@\ndef k(x): return f(x)"
    ),
    "launch bounds": JIT + "T = 128 * @@\n@cuda.jit(launch_bounds=T)\ndef g(x): pass" + LAUNCH,
    "opt=False": JIT + "def f(x): pass\ng = cuda.jit(f, opt=@@ > 2)" + LAUNCH,
    "CUSource": (
        JIT + "f = cuda.declare_device('f', 'float32(float32)', link=cuda.CUSource('x*@@'))\n"
        "@cuda.jit\ndef g(x): x[0] = f(x[0])" + LAUNCH
    ),
    "linked file": {
        "m.py": JIT + "@cuda.jit(link=['k.cu'])\ndef g(x): pass" + LAUNCH,
        "k.cu": "x * @@",
    },
    "cached loader": {
        "m.py": (
            "import functools, pathlib\nP = pathlib.Path('k.cu')\n@functools.cache\n"
            "def load(): return P.read_text()\ndef k(x): return load()"
        ),
        "k.cu": "x * @@",
    },
    "file beside the module": {
        "m.py": "from pkg import k",
        "pkg/__init__.py": (
            "import pathlib\ndef k(x): (pathlib.Path(__file__).parent / 'src' / 'k.cu').read_text()"
        ),
        "pkg/src/k.cu": "x * @@",
    },
    "header of a header": {
        "m.py": "def k(x): return open('k.cu').read()",
        "k.cu": '#include <cuda_fp16.h>\n#include "inc/a.cuh"',
        "inc/a.cuh": '#include "b.cuh"',
        "inc/b.cuh": "#define N @@",
    },
    "header of inline source": {
        "m.py": "CODE = '#include \"a.cuh\"\\nint x;'\ndef k(x): return CODE",
        "a.cuh": "#define N @@",
    },
    "settings file": {
        "m.py": "import json\ndef k(x): return json.load(open('tile.json'))",
        "tile.json": "[@@]",
    },
    "import inside the function": {
        "m.py": "def k(x):\n from helper import f\n return f(x)",
        "helper.py": "from other import N\ndef f(x): return x * N",
        "other.py": "N = @@",
    },
    "relative import inside": {
        "m.py": "from pkg import k",
        "pkg/__init__.py": "def k(x):\n from . import sub\n return sub.N",
        "pkg/sub.py": "N = @@",
    },
    "reassigned constant": {
        "m.py": "import helper\nhelper.N = @@\ndef k(x):\n from helper import N\n return N",
        "helper.py": "N = 1",
    },
    "package's constant": {
        "m.py": "import pkg.sub\ndef k(x): return x * pkg.sub.N",
        "pkg/__init__.py": "",
        "pkg/sub.py": "N = @@",
    },
    "getattr on a module": {
        "m.py": "import helper\ndef k(x, name='N'): return getattr(helper, name)",
        "helper.py": "N = @@",
    },
    "folder that is named like site-packages": {
        "m.py": "import sys\nsys.path.insert(0, 'my-packages')\nfrom helper import k",
        "my-packages/helper.py": "def k(x): return x * @@",
    },
    "package installed from a folder": {
        "m.py": "import sys\nsys.path.insert(0, 'site-packages')\nfrom helper import k",
        "site-packages/helper.py": "def k(x): return x * @@",
        "site-packages/h-1.dist-info/direct_url.json": '{"dir_info": {}}',
        "site-packages/h-1.dist-info/INSTALLER": "pip",
        "site-packages/h-1.dist-info/RECORD": "helper.py,,",
    },
}
TORCH_EDITS = {
    "tensor": "import torch\nW = torch.full([4], @@).bfloat16()\ndef k(x): return x * W",
    "dtype": "import torch\nT = {2: torch.half, 3: torch.float}[@@]\ndef k(x): return x.to(T)",
    "module": "import torch\nm = torch.nn.LeakyReLU(0.@@)\ndef k(x): return m(x)",
    "weights": "import torch\ntorch.manual_seed(@@)\nm = torch.nn.Linear(2, 2)\ndef k(x): m(x)",
    "no_grad": "import torch\n@torch.no_grad()\ndef k(x): return x * @@",
}
COSMETIC = {
    "comment": "def k(x): return x  # @@",
    "docstring": "def k(x):\n '''@@'''\n return x",
    "layout": "def k(x): return (@@NEWLINES x)",
    "message": "def k(x):\n if not x: raise ValueError(f'bad @@: {x}')\n assert x, 'no @@'",
    "unused constant": "UNUSED = @@\ndef k(x): return x",
    "other lambda of the line": "k, j = lambda x: x + 1, lambda x: x + @@",
    "cache": "_cache = {1: @@}\ndef k(x): return _cache.setdefault(x, x)",
    "lazy global": "_made = @@\ndef k(x):\n global _made\n _made = x",
    "log file": {"m.py": "def k(x): open('log.txt', 'a').write('x')", "log.txt": "@@"},
    "unused part of a module": {
        "m.py": "import helper\ndef k(x): return helper.N",
        "helper.py": "N = 1\nM = @@",
    },
    "installed library": {
        "m.py": "import sys\nsys.path.insert(0, 'site-packages')\nfrom helper import k",
        "site-packages/helper.py": "def k(x): return x * @@",
    },
}
OPAQUE = {
    "uses os.environ.get": "import os\ndef k(x): return os.environ.get('N')",
    "uses eval": "def k(x): return eval('x')",
    "uses globals": "def k(x): return globals()['N']",
    "import_module": "import importlib\ndef k(x): return importlib.import_module('a').f(x)",
    "subprocess": "import subprocess\ndef k(x): subprocess.run(['make'])",
    "k reads a file whose name": "def k(x): return open(f'{x}.cu').read()",
    "header gone.cuh was not": {"m.py": "def k(x): open('k.cu')", "k.cu": '#include "gone.cuh"'},
    "L is a lock": "import threading\nL = threading.Lock()\ndef k(x): return L",
    "G is a generator": "G = (n for n in [1])\ndef k(x): return next(G)",
    "made by a library": "import numpy as np\nk = np.errstate(all='raise')(lambda x: x)",
}


@pytest.fixture
def load(tmp_path, monkeypatch):
    """Writes a project into a new folder, and imports its variant `k` from there."""

    def loaded(files, value="2"):
        folder = Path(tempfile.mkdtemp(dir=tmp_path))
        for name, text in (files if isinstance(files, dict) else {"m.py": files}).items():
            text = text.replace("@@NEWLINES", "\n" * int(value)).replace("@@", value)
            (folder / name).parent.mkdir(exist_ok=True, parents=True)
            (folder / name).write_text(text)
        monkeypatch.chdir(folder)
        monkeypatch.setattr(sys, "path", [str(folder), *original_path])
        forget()
        return pk.Variant(importlib.import_module("m").k)

    def forget():
        for name in ("m", "helper", "other", "pkg", "pkg.sub"):
            sys.modules.pop(name, None)
        sys.path_importer_cache.clear()

    original_path = list(sys.path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    yield loaded
    forget()


@pytest.mark.parametrize("case", [*EDITS, *TORCH_EDITS])
def test_an_edit_changes_the_digest_and_a_new_folder_does_not(load, case):
    if case in TORCH_EDITS:
        pytest.importorskip("torch")
    files = (EDITS | TORCH_EDITS)[case]
    before, moved, after = (trace(load(files, value)) for value in "223")
    assert before.opaque == () and before.digest == moved.digest != after.digest


@pytest.mark.parametrize("case", COSMETIC)
def test_a_cosmetic_edit_changes_nothing(load, case):
    assert fingerprint(load(COSMETIC[case], "2")) == fingerprint(load(COSMETIC[case], "3"))


@pytest.mark.parametrize("words", OPAQUE)
def test_what_cannot_be_followed_is_named_and_never_equal(load, words):
    variant = load(OPAQUE[words])
    assert words in trace(variant).opaque[0] and fingerprint(variant) != fingerprint(variant)


def test_an_object_can_say_what_defines_it():
    class Handle:
        def __init__(self, version):
            self.lock = threading.Lock()
            self.version = version

        def __fingerprint__(self):
            return self.version

    assert fingerprint(Handle(1)) == fingerprint(Handle(1)) != fingerprint(Handle(2))


def test_running_a_variant_changes_nothing(load):
    variant = load(EDITS["import inside the function"])
    before = fingerprint(variant)
    assert "helper" not in sys.modules and variant(1) == 2 and fingerprint(variant) == before


def test_a_file_that_was_edited_after_its_import_does_not_speak_for_the_running_code(load):
    running = load("def k(x): return x * 2")
    fingerprint(running)
    Path("m.py").write_text("def k(x): return x + 2  ")
    lagging = fingerprint(running)
    reloaded = pk.Variant(importlib.reload(sys.modules["m"]).k)
    assert lagging != fingerprint(reloaded) == fingerprint(load("def k(x): return x + 2"))


def test_a_fingerprint_is_the_same_on_every_python(load):
    """If this fails, recordings would turn stale for no reason: raise `walk.SCHEME`."""
    cases = ["closure", "slots", "NamedTuple method", "enumeration", "njit", "launch bounds"]
    assert fingerprint([fingerprint(load(EDITS[case])) for case in cases]) == "2-c8058071e52635c9"
