//! Checkpoints that hold a language model among other modules, such as a vision tower. Only the language
//! model is run and trained. The other modules' tensors are carried into an export as they are.

use serde_json::Value;

use crate::architecture::Architecture;

/// Where a multimodal checkpoint keeps what a text-only one keeps under `model.`.
pub const LANGUAGE_MODEL: &str = "model.language_model.";

/// A family that is published with other modules around its language model.
pub(crate) struct Multimodal {
    /// The `model_type` of the whole.
    pub(crate) model_type: &'static str,
    /// The `model_type` of the language model, whose keys are under `text_config`.
    pub(crate) text_type: &'static str,
    /// The other modules, without a leading `model.`.
    carried: &'static [&'static str],
}

pub(crate) const MULTIMODAL: &[Multimodal] = &[
    Multimodal {
        model_type: "gemma4",
        text_type: "gemma4_text",
        carried: &["vision_tower", "audio_tower", "embed_vision", "embed_audio"],
    },
    Multimodal { model_type: "qwen3_5", text_type: "qwen3_5_text", carried: &["visual", "mtp"] },
    Multimodal {
        model_type: "qwen3_5_moe",
        text_type: "qwen3_5_moe_text",
        carried: &["visual", "mtp"],
    },
];

impl Multimodal {
    /// The family of a `config.json` whose language model is under `text_config`.
    pub(crate) fn of(config: &Value) -> Option<&'static Self> {
        MULTIMODAL.iter().find(|family| config["model_type"] == family.model_type)
    }
}

/// The part of a `config.json` that describes the language model: all of it, unless it is multimodal.
pub fn text_config(config: &Value) -> &Value {
    Multimodal::of(config).map_or(config, |_| &config["text_config"])
}

/// The modules that a checkpoint with `config` may hold beside its language model, without a leading
/// `model.`. A text-only checkpoint may have kept some, such as those for multi-token prediction.
pub fn carried_modules(config: &Value) -> &'static [&'static str] {
    let model_type = config["model_type"].as_str().unwrap_or_default();
    let is_meant = |own: &&Multimodal| [own.model_type, own.text_type].contains(&model_type);
    MULTIMODAL.iter().find(is_meant).map_or(&[], |family| family.carried)
}

impl Architecture {
    /// Renames the tensors from a text-only checkpoint's names to a multimodal one's.
    pub(crate) fn nest_names(&mut self) {
        let of_tensors = self.tensors.iter_mut().map(|tensor| &mut tensor.name);
        for name in of_tensors.chain(self.stored.iter_mut().map(|stored| &mut stored.name)) {
            if let Some(rest) = name.strip_prefix("model.") {
                *name = format!("{LANGUAGE_MODEL}{rest}");
            }
        }
    }
}
