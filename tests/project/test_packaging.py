import ast
import re
import shutil
import subprocess
import sys
import tarfile
import tomllib
from importlib.metadata import packages_distributions
from pathlib import Path
from zipfile import ZipFile

import birchdb

ROOT = Path(__file__).resolve().parents[2]


def sources(folder):
    return [
        path for path in folder.rglob("*") if path.is_file() and "__pycache__" not in path.parts
    ]


def test_the_wheel_built_from_the_sdist_holds_every_source_file(tmp_path):
    project = tmp_path / "project"
    for name in ("birchdb", "migrations"):
        shutil.copytree(ROOT / name, project / name, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "MANIFEST.in", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, project)
    (project / "birchdb/added/later").mkdir(parents=True)
    (project / "birchdb/added/later/__init__.py").touch()
    expected = {str(path.relative_to(project)) for path in sources(project / "birchdb")}
    expected |= {f"birchdb/{path.relative_to(project)}" for path in sources(project / "migrations")}

    build = [sys.executable, "-m", "build", "--no-isolation", "--outdir", tmp_path, project]
    subprocess.run(build, check=True, capture_output=True, cwd=tmp_path)
    release = f"birchdb-{birchdb.__version__}"
    with tarfile.open(tmp_path / f"{release}.tar.gz") as sdist:
        assert f"{release}/LICENSE" in sdist.getnames()
    with ZipFile(tmp_path / f"{release}-py3-none-any.whl") as wheel:
        assert {name for name in wheel.namelist() if ".dist-info/" not in name} == expected
        assert b"birchdb = birchdb.cli.main:main" in wheel.read(
            f"{release}.dist-info/entry_points.txt"
        )
    assert {"birchdb/py.typed", "birchdb/migrations/env.py"} < expected


def test_the_dependencies_are_just_those_imported():
    imported = set()
    for path in (*(ROOT / "birchdb").rglob("*.py"), *(ROOT / "migrations").rglob("*.py")):
        for node in ast.walk(ast.parse(path.read_bytes())):
            if isinstance(node, ast.Import):
                imported |= {alias.name.split(".")[0] for alias in node.names}
            elif isinstance(node, ast.ImportFrom):
                imported.add(node.module.split(".")[0])
    providers = packages_distributions()
    needed = {
        providers[module][0].lower().replace("_", "-")
        for module in imported - sys.stdlib_module_names - {"birchdb"}
    }
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    extras = project["optional-dependencies"]
    optional = [each for name in ("postgres", "sklearn", "report", "dask") for each in extras[name]]
    base, optional = (
        {re.match(r"[\w-]+", each)[0] for each in listed}
        for listed in (project["dependencies"], optional)
    )
    assert base <= needed
    # Dask brings the last two.
    assert needed <= base | optional | {"distributed", "pandas"}


def test_python_m_birchdb_gives_the_version():
    command = [sys.executable, "-m", "birchdb", "--version"]
    assert birchdb.__version__ in subprocess.check_output(command, text=True)
