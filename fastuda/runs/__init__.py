"""The run folder: its files and their versions, its lock, and the rule for the same run."""
