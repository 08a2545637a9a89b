from typing import Protocol

from numpy import ndarray

class Rules:
    def __init__(
        self,
        vocabulary: int,
        pad: int,
        unk: int,
        eos: int,
        temperature: float,
        unk_penalty: float,
        may_end: bool,
        must_end: bool,
        top_k: int,
        top_p: float,
        epsilon: float,
        log_shares: list[float],
        /,
    ) -> None: ...

class _Kernel(Protocol):
    def __call__(self, *arguments: ndarray | Rules | float | None) -> None: ...

class _Kernels(Protocol):
    BLOCK_ROWS: int
    SPAN: int
    LANES: int
    PANEL: int
    make_strips: _Kernel
    linear: _Kernel
    linear_int8: _Kernel
    round_weights: _Kernel
    finish_bfloat16: _Kernel
    norm: _Kernel
    gelu: _Kernel
    attend_to_prefix: _Kernel
    arrange_source: _Kernel
    attend_to_source: _Kernel
    draw: _Kernel
    extend: _Kernel
    def source_size(self, lengths: ndarray, heads: int, width: int, /) -> int: ...

portable: _Kernels
SUPPORTED: list[_Kernels]
