"""The Run, its file format and its frame. Nothing here needs CUDA."""
