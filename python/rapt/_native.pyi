from collections.abc import Callable, Sequence
from typing import Any, overload

import numpy as np
from numpy.typing import NDArray

version: str
compiler: str

class Array:
    @property
    def dtype(self) -> str: ...
    def to_dlpack(self) -> Any: ...
    def to_numpy(self) -> NDArray[Any]: ...

def from_array(name: str, array: object, /) -> Array: ...
def from_capsule(name: str, array: object, capsule: object, /) -> Array: ...
def from_bfloat16_bits(name: str, bits: object, /) -> Array: ...
def as_float8(bits: Array, /) -> Array: ...
def is_exchange_api(capsule: object, /) -> bool: ...
def is_writable(array: object, /) -> bool: ...
def allocate_on_gpu(
    shape: Sequence[int], dtype: str, gpu: int, has_other_streams: bool, /
) -> Array: ...
def upload(name: str, array: Array, gpu: int, /) -> Array: ...

class Queue:
    def __init__(
        self, stream: int, workspace: Callable[[int], Array] | None, waits: bool, /
    ) -> None: ...

class Lender:
    def __init__(self, kind: object, /) -> None: ...
    def view(self, name: str, array: object, /) -> Array: ...

class TensorLender(Lender):
    def __init__(
        self,
        kind: object,
        plain_type: type,
        exporter: object,
        vet: Callable[[str, Any, Any], None],
        /,
    ) -> None: ...

class Function:
    def __init__(self, text: str, tables: list[Array], /) -> None: ...

def evaluate(
    function: Function, scores: Array | None, indices: list[Array], out: Array, /
) -> None: ...

class Threads:
    def __init__(self, torch_threads: int, /) -> None: ...
    @property
    def count(self) -> int: ...
    @property
    def usable_cpus(self) -> int: ...
    @property
    def source(self) -> str: ...
    @property
    def borrowed(self) -> bool: ...

def borrow_threads(library: bytes, /) -> None: ...
def set_num_threads(count: int | None, /) -> None: ...

class BlockMask:
    @staticmethod
    def build(function: Function, sizes: Sequence[int], /) -> BlockMask: ...
    @staticmethod
    def load(data: Array, /) -> BlockMask: ...
    @staticmethod
    def view(data: Array, /) -> BlockMask: ...
    @property
    def sizes(self) -> tuple[int, int, int, int]: ...
    @property
    def bytes(self) -> Array: ...
    @property
    def text(self) -> str: ...
    @property
    def tables(self) -> list[Array]: ...
    def on_device(self, copy: Array, /) -> BlockMask: ...
    def blocks(self, queries: int, keys: int, /) -> NDArray[np.int8]: ...
    def picture(self, sequence: int, head: int, cells: int, /) -> str: ...

class Options:
    def __init__(self, heads_first: bool, causal: bool, /) -> None: ...
    def set_offsets(self, queries: Array, keys: Array, /) -> None: ...
    def set_cache(
        self,
        lengths: Array,
        page_table: Array | None,
        cu_seqlens_q: Array | None,
        k_scale: float | Array | None,
        v_scale: float | Array | None,
        new_token_mask: Array | None,
        /,
    ) -> None: ...
    def set_first_key(self, j: int, /) -> None: ...
    def set_window(self, sides: tuple[int | None, int | None], /) -> None: ...
    def set_q_start(self, start: int, /) -> None: ...
    def set_q_starts(self, starts: Array, /) -> None: ...
    def set_key_mask(self, key_mask: Array, /) -> None: ...
    def set_mask(self, mask: Array, /) -> None: ...
    def set_mask_function(self, function: Function, /) -> None: ...
    def set_block_mask(self, mask: BlockMask, /) -> None: ...
    def set_score_function(self, function: Function, /) -> None: ...
    def add_bias(self, bias: Array, /) -> None: ...
    def set_dropout(self, chance: float, seed: int, /) -> None: ...
    def set_unread_dropout(self, chance: float, seed: Array, /) -> None: ...
    def set_queue(self, queue: Queue, /) -> None: ...
    def set_scale(self, scale: float, /) -> None: ...
    def set_softcap(self, softcap: float, /) -> None: ...
    def set_alibi(self, slopes: Array, /) -> None: ...
    def set_sinks(self, sinks: Array, /) -> None: ...

