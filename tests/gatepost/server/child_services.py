"""Services for a supervised child. They have their own module so that the child can import them."""

import itertools
import logging
import os
import subprocess
import threading

from camera.types import ConnectionReport


class SampleService:
    def __init__(self, report):
        self.report = report

    def run(self, stop):
        stop.wait()
        self.report(ConnectionReport("final report", 0, False, None))

    def pid(self):
        return os.getpid()

    def log_level(self):
        return logging.getLogger().level

    def fail(self):
        logging.getLogger("sample").warning("100% sure")
        raise ValueError("no")

    def hang(self):
        self.report(ConnectionReport("hanging", 0, False, None))
        threading.Event().wait()

    def spin(self):
        """Never lets another thread run."""
        sum(itertools.repeat(0))

    def progress(self):
        return 7

    def start_program(self):
        """Starts it as a C library would, with every inheritable file left open."""
        return subprocess.Popen(["sleep", "600"], close_fds=False).pid

    def echo(self, value):
        return value

    def crash_a_thread(self):
        threading.Thread(target=lambda: 1 / 0).start()
        self.hang()

    def flood(self, count, done):
        for number in range(count):
            self.report(ConnectionReport("x" * 1000, number, False, None))
        done.touch()


class IgnoresStop(SampleService):
    def run(self, stop):
        threading.Event().wait()
