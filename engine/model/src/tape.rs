//! What forward passes save for a backward pass, and how rows are gathered from several of them.

use rollgraph_device::{Buffer, Device};

use crate::block::Activations;
use crate::routing_pass::RecordedRouting;

/// What one forward pass of a stage has saved.
#[derive(Default)]
pub(crate) struct Tape {
    pub(crate) rows: usize,
    /// The activations of the stage's last layers, in order.
    pub(crate) layers: Vec<Activations>,
    /// On the last stage, the last layer's output.
    pub(crate) output: Option<Buffer>,
    pub(crate) routing: RecordedRouting,
}

/// The index of a forward pass, and the index of one of its rows.
pub(crate) type RowRef = (usize, usize);

/// Some rows of some forward passes.
#[derive(Clone, Copy)]
pub(crate) struct Selection<'a> {
    pub(crate) device: &'a dyn Device,
    pub(crate) tapes: &'a [Tape],
    pub(crate) rows: &'a [RowRef],
}

impl<'a> Selection<'a> {
    /// The selected rows of one value, given that value of each pass.
    fn gather(self, buffers: &[&Buffer]) -> Buffer {
        // A value is empty if a fused kernel keeps it within another.
        if buffers[0].is_empty() {
            return self.device.scratch(0);
        }
        let passes = buffers.iter().zip(self.tapes);
        let matrices = passes.map(|(buffer, tape)| buffer.matrix(buffer.len() / tape.rows));
        self.device.gather_across(&Vec::from_iter(matrices), self.rows)
    }

    /// The layers' activations from the last one back, each gathered only when its turn comes.
    pub(crate) fn layers(self) -> impl Iterator<Item = Activations> + 'a {
        (0..self.tapes[0].layers.len()).rev().map(move |layer| {
            let passes = Vec::from_iter(self.tapes.iter().map(|tape| &tape.layers[layer]));
            Activations::merge(&passes, |each| self.gather(each))
        })
    }

    /// The experts that the stage's routers chose, if it has any.
    pub(crate) fn choices(self) -> Option<Buffer> {
        let each = self.tapes.iter().map(|tape| tape.routing.choices.as_deref());
        Some(self.gather(&each.collect::<Option<Vec<_>>>()?))
    }

    /// The last layer's output, on the last stage.
    pub(crate) fn output(self) -> Option<Buffer> {
        let outputs = self.tapes.iter().map(|tape| tape.output.as_ref());
        Some(self.gather(&outputs.collect::<Option<Vec<_>>>()?))
    }
}
