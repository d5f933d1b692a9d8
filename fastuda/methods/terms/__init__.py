"""One file for each term."""
