"""What several operations share: checks, chunked access, reductions, and the ladder."""
