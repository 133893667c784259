"""A project's notebooks, recordings and reports: the Study, replay, staleness and the index."""
