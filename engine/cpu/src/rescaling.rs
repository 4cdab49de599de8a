//! Stored factors and soft caps.

use rollgraph_device::{Buffer, Device, Rescaling, View};

use crate::Cpu;
use crate::math::tanh;

const TASK_VALUES: usize = 1 << 14;
const FOREIGN: &str = "a CPU kernel was given another device's buffer, or one that is not f32";

impl Rescaling for Cpu {
    fn scale_by(&self, values: &mut Buffer, factor: View) {
        let (buffer, start) = factor.origin();
        self.scale(values, buffer.host().expect(FOREIGN)[start]);
    }

    fn soft_cap(&self, values: &mut Buffer, cap: f32) {
        self.each(
            values.host_mut().expect(FOREIGN).chunks_mut(TASK_VALUES),
            #[inline(always)]
            |values| {
                for value in values {
                    *value = cap * tanh(*value / cap);
                }
            },
        );
    }

    fn soft_cap_backward(&self, capped: &Buffer, d: &mut Buffer, cap: f32) {
        assert_eq!(capped.len(), d.len());
        let capped = capped.host().expect(FOREIGN).chunks(TASK_VALUES);
        self.each(
            d.host_mut().expect(FOREIGN).chunks_mut(TASK_VALUES).zip(capped),
            #[inline(always)]
            |(d, capped)| {
                for (d, capped) in d.iter_mut().zip(capped) {
                    let tanh = capped / cap;
                    *d *= 1.0 - tanh * tanh;
                }
            },
        );
    }
}
