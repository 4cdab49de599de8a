//! The norms and linear modules of one unit, forward and backward.

use rollgraph_device::{Buffer, View};
use rollgraph_error::Result;
use rollgraph_shape::{Form, Part};

use crate::Mesh;
use crate::gradients::UnitGradients;
use crate::weights::{Adapter, UnitWeights};

/// The modules of a unit, as functions.
pub(crate) struct Modules<'a> {
    pub(crate) mesh: &'a Mesh<'a>,
    pub(crate) weights: UnitWeights,
}

impl Modules<'_> {
    fn add_bias(&self, part: Part, y: &mut Buffer) {
        if let Some(bias) = self.weights.bias(part) {
            self.mesh.device.add_bias(y, bias);
        }
    }

    fn bias_backward(&self, part: Part, dy: &Buffer, gradients: &mut UnitGradients) {
        if let Some(dbias) = gradients.bias(part) {
            self.mesh.device.add_rows(dbias, dy);
        }
    }

    pub(crate) fn norm(&self, part: Part, x: &Buffer) -> Buffer {
        let mut y = self.mesh.device.norm(self.weights.norm(part), x);
        self.add_bias(part, &mut y);
        y
    }

    /// Turns the gradient of the norm's output into that of its input `x`.
    pub(crate) fn norm_backward(
        &self,
        part: Part,
        x: &Buffer,
        d: &mut Buffer,
        gradients: &mut UnitGradients,
    ) {
        self.bias_backward(part, d, gradients);
        let (device, norm) = (self.mesh.device, self.weights.norm(part));
        match gradients.weight(part) {
            Some(dweight) => device.norm_backward(norm, x, d, dweight),
            // The kernel gives both gradients in one pass.
            None => {
                device.norm_backward(norm, x, d, &mut device.zeros(self.weights.region(part).len()))
            }
        }
    }

    /// The products of `x` with several weights and their adapters, without their biases.
    pub(crate) fn products<const N: usize>(&self, parts: [Part; N], x: View) -> [Buffer; N] {
        let (device, adapters) = (self.mesh.device, parts.map(|part| self.weights.adapter(part)));
        let mut weights = Vec::from(parts.map(|part| self.weights.weight(part)));
        weights.extend(adapters.iter().flatten().map(|adapter| adapter.a));
        let mut outputs = device.linear(x.with_cols(weights[0].cols()), &weights).into_iter();
        let mut ys = parts.map(|_| outputs.next().expect("one output for each module"));
        for (y, adapter) in ys.iter_mut().zip(adapters) {
            let Some(Adapter { b, scale, .. }) = adapter else { continue };
            let mut narrow = outputs.next().expect("one output for each adapter");
            device.scale(&mut narrow, scale);
            device.add(y, device.linear(narrow.matrix(b.cols()), &[b])[0].view());
        }
        ys
    }

    /// The gradient of `x aᵀ`, given that of the module's output.
    fn narrow_gradient(&self, Adapter { b, scale, .. }: Adapter, dy: View) -> Buffer {
        let mut dnarrow = self.mesh.device.scratch(dy.rows() * b.cols());
        self.mesh.device.linear_input_gradient(dy, b, &mut dnarrow, false);
        self.mesh.device.scale(&mut dnarrow, scale);
        dnarrow
    }

    pub(crate) fn linear<const N: usize>(&self, parts: [Part; N], x: &Buffer) -> [Buffer; N] {
        let mut ys = self.products(parts, x.view());
        parts.into_iter().zip(&mut ys).for_each(|(part, y)| self.add_bias(part, y));
        ys
    }

    /// The gradient of the input that several modules read, given those of their outputs.
    pub(crate) fn input_gradient(&self, dys: &[(Part, &Buffer)]) -> Buffer {
        let first = self.weights.region(dys[0].0);
        let mut dx = self.mesh.device.scratch(dys[0].1.len() / first.rows.len() * first.cols.len());
        for (index, (part, dy)) in dys.iter().enumerate() {
            let weight = self.weights.weight(*part);
            let dy = dy.matrix(weight.rows());
            self.mesh.device.linear_input_gradient(dy, weight, &mut dx, index > 0);
            if let Some(adapter @ Adapter { a, .. }) = self.weights.adapter(*part) {
                let dnarrow = self.narrow_gradient(adapter, dy);
                self.mesh.device.linear_input_gradient(dnarrow.matrix(a.rows()), a, &mut dx, true);
            }
        }
        dx
    }

    pub(crate) fn weight_gradient(
        &self,
        dys: &[(Part, &Buffer)],
        x: View,
        gradients: &mut UnitGradients,
    ) {
        for (part, dy) in dys {
            let region = self.weights.region(*part);
            self.bias_backward(*part, dy, gradients);
            let (dy, x) = (dy.matrix(region.rows.len()), x.with_cols(region.cols.len()));
            if let Some(dweight) = gradients.weight(*part) {
                self.mesh.device.linear_weight_gradient(dy, x, dweight);
            }
            self.adapter_gradient(*part, dy, x, gradients);
        }
    }

    fn adapter_gradient(&self, part: Part, dy: View, x: View, gradients: &mut UnitGradients) {
        let Some(adapter @ Adapter { a, scale, owner, .. }) = self.weights.adapter(part) else {
            return;
        };
        let device = self.mesh.device;
        if let Some(db) = gradients.find(part, Form::AdapterB) {
            let mut narrow = device.linear(x, &[a]).swap_remove(0);
            device.scale(&mut narrow, scale);
            device.linear_weight_gradient(dy, narrow.matrix(a.rows()), db);
        }
        if let Some(da) = gradients.find(owner, Form::AdapterA) {
            device.linear_weight_gradient(
                self.narrow_gradient(adapter, dy).matrix(a.rows()),
                x,
                da,
            );
        }
    }

    /// `residual + part(x)`, where each slice has some of the module's inputs.
    pub(crate) fn close_block(&self, part: Part, x: &Buffer, residual: &Buffer) -> Result<Buffer> {
        let [mut y] = self.products([part], x.view());
        self.mesh.sum_slices(&mut y)?;
        self.add_bias(part, &mut y);
        self.mesh.device.add(&mut y, residual.view());
        Ok(y)
    }

    /// Backward through the projections that open a block and the norm before them, whose input
    /// was `x`. Adds the result to the gradient of the residual stream.
    pub(crate) fn open_block_backward(
        &self,
        (norm, x): (Part, &Buffer),
        dys: &[(Part, &Buffer)],
        dresidual: &mut Buffer,
        gradients: &mut UnitGradients,
    ) -> Result<()> {
        self.weight_gradient(dys, self.norm(norm, x).view(), gradients);
        let mut dx = self.input_gradient(dys);
        self.mesh.sum_slices(&mut dx)?;
        self.norm_backward(norm, x, &mut dx, gradients);
        self.mesh.device.add(dresidual, dx.view());
        Ok(())
    }
}
