"""Checks seeded random models: off equals float, ``quantize`` does not lose, and the file and checkpoint are exact.

python -m benchmarks.random_models [--first 0] [--count 500] [--traceback]
"""

import argparse
import logging
import sys
import tempfile
import traceback
from collections import defaultdict

import fxquant
from tests.random_models import CHECKS, Case, backend_of, check


def failures(seed):
    """Yield the name of each check that fails on a seed, with its exception."""
    try:
        case = Case.of(seed)
    except Exception as error:
        yield from ((each.__name__, error) for each in CHECKS)
        return
    for function in CHECKS:
        with tempfile.TemporaryDirectory() as folder:
            try:
                check(function, case, folder)
            except Exception as error:
                yield function.__name__, error


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--first", type=int, default=0)
    parser.add_argument("--count", type=int, default=500)
    parser.add_argument("--traceback", action="store_true")
    args = parser.parse_args()
    logging.getLogger("fxquant").setLevel(logging.ERROR)
    fxquant.set_kernel_mode("eager")  # These models are too small to repay compiling.
    failed = defaultdict(list)
    for seed in range(args.first, args.first + args.count):
        for name, error in failures(seed):
            failed[name].append(seed)
            message = " ".join(str(error).split())[:400]
            print(f"seed {seed}, {backend_of(seed)}, {name}: {type(error).__name__}: {message}", flush=True)
            if args.traceback:
                traceback.print_exception(error)
    print("| check | passed | failing seeds |\n|---|---|---|")
    for name in (each.__name__ for each in CHECKS):
        print(f"| {name} | {args.count - len(failed[name])} of {args.count} | {' '.join(map(str, failed[name]))} |")
    sys.exit(any(failed.values()))
