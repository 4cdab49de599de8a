//! The device's calls on weights that are quantised or bf16.

use rollgraph_device::{Buffer, DType, QuantizedWeights, View};

use crate::quantized::NarrowMat;
use crate::{Cpu, rows_per_task};

impl QuantizedWeights for Cpu {
    fn words_of(&self, blocks: View) -> Buffer {
        let mut words = self.memory.scratch(blocks.dtype().words(blocks.len()));
        let rows = NarrowMat::of(blocks).expect("the values are not f32").row_words();
        for (to, row) in words.chunks_mut(blocks.dtype().words(blocks.cols())).zip(rows) {
            to.copy_from_slice(row);
        }
        Buffer::on_host(words.len(), DType::F32, words)
    }
}

impl Cpu {
    /// A scratch copy of `from` in f32.
    pub(crate) fn dequantized(&self, from: NarrowMat) -> Buffer {
        let mut values = self.memory.scratch(from.rows * from.cols);
        let rows = 4 * rows_per_task(from.cols);
        let bands = values.chunks_mut(rows * from.cols.max(1)).zip((0..from.rows).step_by(rows));
        self.pool.each(bands, |(to, first)| {
            from.part(first..from.rows.min(first + rows), 0..from.cols).dequantize(self.simd, to);
        });
        Buffer::on_host(values.len(), DType::F32, values)
    }

    /// The given rows of `from` in f32, with zeros for `None`.
    pub(crate) fn gather_narrow(&self, from: NarrowMat, rows: &[Option<usize>]) -> Buffer {
        let mut values = self.memory.scratch(rows.len() * from.cols);
        for (to, row) in values.chunks_exact_mut(from.cols).zip(rows) {
            match *row {
                Some(row) => from.part(row..row + 1, 0..from.cols).dequantize(self.simd, to),
                None => to.fill(0.0),
            }
        }
        Buffer::on_host(values.len(), DType::F32, values)
    }
}
