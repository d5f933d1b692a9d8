"""Memory banks and exact nearest-neighbour search."""
