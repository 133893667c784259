"""Other libraries as variants. A library is imported only when its variant runs."""
