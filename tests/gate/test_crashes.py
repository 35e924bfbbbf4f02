"""kill -9, for real. The checks are in crashes.py, which forks and so needs a process of its own."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = [pytest.mark.slow, pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork and SIGKILL")]


def crashes(*args):
    script = Path(__file__).with_name("crashes.py")
    done = subprocess.run([sys.executable, script, *args], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_a_turn_survives_a_kill_at_every_boundary():
    assert int(crashes().split()[0]) > 60


def test_a_turn_survives_repeated_kills_at_random_moments():
    assert crashes("30").startswith("30 kills")
