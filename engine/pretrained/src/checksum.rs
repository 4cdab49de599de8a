//! Checksums that tell whether a model is still the same. Checkpoints hold them, so they must not
//! change from release to release.

use std::fs;

use crc32fast::Hasher;
use rollgraph_error::{Error, Result};

use crate::Pretrained;
use crate::tokenizer;

const BLOCK_FLOATS: usize = 1 << 20;

impl Pretrained {
    /// Of the config and every value of the weights, however they are divided among files.
    pub fn checksum(&self) -> Result<u32> {
        let (weights, mut hasher) = (self.weights()?, Hasher::new());
        hasher.update(self.config().to_string().as_bytes());
        let is_parameter = |name: &&str| name.ends_with(".weight") || name.ends_with(".bias");
        let mut names: Vec<&str> = weights.names().filter(is_parameter).collect();
        names.sort_unstable();
        for name in names {
            let (rows, cols) = match weights.shape(name) {
                Some(&[cols]) => (1, cols),
                Some(&[rows, cols]) => (rows, cols),
                _ => continue,
            };
            let block_rows = (BLOCK_FLOATS / cols.max(1)).max(1);
            for first in (0..rows).step_by(block_rows) {
                let block = first..rows.min(first + block_rows);
                let mut values = vec![0.0; block.len() * cols];
                weights.read(name, block, 0..cols, &mut values)?;
                hasher.update(bytemuck::cast_slice(&values));
            }
        }
        Ok(hasher.finalize())
    }

    /// Of the vocabulary, the tokenizer's settings and the chat template. It asks only for the files
    /// that a tokenizer is loaded from: a cache may get others at any time.
    pub fn tokenizer_checksum(&self) -> Result<u32> {
        let (mut hasher, settings) = (Hasher::new(), tokenizer::settings(self)?);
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
