"""Measuring: the gate in `check/`, the rounds in `timing/`, and the sweep that joins the two."""
