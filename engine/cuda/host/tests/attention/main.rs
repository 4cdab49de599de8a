//! The attention kernels' own source on the stand-in, against the CPU.

mod balance;
mod batch;
mod replay;
mod stand_in;

use std::process::Command;

use rollgraph_cpu::Cpu;
use rollgraph_cuda_host::dry_run;
use rollgraph_device::{
    Device, Heads, KernelShape, PAGE_TOKENS, PagePool, Precision, Segment, mix,
};

use crate::batch::{Cache, Tree, all_passes, open, read, windowed};

/// Two prompts with responses, and a sequel to one of those.
const SHARED: Tree =
    &[(None, 70), (Some(0), 90), (Some(0), 1), (Some(0), 4), (Some(1), 5), (None, 3), (Some(5), 9)];
/// The same rows in another tree, which must not get the tables of the first.
const CHAIN: Tree =
    &[(None, 70), (Some(0), 90), (Some(1), 1), (Some(2), 4), (Some(3), 5), (None, 3), (None, 9)];
const SHORT: Tree = &[(None, 66), (Some(0), 3), (Some(0), 1), (Some(0), 2)];
const TINY: Tree = &[(None, 18), (Some(0), 3), (Some(0), 1)];

/// Heads with a scale and a soft cap of their own. The tests give these heads sinks too.
fn capped(heads: Heads) -> Heads {
    Heads { scale: Some(1.5 * heads.scale()), soft_cap: Some(2.0), ..heads }
}

/// Compares each case with the CPU's, to within a share `limit` of each result's largest value.
#[track_caller]
fn assert_agree(precision: Precision, limit: f32, cases: &[(Heads, Tree)]) {
    let gpu = open(precision, false);
    let cpu = Cpu::new(1, Precision::F32);
    for &(heads, tree) in cases {
        let [found, due] = [&*gpu, &cpu]
            .map(|device| all_passes(Cache::new(device, heads, heads.soft_cap.is_some()), tree));
        for (index, (found, due)) in found.iter().zip(&due).enumerate() {
            let largest = due.iter().fold(0.0_f32, |most, value| most.max(value.abs()));
            let is_far = |(found, due): &(&f32, &f32)| {
                (*found - *due).abs() > limit * largest || found.is_nan() || due.is_nan()
            };
            assert!(found.len() == due.len() && largest > 0.0, "{heads:?}: result {index}");
            let far = found.iter().zip(due).find(is_far);
            assert_eq!(far, None, "{heads:?}: result {index}, of up to {largest}");
        }
    }
}

#[test]
fn the_plain_kernels_give_shared_keys_the_gradients_of_all_their_readers() {
    // With 7 queries a token, the readers of a prompt are cut into parts, some within a response.
    let cases = [
        (Heads::new(2, 7, 6), SHARED),
        (Heads::new(1, 7, 6), CHAIN),
        (windowed(40, capped(Heads::new(1, 3, 7))), SHARED),
    ];
    assert_agree(Precision::F32, 2e-5, &cases);
}

#[test]
fn other_tile_sizes_give_the_same_results_and_a_warning() {
    for sizes in ["16x64", "112x24"] {
        let test = "the_plain_kernels_give_shared_keys_the_gradients_of_all_their_readers";
        let mut command = Command::new(std::env::current_exe().unwrap());
        command.args(["--exact", test, "--nocapture"]).env("ROLLGRAPH_ATTENTION_TILES", sizes);
        let output = command.output().unwrap();
        let said = String::from_utf8([output.stdout, output.stderr].concat()).unwrap();
        assert!(output.status.success() && said.contains("1 passed"), "{said}");
        assert!(said.contains(&format!("warning: attention's tiles are {sizes}")), "{said}");
    }
}

#[test]
fn the_plain_kernels_take_heads_of_up_to_512_values_in_both_precisions() {
    let wide = [(Heads::new(1, 2, 256), TINY), (capped(Heads::new(1, 1, 300)), TINY)];
    assert_agree(Precision::F32, 2e-5, &wide);
    let cases = [(Heads::new(1, 2, 512), TINY), (windowed(9, capped(Heads::new(2, 2, 5))), SHORT)];
    assert_agree(Precision::Bf16, 1e-2, &cases);
}

#[test]
fn the_fast_kernels_agree_with_the_cpu_and_have_no_bank_conflicts() {
    let cases = [
        (Heads::new(2, 7, 16), SHARED),
        (Heads::new(1, 7, 16), CHAIN),
        (windowed(40, capped(Heads::new(2, 3, 8))), SHARED),
        (windowed(2, Heads::new(1, 70, 8)), &[(None, 2), (Some(0), 2), (None, 1)]),
        (Heads::new(1, 40, 24), TINY),
        (capped(Heads::new(1, 2, 64)), SHORT),
        (Heads::new(1, 6, 128), SHORT),
        (Heads::new(1, 1, 128), &[(None, 135), (Some(0), 2)]),
        (Heads::new(1, 1, 200), SHORT),
        (windowed(50, Heads::new(1, 2, 256)), SHORT),
    ];
    assert_agree(Precision::Bf16, 1e-2, &cases);
    assert_eq!(rollgraph_cuda_host::take_bank_conflicts(), 0);
}

#[test]
fn decoding_splits_long_contexts_and_more_tokens_than_a_tile_holds() {
    let mut tree = vec![(None, 300)];
    tree.extend([(Some(0), 1); 70]);
    tree.push((Some(0), 200));
    assert_agree(Precision::Bf16, 1e-2, &[(capped(Heads::new(1, 1, 8)), &tree)]);
}

