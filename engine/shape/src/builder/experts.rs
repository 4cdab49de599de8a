//! The calls that add a mixture of experts to a block.

use super::{BlockBuilder, Linear, Part, Storage};
use crate::block::{ValueId, ValueSpec};
use crate::experts::{ExpertNames, Experts, Moe, Router};
use crate::op::Op;
use crate::tensors::{Published, Sharding, Stack, Stacking, TensorId, TensorKind};

impl BlockBuilder<'_> {
    /// The weights and the numbers of the experts that the linear module `name` chooses from `x`.
    pub(crate) fn router(&mut self, x: ValueId, name: &str, moe: Moe) -> [ValueId; 2] {
        self.assert_residual(x);
        let index = self.model.tensors.iter().filter(|own| own.kind == TensorKind::Router).count();
        let part = Part::whole(moe.experts, Sharding::Replicated);
        let [weight] = self.linear(x, name, [part], Linear::new(moe.bias));
        self.model.tensors[weight].kind = TensorKind::Router;
        let op = Op::Router(Router { weight, routing: moe.routing(), index });
        self.node(op, &[x], [ValueSpec::new(moe.top_k, None); 2])
    }

    /// The weighted sum of the experts of module `name` that a router has chosen for each row of `x`.
    pub(crate) fn experts(
        &mut self,
        x: ValueId,
        [weights, choices]: [ValueId; 2],
        name: &str,
        names: ExpertNames,
        moe: Moe,
    ) -> ValueId {
        self.assert_residual(x);
        let hidden = self.model.sizes.hidden;
        let gate_up = format!("{name}.gate_up_proj");
        let [gate, up] = self.projection(&gate_up, ["Gate", "Up"], [moe.width, hidden], names, moe);
        let down = format!("{name}.down_proj");
        let [down] = self.projection(&down, [""], [hidden, moe.width], names, moe);
        let experts = Experts { gate, up, down, scale: None, glu: moe.glu, routing: moe.routing() };
        let inputs = [x, weights, choices];
        let [y] = self.node(Op::Experts(experts), &inputs, [self.residual_spec()]);
        y
    }

    /// Gives each of the experts that made `y` a learned factor, from the tensor `name`.
    pub(crate) fn scale_experts(&mut self, y: ValueId, name: &str) {
        let node = self.nodes.iter().position(|node| node.outputs == [y]);
        let node = node.expect("some node makes each value");
        let Op::Experts(experts) = self.nodes[node].op else { panic!("experts make the value") };
        let count = experts.routing.experts;
        let part = Part::whole(count, Sharding::Experts(count));
        let [scale] = self.store(name, TensorKind::Bias, [part], Storage::Vector);
        self.nodes[node].op = Op::Experts(Experts { scale: Some(scale), ..experts });
    }

    /// `y` times the sigmoid of the one output that the linear module `name` makes of `x`.
    pub(crate) fn scalar_gate(&mut self, x: ValueId, y: ValueId, name: &str) -> ValueId {
        self.assert_residual(x);
        self.assert_residual(y);
        let part = Part::whole(1, Sharding::Replicated);
        let [weight] = self.linear(x, name, [part], Linear::new(false));
        self.same_shape(Op::ScalarGate { weight }, &[y, x])
    }

    /// Says that published checkpoints hold the tensor that transformers calls `name` as `published`.
    pub(crate) fn published_as(&mut self, name: &str, published: &str) {
        let name = format!("{}{name}", self.prefix);
        let stored = self.model.stored.iter_mut().rfind(|stored| stored.name == name);
        let stored = stored.expect("the block has added the tensor");
        stored.form.published = Published::Renamed(format!("{}{published}", self.prefix));
    }

    /// Adds one stored tensor of all the experts' matrices, with a part for each of `labels`, and its
    /// bias. Returns each part's weight.
    fn projection<const N: usize>(
        &mut self,
        name: &str,
        labels: [&'static str; N],
        [outputs, inputs]: [usize; 2],
        names: ExpertNames,
        moe: Moe,
    ) -> [TensorId; N] {
        let experts = moe.experts;
        let sharding = Sharding::Experts(experts);
        let parts = labels.map(|label| Part { label, rows: experts * outputs, sharding });
        let (stacking, shape) = match names {
            ExpertNames::Interleaved => (Stacking::Interleaved, vec![experts, inputs, N * outputs]),
            _ => (Stacking::Rows, vec![experts, N * outputs, inputs]),
        };
        let mut add = |name: &str, kind, cols, shape| {
            let tensors =
                self.store(name, kind, parts, Storage::Matrix { cols, transposed: false });
            let stored = self.model.stored.last_mut().expect("the tensor has been added");
            stored.shape = shape;
            stored.form.stack = Some(Stack { experts, stacking });
            if names == ExpertNames::PerExpert {
                stored.form.published = Published::PerExpert;
            }
            tensors
        };
        let weights = add(name, TensorKind::Linear, inputs, shape);
        if moe.bias {
            assert!(names == ExpertNames::Interleaved, "no other form has biases");
            let shape = vec![experts, N * outputs];
            let biases = add(&format!("{name}_bias"), TensorKind::Bias, 1, shape);
            for (weight, bias) in weights.into_iter().zip(biases) {
                self.model.tensors[weight].bias = Some(bias);
            }
        }
        weights
    }
}
