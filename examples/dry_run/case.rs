//! GRPO on Qwen's shapes, on GPUs of 80 GB that compute nothing.

use rollgraph::{Graph, Job, Precision, Result, Settings};
use rollgraph_cuda_host::dry_run::{self, Counts};
use rollgraph_runtime::Session;
use serde_json::json;
use tempfile::TempDir;

const CARD_BYTES: usize = 80_000_000_000;
/// A model with no tokenizer takes four bytes as a token.
const PROMPT_BYTES: usize = 4 * 128;

/// What a job was predicted to take, and what it took.
pub struct Outcome {
    /// Where each node ran, as `explain` says.
    pub layouts: String,
    pub predicted_peak_bytes: f64,
    pub peak_bytes: f64,
    pub preemptions: f64,
    pub response_tokens: f64,
    /// The estimated time of the last step.
    pub seconds: f64,
    /// The most that any GPU spent of that time in collectives that nothing overlapped.
    pub exposed_seconds: f64,
    /// The last step's counts on the GPU that used the most memory.
    pub counts: Counts,
}

/// A folder with the config of Qwen2.5 of this `size`, or of Qwen3-30B-A3B, and with prompts of 128 tokens.
pub fn qwen(size: &str) -> TempDir {
    let (hidden, ffn, layers, heads, kv_heads, vocab, tied) = match size {
        "0.5B" => (896, 4864, 24, 14, 2, 151_936, true),
        "1.5B" => (1536, 8960, 28, 12, 2, 151_936, true),
        "3B" => (2048, 11_008, 36, 16, 2, 151_936, true),
        // 3B with more layers: the least that fits one GPU only by offloading.
        "3.6B" => (2048, 11_008, 43, 16, 2, 151_936, true),
        "7B" => (3584, 18_944, 28, 28, 4, 152_064, false),
        "Qwen1.5-7B" => (4096, 11_008, 32, 32, 32, 151_936, false),
        "30B-A3B" => (2048, 6144, 48, 32, 4, 151_936, false),
        _ => panic!(
            "there is no model {size}: write 0.5B, 1.5B, 3B, 3.6B, 7B, 30B-A3B or Qwen1.5-7B"
        ),
    };
    let mut config = json!({"model_type": "qwen2", "hidden_size": hidden, "intermediate_size": ffn,
        "num_hidden_layers": layers, "num_attention_heads": heads, "num_key_value_heads": kv_heads,
        "vocab_size": vocab, "tie_word_embeddings": tied, "max_position_embeddings": 32_768});
    if size == "30B-A3B" {
        let keys = json!({"model_type": "qwen3_moe", "head_dim": 128, "num_experts": 128,
            "num_experts_per_tok": 8, "moe_intermediate_size": 768, "norm_topk_prob": true});
        config.as_object_mut().unwrap().extend(keys.as_object().unwrap().clone());
    }
    let row = |row: usize| format!("{}\n", json!({"prompt": format!("{row:x<PROMPT_BYTES$}")}));
    let folder = TempDir::new().unwrap();
    std::fs::write(folder.path().join("config.json"), config.to_string()).unwrap();
    std::fs::write(folder.path().join("data.jsonl"), String::from_iter((0..256).map(row))).unwrap();
    folder
}

/// Takes `steps` on `gpus` GPUs under a `preset`, with `params` such as `lora_rank=16 kl_coef=0`,
/// among which `--batch-invariant` may be.
/// Every response runs to its limit.
pub fn run(size: &str, gpus: usize, preset: &str, params: &str, steps: u64) -> Result<Outcome> {
    let folder = qwen(size);
    // The rewards are all alike, and an update would skip responses whose advantage is 0.
    let text = "extends = 'grpo'\n[nodes.update]\nloss = [\
        { term = 'pg', advantage = 'advantage + 1', behavior = 'old_logprob', clip = 0.2 },\
        { term = 'kl', reference = 'ref_logprob', weight = 'kl_coef' }]";
    let mut graph = Graph::from_toml_with(text, "dry_run.toml", rollgraph_graphs::GRAPHS)?;
    let task = graph.task_mut();
    task.model = Some(folder.path().display().to_string());
    task.data = Some(folder.path().join("data.jsonl").display().to_string());
    task.reward = Some("regex:.".into());
    for (name, value) in params.split_whitespace().filter_map(|param| param.split_once('=')) {
        graph.set(name, value)?;
    }
    let mut settings = Settings::default();
    settings.batch_invariant = params.split_whitespace().any(|word| word == "--batch-invariant");
    settings.gpus = Some(dry_run::gpus::<CARD_BYTES>(&format!("cuda:0-{}", gpus - 1))?);
    settings.devices = gpus;
    settings.memory = Some(CARD_BYTES);
    settings.placement = preset.into();
    settings.precision = Precision::Bf16;
    settings.random_weights = true;
    // This machine's memory says nothing of a host with such GPUs.
    settings.skip_memory_check = true;
    let job = Job::new(graph, &rollgraph::registry(), settings)?;

    let (prediction, _) = job.predict_memory()?.expect("the memory was given");
    let layout = |node: &rollgraph_plan::PlacedNode| {
        let offload = if node.offload { ",offload" } else { "" };
        node.copy.map(|_| format!("{} {}{offload}", node.checked.name, node.device_mesh.layout))
    };
    let layouts = Vec::from_iter(job.plan().nodes.iter().filter_map(layout)).join("; ");
    let mut session = Session::start(job, folder.path())?;
    let mut last = None;
    for _ in 0..steps {
        dry_run::take_counts();
        last = Some(session.step("response", "reward")?.0);
    }
    let metrics = last.expect("there is a step");
    let metric = |name: &str| metrics.get(name).and_then(|value| value.as_f64()).unwrap_or(0.0);
    let gpus = dry_run::take_counts();
    let exposed = |gpu: &Counts| gpu.nodes.iter().map(|node| node.exposed_seconds).sum();
    Ok(Outcome {
        seconds: gpus.iter().map(|gpu| gpu.seconds).fold(0.0, f64::max),
        exposed_seconds: gpus.iter().map(exposed).fold(0.0, f64::max),
        layouts,
        predicted_peak_bytes: prediction.peak_bytes.into_iter().max().unwrap_or(0) as f64,
        peak_bytes: metric("memory/peak_bytes"),
        preemptions: metric("memory/preemptions"),
        response_tokens: metric("response_tokens"),
        counts: gpus.into_iter().max_by_key(|own| own.extent_bytes).unwrap_or_default(),
    })
}
