"""Runs the commands as a user would, and waits on them."""

import os
import subprocess
import sys
import time

import psutil

TORCHRUN = ["torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]


def start(module, *arguments, prefix=(), python=sys.executable, **options):
    env = {
        name: value
        for name, value in os.environ.items()
        if not name.startswith(("RAY_", "NO_ALBU", "GLOO_", "HEADRACE_CLAIMED"))
    }
    command = [*prefix, python, "-m", module, *map(str, arguments)]
    options = {"env": env, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT} | options
    return subprocess.Popen(command, text=True, start_new_session=True, **options)


def command(module, *arguments, status=0, **options):
    process = start(module, *arguments, **options)
    try:
        output = process.communicate(timeout=400)[0]
    finally:
        process.kill()
    assert process.returncode == status, output
    return output


def wait_until(condition, process=None, seconds=240):
    deadline = time.monotonic() + seconds
    while not condition():
        assert process is None or process.poll() is None, process.communicate()[0]
        assert time.monotonic() < deadline
        time.sleep(0.02)


def alive(processes):
    def running(process):
        try:
            return process.status() != psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return False

    return [process for process in processes if running(process)]
