//! Runs neighbouring ops of a block as one, on a device that has fused kernels. The program stays as
//! it is: each node still makes its values, but may do a neighbour's work or leave it its own.

use std::sync::Arc;

use rollgraph_device::{Activation, Buffer, FusedKernels, PACKED_PARTS_MAX, PackedPart, Rotary};
use rollgraph_error::Result;
use rollgraph_shape::{Block, Node, Norm, Op, TensorId, ValueId};

use crate::gradients::UnitGradients;
use crate::linear::Linear;
use crate::ops::{OpContext, SharedBuffer, into_f32, into_owned};

/// A node of a block, and what it does in place of its op.
pub(crate) struct FusedNode<'a> {
    ops: &'a OpContext<'a>,
    kernels: &'a dyn FusedKernels,
    role: Role<'a>,
}

enum Role<'a> {
    /// A sum in f32. If the next node is a norm of it, this computes that too.
    Add { then: Option<(TensorId, Norm)> },
    /// A norm, whose backward pass adds to the residual stream's gradient.
    Norm { weight: TensorId, norm: Norm },
    /// Modules that read one input, as one GEMM. One more kernel splits its result, adds the biases
    /// and does the work of the `ropes`, which are the next nodes.
    Projection { node: &'a Node, weights: &'a [TensorId], ropes: &'a [Node] },
    /// A rotary embedding that its projection applies.
    AppliedRope,
    /// An MLP's up and gate modules, as one GEMM. Its first output holds both, and its second is empty.
    UpAndGate { weights: &'a [TensorId] },
    /// The activation function and the module that follow an [`UpAndGate`](Self::UpAndGate).
    DownProj { activation: Activation, weight: TensorId },
}

impl<'a> Role<'a> {
    fn of(ops: &OpContext, block: &'a Block, index: usize) -> Option<Self> {
        let nodes = block.nodes();
        let node = &nodes[index];
        match &node.op {
            Op::Add => {
                let then = nodes.get(index + 1).and_then(|next| match next.op {
                    Op::Norm { weight, norm } if next.inputs == node.outputs => {
                        Some((weight, norm))
                    }
                    _ => None,
                });
                Some(Self::Add { then })
            }
            Op::Norm { weight, norm } => Some(Self::Norm { weight: *weight, norm: *norm }),
            Op::ColumnParallel { weights } if is_up_and_gate(ops, block, index) => {
                Some(Self::UpAndGate { weights })
            }
            Op::ColumnParallel { weights } if (2..=PACKED_PARTS_MAX).contains(&weights.len()) => {
                Some(Self::Projection { node, weights, ropes: ropes_after(block, index) })
            }
            Op::Rope { .. } => {
                let before =
                    nodes[..index].iter().rposition(|own| !matches!(own.op, Op::Rope { .. }))?;
                let Self::Projection { ropes, .. } = Self::of(ops, block, before)? else {
                    return None;
                };
                (index <= before + ropes.len()).then_some(Self::AppliedRope)
            }
            Op::DownProj { activation, weight }
                if is_up_and_gate(ops, block, index.checked_sub(1)?) =>
            {
                Some(Self::DownProj { activation: *activation, weight: *weight })
            }
            _ => None,
        }
    }
}

/// Whether the node at `index` is two modules with no bias, which only the next node's activation reads.
fn is_up_and_gate(ops: &OpContext, block: &Block, index: usize) -> bool {
    let [node, next, ..] = &block.nodes()[index..] else { return false };
    let (Op::ColumnParallel { weights }, Op::DownProj { .. }) = (&node.op, &next.op) else {
        return false;
    };
    weights.len() == 2
        && weights.iter().all(|weight| ops.weights.tensor(*weight).bias.is_none())
        && next.inputs == node.outputs
        && node.outputs.iter().all(|value| block.is_last_read(*value, index + 1))
}

/// The nodes right after the one at `index` that apply one rotary embedding to its outputs, and are their
/// only readers.
fn ropes_after(block: &Block, index: usize) -> &[Node] {
    let (node, later) = block.nodes()[index..].split_first().expect("the block has the node");
    let applies = |(at, rope): &(usize, &Node)| {
        matches!(rope.op, Op::Rope { .. })
            && rope.op == later[0].op
            && node.outputs.contains(&rope.inputs[0])
            && block.is_last_read(rope.inputs[0], *at)
    };
    &later[..(index + 1..).zip(later).take_while(applies).count()]
}

/// A row-parallel module and the residual connection after it, as one GEMM that adds to the residual
/// stream. The backward pass takes the two nodes as usual.
pub(crate) struct ResidualGemm<'a> {
    kernels: &'a dyn FusedKernels,
    module: Linear<'a>,
    /// The function that makes the module's input from packed up and gate values, and their width.
    activation: Option<(Activation, usize)>,
    /// The value that the module's output is added to.
    pub(crate) residual: ValueId,
    pub(crate) sum: ValueId,
}

