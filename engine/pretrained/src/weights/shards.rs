//! Copies an exported model into shards of a bounded size, in either number format.

use std::fs;
use std::path::Path;

use rollgraph_error::{Error, Result};
use serde_json::{Map, Value, json};

use super::{INDEX, SINGLE, StoredType, WeightsReader, WeightsWriter};
use crate::source::read_text;

const BAND_VALUES: usize = 1 << 22;

/// Tensors' names, each with its shape.
type Shapes = Vec<(String, Vec<usize>)>;

/// Copies the model in `from`, whose weights are one file, into the existing folder `to`.
///
/// As in transformers, a tensor larger than `shard_bytes_max` has a shard to itself, and weights
/// that fit in one shard are one file with no index.
pub fn convert_model(
    from: &Path,
    to: &Path,
    stored: StoredType,
    shard_bytes_max: usize,
) -> Result<()> {
    copy_all_but_weights(from, to)?;
    let reader = WeightsReader::from_files(&from.display().to_string(), &[from.join(SINGLE)])?;
    let (shards, total_bytes) = cut(&reader, stored, shard_bytes_max);
    match (&shards[..], stored) {
        ([_], StoredType::F32) => return copy(&from.join(SINGLE), &to.join(SINGLE)),
        ([only], _) => write_shard(&reader, only, stored, &to.join(SINGLE))?,
        _ => {
            let mut files = Map::new();
            for (shard, number) in shards.iter().zip(1..) {
                let file = format!("model-{number:05}-of-{:05}.safetensors", shards.len());
                write_shard(&reader, shard, stored, &to.join(&file))?;
                files.extend(shard.iter().map(|(name, _)| (name.clone(), file.as_str().into())));
            }
            let index = json!({"metadata": {"total_size": total_bytes}, "weight_map": files});
            write_json(&to.join(INDEX), &index)?;
        }
    }
    if stored == StoredType::Bf16 {
        let path = to.join("config.json");
        let config: Map<String, Value> = serde_json::from_str(&read_text(&path)?)
            .map_err(|cause| Error::reading(&path, cause))?;
        let mut config = config.into();
        set_config_dtype(&mut config, stored);
        write_json(&path, &config)?;
    }
    Ok(())
}

/// Makes a model's `config`, and those of its parts if it is multimodal, say that it is `stored` so.
pub fn set_config_dtype(config: &mut Value, stored: StoredType) {
    let dtype = match stored {
        StoredType::F32 => "float32",
        StoredType::Bf16 => "bfloat16",
    };
    for key in ["dtype", "torch_dtype"] {
        config[key] = dtype.into();
        let parts = config.as_object_mut().into_iter().flatten();
        let parts = parts.filter(|(name, _)| name.ends_with("_config"));
        parts.filter_map(|(_, part)| part.get_mut(key)).for_each(|own| *own = dtype.into());
    }
}

/// The tensors of each shard, and the bytes of all.
fn cut(reader: &WeightsReader, stored: StoredType, bytes_max: usize) -> (Vec<Shapes>, usize) {
    let mut shards: Vec<Shapes> = Vec::new();
    let mut shard_bytes = 0;
    let mut total_bytes = 0;
    for (name, shape) in reader.names().filter_map(|name| Some((name, reader.shape(name)?))) {
        let bytes = shape.iter().product::<usize>() * stored.bytes();
        let tensor = (name.to_owned(), shape.to_vec());
        match shards.last_mut().filter(|_| shard_bytes + bytes <= bytes_max) {
            Some(shard) => shard.push(tensor),
            None => {
                shards.push(vec![tensor]);
                shard_bytes = 0;
            }
        }
        shard_bytes += bytes;
        total_bytes += bytes;
    }
    (shards, total_bytes)
}

fn write_shard(
    reader: &WeightsReader,
    tensors: &Shapes,
    stored: StoredType,
    path: &Path,
) -> Result<()> {
    let mut writer = WeightsWriter::create_as(path, tensors, stored)?;
    for (name, shape) in tensors {
        let (&cols, leading) = shape.split_last().unwrap_or((&1, &[]));
        let rows: usize = leading.iter().product();
        let band = (BAND_VALUES / cols.max(1)).max(1);
        for first in (0..rows).step_by(band) {
            let band = first..rows.min(first + band);
            let mut values = vec![0.0; band.len() * cols];
            reader.read(name, band, 0..cols, &mut values)?;
            writer.write(&values)?;
        }
    }
    writer.finish()
}

fn copy_all_but_weights(from: &Path, to: &Path) -> Result<()> {
    for entry in fs::read_dir(from).map_err(|cause| Error::reading(from, cause))? {
        let name = entry.map_err(|cause| Error::reading(from, cause))?.file_name();
        let (from, to) = (from.join(&name), to.join(&name));
        if from.is_dir() {
            fs::create_dir(&to).map_err(|cause| Error::writing(&to, cause))?;
            copy_all_but_weights(&from, &to)?;
        } else if name != SINGLE {
            copy(&from, &to)?;
        }
    }
    Ok(())
}

fn copy(from: &Path, to: &Path) -> Result<()> {
    fs::copy(from, to).map(drop).map_err(|cause| Error::writing(to, cause))
}

fn write_json(path: &Path, value: &Value) -> Result<()> {
    fs::write(path, format!("{value:#}\n")).map_err(|cause| Error::writing(path, cause))
}
