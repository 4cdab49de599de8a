//! Values on a device. Only the device that made them can compute with them.

use std::any::Any;
use std::ops::{DerefMut, Range};

use rollgraph_numerics::DType;

/// Values of one dtype in a device's memory.
pub struct Buffer {
    len: usize,
    dtype: DType,
    storage: Storage,
}

enum Storage {
    /// Words of four bytes in the host's memory.
    Host(Box<dyn DerefMut<Target = [f32]> + Send + Sync>),
    /// The handle by which a device with memory of its own finds and frees the values.
    Remote(Box<dyn Any + Send + Sync>),
}

impl Buffer {
    /// `len` values of `dtype` in the host's memory, in `words` of four bytes.
    pub fn on_host(
        len: usize,
        dtype: DType,
        words: impl DerefMut<Target = [f32]> + Send + Sync + 'static,
    ) -> Self {
        assert_eq!(words.len(), dtype.bytes(len).div_ceil(size_of::<f32>()));
        Self { len, dtype, storage: Storage::Host(Box::new(words)) }
    }

    /// `len` values of `dtype` that the host cannot read, known by `handle`.
    pub fn remote(len: usize, dtype: DType, handle: impl Any + Send + Sync) -> Self {
        Self { len, dtype, storage: Storage::Remote(Box::new(handle)) }
    }

    /// The `len` values of `dtype` that the f32 buffer `words` has the bits of, in the same memory.
    pub fn from_words(words: Self, len: usize, dtype: DType) -> Self {
        assert_eq!(words.dtype.bytes(words.len), dtype.bytes(len));
        Self { len, dtype, ..words }
    }

    /// The format of the values.
    pub fn dtype(&self) -> DType {
        self.dtype
    }

    /// The number of values.
    pub fn len(&self) -> usize {
        self.len
    }

    /// Whether there are no values.
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// The words that hold the values, if they are in the host's memory.
    pub fn host_words(&self) -> Option<&[f32]> {
        match &self.storage {
            Storage::Host(words) => Some(words),
            Storage::Remote(_) => None,
        }
    }

    /// The values, if they are f32 in the host's memory.
    pub fn host(&self) -> Option<&[f32]> {
        self.host_words().filter(|_| self.dtype == DType::F32)
    }

    /// The values to change, if they are f32 in the host's memory.
    pub fn host_mut(&mut self) -> Option<&mut [f32]> {
        match &mut self.storage {
            Storage::Host(values) if self.dtype == DType::F32 => Some(values),
            _ => None,
        }
    }

    /// The handle that was given to [`remote`](Self::remote), if it is a `T`.
    pub fn handle<T: Any>(&self) -> Option<&T> {
        match &self.storage {
            Storage::Host(_) => None,
            Storage::Remote(handle) => handle.downcast_ref(),
        }
    }

    /// All the values, as one row.
    pub fn view(&self) -> View<'_> {
        self.slice(0..self.len)
    }

    /// A range of the values, as one row.
    pub fn slice(&self, range: Range<usize>) -> View<'_> {
        assert!(range.start <= range.end && range.end <= self.len, "a slice lies outside");
        View { buffer: self, start: range.start, rows: 1, cols: range.len(), stride: range.len() }
    }

    /// A range of the values, to change.
    pub fn slice_mut(&mut self, range: Range<usize>) -> SliceMut<'_> {
        SliceMut { buffer: self, range }
    }

    /// All the values, as rows of `cols`.
    pub fn matrix(&self, cols: usize) -> View<'_> {
        self.view().with_cols(cols)
    }
}

/// A range of a buffer's values, to change.
pub struct SliceMut<'a> {
    /// The buffer that holds the values.
    pub buffer: &'a mut Buffer,
    /// The indices of the values in the buffer.
    pub range: Range<usize>,
}

/// A row-major matrix within a buffer, to read. Its rows may lie further apart than they are long.
#[derive(Clone, Copy)]
pub struct View<'a> {
    buffer: &'a Buffer,
    start: usize,
    rows: usize,
    cols: usize,
    stride: usize,
}

impl<'a> View<'a> {
    /// The buffer, and the index in it of the first value.
    pub fn origin(self) -> (&'a Buffer, usize) {
        (self.buffer, self.start)
    }

    /// The format of the values.
    pub fn dtype(self) -> DType {
        self.buffer.dtype
    }

    /// The number of rows.
    pub fn rows(self) -> usize {
        self.rows
    }

    /// The number of values in a row.
    pub fn cols(self) -> usize {
        self.cols
    }

    /// The distance between the starts of consecutive rows, in values.
    pub fn stride(self) -> usize {
        self.stride
    }

    /// The number of values.
    pub fn len(self) -> usize {
        self.rows * self.cols
    }

    /// Whether there are no values.
    pub fn is_empty(self) -> bool {
        self.len() == 0
    }

    /// Whether the matrix is contiguous, with no gaps between its rows.
    pub fn is_dense(self) -> bool {
        self.stride == self.cols || self.rows <= 1
    }

    /// Reshapes a contiguous matrix into rows of `cols` values.
    #[must_use]
    pub fn with_cols(self, cols: usize) -> Self {
        let len = self.len();
        assert!(self.is_dense(), "the matrix has gaps between its rows");
        assert!(cols > 0 && len.is_multiple_of(cols), "{len} values are not whole rows of {cols}");
        Self { rows: len / cols, cols, stride: cols, ..self }
    }

    /// A rectangle of this matrix.
    #[must_use]
    pub fn part(self, rows: Range<usize>, cols: Range<usize>) -> Self {
        assert!(rows.end <= self.rows && cols.end <= self.cols, "a part lies outside its matrix");
        let start = (self.start + rows.start * self.stride + cols.start).min(self.buffer.len);
        Self { start, rows: rows.len(), cols: cols.len(), ..self }
    }
}
