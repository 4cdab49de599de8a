//! AdamW as an [`Optimizer`].

use rollgraph_device::{AdamStep, Device, SliceMut};

use crate::optimizer::{Optimizer, Parameter, update_then_round};

/// The settings of one AdamW step, which mean what they do in PyTorch.
#[derive(Clone, Copy, Debug)]
pub struct AdamW {
    /// The learning rate.
    pub lr: f64,
    /// Decay rates of the two moments.
    pub betas: [f64; 2],
    /// The term that is added to the square root of the second moment.
    pub epsilon: f64,
    /// Decoupled decay, applied to every tensor that is trained.
    pub weight_decay: f64,
}

impl AdamW {
    fn step(self, parameter: &Parameter) -> AdamStep {
        let Self { lr, betas, epsilon, weight_decay } = self;
        let Parameter { gradient_scale, step: count, .. } = *parameter;
        AdamStep { lr, betas, epsilon, weight_decay, count, gradient_scale }
    }
}

impl Optimizer for AdamW {
    fn update(&self, device: &dyn Device, parameter: Parameter) {
        let step = self.step(&parameter);
        let Parameter { weights, gradient, moments, quantized, .. } = parameter;
        match quantized {
            Some(region) => device.adamw_8bit(step, weights, gradient, moments, region),
            None => device.adamw(step, weights, gradient, moments),
        }
    }

    fn update_and_round(&self, device: &dyn Device, parameter: Parameter, working: SliceMut) {
        let Some(fused) = device.fused().filter(|_| parameter.quantized.is_none()) else {
            return update_then_round(self, device, parameter, working);
        };
        let step = self.step(&parameter);
        fused.adamw_and_round(
            step,
            parameter.weights,
            parameter.gradient,
            parameter.moments,
            working,
        );
    }
}
