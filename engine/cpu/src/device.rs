//! The CPU as a device: each call goes straight to its kernel or collective.

use std::borrow::Cow;
use std::ops::Range;

use rollgraph_comm::Group;
use rollgraph_device::{
    Activation, AdamStep, AttentionOutput, Buffer, DType, Device, Heads, LogitGradient,
    MomentRegion, NormParams, Pages, Pinned, Qkv, SamplingParams, Segment, SegmentNode, Sinks,
    SliceMut, Softmax, View,
};
use rollgraph_error::Result;

use crate::cast::round_to_bf16;
use crate::quantized::NarrowMat;
use crate::{Cpu, HostBuffer, HostNorm, Mat, MatMut};

const FOREIGN: &str = "a CPU kernel was given another device's buffer, or one that is not f32";

impl From<HostBuffer> for Buffer {
    fn from(values: HostBuffer) -> Self {
        Self::on_host(values.len(), DType::F32, values)
    }
}

pub(crate) fn values_of(buffer: &Buffer) -> &[f32] {
    buffer.host().expect(FOREIGN)
}

pub(crate) fn values_mut(buffer: &mut Buffer) -> &mut [f32] {
    buffer.host_mut().expect(FOREIGN)
}

fn slice_mut(SliceMut { buffer, range }: SliceMut<'_>) -> &mut [f32] {
    &mut values_mut(buffer)[range]
}

pub(crate) fn mat(view: View<'_>) -> Mat<'_> {
    let (buffer, start) = view.origin();
    Mat::strided(&values_of(buffer)[start..], view.rows(), view.cols(), view.stride())
}

fn host_norm(NormParams { weight, epsilon, kind }: NormParams<'_>) -> HostNorm<'_> {
    HostNorm { weight: mat(weight).dense(), epsilon, kind }
}

/// A GEMM's operand in f32, which the kernels round as they pack it.
struct WidenedOperand<'a> {
    view: View<'a>,
    widened: Option<Buffer>,
}

impl<'a> WidenedOperand<'a> {
    fn new(cpu: &Cpu, view: View<'a>) -> Self {
        Self { view, widened: (view.dtype() != DType::F32).then(|| cpu.cast(view, DType::F32)) }
    }

    fn mat(&self) -> Mat<'_> {
        mat(self.widened.as_ref().map_or(self.view, |widened| widened.matrix(self.view.cols())))
    }
}

impl Device for Cpu {
    fn describe(&self) -> String {
        let (threads, simd) = self.threads_and_simd();
        format!("{threads} thread{} of {}", if threads == 1 { "" } else { "s" }, simd.name())
    }

    fn is_host(&self) -> bool {
        true
    }

    fn own_bytes(&self) -> Option<usize> {
        None
    }

    fn synchronize(&self) -> Result<()> {
        Ok(())
    }

    fn used_and_peak_bytes(&self) -> (usize, usize) {
        (self.memory().used_bytes(), self.memory().peak_bytes())
    }

    fn logits_at_once(&self) -> usize {
        // The planner's memory model assumes the same number.
        24 << 20
    }

    fn storage_dtype(&self) -> DType {
        DType::F32
    }

    fn zeros_of(&self, len: usize, dtype: DType) -> Buffer {
        let words = dtype.bytes(len).div_ceil(size_of::<f32>());
        Buffer::on_host(len, dtype, self.memory().zeros(words))
    }

    fn scratch_of(&self, len: usize, dtype: DType) -> Buffer {
        let words = dtype.bytes(len).div_ceil(size_of::<f32>());
        Buffer::on_host(len, dtype, self.memory().scratch(words))
    }

    fn write(&self, to: &mut Buffer, values: &[f32]) {
        values_mut(to).copy_from_slice(values);
    }

