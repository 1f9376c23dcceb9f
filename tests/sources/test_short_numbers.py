"""The compiled reader of long files must agree with `float`, or leave the block alone."""

import random

import numpy as np
import pytest

from birchdb.errors import SourceError
from birchdb.sources.short_numbers import short_numbers
from birchdb.sources.text import delimited
from tests.sources.reading import read, saved


def parsed(text, width=1, positions=(0,), delimiter=","):
    return short_numbers(memoryview(text.encode()), delimiter, width, positions)


def test_every_short_numeral_has_the_bits_that_float_gives():
    rng, numerals = random.Random(0), ["-0", "-0.0", ".5", "5.", "1e22", "1E-22", "9" * 15]
    for _ in range(20_000):
        digits = "".join(rng.choices("0123456789", k=rng.randint(1, 15)))
        cut = rng.randint(0, len(digits))
        exponent = rng.choice(["", "", f"e{rng.randint(-7, 22)}", f"E+{rng.randint(0, 9):02}"])
        numerals.append(f"{rng.choice(['', '-'])}{digits[:cut]}.{digits[cut:]}{exponent}")
    expected = np.array([float(numeral) for numeral in numerals])
    assert parsed("\n".join(numerals) + "\n").tobytes() == expected.tobytes()


def test_columns_are_picked_in_the_order_asked_for():
    matrix = parsed("1\tsome text\t2\r\n\t\t4\n5\tx,y\t\r\n", 3, [2, 0], "\t")
    np.testing.assert_array_equal(matrix, [[2, 1], [4, np.nan], [np.nan, 5]])


@pytest.mark.parametrize(
    "line",
    [
        *("1,x", "1,x,2,3", ",,", "", '1,"x",2', "1,é,2", "1,x\ry,2", "1,\0,2", "1,x,2\r\r"),
        *(f"1,x,{cell}" for cell in ("-", ".", "e5", "1e", "1e+", "1.2.3", "NA", " 2", "1_0")),
        *(f"1,x,{cell}" for cell in ("1" * 16, "1" * 70, "1e23", "1e-23", f"1e{2**64}")),
    ],
)
def test_a_doubtful_line_leaves_the_block_to_the_other_readers(line):
    assert parsed(f"1,x,2\n{line}\n3,x,4\n", 3, [0, 2]) is None


def test_a_block_must_end_its_last_line():
    assert parsed("1\n2") is None


@pytest.mark.parametrize("seed", range(30))
def test_a_file_reads_the_same_without_it(tmp_path, small_blocks, monkeypatch, seed):
    rng = random.Random(seed)
    odd = rng.sample(["", "NA", "1e-9", '"7"', "0.12345678901234567", "x", "1,2", "\n", "+3"], 2)

    def cell():
        return rng.choice(odd) if rng.random() < 0.005 else f"{rng.gauss(0, 50):.3f}"

    path = saved(tmp_path, "a,t,b\n" + "".join(f"{cell()},p,{cell()}\n" for _ in range(400)))

    def outcome():
        try:
            return read(path)
        except SourceError as error:
            return str(error)

    with_it = outcome()
    monkeypatch.setattr(delimited, "BLOCKS_BEFORE_COMPILING", 10**9)
    assert outcome() == with_it


def test_a_totals_row_is_still_refused(tmp_path, small_blocks):
    with pytest.raises(SourceError, match=r"row 501 .* is a totals row"):
        read(saved(tmp_path, "firm,a\n" + "Eni,2\n" * 500 + "Total,1000\n"))
