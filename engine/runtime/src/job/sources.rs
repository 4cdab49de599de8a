//! A job's pretrained files, and the checksums by which a resumed run or another rank knows that it
//! has the same.

use std::collections::{BTreeMap, BTreeSet};

use rollgraph_device::DType;
use rollgraph_error::{Error, Result, info, warn};
use rollgraph_pretrained::Pretrained;
use rollgraph_shape::Architecture;
use serde::{Deserialize, Serialize};

use crate::job::Job;
use crate::settings::Settings;

/// The endings of tensors that a checkpoint may hold although no model reads them from it.
const SPARE_TENSORS: [&str; 5] =
    ["inv_freq", ".attn.bias", ".attn.masked_bias", "lm_head.weight", "score.weight"];

/// The tensors that a checkpoint may hold for layers that read another layer's keys and values.
fn replaced_by_shared_kv(architecture: &Architecture) -> Vec<String> {
    let ends = ["k_proj.weight", "k_proj.bias", "v_proj.weight", "v_proj.bias", "k_norm.weight"];
    let mut names = Vec::new();
    for (layer, block) in architecture.layer_blocks().iter().enumerate() {
        if block.attention().is_some_and(|attention| attention.kv_source.is_some()) {
            names.extend(ends.map(|end| format!("model.layers.{layer}.self_attn.{end}")));
        }
    }
    names
}

/// Opens a model of the graph as its run first did.
pub(crate) fn open(name: &str, settings: &Settings) -> Result<Pretrained> {
    let open = if settings.revision == 0 { Pretrained::open_literally } else { Pretrained::open };
    Ok(open(name)?.with_config_only(settings.random_weights))
}

impl Job {
    /// Downloads the weights, and warns of tensors that will not be used and of a model that reads
    /// the main model's tokens as others.
    pub(crate) fn fetch_weights(&self) -> Result<()> {
        let main = self.main_copy().map(|copy| self.files[&self.plan.copies[copy].model].name());
        let mut seen = BTreeSet::new();
        for copy in &self.plan.copies {
            let files = &self.files[&copy.model];
            let name = files.name();
            if files.is_config_only() || !seen.insert(name) {
                continue;
            }
            let weights = files.weights()?;
            let stored = copy.architecture.stored().iter();
            let names =
                stored.flat_map(|own| own.names().map(str::to_owned).chain(own.expert_names()));
            let names = names.chain(replaced_by_shared_kv(&copy.architecture));
            let used: BTreeSet<String> = names.filter_map(|name| weights.own_name(&name)).collect();
            let is_spare = |tensor: &str| {
                files.carries(tensor) || SPARE_TENSORS.iter().any(|end| tensor.ends_with(end))
            };
            let unused: Vec<&str> = weights
                .names()
                .filter(|tensor| !used.contains(*tensor) && !is_spare(tensor))
                .collect();
            if let Some(first) = unused.first() {
                warn!(
                    "the config of {name} has no place for {} of its tensors, such as `{}`: \
                     they are neither used nor exported",
                    unused.len(),
                    first.escape_debug()
                );
            }
            let quantization = copy.architecture.quantization().map(DType::name);
            if let Some(published) = files.quantization().filter(|_| quantization.is_none()) {
                info!(
                    "note: {name} is in {published}, and is dequantised as it loads, so it takes \
                     the memory of a plain model"
                );
            }
            if let Some(format) = quantization.filter(|_| files.has_adapter()) {
                warn!(
                    "the adapter {name} is merged into its base before that is quantised to \
                     {format}, which may round its changes away"
                );
            }
            if !files.config()["auto_map"].is_null() {
                warn!(
                    "the config of {name} names its own code in `auto_map`, which is not \
                     run: the model is read as a plain {}",
                    files.config()["model_type"]
                );
            }
            if let Some(main) = main.filter(|main| *main != name)
                && let Ok(own) = files.tokenizer()
                && let Some(id) = self.tokenizer()?.first_difference(&own)
            {
                warn!("{name} is given the tokens of {main}, but has another token {id}");
                info!(
                    "hint: a graph's models must share a tokenizer; `--reward model:NAME` need not"
                );
            }
        }
        Ok(())
    }

    /// Takes the checksums and the tokenizer files of the models that were just loaded, so that
    /// checkpoints and the export do not depend on later changes to those files.
    pub(crate) fn pin_files(&self) -> Result<()> {
        if self.settings.random_weights {
            return Ok(());
        }
        Sources::of(self)?;
        let main = self.main_copy().map(|copy| &self.files[&self.plan.copies[copy].model]);
        main.map_or(Ok(()), Pretrained::hold_tokenizer_files)
    }
}

/// Checksums of a job's pretrained models and tokenizer.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Sources {
    /// Each model's checksum, by the graph's name for the model.
    #[serde(rename = "sources")]
    models: BTreeMap<String, u32>,
    /// The checksum of the tokenizer and the chat template. A checkpoint may lack it.
    tokenizer: Option<u32>,
}

impl Sources {
    /// The checksums of `job`. They cover every weight, so a job computes them only once.
    pub(crate) fn of(job: &Job) -> Result<Self> {
        let read = || {
            // Models of one source, such as an actor and its reference, read its files once.
            let mut by_source = BTreeMap::new();
            let models = job.files.iter().map(|(name, files)| {
                let checksum = by_source.entry(files.name()).or_insert_with(|| files.checksum());
                Ok((name.clone(), checksum.clone()?))
            });
            let main = job.main_copy().map(|copy| &job.files[&job.plan.copies[copy].model]);
            Ok(Self {
                models: models.collect::<Result<_>>()?,
                tokenizer: main.map(|files| files.tokenizer_checksum()).transpose()?,
            })
        };
        job.sources.get_or_init(read).clone()
    }

    /// Fails unless the trained models and the tokenizer of `job` have the files that another run
    /// began with. A frozen model may have others, with a warning.
    pub(crate) fn check_trained(&self, job: &Job) -> Result<()> {
        let now = Self::of(job)?;
        for (model, sum) in &now.models {
            let name = job.files[model].name();
            let is_trained = job.plan.weight_writers(model).next().is_some();
            match self.models.get(model) {
                Some(was) if was != sum && is_trained => {
                    return Err(Error::input(format!(
                        "its `{model}` started from other files than those of {name}"
                    ))
                    .hint("leave out the graph and `--model`, to take that run's"));
                }
                Some(was) if was != sum => {
                    warn!("`{model}` is {name}, whose files are not those that the checkpoint had");
                }
                _ => {}
            }
        }
        match self.tokenizer.is_none() || self.tokenizer == now.tokenizer {
            true => Ok(()),
            false => Err(Error::input("it had another tokenizer or chat template")
                .hint("put the old ones back, or start a new run with that one as its `--model`")),
        }
    }

    /// Fails unless `job` has the files that a run began with.
    pub(crate) fn check(&self, job: &Job) -> Result<()> {
        let now = Self::of(job)?;
        let changed = now.models.iter().find(|(name, sum)| self.models.get(*name) != Some(sum));
        let what = match changed {
            Some((model, _)) => format!("the files of {} have", job.files[model].name()),
            None if self.tokenizer.is_none() || self.tokenizer == now.tokenizer => return Ok(()),
            None => "the tokenizer or the chat template has".into(),
        };
        Err(Error::input(format!("{what} changed since the run began"))
            .hint("put the old files back to resume it, or choose another `--out`"))
    }
}
