"""The engine, which runs stages on one or several processes: the only part that knows Accelerate."""
