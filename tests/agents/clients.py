"""Tests the endpoint with the clients that people use: `openai`, `openai-agents` and OpenEnv's probe.

python tests/agents/clients.py ROLLGRAPH [unittest's arguments]

A tiny model first learns two conversations by heart, so that it reasons and calls a tool. All traffic
is on loopback.
"""

import json
import math
import os
import subprocess
import sys
import tempfile
import unittest
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

# No client may find a real key or a proxy, trace its runs or fall back to a hosted service.
for name in [name for name in os.environ if name.upper().endswith("_PROXY") or "OPENAI" in name]:
    del os.environ[name]
os.environ |= {
    "OPENAI_BASE_URL": "http://127.0.0.1:0/v1",
    "OPENAI_AGENTS_DISABLE_TRACING": "1",
    "GRADIO_ANALYTICS_ENABLED": "False",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "HF_HUB_OFFLINE": "1",
    "ROLLGRAPH_PYTHON": sys.executable,
}

import agents
import openai
from openenv.core.harness.capture.validate_llm import validate_llm

ROLLGRAPH = str(Path(sys.argv.pop(1)).resolve())
REPOSITORY = Path(__file__).resolve().parents[2]
FOLDER = tempfile.TemporaryDirectory()
MODEL = Path(FOLDER.name, "taught/model")
KEY = "a-key-for-this-test"
TEMPLATE = (
    "{% for tool in tools or [] %}[{{ tool.function.name }}]{% endfor %}"
    "{% for m in messages %}<|im_start|>{{ m.role[0] }}\n"
    "{% if m.reasoning_content %}<think>{{ m.reasoning_content }}</think>{% endif %}"
    "{{ m.content or '' }}"
    "{% for call in m.tool_calls or [] %}<tool_call>{{ call.function | tojson }}</tool_call>"
    "{% endfor %}<|im_end|>{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>a\n{% endif %}"
)
TOOLS: Any = [
    {
        "type": "function",
        "function": {"name": "twice", "parameters": {"properties": {"x": {"type": "integer"}}}},
    }
]
HELLO: Any = [{"role": "user", "content": "Hello"}]
GREETING = "Good day, café 🙂!"
QUESTION: Any = [{"role": "user", "content": "Twice 3?"}]
CALL = {"type": "function", "function": {"name": "twice", "arguments": {"x": 3}}}

# An agent of `openai-agents` as its own documentation writes one. Some rows make it fail.
AGENT = """
import os, re
from agents import Agent, OpenAIChatCompletionsModel, Runner, function_tool, set_tracing_disabled
from openai import AsyncOpenAI

set_tracing_disabled(True)

@function_tool
def twice(x: int) -> int:
    return 2 * x

async def play(row, base_url, api_key):
    if row["fault"] == "raise":
        raise KeyError("no such thing")
    if row["fault"] == "crash":
        os._exit(7)
    if row["fault"] == "hang":
        re.match("(a+)+b", "a" * 99)
    client = AsyncOpenAI(base_url=base_url, api_key=api_key)
    if row["fault"] == "none, with its own loop":
        messages = [{"role": "user", "content": row["prompt"]}]
        tools = [{"type": "function", "function": {"name": "twice"}}]
        for _ in range(2):
            reply = await client.chat.completions.create(model="any", messages=messages, tools=tools)
            messages += [reply.choices[0].message, {"role": "tool", "content": "6"}]
        return {"reward": 2, "success": messages[-2].content == "It is 6."}
    model = OpenAIChatCompletionsModel("any", client)
    result = await Runner.run(Agent(name="Doubler", model=model, tools=[twice]), row["prompt"])
    return float(result.final_output == "It is 6.")
"""


def rollgraph(words: str, *more: str | Path) -> subprocess.CompletedProcess[str]:
    command = [ROLLGRAPH, *words.split(), *more]
    return subprocess.run(command, cwd=FOLDER.name, capture_output=True, text=True, check=False)


def write_rows(name: str, rows: list[dict[str, Any]]) -> None:
    Path(FOLDER.name, name).write_text("".join(json.dumps(row) + "\n" for row in rows))


def read_rows(name: str) -> list[dict[str, Any]]:
    return [json.loads(line) for line in Path(FOLDER.name, name).read_text().splitlines()]


