"""Prints a CUDA kernel's registers, spills and main-loop instructions, with no GPU.

    python tools/kernel_counts.py forward query_gradients --sm 80 --option key_mask
    python tools/kernel_counts.py decode --option paged --cache float8_e4m3fn

It compiles the kernel with NVRTC and disassembles it with nvdisasm, which is on PyPI as
nvidia-cuda-nvdisasm. The counts are those of one warp on a full tile: the shortest way round the
main loop that copies a tile and multiplies one. They guide the work, and are not speeds.
"""

import argparse
import heapq
import re
import subprocess
import tempfile
from collections import Counter
from dataclasses import dataclass

from rapt import _native

KERNELS = ["forward", "query_gradients", "key_gradients", "decode", "decode_wide"]

# Every other instruction counts as an integer one.
KINDS = {
    "HMMA": r"HMMA",
    "ldmatrix": r"LDSM",
    "float": r"F|H|MUFU|I2F",
    "memory": r"U?LD|ST",
    "control": r"BRA|BAR|BS|DEPBAR|VOTE|WARPSYNC|NOP|SHFL",
}

LABEL = re.compile(r"(\.L_\w+):")
INSTRUCTION = re.compile(r"/\*[0-9a-f]{4,}\*/\s+(@!?U?P\w+\s+)?([A-Z0-9_]+)\S*\s*(.*?)\s*;")


@dataclass(frozen=True)
class Instruction:
    operation: str
    target: str | None  # The label that it may jump to.
    falls_through: bool


@dataclass(frozen=True)
class Counts:
    registers: int
    spilled_bytes: int
    loop: Counter[str]  # By operation.

    @property
    def for_each_hmma(self) -> float:
        return self.loop.total() / self.loop["HMMA"]

    def by_kind(self) -> Counter[str]:
        kinds: Counter[str] = Counter()
        for operation, count in self.loop.items():
            matches = (kind for kind, pattern in KINDS.items() if re.match(pattern, operation))
            kinds[next(matches, "integer")] += count
        return kinds


def parse(listing: str) -> tuple[list[Instruction], dict[str, int]]:
    """The instructions, and the number of the one at each label."""
    code: list[Instruction] = []
    labels: dict[str, int] = {}
    for line in listing.splitlines():
        if label := LABEL.match(line):
            labels[label[1]] = len(code)
        elif found := INSTRUCTION.search(line):
            guard, operation, operands = found.groups()
            jump = re.search(r"\.L_\w+", operands) if operation == "BRA" else None
            # A branch may also have its condition among its operands.
            is_certain = guard is None and (jump is None or "," not in operands)
            leaves = operation in ("BRA", "EXIT", "RET")
            code.append(Instruction(operation, jump and jump[0], not (leaves and is_certain)))
    return code, labels


def shortest_cycle(code: list[Instruction], labels: dict[str, int], start: int) -> list[int]:
    """The instructions from `start` back to it, or none if there is no way back."""
    before: dict[int, int] = {}
    queue = [(0, start + 1, start)]
    while queue and start not in before:
        length, at, previous = heapq.heappop(queue)
        if at in before or at >= len(code):
            continue
        before[at] = previous
        if code[at].falls_through:
            heapq.heappush(queue, (length + 1, at + 1, at))
        if target := code[at].target:
            heapq.heappush(queue, (length + 1, labels[target], at))
    cycle = [start] if start in before else []
    while cycle and before[cycle[-1]] != start:
        cycle.append(before[cycle[-1]])
    return cycle[::-1]


def full_tile(listing: str) -> Counter[str]:
    code, labels = parse(listing)
    copies = (n for n, each in enumerate(code) if each.operation == "LDGSTS")
    cycles = (Counter(code[n].operation for n in shortest_cycle(code, labels, at)) for at in copies)
    return min((cycle for cycle in cycles if cycle["HMMA"]), key=Counter.total)


def resources_in(log: str) -> dict[str, int]:
    """What ptxas says in NVRTC's log. A stack frame is no spill: long sums are parked there."""
    registers = re.search(r"Used (\d+) registers", log)
    spills = re.findall(r"(\d+) bytes spill stores", log)
    if registers is None or not spills:
        raise ValueError(f"the compiler's log counts no registers or spills: {log!r}")
    return {"registers": int(registers[1]), "spilled_bytes": sum(map(int, spills))}


def disassemble(cubin: bytes, nvdisasm: str) -> str:
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(cubin)
        file.flush()
        return subprocess.check_output([nvdisasm, "--print-code", file.name], text=True)


def count(kernel: _native.CudaKernel, nvdisasm: str) -> Counts:
    cubin, log = kernel.compile()
    return Counts(**resources_in(log), loop=full_tile(disassemble(cubin, nvdisasm)))


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("kernels", nargs="*", default=KERNELS, help=", ".join(KERNELS))
    parser.add_argument("--sm", type=int, default=90, help="the architecture (90)")
    parser.add_argument("--dtype", default="bfloat16", help="the type of q (bfloat16)")
    parser.add_argument("--cache", help="the type of k and v (that of q)")
    parser.add_argument("--head", type=int, default=128, help="the head size (128)")
    parser.add_argument("--value-head", type=int, help="that of values, if it differs")
    parser.add_argument(
        "--option",
        action="append",
        default=[],
        help="paged, key_mask, blocks, softcap, alibi, bias or dropout; may be repeated",
    )
    parser.add_argument("--operations", action="store_true", help="also count each operation")
    parser.add_argument("--nvdisasm", default="nvdisasm", help="the path of that program")
    asked = parser.parse_args()

    kinds = [*KINDS, "integer"]
    headings = ["shape", "registers", "spilled", "shared", "loop", *kinds, "loop/HMMA"]
    print(f"{'kernel':16}" + "".join(f"{heading:>10}" for heading in headings))
    for name in asked.kernels:
        types = asked.dtype, asked.cache or asked.dtype
        sizes = asked.head, asked.value_head or asked.head
        try:
            kernel = _native.CudaKernel(asked.sm, name, *types, *sizes, asked.option)
            counts = count(kernel, asked.nvdisasm)
        except (ValueError, OSError) as error:
            parser.error(str(error))
        cells = [
            "x".join(map(str, kernel.shape)),
            *(counts.registers, counts.spilled_bytes, kernel.shared_bytes),
            counts.loop.total(),
            *(counts.by_kind()[kind] for kind in kinds),
            f"{counts.for_each_hmma:.2f}",
        ]
        print(f"{name:16}" + "".join(f"{cell:>10}" for cell in cells))
        if asked.operations:
            print("  " + ", ".join(f"{what} {n}" for what, n in counts.loop.most_common()))


if __name__ == "__main__":
    main()
