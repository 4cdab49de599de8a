//! Quantised weights on a GPU. A GEMM reads a dequantised copy of its matrix, which lives no longer
//! than the call.

use rollgraph_device::{Buffer, DType, QuantizedWeights, View};

use crate::dtypes::{Values, suits_wide_loads, wide_grid};
use crate::gpu::Gpu;
use crate::stream::{Stream, words};
use crate::{Cost, Grid};

impl Stream {
    /// Dequantises the rows of `from` to `to`, `stride` apart.
    ///
    /// # Safety
    /// The last row must end within the buffer of `to`.
    pub(crate) unsafe fn dequantize_rows(&self, from: View, to: Values, stride: usize) {
        let (buffer, start) = from.origin();
        let (kernel, grid) =
            match suits_wide_loads(&[to], &[start, from.cols(), stride, from.stride()]) {
                true => (c"dequantize_rows_wide", wide_grid(from.len())),
                false => (c"dequantize_rows", Grid::values(from.len())),
            };
        let grid =
            grid.costing(Cost::bytes(from.dtype().bytes(from.len()) + to.dtype.bytes(from.len())));
        let words = self.address(buffer.view());
        let is_nf4 = from.dtype() == DType::Nf4;
        let arguments =
            words![to, words, is_nf4, start, from.stride(), from.len(), from.cols(), stride];
        // SAFETY: the view lies within its buffer, and the caller vouches for `to`.
        unsafe { self.launch(kernel, grid, &arguments) };
    }
}

impl QuantizedWeights for Gpu {
    fn words_of(&self, blocks: View) -> Buffer {
        let stream = &self.stream;
        let [cols, stride] = [blocks.cols(), blocks.stride()].map(|len| blocks.dtype().words(len));
        let len = blocks.rows() * cols;
        let mut to = stream.buffer(len);
        let arguments = words![stream.write(&mut to), stream.address(blocks), len, cols, stride];
        let grid = Grid::values(len).costing(Cost::of(&[blocks, to.view()]));
        // SAFETY: the rows are whole blocks, and `to` has the words of each.
        unsafe { stream.launch(c"copy_words", grid, &arguments) };
        to
    }
}
