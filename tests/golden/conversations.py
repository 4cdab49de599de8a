"""Renders multi-turn conversations with transformers, under published chat templates.

`python tests/golden/conversations.py FOLDER` writes a tokenizer for each template, and `cases.json`.
`tests/agents/templates.rs` runs it. The templates are the copies that TRL ships.
"""

import importlib.util
import json
import re
import shutil
import sys
from pathlib import Path
from typing import Any

from transformers import AutoTokenizer

BASE = Path(__file__).parents[1] / "fixtures/models/llama"
SPECIAL = r"<\|\w+\|>|<\w+_of_turn>|\[/?[A-Z_]{4,}\]|<\|\w+>|<\w+\|>|<\|.\|>"
# Each template, the token that closes the assistant's turn, and whether it takes tools.
TEMPLATES = [
    ("qwen2_5", "<|im_end|>", True),
    ("qwen3", "<|im_end|>", True),
    ("qwen3_instruct_2507", "<|im_end|>", True),
    ("qwen3_coder", "<|im_end|>", True),
    ("olmo3_instruct", "<|im_end|>", True),
    ("llama3_1", "<|eot_id|>", True),
    ("llama3_2", "<|eot_id|>", True),
    ("mistral_medium_3_5", "</s>", True),
    ("mistral_v2", "</s>", False),
    ("llama3", "<|eot_id|>", False),
    ("smollm2", "<|im_end|>", False),
    ("gemma3", "<end_of_turn>", False),
    ("phi3_5", "<|end|>", False),
    ("phi4", "<|im_end|>", False),
]
# Templates that rewrite a turn once the user has answered it, so that only calls can be compared,
# and the token that closes a call.
CALL_ENDS = [
    ("qwen3_5_nothink", "<|im_end|>"),
    ("gptoss", "<|call|>"),
    ("gemma4", "<|tool_response>"),
]
TOOL = {
    "type": "function",
    "function": {
        "name": "weather",
        "description": "Today's weather",
        "parameters": {
            "type": "object",
            "properties": {"city": {"type": "string", "description": "Its name"}},
            "required": ["city"],
        },
    },
}
PROMPT = [
    {"role": "system", "content": "Be brief."},
    {"role": "user", "content": "Is it warmer in Oslo or in Tromsø?"},
]
Message = dict[str, Any]


def said(text: str, answer: str) -> tuple[Message, Message]:
    return {"role": "assistant", "content": text}, {"role": "user", "content": answer}


def called(city: str, result: str) -> tuple[Message, Message]:
    function = {"name": "weather", "arguments": {"city": city}}
    call = {"type": "function", "id": "call00000", "function": function}
    return (
        {"role": "assistant", "content": "", "tool_calls": [call]},
        {"role": "tool", "name": "weather", "tool_call_id": "call00000", "content": result},
    )


def case(tokenizer: Any, tools: list[Any], rounds: list[tuple[Message, Message]]) -> Message:
    def render(messages: list[Message]) -> str:
        return tokenizer.apply_chat_template(
            messages, tools=tools or None, add_generation_prompt=True, tokenize=False
        )

    messages, turns = list(PROMPT), []
    for turn, answer in rounds:
        before, after = render(messages), render([*messages, turn, answer])
        # What a model trained on this template would have written.
        written = after[len(before) :].split(tokenizer.eos_token)[0] + tokenizer.eos_token
        ids = tokenizer.encode(written, add_special_tokens=False)
        turns.append([ids, [[answer.get("name"), answer["content"]]]])
        messages += [turn, answer]
    ids = tokenizer.encode(render(messages), add_special_tokens=False)
    return {"prompt": PROMPT, "tools": tools, "turns": turns, "ids": ids}


def main(out: Path) -> None:
    trl = importlib.util.find_spec("trl")
    if trl is None or trl.origin is None:
        sys.exit("the templates come from TRL: pip install --no-deps trl")
    cases = []
    for name, end, takes_tools in TEMPLATES + [(name, end, True) for name, end in CALL_ENDS]:
        template = (Path(trl.origin).parent / f"chat_templates/{name}.jinja").read_text()
        tokenizer = AutoTokenizer.from_pretrained(BASE)
        tokenizer.add_tokens(sorted(set(re.findall(SPECIAL, template))), special_tokens=True)
        tokenizer.add_special_tokens({"bos_token": "<s>", "eos_token": end})
        tokenizer.chat_template = template
        tokenizer.save_pretrained(out / name)
        shutil.copy(BASE / "config.json", out / name)
        chat = [said("Oslo.", "Sure?\n\nSay why."), said("It lies further south.", "Thanks!")]
        if (name, end) not in CALL_ENDS:
            cases.append({"template": name, **case(tokenizer, [], chat)})
        if takes_tools:
            calls = [called("Oslo", '7 °C, "fair"'), called("Tromsø", "Error: no data")]
            cases.append({"template": name, **case(tokenizer, [TOOL], calls)})
    (out / "cases.json").write_text(json.dumps(cases))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
