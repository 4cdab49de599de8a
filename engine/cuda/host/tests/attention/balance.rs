//! How evenly the fast kernels' work is cut into thread blocks at real shapes, by the dry run's count.

use std::collections::BTreeMap;

use rollgraph_cuda_host::dry_run;
use rollgraph_device::{Buffer, DType, Device, Heads, Precision, Qkv, Segment, SegmentNode};

use crate::batch::Cache;

/// Qwen2.5 at 0.5B, 1.5B and 7B.
const HEADS: [Heads; 3] = [Heads::new(2, 7, 64), Heads::new(2, 6, 128), Heads::new(4, 7, 128)];
const PROMPT_TOKENS: usize = 128;
const SAMPLES: usize = 8;

fn open() -> Box<dyn Device> {
    let gpus = dry_run::gpus::<80_000_000_000>("cuda:0").unwrap();
    gpus.open(0, Precision::Bf16, None).unwrap()
}

/// Prompts, each with its samples of `tokens`.
fn groups(prompts: usize, tokens: usize) -> Vec<(Option<usize>, usize)> {
    let group = |prompt: usize| {
        [(None, PROMPT_TOKENS)].into_iter().chain([(Some(prompt * (SAMPLES + 1)), tokens); SAMPLES])
    };
    (0..prompts).flat_map(group).collect()
}

fn inputs(gpu: &dyn Device, heads: Heads, tokens: usize) -> Qkv<Buffer> {
    let [q, k, v] = [heads.group, 1, 1]
        .map(|group| gpu.scratch_of(tokens * heads.kv * group * heads.dim, DType::Bf16));
    Qkv { q, k, v }
}

/// The kernels launched since the last call, of which none may have a block far above its mean.
#[track_caller]
fn balanced_kernels(what: &str) -> BTreeMap<&'static str, dry_run::KernelTimes> {
    let kernels = dry_run::take_counts().remove(0).nodes.remove(0).kernels;
    for (name, times) in &kernels {
        assert!(times.largest_block <= 4.0, "{what}: {name}: {times:?}");
    }
    kernels
}

#[test]
fn no_block_of_a_training_pass_has_more_than_four_times_the_mean_work() {
    let gpu = open();
    for heads in HEADS {
        for prompts in [1, 4, 16] {
            let tree = groups(prompts, 511);
            let mut cache = Cache::new(&*gpu, heads, false);
            let segments = cache.segments(&tree);
            let x = inputs(&*gpu, heads, segments[segments.len() - 1].rows.end);
            let y = cache.attend(&segments, &x);
            let nodes =
                Vec::from_iter(tree.iter().zip(segments).map(
                    |((parent, _), Segment { rows, .. })| SegmentNode { parent: *parent, rows },
                ));
            gpu.attend_backward(heads, &nodes, x.as_ref(), y.as_ref(), &x.q, None);
            let kernels = balanced_kernels(&format!("{prompts} prompts, {heads:?}"));
            assert!(kernels["flash_keys_backward"].largest_block > 1.0);
        }
    }
}

#[test]
fn a_decode_pass_is_as_even_and_reads_each_prompt_once() {
    let gpu = open();
    for heads in HEADS {
        for (prompts, tokens) in [(64, 1), (64, 256), (64, 511), (8, 1), (8, 511), (1, 8000)] {
            let tree = groups(prompts, tokens);
            let mut cache = Cache::new(&*gpu, heads, false);
            let responses =
                cache.segments(&tree).into_iter().filter(|own| own.first_position() > 0);
            let step = Vec::from_iter(
                (0..).zip(responses).map(|(row, own)| Segment { rows: row..row + 1, ..own }),
            );
            cache.attend(&step, &inputs(&*gpu, heads, step.len()));
            let what = format!("{prompts} prompts at token {tokens}, {heads:?}");
            let read_bytes = balanced_kernels(&what)["flash_decode"].bytes as usize;
            let token_bytes = DType::Bf16.bytes(2 * heads.kv * heads.dim);
            let once = prompts * (PROMPT_TOKENS + SAMPLES * tokens) * token_bytes;
            let for_each_sample = step.len() * (PROMPT_TOKENS + tokens) * token_bytes;
            // The rest are queries and partial results, of which few tokens have many.
            assert!(once < read_bytes, "{what}");
            assert!(prompts < 64 || read_bytes < once.midpoint(for_each_sample), "{what}");
        }
    }
}