def setUpModule() -> None:
    greeting = [*HELLO, {"role": "assistant", "content": GREETING}]
    calling = [
        *QUESTION,
        {"role": "assistant", "reasoning_content": "Hm.", "tool_calls": [CALL]},
        {"role": "tool", "content": "6"},
        {"role": "assistant", "content": "It is 6."},
    ]
    write_rows("taught.jsonl", [{"messages": greeting}, {"messages": calling, "tools": TOOLS}])
    taught = rollgraph(
        "run sft --data taught.jsonl --out taught --steps 150 --precision f32 --set lr=1e-2 "
        "--set prompts_per_step=2 --set save_every=0 --model",
        REPOSITORY / "tests/fixtures/models/qwen3",
        f"--set=chat_template={TEMPLATE}",
    )
    assert taught.returncode == 0, taught.stderr


class Serve(unittest.TestCase):
    server: subprocess.Popen[str]
    base_url: str
    client: openai.OpenAI

    @classmethod
    def setUpClass(cls) -> None:
        flags = "--port 0 --api-key-env TEST_KEY --served-model-name tiny --precision f32"
        cls.server = subprocess.Popen(
            [ROLLGRAPH, "serve", "--model", MODEL, *flags.split()],
            env=os.environ | {"TEST_KEY": KEY},
            stdout=subprocess.PIPE,
            text=True,
        )
        assert cls.server.stdout
        cls.base_url = cls.server.stdout.readline().strip()
        assert cls.base_url.startswith("http://127.0.0.1:"), cls.base_url
        cls.client = openai.OpenAI(base_url=cls.base_url, api_key=KEY, max_retries=0, timeout=60)

    @classmethod
    def tearDownClass(cls) -> None:
        cls.client.close()
        cls.server.terminate()
        cls.server.communicate(timeout=60)
        assert cls.server.returncode == 0, cls.server.returncode

    def chat(self, messages: Any = HELLO, **more: Any) -> Any:
        settings = {"model": "tiny", "temperature": 0} | more
        return self.client.chat.completions.create(messages=messages, **settings)

    def complete(self, prompt: Any, **more: Any) -> Any:
        return self.client.completions.create(model="tiny", prompt=prompt, **more)

    def test_models(self) -> None:
        [model] = self.client.models.list().data
        self.assertEqual((model.id, model.to_dict()["max_model_len"]), ("tiny", 512))
        self.assertEqual(self.client.models.retrieve("tiny").id, "tiny")

    def test_a_reply_its_usage_and_its_ids(self) -> None:
        self.chat()
        reply = self.chat(extra_body={"return_token_ids": True})
        [choice] = reply.choices
        self.assertEqual((choice.message.content, choice.finish_reason), (GREETING, "stop"))
        prompt, completion = len(reply.prompt_token_ids), len(choice.token_ids)
        usage = reply.usage
        self.assertEqual((usage.prompt_tokens, usage.completion_tokens), (prompt, completion))
        self.assertEqual(usage.total_tokens, prompt + completion)
        self.assertEqual(usage.prompt_tokens_details.cached_tokens, prompt - 1)
        again = self.complete(reply.prompt_token_ids, temperature=0, max_tokens=99)
        self.assertEqual(again.choices[0].text, GREETING)

    def test_stop_and_length(self) -> None:
        cases: list[tuple[dict[str, Any], str, str]] = [
            ({"stop": ["zzz", ", c"]}, "Good day", "stop"),
            ({"max_completion_tokens": 1}, "G", "length"),
        ]
        for more, content, reason in cases:
            [choice] = self.chat(**more).choices
            self.assertEqual((choice.message.content, choice.finish_reason), (content, reason))
            chunks = [chunk.choices[0] for chunk in self.chat(stream=True, **more)]
            self.assertEqual("".join(own.delta.content or "" for own in chunks), content)
            self.assertEqual(chunks[-1].finish_reason, reason)
        endless = self.chat(max_tokens=99, extra_body={"ignore_eos": True})
        self.assertEqual(endless.usage.completion_tokens, 99)

    def test_n_seed_and_sampling_settings(self) -> None:
        def texts(**more: Any) -> list[str]:
            reply = self.complete("?", **{"n": 6, "temperature": 2, "max_tokens": 12} | more)
            self.assertEqual([choice.index for choice in reply.choices], list(range(6)))
            return [choice.text for choice in reply.choices]

        self.assertEqual(texts(seed=1), texts(seed=1))
        self.assertGreater(len(set(texts(seed=1))), 1)
        self.assertNotEqual(texts(seed=1), texts(seed=2))
        self.assertNotEqual(texts(), texts())
        greedy = texts(temperature=0)
        for narrow in [{"top_p": 0.001}, {"top_k": 1}, {"min_p": 1}]:
            self.assertEqual(texts(extra_body=narrow), greedy, narrow)
        self.assertNotEqual(texts(temperature=0, extra_body={"repetition_penalty": 0.01}), greedy)
        streamed = [""] * 6
        for chunk in self.complete("?", n=6, temperature=2, max_tokens=12, seed=1, stream=True):
            streamed[chunk.choices[0].index] += chunk.choices[0].text
        self.assertEqual(streamed, texts(seed=1))

    def test_logprobs(self) -> None:
        entries = self.chat(logprobs=True, top_logprobs=20).choices[0].logprobs.content
        self.assertEqual(b"".join(bytes(own.bytes) for own in entries[:-1]).decode(), GREETING)
        for entry in entries:
            best = entry.top_logprobs[0]
            self.assertEqual((best.token, best.logprob), (entry.token, entry.logprob))
            total = sum(math.exp(own.logprob) for own in entry.top_logprobs)
            self.assertTrue(len(entry.top_logprobs) == 20 and 0.9 < total < 1.0001, total)
        named = {"return_token_ids": True, "return_tokens_as_token_ids": True}
        reply = self.complete(["a", "b"], logprobs=2, max_tokens=3, temperature=0, extra_body=named)
        self.assertEqual(len(reply.choices), 2)
        for choice in reply.choices:
            self.assertEqual(choice.logprobs.tokens, [f"token_id:{n}" for n in choice.token_ids])
            tops = [max(top.values()) for top in choice.logprobs.top_logprobs]
            self.assertEqual(choice.logprobs.token_logprobs, tops)

    def test_tool_calls_and_reasoning_whole_and_streamed(self) -> None:
        with self.client.chat.completions.stream(
            model="tiny",
            messages=QUESTION,
            tools=TOOLS,
            temperature=0,
            stream_options={"include_usage": True},
        ) as stream:
            streamed = stream.get_final_completion()
        whole = self.chat(QUESTION, tools=TOOLS)
        for reply in [whole, streamed]:
            [choice] = reply.choices
            self.assertEqual(
                (choice.finish_reason, choice.message.reasoning), ("tool_calls", "Hm.")
            )
            self.assertEqual(reply.usage.total_tokens, whole.usage.total_tokens)
            [call] = choice.message.tool_calls
            self.assertEqual(call.function.name, "twice")
            self.assertEqual(json.loads(call.function.arguments), {"x": 3})
            result = {"role": "tool", "tool_call_id": call.id, "content": "6"}
            answer = self.chat([*QUESTION, choice.message, result], tools=TOOLS)
            self.assertEqual(answer.choices[0].message.content, "It is 6.")

    def test_errors(self) -> None:
        cases: list[tuple[dict[str, Any], type[openai.APIStatusError], str, str]] = [
            ({"model": "other"}, openai.NotFoundError, "model", "model_not_found"),
            ({"top_p": 2}, openai.BadRequestError, "top_p", "invalid_value"),
            ({"max_tokens": 999}, openai.BadRequestError, "max_tokens", "context_length_exceeded"),
            ({"logit_bias": {5: 9}}, openai.BadRequestError, "logit_bias", "unsupported_parameter"),
        ]
        for more, kind, param, code in cases:
            with self.assertRaises(kind) as caught:
                self.chat(**more)
            self.assertEqual((caught.exception.param, caught.exception.code), (param, code))
        with self.assertRaises(openai.AuthenticationError):
            self.client.with_options(api_key="wrong").models.list()
        with self.assertRaises(openai.APIStatusError) as caught:
            self.complete("a" * (5 << 20))
        self.assertEqual(caught.exception.status_code, 413)

    def test_a_greedy_reply_is_the_same_alone_and_in_a_crowd(self) -> None:
        def ask(number: int) -> Any:
            return self.complete(f"{number}!", temperature=0, logprobs=0).choices[0].to_dict()

        with ThreadPoolExecutor(32) as pool:
            crowd = list(pool.map(ask, range(32)))
        self.assertEqual(crowd, [ask(number) for number in range(32)])

    def test_a_stream_that_is_closed_is_cancelled(self) -> None:
        prompt = list(range(10, 20))
        endless = {"ignore_eos": True}
        with self.complete(prompt, max_tokens=500, n=32, stream=True, extra_body=endless) as stream:
            next(stream)
        # This lasts as long as the stream would have. A finished request is in the prefix cache.
        self.complete([9], max_tokens=500, extra_body=endless)
        reply = self.complete(prompt, max_tokens=1)
        self.assertEqual(reply.usage.prompt_tokens_details.cached_tokens, 0)

    def test_an_agent_of_openai_agents_completes_its_loop(self) -> None:
        agents.set_tracing_disabled(True)
        asked = []

        @agents.function_tool
        def twice(x: int) -> int:
            asked.append(x)
            return 2 * x

        client = openai.AsyncOpenAI(base_url=self.base_url, api_key=KEY)
        agent = agents.Agent(
            name="Doubler",
            model=agents.OpenAIChatCompletionsModel("tiny", client),
            model_settings=agents.ModelSettings(temperature=0),
            tools=[twice],
        )
        self.assertEqual(agents.Runner.run_sync(agent, "Twice 3?").final_output, "It is 6.")
        self.assertEqual(asked, [3])

    def test_openenv_grades_it_tokens(self) -> None:
        report = validate_llm(self.base_url, "tiny", api_key=KEY)
        self.assertEqual((report.ok, report.capture_level), (True, "tokens"), report.findings)
        self.assertEqual((report.logprobs_mode, report.param_fixes), ("processed", []))


