//! PEFT's adapters of the experts' stacked parameters (`target_parameters`), applied as they are read.

use std::ops::Range;

use rollgraph_error::{Error, Result};
use serde_json::Value;

use super::{LoraDelta, scale, unsupported};
use crate::weights::{StoredTensor, WeightsReader};

/// A tensor that holds part of a parameter: its name, whether it is transposed, and the rows before it.
type Holder = (String, bool, usize);

const GATE_UP: &str = "gate_up_proj";
const DOWN: &str = "down_proj";

/// Where a tensor's rows lie among the experts' matrices that an adapter is for.
#[derive(Clone, Copy, Debug)]
pub(super) struct ExpertRows {
    /// The adapter's number of experts.
    pub(super) experts: usize,
    /// The rows of one expert's matrix, as the tensor holds it.
    height: usize,
    /// The number of all experts' rows before the tensor's first.
    first: usize,
}

impl ExpertRows {
    /// Cuts the tensor's `rows` into each expert's number and the rows of its own matrix.
    pub(super) fn split(self, rows: Range<usize>) -> impl Iterator<Item = (usize, Range<usize>)> {
        let rows = self.first + rows.start..self.first + rows.end;
        rollgraph_shape::experts_in(rows, self.height)
    }
}

/// Whether PEFT's `module` wraps a layer's experts.
pub(super) fn wraps_experts(module: &str) -> bool {
    module.trim_end_matches(".base_layer").ends_with(".experts")
}

/// Refuses `target_parameters` other than the experts' projections.
pub(super) fn check_target_parameters(config: &Value) -> Result<()> {
    let is_known = |name: &Value| {
        let last = name.as_str().and_then(|name| name.rsplit('.').next());
        last.is_some_and(|last| [GATE_UP, DOWN].contains(&last))
    };
    match &config["target_parameters"] {
        Value::Null => Ok(()),
        Value::Array(names) if names.iter().all(is_known) => Ok(()),
        other => Err(unsupported(format!("`target_parameters` = {other} in adapter_config.json"))),
    }
}

impl WeightsReader {
    /// Applies the LoRA matrices of the wrapper `module` of a layer's experts.
    pub(super) fn adapt_experts(
        &mut self,
        config: &Value,
        module: &str,
        [a, b]: [&StoredTensor; 2],
    ) -> Result<()> {
        let misfit = || {
            Error::input(format!("the adapter of `{module}` fits no experts of the base model"))
                .hint("check `base_model_name_or_path` in adapter_config.json")
        };
        let experts_module = module.trim_end_matches(".base_layer");
        // With both parameters adapted, the wrapper of the down projection is around the other.
        let down = format!("{experts_module}.{DOWN}");
        let mut targets = config["target_parameters"].as_array().into_iter().flatten();
        let has_down = targets.any(|name| name.as_str().is_some_and(|name| down.ends_with(name)));
        let parameter = if has_down && module == experts_module { DOWN } else { GATE_UP };
        let (&[ranks, inputs], &[outputs, same]) = (&a.shape[..], &b.shape[..]) else {
            return Err(misfit());
        };
        let (experts, holders) =
            self.holders(experts_module, parameter, [outputs, inputs]).ok_or_else(misfit)?;
        if ranks != same || ranks == 0 || !ranks.is_multiple_of(experts) {
            return Err(misfit());
        }
        let scale = scale(config, &format!("{experts_module}.{parameter}"), ranks / experts)?;
        for (name, is_transposed, first) in holders {
            let height = if is_transposed { inputs } else { outputs };
            let experts = Some(ExpertRows { experts, height, first });
            let delta = LoraDelta { a: a.clone(), b: b.clone(), scale, is_transposed, experts };
            self.tensors.get_mut(&name).ok_or_else(misfit)?.deltas.push(delta);
        }
        Ok(())
    }

    /// The number of experts that have `parameter` of this size, and the tensors that hold it: each
    /// with whether it is transposed, and with the rows before it.
    fn holders(
        &self,
        module: &str,
        parameter: &str,
        [outputs, inputs]: [usize; 2],
    ) -> Option<(usize, Vec<Holder>)> {
        let (parts, granite_name): (&[&str], _) = match parameter {
            GATE_UP => (&["gate_proj", "up_proj"], "input_linear.weight"),
            _ => (&[DOWN], "output_linear.weight"),
        };
        let fused = format!("{module}.{parameter}");
        let granite = format!("{}{granite_name}", module.strip_suffix("experts")?);
        if let Some(name) = self.own_name(&fused).or_else(|| self.own_name(&granite)) {
            // Only gpt-oss transposes its experts, whose matrices may be square, and only it has biases.
            let is_transposed = self.own_name(&format!("{fused}_bias")).is_some();
            let (&experts, matrix) = self.shape(&name)?.split_first()?;
            let due = if is_transposed { [inputs, outputs] } else { [outputs, inputs] };
            return (matrix == due && experts > 0)
                .then(|| (experts, vec![(name, is_transposed, 0)]));
        }
        let rows = outputs / parts.len();
        let names = (0..).flat_map(|expert| parts.iter().map(move |part| (expert, part)));
        let names = names
            .map_while(|(expert, part)| self.own_name(&format!("{module}.{expert}.{part}.weight")));
        let holders = Vec::from_iter(names.enumerate().map(|(at, name)| (name, false, at * rows)));
        let experts = holders.len() / parts.len();
        let fits = holders.iter().all(|(name, ..)| self.shape(name) == Some(&[rows, inputs]));
        let is_whole = experts * outputs == holders.len() * rows;
        (fits && is_whole && experts > 0).then_some((experts, holders))
    }
}
