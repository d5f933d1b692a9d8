"""The machine and the plumbing: devices, libraries, threads, the console and atomic files."""
