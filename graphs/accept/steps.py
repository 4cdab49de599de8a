"""Whole GRPO steps in bf16: that they raise the reward, and how long they take."""

import dataclasses
import statistics
from typing import Any

from accept.sizes import Model, Workload
from accept.training import Training
from accept.worker import Context

# The reward starts near 0.25, and cannot exceed 1.
RISE_MIN = 0.3
MEAN_OF_STEPS = 3
NODES = ("generate", "score", "reference", "update")


def learning(context: Context) -> None:
    model = context.sizes.learning_model
    work = context.sizes.learning
    context.note(f"The {model.name} model is rewarded for using a quarter of its words: {work}.")
    rewards = []
    for step in Training(context, model, work, context.options.first_device).steps(export=True):
        rewards.append(step["reward"])
        context.tell(data={name: step.get(name) for name in ("step", "reward", "kl", "grad_norm")})
    first = statistics.mean(rewards[:MEAN_OF_STEPS])
    last = statistics.mean(rewards[-MEAN_OF_STEPS:])
    text = f"reward: {first:.3f} in the first {MEAN_OF_STEPS} steps and {last:.3f} in the last"
    text += f" {MEAN_OF_STEPS} of {work.steps}; it must rise by {RISE_MIN}"
    context.check(last - first >= RISE_MIN, text)


def on_first_device(context: Context) -> None:
    work = context.sizes.timed
    context.note(f"A step is {work}. Times are seconds, and medians after one step to warm up.")
    for model in context.timed_models():
        seconds = time_steps(context, model, work, context.options.first_device)
        most = context.sizes.timed_models[model]
        context.goal(f"{model.name}: seconds a step", seconds, at_most=most)


def on_all_devices(context: Context) -> None:
    work = context.sizes.timed
    count = context.options.device_count
    work = dataclasses.replace(work, prompts_per_step=work.prompts_per_step * count)
    context.note(f"Data parallel, with the batch of `steps` on each device: {work}.")
    time_steps(context, [*context.sizes.timed_models][-1], work, context.options.devices)


def time_steps(context: Context, model: Model, work: Workload, devices: str) -> float:
    """Gives the median step's seconds."""
    steps: list[dict[str, Any]] = []
    for step in Training(context, model, work, devices).steps(export=False):
        steps.append(step)
        context.tell(data={"model": model.name, **step})
        # After every step, so that a time limit loses only the steps to come.
        context.row(model.name, **profile(steps, work))
    lengths = sorted({step["response_tokens"] for step in steps})
    norms = [step["grad_norm"] for step in steps]
    is_sound = all(norms) and all(step["loss"] is not None for step in steps)
    context.check(lengths == [work.new_tokens], f"{model.name}: responses of {lengths} tokens")
    context.check(is_sound, f"{model.name}: finite losses, and gradient norms of {rounded(norms)}")
    return profile(steps, work)["step"]


def profile(steps: list[dict[str, Any]], work: Workload) -> dict[str, Any]:
    warm_up, *timed = steps
    row = {"warm_up": warm_up["time/step"]}
    if not timed:
        return row
    for name in ("step", *NODES):
        row[name] = statistics.median(step[f"time/{name}"] for step in timed)
    row["tokens_per_second"] = work.samples * work.new_tokens / row["step"]
    row["peak_gigabytes"] = max(step["memory/peak_bytes"] for step in steps) / 1e9
    row["logprob_gap"] = max(step.get("logprob_gap") or 0.0 for step in steps)
    return row


def rounded(values: list[float | None]) -> str:
    return ", ".join("null" if value is None else f"{value:.3g}" for value in values)