impl<'a> ResidualGemm<'a> {
    /// The nodes at `index` and after it, if they are such a pair.
    pub(crate) fn at(ops: &'a OpContext<'a>, block: &Block, index: usize) -> Option<Self> {
        // The TP ranks must add up their outputs first.
        let is_allowed =
            |kernels: &&dyn FusedKernels| ops.mesh.layout.tp == 1 && !kernels.is_batch_invariant();
        let kernels = ops.mesh.device.fused().filter(is_allowed)?;
        let [node, next @ Node { op: Op::Add, .. }, ..] = &block.nodes()[index..] else {
            return None;
        };
        let (weight, activation) = match (&node.op, Role::of(ops, block, index)) {
            (Op::RowParallel { weight }, _) => (*weight, None),
            (_, Some(Role::DownProj { activation, weight })) => {
                (weight, Some((activation, ops.weights.values(weight).cols())))
            }
            _ => return None,
        };
        let output = node.outputs[0];
        let residual = next.inputs.iter().copied().find(|input| *input != output)?;
        let module = ops.linear(weight);
        let is_only_added = next.inputs.contains(&output) && block.is_last_read(output, index + 1);
        (is_only_added && module.is_one_gemm()).then_some(Self {
            kernels,
            module,
            activation,
            residual,
            sum: next.outputs[0],
        })
    }

    /// Adds the module's output for the node's first input `x` to the f32 `residual`.
    pub(crate) fn forward(&self, x: &Buffer, residual: &mut Buffer) {
        let activated = self.activation.map(|(f, width)| self.kernels.activate_packed(f, x, width));
        self.module.add_forward(self.kernels, activated.as_ref().unwrap_or(x), residual);
    }
}

impl<'a> FusedNode<'a> {
    /// The node at `index`, if the device runs it with fused kernels.
    pub(crate) fn at(ops: &'a OpContext<'a>, block: &'a Block, index: usize) -> Option<Self> {
        let kernels = ops.mesh.device.fused()?;
        Some(Self { ops, kernels, role: Role::of(ops, block, index)? })
    }

    /// The node's outputs. A sum leaves the next node's norm in `normalized`.
    pub(crate) fn forward(
        &self,
        inputs: Vec<SharedBuffer>,
        normalized: &mut Option<Buffer>,
    ) -> Result<Vec<SharedBuffer>> {
        let Self { ops, kernels, .. } = *self;
        let outputs = match self.role {
            Role::Add { then: None } => vec![kernels.sum(&inputs[0], &inputs[1])],
            Role::Add { then: Some((weight, norm)) } => {
                let [sum, y] = kernels.sum_and_norm(ops.norm(weight, norm), &inputs[0], &inputs[1]);
                *normalized = Some(y);
                vec![sum]
            }
            Role::Norm { weight, norm } => match normalized.take() {
                Some(y) => vec![ops.with_bias(weight, y)],
                None => return ops.forward(&Op::Norm { weight, norm }, inputs, &mut None),
            },
            Role::Projection { node, weights, ropes } => {
                let modules = self.modules(weights);
                let packed = Linear::forward_packed(kernels, &modules, &inputs[0]);
                let biases = self.biases(weights).into_iter();
                let biases = Vec::from_iter(biases.map(|id| Some(ops.weights.values(id?))));
                kernels.unpack(&packed, &parts(node, &modules, ropes), &biases, self.rotary(ropes))
            }
            Role::AppliedRope => return Ok(inputs),
            Role::UpAndGate { weights } => {
                let packed = Linear::forward_packed(kernels, &self.modules(weights), &inputs[0]);
                vec![packed, ops.mesh.device.scratch(0)]
            }
            Role::DownProj { activation, weight } => {
                let width = ops.weights.values(weight).cols();
                let activated = kernels.activate_packed(activation, &inputs[0], width);
                vec![ops.row_parallel(weight, &activated)?]
            }
        };
        Ok(outputs.into_iter().map(Arc::new).collect())
    }

