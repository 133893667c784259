"""`tune`: screens a variant's configurations roughly, and then gates and times the best afresh."""
