//! What `plan`, `explain`, `check` and `run` say of a job's memory, through the binary.

use std::fs;
use std::path::Path;

use serde_json::Value;
use tempfile::TempDir;

use crate::planner::commands::rollgraph;
use crate::planner::dry_run::case::qwen;

const GIB: f64 = (1 << 30) as f64;
const TASK: &str = "grpo --model . --data data.jsonl --reward regex:a";

/// Qwen2.5-7B's config with a tiny model's tokenizer, and no weights.
fn model() -> TempDir {
    let folder = qwen("7B");
    let fixture = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/fixtures/models/llama");
    for file in ["tokenizer.json", "tokenizer_config.json"] {
        fs::copy(fixture.join(file), folder.path().join(file)).unwrap();
    }
    folder
}

/// The flags of each change that a refusal says would fit.
fn advice(stderr: &str) -> Vec<&str> {
    let (ways, _) = stderr.split_once("would fit").unwrap_or_else(|| panic!("{stderr}"));
    let (_, ways) = ways.rsplit_once("hint:").unwrap();
    ways.split('`').skip(1).step_by(2).collect()
}

#[test]
fn plan_gives_the_same_bytes_in_text_and_json_and_its_peak_fits() {
    let model = model();
    let line = format!(
        "plan {TASK} --cluster c.toml --set lora_rank=16 --set max_new_tokens=4096 \
         --reply-tokens 4096 --set prompts_per_step=16"
    );
    let one_gpu = rollgraph_plan::CLUSTERS[1].1.replace("gpus_per_node = 8", "gpus_per_node = 1");
    fs::write(model.path().join("c.toml"), one_gpu).unwrap();
    let (status, text, stderr) = rollgraph(model.path(), &line);
    assert_eq!(status, 0, "{stderr}");
    let json: Value =
        serde_json::from_str(&rollgraph(model.path(), &(line + " --json")).1).unwrap();
    let bytes = |key: &str| json[key].as_f64().unwrap();
    let row = text.lines().find(|line| line.contains("this plan")).unwrap();
    for key in ["predicted_peak_bytes", "needed_bytes", "usable_bytes"] {
        assert!(row.contains(&format!("{:.1} GiB", bytes(key) / GIB)), "{key}: {row}\n{json}");
    }
    // The weights take 15.2 GB, and their merged copy and the KV cache most of the rest.
    assert!(15.2e9 < bytes("needed_bytes") && bytes("needed_bytes") < 22e9, "{json}");
    assert!(60e9 < bytes("predicted_peak_bytes"), "{json}");
    assert!(bytes("predicted_peak_bytes") <= bytes("usable_bytes"), "{json}");
}

#[test]
fn check_refuses_eight_whole_replicas_and_passes_the_preset_that_shards_them() {
    let model = model();
    let whole = "[groups]\nall = [0, 1, 2, 3, 4, 5, 6, 7]\n[nodes]\ndefault = { group = 'all' }";
    fs::write(model.path().join("whole.toml"), whole).unwrap();
    let job = format!("{TASK} --devices cuda:0-7 --memory 80GB");
    let (status, _, stderr) =
        rollgraph(model.path(), &format!("check {job} --placement whole.toml"));
    assert_eq!(status, 2, "{stderr}");
    assert!(advice(&stderr).contains(&"--placement colocated"), "{stderr}");
    assert_eq!(rollgraph(model.path(), &format!("check {job}")).0, 0);

    let explain = |flags: &str| -> Value {
        let line = format!("explain {job} --format json {flags}");
        serde_json::from_str(&rollgraph(model.path(), &line).1).unwrap()
    };
    // Of 7.62 billion weights, the actor holds 18 bytes each and the reference 2.
    let whole = explain("--placement whole.toml");
    let held = whole["memory_bytes"][0].as_object().unwrap().values();
    let held: f64 = held.map(|bytes| bytes.as_f64().unwrap()).sum();
    assert!((held / (20.0 * 7.616e9) - 1.0).abs() < 1e-3, "{held}");
    assert!(whole["predicted"]["shortfall_bytes"].as_f64() > Some(75e9));
    assert_eq!(explain("")["predicted"]["shortfall_bytes"], 0);
}

