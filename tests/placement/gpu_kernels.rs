//! How the CUDA back end cuts attention and products into parts, on the stand-in, against the CPU.

use std::process::Command;

use rollgraph::Precision;
use rollgraph_cpu::Cpu;
use rollgraph_cuda_host::dry_run;
use rollgraph_device::{
    Buffer, Device, Heads, PAGE_TOKENS, PagePool, PageSpan, Pages, Qkv, Segment, SegmentNode,
};

fn gpu(precision: Precision) -> Box<dyn Device> {
    rollgraph_cuda_host::gpus("cuda:0").unwrap().open(0, precision, None).unwrap()
}

fn random(device: &dyn Device, seed: u64, len: usize) -> Buffer {
    let mut rng = fastrand::Rng::with_seed(seed);
    device.upload(&Vec::from_iter((0..len).map(|_| 2.0 * rng.f32() - 1.0)))
}

fn read(device: &dyn Device, buffers: &[&Buffer]) -> Vec<Vec<f32>> {
    device.synchronize().unwrap();
    buffers.iter().map(|buffer| device.read(buffer.view()).unwrap().into_owned()).collect()
}

#[track_caller]
fn assert_close(found: &[Vec<f32>], due: &[Vec<f32>], what: &str) {
    for (index, (found, due)) in found.iter().zip(due).enumerate() {
        let largest = due.iter().fold(0.0_f32, |most, value| most.max(value.abs()));
        let is_close = |(found, due): (&f32, &f32)| (found - due).abs() <= 2e-5 * largest;
        assert!(found.len() == due.len() && largest > 0.0, "{what}: result {index}");
        assert!(found.iter().zip(due).all(is_close), "{what}: result {index} differs");
    }
}

/// Attention's output and gradients for runs that each have a parent and a length.
fn attention(device: &dyn Device, heads: Heads, tree: &[(Option<usize>, usize)]) -> Vec<Vec<f32>> {
    let mut runs = Vec::<Segment>::new();
    let mut rows = Vec::new();
    let mut page_count = 0;
    let mut tokens = 0;
    for &(parent, len) in tree {
        let mut context = parent.map_or(Vec::new(), |parent| runs[parent].context.clone());
        for first in (0..len).step_by(PAGE_TOKENS) {
            context.push(PageSpan { page: page_count, len: PAGE_TOKENS.min(len - first) });
            page_count += 1;
        }
        runs.push(Segment { rows: tokens..tokens + len, context });
        rows.push(SegmentNode { parent, rows: tokens..tokens + len });
        tokens += len;
    }
    let mut pages = PagePool::with_pages(device, heads.page_len(), page_count);
    let len = tokens * heads.kv * heads.dim;
    let [q, k, v, dy] = [(0, heads.group), (1, 1), (2, 1), (3, heads.group)]
        .map(|(seed, heads)| random(device, seed, len * heads));
    let x = Qkv { q, k, v };
    let y = device.attend(heads, &runs, x.as_ref(), Pages { pool: &mut pages, start: 0 }, None);
    let dx = device.attend_backward(heads, &rows, x.as_ref(), y.as_ref(), &dy, None);
    read(device, &[&y.values, &dx.q, &dx.k, &dx.v])
}

#[test]
fn keys_with_many_readers_get_the_gradients_of_all() {
    // With 7 queries a token, the readers of either prompt are cut into parts, some within a response.
    let shared = [(None, 70), (Some(0), 90), (Some(0), 1), (Some(1), 5), (None, 3), (Some(4), 80)];
    // The same rows in another tree, which must not get the tables of the first.
    let chain = [(None, 70), (Some(0), 90), (Some(1), 1), (Some(2), 5), (None, 3), (None, 80)];
    let gpu = gpu(Precision::F32);
    let cpu = Cpu::new(1, Precision::F32);
    for (kv, tree, window) in [(2, shared, None), (1, shared, Some(40)), (1, chain, None)] {
        let heads = Heads { window, ..Heads::new(kv, 7, 6) };
        let what = format!("{tree:?} in a window of {window:?}");
        assert_close(&attention(&*gpu, heads, &tree), &attention(&cpu, heads, &tree), &what);
    }
}

#[test]
fn other_tile_sizes_give_the_same_results_and_a_warning() {
    for sizes in ["16x64", "112x8"] {
        let test = "placement::gpu_kernels::keys_with_many_readers_get_the_gradients_of_all";
        let mut command = Command::new(std::env::current_exe().unwrap());
        command.args(["--exact", test, "--nocapture"]).env("ROLLGRAPH_ATTENTION_TILES", sizes);
        let output = command.output().unwrap();
        let said = String::from_utf8([output.stdout, output.stderr].concat()).unwrap();
        assert!(output.status.success() && said.contains("1 passed"), "{said}");
        assert!(said.contains(&format!("warning: attention's tiles are {sizes}")), "{said}");
    }
}

#[test]
fn products_with_an_odd_vocabulary_agree_with_the_cpu() {
    for (rows, vocab, hidden) in [(3, 1027, 16), (1029, 1027, 3)] {
        let products = |device: &dyn Device| {
            let [x, w, dy, mut dx, mut dw] = [
                (0, rows, hidden),
                (1, vocab, hidden),
                (2, rows, vocab),
                (3, rows, hidden),
                (4, vocab, hidden),
            ]
            .map(|(seed, rows, cols)| random(device, seed, rows * cols));
            let x = x.matrix(hidden);
            let w = w.matrix(hidden);
            let dy = dy.matrix(vocab);
            let y = device.linear(x, &[w]);
            device.linear_input_gradient(dy, w, &mut dx, rows > 3);
            device.linear_weight_gradient(dy, x, &mut dw);
            read(device, &[&y[0], &dx, &dw])
        };
        let due = products(&Cpu::portable(Precision::Bf16));
        assert_close(&products(&*gpu(Precision::Bf16)), &due, &format!("{rows} rows"));
    }
}

#[test]
fn a_backward_pass_that_recomputes_uploads_its_tables_once() {
    let gpus = dry_run::gpus::<80_000_000_000>("cuda:0").unwrap();
    let gpu = gpus.open(0, Precision::Bf16, None).unwrap();
    let heads = Heads::new(1, 1, 8);
    let runs = [Segment { rows: 0..5, context: vec![PageSpan { page: 0, len: 5 }] }];
    let rows = [SegmentNode { parent: None, rows: 0..5 }];
    let [q, k, v, dy] = [(); 4].map(|()| gpu.scratch(5 * heads.dim));
    let x = Qkv { q, k, v };
    let uploads_of_three_layers = |pool: &mut PagePool| {
        for layer in 0..3 {
            let y = gpu.attend(
                heads,
                &runs,
                x.as_ref(),
                Pages { pool, start: layer * heads.page_len() },
                None,
            );
            gpu.attend_backward(heads, &rows, x.as_ref(), y.as_ref(), &dy, None);
        }
        dry_run::take_counts()[0].uploads
    };
    let [mut first, mut second] =
        [(); 2].map(|()| PagePool::with_pages(&*gpu, 3 * heads.page_len(), 1));
    assert_eq!(uploads_of_three_layers(&mut first), 2);
    // Only the forward tables hold addresses of pages.
    assert_eq!(uploads_of_three_layers(&mut second), 1);
}
