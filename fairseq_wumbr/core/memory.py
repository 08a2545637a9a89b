"""Recognises a lack of memory, which Python, the system and torch each report in their own way."""

import errno

# torch raises a RuntimeError, for a GPU, for the CPU, from C++ and for a file that it maps.
_TORCH_PHRASES = ("out of memory", "can't allocate memory", "bad_alloc", "Cannot allocate memory")


def is_out_of_memory(error: BaseException) -> bool:
    if isinstance(error, ImportError):  # a library as large as torch, under `ulimit -v`
        return "failed to map segment" in str(error)
    if isinstance(error, OSError):
        return error.errno == errno.ENOMEM
    if isinstance(error, RuntimeError):
        return any(phrase in str(error) for phrase in _TORCH_PHRASES)
    return isinstance(error, MemoryError)
