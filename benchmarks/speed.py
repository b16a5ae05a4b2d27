"""Time fairenvs beside its peers: python benchmarks/speed.py [--quick] [PART ...]"""

import argparse
import compileall
import importlib
import sys
import time
import traceback

from timing import print_rows

import fairenvs

PARTS = (
    "environments",
    "bandits",
    "thresholds",
    "auction",
    "retention",
    "contextual",
    "providers",
    "commands",
    "logs",
    "audits",
    "training",
    "model_scoring",
    "learners",
    "long_runs",
)


def print_part(part: str, quick: bool) -> bool:
    """Print the table of `part`, and return whether it is complete. An error does not stop the later parts."""
    print(f"\n### {part.replace('_', ' ').capitalize()}\n")
    start = time.perf_counter()
    try:
        print_rows(importlib.import_module(part).measure_rows(quick))
    except Exception:
        traceback.print_exc()
        return False
    print(f"\nThis part took {time.perf_counter() - start:.0f} s.", flush=True)
    return True


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"any of {', '.join(PARTS)}; by default all")
    parser.add_argument("--quick", action="store_true", help="leave out the largest inputs")
    options = parser.parse_args()
    if unknown := set(options.parts) - set(PARTS):
        parser.error(f"unknown part {unknown.pop()!r}; choose from {', '.join(PARTS)}")
    # An installed wheel has its bytecode. Under PYTHONDONTWRITEBYTECODE, each process would compile a checkout again.
    compileall.compile_dir(fairenvs.__path__[0], quiet=1)
    if failed := [part for part in options.parts or PARTS if not print_part(part, options.quick)]:
        sys.exit(f"These parts failed: {', '.join(failed)}.")
