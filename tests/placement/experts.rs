//! Expert parallelism changes no result, and a placement that cannot have it is refused.

use rollgraph::Fault;

use crate::placement::case::Case;

const WITH_AUX_LOSS: &str = "extends = 'grpo'\nnodes.update.router_aux_loss_coef = 0.1";

#[test]
fn experts_train_alike_under_a_layout_for_each_node() {
    let nodes = "generate = { group = \"d20\", ep = 2 }\n\
        reference = { tp = 2, ep = 2 }\n\
        update = { ep = 2, zero = 2 }";
    for (model, lora_rank) in [("gpt_oss", 0), ("qwen3_moe", 2)] {
        let case = || {
            let mut case = Case::new("grpo", model).set("lora_rank", lora_rank);
            // With seed 0, rounding moves the adapted weights thirty times as far as with others.
            case.settings.seed = 1;
            case
        };
        let alone = case().run(2);
        assert_eq!(alone.metric("router/replayed"), [1.0; 2]);
        assert_eq!(alone.metric("memory/reused"), [1.0; 2]);
        case().on(4, nodes).run(2).assert_agrees_with(&alone, model);
    }
}

#[test]
fn a_replica_with_no_prompt_still_serves_its_experts() {
    let case = || {
        let case = Case::new("grpo", "granitemoe").set("prompts_per_step", 2);
        case.graph(WITH_AUX_LOSS).set("micro_batch_tokens", 24)
    };
    let alone = case().run(1);
    assert!(alone.metric("router/aux_loss")[0] > 0.0);
    case().on(3, "default = { group = \"all\", ep = 3 }").run(1).assert_agrees_with(&alone, "ep 3");
}

#[test]
fn what_a_model_s_experts_do_not_allow_is_refused() {
    for (model, devices, layout, reason) in [
        ("qwen3_moe", 4, "ep = 3", "`ep = 3` does not divide the 4 replicas"),
        ("qwen3_moe", 4, "ep = 0", "`ep = 0` does not divide"),
        ("qwen3_moe", 6, "tp = 2, ep = 3", "`actor` has 5 experts, too few"),
        ("llama", 2, "ep = 2", "`actor` has no experts"),
    ] {
        let case = Case::new("grpo", model).on(devices, &format!("update = {{ {layout} }}"));
        let error = case.job().and_then(|job| job.check()).unwrap_err();
        let message = error.to_string();
        assert!(message.contains(reason) && message.contains("placement.toml:4:"), "{message}");
        assert_eq!(error.fault(), Fault::Input);
    }
    let case = Case::new("grpo", "llama").graph(WITH_AUX_LOSS);
    let error = case.job().and_then(|job| job.check()).unwrap_err().to_string();
    assert!(error.contains("`actor` is no mixture of experts"), "{error}");
}
