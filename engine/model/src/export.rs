//! Weights as Hugging Face folders: the whole model, or its adapters as PEFT keeps them. The first
//! rank writes, and holds a few rows of a tensor at a time.

use std::fs;
use std::ops::Range;
use std::path::Path;

use rollgraph_error::{Error, Result};
use rollgraph_pretrained::{
    Pretrained, StoredType, WeightsWriter, as_classifier, set_config_dtype,
};
use rollgraph_shape::{Adapter, Architecture, Head, Region, Sharding, Stored, TensorKind};
use serde_json::{Value, json};

use crate::adapters::merge;
use crate::expert_files::StoredExperts;
use crate::mesh::Mesh;
use crate::pretrained::transpose;
use crate::weights::Weights;

const BAND_VALUES: usize = 1 << 22;

/// Writes the model as a Hugging Face folder, in f32, with the config and tokenizer of `original`
/// and with any adapters merged in. The tensors of `original` that are not run, such as a vision
/// tower's, are copied as they are. Every rank of the mesh calls this.
pub fn export(mesh: &Mesh, weights: &Weights, original: &Pretrained, folder: &Path) -> Result<()> {
    if mesh.all.rank() == 0 {
        write_json(folder, "config.json", &config(&weights.architecture, original))?;
        original.copy_tokenizer_files(folder)?;
    }
    let stored = Vec::from_iter(weights.architecture.stored());
    let path = folder.join("model.safetensors");
    write_tensors(mesh, weights, "", &stored, |shapes| original.export_writer(&path, shapes))
}

/// Writes the model's adapters, and a scalar head, as a folder that PEFT loads onto `original`.
/// Every rank of the mesh calls this.
pub fn export_adapters(
    mesh: &Mesh,
    weights: &Weights,
    original: &Pretrained,
    folder: &Path,
) -> Result<()> {
    let architecture = &weights.architecture;
    let lora = architecture
        .lora()
        .ok_or_else(|| Error::run("cannot export adapters: the model has no LoRA adapters"))?;
    let has_scalars = architecture.has_scalars();
    if mesh.all.rank() == 0 {
        let is_conv_1d = |stored: &Stored| stored.transposed && stored.shape.len() == 2;
        let is_whole = lora.alpha.fract() == 0.0;
        let mut config = json!({
            "peft_type": "LORA",
            "task_type": if has_scalars { "SEQ_CLS" } else { "CAUSAL_LM" },
            "base_model_name_or_path": original.name(),
            "r": lora.rank,
            "lora_alpha": if is_whole { json!(lora.alpha as u64) } else { json!(lora.alpha) },
            "lora_dropout": 0.0,
            "bias": "none",
            "target_modules": architecture.target_modules(),
            "modules_to_save": has_scalars.then_some(["score"]),
            "fan_in_fan_out": architecture.stored().iter().any(is_conv_1d),
            "inference_mode": true,
        });
        let parameters = architecture.target_parameters();
        if !parameters.is_empty() {
            config["target_parameters"] = json!(parameters);
        }
        write_json(folder, "adapter_config.json", &config)?;
        original.copy_tokenizer_files(folder)?;
    }
    let is_head = |own: &&Stored| architecture.tensors()[own.tensors[0]].kind == TensorKind::Head;
    let head = architecture.stored().iter().filter(|own| has_scalars && is_head(own));
    let stored = Vec::from_iter(architecture.stored_adapters().iter().chain(head));
    let path = folder.join("adapter_model.safetensors");
    write_tensors(mesh, weights, "base_model.model.", &stored, |shapes| {
        WeightsWriter::create(&path, shapes)
    })
}

