"""A workload of long-tailed episodes and slow tools, for `long_tail.toml`.

An episode's number of turns is Pareto and each wait is log-normal. Both follow from the seed alone,
so that every placement, and every policy, meets the same ones. The waits are simulated by sleeping.
"""

import math
import random
import time
from typing import Any

TURNS_SHAPE = 1.0
TURNS_MAX = 24
MEDIAN_SECONDS = 0.3
SECONDS_SIGMA = 1.0
SECONDS_MAX = 10.0


class Counting:
    """Pays for each turn that begins with a digit."""

    def reset(self, seed: int, sample: int) -> str:
        self.random = random.Random(f"{seed} {sample}")
        self.turns = min(int(self.random.paretovariate(TURNS_SHAPE)), TURNS_MAX)
        self.left = self.turns
        return "Next:"

    def step(self, text: str) -> dict[str, Any]:
        self.wait()
        self.left -= 1
        reward = text.strip()[:1].isdigit() / self.turns
        done = self.left == 0
        return {"observation": "Next:", "reward": reward, "done": done, "success": done}

    def wait(self) -> None:
        seconds = self.random.lognormvariate(math.log(MEDIAN_SECONDS), SECONDS_SIGMA)
        time.sleep(min(seconds, SECONDS_MAX))


class Instant(Counting):
    """The same episodes with no waits, for evaluations."""

    def wait(self) -> None:
        pass