class Train(unittest.TestCase):
    def test_an_agent_that_raises_crashes_or_hangs_costs_its_own_episode(self) -> None:
        Path(FOLDER.name, "doubler.py").write_text(AGENT)
        faults = ["hang", "raise", "crash", "none, with its own loop", "none"]
        rows = [{"prompt": "Twice 3?", "fault": fault} for fault in faults]
        write_rows("faults.jsonl", rows)
        write_rows("sound.jsonl", rows[3:])
        done = rollgraph(
            "run agent_grpo --data faults.jsonl --eval-data sound.jsonl --steps 1 --out agent "
            "--set environment=agent:doubler.py:play --set max_turn_tokens=99 --set timeout=3 "
            "--set samples_per_prompt=1 --set shuffle=false --set temperature=0 "
            "--set prompts_per_step=5 --model",
            MODEL,
        )
        self.assertEqual(done.returncode, 0, done.stderr)
        lines = read_rows("agent/rollouts.jsonl")
        self.assertEqual([line["reward"] for line in lines], [None, None, None, 2, 1, 1])
        # `openai-agents` leaves the reasoning out of its history, so its second call starts anew.
        self.assertEqual([line.get("sequence") for line in lines[3:]], [None, 0, 1])
        roles = [turn["role"] for turn in lines[3]["turns"]]
        self.assertEqual(roles, ["assistant", "user", "assistant"])
        [step] = read_rows("agent/metrics.jsonl")
        names = ["tool_errors", "timed_out", "logprob_gap", "eval/success"]
        self.assertEqual([step[name] for name in names], [3, 1, 0, 1])
        self.assertTrue(Path(FOLDER.name, "agent/report.html").is_file())

    def test_check_names_what_is_wrong_with_the_file(self) -> None:
        for source, cause in [
            ("import absent_module", "absent_module"),
            ("def play(row, base_url, api_key): ...", "no function `run`"),
            ("def run(row): ...", "cannot be called"),
            ("def run(row, base_url, api_key): ...", ""),
        ]:
            Path(FOLDER.name, "own.py").write_text(source)
            done = rollgraph("check agent_grpo --set environment=agent:own.py --model", MODEL)
            self.assertEqual(done.returncode, 2 if cause else 0, done.stderr)
            self.assertIn(cause, done.stderr)


if __name__ == "__main__":
    with FOLDER:
        unittest.main(warnings="ignore")
