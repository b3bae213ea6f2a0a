"""Prints a CUDA kernel's registers, spills and main-loop instructions, with no GPU.

    python tools/kernel_counts.py forward query_gradients --sm 80 --option key_mask
    python tools/kernel_counts.py decode --option paged --cache float8_e4m3fn
    python tools/kernel_counts.py --family sm90 forward all_gradients

It compiles the kernel with NVRTC and disassembles it with nvdisasm, which is on PyPI as
nvidia-cuda-nvdisasm. The counts are those of one warp on a full tile: the shortest way round the
main loop that copies a tile and multiplies one. In a kernel of sm90 the warp is a consumer, which
copies nothing, and its waits succeed at once. The counts guide the work, and are not speeds.

For sm90, c75 counts the assembler's remarks on wgmma, overlapped the exponentials that run beside
the warp's own products, and loop/128 the instructions for 128 columns.
"""

import argparse
import heapq
import re
import subprocess
import tempfile
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass

from on_gpu.cases import FAMILIES, SHAPE_FIELDS

from rapt import _native

# Every other instruction counts as an integer one.
KINDS = {
    "HMMA": r"HMMA",
    "HGMMA": r"HGMMA",
    "ldmatrix": r"LDSM",
    "float": r"F|H|MUFU|I2F",
    "memory": r"U?LD|ST",
    "control": r"BRA|BAR|BS|DEPBAR|VOTE|WARPSYNC|NOP|SHFL|SYNCS|WARPGROUP",
}

LABEL = re.compile(r"(\.L_\w+):")
INSTRUCTION = re.compile(r"/\*[0-9a-f]{4,}\*/\s+(@!?U?P\w+\s+)?([A-Z0-9_]+)(\S*\s*(.*?))\s*;")


@dataclass(frozen=True)
class Instruction:
    operation: str
    rest: str  # Its modifiers and operands.
    target: str | None  # The label that it may jump to.
    falls_through: bool


@dataclass(frozen=True)
class Counts:
    registers: int
    spilled_bytes: int
    c75_messages: int
    loop: Counter[str]  # By operation.
    overlapped: int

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
            guard, operation, rest, operands = found.groups()
            jump = re.search(r"\.L_\w+", operands) if operation == "BRA" else None
            # A branch may also have its condition among its operands.
            is_certain = guard is None and (jump is None or "," not in operands)
            leaves = operation in ("BRA", "EXIT", "RET")
            falls_through = not (leaves and is_certain)
            code.append(Instruction(operation, rest, jump and jump[0], falls_through))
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


def cycles_through(operation: str, listing: str) -> Iterator[list[Instruction]]:
    code, labels = parse(listing)
    for at, each in enumerate(code):
        if each.operation == operation:
            yield [code[n] for n in shortest_cycle(code, labels, at)]


def full_tile(listing: str) -> list[Instruction]:
    cycles = cycles_through("LDGSTS", listing)
    return min((cycle for cycle in cycles if any(x.operation == "HMMA" for x in cycle)), key=len)


def consumers_full_tile(listing: str) -> list[Instruction]:
    """A consumer may have a way round that leaves a product out, so the most work comes first."""

    def columns(cycle: list[Instruction]) -> int:
        return sum(int(each.rest.split("x")[1]) for each in cycle if each.operation == "HGMMA")

    return min(cycles_through("HGMMA", listing), key=lambda cycle: (-columns(cycle), len(cycle)))


def overlapped_exponentials(cycle: list[Instruction]) -> int:
    """Those that lie between a product's start and the next wait for all products."""
    found, is_multiplying = 0, False
    # The first time round only finds the state in which the loop is entered.
    for counts in (False, True):
        for each in cycle:
            if each.operation == "HGMMA":
                is_multiplying = True
            elif each.operation == "WARPGROUP" and re.fullmatch(r"\.DEPBAR.*, 0x0", each.rest):
                is_multiplying = False
            elif each.operation == "MUFU" and each.rest.startswith(".EX2"):
                found += counts and is_multiplying
    return found


