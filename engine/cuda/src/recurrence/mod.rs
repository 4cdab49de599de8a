//! Launches `recurrence.cu`.

mod delta_rule;
mod tables;

use rollgraph_device::{
    Buffer, DeltaGradients, DeltaInputs, DeltaRule, Device, DeviceScan, KeptState,
    RecurrentKernels, Scan, View,
};

use self::delta_rule::Prepared;
pub use self::delta_rule::check_delta_heads;
use self::tables::ScanTables;
pub(crate) use self::tables::{bind_states, burst_scan};
use crate::dtypes::Values;
use crate::gpu::Gpu;
use crate::stream::words;
use crate::{Cost, Grid};

/// The number of rows whose part of a convolution's weight gradient one thread adds up.
const BAND_ROWS: usize = 64;
const BAND_THREADS: usize = 256;

impl Gpu {
    /// A buffer for activations or their gradients.
    fn activations_like(&self, x: &Buffer) -> Buffer {
        self.scratch_of(x.len(), self.storage_dtype())
    }

    /// The kernels' `Convolution`.
    fn convolution(&self, scan: &DeviceScan, weight: View, x: &Buffer) -> [u64; 6] {
        let [rows, channels, taps] = [scan.scan.rows(), weight.rows(), weight.cols()];
        assert!(taps == scan.scan.taps() && x.len() == rows * channels, "shapes disagree");
        let [weight, x] = [weight, x.view()].map(|view| self.stream.dense_values(view));
        words![ScanTables::of(scan).sources(), weight, x, rows, channels, taps]
    }
}

impl RecurrentKernels for Gpu {
    fn upload_scan(&self, scan: Scan, states: Vec<KeptState>) -> DeviceScan {
        let tables = Box::new(ScanTables::new(&self.stream, &scan, &states));
        DeviceScan { scan, states, tables }
    }

    fn causal_conv(
        &self,
        scan: &DeviceScan,
        state_start: usize,
        weight: View,
        x: &Buffer,
    ) -> Buffer {
        let stream = &self.stream;
        let tables = ScanTables::of(scan);
        let channels = weight.rows();
        let state_len = weight.len() - channels;
        let states = tables.states(&scan.scan, state_start, state_len, 0);
        let shared = [&self.convolution(scan, weight, x)[..], &states].concat();
        let mut y = self.activations_like(x);
        let state_bytes = tables.stores * state_len * size_of::<f32>();
        let bytes = Cost::of(&[x.view(), y.view(), weight]).bytes + state_bytes;
        // SAFETY: the scan names only rows of `x` and its own states, which hold the op's part.
        unsafe {
            stream.launch(
                c"conv_forward",
                Grid::rows(scan.scan.rows(), channels).costing(Cost::bytes(bytes)),
                &[&shared[..], &words![stream.values_mut(&mut y), Values::NONE]].concat(),
            );
            stream.launch(
                c"conv_store",
                Grid::rows(tables.stores, channels).costing(Cost::bytes(2 * state_bytes)),
                &[&shared[..], &[tables.store_pairs()]].concat(),
            );
        }
        y
    }

    fn causal_conv_backward(
        &self,
        scan: &DeviceScan,
        weight: View,
        x: &Buffer,
        dy: &Buffer,
        dweight: Option<&mut Buffer>,
    ) -> Buffer {
        assert!(scan.scan.kept_states() == 0 && dy.len() == x.len(), "shapes disagree");
        let stream = &self.stream;
        let tables = ScanTables::of(scan);
        let convolution = self.convolution(scan, weight, x);
        let grid = Grid::rows(scan.scan.rows(), weight.rows());
        let mut dsums = self.scratch(x.len());
        let mut dx = self.activations_like(x);
        let states = tables.states(&scan.scan, 0, 0, 0);
        let sums = words![stream.values_mut(&mut dsums), stream.values(dy.view())];
        let [starts, readers] = tables.readers(stream, &scan.scan);
        let inputs = words![starts, readers, stream.read(&dsums), stream.values_mut(&mut dx)];
        // SAFETY: the scan names only rows of `x`, and the other buffers are as long.
        unsafe {
            stream.launch(
                c"conv_forward",
                grid.costing(Cost::of(&[x.view(), dy.view(), dsums.view()])),
                &[&convolution[..], &states, &sums].concat(),
            );
            stream.launch(
                c"conv_input_gradient",
                grid.costing(Cost::of(&[dsums.view(), dx.view()])),
                &[&convolution[..], &inputs].concat(),
            );
        }
        if let Some(dweight) = dweight {
            assert_eq!(dweight.len(), weight.len());
            let blocks =
                [scan.scan.rows().div_ceil(BAND_ROWS), weight.len().div_ceil(BAND_THREADS)];
            let mut bands = self.scratch(blocks[0] * weight.len());
            let cost = Cost::of(&[dsums.view(), x.view(), bands.view()]);
            let rest = words![stream.read(&dsums), stream.write(&mut bands), BAND_ROWS];
            // SAFETY: `bands` has a row as long as the weight for each band.
            unsafe {
                stream.launch(
                    c"conv_weight_gradient",
                    Grid::new(blocks, BAND_THREADS, 0).costing(cost),
                    &[&convolution[..], &rest].concat(),
                );
            }
            self.add_rows(dweight, &bands);
        }
        dx
    }

    fn delta_rule(
        &self,
        scan: &DeviceScan,
        state_start: usize,
        rule: DeltaRule,
        x: DeltaInputs<&Buffer>,
    ) -> Buffer {
        let mut y = self.activations_like(x.v);
        Prepared::new(self, scan, state_start, rule, x).sweep_forward(&mut y, false);
        y
    }

    fn delta_rule_backward(
        &self,
        scan: &DeviceScan,
        rule: DeltaRule,
        x: DeltaInputs<&Buffer>,
        dy: &Buffer,
    ) -> DeltaGradients {
        Prepared::new(self, scan, 0, rule, x).backward(dy)
    }

    fn sigmoid_gate(&self, x: &Buffer, gate: &Buffer) -> Buffer {
        assert_eq!(x.len(), gate.len());
        let stream = &self.stream;
        let mut y = self.activations_like(x);
        let grid = Grid::values(x.len()).costing(Cost::of(&[x.view(), gate.view(), y.view()]));
        let [inputs, gates] = [x, gate].map(|own| stream.values(own.view()));
        let arguments = words![stream.values_mut(&mut y), inputs, gates, x.len()];
        // SAFETY: the buffers are equally long.
        unsafe { stream.launch(c"sigmoid_gate_forward", grid, &arguments) };
        y
    }

    fn sigmoid_gate_backward(&self, x: &Buffer, gate: &Buffer, dy: &Buffer) -> [Buffer; 2] {
        let len = x.len();
        assert!(gate.len() == len && dy.len() == len, "shapes disagree");
        let stream = &self.stream;
        let mut gradients = [(); 2].map(|()| self.activations_like(x));
        let cost = Cost::of(&[x, gate, dy, &gradients[0], &gradients[1]].map(Buffer::view));
        let [dx, dgate] = gradients.each_mut().map(|own| stream.values_mut(own));
        let [x, gate, dy] = [x, gate, dy].map(|own| stream.values(own.view()));
        let arguments = words![dx, dgate, x, gate, dy, len];
        // SAFETY: the buffers are equally long.
        unsafe {
            stream.launch(c"sigmoid_gate_backward", Grid::values(len).costing(cost), &arguments)
        };
        gradients
    }
}
