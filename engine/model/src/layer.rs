//! One transformer layer, forward and backward.
//!
//! Under tensor parallelism a rank has some heads and some of the feed-forward width, so each of
//! the two blocks ends in a sum over the slices, and so does the gradient of its input.

use rollgraph_device::{Attended, Buffer, Heads, Pages, Qkv, Run, RunRows};
use rollgraph_error::Result;
use rollgraph_shape::Part;

use crate::gradients::UnitGradients;
use crate::modules::Modules;

/// A layer applied to one batch.
pub(crate) struct Layer<'a> {
    pub(crate) modules: Modules<'a>,
    pub(crate) heads: Heads,
    /// Each row's rotary angles, or nothing.
    pub(crate) angles: &'a Buffer,
}

/// What the backward pass needs besides the layer's input. Norms and activations are recomputed.
pub(crate) struct Activations {
    /// Queries and keys before their norms, where there are any.
    unnormed: Option<[Buffer; 2]>,
    qkv: Qkv<Buffer>,
    attended: Attended,
    middle: Buffer,
    gate: Option<Buffer>,
    up: Buffer,
}

impl Activations {
    /// What `merge` makes of each buffer, given that buffer of each of `passes`.
    pub(crate) fn merge(passes: &[&Self], merge: impl Fn(&[&Buffer]) -> Buffer) -> Self {
        let some = |field: fn(&Self) -> Option<&Buffer>| {
            let each: Option<Vec<_>> = passes.iter().map(|pass| field(pass)).collect();
            each.map(|each| merge(&each))
        };
        let all = |field: fn(&Self) -> &Buffer| {
            merge(&Vec::from_iter(passes.iter().map(|pass| field(pass))))
        };
        let unnormed_q = some(|own| Some(&own.unnormed.as_ref()?[0]));
        let unnormed_k = some(|own| Some(&own.unnormed.as_ref()?[1]));
        Self {
            unnormed: unnormed_q.zip(unnormed_k).map(Into::into),
            qkv: Qkv {
                q: all(|own| &own.qkv.q),
                k: all(|own| &own.qkv.k),
                v: all(|own| &own.qkv.v),
            },
            attended: Attended {
                values: all(|own| &own.attended.values),
                log_sums: some(|own| own.attended.log_sums.as_ref()),
            },
            middle: all(|own| &own.middle),
            gate: some(|own| own.gate.as_ref()),
            up: all(|own| &own.up),
        }
    }
}

impl Layer<'_> {
    /// Everything but the last projection, which the backward pass does not need.
    pub(crate) fn activations(
        &self,
        x: &Buffer,
        runs: &[Run],
        pages: Pages,
    ) -> Result<Activations> {
        let (m, device) = (&self.modules, self.modules.mesh.device);
        let [mut q, mut k, v] =
            m.linear([Part::Query, Part::Key, Part::Value], &m.norm(Part::AttentionNorm, x));
        let unnormed = m.weights.has(Part::QueryNorm).then(|| {
            [(Part::QueryNorm, &mut q), (Part::KeyNorm, &mut k)].map(|(part, x)| {
                let normed = m.norm(part, x);
                std::mem::replace(x, normed)
            })
        });
        self.rotate([&mut q, &mut k], 1.0);
        let qkv = Qkv { q, k, v };
        let attended = device.attend(self.heads, runs, &qkv, pages);
        let middle = m.close_block(Part::AttentionOut, &attended.values, x)?;

        let normed = m.norm(Part::FfnNorm, &middle);
        let (gate, up) = if m.weights.has(Part::Gate) {
            let [gate, up] = m.linear([Part::Gate, Part::Up], &normed);
            (Some(gate), up)
        } else {
            let [up] = m.linear([Part::Up], &normed);
            (None, up)
        };
        Ok(Activations { unnormed, qkv, attended, middle, gate, up })
    }

    /// The layer's output.
    pub(crate) fn output(&self, saved: &Activations) -> Result<Buffer> {
        let active = self.modules.mesh.device.activate(saved.gate.as_ref(), &saved.up);
        self.modules.close_block(Part::Down, &active, &saved.middle)
    }

    /// Turns `d`, the gradient of the layer's output, into that of its input `x`.
    pub(crate) fn backward(
        &self,
        (x, saved): (&Buffer, Activations),
        runs: &[RunRows],
        d: &mut Buffer,
        gradients: &mut UnitGradients,
    ) -> Result<()> {
        let (m, device) = (&self.modules, self.modules.mesh.device);
        let Activations { unnormed, qkv, attended, middle, gate: mut dgate, up: mut dup } = saved;
        let mut active = m.input_gradient(&[(Part::Down, d)]);
        device.activate_backward(dgate.as_mut(), &mut dup, &mut active);
        m.weight_gradient(&[(Part::Down, d)], active.view(), gradients);
        let mut dys = vec![(Part::Up, &dup)];
        dys.extend(dgate.as_ref().map(|dgate| (Part::Gate, dgate)));
        m.open_block_backward((Part::FfnNorm, &middle), &dys, d, gradients)?;

        let dattended = m.input_gradient(&[(Part::AttentionOut, d)]);
        m.weight_gradient(&[(Part::AttentionOut, d)], attended.values.view(), gradients);
        let Qkv { q: mut dq, k: mut dk, v: dv } =
            device.attend_backward(self.heads, runs, &qkv, &attended, &dattended);
        self.rotate([&mut dq, &mut dk], -1.0);
        if let Some([q, k]) = unnormed {
            m.norm_backward(Part::QueryNorm, &q, &mut dq, gradients);
            m.norm_backward(Part::KeyNorm, &k, &mut dk, gradients);
        }
        let dys = [(Part::Query, &dq), (Part::Key, &dk), (Part::Value, &dv)];
        m.open_block_backward((Part::AttentionNorm, x), &dys, d, gradients)
    }

    fn rotate(&self, both: [&mut Buffer; 2], sign: f32) {
        for x in both.into_iter().filter(|_| !self.angles.is_empty()) {
            self.modules.mesh.device.rotate(x, self.angles, self.heads.dim, sign);
        }
    }
}
