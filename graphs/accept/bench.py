"""The goals that `rollgraph bench` measures: training at a long context, and the planner's estimate."""

import json
import shutil
import subprocess
from pathlib import Path
from typing import Any

from accept import models
from accept.training import Training
from accept.worker import Context, NotRun

# prime-rl's published rate for Qwen3-0.6B at 16K tokens on one H100, and the goal against it.
PEER_TOKENS_PER_SECOND = 11_900.0
SPEED_UP_MIN = 2
PLANNER_ERROR_MAX = 0.2
# A model with no tokenizer takes four bytes as a token.
TOKEN_BYTES = 4


def long_context(context: Context) -> None:
    model = context.sizes.long_model
    work = context.sizes.long
    if shortage := context.shortage(model.gigabytes_min):
        raise NotRun(shortage)
    tokens = work.prompt_tokens + work.new_tokens
    context.note(f"Training alone: {work.samples} sequences of {tokens} tokens in a step.")
    folder = context.scratch / "long-model"
    folder.mkdir(exist_ok=True)
    qwen3 = {"architectures": ["Qwen3ForCausalLM"], "model_type": "qwen3"}
    config = models.config(model) | qwen3 | {"head_dim": model.head_dim}
    (folder / "config.json").write_text(json.dumps(config))
    # No two rows begin alike, so none shares another's work.
    rows = [
        {
            "prompt": str(row).ljust(TOKEN_BYTES * work.prompt_tokens, "x"),
            "completion": "y" * TOKEN_BYTES * work.new_tokens,
        }
        for row in range(work.steps * work.samples)
    ]
    data = context.scratch / "long.jsonl"
    data.write_text("".join(json.dumps(row) + "\n" for row in rows))
    words = ["sft", f"--model={folder}", f"--data={data}", "--random-weights", "--precision=bf16"]
    words += [f"--devices={context.options.first_device}", f"--steps={work.steps - 1}"]
    words += [f"--set=prompts_per_step={work.samples}", f"--set=max_new_tokens={work.new_tokens}"]
    result = bench(context, words)
    rate = work.samples * tokens / result["step_seconds"]
    context.row(
        model.name,
        step=result["step_seconds"],
        tokens_per_second=rate,
        share_of_peak=result["roofline"]["update"]["share_of_peak"],
        peak_gigabytes=result["peak_bytes"] / 1e9,
    )
    least = SPEED_UP_MIN * PEER_TOKENS_PER_SECOND
    context.goal(f"{model.name} at {tokens} tokens: tokens a second", rate, at_least=least)


def planner(context: Context) -> None:
    work = context.sizes.timed
    context.note(
        "One step of `steps` again, after one to warm up. The planner has the rates that it measures\n"
        "on this device, and a share is of the larger of its peaks, for arithmetic and for memory."
    )
    for model in context.timed_models():
        training = Training(context, model, work, context.options.first_device)
        result = bench(context, [*training.job(), "--steps=1"])
        seconds = result["step_seconds"]
        predicted = result["predicted_seconds"]
        context.row(f"{model.name} step", seconds=seconds, predicted=predicted)
        for node, useful in result["roofline"].items():
            times = result["nodes"][node]
            context.row(
                f"{model.name} {node}",
                seconds=times["seconds"],
                predicted=times["predicted_seconds"],
                share_of_peak=useful["share_of_peak"],
            )
        error = abs(predicted / seconds - 1)
        context.goal(f"{model.name}: the planner's error", error, at_most=PLANNER_ERROR_MAX)


def bench(context: Context, words: list[Any]) -> Any:
    out = Path(context.scratch, "bench")
    shutil.rmtree(out, ignore_errors=True)
    command = [context.options.binary, "bench", *words, "--placement=colocated", f"--out={out}"]
    context.start(command, {}, stdout=subprocess.DEVNULL).wait()
    return json.loads((out / "bench.json").read_text())[0]
