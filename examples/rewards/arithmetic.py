"""Constructs arithmetic questions for the `math` reward: FOLDER/train.jsonl and FOLDER/test.jsonl.

python3 examples/rewards/arithmetic.py FOLDER [--unbegun]

Each response is begun with "The answer is", unless `--unbegun` is given.
"""

import json
import random
import sys
from pathlib import Path

TEST_ROWS = 120


def row(a: int, b: int, subtract: bool, begun: bool) -> dict[str, object]:
    question, answer = (f"{a + b} - {b}", a) if subtract else (f"{a} + {b}", a + b)
    messages = [
        # Without a system message, a chat template may add a longer one of its own.
        {"role": "system", "content": "Calculate."},
        {"role": "user", "content": f"What is {question}?"},
        # The response is begun, so that four tokens finish it.
        {"role": "assistant", "content": "The answer is"},
    ]
    return {"prompt": messages if begun else messages[:-1], "answer": answer}


def main(folder: Path, begun: bool) -> None:
    chance = random.Random(0)
    # A pair of numbers is used once, so no test question is a training one turned around.
    pairs = [(a, b) for a in range(10, 91) for b in range(1, 10)]
    chance.shuffle(pairs)
    rows = [row(a, b, subtract=chance.random() < 0.5, begun=begun) for a, b in pairs]
    folder.mkdir(parents=True, exist_ok=True)
    for name, part in [("train", rows[TEST_ROWS:]), ("test", rows[:TEST_ROWS])]:
        (folder / f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in part))


if __name__ == "__main__":
    if len(sys.argv) < 2 or sys.argv[2:] not in ([], ["--unbegun"]):
        sys.exit(__doc__)
    main(Path(sys.argv[1]), begun=len(sys.argv) == 2)
