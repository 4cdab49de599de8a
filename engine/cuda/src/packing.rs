//! Between the packed output of several linear modules and each module's own, with their biases and
//! the rotary embedding on the way.

use std::ops::Range;

use rollgraph_device::{Buffer, Device, PACKED_PARTS_MAX, PackedPart, Rotary, View};

use crate::dtypes::{Values, WIDE, suits_wide_loads};
use crate::gpu::Gpu;
use crate::norm::GRADIENT_PARTS_MAX;
use crate::stream::words;
use crate::switches::FastKernel;
use crate::{Address, Cost, Grid};

/// The columns of each of `parts` in the packed matrix, and that matrix's width.
fn columns(parts: &[PackedPart]) -> (Vec<Range<usize>>, usize) {
    let mut width = 0;
    let next = |part: &PackedPart| {
        width += part.width;
        width - part.width..width
    };
    (parts.iter().map(next).collect(), width)
}

/// A grid with `blocks` along the rows, and enough along the columns for rows of `width`.
fn grid(blocks: usize, width: usize) -> Grid {
    let threads = (width / WIDE).next_multiple_of(32).min(256);
    Grid::new([blocks, (width / WIDE).div_ceil(threads)], threads, 0)
}

impl Gpu {
    /// Whether the fused kernels suit `rows` of `parts`, with these `operands`.
    fn can_fuse(
        &self,
        rows: usize,
        parts: &[PackedPart],
        rotary: Option<Rotary>,
        operands: &[View],
    ) -> bool {
        let stream = &self.stream;
        for part in parts.iter().filter(|part| part.is_rotated) {
            let Rotary { angles, head_dim } = rotary.expect("a rotated part has its angles");
            assert!(angles.rows() == rows && angles.cols() <= head_dim, "shapes disagree");
            assert!(part.width.is_multiple_of(head_dim), "a row is not whole heads");
        }
        let operands = operands.iter().copied().chain(rotary.map(|rotary| rotary.angles));
        let operands = Vec::from_iter(operands.map(|view| stream.dense_values(view)));
        let of_heads = rotary.into_iter().flat_map(|own| [own.head_dim, own.angles.cols() / 2]);
        let sizes = Vec::from_iter(parts.iter().map(|part| part.width).chain(of_heads));
        stream.switches.is_fast(FastKernel::Packing)
            && parts.len() <= PACKED_PARTS_MAX
            && suits_wide_loads(&operands, &sizes)
    }

    /// The arguments that `unpack_rows` and `pack_gradients` share. Each part has its dense matrix and
    /// the address of its bias.
    fn packing_words(
        &self,
        packed: Values,
        parts: &[PackedPart],
        operands: impl Iterator<Item = (Values, Address)>,
        rotary: Option<Rotary>,
    ) -> Vec<u64> {
        let (cols, width) = columns(parts);
        let mut arguments = words![packed].to_vec();
        for ((part, cols), (values, bias)) in parts.iter().zip(cols).zip(operands) {
            arguments.extend(words![values, bias, cols.start, part.width, part.is_rotated]);
        }
        for _ in parts.len()..PACKED_PARTS_MAX {
            arguments.extend(words![Values::NONE, 0u64, width, 0usize, false]);
        }
        arguments.extend(rotary.map_or([0; 3], |Rotary { angles, head_dim }| {
            words![self.stream.dense(angles), head_dim, angles.cols() / 2]
        }));
        arguments.extend(words![width]);
        arguments
    }