#[test]
fn random_trees_agree_with_the_cpu() {
    let seeds = std::env::var("ROLLGRAPH_TEST_TREES").map_or(4, |count| count.parse().unwrap());
    for seed in 0..seeds {
        let mut draws = (0..).map(|draw| mix(seed, draw) as usize);
        let mut below = |bound: usize| draws.next().unwrap() % bound;
        let mut tree = vec![(None, 1 + below(70)), (Some(0), 2)];
        for index in 2..3 + below(6) {
            let longest = [1, 10, 150][below(3)];
            tree.push(((below(5) > 0).then(|| below(index)), 1 + below(longest)));
        }
        let mut heads = Heads::new(1 + below(2), 1 + below(4), [6, 8, 16, 32][below(4)]);
        heads.window = (below(2) > 0).then(|| 2 + below(90));
        let heads = if below(2) > 0 { capped(heads) } else { heads };
        assert_agree(Precision::Bf16, 2e-2, &[(heads, &tree)]);
    }
}

#[test]
fn gradients_have_the_same_bits_every_time() {
    // The stand-in runs the threads of every other block in reverse, and this shifts which.
    let gpu = open(Precision::Bf16, false);
    let run = || all_passes(Cache::new(&*gpu, Heads::new(1, 7, 8), true), SHARED);
    let first = run();
    for _ in 0..2 {
        assert_eq!(run(), first);
        gpu.scale(&mut gpu.cleared(1), 2.0);
    }
}

#[test]
fn with_batch_invariance_a_row_has_the_same_bits_decoded_prefilled_and_trained() {
    const TOKENS: usize = 140;
    // The output of one sequence that is given in chunks of these lengths, each in new pages.
    let outputs = |gpu: &dyn Device, heads, chunks: &[usize]| {
        let mut cache = Cache::new(gpu, heads, true);
        let mut context = Vec::new();
        let mut values = Vec::new();
        let mut position = 0;
        for &len in chunks {
            context = cache.extended(&context, len);
            let x = cache.inputs(&Vec::from_iter(position..position + len));
            let y = cache.attend(&[Segment { rows: 0..len, context: context.clone() }], &x);
            values.push([&y.values, &y.logsumexp.unwrap()].map(|result| read(gpu, result)));
            position += len;
        }
        [0, 1].map(|at| Vec::from_iter(values.iter().flat_map(|own| &own[at]).map(|x| x.to_bits())))
    };
    let chunks = [[37, 25].as_slice(), &[1; 4], &[60], &[1; 14]].concat();
    for (precision, dim) in [(Precision::Bf16, 16), (Precision::Bf16, 6), (Precision::F32, 8)] {
        let gpu = open(precision, true);
        for heads in [Heads::new(1, 3, dim), windowed(50, capped(Heads::new(1, 3, dim)))] {
            assert!(
                outputs(&*gpu, heads, &chunks) == outputs(&*gpu, heads, &[TOKENS]),
                "{heads:?}"
            );
        }
    }
    let usual = open(Precision::Bf16, false);
    let heads = Heads::new(1, 3, 16);
    assert!(outputs(&*usual, heads, &chunks) != outputs(&*usual, heads, &[TOKENS]));
}

#[test]
fn the_fast_kernels_pass_their_check_at_the_start() {
    let gpu = open(Precision::Bf16, false);
    let heads = windowed(4096, capped(Heads::new(4, 7, 16)));
    let run = || all_passes(Cache::new(&*gpu, Heads::new(1, 2, 8), false), SHORT);
    let before = run();
    gpu.check_kernels(&[KernelShape::Attention(heads)]).unwrap();
    // The plain kernels round differently.
    assert_eq!(run(), before);
}

#[test]
fn a_token_of_kv_takes_two_bytes_a_value_in_bf16() {
    let heads = Heads::new(2, 6, 128);
    for (precision, bytes) in [(Precision::Bf16, 2), (Precision::F32, 4)] {
        let gpu = open(precision, false);
        let mut pool = PagePool::with_pages(&*gpu, heads.page_len(), 3);
        let token_values = 2 * heads.kv * heads.dim;
        assert_eq!(gpu.used_and_peak_bytes().0, 3 * PAGE_TOKENS * token_values * bytes);
        // A released page's memory is used again, and a slab goes with its last page.
        pool.release(1);
        pool.allocate(&*gpu, [7]);
        assert_eq!(gpu.used_and_peak_bytes().1, gpu.used_and_peak_bytes().0);
        assert_eq!(gpu.used_and_peak_bytes().1, 3 * PAGE_TOKENS * token_values * bytes);
        [0, 2, 7].into_iter().for_each(|page| pool.release(page));
        assert_eq!(gpu.used_and_peak_bytes().0, 0);
    }
}

#[test]
fn the_layers_of_a_pass_share_their_tables_also_where_their_windows_alternate() {
    let gpus = dry_run::gpus::<80_000_000_000>("cuda:0").unwrap();
    let gpu = gpus.open(0, Precision::Bf16, None).unwrap();
    let heads = Heads::new(1, 2, 8);
    let mut cache = Cache::new(&*gpu, heads, false);
    let segments = cache.segments(TINY);
    let x = cache.inputs(&Vec::from_iter(0..22));
    let mut uploads_of_two_layers = || {
        dry_run::take_counts();
        for heads in [heads, windowed(4, heads)] {
            cache.heads = heads;
            let y = cache.attend(&segments, &x);
            cache.backward(TINY, &x, &y);
        }
        dry_run::take_counts()[0].uploads
    };
    // Each backward pass is given the gradient of its output.
    assert_eq!([(); 3].map(|()| uploads_of_two_layers()), [2 * 4, 2, 2]);
}
