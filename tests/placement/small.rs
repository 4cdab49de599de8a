//! LoRA and 8-bit moments under placements: the same results, in the memory that the plan says.
//! `tests/golden/adapters.py` holds LoRA's numbers against PEFT's.

use std::fs;

use crate::placement::case::Case;
use crate::placement::gpus::on_gpus;
use crate::placement::memory::measure;
use crate::placement::results::LR;

const STEPS: u64 = 3;

/// An odd rank, which no number of replicas here divides.
fn lora(graph: &str, model: &str) -> Case {
    Case::new(graph, model).set("lora_rank", 5).set("lora_alpha", 20)
}

fn packed(model: &str) -> Case {
    Case::new("grpo", model).set("optimizer_bits", 8)
}

#[test]
fn adapters_train_alike_under_every_axis() {
    for (graph, model) in [("grpo", "qwen2"), ("ppo", "gpt2")] {
        let expected = lora(graph, model).run(STEPS);
        assert!(expected.metric("kl")[2].abs() > 1e-6, "the reference has no adapters");
        for (devices, nodes, is_exact) in [
            (4, r#"default = { group = "all", pp = 2, zero = 1, recompute = true }"#, true),
            (4, r#"default = { group = "all", tp = 2, zero = 2 }"#, false),
            (6, "generate = { tp = 2 }\nupdate = { zero = 3, offload = true }", false),
            (2, "split", true),
        ] {
            let found = lora(graph, model).on(devices, nodes).run(STEPS);
            found.assert_agrees_with(&expected, nodes);
            assert!(!is_exact || found.metric("logprob_gap") == [0.0; 3], "{nodes}");
        }
    }
}

#[test]
fn adapters_and_packed_moments_train_on_gpus_as_on_the_cpu() {
    let case = || lora("grpo", "gpt2").set("optimizer_bits", 8).set("prompts_per_step", 2);
    let case = || case().set("max_new_tokens", 3).set("save_every", 1);
    let on_two = on_gpus(case().on(2, "generate = { tp = 2 }\nupdate = { offload = true }"));
    on_two.resume(1);
    on_two.resume(STEPS).assert_agrees_with(&case().run(STEPS), "GPUs");
}

#[test]
fn all_models_of_one_source_share_a_base_and_only_adapters_move() {
    // Each of 4 layers has 7 modules; the widths are those of their inputs and outputs.
    let adapters = 4 * 5 * (96 + 64 + 64 + 96 + 3 * 76) * 4;
    let base = measure(Case::new("grpo", "llama"), 1, "colocated")[0].predicted.gradients;
    let leaves = "reference = { offload = true }";
    let alone = measure(lora("ppo", "llama"), 1, leaves)[0].predicted;
    let trained = 2 * adapters + 32 * 4;
    assert_eq!([alone.weights, alone.gradients], [base + trained, trained]);
    assert_eq!([alone.optimizer, alone.offloaded], [2 * trained, 0]);

    let sliced = "generate = { tp = 2 }\nreference = { pp = 2 }";
    assert_eq!(measure(lora("grpo", "llama"), 2, sliced)[1].predicted.weights, base + adapters);
    measure(lora("grpo", "llama"), 2, "generate = { pp = 2 }\nupdate = { zero = 3 }");
    let apart = "generate = { zero = 3 }\nupdate = { zero = 3 }\nreference = { offload = true }";
    assert!(measure(lora("grpo", "llama"), 2, apart)[0].predicted.offloaded > 0);
    let split = lora("grpo", "llama").on(2, "split").run(2);
    assert_eq!(split.metric("reshard/bytes"), [adapters as f64; 2]);
}

#[test]
fn what_trainable_leaves_out_takes_no_gradient_and_no_moments() {
    let case = Case::new("bradley_terry", "llama").set("trainable", "head");
    let memory = measure(case, 1, "colocated")[0].predicted;
    assert_eq!([memory.gradients, memory.optimizer], [32 * 4, 2 * 32 * 4]);
}

#[test]
fn a_checkpoint_holds_adapters_alone_and_resumes_under_any_layout() {
    let case = || lora("grpo", "gpt2").set("save_every", 1);
    let unbroken = case().run(STEPS);
    let same = case();
    same.resume(1);
    assert!(same.resume(STEPS).model == unbroken.model, "the weights differ");
    let saved = fs::read(same.out().join("checkpoints/step-000003/actor.0.safetensors")).unwrap();
    let saved = safetensors::SafeTensors::deserialize(&saved).unwrap();
    assert!(saved.names().iter().all(|name| name.contains(".lora_")));

    let moving = case().on(4, "update = { tp = 2, zero = 3 }");
    moving.resume(2);
    moving.on(2, "update = { pp = 2 }").resume(STEPS).assert_agrees_with(&unbroken, "moved");
}

#[test]
fn packed_moments_stay_near_f32_and_resume_to_the_bit() {
    let case = || packed("gpt2").reward("regex:^.{0,2}[a-m]").set("save_every", 1);
    let unbroken = case().run(STEPS);
    let broken = case();
    broken.resume(2);
    assert!(broken.resume(STEPS).model == unbroken.model, "the weights differ");

    // The first update is that of f32, so the second has the same gradient.
    let [found, due] = [8, 32].map(|bits| case().set("optimizer_bits", bits).run(2).tensors());
    let name = "transformer.h.1.mlp.c_proj.weight";
    let squares = found[name].iter().zip(&due[name]).map(|(a, b)| f64::from(a - b).powi(2));
    let gap = (squares.sum::<f64>() / due[name].len() as f64).sqrt();
    assert!(gap > LR / 1000.0 && gap < LR / 20.0, "{gap:e}");
}

#[test]
fn packed_moments_are_the_same_wherever_blocks_stay_whole() {
    // The rows that are long enough have 128 values.
    let expected = packed("gpt2").run(STEPS);
    for nodes in ["update = { tp = 2, zero = 1 }", "update = { pp = 2, zero = 3, offload = true }"]
    {
        packed("gpt2").on(4, nodes).run(STEPS).assert_agrees_with(&expected, nodes);
    }
    let [wide, narrow] = [32, 8].map(|bits| {
        measure(packed("gpt2").set("optimizer_bits", bits), 2, "update = { zero = 1 }")[0].predicted
    });
    assert_eq!(wide.optimizer - narrow.optimizer, 3 * 16 * 2 * (128 - 34) * 4);
}

#[test]
fn a_reference_takes_merged_adapters_and_adapted_models_swap() {
    let case = |devices, nodes| {
        let case = lora("mpo", "gpt2").set("critic_lr", LR).set("dpo_steps", 1).set("lr", 1e-2);
        case.set("easy_gap", 0).reward("regex:^.{0,2}[a-m]").on(devices, nodes).run(STEPS)
    };
    for (devices, nodes) in
        [(1, "colocated"), (4, r#"default = { group = "all", tp = 2, zero = 3 }"#)]
    {
        let run = case(devices, nodes);
        let [moved, blended, later] =
            [(0, "grad_norm"), (1, "kl"), (2, "kl")].map(|(step, name)| {
                let found =
                    run.metrics[step].as_object().unwrap().iter().find(|m| m.0.ends_with(name));
                found.and_then(|(_, value)| value.as_f64()).unwrap().abs()
            });
        assert!(moved > 0.0 && blended < 1e-5 && later > 1e-3, "{moved} {blended} {later}");
    }

    let case = || lora("cory", "gpt2").set("swap_every", 1).set("save_every", 1);
    let broken = case();
    broken.resume(1);
    assert!(broken.resume(2).model == case().run(2).model, "the weights differ");
}

#[test]
fn packed_moments_outlast_a_swap_with_a_model_that_has_none() {
    let swap = "[nodes.swap]\nop = 'swap'\nmodel = 'actor'\nwith = 'reference'";
    let [found, due] =
        [8, 32].map(|bits| packed("gpt2").set("optimizer_bits", bits).with(swap).run(2));
    assert_eq!(found.metric("grad_norm"), due.metric("grad_norm"));
}

#[test]
fn what_lora_cannot_do_is_refused() {
    let back = "[nodes.back]\nop = 'blend'\nmodel = 'actor'\nfrom = 'reference'";
    let norms = lora("bradley_terry", "llama").set("trainable", "*norm.weight");
    for (case, words) in [
        (lora("grpo", "llama").set("lora_rank", -1), "`lora_rank` is -1"),
        (lora("grpo", "llama").set("lora_alpha", 0), "`lora_alpha` is 0"),
        (packed("llama").set("optimizer_bits", 16), "it must be 32 or 8"),
        (norms, "names no weight with an adapter"),
        (lora("grpo", "llama").with(back), "sets the weights of `actor`, which LoRA keeps frozen"),
    ] {
        let error = case.job().err().unwrap().to_string();
        assert!(error.contains(words), "{error}");
    }
}
