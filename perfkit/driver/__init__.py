"""A thin layer over the CUDA driver, which knows no kernel.

It has contexts, memory, streams, graphs, views of other libraries' arrays, and NVML. Importing it
loads no CUDA package: the first call into the driver does.
"""

from perfkit.driver.api import *
from perfkit.driver.contexts import *
from perfkit.driver.foreign_arrays import *
from perfkit.driver.graphs import *
from perfkit.driver.launches import *
from perfkit.driver.memory import *
from perfkit.driver.streams import *
from perfkit.driver.tensor_maps import *
from perfkit.driver.views import *
