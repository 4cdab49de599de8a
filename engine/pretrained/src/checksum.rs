//! Checksums that tell whether a model is still the same. Checkpoints hold them, so they must not
//! change from release to release.

use std::fs;

use crc32fast::Hasher;
use rollgraph_error::{Error, Result};

use crate::Pretrained;
use crate::tokenizer;

impl Pretrained {
    /// A checksum of the config and every value of the weights, however they are divided among files.
    /// Fails if those files have changed since they were first opened.
    pub fn checksum(&self) -> Result<u32> {
        let weights = self.weights()?;
        let mut hasher = Hasher::new();
        if self.file_cache.stamps.get() != Some(&weights.stamps()) {
            let cause = format!("the weights of `{}` changed while they were loaded", self.name());
            return Err(Error::input(cause).hint("run the command again once they are in place"));
        }
        hasher.update(self.config().to_string().as_bytes());
        let is_parameter = |name: &&str| {
            [".weight", ".bias", ".A_log", ".dt_bias"].iter().any(|end| name.ends_with(end))
                || name.contains(".experts.")
        };
        let mut names: Vec<&str> = weights.names().filter(is_parameter).collect();
        names.sort_unstable();
        names.into_iter().try_for_each(|name| weights.hash(name, &mut hasher))?;
        Ok(hasher.finalize())
    }

    /// A checksum of the vocabulary, the tokenizer's settings and the chat template. It reads only
    /// the files that a tokenizer is loaded from: a cache may get others at any time.
    pub fn tokenizer_checksum(&self) -> Result<u32> {
        let mut hasher = Hasher::new();
        let settings = tokenizer::settings(self)?;
        hasher.update(settings.to_string().as_bytes());
        hasher.update(tokenizer::template_source(self, &settings)?.unwrap_or_default().as_bytes());
        for name in ["tokenizer.json", "vocab.txt", "vocab.json", "merges.txt"] {
            let Some(path) = self.file(name)? else { continue };
            hasher.update(&fs::read(&path).map_err(|cause| Error::reading(&path, cause))?);
            if name != "vocab.json" {
                break;
            }
        }
        Ok(hasher.finalize())
    }
}
