//! GEMMs on cuBLAS. cuBLAS reads our row-major matrices as their transposes, so each GEMM is issued
//! with its operands swapped.

use rollgraph_device::{Buffer, Columns, DType, Precision, View};

use crate::gpu::Gpu;
use crate::{Address, Gemm, GemmMatrix};

/// cuBLAS's fast kernels need each stored line of a matrix to start and end on a multiple of 16 bytes,
/// which is this many values in bf16.
const ALIGNMENT: usize = 8;
/// A dimension shorter than this is left unaligned: the extra launches would cost more than they save.
const LONG: usize = 1024;

/// The part of a long dimension that is aligned, if that is not all of it. GPT-2's vocabulary has one.
fn aligned_part(len: usize) -> Option<usize> {
    (len >= LONG && !len.is_multiple_of(ALIGNMENT)).then(|| len - len % ALIGNMENT)
}

/// Whether rows of `cols` values are worth padding to the alignment when they are rounded.
pub(crate) fn needs_padding(cols: usize) -> bool {
    aligned_part(cols).is_some()
}

impl GemmMatrix {
    /// This matrix of bf16 values without its first `rows` and `cols`, counted after any
    /// transposition.
    fn after(self, rows: usize, cols: usize) -> Self {
        let skipped =
            if self.transposed { rows * self.leading + cols } else { cols * self.leading + rows };
        Self { address: self.address + (skipped * size_of::<u16>()) as Address, ..self }
    }
}

/// GEMMs in bf16 that add up to `gemm`: one that is aligned in `n` and `k`, and thin ones for the
/// rest.
fn aligned_parts(gemm: Gemm) -> Vec<Gemm> {
    let Gemm { n, k, a, b, c, c_dtype, c_leading, .. } = gemm;
    // Only a dimension that runs along a stored line matters.
    let k_bulk = aligned_part(k).filter(|_| a.transposed || !b.transposed);
    let parts = match (k_bulk, aligned_part(n).filter(|_| b.transposed)) {
        (Some(bulk), _) => [
            Gemm { k: bulk, ..gemm },
            Gemm { k: k - bulk, a: a.after(0, bulk), b: b.after(bulk, 0), add: true, ..gemm },
        ],
        (None, Some(bulk)) => [
            Gemm { n: bulk, ..gemm },
            Gemm {
                n: n - bulk,
                b: b.after(0, bulk),
                c: c + c_dtype.bytes(bulk * c_leading) as Address,
                ..gemm
            },
        ],
        (None, None) => return vec![gemm],
    };
    parts.into_iter().flat_map(aligned_parts).collect()
}

/// A row-major matrix in the dtype that GEMMs read.
pub(crate) struct DeviceOperand {
    address: Address,
    rows: usize,
    cols: usize,
    stride: usize,
    is_transposed: bool,
    /// The converted copy that `address` lies in, if there is one.
    _converted: Option<Buffer>,
}

impl DeviceOperand {
    /// The operand's transpose, which moves no values.
    pub(crate) fn transposed(self) -> Self {
        Self { is_transposed: !self.is_transposed, ..self }
    }

    /// The number of rows before any transposition.
    pub(crate) fn rows(&self) -> usize {
        self.rows
    }

    /// The operand as cuBLAS takes it, with its rows and columns as cuBLAS counts them.
    fn matrix(&self) -> (GemmMatrix, [usize; 2]) {
        let transposed = self.is_transposed;
        let shape = if transposed { [self.rows, self.cols] } else { [self.cols, self.rows] };
        (GemmMatrix { address: self.address, leading: self.stride, transposed }, shape)
    }
}

impl Gpu {
    /// `values` in bf16, with each row padded so that the next is aligned.
    fn round_padded(&self, values: View) -> DeviceOperand {
        let stride = values.cols().next_multiple_of(ALIGNMENT);
        let mut rounded = self.stream.typed_buffer(values.rows() * stride, DType::Bf16);
        self.stream.copy_rows(values, &mut rounded, 0, stride);
        self.converted(values, rounded, stride)
    }

    /// `view` as an operand, with no copy.
    fn in_place(&self, view: View) -> DeviceOperand {
        DeviceOperand {
            address: self.stream.address(view),
            rows: view.rows(),
            cols: view.cols(),
            stride: view.stride(),
            is_transposed: false,
            _converted: None,
        }
    }

    /// The matrix `view`, from a `copy` whose rows are `stride` apart.
    fn converted(&self, view: View, copy: Buffer, stride: usize) -> DeviceOperand {
        let address = self.stream.address(copy.view());
        DeviceOperand { address, stride, _converted: Some(copy), ..self.in_place(view) }
    }