class Problem:
    @overload
    def __init__(
        self, lender: Lender, q: object, k: object, v: object, options: Options, will_run: bool, /
    ) -> None: ...
    @overload
    def __init__(
        self, q: Array, k: Array, v: Array, options: Options, will_run: bool, /
    ) -> None: ...
    @property
    def block_mask(self) -> BlockMask | None: ...
    @property
    def may_see_keys(self) -> bool: ...
    @property
    def out_shape(self) -> tuple[int, ...]: ...
    @property
    def lse_shape(self) -> tuple[int, ...]: ...
    @property
    def statistics_shape(self) -> tuple[int, ...]: ...
    @property
    def bias_gradient_types(self) -> list[str]: ...
    @property
    def query_type(self) -> str: ...
    @property
    def sum_type(self) -> str: ...
    def explain(
        self, backend: str | None, scoped: str | None, /
    ) -> tuple[str, str, dict[str, str]]: ...
    def forward(
        self,
        out: Array,
        lse: Array | None,
        statistics: Array | None,
        backend: str | None,
        scoped: str | None,
        threads: Threads,
        /,
    ) -> str: ...
    def attend(
        self,
        lender: Lender,
        q: object,
        out: Array | None,
        return_lse: bool,
        backend: str | None,
        scoped: str | None,
        threads: Threads,
        /,
    ) -> tuple[Any, Any]: ...
    def backward(
        self,
        out: Array,
        statistics: Array,
        grad_out: Array,
        grad_lse: Array | None,
        grad_q: Array | None,
        grad_k: Array | None,
        grad_v: Array | None,
        grad_biases: list[Array | None],
        grad_sinks: Array | None,
        grad_tables: list[Array | None],
        backend: str,
        threads: Threads,
        /,
        deterministic: bool = False,
    ) -> None: ...

def write_cache(
    k_cache: Array,
    v_cache: Array,
    k: Array,
    v: Array,
    slots: Array,
    heads_first: bool,
    k_scale: float | Array | None,
    v_scale: float | Array | None,
    threads: Threads,
    queue: Queue | None,
    /,
) -> None: ...
def merge(
    outputs: list[Array],
    weights: list[Array],
    out: Array,
    lse: Array,
    statistics: Array | None,
    heads_first: bool,
    scoped: str | None,
    threads: Threads,
    queue: Queue | None,
    /,
) -> None: ...
def check() -> None: ...
def set_nvrtc_folders(folders: list[bytes], /) -> None: ...
def cuda_report() -> tuple[
    tuple[str, str] | None,
    tuple[str, str] | None,
    list[tuple[int, str, int, int, int, int, str | None]],
    str | None,
    str | None,
]: ...

class CudaKernel:
    """A tensor-core kernel as a call would launch it. It needs no GPU and no driver."""

    def __init__(
        self,
        architecture: int,
        kernel: str,
        q_dtype: str,
        cache_dtype: str,
        key_size: int,
        value_size: int,
        options: Sequence[str],
        /,
    ) -> None:
        """The options are paged, key_mask, blocks, softcap, alibi, bias and dropout."""

    def compile(self) -> tuple[bytes, str]:
        """NVRTC's cubin and log. `rapt._cuda.prepare` comes first, so that NVRTC is found."""

    def precompile(self) -> str:
        """Compiles it into the disk cache, where a call will find it, and returns the log."""

    @property
    def shape(self) -> tuple[int, int, int]:
        """Warps, strips and tile."""

    @property
    def legal_shapes(self) -> list[tuple[int, int, int]]: ...
    @property
    def shared_bytes(self) -> int: ...
    @property
    def source(self) -> str: ...

def use_tiling_table(rows: str, /) -> None:
    """Replaces src/cuda/plan/tiling_table.txt, for this process."""

def backends() -> list[str]: ...
def backend_reports() -> list[tuple[str, str | None, dict[str, str | None]]]: ...
def check_scoped_backend(name: str, /) -> None: ...
def multiplies_bfloat16() -> bool: ...
def attend_plainly(
    lender: Lender,
    q: Any,
    k: Any,
    v: Any,
    heads_first: bool,
    causal: bool,
    q_start: int | None,
    scale: float | None,
    scoped: str | None,
    torch_threads: int,
    /,
) -> Any: ...
def weigh(
    lender: Lender,
    q: Any,
    k: Any,
    options: Options,
    per_key: bool,
    rows: slice | Sequence[int] | None,
    heads: slice | Sequence[int] | None,
    out: Array | None,
    argument: str | None,
    scoped: str | None,
    threads: Threads,
    /,
) -> Any: ...
def cpu_features() -> list[str]: ...
def measure_bandwidth(threads: Threads, /) -> float: ...
def measure_peak(threads: Threads, is_bfloat16: bool, /) -> float: ...
