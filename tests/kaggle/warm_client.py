"""Starts the real `kaggle` client quickly, by forking a process that has imported its libraries.

Those imports are most of what a call to the client costs. The client itself is imported after the
fork, under each call's own environment, because importing it logs in.
"""

import gc
import importlib
import json
import os
import runpy
import subprocess
import sys
import tempfile
from pathlib import Path
from types import SimpleNamespace

PYTHON = [sys.executable, "-P", "-X", "utf8"]
LIBRARIES = ("kagglesdk", "bleach", "dotenv", "slugify", "tqdm", "dateutil.relativedelta")


class WarmClient:
    """The test's end of that process."""

    def __init__(self):
        self.process = subprocess.Popen(
            [*PYTHON, __file__],
            env={"KAGGLE_API_ENVIRONMENT": "LOCALHOST"},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
        )

    def close(self):
        self.process.communicate()

    def popen(self, command, *, stdin, stdout, stderr, env):
        """Stands in for `subprocess.Popen`, but returns only when the command has ended."""
        assert command[: len(PYTHON)] == PYTHON and stdin == subprocess.DEVNULL
        with tempfile.TemporaryDirectory() as folder:
            argv = command[len(PYTHON) :]
            call = {"argv": argv, "env": env, "cwd": str(Path.cwd()), "output": folder}
            print(json.dumps(call), file=self.process.stdin, flush=True)
            code = int(self.process.stdout.readline())
            os.write(stdout.fileno(), Path(folder, "stdout").read_bytes())
            os.write(stderr.fileno(), Path(folder, "stderr").read_bytes())
        return SimpleNamespace(
            returncode=code, poll=lambda: code, wait=lambda: code, kill=lambda: None
        )


def serve():
    """Fork for each call that arrives on stdin, and answer with its exit code on stdout."""
    for library in LIBRARIES:
        importlib.import_module(library)
    gc.freeze()  # So that each child exits without going through the libraries' objects.
    for line in sys.stdin:
        child = os.fork()
        if child == 0:
            run_call(**json.loads(line))
            return
        _, status = os.waitpid(child, 0)
        print(os.waitstatus_to_exitcode(status), flush=True)


def run_call(argv, env, cwd, output):
    os.environ.clear()
    os.environ.update(env)
    os.chdir(cwd)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(os.open(Path(output, "stdout"), os.O_WRONLY | os.O_CREAT), 1)
    os.dup2(os.open(Path(output, "stderr"), os.O_WRONLY | os.O_CREAT), 2)
    sys.argv = argv
    runpy.run_path(argv[0], run_name="__main__")


if __name__ == "__main__":
    serve()
