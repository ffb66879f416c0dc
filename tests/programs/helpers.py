"""Functions for training programs. ``Project.write_launcher`` includes this file in every launcher script."""

import os
import time


def append_marker(trial, text):
    with open(trial.dir / "markers", "a") as file:
        print(text, file=file)


def wait_for_file(path="unblock"):
    while not os.path.exists(path):
        time.sleep(0.02)
