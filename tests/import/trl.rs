//! Recipes for TRL. `examples/recipes/check.py` compares real ones with TRL itself.

use std::f64::consts::{LN_2, PI};

use crate::import::command::{GRPO, Imported, series};
use crate::training::models::text;
use crate::training::run::{assert_close, rollgraph};

#[test]
fn a_grpo_recipe_keeps_its_task_and_lists_the_rest() {
    let imported = Imported::trl(GRPO, "--processes 2");
    imported.assert_has(&[
        r#"model = "someone/small-model@007""#,
        r#"data = "someone/sums/easy:train[:10%]""#,
        r#"reward = "accuracy=math + 0.5*tag_count=format(tags) + 0.5*repetition_penalty=repetition(n=3)""#,
        r#"chat_template_kwargs = '{"enable_thinking":false}'"#,
        "samples_per_prompt = 4",
        "top_k = 20",
        "save_every = 0",
        r#"scale = "none""#,
    ]);
    for setting in ["use_vllm = true", "load_in_4bit = true", "made_up_setting = 3"] {
        imported.assert_lists(setting);
    }
    assert!(imported.outcome.stdout.ends_with("graph.toml --seed 7\n"));

    // An epoch is two steps of four prompts, and one row is left over.
    let run = imported.train(9, "");
    let cosine = |done: f64| 0.1 + 0.9 * (1.0 + (PI * done / 3.0).cos()) / 2.0;
    let rates = [0.0, cosine(0.0), cosine(1.0), cosine(2.0)].map(|share| share * 2e-5);
    assert_close(&series(&run, "lr"), &rates, 1e-15, "the rates");
    assert_eq!(run.rollouts.len(), 4 * 16);
    assert_eq!(series(&run, "reward/tag_count"), [0.0; 4]);
}

#[test]
fn the_formats_of_bitsandbytes_become_quantize() {
    let imported = |lines: &str| Imported::trl(&format!("beta: 0.3\nuse_peft: yes\n{lines}"), "");
    let in_4_bits = imported("load_in_4bit: true\nuse_bnb_nested_quant: true");
    in_4_bits.assert_has(&[r#"quantize = "nf4""#]);
    in_4_bits.assert_lists("use_bnb_nested_quant = true");
    imported("load_in_8bit: true").assert_has(&[r#"quantize = "int8""#]);
}

#[test]
fn a_silent_recipe_gets_the_defaults_of_trl() {
    let imported = Imported::trl("model_name_or_path: a/b\nbeta: 0.3\nuse_peft: yes", "");
    imported.assert_has(&[r#"extends = "dpo""#, "beta = 0.3", "lora_rank = 16", "lora_alpha = 32"]);
    assert!(imported.outcome.stderr.contains("lora_dropout (its default): there is no dropout"));
    // Three epochs, of a batch of 8 and a short one, at a rate that falls in a line.
    let run = imported.train(9, "");
    let rates = [6.0, 5.0, 4.0, 3.0, 2.0, 1.0].map(|left| 1e-6 * left / 6.0);
    assert_close(&series(&run, "lr"), &rates, 1e-15, "the rates");
    assert_eq!(run.rollouts.len(), 3 * 9 * 2);
}

#[test]
fn each_loss_of_dpo_starts_at_its_value_for_equal_models() {
    let recipe = "beta: 0.25\nloss_type: [sigmoid, hinge, ipo, apo_zero, bco_pair]\n\
        loss_weights: [1, 10, 100, 1000, 0.5]";
    let due = LN_2 + 10.0 + 100.0 * 4.0 + 1000.0 + 0.5 * 2.0 * LN_2;
    let run = Imported::trl(recipe, "").train(2, "--steps 1");
    assert_close(&[run.metric("loss")], &[due], 1e-3, "the loss");
}

#[test]
fn every_trainer_takes_a_step() {
    for (trainer, own) in [
        ("sft", "loss_type: dft\nmax_seq_length: 64"),
        ("kto", "desirable_weight: 2"),
        ("orpo", "beta: 0.2"),
        ("reward", "center_rewards_coefficient: 0.1"),
        ("rloo", "reward_funcs: [format, code_format]\nmax_completion_length: 3"),
        (
            "grpo",
            "reward_funcs: think_format_reward\nmax_completion_length: 3\nnum_generations: 2\n\
            scale_rewards: batch\nloss_type: cispo\nepsilon_high: 5\nsteps_per_generation: 2",
        ),
    ] {
        let recipe = format!(
            "output_dir: out/a-{trainer}\nper_device_train_batch_size: 2\nmax_steps: 1\n{own}"
        );
        let imported = Imported::trl(&recipe, "");
        let class = format!("trl's {trainer}trainer");
        assert!(imported.text().to_lowercase().contains(&class), "{}", imported.text());
        assert_eq!(series(&imported.train(2, ""), "loss").len(), 1, "{trainer}");
    }
}

#[test]
fn a_mixture_is_a_list_of_slices() {
    let recipe = "shared: &shared {config: default, columns: [messages]}\n\
        dataset_mixture:\n  test_split_size: 20\n  datasets:\n\
        \x20 - {<<: *shared, id: a/b, split: train_sft, weight: 0.25}\n\
        \x20 - {<<: *shared, id: c/d, config: hard, split: 'train+test[:5]'}\n\
        eval_strategy: steps\neval_steps: 3\nhub_token: hf_secret\nseed: 1\nseed: 2";
    let imported = Imported::trl(recipe, "--trainer sft");
    imported.assert_has(&[r#"data = "a/b:train_sft[:25%],c/d/hard,c/d/hard:test[:5]""#]);
    imported.assert_lists(r#"dataset_mixture.datasets.1.columns = ["messages"]"#);
    imported.assert_lists("seed = 1: it is given again later");
    assert!(imported.outcome.stdout.ends_with("--set held_out_share=20 --eval-every 3 --seed 2\n"));
    assert!(!(imported.text() + &imported.outcome.stderr).contains("hf_secret"));
}

#[test]
fn a_bad_recipe_is_refused_with_its_place() {
    let bomb: String = (1..30).map(|n| format!("a{n}: &a{n} [*a{0}, *a{0}]\n", n - 1)).collect();
    for (recipe, parts) in [
        (
            "seed: 1\nlearning_rate: fast",
            &["`learning_rate = fast` is not a number", "recipe.yaml:2"][..],
        ),
        ("seed: 1\n bad: [", &["invalid YAML", "recipe.yaml:2"]),
        ("", &["no settings"]),
        ("distributed_type: FSDP", &["Accelerate"]),
        ("seed: 1\n---\nseed: 2", &["several documents"]),
        ("beta: 1\nloss_type: sapo\nnum_generations: 2", &["cannot be imported", "`dr_grpo`"]),
        ("reward_funcs: [accuracy]\nreward_weights: [1, 2]", &["one weight for each"]),
        ("reward_funcs: [mine]", &["`mine`", "with its module"]),
        ("num_generations: 2\ntop_p: 7", &["top_p"]),
        (&format!("a0: &a0 x\n{bomb}"), &["too large"]),
        (&"- ".repeat(100_000), &["too deeply nested"]),
    ] {
        Imported::trl(recipe, "").assert_refused(parts);
    }
    let imported = Imported::trl(GRPO, "");
    let before = imported.text();
    let again = rollgraph(&["import", "verl", "data.seed=1", "--out", text(&imported.path())]);
    assert!(again.stderr.contains("exists already"), "{}", again.stderr);
    assert_eq!(imported.text(), before);
}
