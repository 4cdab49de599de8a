"""The table's rows: what each one runs, and how its figure is worked out."""

import json
import statistics
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

import processes
from floor import Peaks, floor_of
from llama_cpp import LlamaCpp
from processes import Failure, note_seconds
from systems import HERE, Measurement, Systems, fastest_precision
from workloads import Workload

LORA_MEMORY_GB = 8


class Row(NamedTuple):
    workload: str
    figure: str
    ours: str
    other: str = ""
    others: str = ""
    ratio: str = ""


@dataclass
class Figures:
    systems: Systems
    model: str | None
    llama_bench: list[str]
    trial: bool

    def grpo(self) -> Iterator[Row]:
        """2 prompts × 8 samples × 64 new tokens on SmolLM2-135M-Instruct, against TRL"""
        yield from self.with_floor("GRPO", self.work())

    def compiled(self) -> Iterator[Row]:
        """the same, against TRL with torch.compile, once that has warmed up"""
        yield self.against_trl("GRPO", self.work(compiled=True))

    def memory(self) -> Iterator[Row]:
        """GRPO's peak resident set, against TRL's with the default allocator"""
        ours = self.systems.rollgraph(self.work())
        trl = self.systems.trl_untuned(self.work())
        mib = [run.peak_bytes / 2**20 for run in [ours, trl]]
        yield compared("GRPO", "peak MiB", mib[0], f"TRL ({trl.settings})", mib[1], ",.0f")

    def dpo(self) -> Iterator[Row]:
        """4 pairs, against TRL"""
        yield from self.with_floor("DPO", self.work(graph="dpo", prompts_per_step=4))

    def second_model(self) -> Iterator[Row]:
        """GRPO on SmolLM2-360M-Instruct, against TRL"""
        work = self.work(model="HuggingFaceTB/SmolLM2-360M-Instruct", timed_steps=2)
        yield from self.with_floor("GRPO, SmolLM2-360M", work)

    def long_responses(self) -> Iterator[Row]:
        """GRPO with 512 new tokens, against TRL"""
        work = self.work(new_tokens=512, timed_steps=2)
        # TRL keeps 1.65 MB a token for the backward pass: 16 GB in one batch, beside its models.
        yield from self.with_floor("GRPO, 512-token responses", work, micro_batches=2)

    def many_samples(self) -> Iterator[Row]:
        """GRPO on 20 prompts in one step, against the same prompts in ten steps"""
        large = self.work(prompts_per_step=20, timed_steps=2, distinct_rows=20)
        small = replace(large, prompts_per_step=2, timed_steps=10)
        ours, other = (
            statistics.mean(self.systems.rollgraph(work).timed()) / work.samples
            for work in [large, small]
        )
        name, against = (f"{work.samples} samples a step" for work in [large, small])
        yield compared(f"GRPO, {name}", "s a sample", ours, f"Rollgraph, {against}", other, ".3f")

    def generation(self) -> Iterator[Row]:
        """16 and 64 responses of 64 tokens to one prompt, against llama.cpp"""
        # Both compute the prompt once and then decode. Only Rollgraph's time includes sampling the
        # tokens and their log-probabilities: llama.cpp's benchmark feeds itself random ones.
        models = self.model_files("gguf")
        for batch in [16, 64]:
            work = self.work(graph=str(HERE / "generate.toml"), prompts_per_step=1, distinct_rows=1)
            work = replace(work, samples_per_prompt=batch)
            run = self.systems.rollgraph(work)
            with (run.folder / "rollouts.jsonl").open(encoding="utf-8") as rollouts:
                prompt_tokens = len(json.loads(next(rollouts))["prompt_ids"])
            seconds, settings = LlamaCpp(self.llama_bench, models, work, prompt_tokens).fastest()
            name = f"Generation ({run.settings}), batch {batch}"
            figure = f"s for a prompt of {prompt_tokens} and responses of {work.new_tokens} tokens"
            ours = statistics.median(run.timed("time/generate"))
            yield compared(name, figure, ours, f"llama.cpp ({settings})", seconds, ".2f")

    def logprob_gap(self) -> Iterator[Row]:
        """the largest gap between sampler and trainer in three short steps, by placement"""
        work = self.work(samples_per_prompt=2, new_tokens=8, timed_steps=2)
        for name, (devices, sampler, trainer) in LAYOUTS.items():
            placement = self.systems.new_folder() / "placement.toml"
            # Left to itself, the trainer would reuse the activation cache: no test at all.
            placement.write_text(
                f"[groups]\nall = {list(range(devices))}\n[nodes]\n"
                f'default = {{ group = "all", {sampler} = {devices} }}\n'
                f"update = {{ {trainer} = {devices}, recompute = true }}\n"
            )
            flags = [f"--devices=cpu:{devices}", f"--placement={placement}"]
            runs = [self.systems.rollgraph(work, *flags, precision=p) for p in ["f32", "bf16"]]
            gaps = ", ".join(f"{largest_gap(run):.2g} ({run.settings})" for run in runs)
            yield Row(f"GRPO, {name}", "`logprob_gap`", gaps)

    def lora(self) -> Iterator[Row]:
        """a GRPO step with LoRA of rank 16 on Qwen2.5-1.5B's shape, with random weights"""
        folder = self.model_files("shape")
        precision = fastest_precision()
        if self.trial:
            config = json.loads((folder / "config.json").read_text())
            tiny = {"hidden_size": 48, "intermediate_size": 64, "num_hidden_layers": 2}
            (folder / "config.json").write_text(json.dumps(config | tiny))
        work = replace(self.work(timed_steps=1), model=str(folder))
        out = self.systems.new_folder()
        command = [self.systems.binary, "bench", *self.systems.arguments(work), "--random-weights"]
        command += ["--set=lora_rank=16", f"--memory={LORA_MEMORY_GB}GB", "--placement=colocated"]
        command += [f"--precision={precision}", f"--steps={work.timed_steps}", f"--out={out}"]
        gigabytes = processes.run(command) / 1e9
        [measured] = json.loads((out / "bench.json").read_text())
        note_seconds("Rollgraph, LoRA", measured["each_step_seconds"])
        name = f"GRPO ({precision}), LoRA, Qwen2.5-1.5B's shape"
        yield compared(name, "peak GB", gigabytes, "the limit", LORA_MEMORY_GB, ".2f")
        yield Row(name, "s a step", f"{measured['step_seconds']:.2f}")

    def experts(self) -> Iterator[Row]:
        """1 prompt × 8 samples × 32 new tokens on Granite 3.1 1B-A400M with LoRA, against TRL"""
        model = "ibm-granite/granite-3.1-1b-a400m-instruct"
        work = self.work(
            model=model, prompts_per_step=1, new_tokens=32, timed_steps=1, lora_rank=16
        )
        # TRL keeps about 10 MB a token for the backward pass, beside two copies of the experts.
        yield self.against_trl("GRPO, Granite MoE, LoRA", work, micro_batches=2)

    def images(self) -> Iterator[Row]:
        """1 prompt with a new image × 8 samples × 32 new tokens on SmolVLM-256M, against TRL"""
        model = "HuggingFaceTB/SmolVLM-256M-Instruct"
        work = self.work(
            model=model, prompts_per_step=1, new_tokens=32, timed_steps=1, has_images=True
        )
        yield self.against_trl("GRPO, SmolVLM-256M, frozen tower", work)

    def work(self, **sizes: Any) -> Workload:
        work = Workload(**sizes)
        work = replace(work, model=self.model or work.model)
        return replace(work, samples_per_prompt=2, new_tokens=4) if self.trial else work

    def against_trl(self, name: str, work: Workload, micro_batches: int = 1) -> Row:
        ours = self.systems.rollgraph(work)
        trl = self.systems.trl(work, micro_batches)
        name = f"{name} ({ours.settings})"
        other = f"TRL ({trl.settings})"
        figure = f"s a step, median of {work.timed_steps}"
        return compared(name, figure, ours.seconds, other, trl.seconds, ".2f")

    def with_floor(self, name: str, work: Workload, micro_batches: int = 1) -> Iterator[Row]:
        """The row against TRL and, for the workload's own model in f32, those against the floor."""
        ours = self.systems.rollgraph(work)
        has_floor = ours.settings == "f32" and not self.model
        # The peaks are measured straight afterwards, since a shared host's speed drifts.
        peaks = Peaks.measure(self.systems) if has_floor else None
        yield self.against_trl(name, work, micro_batches)
        if peaks is None:
            return
        floor = floor_of(ours, work, peaks)
        rates = (
            f"{peaks.flops_per_second / 1e9:.0f} GFLOP/s, {peaks.bytes_per_second / 1e9:.1f} GB/s"
        )
        terms = f"{floor.arithmetic:.2f} + {floor.decoding_reads:.2f} + {floor.optimizer:.2f}"
        for other, least in [(f"{rates}: {terms}", floor.total), ("overlapped", floor.overlapped)]:
            yield compared(name, "s a step", ours.seconds, f"the floor ({other})", least, ".2f")

    def model_files(self, action: str) -> Path:
        folder = self.systems.new_folder()
        script = [self.systems.python, HERE / "model_files.py"]
        processes.run([*script, action, self.work().model, folder])
        return folder


