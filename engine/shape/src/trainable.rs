//! Which of a model's tensors an update may change.

use rollgraph_error::{Error, Result};

use crate::architecture::Architecture;
use crate::tensors::{Adapter, Tensor, TensorKind, Unit};

const FORMS: &str =
    "write `all`, `head`, `last:N` or names from the checkpoint, with `*` for any text";

impl Architecture {
    /// For each tensor, whether `spec`, a list with commas between, leaves it frozen. A weight that has
    /// an adapter stands for that.
    pub fn frozen_by(&self, spec: &str) -> Result<Vec<bool>> {
        let mut frozen = vec![true; self.tensors().len()];
        for entry in spec.split(',').map(str::trim) {
            let last = entry.strip_prefix("last:").and_then(|count| count.trim().parse().ok());
            let first_layer = last.map(|count| self.layers().saturating_sub(count));
            let is_meant = |name: &str, tensor: &Tensor| match (entry, first_layer, tensor.unit) {
                ("all", ..) | (_, Some(_), Unit::Output) => true,
                ("head", ..) => tensor.kind == TensorKind::Head || self.is_tied(tensor),
                (_, Some(first), Unit::Layer(layer)) => layer >= first,
                _ => matches(entry, name),
            };
            let mut found = false;
            for stored in self.stored() {
                for index in &stored.tensors {
                    if stored.names().any(|name| is_meant(name, &self.tensors()[*index])) {
                        let adapter = self.tensors[*index].adapter;
                        for index in adapter.map_or([*index; 2], |Adapter { a, b }| [a, b]) {
                            frozen[index] = self.tensors()[index].frozen;
                        }
                        found = true;
                    }
                }
            }
            if !found {
                let example = &self.stored()[self.stored().len() / 2].name;
                return Err(Error::input(format!("`{entry}` in `trainable` names no tensor"))
                    .hint(format!("{FORMS}; one name is `{example}`")));
            }
        }
        if frozen.iter().all(|frozen| *frozen) {
            return Err(Error::input(format!(
                "`{spec}` in `trainable` names no weight with an adapter"
            ))
            .hint(
                "adapters are on the layers' linear modules that `lora_targets` names; name some, \
                 or set `lora_rank` to 0",
            ));
        }
        Ok(frozen)
    }
}

fn matches(pattern: &str, name: &str) -> bool {
    let Some((start, rest)) = pattern.split_once('*') else { return pattern == name };
    let (middle, end) = rest.rsplit_once('*').unwrap_or(("", rest));
    let inner = name.strip_prefix(start).and_then(|name| name.strip_suffix(end));
    let is_in_order = |inner: &str| {
        middle.split('*').try_fold(inner, |rest, part| Some(rest.split_once(part)?.1)).is_some()
    };
    inner.is_some_and(is_in_order)
}