    /// As [`OpContext::backward`]. `earlier` is the gradient so far of the node's first input, which a
    /// norm takes and adds to.
    pub(crate) fn backward(
        &self,
        mut saved: Vec<SharedBuffer>,
        mut grad_outputs: Vec<SharedBuffer>,
        earlier: &mut Option<SharedBuffer>,
        gradients: &mut UnitGradients,
    ) -> Result<Vec<SharedBuffer>> {
        let Self { ops, kernels, .. } = *self;
        let device = ops.mesh.device;
        let through = |weights, dy: &Buffer, x: &Buffer, gradients: &mut UnitGradients| {
            let mut dx = Linear::backward_packed(kernels, &self.modules(weights), dy, x, gradients);
            ops.mesh.tp_all_reduce(&mut dx).map(|()| vec![dx])
        };
        let grad_inputs = match self.role {
            Role::Add { .. } => {
                let grad = into_owned(device, grad_outputs.swap_remove(0));
                let grad = Arc::new(into_f32(device, grad));
                return Ok(vec![grad; 2]);
            }
            Role::Norm { weight, norm } => {
                let Some(earlier) = earlier.take() else {
                    return ops.backward(
                        &Op::Norm { weight, norm },
                        saved,
                        grad_outputs,
                        gradients,
                    );
                };
                let dy = into_owned(device, grad_outputs.swap_remove(0));
                if let Some(dbias) =
                    ops.weights.tensor(weight).bias.and_then(|id| gradients.get(id))
                {
                    device.add_rows(dbias, &dy);
                }
                let mut dx = into_owned(device, earlier);
                kernels.add_norm_gradients(
                    ops.norm(weight, norm),
                    &saved[0],
                    dy,
                    &mut dx,
                    gradients.get(weight),
                );
                vec![dx]
            }
            Role::Projection { node, weights, ropes } => {
                let dy = kernels.pack_gradients(
                    &Vec::from_iter(grad_outputs.iter().map(Arc::as_ref)),
                    &parts(node, &self.modules(weights), ropes),
                    gradients.get_each(&self.biases(weights)),
                    self.rotary(ropes),
                );
                drop(grad_outputs);
                through(weights, &dy, &saved[0], gradients)?
            }
            Role::AppliedRope => return Ok(grad_outputs),
            Role::UpAndGate { weights } => {
                through(weights, &grad_outputs[0], &saved[0], gradients)?
            }
            Role::DownProj { activation, weight } => {
                let module = ops.linear(weight);
                let dy = module.grad_output(&grad_outputs[0]);
                let mut packed = into_owned(device, saved.swap_remove(0));
                let width = ops.weights.values(weight).cols();
                // The kernel turns its input into that input's gradient, and this gradient into its value.
                let mut activated = module.input_gradient(&dy, None);
                kernels.activate_packed_backward(activation, &mut packed, width, &mut activated);
                module.add_parameter_gradients(&dy, &module.input(&activated), gradients);
                vec![packed, device.scratch(0)]
            }
        };
        Ok(grad_inputs.into_iter().map(Arc::new).collect())
    }

    fn modules(&self, weights: &[TensorId]) -> Vec<Linear<'a>> {
        weights.iter().map(|weight| self.ops.linear(*weight)).collect()
    }

    fn biases(&self, weights: &[TensorId]) -> Vec<Option<TensorId>> {
        weights.iter().map(|weight| self.ops.weights.tensor(*weight).bias).collect()
    }

    fn rotary(&self, ropes: &[Node]) -> Option<Rotary<'a>> {
        let Op::Rope { table } = ropes.first()?.op else { return None };
        Some(self.ops.rotary(table))
    }
}

/// The parts of the packed output of the `modules` of `node`.
fn parts(node: &Node, modules: &[Linear], ropes: &[Node]) -> Vec<PackedPart> {
    let part = |(module, value): (&Linear, _)| PackedPart {
        width: module.outputs(),
        is_rotated: ropes.iter().any(|rope| rope.inputs.contains(value)),
    };
    modules.iter().zip(&node.outputs).map(part).collect()
}
