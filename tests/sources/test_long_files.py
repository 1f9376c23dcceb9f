"""Polars must read a block as `float` and the csv module do, or leave it to them."""

import random

import numpy as np
import pytest

from birchdb.errors import SourceError
from birchdb.sources.text import delimited
from tests.sources.reading import read, saved


def test_every_numeral_has_the_bits_that_float_gives(tmp_path):
    rng, numerals = random.Random(0), ["-0", "-0.0", ".5", "5.", "1e22", "1E-22", "9" * 15]
    for _ in range(20_000):
        digits = "".join(rng.choices("0123456789", k=rng.randint(1, 20)))
        cut = rng.randint(0, len(digits))
        exponent = rng.choice(["", "", f"e{rng.randint(-7, 22)}", f"E+{rng.randint(0, 9):02}"])
        numerals.append(f"{rng.choice(['', '-'])}{digits[:cut]}.{digits[cut:]}{exponent}")
    expected = np.array([float(numeral) for numeral in numerals])
    rows = read(saved(tmp_path, "v\n" + "\n".join(numerals) + "\n"))[1]
    assert np.array(rows).tobytes() == expected.tobytes()


def test_columns_are_picked_in_the_order_asked_for(tmp_path):
    path = saved(tmp_path, "a\tt\tb\n1\tsome text\t2\r\n\t\t4\n5\tx,y\t\r\n")
    assert read(path, include=["b", "a"])[1] == [[2, 1], [4, None], [None, 5]]


def outcomes(path, monkeypatch):
    """The rows or the message, with Polars and without."""
    found = []
    for is_usable in (True, False):
        monkeypatch.setattr(delimited, "is_polars_usable", lambda answer=is_usable: answer)
        try:
            found.append(read(path))
        except SourceError as error:
            found.append(str(error))
    return found


@pytest.mark.parametrize(
    "line",
    [
        *("1,x", "1,x,2,3", ",,", "", '1,"x",2', "1,é,2", "1,x\ry,2", "1,\0,2", "1,x,2\r\r"),
        *(f"1,x,{field}" for field in ("-", ".", "e5", "1e", "1e+", "1.2.3", "NA", " 2", "1_0")),
        *(f"1,x,{field}" for field in ("1" * 16, "1" * 70, "1e23", "1e-23", f"1e{2**64}")),
    ],
)
def test_a_doubtful_line_reads_the_same_without_polars(tmp_path, monkeypatch, line):
    path = saved(tmp_path, "a,t,b\n" + "1,x,2.5\n" * 5 + f"{line}\n3,x,4\n")
    quick, exact = outcomes(path, monkeypatch)
    assert quick == exact


def test_the_last_line_needs_no_end(tmp_path):
    assert read(saved(tmp_path, "1\n2"))[1] == [[1], [2]]


@pytest.mark.parametrize("seed", range(30))
def test_a_file_reads_the_same_without_polars(tmp_path, small_blocks, monkeypatch, seed):
    rng = random.Random(seed)
    odd = rng.sample(["", "NA", "1e-9", '"7"', "0.12345678901234567", "x", "1,2", "\n", "+3"], 2)

    def field():
        return rng.choice(odd) if rng.random() < 0.005 else f"{rng.gauss(0, 50):.3f}"

    path = saved(tmp_path, "a,t,b\n" + "".join(f"{field()},p,{field()}\n" for _ in range(400)))
    quick, exact = outcomes(path, monkeypatch)
    assert quick == exact


def test_a_totals_row_is_still_refused(tmp_path, small_blocks):
    with pytest.raises(SourceError, match=r"row 501 .* is a totals row"):
        read(saved(tmp_path, "firm,a\n" + "Eni,2\n" * 500 + "Total,1000\n"))