# The devices, and the axis along which the sampler and the trainer use them.
LAYOUTS = {
    "one device": (1, "dp", "dp"),
    "data parallel": (2, "dp", "dp"),
    "pipeline parallel": (2, "pp", "pp"),
    "tensor parallel": (2, "tp", "tp"),
    "only the sampler tensor parallel": (2, "tp", "dp"),
}
FIGURES: dict[str, Callable[[Figures], Iterator[Row]]] = {
    "grpo": Figures.grpo,
    "compiled": Figures.compiled,
    "memory": Figures.memory,
    "dpo": Figures.dpo,
    "360m": Figures.second_model,
    "long": Figures.long_responses,
    "samples": Figures.many_samples,
    "generation": Figures.generation,
    "gap": Figures.logprob_gap,
    "lora": Figures.lora,
    "moe": Figures.experts,
    "images": Figures.images,
}


def compared(name: str, figure: str, ours: float, other: str, others: float, style: str) -> Row:
    ratio = f"{others / ours:.2f}"
    return Row(name, figure, format(ours, style), other, format(others, style), ratio)


def largest_gap(run: Measurement) -> float:
    if not all("logprob_gap" in step for step in run.steps):
        raise Failure("a step reported no `logprob_gap`")
    return float(max(step["logprob_gap"] for step in run.steps))
