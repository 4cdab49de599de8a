//! Writes a safetensors file without holding its tensors.

use std::fs::{self, File};
use std::io::{self, BufWriter, Write};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use half::bf16;
use rollgraph_error::{Error, Result};
use safetensors::Dtype;
use serde_json::json;

use super::CarriedTensors;

const CHUNK_VALUES: usize = 1 << 16;

/// How a weights file stores each value.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum StoredType {
    /// IEEE single precision.
    F32,
    /// bfloat16, rounded to the nearest with ties to even.
    Bf16,
}

impl StoredType {
    pub(crate) fn bytes(self) -> usize {
        match self {
            Self::F32 => 4,
            Self::Bf16 => 2,
        }
    }
}

/// Streams tensors into a safetensors file.
///
/// The file takes its name only in [`finish`](Self::finish), so a failed write leaves nothing
/// behind and an older file at that path stays whole.
#[derive(Debug)]
pub struct WeightsWriter {
    path: PathBuf,
    partial: PathBuf,
    file: BufWriter<File>,
    values_left: usize,
    stored: StoredType,
    /// The tensors that follow those that are given.
    carried: Option<Arc<CarriedTensors>>,
}

impl WeightsWriter {
    /// Starts an f32 file of these named shapes, whose values are to follow in the same order.
    pub fn create(path: &Path, tensors: &[(String, Vec<usize>)]) -> Result<Self> {
        Self::create_as(path, tensors, StoredType::F32)
    }

    pub(crate) fn create_as(
        path: &Path,
        tensors: &[(String, Vec<usize>)],
        stored: StoredType,
    ) -> Result<Self> {
        Self::create_carrying(path, tensors, stored, None)
    }

    pub(crate) fn create_carrying(
        path: &Path,
        tensors: &[(String, Vec<usize>)],
        stored: StoredType,
        carried: Option<Arc<CarriedTensors>>,
    ) -> Result<Self> {
        let dtype = match stored {
            StoredType::F32 => Dtype::F32,
            StoredType::Bf16 => Dtype::BF16,
        };
        let mut header = json!({ "__metadata__": { "format": "pt" } });
        let given = tensors.iter().map(|(name, shape)| (name.as_str(), dtype, &shape[..]));
        let mut start = 0;
        for (name, dtype, shape) in given.chain(carried.iter().flat_map(|own| own.entries())) {
            if header.get(name).is_some() {
                return Err(Error::run(format!("tensor `{name}` is listed twice")));
            }
            let end = start + shape.iter().product::<usize>() * dtype.bitsize() / 8;
            header[name] = json!({ "dtype": dtype, "shape": shape, "data_offsets": [start, end] });
            start = end;
        }
        let mut header = header.to_string().into_bytes();
        // Readers that map the file need the data aligned.
        header.resize(header.len().next_multiple_of(8), b' ');

        let partial = path.with_added_extension("partial");
        let file = File::create(&partial).map_err(|cause| Error::writing(path, cause))?;
        let file = BufWriter::new(file);
        let values_left = tensors.iter().map(|(_, shape)| shape.iter().product::<usize>()).sum();
        let path = path.to_owned();
        let mut writer = Self { path, partial, file, values_left, stored, carried };
        writer.put(&(header.len() as u64).to_le_bytes())?;
        writer.put(&header)?;
        Ok(writer)
    }

    /// Appends the next values, row-major. A tensor may come in several pieces.
    pub fn write(&mut self, values: &[f32]) -> Result<()> {
        self.values_left = self.values_left.checked_sub(values.len()).ok_or_else(|| {
            Error::run(format!("{} was given more values than it lists", self.path.display()))
        })?;
        for chunk in values.chunks(CHUNK_VALUES) {
            let values = chunk.iter().copied();
            let bytes = match self.stored {
                StoredType::F32 => Vec::from_iter(values.map(f32::to_le_bytes)).into_flattened(),
                StoredType::Bf16 => {
                    Vec::from_iter(values.map(|x| bf16::from_f32(x).to_le_bytes())).into_flattened()
                }
            };
            self.put(&bytes)?;
        }
        Ok(())
    }

    /// Checks that every value came, and syncs the file to disk under its name.
    pub fn finish(mut self) -> Result<()> {
        if self.values_left != 0 {
            let path = self.path.display();
            let left = self.values_left;
            return Err(Error::run(format!("{path} is short of {left} values")));
        }
        if let Some(carried) = self.carried.take() {
            carried.write(|bytes| self.put(bytes))?;
        }
        self.commit().map_err(|cause| Error::writing(&self.path, cause))
    }

    fn put(&mut self, bytes: &[u8]) -> Result<()> {
        self.file.write_all(bytes).map_err(|cause| Error::writing(&self.path, cause))
    }

    fn commit(&mut self) -> io::Result<()> {
        self.file.flush()?;
        self.file.get_ref().sync_all()?;
        fs::rename(&self.partial, &self.path)?;
        // This makes the new name last, on the file systems that can sync a folder.
        let _ = File::open(self.path.with_file_name(".")).and_then(|folder| folder.sync_all());
        Ok(())
    }
}

impl Drop for WeightsWriter {
    fn drop(&mut self) {
        let _ = fs::remove_file(&self.partial);
    }
}
