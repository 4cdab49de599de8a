//! Turns a classifier's outputs into one number.

use rollgraph_error::{Error, Result};
use serde_json::Value;

/// The outputs of a classifier's head.
#[derive(Clone, Debug)]
pub struct Labels {
    names: Vec<String>,
    problem_type: String,
}

/// How to read one number from a classifier's logits.
#[derive(Clone, Copy, Debug)]
pub struct Readout {
    index: usize,
    function: ScoreFunction,
}

#[derive(Clone, Copy, Debug)]
enum ScoreFunction {
    Raw,
    Sigmoid,
    Softmax,
}

/// Turns a language model's `config` into that of a sequence classifier with this many `outputs`.
pub fn as_classifier(config: &mut Value, outputs: usize) {
    let class = config["architectures"][0].as_str().unwrap_or_default();
    if class.ends_with("ForSequenceClassification") {
        return;
    }
    let endings = ["ForCausalLM", "LMHeadModel", "ForConditionalGeneration"];
    let family = endings.into_iter().fold(class, str::trim_end_matches);
    // In this family, the name without `Text` is the multimodal classifier's.
    let text = if config["model_type"] == "qwen3_5_text" { "Text" } else { "" };
    config["architectures"] = vec![format!("{family}{text}ForSequenceClassification")].into();
    let labels = || (0..outputs).map(|index| (index, format!("LABEL_{index}")));
    config["id2label"] = labels().map(|(index, label)| (index.to_string(), label)).collect();
    config["label2id"] = labels().map(|(index, label)| (label, index)).collect();
    // An older config may count labels that the language model never had.
    if let Some(keys) = config.as_object_mut() {
        keys.retain(|key, _| !key.ends_with("num_labels"));
    }
}

impl Labels {
    /// Reads `id2label`, or else `num_labels`. With neither there are two, as in transformers.
    pub fn from_config(config: &Value) -> Self {
        let named = &config["id2label"];
        let count = named.as_object().map(|names| names.len() as u64);
        let count = count.or(config["num_labels"].as_u64()).filter(|&n| n > 0).unwrap_or(2);
        let name = |index: u64| match named[index.to_string()].as_str() {
            Some(name) => name.to_owned(),
            None => format!("LABEL_{index}"),
        };
        let problem_type = config["problem_type"].as_str().unwrap_or_default().to_owned();
        Self { names: (0..count).map(name).collect(), problem_type }
    }

    /// The number of outputs: one or more.
    #[allow(clippy::len_without_is_empty)]
    pub fn len(&self) -> usize {
        self.names.len()
    }

    /// Chooses a label by its name, in any case, or by its index. A head with one output needs none.
    pub fn select(&self, label: Option<&str>) -> Result<Readout> {
        let choices = || format!("choose from `{}`", self.names.join("`, `"));
        let Some(label) = label else {
            if self.len() == 1 {
                return Ok(Readout { index: 0, function: ScoreFunction::Raw });
            }
            let cause = format!("the model has {} labels, and none is chosen", self.len());
            return Err(Error::input(cause).hint(format!("add `#LABEL` to it; {}", choices())));
        };
        let index = (self.names.iter().position(|name| name == label))
            .or_else(|| self.names.iter().position(|n| n.to_lowercase() == label.to_lowercase()))
            .or_else(|| label.parse().ok().filter(|&index| index < self.len()))
            .ok_or_else(|| Error::input(format!("unknown label `{label}`")).hint(choices()))?;
        let function = match self.problem_type.as_str() {
            _ if self.len() == 1 => ScoreFunction::Sigmoid,
            "multi_label_classification" => ScoreFunction::Sigmoid,
            "regression" => ScoreFunction::Raw,
            _ => ScoreFunction::Softmax,
        };
        Ok(Readout { index, function })
    }
}

impl Readout {
    /// The chosen label's probability: by softmax, or by sigmoid if the head is multi-label or has
    /// one output. The raw value if no label was chosen, or from a regression with several outputs.
    ///
    /// `logits` holds one value for each label.
    pub fn apply(&self, logits: &[f32]) -> f64 {
        let chosen = f64::from(logits[self.index]);
        match self.function {
            ScoreFunction::Raw => chosen,
            ScoreFunction::Sigmoid => 1.0 / (1.0 + (-chosen).exp()),
            ScoreFunction::Softmax => {
                1.0 / logits.iter().map(|&logit| (f64::from(logit) - chosen).exp()).sum::<f64>()
            }
        }
    }
}
