"""Times how long `long_tail.toml` takes to reach a held-out reward, in lockstep and with staleness.

Usage: time_to_reward.py ROLLGRAPH [MAX_STALENESS], from the repository's root.
Prints a Markdown table, in about half an hour. Run nothing else meanwhile.

The target is the held-out reward after lockstep's last step, and lockstep's time is that of its
first step to reach it. An evaluation would empty the window of stale steps, so with staleness,
ever longer runs are evaluated at their ends. Evaluations are not timed.
"""

import statistics
import sys

from staleness import run

SEEDS = [0, 1, 2]
LOCKSTEP_STEPS = 24
STALE_STEPS = range(16, 41, 4)
MAX_STALENESS = 15
TASK = (
    "examples/agents/long_tail.toml --eval-data builtin:review_openings_held_out --set "
    "eval_sampling=samples_per_prompt=2,environment=python:examples/agents/long_tail.py:Instant"
)
Steps = list[dict[str, float]]


def until(steps: Steps, target: float) -> Steps:
    """The steps up to the first whose held-out reward reaches `target`; none if no step's does."""
    reached = (at for at, step in enumerate(steps, 1) if step.get("eval/reward", -1) >= target)
    return steps[: next(reached, 0)]


def seconds(steps: Steps) -> float:
    return sum(step["time/step"] for step in steps)


def main() -> None:
    if len(sys.argv) not in (2, 3) or sys.argv[1].startswith("-"):
        raise SystemExit(__doc__)
    rollgraph, staleness = sys.argv[1], sys.argv[2] if len(sys.argv) == 3 else MAX_STALENESS
    header = ["Seed", "Target", "Lockstep's steps", "Seconds", "Stale steps", "Seconds", "Sooner"]
    print("|", " | ".join(header), "|\n" + "|---" * len(header) + "|", flush=True)
    ratios = []
    for seed in SEEDS:
        flags = f"{TASK} --seed {seed}"
        whole = run(rollgraph, f"{flags} --steps {LOCKSTEP_STEPS} --eval-every 1")
        target = whole[-1]["eval/reward"]
        lockstep = until(whole, target)
        flags += f" --eval-every 1000 --set max_staleness={staleness}"
        tries = (until(run(rollgraph, f"{flags} --steps {n}"), target) for n in STALE_STEPS)
        stale: Steps = next(filter(None, tries), [])
        ratios.append(seconds(lockstep) / seconds(stale) if stale else 0.0)
        cells = [seed, f"{target:.3f}", len(lockstep), f"{seconds(lockstep):.0f}"]
        cells += [len(stale), f"{seconds(stale):.0f}"] if stale else ["never", ""]
        print("|", " | ".join(map(str, cells)), f"| {ratios[-1]:.2f} |", flush=True)
    print(f"\nThe median is {statistics.median(ratios):.2f} times sooner.")


if __name__ == "__main__":
    main()
