//! Buffers of f32 and of bf16 as kernels' arguments, and copies from one dtype to another.

use std::ops::Range;
use std::sync::Arc;

use rollgraph_device::{Buffer, DType, View};

use crate::stream::{Stream, Word, words};
use crate::switches::FastKernel;
use crate::{Address, Cost, Grid};

/// The number of values that a thread of a wide kernel loads at once.
pub(crate) const WIDE: usize = 8;

/// The address of f32 or bf16 values with their dtype: `struct Values` of `common.cu`.
#[derive(Clone, Copy)]
pub(crate) struct Values {
    address: Address,
    pub(crate) dtype: DType,
}

impl Values {
    /// Stands for an operand that is absent.
    pub(crate) const NONE: Self = Self { address: 0, dtype: DType::F32 };

    fn new(address: Address, dtype: DType) -> Self {
        assert!(matches!(dtype, DType::F32 | DType::Bf16), "the kernel takes f32 or bf16");
        Self { address, dtype }
    }
}

impl Word for Values {
    fn word(&self) -> u64 {
        self.address + u64::from(self.dtype == DType::Bf16)
    }
}

/// Whether 16-byte loads suit `operands` with rows and strides of these `sizes`.
pub(crate) fn suits_wide_loads(operands: &[Values], sizes: &[usize]) -> bool {
    operands.iter().all(|values| values.address.is_multiple_of(16))
        && sizes.iter().all(|size| size.is_multiple_of(WIDE))
}

/// The grid for a kernel whose threads each take [`WIDE`] of `len` values at a time.
pub(crate) fn wide_grid(len: usize) -> Grid {
    Grid::values(len / 2)
}

/// A matrix in the dtype that a kernel needs: the original, or a dense copy.
pub(crate) struct Converted<'a> {
    original: View<'a>,
    copy: Option<Buffer>,
}

impl Converted<'_> {
    pub(crate) fn view(&self) -> View<'_> {
        match &self.copy {
            None => self.original,
            Some(copy) if self.original.cols() == 0 => copy.view(),
            Some(copy) => copy.matrix(self.original.cols()),
        }
    }
}

impl Stream {
    /// A matrix that a kernel reads, from its first value on.
    pub(crate) fn values(&self, view: View) -> Values {
        Values::new(self.address(view), view.dtype())
    }

    /// A matrix that a kernel reads, and that must be contiguous.
    pub(crate) fn dense_values(&self, view: View) -> Values {
        assert!(view.is_dense(), "the matrix has gaps between its rows");
        self.values(view)
    }

    /// A buffer that a kernel changes.
    pub(crate) fn values_mut(&self, buffer: &mut Buffer) -> Values {
        self.range_mut(buffer, 0..buffer.len())
    }

    /// A range of a buffer that a kernel changes.
    pub(crate) fn range_mut(&self, buffer: &mut Buffer, range: Range<usize>) -> Values {
        self.values(buffer.slice(range))
    }

    /// `view` in `dtype`, which is a copy only if it has another.
    pub(crate) fn as_dtype<'a>(self: &Arc<Self>, view: View<'a>, dtype: DType) -> Converted<'a> {
        let copy = || self.convert(view, self.typed_buffer(view.len(), dtype));
        Converted { original: view, copy: (view.dtype() != dtype).then(copy) }
    }

    /// `view` for a kernel that reads only f32.
    pub(crate) fn widened<'a>(self: &Arc<Self>, view: View<'a>) -> Converted<'a> {
        self.as_dtype(view, DType::F32)
    }

    /// Calls `change` on `buffer` in f32, for a kernel that works in place and takes only f32.
    pub(crate) fn with_f32<T>(
        self: &Arc<Self>,
        buffer: &mut Buffer,
        change: impl FnOnce(&mut Buffer) -> T,
    ) -> T {
        if buffer.dtype() == DType::F32 {
            return change(buffer);
        }
        let mut wide = self.convert(buffer.view(), self.buffer(buffer.len()));
        let result = change(&mut wide);
        self.copy_rows(wide.view(), buffer, 0, wide.len());
        result
    }

    /// Fills the new buffer `to` with `values`, row by row.
    pub(crate) fn convert(&self, values: View, mut to: Buffer) -> Buffer {
        assert_eq!(values.len(), to.len(), "shapes disagree");
        self.copy_rows(values, &mut to, 0, values.cols());
        to
    }

    /// Copies the rows of `from` to `to`, from `start` on and `stride` apart.
    pub(crate) fn copy_rows(&self, from: View, to: &mut Buffer, start: usize, stride: usize) {
        if from.is_empty() {
            return;
        }
        let len = from.len();
        let cost = Cost::bytes(from.dtype().bytes(len) + to.dtype().bytes(len));
        let to = self.range_mut(to, start..start + (from.rows() - 1) * stride + from.cols());
        if from.dtype().is_quantized() {
            // SAFETY: the last row ends within `to`.
            return unsafe { self.dequantize_rows(from, to, stride) };
        }
        let is_one_run = from.is_dense() && (stride == from.cols() || from.rows() == 1);
        let sizes = if is_one_run { [len; 3] } else { [from.cols(), stride, from.stride()] };
        let from = self.values(from);
        let is_wide =
            self.switches.is_fast(FastKernel::Rows) && suits_wide_loads(&[to, from], &sizes);
        let (kernel, grid) = match is_wide {
            true => (c"copy_rows_wide", wide_grid(len)),
            false => (c"copy_rows", Grid::values(len)),
        };
        // SAFETY: the last row ends within `to`.
        unsafe {
            self.launch(
                kernel,
                grid.costing(cost),
                &words![to, from, len, sizes[0], sizes[1], sizes[2]],
            )
        };
    }
}
