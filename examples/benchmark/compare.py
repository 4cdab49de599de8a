"""Measures Rollgraph beside TRL and llama.cpp, one after the other, and prints one table.

Run it on Linux, on a quiet machine with 24 GB. Each row is printed when it has been measured, and
each step's seconds go to stderr. A ratio above 1 is in Rollgraph's favour.
"""

import argparse
import shutil
import sys
import tempfile
from pathlib import Path

import processes
import workloads
from figures import FIGURES, Figures, Row
from systems import ROOT, Systems

DEFAULT_DATA = ROOT.parent / "shared" / "data" / "gsm8k" / "train.jsonl"


def main() -> None:
    options = parse_options()
    try:
        problems = workloads.read_problems(options.data)
    except (ValueError, KeyError, TypeError) as error:
        raise SystemExit(f"error: {options.data} is not like GSM8K: {error!r}") from None

    print(f"{processes.cores()} cores of {processes.system_info('cpuinfo', 'model name')}\n")
    print_row(Row("Workload", "Figure", "Rollgraph", "Compared with", "Its figure", "Ratio"))
    print("|---" * len(Row._fields) + "|", flush=True)
    failed = []
    with tempfile.TemporaryDirectory() as scratch:
        systems = Systems(problems, Path(scratch), options.rollgraph, options.python)
        figures = Figures(systems, options.model, options.llama_bench, options.trial)
        for name in options.workload:
            try:
                for row in FIGURES[name](figures):
                    print_row(row)
            except processes.Failure as error:
                print(f"error: {name}: {error}", file=sys.stderr)
                print_row(Row(name, "failed", ""))
                failed.append(name)
    if failed:
        raise SystemExit(f"error: no figures for {', '.join(failed)}")


def print_row(row: Row) -> None:
    print(f"| {' | '.join(row)} |", flush=True)


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="examples/benchmark/run",
        description=__doc__,
        epilog="workloads:\n" + "\n".join(f"  {n:12}{f.__doc__}" for n, f in FIGURES.items()),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    add = parser.add_argument
    add(
        "--workload",
        choices=FIGURES,
        nargs="+",
        action="extend",
        metavar="NAME",
        help="default: all",
    )
    add("--data", type=Path, default=DEFAULT_DATA, help="GSM8K's train.jsonl")
    add("--model", help="one with a chat template, in place of each workload's own")
    add("--python", help="an interpreter that has requirements.txt; default: a venv under target/")
    add("--rollgraph", help="the binary to time; default: build this checkout's")
    add(
        "--llama-bench",
        nargs="+",
        default=["llama-batched-bench"],
        metavar="PROGRAM",
        help="CPU builds of llama.cpp's llama-batched-bench, of which the fastest counts. Build it "
        "from source, with its defaults: packaged ones may lack AVX or its matrix kernels",
    )
    add("--trial", action="store_true", help="tiny sizes, only to see that everything runs")
    options = parser.parse_args()
    options.workload = options.workload or list(FIGURES)
    if not options.data.is_file():
        parser.error(
            f"there is no {options.data}: pass --data with grade_school_math/data/train.jsonl "
            "from https://github.com/openai/grade-school-math"
        )
    missing = [program for program in options.llama_bench if not shutil.which(program)]
    if missing and "generation" in options.workload:
        parser.error(
            f"there is no program `{missing[0]}`: name llama.cpp's with --llama-bench, "
            "or choose workloads other than `generation`"
        )
    return options


if __name__ == "__main__":
    main()
