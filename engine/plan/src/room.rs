//! The memory that the models leave for activations, and which updates can reuse the sampler's.

use rollgraph_error::{Error, Result};

use crate::Plan;

/// What a process needs besides its tensors: code, tokenizers, data and the system's own.
const RESERVE_BYTES: usize = 400_000_000;

/// The bytes of `memory` that are left for activations when models take `held`.
pub fn room_bytes(memory: usize, held: usize) -> usize {
    memory.saturating_sub(held + RESERVE_BYTES.max(memory / 20))
}

/// Reads an amount of memory, such as `8GB` or `512MiB`.
pub fn parse_bytes(text: &str) -> Result<usize> {
    let (number, unit) = text.split_at(text.find(char::is_alphabetic).unwrap_or(text.len()));
    let unit = unit.trim().to_lowercase();
    let scale = ["m", "g", "t"].iter().zip(2..).find_map(|(prefix, power)| {
        match unit.strip_prefix(prefix)? {
            "" | "b" => Some(1000f64.powi(power)),
            "i" | "ib" => Some(1024f64.powi(power)),
            _ => None,
        }
    });
    let bytes = number.trim().parse::<f64>().ok().zip(scale).map(|(number, scale)| number * scale);
    bytes.filter(|bytes| (1.0..1e18).contains(bytes)).map(|bytes| bytes as usize).ok_or_else(|| {
        Error::input(format!("`{text}` is not an amount of memory"))
            .hint("write a number and a unit, such as `8GB` or `512MiB`")
    })
}

impl Plan {
    /// Whether `node` is an update that can take its activations from a sampler, which has the same
    /// weights in the same place.
    pub fn reuses(&self, node: usize) -> bool {
        (0..node).any(|sampler| self.passes_on(sampler, node))
    }

    /// Whether `node` is such a sampler.
    pub fn records(&self, node: usize) -> bool {
        (node + 1..self.nodes.len()).any(|update| self.passes_on(node, update))
    }

    fn passes_on(&self, sampler: usize, update: usize) -> bool {
        let (from, to) = (&self.nodes[sampler], &self.nodes[update]);
        (from.checked.draws && to.checked.optimizes && from.copy == to.copy)
            && !to.recompute
            && self.pacing.max_staleness == 0
            // Its replicas would have to agree on every micro-batch.
            && to.site.layout.zero < 3
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn amounts_need_a_unit() {
        for (text, bytes) in [("8GB", 8e9), (" 1.5 g ", 1.5e9), ("512MiB", 536_870_912.0)] {
            assert_eq!(parse_bytes(text).unwrap(), bytes as usize);
        }
        for text in ["", "8", "GB", "-1GB", "0GB", "8 gigs", "1e99GB", "NaN", "8,5GB", "８GB"] {
            assert!(parse_bytes(text).unwrap_err().to_string().contains("such as `8GB`"), "{text}");
        }
    }
}
