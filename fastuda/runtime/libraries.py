"""The optional libraries, and how to get them."""

from importlib.util import find_spec

from fastuda.runtime.errors import FastudaError

# Back end: (module, package to install).
OPTIONAL = {
    "dali": ("nvidia.dali", "nvidia-dali-cuda130"),
    "faiss": ("faiss", "faiss-gpu"),
    "triton": ("triton", "triton"),
    "tensorboard": ("tensorboard", "tensorboard"),
    "wandb": ("wandb", "wandb"),
    "mlflow": ("mlflow", "mlflow"),
    "onnx": ("onnxscript", "onnx onnxscript"),
    "pyarrow": ("pyarrow", "pyarrow"),
    "braceexpand": ("braceexpand", "braceexpand"),
}


def installed(backend: str) -> bool:
    try:
        return find_spec(OPTIONAL[backend][0]) is not None
    except ModuleNotFoundError:  # the parent package is missing
        return False


def install_command(backend: str) -> str:
    return f"pip install {OPTIONAL[backend][1]}"


def require(backend: str) -> None:
    if backend in OPTIONAL and not installed(backend):
        raise FastudaError(f"{backend} is not installed. Install it with: {install_command(backend)}")
