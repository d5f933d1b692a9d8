"""Methods x tasks x seeds: planning the runs, running them, and the table of results."""
