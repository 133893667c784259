"""A folder of notebooks, recordings and reports: running the first to make the other two."""
