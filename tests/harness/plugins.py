"""Victim plug-ins, installed into a directory that a test adds to the import path."""

import shutil
import subprocess
import sys
from pathlib import Path

EXAMPLE = Path(__file__).parents[2] / "examples/victim-plugin"

_FAULTY_PLUGINS_SOURCE = """
import itertools, os, subprocess, sys, time
from pathlib import Path

def by_name(candidates):
    print("unexpected text on standard output", sys.stdin.read())
    return sorted(candidate.name for candidate in candidates)

def raises(candidates):
    if len(candidates) > 1:
        raise KeyError("rack")
    return candidates

def spins(candidates):
    child = subprocess.Popen(["sleep", "120"])
    with Path(__file__).with_name("spinning").open("a") as record:
        print(os.getpid(), child.pid, file=record)
    while len(candidates) > 1:
        pass
    return candidates

def exits(candidates): os._exit(3)
def return_none(candidates): pass
def return_string(candidates): return candidates[0].name
def return_integers(candidates): return [1, 0]
def return_unknown_name(candidates): return ["the-head"]
def return_cycle(candidates): return itertools.cycle(candidates)
"""
_FUNCTIONS = (
    "by_name",
    "raises",
    "spins",
    "exits",
    "return_none",
    "return_string",
    "return_integers",
    "return_unknown_name",
    "return_cycle",
)


def install_plugins(directory):
    """Build and install the example plug-in, and the faulty ones, under `directory`. Return the site directory."""
    source = shutil.copytree(EXAMPLE, directory / "source")
    target = directory / "site"
    options = ["--quiet", "--offline", "--no-cache", "--no-deps", "--no-build-isolation", f"--python={sys.executable}"]
    subprocess.run([sys.executable, "-m", "uv", "pip", "install", *options, f"--target={target}", source], check=True)

    (target / "misfits.py").write_text(_FAULTY_PLUGINS_SOURCE)
    (target / "slow_to_load.py").write_text("import time\ntime.sleep(120)\n")
    entries = [f"{name} = misfits:{name}" for name in _FUNCTIONS]
    entries += ["broken = no_such_module:rank", "slow_to_load = slow_to_load:rank"]
    metadata = target / "misfits-1.dist-info"
    metadata.mkdir()
    (metadata / "METADATA").write_text("Name: misfits\nVersion: 1\n")
    (metadata / "entry_points.txt").write_text("\n".join(["[rayward.victim_policies]", *entries]))
    return target
