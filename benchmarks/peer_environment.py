"""Build the virtual environment of `isolated_peers.py`, and call that module's functions in it.

The environment variable BOTHWAYS_PEER_ENV overrides the default directory, `benchmarks/.peer-env`.
"""

import atexit
import os
import pickle
import shutil
import subprocess
import sys
from functools import cache
from pathlib import Path

from harness import BENCHMARK_DIRECTORY, TimedResult

PEER_PYTHON = "python3.14"
REQUIREMENTS_PATH = BENCHMARK_DIRECTORY / "peer-requirements.txt"


def build_environment():
    """Return the environment's interpreter, after installing the requirements if they changed.

    Raise ImportError, which marks a peer as not installed, if PEER_PYTHON is not on the PATH.
    """
    directory = Path(
        os.environ.get("BOTHWAYS_PEER_ENV") or BENCHMARK_DIRECTORY / ".peer-env"
    ).absolute()
    interpreter = directory / ("Scripts/python.exe" if os.name == "nt" else "bin/python")
    installed_path = directory / REQUIREMENTS_PATH.name
    if not interpreter.exists():
        if not shutil.which(PEER_PYTHON):
            raise ImportError(f"{PEER_PYTHON} is not on the PATH")
        subprocess.run([PEER_PYTHON, "-m", "venv", directory], check=True)
    if not installed_path.exists() or installed_path.read_bytes() != REQUIREMENTS_PATH.read_bytes():
        print(f"Installing {REQUIREMENTS_PATH.name} in {directory}", file=sys.stderr)
        command = [interpreter, "-m", "pip", "install", "-q", "-r", REQUIREMENTS_PATH]
        subprocess.run(command, check=True, stdout=sys.stderr)
        shutil.copyfile(REQUIREMENTS_PATH, installed_path)
    return interpreter


@cache
def start_peer_process():
    """Start one process for the whole run, so that imports and compiled code are reused."""
    command = [build_environment(), "-E", BENCHMARK_DIRECTORY / "isolated_peers.py"]
    process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
    atexit.register(process.communicate)
    return process


def call_isolated_peer(function_name, *arguments):
    """Call a function of `isolated_peers.py`. Its time excludes the transfer of `arguments`."""
    process = start_peer_process()
    try:
        pickle.dump((function_name, arguments), process.stdin)
        process.stdin.flush()
        return TimedResult(*pickle.load(process.stdout))
    except BrokenPipeError, EOFError:
        raise RuntimeError(f"the peer process exited in {function_name}; see above") from None
