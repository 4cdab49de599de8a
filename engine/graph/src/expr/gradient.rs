//! Reverse-mode differentiation of an expression.

use rollgraph_error::{Error, Result};

use super::eval::{Operands, gather, last_tokens, look_up, picked_samples, scatter};
use super::func::Func;
use super::order::quantile_derivatives;
use super::reduce::{sum, whiten_gradient};
use super::{Expr, ExprOp, pointwise};
use crate::rows::{Rows, Values};

impl Expr {
    /// The gradient of `Σ grad_output[i] · self[i]` with respect to each name in `wrt`, at that
    /// name's own level.
    ///
    /// A zero in `grad_output` contributes exactly zero, even where the value or its derivative is
    /// not finite. As in PyTorch, ties in a minimum or maximum split the gradient evenly, and
    /// `clip` passes it at its bounds. `env` must give every name in `wrt`, even one that is not
    /// read.
    #[doc(hidden)]
    pub fn gradient<'a>(
        &self,
        rows: &Rows,
        env: &dyn Fn(&str) -> Option<&'a Values>,
        wrt: &[&str],
        grad_output: &[f64],
    ) -> Result<Vec<Vec<f64>>> {
        let tape = self.forward(rows, env)?;
        let len = tape[tape.len() - 1].data.len();
        if grad_output.len() != len {
            return Err(Error::run(format!(
                "`{self}` has {len} values but {} output gradients",
                grad_output.len()
            )));
        }
        let zeros = |name: &&str| Ok(vec![0.0; look_up(name, rows, env)?.data.len()]);
        let mut gradients = wrt.iter().map(zeros).collect::<Result<Vec<_>>>()?;

        let steps: Vec<(&ExprOp, Vec<usize>)> = self.walk().collect();
        let mut is_wanted: Vec<bool> = vec![];
        for (op, args) in &steps {
            let is_named = matches!(op, ExprOp::Name(name) if wrt.contains(&name.as_str()));
            is_wanted.push(is_named || args.iter().any(|&arg| is_wanted[arg]));
        }

        // An expression is a tree, so each op's output gradient comes from its one parent.
        let mut pending = vec![(steps.len() - 1, grad_output.to_vec())];
        while let Some((position, grad_output)) = pending.pop() {
            match &steps[position] {
                (ExprOp::Name(name), _) => {
                    for (gradient, _) in gradients.iter_mut().zip(wrt).filter(|(_, n)| *n == name) {
                        gradient.iter_mut().zip(&grad_output).for_each(|(total, x)| *total += x);
                    }
                }
                (ExprOp::Call(func), args) => {
                    let values: Vec<&Values> = args.iter().map(|&arg| &*tape[arg]).collect();
                    let call = Call { func: *func, args: &values, result: &tape[position].data };
                    for (which, &arg) in args.iter().enumerate().filter(|(_, a)| is_wanted[**a]) {
                        pending.push((arg, call.backward(which, &grad_output, rows)?));
                    }
                }
                (ExprOp::Number(_) | ExprOp::BadCall(..), _) => {}
            }
        }
        Ok(gradients)
    }
}

/// One call, as the forward pass left it.
struct Call<'a> {
    func: Func,
    args: &'a [&'a Values],
    result: &'a [f64],
}

impl Call<'_> {
    /// Turns the gradient of the result into the gradient of argument `which`.
    fn backward(&self, which: usize, grad_output: &[f64], rows: &Rows) -> Result<Vec<f64>> {
        let operands = Operands::new(self.func, self.args, rows)?;
        let xs = operands.first();
        let ys = self.result;
        let gradient: Vec<f64> = match self.func {
            Func::Pointwise(func) => {
                let derivatives = pointwise::derivatives(func, operands.three(), ys, which);
                derivatives
                    .into_iter()
                    .zip(grad_output)
                    .map(|(own, grad)| chain(*grad, own))
                    .collect()
            }
            Func::Reduce(reducer, level) => {
                let spans = rows.spans(level, operands.input)?.into_iter().enumerate();
                let derivatives = spans.map(|(i, span)| (i, reducer.derivatives(&xs[span], ys[i])));
                derivatives
                    .flat_map(|(i, s)| s.into_iter().map(move |s| chain(grad_output[i], s)))
                    .collect()
            }
            Func::Quantile(level) if which == 0 => {
                let spans = rows.spans(level, operands.input)?.into_iter().enumerate();
                let q = self.args[1].data[0];
                let derivatives = spans.map(|(i, span)| (i, quantile_derivatives(&xs[span], q)));
                derivatives
                    .flat_map(|(i, s)| s.into_iter().map(move |s| chain(grad_output[i], s)))
                    .collect()
            }
            Func::Along(along, level) => {
                let spans = rows.spans(level, operands.input)?.into_iter();
                spans
                    .flat_map(|span| along.gradient(&xs[span.clone()], &grad_output[span]))
                    .collect()
            }
            Func::Nth if which == 0 => {
                scatter(grad_output, &picked_samples(self.args[1], rows)?, xs.len())
            }
            Func::Nth | Func::Quantile(_) => vec![0.0; xs.len()],
            Func::AtEnd => gather(grad_output, &last_tokens(rows)?, 0.0),
            Func::Whiten => whiten_gradient(xs, ys, grad_output),
        };
        let level = self.args[which].level;
        if level == operands.input {
            return Ok(gradient);
        }
        let repeats = rows.spans(level, operands.input)?;
        Ok(repeats.into_iter().map(|span| sum(gradient[span].iter().copied())).collect())
    }
}

/// The chain rule, except that zero wins over NaN and infinity: what is masked out has no effect.
fn chain(grad_output: f64, derivative: f64) -> f64 {
    if grad_output == 0.0 || derivative == 0.0 { 0.0 } else { grad_output * derivative }
}
