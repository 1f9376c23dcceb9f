import os
import subprocess
import sys

KERNEL = """
from sizes import STEP
from birchdb.compiled.jit import kernel

@kernel()
def stepped(value):
    return value + STEP
"""


def test_a_cached_kernel_follows_a_constant_from_another_file(tmp_path):
    (tmp_path / "stepping.py").write_text(KERNEL)
    command = [sys.executable, "-B", "-c", "import stepping; print(stepping.stepped(1))"]
    environment = {**os.environ, "NUMBA_CACHE_DIR": str(tmp_path / "cache")}
    for step in (1, 20):
        (tmp_path / "sizes.py").write_text(f"STEP = {step}")
        printed = subprocess.check_output(command, cwd=tmp_path, env=environment)
        assert int(printed) == 1 + step
    assert list(tmp_path.rglob("*.nbc"))
