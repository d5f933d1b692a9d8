"""The files of a run folder."""

CONFIG = "config.toml"
MODEL = "model.safetensors"
METRICS = "metrics.json"  # written last: a run that has it is finished
LOG = "log.jsonl"
STATE = "state.json"
BEFORE = "before.safetensors"
AFTER = "after.safetensors"
CHECKPOINTS = "checkpoints"
LOCK = ".lock"

METRICS_VERSION = 1  # covers LOG too
STATE_VERSION = 2
SNAPSHOT_VERSION = 1  # of BEFORE and AFTER
