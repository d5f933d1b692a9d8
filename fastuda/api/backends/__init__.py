"""Turns each `auto` into a back end that works on this machine."""