#[test]
fn too_little_memory_is_refused_before_any_weights_load_and_the_advice_is_true() {
    let model = model();
    for devices in ["--devices cpu:1 --memory 40GB", "--devices cuda:0 --memory 80GB"] {
        let (status, _, stderr) = rollgraph(model.path(), &format!("check {TASK} {devices}"));
        assert!(status == 2 && stderr.contains("this run needs"), "{stderr}");
        assert!(advice(&stderr).contains(&"--set lora_rank=16"), "{stderr}");
        let (_, memory) = devices.split_once(" --memory").unwrap();
        for flags in advice(&stderr) {
            let rest = if flags.contains("--devices") {
                format!("--memory {memory}")
            } else {
                devices.into()
            };
            let (status, _, stderr) =
                rollgraph(model.path(), &format!("check {TASK} {rest} {flags}"));
            assert_eq!(status, 0, "{flags}: {stderr}");
        }
        let line = format!("check {TASK} {devices} --skip-memory-check");
        assert_eq!(rollgraph(model.path(), &line).0, 0);
    }
    let run = |flags: &str| rollgraph(model.path(), &format!("run {TASK} --memory 21GiB {flags}"));
    let (status, _, stderr) = run("--out refused");
    assert!(status == 2 && stderr.contains("would fit"), "{stderr}");
    let (_, _, stderr) = run("--out tried --skip-memory-check");
    assert!(stderr.contains("no safetensors"), "it went on to load the weights: {stderr}");
}

#[test]
fn heads_too_large_for_the_gpu_kernels_are_refused_before_any_weights_load() {
    let model = model();
    let config = r#"{"model_type": "gemma3_text", "num_hidden_layers": 2, "head_dim": 640}"#;
    fs::write(model.path().join("config.json"), config).unwrap();
    let (status, _, stderr) = rollgraph(model.path(), &format!("check {TASK} --devices cuda:0"));
    assert!(status == 2 && stderr.contains("head_dim is 640"), "{stderr}");
}

#[test]
fn a_response_that_alone_outgrows_the_kv_cache_is_refused() {
    let model = model();
    // The weights leave 1.4 GB, and 30,000 tokens take 1.7 GB of keys and values.
    let check = |tokens: usize| {
        let graph = format!(
            "[models]\nactor = {{ role = 'actor' }}\n[nodes.data]\nop = 'prompts'\ncount = 1\n\
             [nodes.generate]\nop = 'generate'\nmodel = 'actor'\nprompts = 'prompt'\n\
             max_new_tokens = {tokens}"
        );
        fs::write(model.path().join("g.toml"), graph).unwrap();
        rollgraph(
            model.path(),
            "check g.toml --model . --data data.jsonl --devices cuda:0 --memory 20GB",
        )
    };
    assert_eq!((check(1000).0, check(30_000).0), (0, 2));
}

#[test]
fn offloading_counts_against_the_memory_of_the_host() {
    let model = qwen("3.6B");
    let plan = |host_gb: usize| {
        let cluster =
            rollgraph_plan::CLUSTERS[1].1.replace("gpus_per_node = 8", "gpus_per_node = 1");
        let cluster =
            cluster.replace("host_memory_gb = 2000", &format!("host_memory_gb = {host_gb}"));
        fs::write(model.path().join("c.toml"), cluster).unwrap();
        rollgraph(model.path(), &format!("plan {TASK} --cluster c.toml --json"))
    };
    let json: Value = serde_json::from_str(&plan(100).1).unwrap();
    // The actor's two moments in f32, and the reference's weights in bf16.
    assert!((json["host_bytes"].as_f64().unwrap() / (10.0 * 3.625e9) - 1.0).abs() < 0.01, "{json}");
    let (status, _, stderr) = plan(1);
    assert!(status == 2 && stderr.contains("no placement fits"), "{stderr}");
}

#[test]
fn more_nodes_that_cost_nothing_add_no_placements_to_try() {
    let model = qwen("0.5B");
    let tried = |maps: usize| {
        let node = |at| {
            format!(
                "[nodes.m{at}]\nop = 'map'\nvalue = 'reward + {at}'\nout = 'r{at}'\nlog = true\n"
            )
        };
        let graph = format!("extends = 'grpo'\n{}", String::from_iter((0..maps).map(node)));
        fs::write(model.path().join("g.toml"), graph).unwrap();
        let two = rollgraph_plan::CLUSTERS[1].1.replace("gpus_per_node = 8", "gpus_per_node = 2");
        fs::write(model.path().join("c.toml"), two).unwrap();
        let line =
            "plan g.toml --model . --data data.jsonl --reward regex:a --cluster c.toml --json";
        let (_, stdout, stderr) = rollgraph(model.path(), line);
        serde_json::from_str::<Value>(&stdout).expect(&stderr)["tried"].clone()
    };
    assert_eq!(tried(10), tried(1));
}
