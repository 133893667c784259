"""What a user declares: problems, variants, tolerances and options. Nothing here needs CUDA."""
