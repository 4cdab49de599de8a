//! Applies a PEFT adapter to the weights of its base model, as they are read.

mod experts;

use std::ops::Range;
use std::path::Path;

use regex::Regex;
use rollgraph_error::{Error, Result};
use serde_json::Value;

use self::experts::{ExpertRows, check_target_parameters, wraps_experts};
use super::{AdaptedTensor, StoredTensor, WeightsReader};

const PREFIX: &str = "base_model.model.";
/// Options of PEFT's `LoraConfig` under which an adapter is not a plain LoRA update of the weight.
const UNSUPPORTED: [&str; 9] = [
    "use_dora",
    "use_qalora",
    "use_bdlora",
    "lora_bias",
    "layer_replication",
    "alora_invocation_tokens",
    "arrow_config",
    "kasa_config",
    "trainable_token_indices",
];
/// Initialisations that leave the base model's weights as they are.
const PLAIN_STARTS: [&str; 3] = ["gaussian", "eva", "orthogonal"];

/// A LoRA update, `scale * B A`, that is added to a tensor.
#[derive(Clone, Debug)]
pub(super) struct LoraDelta {
    /// LoRA's A, of shape `[rank, inputs]`.
    pub(super) a: StoredTensor,
    /// LoRA's B, of shape `[outputs, rank]`.
    pub(super) b: StoredTensor,
    pub(super) scale: f32,
    /// The tensor has a row for each input, as embeddings and GPT-2's linear layers do.
    is_transposed: bool,
    /// For an adapter of experts, A is `[expert][rank][input]` and B is `[output][rank][expert]`.
    experts: Option<ExpertRows>,
}

/// Refuses an `adapter_config.json` that asks for more than plain LoRA.
pub(crate) fn check_adapter_config(config: &Value) -> Result<()> {
    let is_set = |key: &&str| match &config[*key] {
        Value::Null | Value::Bool(false) => false,
        Value::Array(items) => !items.is_empty(),
        _ => true,
    };
    let start = config["init_lora_weights"].as_str().map(str::to_lowercase);
    let key = match UNSUPPORTED.into_iter().find(is_set) {
        _ if config["peft_type"] != "LORA" => "peft_type",
        Some(key) => key,
        None if start.is_some_and(|start| !PLAIN_STARTS.contains(&&*start)) => "init_lora_weights",
        None => return check_target_parameters(config),
    };
    Err(unsupported(format!("`{key}` = {} in adapter_config.json", config[key])))
}

fn unsupported(what: String) -> Error {
    Error::input(format!("{what} is not supported"))
        .hint("merge the adapter with PEFT's `merge_and_unload`, and save the whole model")
}

impl WeightsReader {
    /// Applies the adapter in the file at `path`, whose `adapter_config.json` is `config`.
    pub(crate) fn adapt(&mut self, config: &Value, path: &Path) -> Result<()> {
        let saved = self.map_file(path)?;
        let mut lora_matrices = Vec::new();
        for (full_name, stored) in &saved {
            let name = full_name.strip_prefix(PREFIX).unwrap_or(full_name);
            let is_embedding = name.contains(".lora_embedding_");
            let [a, b] = match is_embedding {
                true => [".lora_embedding_A", ".lora_embedding_B"],
                false => [".lora_A.weight", ".lora_B.weight"],
            };
            let twin = |from, to| saved.get(&full_name.replace(from, to));
            if let Some((module, twin)) = name.strip_suffix(a).zip(twin(a, b)) {
                lora_matrices.push((module, stored, twin, is_embedding));
            } else if name.ends_with(b) && twin(b, a).is_some() {
                // It is taken together with its A.
            } else if name.contains("lora_")
                || !(name.ends_with(".weight") || name.ends_with(".bias"))
            {
                return Err(unsupported(format!("the adapter's tensor `{full_name}`")));
            } else {
                // `modules_to_save`, trained biases and saved embeddings replace the base's tensors.
                let name = name.replace(".base_layer.", ".");
                let own = self.own_name(&name).unwrap_or(name);
                self.tensors
                    .insert(own, AdaptedTensor { stored: stored.clone(), deltas: Vec::new() });
            }
        }
        for (module, a, b, is_embedding) in lora_matrices {
            if wraps_experts(module) {
                self.adapt_experts(config, module, [a, b])?;
                continue;
            }
            let name = self.own_name(&format!("{module}.weight"));
            let tensor = name.and_then(|name| self.tensors.get_mut(&name));
            let is_conv1d = ["c_attn", "c_proj", "c_fc"].iter().any(|own| module.ends_with(own));
            let is_transposed = is_embedding || is_conv1d;
            let fits = |tensor: &&mut AdaptedTensor| match (&a.shape[..], &b.shape[..]) {
                (&[rank, inputs], &[outputs, same]) if rank == same && rank > 0 => {
                    tensor.stored.shape
                        == if is_transposed { [inputs, outputs] } else { [outputs, inputs] }
                }
                _ => false,
            };
            let tensor = tensor.filter(fits).ok_or_else(|| {
                Error::input(format!("the adapter of `{module}` fits no tensor of the base model"))
                    .hint("check `base_model_name_or_path` in adapter_config.json")
            })?;
            let scale = scale(config, module, a.shape[0])?;
            tensor.deltas.push(LoraDelta {
                a: a.clone(),
                b: b.clone(),
                scale,
                is_transposed,
                experts: None,
            });
        }
        Ok(())
    }

