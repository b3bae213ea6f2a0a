"""Makes the installed wheel of vLLM, which is built for CUDA, run on this x86-64 CPU.

It compiles the few operators that a small dense model needs from vLLM's source package, and
selects the model runner that needs no Triton. `make test-vllm` runs it in its own environment.

Usage: python tools/build_vllm_cpu.py SOURCE_FOLDER BUILD_FOLDER
"""

import re
import runpy
import shutil
import sys
import sysconfig
from pathlib import Path

from torch.utils import cpp_extension

# Without the oneDNN operators, vLLM leaves its linear layers to PyTorch.
SOURCES = (
    "cpu_attn",
    "activation",
    "block_table",
    "cpu_isa",
    "input_batch",
    "layernorm",
    "pos_encoding",
    "sampling_kernels",
    "topk_topp_exact",
    "utils",
)
# vLLM's own attention is compiled only for comparison, and each head size is slow to compile.
HEAD_SIZES = [32, 64, 128]
FLAGS = ["-O3", "-march=native", "-fopenmp", "-w"]
MACROS = ("VLLM_CPU_EXTENSION", "VLLM_NUMA_DISABLED", "VLLM_STANDALONE_CPU_MRV2")

# vLLM keeps that runner for other processors, since x86-64 has a Triton, which is not on PyPI.
WITHOUT_TRITON = {
    "if cls.get_cpu_architecture() == CpuArchEnum.X86 and not HAS_TRITON:": "if False:",
    "return not HAS_TRITON and cls.get_cpu_architecture() != CpuArchEnum.X86": (
        "return not HAS_TRITON"
    ),
}


def bindings(folder: Path, sources: list[Path]) -> str:
    """vLLM's list of operators, without those whose function is in none of `sources`."""
    defined = set(re.findall(r"(\w+)\(", "".join(path.read_text() for path in sources)))

    def keep(statement: re.Match[str]) -> str:
        function = re.search(r"&(?:\w+::)?(\w+)\);$", statement[0])
        return statement[0] if function is None or function[1] in defined else ""

    text = (folder / "torch_bindings.cpp").read_text()
    return re.sub(r"ops\.(?:def|impl)\(.*?\);$", keep, text, flags=re.DOTALL | re.MULTILINE)


def attention_dispatch(folder: Path) -> str:
    generator = runpy.run_path(str(folder / "generate_cpu_attn_dispatch.py"))
    generator["HEAD_DIMS_32"][:] = HEAD_SIZES
    generator["HEAD_DIMS_16"].clear()
    return str(generator["generate_header_file"]())


def write_if_changed(path: Path, text: str) -> None:
    if not path.exists() or path.read_text() != text:
        path.write_text(text)


def compile_operators(source: Path, build: Path) -> Path:
    folder = source / "csrc" / "cpu"
    sources = [folder / f"{name}.cpp" for name in SOURCES]
    build.mkdir(parents=True, exist_ok=True)
    write_if_changed(build / "cpu_attn_dispatch_generated.h", attention_dispatch(folder))
    write_if_changed(build / "bindings.cpp", bindings(folder, sources))
    cpp_extension.load(
        "_C",
        [str(path) for path in (*sources, build / "bindings.cpp")],
        extra_cflags=[*FLAGS, *(f"-D{macro}" for macro in MACROS)],
        extra_include_paths=[str(path) for path in (build, folder, folder.parent)],
        build_directory=str(build),
        verbose=True,
    )
    return build / "_C.so"


def main() -> None:
    source, build = (Path(argument).resolve() for argument in sys.argv[1:])
    package = Path(sysconfig.get_path("platlib")) / "vllm"
    library = compile_operators(source, build)
    # vLLM imports one of these names, by the CPU's instruction set.
    for name in ("_C", "_C_AVX512", "_C_AVX2"):
        shutil.copy(library, package / f"{name}.so")

    platform = (source / "vllm" / "platforms" / "cpu.py").read_text()
    for old, new in WITHOUT_TRITON.items():
        if old not in platform:
            sys.exit(f"vllm/platforms/cpu.py no longer has the line: {old}")
        platform = platform.replace(old, new)
    (package / "platforms" / "cpu.py").write_text(platform)


if __name__ == "__main__":
    main()
