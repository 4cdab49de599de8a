//! The causal depthwise convolution with SiLU, along the paths of a prefix tree.

use rollgraph_numerics::{Scan, Tap};

use crate::math::sigmoid;
use crate::{Cpu, HostBuffer, Mat, rows_per_task};

/// The number of rows whose part of the weight's gradient one task adds up.
const BAND_ROWS: usize = 64;

/// A convolution's weight as `[tap][channel]`, and its input.
struct Convolution<'a> {
    scan: &'a Scan,
    channels: usize,
    filters: Vec<f32>,
    x: Mat<'a>,
}

impl<'a> Convolution<'a> {
    fn new(scan: &'a Scan, weight: Mat, x: &'a [f32]) -> Self {
        assert!(weight.cols == scan.taps() && x.len() == scan.rows() * weight.rows);
        let of_tap = |tap: usize| weight.iter_rows().map(move |taps| taps[tap]);
        let filters = (0..weight.cols).flat_map(of_tap).collect();
        Self { scan, channels: weight.rows, filters, x: Mat::new(x, weight.rows) }
    }

    #[inline(always)]
    fn filter(&self, tap: usize) -> &[f32] {
        &self.filters[tap * self.channels..][..self.channels]
    }

    /// The convolution at `row`, before SiLU.
    #[inline(always)]
    fn sum(&self, row: usize, states: &[&mut [f32]], sums: &mut [f32]) {
        sums.fill(0.0);
        for (tap, source) in self.scan.inputs(row).iter().enumerate() {
            let x = match *source {
                // A state holds zeros there, which change no sum either.
                Tap::Zero => continue,
                Tap::Row(row) => self.x.row(row),
                Tap::Kept { state, input } => &states[state][input * self.channels..],
            };
            add_products(sums, self.filter(tap), x);
        }
    }

    /// Leaves the inputs up to `row` in the kept state `to`, which may be where the older ones are.
    fn store(&self, row: usize, states: &mut [&mut [f32]], to: usize) {
        let own = std::mem::take(&mut states[to]);
        let place = |input: usize| input * self.channels..(input + 1) * self.channels;
        for (at, source) in self.scan.inputs(row)[1..].iter().enumerate() {
            match *source {
                Tap::Zero => own[place(at)].fill(0.0),
                Tap::Row(row) => own[place(at)].copy_from_slice(self.x.row(row)),
                Tap::Kept { state, input } if state == to => {
                    own.copy_within(place(input), place(at).start);
                }
                Tap::Kept { state, input } => {
                    own[place(at)].copy_from_slice(&states[state][place(input)]);
                }
            }
        }
        states[to] = own;
    }
}

#[inline(always)]
fn add_products(sums: &mut [f32], a: &[f32], b: &[f32]) {
    for ((sum, a), b) in sums.iter_mut().zip(a).zip(b) {
        *sum += a * b;
    }
}

impl Cpu {
    /// Calls `work` on each row of `rows` with its index, on all threads.
    fn each_row(&self, rows: &mut [f32], width: usize, work: impl Fn(usize, &mut [f32]) + Sync) {
        let task = rows_per_task(width);
        self.each(
            rows.chunks_mut(task * width).enumerate(),
            #[inline(always)]
            |(index, rows)| {
                for (row, values) in (index * task..).zip(rows.chunks_exact_mut(width)) {
                    work(row, values);
                }
            },
        );
    }

    /// `y = silu(convolution(x))`. This also updates the `states` that `scan` stores.
    pub(super) fn convolve(
        &self,
        scan: &Scan,
        weight: Mat,
        x: &[f32],
        mut states: Vec<&mut [f32]>,
        y: &mut [f32],
    ) {
        let convolution = Convolution::new(scan, weight, x);
        self.each_row(
            y,
            convolution.channels,
            #[inline(always)]
            |row, y| {
                convolution.sum(row, &states, y);
                for y in y {
                    *y *= sigmoid(*y);
                }
            },
        );
        for (row, state) in scan.stores() {
            convolution.store(row, &mut states, state);
        }
    }

    /// The gradient of `x`. This also adds to that of the weight.
    pub(super) fn convolve_backward(
        &self,
        scan: &Scan,
        weight: Mat,
        x: &[f32],
        dy: &[f32],
        dweight: Option<&mut [f32]>,
    ) -> HostBuffer {
        let convolution = Convolution::new(scan, weight, x);
        let channels = convolution.channels;
        let dy = Mat::new(dy, channels);
        let mut dsums = self.memory.scratch(x.len());
        self.each_row(
            &mut dsums,
            channels,
            #[inline(always)]
            |row, dsums| {
                convolution.sum(row, &[], dsums);
                for (sum, dy) in dsums.iter_mut().zip(dy.row(row)) {
                    let sigma = sigmoid(*sum);
                    *sum = dy * sigma * (1.0 + *sum * (1.0 - sigma));
                }
            },
        );
        let dsums = Mat::new(&dsums, channels);
        let readers = scan.readers();
        let mut dx = self.memory.scratch(x.len());
        self.each_row(
            &mut dx,
            channels,
            #[inline(always)]
            |row, dx| {
                dx.fill(0.0);
                for (reader, tap) in &readers.entries[readers.starts[row]..readers.starts[row + 1]]
                {
                    add_products(dx, convolution.filter(*tap), dsums.row(*reader));
                }
            },
        );
        if let Some(dweight) = dweight {
            self.add_filter_gradients(&convolution, dsums, dweight);
        }
        dx
    }

    fn add_filter_gradients(&self, convolution: &Convolution, dsums: Mat, dweight: &mut [f32]) {
        let Convolution { scan, channels, .. } = *convolution;
        let mut bands = self.memory.scratch(scan.rows().div_ceil(BAND_ROWS) * dweight.len());
        self.each_row(
            &mut bands,
            dweight.len(),
            #[inline(always)]
            |band, sums| {
                sums.fill(0.0);
                for row in band * BAND_ROWS..scan.rows().min((band + 1) * BAND_ROWS) {
                    for (sums, source) in sums.chunks_exact_mut(channels).zip(scan.inputs(row)) {
                        if let Tap::Row(source) = *source {
                            add_products(sums, dsums.row(row), convolution.x.row(source));
                        }
                    }
                }
            },
        );
        let mut by_tap = vec![0.0; dweight.len()];
        self.add_rows(&mut by_tap, &bands);
        for (at, dweight) in dweight.iter_mut().enumerate() {
            *dweight += by_tap[at % scan.taps() * channels + at / scan.taps()];
        }
    }
}
