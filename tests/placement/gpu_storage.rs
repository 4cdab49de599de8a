//! bf16 storage, fused kernels, their check at the start and batch invariance, on the stand-in for a GPU.

use std::ffi::CStr;
use std::fs;
use std::process::Command;
use std::sync::Arc;

use rollgraph::{Precision, RunOptions};
use rollgraph_cpu::Cpu;
use rollgraph_cuda_host::{Fault, dry_run, gpus, with_batch_dependent_gemms, with_broken_kernel};
use rollgraph_device::{
    Activation, DType, Heads, KernelShape, NormKind, SamplingParams, bf16_bits, mix,
};
use rollgraph_model::{AdamW, GradientScaling, Mesh, OptimizerState, Weights, export};
use rollgraph_pretrained::Pretrained;
use rollgraph_shape::{Architecture, Purpose};
use serde_json::Value;
use tempfile::TempDir;

use crate::placement::case::{Case, fixture};
use crate::placement::gpus::on_gpus;
use crate::placement::results::Results;
use crate::planner::dry_run::case::qwen;

/// A random model like the fixture `family`, but with widths that suit every fast kernel.
fn aligned(family: &str) -> TempDir {
    let folder = TempDir::new().unwrap();
    let files = Pretrained::open(&fixture(family)).unwrap();
    let mut config = files.config().clone();
    for (key, value) in [("head_dim", 16), ("intermediate_size", 48), ("vocab_size", 304)] {
        config[key] = value.into();
    }
    let architecture = Arc::new(Architecture::from_config(&config, Purpose::Language).unwrap());
    let cpu = Cpu::new(1, Precision::F32);
    let mesh = Mesh::alone(&cpu);
    export(&mesh, &Weights::random(&mesh, &architecture), &files, folder.path()).unwrap();
    fs::write(folder.path().join("config.json"), Value::to_string(&config)).unwrap();
    folder
}

fn small(graph: &str, model: &TempDir) -> Case {
    let case = Case::new(graph, "qwen2").starting_from(model.path()).set("prompts_per_step", 2);
    let prompts = ["One two", "Three", "Four five six", "Seven"];
    let case = case.data(prompts.map(|prompt| serde_json::json!({ "prompt": prompt })));
    case.set("samples_per_prompt", 2).set("max_new_tokens", 3)
}

fn with_lora(case: Case) -> Case {
    case.set("lora_rank", 8).set("lora_alpha", 256)
}

fn in_bf16(case: Case) -> Case {
    let mut case = on_gpus(case);
    case.settings.precision = Precision::Bf16;
    case
}

fn invariant(mut case: Case) -> Case {
    case.settings.batch_invariant = true;
    case
}

#[test]
fn runs_on_the_fused_kernels_agree_with_the_cpu() {
    let [qwen2, qwen3] = ["qwen2", "qwen3"].map(aligned);
    let cases: [(&str, &dyn Fn() -> Case); 2] = [
        ("biases", &|| small("grpo", &qwen2)),
        ("head norms, and LoRA merged for sampling", &|| with_lora(small("grpo", &qwen3))),
    ];
    for (what, case) in cases {
        on_gpus(case()).run(2).assert_agrees_with(&case().run(2), what);
    }
}

#[test]
fn a_run_in_bf16_stays_within_rounding_of_the_cpu() {
    let model = aligned("qwen2");
    let cases: [(&str, &dyn Fn() -> Case); 2] =
        [("a critic", &|| small("ppo", &model)), ("LoRA", &|| with_lora(small("grpo", &model)))];
    let ids = |run: &Results| {
        Vec::from_iter(run.rollouts.iter().map(|line| line["response_ids"].clone()))
    };
    for (what, case) in cases {
        let due = case().run(1);
        let found = in_bf16(case()).run(1);
        assert_eq!(ids(&found), ids(&due), "{what}");
        let names = due.metrics[0].as_object().unwrap().keys();
        for name in names.filter(|name| name.ends_with("grad_norm")) {
            let [found, due] = [&found, &due].map(|run| run.metric(name)[0]);
            assert!((found / due - 1.0).abs() < 0.05, "{what}: {name} is {found}, not {due}");
        }
    }
}

