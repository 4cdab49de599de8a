//! The embeddings and the head of a model whose config ties them, as transformers loads them.

use rollgraph_error::Result;

use super::{AdaptedTensor, RESIDENT_BYTES_MAX, StoredTensor, WeightsReader, row_blocks};

const HEAD: &str = "lm_head.weight";
const EMBEDDINGS: [&str; 2] = ["model.embed_tokens.weight", "transformer.wte.weight"];

impl WeightsReader {
    /// Lets a head that is stored alone stand for the embeddings. With `adds_head`, embeddings that
    /// are stored alone stand for the head too, so that an adapter can change one and not the other.
    pub(crate) fn share_tied(&mut self, adds_head: bool) {
        match (self.embeddings(), self.tensors.get(HEAD).cloned()) {
            (None, Some(head)) => {
                let is_gpt2 = self.own_name("transformer.wpe.weight").is_some();
                self.tensors.insert(EMBEDDINGS[usize::from(is_gpt2)].into(), head);
            }
            (Some(name), None) if adds_head => {
                self.tensors.insert(HEAD.into(), self.tensors[&name].clone());
            }
            _ => {}
        }
    }

    /// Whether there is a head with other values than the embeddings.
    pub(crate) fn has_own_head(&self) -> Result<bool> {
        let Some((name, head)) = self.embeddings().zip(self.tensors.get(HEAD)) else {
            return Ok(false);
        };
        let embeddings = &self.tensors[&name];
        let own = &head.stored;
        let other = &embeddings.stored;
        let &[rows, cols] = &own.shape[..] else { return Ok(true) };
        if own.shape != other.shape {
            return Ok(true);
        }
        let is_plain =
            |tensor: &AdaptedTensor| tensor.deltas.is_empty() && tensor.stored.scales.is_none();
        if own.dtype == other.dtype && is_plain(head) && is_plain(embeddings) {
            return Ok(own != other && !self.have_equal_bytes(own, other));
        }
        for block in row_blocks(rows, cols) {
            let [mut a, mut b] = [(); 2].map(|()| vec![0.0; block.len() * cols]);
            self.read(HEAD, block.clone(), 0..cols, &mut a)?;
            self.read(&name, block, 0..cols, &mut b)?;
            if a != b {
                return Ok(true);
            }
        }
        Ok(false)
    }

    /// The number of rows of the embeddings.
    pub(crate) fn vocabulary(&self) -> Option<usize> {
        self.shape(&self.embeddings()?)?.first().copied()
    }

    fn embeddings(&self) -> Option<String> {
        EMBEDDINGS.into_iter().find_map(|name| self.own_name(name))
    }

    /// Whether two tensors of one shape and dtype hold the same bytes.
    fn have_equal_bytes(&self, a: &StoredTensor, b: &StoredTensor) -> bool {
        let len = a.shape.iter().product::<usize>() * a.dtype.bitsize() / 8;
        (0..len).step_by(RESIDENT_BYTES_MAX).all(|start| {
            let end = len.min(start + RESIDENT_BYTES_MAX);
            let [(a, in_a), (b, in_b)] =
                [a, b].map(|own| (&self.files[own.file], own.offset + start..own.offset + end));
            let are_equal = a.bytes()[in_a.clone()] == b.bytes()[in_b.clone()];
            a.release(in_a);
            b.release(in_b);
            are_equal
        })
    }
}
