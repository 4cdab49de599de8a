//! AdamW in one pass over memory.

use crate::Cpu;

const TASK_VALUES: usize = 1 << 15;

/// The settings of one AdamW update, which mean what they do in PyTorch.
#[derive(Clone, Copy, Debug)]
pub struct AdamStep {
    /// The learning rate.
    pub lr: f64,
    /// Decay rates of the first and second moments.
    pub betas: [f64; 2],
    /// Added to the root of the second moment.
    pub epsilon: f64,
    /// Decoupled weight decay.
    pub weight_decay: f64,
    /// Updates so far, this one included.
    pub count: u64,
    /// Multiplies the gradient first, for clipping.
    pub gradient_scale: f64,
}

impl AdamStep {
    /// A first update with the usual settings, for timing the kernel.
    pub const USUAL: Self = Self {
        lr: 1e-6,
        betas: [0.9, 0.999],
        epsilon: 1e-8,
        weight_decay: 0.0,
        count: 1,
        gradient_scale: 1.0,
    };

    /// What a kernel needs: the gain of each moment, the rate and the root's scale with their bias
    /// corrections, what decay keeps of a weight, the gradient's scale, and epsilon.
    pub fn factors(self) -> [f32; 7] {
        let [correct_first, correct_second] =
            self.betas.map(|beta| 1.0 - beta.powf(self.count as f64));
        let [gain_first, gain_second] = self.betas.map(|beta| 1.0 - beta);
        let (rate, root_scale) = (self.lr / correct_first, correct_second.sqrt().recip());
        let keep = 1.0 - self.lr * self.weight_decay;
        [gain_first, gain_second, rate, root_scale, keep, self.gradient_scale, self.epsilon]
            .map(|x| x as f32)
    }
}

impl Cpu {
    /// Updates `weights` and both `moments`, and clears `gradient` for the next step.
    pub fn adamw(
        &self,
        step: AdamStep,
        weights: &mut [f32],
        gradient: &mut [f32],
        [first, second]: [&mut [f32]; 2],
    ) {
        assert!([gradient.len(), first.len(), second.len()] == [weights.len(); 3]);
        let [gain_first, gain_second, rate, root_scale, keep, scale, epsilon] = step.factors();
        let moments = first.chunks_mut(TASK_VALUES).zip(second.chunks_mut(TASK_VALUES));
        self.each(
            weights.chunks_mut(TASK_VALUES).zip(gradient.chunks_mut(TASK_VALUES)).zip(moments),
            #[inline(always)]
            move |((weights, gradient), (first, second))| {
                let moments = first.iter_mut().zip(second);
                for ((weight, gradient), (m, v)) in weights.iter_mut().zip(gradient).zip(moments) {
                    let g = std::mem::take(gradient) * scale;
                    *m += gain_first * (g - *m);
                    *v += gain_second * (g * g - *v);
                    *weight = *weight * keep - rate * *m / (v.sqrt() * root_scale + epsilon);
                }
            },
        );
    }
}
