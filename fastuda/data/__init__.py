"""Folders and lists become an index of samples; images are decoded once into a cache."""
