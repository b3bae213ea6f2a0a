"""tools/kernel_counts.py, and the instructions of the main loops under the pinned NVRTC.

Counts are the compiler's output, and so do not vary from run to run as times do.
"""

import os
import subprocess
import sys
from collections import Counter
from functools import cache
from pathlib import Path

import kernel_counts
import pytest
from on_gpu.cases import SHAPE_FIELDS

CUDA = Path(sys.prefix, "cuda", "nvidia", "cu13")  # The Makefile installs it.


def counts(*arguments):
    """Each printed row by its kernel. A process has one NVRTC, and this one has the stand-in."""
    printed = subprocess.check_output(
        [sys.executable, kernel_counts.__file__, "--nvdisasm", CUDA / "bin/nvdisasm", *arguments],
        env=os.environ | {"RAPT_NVRTC": str(CUDA / "lib/libnvrtc.so.13")},
        text=True,
    )
    headings, *rows = (line.split() for line in printed.splitlines())
    return {
        name: dict(zip(SHAPE_FIELDS, map(int, shape.split("x")), strict=False))
        | dict(zip(headings[2:], map(float, cells), strict=True))
        for name, shape, *cells in rows
    }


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


@cache
def hopper(line):
    (row,) = counts("--family", "sm90", *line.split()).values()
    return row


DRAFTS = "decode_wide --option paged"
MASKED = "forward --head 128 --option key_mask --option blocks"
HOPPER = ["forward --head 128", MASKED, "all_gradients --head 128"]
HOPPER += [f"{DRAFTS} --cache float8_e4m3fn --head 128"]
if "RAPT_TEST_MATRIX" in os.environ:
    for head in ("64", "128", "192 --value-head 128", "256"):
        kernels = ["forward", "forward --option paged", "query_gradients", "key_gradients", DRAFTS]
        kernels += [f"{DRAFTS} --cache float8_e4m3fn", *["all_gradients"] * (head in ("64", "128"))]
        HOPPER += [f"{kernel} --head {head}" for kernel in kernels]
    for option in ("key_mask", "softcap", "alibi", "bias", "dropout"):
        HOPPER += [f"{kernel} --option {option}" for kernel in ("forward", "all_gradients")]


@pytest.mark.parametrize("line", dict.fromkeys(HOPPER))
def test_the_assembler_leaves_a_hopper_kernel_as_it_was_written(line):
    row = hopper(line)
    assert (row["spilled"], row["c75"]) == (0, 0)
    if row["waits_late"]:
        # A thread has half as many scores as a step has columns.
        assert row["overlapped"] >= row["tile"] / 2


def test_hoppers_forward_pass_keeps_to_its_instructions_and_masks_add_little():
    plain = hopper("forward --head 128")
    assert plain["HGMMA"] == 8 + plain["tile"] / 16  # One for 16 channels, and one for 16 keys.
    assert plain["waits_late"]
    assert plain["loop/128"] <= 450
    assert hopper(MASKED)["loop/128"] <= 1.05 * plain["loop/128"]


def listing_of(code):
    return "\n".join(
        line.strip() if line.endswith(":") else f"/*0000*/ {line} ;"
        for line in code.strip().splitlines()
    )


def operations_in(cycle):
    return Counter(each.operation for each in cycle)


def test_a_consumers_full_tile_has_every_product_and_no_second_try_of_a_wait():
    code = """
    .L_top:
        SYNCS.PHASECHK.TRANS64.TRYWAIT P0, [UR4], R0
        @P0 BRA `(.L_ready)
    .L_again:
        SYNCS.PHASECHK.TRANS64.TRYWAIT P0, [UR4], R0
        @!P0 BRA `(.L_again)
    .L_ready:
        MUFU.EX2 R4, R4
        HGMMA.64x128x16.F32.BF16 R24, gdesc[UR4], R24, gsb0
        WARPGROUP.DEPBAR.LE gsb0, 0x1
        MUFU.EX2 R5, R5
        MUFU.RCP R5, R5
        WARPGROUP.DEPBAR.LE gsb0, 0x0
        MUFU.EX2 R6, R6
        @P1 BRA `(.L_top)
        HGMMA.64x64x16.F32.BF16 R88, gdesc[UR8], R88, gsb0
        BRA `(.L_top)
    """
    cycle = kernel_counts.consumers_full_tile(listing_of(code))
    assert operations_in(cycle) == {"SYNCS": 1, "BRA": 3, "HGMMA": 2, "WARPGROUP": 2, "MUFU": 4}
    assert kernel_counts.overlapped_exponentials(cycle) == 2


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
    cycle = kernel_counts.full_tile(listing_of(code))
    assert operations_in(cycle) == {"BRA": 3, "LDGSTS": 1, "HMMA": 1, "MUFU": 1}
