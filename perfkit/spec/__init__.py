"""What a user declares: problems, variants, tolerances and options. Nothing here needs CUDA."""

from perfkit.dtypes import Unit
from perfkit.spec.adapter import Adapter, Weight, named_results
from perfkit.spec.options import Explain, Options
from perfkit.spec.problem import Output, Problem
from perfkit.spec.shapes import checked_shapes, with_defaults
from perfkit.spec.terms import *
from perfkit.spec.tolerance import Tolerance, as_tolerance
from perfkit.spec.variant import Scratch, Variant, Variants, checked_variants, grid
