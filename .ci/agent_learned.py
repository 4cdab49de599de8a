"""Fails unless the run in the given folder raised its held-out success, with exact log-probs."""

import json
import sys
from pathlib import Path
from typing import Any

RISE_MIN = 0.3


def read(name: str) -> list[dict[str, Any]]:
    return [json.loads(line) for line in Path(sys.argv[1], name).read_text().splitlines()]


steps = read("metrics.jsonl")
before, after = read("eval/start.jsonl")[0]["eval/success"], steps[-1]["eval/success"]
gap = max(step["logprob_gap"] for step in steps if step.get("logprob_gap") is not None)
print(f"held-out success: {before:.3f} before, {after:.3f} after; largest logprob_gap: {gap}")
if after - before < RISE_MIN or gap != 0:
    sys.exit(f"error: success must rise by {RISE_MIN}, and the gap must be 0")
