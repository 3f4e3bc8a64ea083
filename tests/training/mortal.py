"""Runs the command in a quickly forked process, which may be killed at a chosen write."""

import multiprocessing
import os
import signal
import sys
from itertools import count

from quora_han.cli.main import exit_code_of, quora_han
from quora_han.core.watchdog import Watchdog

WRITES = {"os.rename", "os.remove", "os.rmdir", "shutil.copyfile"}
FORKS = multiprocessing.get_context("forkserver")
FORKS.set_forkserver_preload(
    ["quora_han.training.local", "quora_han.training.export", "sklearn.model_selection"]
)


def live(folder, arguments, fatal_write):
    writes = count()

    def watch(event, _):
        if event in WRITES and next(writes) == fatal_write:
            os.kill(os.getpid(), signal.SIGKILL)

    os.chdir(folder)
    sys.argv = ["quora-han", *map(str, arguments)]
    sys.addaudithook(watch)
    sys.exit(exit_code_of(quora_han, Watchdog()))


def exit_code(folder, *arguments, fatal_write=None):
    process = FORKS.Process(target=live, args=(folder, arguments, fatal_write))
    process.start()
    process.join()
    return process.exitcode
