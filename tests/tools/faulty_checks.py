"""Checks that go wrong, for the child processes of test_doctor.py."""

import os
import threading


def fails_and_leaks():
    print(dict(os.environ))
    raise RuntimeError(f"refused {os.environ['HF_TOKEN']} at 10.1.2.3")


def hangs():
    threading.Event().wait()