def resources_in(log: str) -> dict[str, int]:
    """What ptxas says in NVRTC's log. A stack frame is no spill: long sums are parked there."""
    registers = re.search(r"Used (\d+) registers", log)
    spills = re.findall(r"(\d+) bytes spill stores", log)
    if registers is None or not spills:
        raise ValueError(f"the compiler's log counts no registers or spills: {log!r}")
    return {
        "registers": int(registers[1]),
        "spilled_bytes": sum(map(int, spills)),
        "c75_messages": len(re.findall(r"\bC75\d\d\b", log)),
    }


def disassemble(cubin: bytes, nvdisasm: str) -> str:
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(cubin)
        file.flush()
        return subprocess.check_output([nvdisasm, "--print-code", file.name], text=True)


def count(kernel: _native.CudaKernel, family: str, nvdisasm: str) -> Counts:
    cubin, log = kernel.compile()
    cycle = (consumers_full_tile if family == "sm90" else full_tile)(disassemble(cubin, nvdisasm))
    loop = Counter(each.operation for each in cycle)
    return Counts(**resources_in(log), loop=loop, overlapped=overlapped_exponentials(cycle))


def cells_of(kernel: _native.CudaKernel, family: str, counts: Counts) -> dict[str, object]:
    total, kinds = counts.loop.total(), counts.by_kind()
    cells: dict[str, object] = {
        "registers": counts.registers,
        "spilled": counts.spilled_bytes,
        "shared": kernel.shared_bytes,
        "loop": total,
    }
    products = ("HGMMA",) if family == "sm90" else ("HMMA", "ldmatrix")
    cells |= {kind: kinds[kind] for kind in (*products, "float", "memory", "control", "integer")}
    if family != "sm90":
        return cells | {"loop/HMMA": f"{total / kinds['HMMA']:.2f}"}
    tile = kernel.shape[SHAPE_FIELDS.index("tile")]
    cells |= {"c75": counts.c75_messages, "overlapped": counts.overlapped}
    return cells | {"loop/128": total * 128 // tile}


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("kernels", nargs="*", help="any of the family's (all)")
    parser.add_argument("--family", choices=FAMILIES, default="sm80", help="of kernels (sm80)")
    parser.add_argument("--row", default="", help="a row of the tiling table, to force a shape")
    parser.add_argument("--sm", type=int, default=90, help="the architecture (90)")
    parser.add_argument("--dtype", default="bfloat16", help="the type of q (bfloat16)")
    parser.add_argument("--cache", help="the type of k and v (that of q)")
    parser.add_argument("--head", type=int, default=128, help="the head size (128)")
    parser.add_argument("--value-head", type=int, help="that of values, if it differs")
    parser.add_argument(
        "--option",
        action="append",
        default=[],
        help="paged, token_scales, key_mask, blocks, softcap, alibi, bias, dropout or tangents; "
        "repeatable",
    )
    parser.add_argument("--operations", action="store_true", help="also count each operation")
    parser.add_argument("--nvdisasm", default="nvdisasm", help="the path of that program")
    asked = parser.parse_args()

    for number, name in enumerate(asked.kernels or FAMILIES[asked.family].kernels):
        types = asked.dtype, asked.cache or asked.dtype
        sizes = asked.head, asked.value_head or asked.head
        try:
            if asked.row:
                _native.use_tiling_table(asked.row)
            kernel = _native.CudaKernel(asked.sm, name, *types, *sizes, asked.option, asked.family)
            counts = count(kernel, asked.family, asked.nvdisasm)
        except (ValueError, OSError) as error:
            parser.error(str(error))
        shape, cells = "x".join(map(str, kernel.shape)), cells_of(kernel, asked.family, counts)
        if number == 0:
            print(f"{'kernel':16}{'shape':20}" + "".join(f"{heading:>11}" for heading in cells))
        print(f"{name:16}{shape:20}" + "".join(f"{cell!s:>11}" for cell in cells.values()))
        if asked.operations:
            print("  " + ", ".join(f"{what} {n}" for what, n in counts.loop.most_common()))


if __name__ == "__main__":
    main()
