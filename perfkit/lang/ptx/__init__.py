"""PTX primitives, in a file for each topic. Kernels call them as `ptx.dp4a(a, b, c)`.

Most are one instruction, and have its name. The Python body under each is its emulation on the CPU,
which only the simulator runs.
"""

from perfkit.lang.ptx.arithmetic import *
from perfkit.lang.ptx.barriers import *
from perfkit.lang.ptx.control import *
from perfkit.lang.ptx.elements import *
from perfkit.lang.ptx.global_memory import *
from perfkit.lang.ptx.mma import *
from perfkit.lang.ptx.packed import *
from perfkit.lang.ptx.rng import *
from perfkit.lang.ptx.shared_memory import *
from perfkit.lang.ptx.system_scope import *
from perfkit.lang.ptx.tma import *
from perfkit.lang.ptx.warp import *
from perfkit.lang.ptx.wgmma import *