#[test]
fn a_frozen_weight_takes_two_bytes_and_a_trained_one_at_most_eighteen() {
    let folder = qwen("1.5B");
    let files =
        Pretrained::open(&folder.path().display().to_string()).unwrap().with_config_only(true);
    let architecture =
        Arc::new(Architecture::from_config(files.config(), Purpose::Language).unwrap());
    let count: usize = architecture.tensors().iter().map(|tensor| tensor.rows * tensor.cols).sum();
    let gpu =
        dry_run::gpus::<80_000_000_000>("cuda:0").unwrap().open(0, Precision::Bf16, None).unwrap();
    let peak_per_weight = || gpu.used_and_peak_bytes().1 as f64 / count as f64;
    let mesh = Mesh::alone(&*gpu);
    let mut weights = Weights::load(&mesh, &architecture, &files).unwrap();
    // Norms and biases, which are a ten-thousandth of the weights, stay in f32.
    assert!((2.0..2.001).contains(&peak_per_weight()), "{}", peak_per_weight());

    let mut optimizer = OptimizerState::new(&mesh, &weights);
    let adamw = AdamW { lr: 1e-6, betas: [0.9, 0.999], epsilon: 1e-8, weight_decay: 0.0 };
    dry_run::take_counts();
    optimizer
        .step(&mesh, &mut weights, &adamw, GradientScaling { scale: 1.0, max_grad_norm: 1.0 })
        .unwrap();
    assert!((17.99..=18.0).contains(&peak_per_weight()), "{}", peak_per_weight());
    assert_eq!(dry_run::take_counts()[0].waits, 1, "the gradient's norm takes one wait");
}

#[test]
fn steps_too_small_for_bf16_reach_checkpoints_and_exports() {
    let model = aligned("qwen2");
    let case = |lr: f64| {
        let case = small("grpo", &model).set("lr", lr).set("save_every", 1);
        in_bf16(case.on(2, "update = { zero = 1, offload = true }"))
    };
    let resumed = case(1e-6);
    for steps in [1, 2] {
        let mut options = RunOptions::new(resumed.out());
        options.steps = Some(steps);
        options.resume = true;
        resumed.job().unwrap().run(&options, |_| {}).unwrap();
    }
    let trained = case(1e-6).run(2);
    assert!(Results::read(&resumed.out()).model == trained.model, "resuming changed the weights");
    let model = fs::read(model.path().join("model.safetensors")).unwrap();
    let initial = Results { metrics: Vec::new(), rollouts: Vec::new(), model }.tensors();
    // Rounding these weights to bf16 would move them by up to 1e-4, and each half has its own rank.
    for (name, after) in trained.tensors().iter().filter(|(name, _)| name.ends_with("proj.weight"))
    {
        let changes =
            Vec::from_iter(after.iter().zip(&initial[name]).map(|(to, from)| (to - from).abs()));
        for half in changes.chunks(changes.len() / 2) {
            let most = half.iter().copied().fold(0.0, f32::max);
            assert!((2e-7..3e-6).contains(&most), "{name} moved by {most}");
        }
    }
}