    fn read<'a>(&self, values: View<'a>) -> Result<Cow<'a, [f32]>> {
        if let Some(narrow) = NarrowMat::of(values) {
            return Ok(values_of(&self.dequantized(narrow)).to_vec().into());
        }
        Ok(match values.is_dense() {
            true => mat(values).dense().into(),
            false => mat(values).iter_rows().flatten().copied().collect(),
        })
    }

    fn pin(&self, values: View) -> Result<Pinned> {
        Ok(Box::new(self.read(values)?.into_owned()))
    }

    fn clear(&self, values: &mut Buffer, range: Range<usize>) {
        values_mut(values)[range].fill(0.0);
    }

    fn copy(&self, from: View, to: &mut Buffer, start: usize, stride: usize) {
        let to = values_mut(to);
        for (row, from) in mat(from).iter_rows().enumerate() {
            to[start + row * stride..][..from.len()].copy_from_slice(from);
        }
    }

    fn gather(&self, from: View, rows: &[Option<usize>]) -> Buffer {
        if let Some(narrow) = NarrowMat::of(from) {
            return self.gather_narrow(narrow, rows);
        }
        let mut gathered = self.scratch(rows.len() * from.cols());
        for (to, row) in values_mut(&mut gathered).chunks_exact_mut(from.cols()).zip(rows) {
            match row {
                Some(row) => to.copy_from_slice(mat(from).row(*row)),
                None => to.fill(0.0),
            }
        }
        gathered
    }

    fn gather_across(&self, from: &[View], rows: &[(usize, usize)]) -> Buffer {
        let mut gathered = self.scratch(rows.len() * from[0].cols());
        let rows = Vec::from_iter(rows.iter().map(|(matrix, row)| mat(from[*matrix]).row(*row)));
        self.copy_rows(&rows, values_mut(&mut gathered));
        gathered
    }

    fn scatter_add(&self, from: View, rows: &[Option<usize>], to: &mut Buffer) {
        let to = values_mut(to);
        for (row, from) in rows.iter().zip(mat(from).iter_rows()) {
            if let Some(row) = row {
                to[row * from.len()..].iter_mut().zip(from).for_each(|(to, from)| *to += from);
            }
        }
    }

    fn checksum(&self, values: &Buffer) -> Result<u32> {
        Ok(crc32fast::hash(bytemuck::cast_slice(values_of(values))))
    }

    fn add(&self, to: &mut Buffer, from: View) {
        self.add(values_mut(to), mat(from).dense());
    }

    fn scale(&self, values: &mut Buffer, factor: f32) {
        values_mut(values).iter_mut().for_each(|value| *value *= factor);
    }

    fn add_bias(&self, rows: &mut Buffer, bias: View) {
        self.add_bias(values_mut(rows), mat(bias).dense());
    }

    fn add_rows(&self, total: &mut Buffer, rows: &Buffer) {
        self.add_rows(values_mut(total), values_of(rows));
    }

    fn sum_of_squares(&self, values: View) -> Result<f64> {
        Ok(self.sum_of_squares(mat(values).dense()))
    }

    fn cast(&self, values: View, dtype: DType) -> Buffer {
        let wide = match NarrowMat::of(values) {
            Some(narrow) => self.dequantized(narrow),
            None => <dyn Device>::dense(self, values),
        };
        if dtype == DType::F32 {
            return wide;
        }
        assert_eq!(dtype, DType::Bf16, "weights are quantised only as they load");
        let mut words = self.memory().scratch(dtype.words(values.len()));
        round_to_bf16(values_of(&wide), &mut words);
        Buffer::on_host(values.len(), dtype, words)
    }

    fn gemm_dtype(&self, _: usize) -> DType {
        DType::F32
    }

    fn linear(&self, x: View, weights: &[View]) -> Vec<Buffer> {
        let mut ys: Vec<_> = weights.iter().map(|w| self.scratch(x.rows() * w.rows())).collect();
        let mut wide_layers = Vec::new();
        let mut narrow_layers = Vec::new();
        for (w, y) in weights.iter().zip(&mut ys) {
            let y = MatMut::new(values_mut(y), w.rows());
            match NarrowMat::of(*w) {
                Some(w) => narrow_layers.push((w, y)),
                None => wide_layers.push((mat(*w), y)),
            }
        }
        let x = WidenedOperand::new(self, x);
        self.linear(x.mat(), wide_layers);
        self.linear_narrow(x.mat(), narrow_layers);
        ys
    }

    fn linear_input_gradient(&self, dy: View, w: View, dx: &mut Buffer, add: bool) {
        let dx = MatMut::new(values_mut(dx), w.cols());
        let dy = WidenedOperand::new(self, dy);
        match NarrowMat::of(w) {
            Some(w) => self.narrow_input_gradient(dy.mat(), w, dx, add),
            None => self.linear_input_gradient(dy.mat(), mat(w), dx, add),
        }
    }

    fn linear_weight_gradient(&self, dy: View, x: View, dw: &mut Buffer) {
        let dw = MatMut::new(values_mut(dw), x.cols());
        let [dy, x] = [dy, x].map(|view| WidenedOperand::new(self, view));
        self.linear_weight_gradient(dy.mat(), x.mat(), dw);
    }

    fn norm(&self, norm: NormParams, x: &Buffer) -> Buffer {
        let mut y = self.scratch(x.len());
        self.norm(host_norm(norm), values_of(x), values_mut(&mut y));
        y
    }

    fn norm_backward(&self, norm: NormParams, x: &Buffer, d: &mut Buffer, dweight: &mut Buffer) {
        self.norm_backward(host_norm(norm), values_of(x), values_mut(d), values_mut(dweight));
    }

    fn activate(&self, f: Activation, gate: Option<&Buffer>, up: &Buffer) -> Buffer {
        let mut y = self.scratch(up.len());
        self.activate(f, gate.map(values_of), values_of(up), values_mut(&mut y));
        y
    }

    fn activate_backward(
        &self,
        f: Activation,
        gate: Option<&mut Buffer>,
        up: &mut Buffer,
        dy: &mut Buffer,
    ) {
        self.activate_backward(f, gate.map(values_mut), values_mut(up), values_mut(dy));
    }

    fn angles(&self, frequencies: &[f32], positions: &[usize]) -> Buffer {
        let mut angles = self.scratch(positions.len() * 2 * frequencies.len());
        let values = positions.iter().flat_map(|position| {
            let radians = frequencies.iter().map(|frequency| frequency * *position as f32);
            radians.clone().map(f32::cos).chain(radians.map(f32::sin))
        });
        values_mut(&mut angles).iter_mut().zip(values).for_each(|(angle, value)| *angle = value);
        angles
    }

    fn rotate(&self, x: &mut Buffer, angles: View, head_dim: usize, sign: f32) {
        self.rotate(values_mut(x), mat(angles), head_dim, sign);
    }

    fn attend(
        &self,
        heads: Heads,
        segments: &[Segment],
        x: Qkv<&Buffer>,
        pages: Pages,
        sinks: Option<View>,
    ) -> AttentionOutput {
        let mut pages = pages.pool.host_pages(pages.start..pages.start + heads.page_len());
        self.store_kv(heads, segments, values_of(x.k), values_of(x.v), &mut pages);
        let mut values = self.scratch(x.q.len());
        let sinks = sinks.map(|sinks| mat(sinks).dense());
        self.attend(heads, segments, values_of(x.q), &pages, values_mut(&mut values), sinks);
        AttentionOutput { values, logsumexp: None }
    }

    fn attend_backward(
        &self,
        heads: Heads,
        segments: &[SegmentNode],
        x: Qkv<&Buffer>,
        _: AttentionOutput<&Buffer>,
        dy: &Buffer,
        sinks: Option<Sinks>,
    ) -> Qkv<Buffer> {
        let [mut q, mut k, mut v] = [x.q, x.k, x.v].map(|x| self.scratch(x.len()));
        let x = Qkv { q: values_of(x.q), k: values_of(x.k), v: values_of(x.v) };
        let dx = Qkv { q: values_mut(&mut q), k: values_mut(&mut k), v: values_mut(&mut v) };
        let sinks = sinks.map(|sinks| (mat(sinks.values).dense(), values_mut(sinks.gradient)));
        self.attend_backward(heads, segments, x, values_of(dy), dx, sinks);
        Qkv { q, k, v }
    }

    fn softmax(
        &self,
        logits: &Buffer,
        temperatures: &[f32],
        targets: &[Option<usize>],
    ) -> Result<Vec<(Softmax, f32)>> {
        let logits = values_of(logits);
        let width = logits.len() / targets.len().max(1);
        let chosen = (targets.iter().enumerate())
            .map(|(row, target)| target.map_or(0.0, |at| logits[row * width + at]));
        Ok(self.softmax(logits, temperatures).into_iter().zip(chosen).collect())
    }

    fn softmax_backward(&self, logits: &mut Buffer, rows: &[LogitGradient]) {
        self.softmax_backward(values_mut(logits), rows);
    }

    fn sample(&self, mut logits: Buffer, params: &[SamplingParams]) -> Result<Vec<(u32, f32)>> {
        Ok(self.sample(values_mut(&mut logits), params))
    }

    fn adamw(&self, step: AdamStep, weights: SliceMut, gradient: SliceMut, moments: &mut Buffer) {
        let moments = values_mut(moments).split_at_mut(weights.range.len()).into();
        self.adamw(step, slice_mut(weights), slice_mut(gradient), moments);
    }

    fn adamw_8bit(
        &self,
        step: AdamStep,
        weights: SliceMut,
        gradient: SliceMut,
        moments: &mut Buffer,
        region: MomentRegion,
    ) {
        let weights = slice_mut(weights);
        let gradient = slice_mut(gradient);
        self.adamw_8bit(step, weights, gradient, values_mut(moments), region);
    }

    fn all_reduce(&self, group: &Group, values: &mut Buffer, range: Range<usize>) -> Result<()> {
        group.all_reduce(&mut values_mut(values)[range])
    }

    fn all_reduce_in_order(&self, group: &Group, values: &mut Buffer) -> Result<()> {
        group.all_reduce_in_order(values_mut(values))
    }

    fn reduce_scatter(
        &self,
        group: &Group,
        values: &mut Buffer,
        parts: &[Range<usize>],
    ) -> Result<()> {
        group.reduce_scatter(values_mut(values), parts)
    }

    fn all_gather(&self, group: &Group, values: &mut Buffer, parts: &[Range<usize>]) -> Result<()> {
        group.all_gather(values_mut(values), parts)
    }

    fn exchange(
        &self,
        group: &Group,
        sends: &[(usize, &Buffer)],
        receives: &mut [(usize, Buffer)],
    ) -> Result<()> {
        sends.iter().try_for_each(|(to, values)| group.send(*to, values_of(values)))?;
        for (from, values) in receives {
            let received = group.receive(*from, values.len())?;
            self.write(values, &received);
        }
        Ok(())
    }
}
