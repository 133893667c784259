"""A run as data: its typed records, its file, its frames, and the diff of two. Nothing displays."""