#[test]
fn other_updates_change_the_master_weights_and_round_them_too() {
    let files = Pretrained::open(&aligned("qwen2").path().display().to_string()).unwrap();
    let mut architecture = Architecture::from_config(files.config(), Purpose::Language).unwrap();
    architecture.quantize_moments();
    let id =
        architecture.tensors().iter().position(|own| architecture.has_8bit_moments(own)).unwrap();
    let architecture = Arc::new(architecture);
    let gpu = gpus("cuda:0").unwrap().open(0, Precision::Bf16, None).unwrap();
    let mesh = Mesh::alone(&*gpu);
    let [mut trained, mut average] = [(); 2].map(|()| Weights::random(&mesh, &architecture));
    let read = |weights: &Weights| {
        let shard = weights.shard(id).unwrap();
        [shard.precise(), shard].map(|own| gpu.read(own.values()).unwrap().into_owned())
    };
    let [initial, _] = read(&trained);
    // With no gradient, an 8-bit AdamW step is only this decay by a half.
    let adamw = AdamW { lr: 1.0, betas: [0.9, 0.999], epsilon: 1e-8, weight_decay: 0.5 };
    let scaling = GradientScaling { scale: 1.0, max_grad_norm: 0.0 };
    OptimizerState::new(&mesh, &trained).step(&mesh, &mut trained, &adamw, scaling).unwrap();
    average.ema_update(&mesh, &trained, 1e-3).unwrap();
    for (weights, factor) in [(&trained, 0.5), (&average, 0.9995)] {
        let [master, working] = read(weights);
        for ((master, working), initial) in master.into_iter().zip(working).zip(&initial) {
            assert!(
                (master - factor * initial).abs() <= 1e-6 * initial.abs(),
                "{master} from {initial}"
            );
            assert_eq!(working.to_bits(), u32::from(bf16_bits(master)) << 16);
        }
    }
}

#[test]
fn batch_invariance_makes_the_gap_exactly_zero() {
    let model = aligned("qwen2");
    let gap = |case: Case| with_batch_dependent_gemms(|| case.run(2).metric("logprob_gap"));
    let alone = || small("grpo", &model).on(1, "update = { recompute = true }");
    assert!(gap(on_gpus(alone())).iter().any(|gap| *gap > 0.0), "nothing here needs the option");
    assert_eq!(gap(invariant(on_gpus(alone()))), [0.0; 2]);
    assert_eq!(gap(invariant(in_bf16(with_lora(alone())))), [0.0; 2]);
    // The second step's gap also shows that each sampler has the trainer's new working weights.
    for nodes in [
        "update = { zero = 3 }\nreference = { offload = true }",
        r#"default = { group = "all", tp = 2, recompute = true }"#,
    ] {
        let case = invariant(in_bf16(small("grpo", &model).on(2, nodes)));
        assert_eq!(gap(case), [0.0; 2], "{nodes}");
    }
}

#[test]
fn the_sampler_picks_the_cpus_tokens_from_bf16_logits() {
    let width = 1000;
    let banned = Vec::from_iter((0..width as u32).step_by(3));
    let params = Vec::from_iter((0..48).map(|row| SamplingParams {
        key: mix(3, row),
        temperature: 0.7,
        greedy: row % 11 == 10,
        top_p: [1.0, 0.2, 0.9][row as usize % 3],
        top_k: [0, 1, 7, 0][row as usize % 4],
        min_p: if row % 5 == 1 { 0.3 } else { 0.0 },
        banned: if row % 7 < 3 { &banned } else { &[] },
        ..SamplingParams::PLAIN
    }));
    // Eighths are exact in bf16, and many are tied, at 0 among others.
    let logit = |at| (mix(4, at) % 64) as f32 / 8.0 - 7.75;
    let logits = Vec::from_iter((0..(params.len() * width) as u64).map(logit));
    let cpu: &dyn rollgraph_device::Device = &Cpu::new(1, Precision::F32);
    let gpu = gpus("cuda:0").unwrap().open(0, Precision::Bf16, None).unwrap();
    let found = gpu.sample(gpu.cast(gpu.upload(&logits).view(), DType::Bf16), &params).unwrap();
    let due = cpu.sample(cpu.upload(&logits), &params).unwrap();
    for ((found, due), params) in found.into_iter().zip(due).zip(params) {
        assert!(
            found.0 == due.0 && (found.1 - due.1).abs() < 1e-5,
            "{found:?}, not {due:?}: {params:?}"
        );
    }
}