    pub(crate) fn launch_unpack(
        &self,
        packed: &Buffer,
        parts: &[PackedPart],
        biases: &[Option<View>],
        rotary: Option<Rotary>,
    ) -> Vec<Buffer> {
        let stream = &self.stream;
        let (cols, width) = columns(parts);
        let packed = packed.matrix(width);
        let rows = packed.rows();
        let fits = |(part, bias): (&PackedPart, &Option<View>)| {
            bias.is_none_or(|bias| bias.len() == part.width)
        };
        assert!(
            biases.len() == parts.len() && parts.iter().zip(biases).all(fits),
            "shapes disagree"
        );
        let inputs = Vec::from_iter(biases.iter().flatten().copied().chain([packed]));
        if !self.can_fuse(rows, parts, rotary, &inputs) {
            let unpack = |((part, cols), bias): ((&PackedPart, Range<usize>), &Option<View>)| {
                let mut y = self.cast(packed.part(0..rows, cols), packed.dtype());
                bias.iter().for_each(|bias| self.add_bias(&mut y, *bias));
                if let Some(Rotary { angles, head_dim }) = rotary.filter(|_| part.is_rotated) {
                    self.rotate(&mut y, angles, head_dim, 1.0);
                }
                y
            };
            return parts.iter().zip(cols).zip(biases).map(unpack).collect();
        }
        let mut ys = Vec::from_iter(
            parts.iter().map(|part| self.scratch_of(rows * part.width, packed.dtype())),
        );
        let operands = ys.iter_mut().zip(biases);
        let operands = operands
            .map(|(y, bias)| (stream.values_mut(y), bias.map_or(0, |bias| stream.dense(bias))));
        let arguments = self.packing_words(stream.values(packed), parts, operands, rotary);
        let traffic = Vec::from_iter([packed; 2].into_iter().chain(rotary.map(|own| own.angles)));
        // SAFETY: every matrix has the rows, and each bias its part's width.
        unsafe {
            stream.launch(c"unpack_rows", grid(rows, width).costing(Cost::of(&traffic)), &arguments)
        };
        ys
    }

    pub(crate) fn launch_pack_gradients(
        &self,
        gradients: &[&Buffer],
        parts: &[PackedPart],
        dbiases: Vec<Option<&mut Buffer>>,
        rotary: Option<Rotary>,
    ) -> Buffer {
        let stream = &self.stream;
        let (cols, width) = columns(parts);
        let rows = gradients[0].len() / parts[0].width;
        assert!([gradients.len(), dbiases.len()] == [parts.len(); 2], "shapes disagree");
        for ((part, gradient), dbias) in parts.iter().zip(gradients).zip(&dbiases) {
            assert!(gradient.len() == rows * part.width, "shapes disagree");
            assert!(dbias.as_ref().is_none_or(|dbias| dbias.len() == part.width));
        }
        let mut packed = self.scratch_of(rows * width, self.storage_dtype());
        let mut traffic = Vec::from_iter(gradients.iter().map(|gradient| gradient.view()));
        if !self.can_fuse(rows, parts, rotary, &traffic) {
            for (((part, cols), gradient), dbias) in
                parts.iter().zip(cols).zip(gradients).zip(dbiases)
            {
                let turned =
                    rotary.filter(|_| part.is_rotated).map(|Rotary { angles, head_dim }| {
                        let mut turned = self.cast(gradient.view(), gradient.dtype());
                        self.rotate(&mut turned, angles, head_dim, -1.0);
                        turned
                    });
                let gradient = turned.as_ref().unwrap_or(gradient);
                dbias.into_iter().for_each(|dbias| self.add_rows(dbias, gradient));
                self.copy(gradient.matrix(part.width), &mut packed, cols.start, width);
            }
            return packed;
        }
        let blocks = rows.min(GRADIENT_PARTS_MAX);
        // An empty buffer has a null address, which the kernel takes for no bias.
        let len_of =
            |dbias: &Option<&mut Buffer>| dbias.as_ref().map_or(0, |dbias| blocks * dbias.len());
        let mut sums = Vec::from_iter(dbiases.iter().map(|dbias| self.scratch(len_of(dbias))));
        let operands = traffic.iter().zip(&mut sums);
        let operands =
            operands.map(|(gradient, sums)| (stream.values(*gradient), stream.write(sums)));
        let mut arguments =
            self.packing_words(stream.values_mut(&mut packed), parts, operands, rotary);
        arguments.extend(words![rows]);
        traffic.extend(
            sums.iter().chain([&packed]).map(Buffer::view).chain(rotary.map(|own| own.angles)),
        );
        // SAFETY: every matrix has the rows, and each of `sums` a row for each block.
        unsafe {
            stream.launch(
                c"pack_gradients",
                grid(blocks, width).costing(Cost::of(&traffic)),
                &arguments,
            )
        };
        for (dbias, sums) in dbiases.into_iter().zip(&sums) {
            dbias.into_iter().for_each(|dbias| self.add_rows(dbias, sums));
        }
        packed
    }
}
