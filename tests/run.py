"""Sets up environments in the repository root, then runs the linters and the tests. Needs only Python.

.venv-test has the newest TransformerLens, and runs everything. .venv-hooked has TransformerLens 3.9, and takes its
other packages from .venv-test. It runs the tests of HookedTransformer and the main ones of its own bridge.
Tests in a browser are skipped unless Chromium is on the PATH. Further arguments go to pytest.
"""

import os
import subprocess
import sys
import sysconfig
import venv
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
NEWEST, HOOKED = ".venv-test", ".venv-hooked"
# Tiny models gain more from several processes than from several threads. Bytecode must be cached, since many tests
# start a process, which would otherwise compile torch and transformers again.
VARIABLES = os.environ | {"OMP_NUM_THREADS": "1", "PYTHONDONTWRITEBYTECODE": ""}


def get_environment_path(environment, kind):
    return Path(sysconfig.get_path(kind, "venv", {"base": ROOT / environment}))


def run_in_environment(environment, *commands):
    """Run `commands` until one fails, and return its exit code.

    Output is buffered per command, to avoid interleaving.
    """
    for program, *arguments in commands:
        command = [get_environment_path(environment, "scripts") / program, *arguments]
        process = subprocess.run(command, cwd=ROOT, env=VARIABLES, stdout=subprocess.PIPE, stderr=subprocess.STDOUT)
        print(
            f"\n{environment}$ {program} {' '.join(arguments)}\n{process.stdout.decode(errors='replace')}", flush=True
        )
        if process.returncode:
            return process.returncode
    return 0


def main():
    for environment in (NEWEST, HOOKED):
        if not get_environment_path(environment, "scripts").exists():
            venv.create(ROOT / environment, with_pip=True)
    (get_environment_path(HOOKED, "purelib") / "newest.pth").write_text(str(get_environment_path(NEWEST, "purelib")))
    pip = ["python", "-m", "pip", "install", "--quiet"]
    uv = ["python", "-m", "uv", "pip", "install", "--quiet"]  # three times as fast, but ignores the .pth file
    extras = "test,lint,notebooks,distributed,languages,figures,sae"
    if status := run_in_environment(NEWEST, [*pip, "uv"], [*uv, "--editable", f".[{extras}]"]):
        return status

    pytest = ["python", "-m", "pytest", "-q", *sys.argv[1:]]
    linters = [["ruff", "check", "."], ["ruff", "format", "--check", "."], ["mypy"], ["lint-imports"]]
    full_suite = [*pytest, "-n", "auto", "--maxprocesses", "4", "--dist", "worksteal"]
    hooked_suite = [*pytest, "-p", "no:cacheprovider", "-k", "hooked or test_families or test_loading or test_masked"]
    with ThreadPoolExecutor() as threads:
        runs = [
            threads.submit(run_in_environment, NEWEST, *linters, full_suite),
            threads.submit(run_in_environment, HOOKED, [*pip, "--no-compile", "--editable", ".[hooked]"], hooked_suite),
        ]
    return next((status for run in runs if (status := run.result())), 0)


if __name__ == "__main__":
    sys.exit(main())
