"""An agent with its own loop, which needs only the `openai` package.

The model is told which of two people is awake, and chooses one to ask. That one tells the password,
and the other a wrong word. The model must then say the password, which it can know only if its first
turn asked the right person.

python ask_around.py FOLDER     writes train.jsonl and held_out.jsonl, which share no name or word
"""

import json
import random
import re
import sys
from pathlib import Path
from typing import Any

from openai import OpenAI
from openai.types.chat import ChatCompletionMessageParam

NAMES = (
    "Anna Ben Carl Dan Emma Frank Grace Henry Jack Kate Leo Mary Nick Paul Rose Sam Tom Alice "
    "Bob David John Sarah Mark Lucy"
)
WORDS = (
    "tiger apple river cloud stone piano lemon horse candle forest silver rocket garden butter "
    "winter dragon orange castle pepper mirror ocean rabbit honey thunder"
)


def first_word(text: str) -> str:
    found = re.search(r"[A-Za-z]+", text)
    return found.group().lower() if found else ""


def run(row: dict[str, Any], base_url: str, api_key: str) -> float:
    messages: list[ChatCompletionMessageParam] = []
    with OpenAI(base_url=base_url, api_key=api_key) as client:

        def ask(text: str) -> str:
            messages.append({"role": "user", "content": text})
            reply = client.chat.completions.create(model="policy", messages=messages, max_tokens=2)
            said = reply.choices[0].message.content or ""
            messages.append({"role": "assistant", "content": said})
            return first_word(said)

        person = ask(row["prompt"])
        if person not in row["tells"]:
            return 0.0
        told = row["tells"][person]
        word = ask(f'{person.title()} says the password is "{told}". Say only the password.')
    # A part of the reward is for asking the right person. Only all of it is a success.
    return 0.5 * (told == row["answer"]) + 0.5 * (word == row["answer"])


def make_rows(count: int, part: slice) -> str:
    """Rows whose names and words are that `part` of the lists."""
    generator = random.Random(0)
    lines = []
    for _ in range(count):
        people, words = (generator.sample(pool.split()[part], 2) for pool in (NAMES, WORDS))
        facts = [f"{people[0]} is awake.", f"{people[1]} is asleep."]
        generator.shuffle(facts)
        row = {
            "prompt": " ".join([*facts, "Who is awake? Say only the name."]),
            "tells": {person.lower(): word for person, word in zip(people, words)},
            "answer": words[0],
        }
        lines.append(json.dumps(row) + "\n")
    return "".join(lines)


if __name__ == "__main__":
    folder = Path(sys.argv[1])
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "train.jsonl").write_text(make_rows(256, slice(8, None)))
    (folder / "held_out.jsonl").write_text(make_rows(64, slice(8)))
