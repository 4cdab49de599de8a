//! What the routers of one pass are given, and what they record.

use std::cell::{OnceCell, RefCell};
use std::sync::Arc;

use rollgraph_device::{Buffer, Device, Routed, RouterPenalty, View};
use rollgraph_error::Result;
use rollgraph_shape::Router;

use crate::mesh::Mesh;

/// What a batch asks of the routers. By default each chooses freely.
#[derive(Default)]
pub(crate) struct BatchRouting {
    /// The experts to replay, as `[row][router][top_k]`, or nothing. A row of −1 is not replayed.
    pub(crate) replayed: Vec<f32>,
    /// For the auxiliary loss, the number of sequences that each row is in.
    pub(crate) multiplicities: Vec<f32>,
    /// The auxiliary loss's gradient for each expert's probability in one row of one router.
    pub(crate) penalties: Vec<f32>,
}

/// What the routers of a stage have recorded of a forward pass.
#[derive(Clone, Default)]
pub(crate) struct RecordedRouting {
    /// The chosen experts, as `[row][router][top_k]`.
    pub(crate) choices: Option<Arc<Buffer>>,
    /// Each expert's probability, summed over the routers and the rows by their multiplicities.
    pub(crate) probabilities: Option<Arc<Buffer>>,
}

/// A [`BatchRouting`] on the device, for the length of a pass.
#[derive(Default)]
pub(crate) struct RoutingPass {
    rows: usize,
    replayed: Option<Buffer>,
    multiplicities: Option<Buffer>,
    penalties: Option<Buffer>,
    choices: RefCell<Vec<Arc<Buffer>>>,
    probabilities: RefCell<Option<Buffer>>,
    ep_rows: OnceCell<Vec<usize>>,
}

impl RoutingPass {
    pub(crate) fn new(device: &dyn Device, routing: &BatchRouting, rows: usize) -> Self {
        let upload = |values: &[f32]| (!values.is_empty()).then(|| device.upload(values));
        Self {
            rows,
            replayed: upload(&routing.replayed),
            multiplicities: upload(&routing.multiplicities),
            penalties: upload(&routing.penalties),
            ..Self::default()
        }
    }

    /// The weights and the choices that `router` makes of f32 `logits`.
    pub(crate) fn route(
        &self,
        device: &dyn Device,
        router: Router,
        mut logits: Buffer,
    ) -> [Arc<Buffer>; 2] {
        let experts = router.routing.experts;
        let Routed { weights, choices } =
            device.route(router.routing, &mut logits, self.replayed_by(router));
        if let (Some(multiplicities), None) = (&self.multiplicities, &self.penalties) {
            let mut sums = self.probabilities.borrow_mut();
            let sums = sums.get_or_insert_with(|| device.cleared(experts));
            device.linear_weight_gradient(multiplicities.matrix(1), logits.matrix(experts), sums);
        }
        let choices = Arc::new(choices);
        self.choices.borrow_mut().push(Arc::clone(&choices));
        [Arc::new(weights), choices]
    }

    fn replayed_by(&self, router: Router) -> Option<View<'_>> {
        let all = self.replayed.as_ref()?;
        let top_k = router.routing.top_k;
        let own = router.index * top_k..(router.index + 1) * top_k;
        Some(all.matrix(all.len() / self.rows).part(0..self.rows, own))
    }

    pub(crate) fn penalty(&self) -> Option<RouterPenalty<'_>> {
        let both = self.multiplicities.as_ref().zip(self.penalties.as_ref());
        both.map(|(token_weights, expert_weights)| RouterPenalty { token_weights, expert_weights })
    }

    /// The rows of this pass on each replica that shares the experts. They all ask at the same layer.
    pub(crate) fn ep_rows(&self, mesh: &Mesh, own: usize) -> Result<&[usize]> {
        if self.ep_rows.get().is_none() {
            let mut rows = vec![0.0; mesh.ep.size()];
            rows[mesh.ep.rank()] = own as f64;
            let rows = mesh.ep.sum(&rows)?;
            self.ep_rows.get_or_init(|| rows.into_iter().map(|rows| rows as usize).collect());
        }
        Ok(self.ep_rows.get().map_or(&[], Vec::as_slice))
    }

    /// Takes what the routers have recorded so far.
    pub(crate) fn take_recorded(&self, device: &dyn Device) -> RecordedRouting {
        let each = self.choices.take();
        let choices = each.first().filter(|first| !first.is_empty()).map(|first| {
            let top_k = first.len() / self.rows;
            let mut all = device.scratch(each.len() * first.len());
            for (router, choices) in each.iter().enumerate() {
                device.copy(choices.matrix(top_k), &mut all, router * top_k, each.len() * top_k);
            }
            Arc::new(all)
        });
        RecordedRouting { choices, probabilities: self.probabilities.take().map(Arc::new) }
    }
}
