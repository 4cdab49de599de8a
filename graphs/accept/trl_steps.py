"""The steps that Rollgraph was timed on, taken by TRL."""

import dataclasses
import gc
import statistics

from accept import task
from accept.sizes import Model
from accept.training import KL_COEF
from accept.worker import Context, Failed, Skipped, missing

# Responses in a micro-batch, by whether the GPU has `LARGE_GPU_GIGABYTES` free.
MICRO_BATCH = {True: 16, False: 4}
LARGE_GPU_GIGABYTES = 60
# One step to warm up and one to time, since each takes most of a minute.
STEPS = 2
SPEED_UP_MIN = 5


def compare(context: Context) -> None:
    if obstacle := missing("transformers", "trl", "datasets") or context.torch_obstacle():
        raise Skipped(obstacle)
    import torch
    import transformers
    import trl

    context.tell(facts={"TRL": f"{trl.__version__}, with transformers {transformers.__version__}"})
    context.note(
        "The batch of `steps`. TRL holds weights and optimizer in bf16, recomputes nothing, and\n"
        "generates with transformers, not vLLM. A ratio above 1 is in Rollgraph's favour."
    )
    for model in context.timed_models():
        time_steps(context, model)
        gc.collect()
        torch.cuda.empty_cache()


def time_steps(context: Context, model: Model) -> None:
    import datasets
    import transformers
    import trl

    from accept import trl_peer

    work = dataclasses.replace(context.sizes.timed, steps=STEPS)
    folder = str(context.model_folder(model))
    ours = context.earlier_rows("steps").get(model.name, {}).get("step")

    def tell() -> None:
        warm_up, *timed = steps = stopwatch.steps
        if (length := steps[-1]["response_tokens"]) != work.new_tokens:
            raise Failed(f"TRL sampled responses of {length} tokens, not {work.new_tokens}")
        context.row(model.name, trl_warm_up=warm_up["time/step"])
        if timed:
            seconds = statistics.median(step["time/step"] for step in timed)
            ratio = seconds / ours if ours else None
            context.row(model.name, trl_step=seconds, rollgraph_step=ours, ratio=ratio)
            if ratio:
                context.goal(f"{model.name}: times as fast as TRL", ratio, at_least=SPEED_UP_MIN)

    micro_batches = max(1, work.samples // MICRO_BATCH[not context.shortage(LARGE_GPU_GIGABYTES)])
    out = str(context.scratch / "trl-run")
    device = context.options.torch_device
    common = trl_peer.settings(out, work.steps, work.lr, "bf16", micro_batches, device)
    count = work.steps * work.prompts_per_step
    rows = task.rows(task.prompts(count, work.prompt_tokens, model.vocab, vary=False))
    stopwatch = trl_peer.Stopwatch(tell)
    trainer = trl.GRPOTrainer(
        folder,
        task.share_wanted,
        args=trl_peer.grpo_config(work, KL_COEF, common),
        train_dataset=datasets.Dataset.from_list(rows),
        # By the model's type, transformers would take Qwen's own kind of tokenizer.
        processing_class=transformers.PreTrainedTokenizerFast.from_pretrained(folder),
        callbacks=[stopwatch],
    )
    trainer.train()
    if len(stopwatch.steps) != work.steps:
        raise Failed(f"TRL took {len(stopwatch.steps)} steps, not {work.steps}")
