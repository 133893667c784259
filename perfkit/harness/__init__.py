"""Problems, variants, the gate, timing, and the sweep that joins them."""
