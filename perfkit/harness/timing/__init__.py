"""Times the variants that passed the gate, in shuffled rounds of checked samples."""