/// Each fast kernel, and the name of its group.
const FAST: [(&CStr, &str); 14] = [
    (c"copy_rows_wide", "rows"),
    (c"gather_rows_wide", "rows"),
    (c"sum_wide", "rows"),
    (c"norm_forward_wide", "norm"),
    (c"norm_backward_wide", "norm"),
    (c"activate_forward_wide", "activation"),
    (c"activate_backward_wide", "activation"),
    (c"rotate_heads_wide", "rotary"),
    (c"unpack_rows", "rotary"),
    (c"pack_gradients", "rotary"),
    (c"softmax_forward_wide", "logits"),
    (c"softmax_backward_wide", "logits"),
    (c"sample_tokens_wide", "logits"),
    (c"gemm_invariant_wide", "gemm"),
];

/// Runs the test `name` in a process of its own, and returns its warnings.
fn warnings_of(name: &str, plain_kernels: &str) -> Vec<String> {
    let mut command = Command::new(std::env::current_exe().unwrap());
    let name = format!("placement::gpu_storage::{name}");
    command.args(["--exact", &name, "--include-ignored", "--nocapture"]);
    let output = command.env("ROLLGRAPH_PLAIN_KERNELS", plain_kernels).output().unwrap();
    let said = String::from_utf8([output.stdout, output.stderr].concat()).unwrap();
    assert!(output.status.success() && said.contains("1 passed"), "{said}");
    said.lines().filter(|line| line.contains("warning: the GPU's fast")).map(String::from).collect()
}

#[test]
#[ignore = "the next test runs it, and reads its warnings"]
fn check_with_each_kernel_broken() {
    for (kernel, group) in FAST.into_iter().chain([(c"none", "none")]) {
        let shapes = [
            ("rows", KernelShape::Norm { width: 32, kind: NormKind::Rms }),
            ("norm", KernelShape::Norm { width: 264, kind: NormKind::Layer }),
            ("activation", KernelShape::Activation { width: 200, function: Activation::Silu }),
            ("rotary", KernelShape::Attention(Heads::new(1, 2, 16))),
            ("logits", KernelShape::Logits { width: 99 }),
            ("gemm", KernelShape::Linear { inputs: 72, outputs: vec![136] }),
        ];
        let shapes = shapes.into_iter().filter(|(own, _)| [*own, "none"].contains(&group));
        // These take any number of blocks, so losing one changes nothing.
        let loops = ["rows", "activation"].contains(&group)
            || [c"norm_backward_wide", c"pack_gradients"].contains(&kernel);
        let fault = if loops { Fault::DoesNotLaunch } else { Fault::LosesBlock };
        let open =
            || gpus("cuda:0").unwrap().with_batch_invariance(true).open(0, Precision::Bf16, None);
        let gpu = with_broken_kernel(kernel, fault, open).unwrap();
        gpu.check_kernels(&Vec::from_iter(shapes.map(|(_, shape)| shape))).unwrap();
        gpu.synchronize().unwrap();
    }
}

#[test]
fn the_check_finds_each_broken_kernel_and_no_other() {
    let warnings = warnings_of("check_with_each_kernel_broken", "");
    assert_eq!(warnings.len(), FAST.len(), "{warnings:#?}");
    for (warning, (kernel, group)) in warnings.iter().zip(FAST) {
        assert!(warning.contains(&format!("fast `{group}` kernels")), "{kernel:?}: {warning}");
    }
}

#[test]
#[ignore = "the next test runs it, and reads its warnings"]
fn run_with_a_broken_kernel() {
    let model = aligned("qwen2");
    let run = || on_gpus(small("grpo", &model)).run(1);
    let found = with_broken_kernel(c"unpack_rows", Fault::LosesBlock, run);
    found.assert_agrees_with(&small("grpo", &model).run(1), "a broken kernel");
}

#[test]
fn a_run_replaces_a_broken_kernel_and_warns() {
    let warnings = warnings_of("run_with_a_broken_kernel", "");
    assert!(
        matches!(&warnings[..], [only] if only.contains("`rotary` kernels differ")),
        "{warnings:#?}"
    );
    assert_eq!(warnings_of("run_with_a_broken_kernel", "all"), [""; 0]);
}
