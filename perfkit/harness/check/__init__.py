"""The gate: draws inputs, runs a variant between guards, and judges what it did."""
