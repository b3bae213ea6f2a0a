"""tools/kernel_counts.py, and the instructions of the main loops under the pinned NVRTC.

Counts are the compiler's output, and so do not vary from run to run as times do.
"""

import os
import subprocess
import sys
from pathlib import Path

import kernel_counts
import pytest

CUDA = Path(sys.prefix, "cuda", "nvidia", "cu13")  # The Makefile installs it.


def counts(*arguments):
    """Each printed row by its kernel. A process has one NVRTC, and this one has the stand-in."""
    printed = subprocess.check_output(
        [sys.executable, kernel_counts.__file__, "--nvdisasm", CUDA / "bin/nvdisasm", *arguments],
        env=os.environ | {"RAPT_NVRTC": str(CUDA / "lib/libnvrtc.so.13")},
        text=True,
    )
    headings, *rows = (line.split() for line in printed.splitlines())
    return {row[0]: dict(zip(headings[2:], map(float, row[2:]), strict=True)) for row in rows}


def test_both_passes_keep_to_their_instructions_and_masks_add_little():
    plain = counts("forward", "query_gradients", "key_gradients")
    assert plain["forward"]["HMMA"] == 128  # 32 rows by 32 keys by 128 channels, twice.
    assert plain["forward"]["loop/HMMA"] <= 3.7
    assert plain["query_gradients"]["loop/HMMA"] <= 3.4
    assert plain["key_gradients"]["loop/HMMA"] <= 3.4
    masked = counts("forward", "--option", "key_mask", "--option", "blocks")["forward"]
    assert masked["loop/HMMA"] <= 1.05 * plain["forward"]["loop/HMMA"]


@pytest.mark.parametrize(("cache", "most"), [("bfloat16", 8), ("float8_e4m3fn", 14)])
def test_paged_decoding_keeps_to_its_instructions(cache, most):
    decode = counts("decode", "--option", "paged", "--cache", cache)["decode"]
    assert decode["loop/HMMA"] <= most
    assert decode["spilled"] == 0


def test_a_full_tile_is_the_shortest_turn_that_copies_and_multiplies():
    code = """
        LDGSTS.E.128 [R0], [R2.64]
    .L_top:
        @P0 BRA `(.L_copied)
        LDGSTS.E.128 [R0], [R2.64], !P1
    .L_copied:
        HMMA.16816.F32 R4, R8, R12, R4
        BRA.U !UP0, `(.L_full)
        FSEL R4, R4, RZ, P2
        @P4 EXIT
        BRA `(.L_partial)
    .L_full:
        MUFU.EX2 R4, R4
    .L_partial:
        @!P3 BRA `(.L_top)
        EXIT
    """
    listing = "\n".join(
        line.strip() if line.endswith(":") else f"/*0000*/ {line} ;"
        for line in code.strip().splitlines()
    )
    assert kernel_counts.full_tile(listing) == {"BRA": 3, "LDGSTS": 1, "HMMA": 1, "MUFU": 1}
