"""A program that calls us keeps its own process as it was."""

import logging
import subprocess
import sys
from unittest import mock

import pytest
from conftest import run_python

from quora_han.core.logs import log


@pytest.mark.slow
def test_importing_training_and_predicting_change_nothing_process_wide(tmp_path):
    program = """
        import csv, logging, os, random, signal, sys
        import tensorflow as tf
        import quora_han
        from quora_han.core.sample import SAMPLE

        OURS = ("TF_", "KER", "CUD", "OMP")

        def state():
            logger = logging.getLogger("quora_han")
            return {
                "environment": {k: v for k, v in os.environ.items() if k[:3] in OURS},
                "threads": tf.config.threading.get_intra_op_parallelism_threads(),
                "graph options": tf.config.optimizer.get_experimental_options(),
                "logging": (logger.level, logger.propagate, logger.handlers[:]),
                "its logging": tf.get_logger().level,
                "field limit": csv.field_size_limit(),
                "stderr": os.fstat(2).st_ino,
                "signals": signal.getsignal(signal.SIGTERM),
            }

        before = state()
        settings = quora_han.load_settings("han", folds=2, epochs=1, units=4)
        quora_han.train(SAMPLE, "run", settings).predict_proba(["Why?"])
        print([key for key, value in state().items() if value != before[key]])
    """
    assert run_python(program, cwd=tmp_path) == "[]\n"


@pytest.mark.slow
def test_a_fork_after_predicting_fails_with_a_message_and_does_not_hang(tiny_run):
    program = """
        import os, signal, sys, quora_han
        run = quora_han.load_run(sys.argv[1])
        run.predict_proba(["Why?"])
        if not os.fork():
            signal.alarm(20)
            try:
                run.predict_proba(["How?"])
            except quora_han.RunError as error:
                print(error, flush=True)
            os._exit(0)
        os.wait()
    """
    assert 'get_context("spawn")' in run_python(program, tiny_run.path)


def test_a_program_with_its_own_handler_gets_the_log_in_place_of_stderr(capsys, caplog):
    theirs = logging.getLogger("quora_han")
    with (
        mock.patch.object(theirs, "handlers", [caplog.handler]),
        mock.patch.object(theirs, "propagate", False),
    ):
        log.info("step %d", 1)
    assert caplog.messages == ["step 1"] and not capsys.readouterr().err


@pytest.mark.slow
@pytest.mark.parametrize(("work", "code"), [("time.sleep(60)", 1), ("pass", 0)])
def test_the_watchdog_ends_a_process_whatever_its_threads_do(work, code):
    program = f"""if True:
        import threading, time
        from quora_han.core.watchdog import Watchdog
        threading.Thread(target=time.sleep, args=(60,)).start()
        watchdog = Watchdog()
        watchdog.arm(time.monotonic() - 97, 100)
        {work}
        watchdog.exit(0)
    """
    done = subprocess.run(
        [sys.executable, "-c", program], capture_output=True, text=True, timeout=40
    )
    assert done.returncode == code and ("time_budget ran out" in done.stderr) == bool(code)
