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


def test_a_failed_or_cut_write_never_brings_back_old_code(tmp_path):
    def stepped(limit="resource.RLIM_INFINITY"):
        script = f"""import resource, stepping
resource.setrlimit(resource.RLIMIT_FSIZE, ({limit},) * 2)
print(stepping.stepped(1))"""
        environment = {**os.environ, "NUMBA_CACHE_DIR": str(tmp_path / "cache")}
        command = [sys.executable, "-B", "-c", script]
        return int(subprocess.check_output(command, cwd=tmp_path, env=environment))

    (tmp_path / "sizes.py").write_text("STEP = 1")
    (tmp_path / "stepping.py").write_text(KERNEL)
    assert stepped() == 2
    (index,), (code,) = tmp_path.rglob("*.nbi"), tmp_path.rglob("*.nbc")
    old_index, old_code = index.read_bytes(), code.read_bytes()
    (tmp_path / "stepping.py").write_text(KERNEL.replace("+ STEP", "+ 10 * STEP"))
    assert stepped(limit=len(old_code) - 100) == 11
    assert index.read_bytes() != old_index and code.read_bytes() == old_code
    assert stepped() == 11
    index.write_bytes(b"")
    assert stepped() == 11