fn write_tensors(
    mesh: &Mesh,
    weights: &Weights,
    prefix: &str,
    stored: &[&Stored],
    create: impl FnOnce(&[(String, Vec<usize>)]) -> Result<WeightsWriter>,
) -> Result<()> {
    let exported = stored.iter().flat_map(|own| own.exported());
    let shapes = exported.map(|(name, shape)| (format!("{prefix}{name}"), shape));
    let create = || create(&Vec::from_iter(shapes));
    let mut writer = (mesh.all.rank() == 0).then(create).transpose()?;
    let mut write = |values: &[f32]| writer.as_mut().map_or(Ok(()), |to| to.write(values));
    let tensors = weights.architecture.tensors();
    for stored in stored {
        if let Some(experts) = StoredExperts::of(&weights.architecture, stored) {
            let collect = |index, rows| {
                let values = collect_merged(mesh, weights, index, rows)?;
                mesh.all.max(0.0).map(|_| values)
            };
            experts.write(collect, &mut write)?;
            continue;
        }
        let mut whole = Vec::new();
        let cols = tensors[stored.tensors[0]].cols;
        let band = (BAND_VALUES / cols).max(1);
        for index in stored.tensors.iter().copied() {
            for first in (0..tensors[index].rows).step_by(band) {
                let rows = first..tensors[index].rows.min(first + band);
                let values = collect_merged(mesh, weights, index, rows)?;
                match stored.transposed {
                    true => whole.extend(values),
                    false => write(&values)?,
                }
                // Holds the senders back, or the whole model would pile up in the writer's mailbox.
                mesh.all.max(0.0)?;
            }
        }
        let mut flipped = vec![0.0; whole.len()];
        transpose(&whole, cols, &mut flipped);
        write(&flipped)?;
    }
    writer.map_or(Ok(()), WeightsWriter::finish)
}

/// Gathers whole `rows` of a tensor on the first rank, with the tensor's adapter merged in. The rows of
/// an adapted tensor of experts are those of one expert.
fn collect_merged(
    mesh: &Mesh,
    weights: &Weights,
    index: usize,
    rows: Range<usize>,
) -> Result<Vec<f32>> {
    let architecture = &weights.architecture;
    let mut values = collect(mesh, weights, index, rows.clone())?;
    let adapter = architecture.tensors()[index].adapter;
    if let Some((lora, Adapter { a, b })) = architecture.lora().zip(adapter) {
        let tensor = &architecture.tensors()[index];
        let expert = match tensor.sharding {
            Sharding::Experts(experts) => rows.start / (tensor.rows / experts),
            _ => 0,
        };
        let a = collect(mesh, weights, a, expert * lora.rank..(expert + 1) * lora.rank)?;
        merge(lora, &a, &collect(mesh, weights, b, rows)?, &mut values)?;
    }
    Ok(values)
}

/// Gathers whole `rows` of a tensor on the first rank. The other ranks get nothing.
fn collect(mesh: &Mesh, weights: &Weights, index: usize, rows: Range<usize>) -> Result<Vec<f32>> {
    let architecture = &weights.architecture;
    let layout = mesh.layout;
    let tensor = &architecture.tensors()[index];
    let wanted = Region { rows, cols: 0..tensor.cols };
    let sent_by = |from: usize| {
        let rank = layout.rank(from);
        let sends = architecture.is_first_holder(tensor, layout, rank)
            && (layout.zero > 0 || layout.is_first_replica(tensor, rank.dp));
        // Only the rank that updates a part has its master weights.
        let region = architecture.region(tensor, layout, rank).filter(|_| sends)?;
        layout.zero_share(1, tensor, &region, rank.dp).intersect(&wanted)
    };
    if let (Some(region), Some(shard)) = (sent_by(mesh.all.rank()), weights.shard(index)) {
        mesh.all.send(0, &mesh.device.read(shard.precise().view(region).values())?)?;
    }
    if mesh.all.rank() != 0 {
        return Ok(Vec::new());
    }
    let mut values = vec![0.0; wanted.len()];
    for from in 0..layout.ranks() {
        let Some(Region { rows, cols }) = sent_by(from).map(|sent| sent.within(&wanted)) else {
            continue;
        };
        let received = mesh.all.receive(from, rows.len() * cols.len())?;
        for (row, received) in rows.zip(received.chunks_exact(cols.len())) {
            values[row * tensor.cols..][cols.clone()].copy_from_slice(received);
        }
    }
    Ok(values)
}

fn write_json(folder: &Path, name: &str, value: &Value) -> Result<()> {
    fs::create_dir_all(folder).map_err(|error| Error::writing(folder, error))?;
    let path = folder.join(name);
    fs::write(&path, format!("{value:#}\n")).map_err(|error| Error::writing(&path, error))
}

fn config(architecture: &Architecture, original: &Pretrained) -> Value {
    let mut config = original.config().clone();
    set_config_dtype(&mut config, StoredType::F32);
    if let Head::Scalars { fresh: true, outputs } = architecture.head {
        as_classifier(&mut config, outputs);
        config["problem_type"] = "regression".into();
    }
    config
}
