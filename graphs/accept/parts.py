"""The parts, in the order in which they run: first those on which the verdict rests most."""

from dataclasses import dataclass

# The parts' limits are for this total. They add up to more, since few parts come near their own.
TIME_LIMIT = 540


@dataclass(frozen=True)
class Part:
    name: str
    # As `module.function`. Only the part's own worker imports the module.
    function: str
    seconds: int
    # The parts whose results it uses.
    needs: tuple[str, ...] = ("doctor",)
    is_for_several: bool = False
    # The part only takes times, so its outcome does not change the verdict.
    is_extra: bool = False


TRAINS = ("doctor", "models")

PARTS = [
    Part("doctor", "doctor.small_shapes", 100, needs=()),
    Part("real-shapes", "doctor.real_shapes", 60),
    Part("models", "models.write_all", 90),
    Part("replay-f32", "replay.in_f32", 80, TRAINS),
    Part("replay-bf16", "replay.in_bf16", 70, TRAINS),
    Part("learning", "steps.learning", 40, TRAINS),
    Part("steps", "steps.on_first_device", 160, TRAINS),
    Part("long-context", "bench.long_context", 50, is_extra=True),
    Part("collectives", "doctor.collectives", 100, is_for_several=True),
    Part("parallel-replay", "replay.on_all_devices", 80, TRAINS, is_for_several=True),
    Part("sanitizer", "sanitizer.sanitize", 120),
    Part("kernel-times", "kernel_times.compare", 60),
    Part("parallel-steps", "steps.on_all_devices", 80, TRAINS, is_for_several=True),
    Part("trl", "trl_steps.compare", 200, (*TRAINS, "steps"), is_extra=True),
    Part("planner", "bench.planner", 90, TRAINS, is_extra=True),
    Part("ncu", "ncu.profile", 50, ("doctor", "kernel-times"), is_extra=True),
]

BY_NAME = {part.name: part for part in PARTS}
