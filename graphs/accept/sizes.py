"""The models and the batches, at their real sizes and at those of a rehearsal."""

from dataclasses import dataclass, replace


@dataclass(frozen=True)
class Model:
    """A Qwen model with tied embeddings."""

    name: str
    layers: int
    hidden: int
    intermediate: int
    heads: int
    kv_heads: int
    vocab: int
    # The free memory on a GPU below which it is not tried.
    gigabytes_min: int = 0
    # Only Qwen3 has heads of another size than `hidden / heads`.
    head_dim: int | None = None


@dataclass(frozen=True)
class Workload:
    prompts_per_step: int
    samples_per_prompt: int
    prompt_tokens: int
    new_tokens: int
    steps: int
    lr: float

    @property
    def samples(self) -> int:
        return self.prompts_per_step * self.samples_per_prompt

    def __str__(self) -> str:
        return (
            f"{self.prompts_per_step} prompts of {self.prompt_tokens} tokens, "
            f"{self.samples_per_prompt} responses to each, {self.new_tokens} tokens a response"
        )


@dataclass(frozen=True)
class Sizes:
    learning_model: Model
    learning: Workload
    replay_model: Model
    replay: Workload
    # Each with the goal for its step on an H100, in seconds. The one that matters most is first.
    timed_models: dict[Model, float]
    # The timed workload, whose first step is a warm-up.
    timed: Workload
    # For training alone. It needs no files but its config.
    long_model: Model
    long: Workload
    # Disk space for the models, and for one that a run exports.
    disk_gigabytes: int

    @property
    def models(self) -> list[Model]:
        return list(dict.fromkeys([self.learning_model, self.replay_model, *self.timed_models]))


# The shapes of Qwen2.5-0.5B and Qwen2.5-1.5B.
SMALL = Model("0.5B", 24, 896, 4864, heads=14, kv_heads=2, vocab=151_936, gigabytes_min=20)
MEDIUM = Model("1.5B", 28, 1536, 8960, heads=12, kv_heads=2, vocab=151_936, gigabytes_min=60)

REAL = Sizes(
    # Random weights know no words, so to learn in seconds a model needs a small vocabulary.
    learning_model=Model("9M", 4, 448, 1216, heads=7, kv_heads=1, vocab=256),
    learning=Workload(8, 8, prompt_tokens=12, new_tokens=16, steps=40, lr=3e-4),
    replay_model=SMALL,
    replay=Workload(8, 4, prompt_tokens=150, new_tokens=80, steps=1, lr=10.0),
    timed_models={MEDIUM: 10.0, SMALL: 4.0},
    timed=Workload(64, 8, prompt_tokens=128, new_tokens=512, steps=3, lr=1e-6),
    long_model=Model("Qwen3-0.6B", 28, 1024, 3072, 16, 8, 151_936, gigabytes_min=30, head_dim=128),
    long=Workload(4, 1, prompt_tokens=16, new_tokens=16_368, steps=3, lr=1e-6),
    disk_gigabytes=8,
)

TINY = Model("tiny", 1, 56, 40, heads=7, kv_heads=1, vocab=32)

REHEARSAL = Sizes(
    learning_model=TINY,
    learning=Workload(2, 8, prompt_tokens=2, new_tokens=3, steps=16, lr=1e-2),
    replay_model=replace(TINY, name="tiny-2-layers", layers=2),
    replay=Workload(4, 4, prompt_tokens=6, new_tokens=4, steps=1, lr=1.0),
    timed_models={replace(TINY, name="tiny-2-layers", layers=2): 10.0, TINY: 4.0},
    timed=Workload(2, 4, prompt_tokens=3, new_tokens=3, steps=2, lr=1e-6),
    long_model=replace(TINY, head_dim=8),
    long=Workload(2, 1, prompt_tokens=2, new_tokens=6, steps=2, lr=1e-6),
    disk_gigabytes=0,
)