    /// Adds a rectangle of `delta` to `out`.
    pub(super) fn add_lora_delta(
        &self,
        delta: &LoraDelta,
        rows: Range<usize>,
        cols: Range<usize>,
        mut out: &mut [f32],
    ) -> Result<()> {
        let Some(experts) = delta.experts else {
            return self.add_one_delta(delta, 0, rows, cols, out);
        };
        for (expert, rows) in experts.split(rows) {
            let out = out.split_off_mut(..rows.len() * cols.len()).expect("each row has a place");
            self.add_one_delta(delta, expert, rows, cols.clone(), out)?;
        }
        Ok(())
    }

    /// Adds a rectangle of the update of one `expert`, which is 0 for any other module, to `out`.
    fn add_one_delta(
        &self,
        delta: &LoraDelta,
        expert: usize,
        rows: Range<usize>,
        cols: Range<usize>,
        out: &mut [f32],
    ) -> Result<()> {
        let experts = delta.experts.map_or(1, |own| own.experts);
        let rank = delta.a.shape[0] / experts;
        let (outputs, inputs) = if delta.is_transposed { (&cols, &rows) } else { (&rows, &cols) };
        let mut a = vec![0.0; rank * inputs.len()];
        let mut b = vec![0.0; outputs.len() * rank * experts];
        self.read_stored(
            "lora_A",
            &delta.a,
            expert * rank..(expert + 1) * rank,
            inputs.clone(),
            &mut a,
        )?;
        self.read_stored("lora_B", &delta.b, outputs.clone(), 0..rank * experts, &mut b)?;
        let b = Vec::from_iter(b.into_iter().skip(expert).step_by(experts));
        let (left, right) = match delta.is_transposed {
            true => (transposed(&a, inputs.len()), transposed(&b, rank)),
            false => (b, a),
        };
        for (out, left) in out.chunks_exact_mut(cols.len()).zip(left.chunks_exact(rank)) {
            for (left, right) in left.iter().zip(right.chunks_exact(cols.len())) {
                let scaled = delta.scale * left;
                out.iter_mut().zip(right).for_each(|(out, right)| *out += scaled * right);
            }
        }
        Ok(())
    }
}

fn transposed(matrix: &[f32], cols: usize) -> Vec<f32> {
    (0..cols).flat_map(|col| matrix[col..].iter().step_by(cols).copied()).collect()
}

/// The scale of `module`'s LoRA update: alpha over the rank, or over its root with rsLoRA.
fn scale(config: &Value, module: &str, rank: usize) -> Result<f32> {
    let mut alpha = config["lora_alpha"].as_f64().unwrap_or(8.0);
    for (pattern, value) in config["alpha_pattern"].as_object().into_iter().flatten() {
        let regex = Regex::new(&format!(r"^(.*\.)?({pattern})$"))
            .map_err(|_| unsupported(format!("`{pattern}` in `alpha_pattern`")))?;
        if regex.is_match(module) {
            alpha = value.as_f64().unwrap_or(alpha);
            break;
        }
    }
    let divisor = if config["use_rslora"] == true { (rank as f64).sqrt() } else { rank as f64 };
    Ok((alpha / divisor) as f32)
}