    /// Activations or their gradients, which are converted for each use if they are in another dtype.
    pub(crate) fn activations(&self, x: View) -> DeviceOperand {
        match self.precision {
            Precision::Bf16 if needs_padding(x.stride()) => self.round_padded(x),
            _ => self.weights(x),
        }
    }

    /// Weights, which are converted for each use if they are in another dtype.
    pub(crate) fn weights(&self, w: View) -> DeviceOperand {
        match DType::from(self.precision) {
            dtype if dtype == w.dtype() => self.in_place(w),
            dtype => {
                let copy = self.stream.convert(w, self.stream.typed_buffer(w.len(), dtype));
                self.converted(w, copy, w.cols())
            }
        }
    }

    /// `weights` stacked by rows, in as few operands as their places in memory allow. One that must be
    /// converted is so only when its turn comes.
    pub(crate) fn stacked(&self, weights: &[View]) -> impl Iterator<Item = DeviceOperand> {
        let continues = |first: &View, second: &View| {
            [first.dtype(), second.dtype()] == [DType::from(self.precision); 2]
                && first.cols() == second.cols()
                && self.stream.are_adjacent(*first, *second)
        };
        weights.chunk_by(continues).map(|run| DeviceOperand {
            rows: run.iter().map(|w| w.rows()).sum(),
            ..self.weights(run[0])
        })
    }

    /// `to (+)= left · right`, row-major.
    pub(crate) fn multiply(
        &self,
        left: &DeviceOperand,
        right: &DeviceOperand,
        to: &mut Buffer,
        add: bool,
    ) {
        let (_, [width, _]) = right.matrix();
        self.multiply_into(left, right, Columns { matrix: to, width, cols: 0..width }, add);
    }

    /// `to (+)= left · right`, row-major.
    pub(crate) fn multiply_into(
        &self,
        left: &DeviceOperand,
        right: &DeviceOperand,
        Columns { matrix: to, width, cols }: Columns,
        add: bool,
    ) {
        let stream = &self.stream;
        let precision = self.precision;
        let (a, [m, k]) = right.matrix();
        let (b, [depth, n]) = left.matrix();
        assert!(k == depth && m == cols.len() && cols.end <= width, "shapes disagree");
        assert!(to.len() == width * n, "shapes disagree");
        assert!(k > 0 || add, "a GEMM with an inner dimension of 0");
        let c_dtype = to.dtype();
        assert!(
            c_dtype == DType::F32 || c_dtype == precision.into(),
            "the result is in {c_dtype:?}"
        );
        let c = stream.address(to.view()) + c_dtype.bytes(cols.start) as Address;
        let gemm = Gemm { m, n, k, a, b, precision, c, c_dtype, c_leading: width, add };
        let bulk = aligned_part(m).filter(|_| precision == Precision::Bf16 && !add && n > 0);
        let Some(bulk) = bulk else { return self.gemm(gemm) };
        // The rows of `to` are not aligned, so the result is computed where they are, and copied.
        for own in [0..bulk, bulk..m] {
            let part = stream.typed_buffer(own.len() * n, c_dtype);
            let c = stream.address(part.view());
            self.gemm(Gemm {
                m: own.len(),
                a: a.after(own.start, 0),
                c,
                c_leading: own.len(),
                ..gemm
            });
            stream.copy_rows(part.matrix(own.len()), to, cols.start + own.start, width);
        }
    }

    fn gemm(&self, gemm: Gemm) {
        let parts =
            if gemm.precision == Precision::Bf16 { aligned_parts(gemm) } else { vec![gemm] };
        for part in parts.into_iter().filter(|part| part.m * part.n * part.k > 0) {
            // SAFETY: the shapes lie within those of the views and the buffer that `multiply` got.
            self.stream.queue(|driver| unsafe { driver.gemm(part) });
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_gradients_of_an_odd_vocabulary_are_nearly_all_one_aligned_gemm() {
        let vocab = 50_257;
        let hidden = 768;
        let rows = 2001;
        let matrix = |leading, transposed| GemmMatrix { address: 0, leading, transposed };
        let a = matrix(hidden, false);
        let precision = Precision::Bf16;
        let b = matrix(50_264, false);
        let input_gradient = Gemm {
            m: hidden,
            n: rows,
            k: vocab,
            a,
            b,
            precision,
            c: 0,
            c_dtype: DType::F32,
            c_leading: hidden,
            add: false,
        };
        let weight_gradient =
            Gemm { n: vocab, k: rows, b: matrix(50_264, true), add: true, ..input_gradient };
        let shapes = |gemm| Vec::from_iter(aligned_parts(gemm).iter().map(|part| [part.n, part.k]));
        assert_eq!(shapes(input_gradient), [[rows, 50_256], [rows, 1]]);
        // Here the tokens are the number of lines in both operands, which need not be aligned.
        assert_eq!(shapes(weight_gradient), [[50_256, rows], [1, rows]]);
    }
}
