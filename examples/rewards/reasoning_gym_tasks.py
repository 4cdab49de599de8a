"""Trains on the procedural tasks of reasoning-gym, with its own scorers.

    pip install reasoning-gym
    python examples/rewards/reasoning_gym_tasks.py tasks chain_sum spell_backward
    rollgraph run grpo --data tasks/train.jsonl --eval-data tasks/test.jsonl \
        --reward python:examples/rewards/reasoning_gym_tasks.py

A task may carry its settings as JSON, as in 'chain_sum:{"max_terms": 2, "max_digits": 1}'.
"""

import argparse
import functools
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import reasoning_gym
from reasoning_gym.utils import extract_answer

INSTRUCTION = "Put your final answer between <answer> and </answer>."
# An entry depends on its task's seed plus its index, so the test rows follow the training rows.
SEED = 1


@functools.cache
def _dataset(task: str) -> Any:
    name, _, settings = task.partition(":")
    return reasoning_gym.create_dataset(name, seed=SEED, **json.loads(settings or "{}"))


def compute_score(solution_str: str, data_source: str, extra_info: dict[str, int]) -> float:
    """Scores the tagged answer, or else the whole response, against the row's entry.

    The entry is made again from its index, since its metadata need not survive JSON.
    """
    dataset = _dataset(data_source)
    answer = extract_answer(solution_str) or solution_str.strip()
    return float(dataset.score_answer(answer, dataset[extra_info["index"]]))


def _rows(tasks: list[str], indices: range) -> Iterator[dict[str, Any]]:
    for index in indices:
        for task in tasks:
            prompt = f"{_dataset(task)[index]['question'].strip()}\n{INSTRUCTION}"
            yield {"prompt": prompt, "data_source": task, "extra_info": {"index": index}}


def main() -> None:
    """Writes train.jsonl, and a test.jsonl that shares no question with it."""
    parser = argparse.ArgumentParser(description="Writes reasoning-gym's tasks as data files.")
    parser.add_argument("folder", type=Path)
    parser.add_argument("tasks", nargs="+", help="NAME or NAME:SETTINGS")
    parser.add_argument("--train", type=int, default=1000, help="entries of each task")
    parser.add_argument("--test", type=int, default=100, help="entries of each task")
    args = parser.parse_args()
    test = list(_rows(args.tasks, range(args.train, args.train + args.test)))
    held_out = {row["prompt"] for row in test}
    train = [row for row in _rows(args.tasks, range(args.train)) if row["prompt"] not in held_out]
    args.folder.mkdir(parents=True, exist_ok=True)
    for name, rows in [("train", train), ("test", test)]:
        lines = (json.dumps(row) + "\n" for row in rows)
        (args.folder / f"{name}.jsonl").write_text("".join(lines), encoding="utf-8")
        print(f"{args.folder / name}.jsonl: {len(rows)} rows")


if __name__ == "__main__":
    main()
