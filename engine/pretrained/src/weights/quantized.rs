//! Checkpoints that were published in FP8 or MXFP4. Their tensors are dequantised as they are read,
//! under the names and shapes that the plain model has.

use std::ops::Range;
use std::sync::LazyLock;

use rollgraph_error::{Error, Result};
use safetensors::Dtype;
use serde_json::Value;

use super::{AdaptedTensor, StoredTensor, WeightsReader};

const KEY: &str = "quantization_config";
/// What follows an FP8 tensor's name in the name of its scales. Both multiply.
const FP8_SCALES: [&str; 2] = ["_scale_inv", "_scale"];
/// The endings of the scales of activations and of the KV cache, which are not quantised here.
const ACTIVATION_SCALES: [&str; 5] =
    [".input_scale", "activation_scale", ".k_scale", ".v_scale", ".kv_scale"];
/// The number of values that share a scale in MXFP4.
const MX_BLOCK: usize = 32;
/// The magnitudes of FP4 (E2M1), by the low three bits of a code. The fourth is the sign.
const E2M1: [f32; 8] = [0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0];

/// The format that a `quantization_config` names.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Quantization {
    /// `block` is the rows and columns that share a scale, if the config states them.
    Fp8 {
        block: Option<[usize; 2]>,
    },
    Mxfp4,
}

/// How the stored codes of a tensor become its values.
#[derive(Clone, Debug, PartialEq)]
pub(super) enum Scales {
    /// A grid of scales for each matrix, with one for each `block` of rows and columns.
    Fp8 { scales: StoredTensor, block: [usize; 2] },
    /// A power of two for each 32 inputs. Codes and scales lie by output, and the tensor by input.
    Mxfp4 { scales: StoredTensor },
}

impl Quantization {
    /// Takes the `quantization_config` out of `config`, which then describes the dequantised model.
    pub(crate) fn take_from(config: &mut Value) -> Result<Option<Self>> {
        let mut found = None;
        for place in ["/text_config", ""] {
            let Some(section) = config.pointer_mut(place).and_then(Value::as_object_mut) else {
                continue;
            };
            let is_set = |own: &&Value| own.as_object().is_some_and(|keys| !keys.is_empty());
            if let Some(own) = section.get(KEY).filter(is_set) {
                found = Some(Self::parse(own)?);
                section.shift_remove(KEY);
            }
        }
        Ok(found)
    }

    fn parse(config: &Value) -> Result<Self> {
        match config["quant_method"].as_str() {
            Some("mxfp4") => Ok(Self::Mxfp4),
            Some("fp8" | "fbgemm_fp8") if config["expert_dtype"] == "fp4" => {
                Err(unsupported(config, "expert_dtype"))
            }
            Some("fp8" | "fbgemm_fp8") => {
                Ok(Self::Fp8 { block: block_size(config, "weight_block_size")? })
            }
            Some("compressed-tensors") => Self::parse_compressed(config),
            _ => Err(unsupported(config, "quant_method")),
        }
    }

    fn parse_compressed(config: &Value) -> Result<Self> {
        if !matches!(config["format"].as_str(), Some("float-quantized" | "naive-quantized")) {
            return Err(unsupported(config, "format"));
        }
        let has_keys = |key: &str| config[key].as_object().is_some_and(|keys| !keys.is_empty());
        if has_keys("transform_config") {
            return Err(unsupported(config, "transform_config"));
        }
        if has_keys("sparsity_config") && config["sparsity_config"]["format"] != "dense" {
            return Err(unsupported(config, "sparsity_config"));
        }
        let mut block = None;
        let groups = config["config_groups"].as_object().into_iter().flat_map(|all| all.values());
        for weights in groups.map(|group| &group["weights"]).filter(|own| !own.is_null()) {
            let refused = [
                ("type", weights["type"] != "float"),
                ("num_bits", weights["num_bits"] != 8),
                ("symmetric", weights["symmetric"] == false),
                ("actorder", weights["actorder"] == "group"),
            ];
            if let Some((key, _)) = refused.iter().find(|(_, is_refused)| *is_refused) {
                return Err(unsupported(weights, key));
            }
            block = block.or(block_size(weights, "block_structure")?);
        }
        Ok(Self::Fp8 { block })
    }

    /// The format's usual name.
    pub(crate) fn name(self) -> &'static str {
        match self {
            Self::Fp8 { .. } => "FP8",
            Self::Mxfp4 => "MXFP4",
        }
    }
}

fn block_size(config: &Value, key: &str) -> Result<Option<[usize; 2]>> {
    let block: Option<[usize; 2]> =
        serde_json::from_value(config[key].clone()).map_err(|_| unsupported(config, key))?;
    match block.is_some_and(|block| block.contains(&0)) {
        true => Err(unsupported(config, key)),
        false => Ok(block),
    }
}

fn unsupported(config: &Value, key: &str) -> Error {
    Error::input(format!(
        "`{key}` = {} in the `{KEY}` of config.json is not supported",
        config[key]
    ))
    .hint(
        "checkpoints in FP8 and MXFP4 are read; otherwise name the model that this one was \
             made from, and quantise it as it loads with `--set quantize=nf4`",
    )
}

impl WeightsReader {
    /// Joins each quantised tensor with its scales, which are then no tensors of their own.
    pub(crate) fn dequantize(&mut self, quantization: Quantization) -> Result<()> {
        for name in Vec::from_iter(self.tensors.keys().cloned()) {
            match quantization {
                Quantization::Fp8 { block } => self.join_fp8(&name, block)?,
                Quantization::Mxfp4 => self.join_mxfp4(&name)?,
            }
        }
        self.tensors.retain(|name, _| !ACTIVATION_SCALES.iter().any(|end| name.ends_with(end)));
        Ok(())
    }

    fn join_fp8(&mut self, name: &str, block: Option<[usize; 2]>) -> Result<()> {
        let codes = self.tensors.get(name).map(|tensor| tensor.stored.clone());
        let Some(codes) = codes.filter(|codes| fp8_values(codes.dtype).is_some()) else {
            return Ok(());
        };
        let scales = FP8_SCALES.iter().find_map(|end| self.tensors.remove(&format!("{name}{end}")));
        let scales = scales.ok_or_else(|| self.damaged(name, "has no scales".into()))?.stored;
        let Some((grid, block)) = fp8_grid(&codes.shape, &scales.shape, block) else {
            return Err(self.misfit(name, &codes, &scales));
        };
        let scales = Scales::Fp8 { scales: StoredTensor { shape: grid, ..scales }, block };
        self.insert(name, StoredTensor { scales: Some(Box::new(scales)), ..codes });
        Ok(())
    }

    fn join_mxfp4(&mut self, name: &str) -> Result<()> {
        let Some(plain) = name.strip_suffix("_blocks") else { return Ok(()) };
        let Some(AdaptedTensor { stored: codes, .. }) = self.tensors.remove(name) else {
            return Ok(());
        };
        let scales = self.tensors.remove(&format!("{plain}_scales"));
        let scales = scales.ok_or_else(|| self.damaged(name, "has no scales".into()))?.stored;
        let are_bytes = [&codes, &scales].iter().all(|own| own.dtype.bitsize() == 8);
        let shape = match scales.shape[..] {
            [experts, outputs, blocks]
                if are_bytes && codes.shape == [experts, outputs, blocks, MX_BLOCK / 2] =>
            {
                vec![experts, blocks.saturating_mul(MX_BLOCK), outputs]
            }
            _ => return Err(self.misfit(name, &codes, &scales)),
        };
        let scales = Some(Box::new(Scales::Mxfp4 { scales }));
        self.insert(plain, StoredTensor { shape, scales, ..codes });
        Ok(())
    }

    fn insert(&mut self, name: &str, stored: StoredTensor) {
        self.tensors.insert(name.into(), AdaptedTensor { stored, deltas: Vec::new() });
    }

    fn misfit(&self, name: &str, codes: &StoredTensor, scales: &StoredTensor) -> Error {
        let [codes, scales] = [codes, scales].map(|own| format!("{} {:?}", own.dtype, own.shape));
        self.damaged(name, format!("is {codes}, which its scales of {scales} do not fit"))
    }

    fn damaged(&self, name: &str, problem: String) -> Error {
        Error::input(format!("the quantised tensor `{name}` of `{}` {problem}", self.model))
            .hint(format!("check that the `{KEY}` of config.json is that of these weights"))
    }

    /// Reads a rectangle that lies within the tensor `codes`, and is not empty.
    pub(super) fn read_quantized(
        &self,
        name: &str,
        codes: &StoredTensor,
        scales: &Scales,
        rows: Range<usize>,
        cols: Range<usize>,
        out: &mut [f32],
    ) -> Result<()> {
        let height = codes.shape[codes.shape.len() - 2];
        // Rows go in runs that lie in one matrix and have the same scales.
        let run = match scales {
            Scales::Fp8 { block, .. } => block[0],
            Scales::Mxfp4 { .. } => height,
        };
        let mut first = rows.start;
        while first < rows.end {
            let start = first % height;
            let len = (run - start % run).min(height - start).min(rows.end - first);
            let piece =
                Piece { matrix: first / height, rows: start..start + len, cols: cols.clone() };
            let out = &mut out[(first - rows.start) * cols.len()..][..len * cols.len()];
            match scales {
                Scales::Fp8 { scales, block } => {
                    self.read_fp8(name, codes, scales, *block, piece, out)?;
                }
                Scales::Mxfp4 { scales } => self.read_mxfp4(codes, scales, piece, out),
            }
            first += len;
        }
        Ok(())
    }

    fn read_fp8(
        &self,
        name: &str,
        codes: &StoredTensor,
        scales: &StoredTensor,
        block: [usize; 2],
        Piece { matrix, rows, cols }: Piece,
        out: &mut [f32],
    ) -> Result<()> {
        let values = fp8_values(codes.dtype).expect("only FP8 tensors are joined with such scales");
        let &[height, width] = codes.shape.last_chunk().expect("a quantised tensor is matrices");
        let grid_row = matrix % scales.shape[0] * scales.shape[1] + rows.start / block[0];
        let mut factors = vec![0.0; scales.shape[2]];
        if matches!(scales.dtype, Dtype::U8 | Dtype::F8_E8M0) {
            let bytes = &self.bytes(scales)[grid_row * factors.len()..];
            factors.iter_mut().zip(bytes).for_each(|(factor, byte)| *factor = e8m0(*byte));
        } else {
            let name = format!("{name}_scale");
            self.read_stored(
                &name,
                scales,
                grid_row..grid_row + 1,
                0..factors.len(),
                &mut factors,
            )?;
        }
        let factors = Vec::from_iter(cols.clone().map(|col| factors[col / block[1]]));
        let at = |row: usize| (matrix * height + row) * width;
        for (row, out) in rows.clone().zip(out.chunks_exact_mut(cols.len())) {
            let bytes = &self.bytes(codes)[at(row)..][cols.clone()];
            for ((out, byte), factor) in out.iter_mut().zip(bytes).zip(&factors) {
                *out = values[usize::from(*byte)] * factor;
            }
        }
        self.release(codes, at(rows.start)..at(rows.end));
        Ok(())
    }

    fn read_mxfp4(
        &self,
        codes: &StoredTensor,
        scales: &StoredTensor,
        Piece { matrix, rows, cols }: Piece,
        out: &mut [f32],
    ) {
        let &[inputs, outputs] = codes.shape.last_chunk().expect("a quantised tensor is matrices");
        let at = |output: usize| (matrix * outputs + output) * inputs;
        let [code_bytes, scale_bytes] = [codes, scales].map(|own| self.bytes(own));
        for (row, out) in rows.zip(out.chunks_exact_mut(cols.len())) {
            for (col, out) in cols.clone().zip(out) {
                let index = at(col) + row;
                let code = usize::from(code_bytes[index / 2] >> (4 * (index % 2)));
                let magnitude = E2M1[code & 7] * e8m0(scale_bytes[index / MX_BLOCK]);
                *out = if code & 8 == 0 { magnitude } else { -magnitude };
            }
        }
        self.release(codes, at(cols.start) / 2..at(cols.end) / 2);
        self.release(scales, at(cols.start) / MX_BLOCK..at(cols.end) / MX_BLOCK);
    }

    /// The file's bytes from the start of `tensor` on.
    fn bytes(&self, tensor: &StoredTensor) -> &[u8] {
        &self.files[tensor.file].bytes()[tensor.offset..]
    }

    fn release(&self, tensor: &StoredTensor, bytes: Range<usize>) {
        self.files[tensor.file].release(tensor.offset + bytes.start..tensor.offset + bytes.end);
    }
}

/// A rectangle of one of the matrices that a tensor stacks.
struct Piece {
    matrix: usize,
    rows: Range<usize>,
    cols: Range<usize>,
}

/// The shape of the scales of FP8 `codes` as `[matrices, rows, cols]`, and the block that each
/// covers. Only blocks of the `stated` size may be cut short by the matrix's edge.
fn fp8_grid(
    codes: &[usize],
    scales: &[usize],
    stated: Option<[usize; 2]>,
) -> Option<(Vec<usize>, [usize; 2])> {
    let (leading, &size) = codes.split_last_chunk::<2>()?;
    let matrices = leading.iter().product();
    let (count, grid) = match scales {
        _ if scales.iter().all(|len| *len == 1) => (1, [1, 1]),
        _ if scales == leading => (matrices, [1, 1]),
        [rows] if leading.is_empty() => (1, [*rows, 1]),
        [own @ .., rows, cols] if own == leading => (matrices, [*rows, *cols]),
        _ => return None,
    };
    let covers =
        |block: &[usize; 2]| (0..2).all(|axis| size[axis].div_ceil(block[axis]) == grid[axis]);
    let even = |axis: usize| {
        size[axis].checked_div(grid[axis]).filter(|len| *len > 0 && len * grid[axis] == size[axis])
    };
    let block = stated.filter(covers).or_else(|| Some([even(0)?, even(1)?]))?;
    Some((vec![count, grid[0], grid[1]], block))
}

/// The value of each byte, if `dtype` is an FP8 format of weights.
fn fp8_values(dtype: Dtype) -> Option<&'static [f32; 256]> {
    static E4M3: LazyLock<[f32; 256]> = LazyLock::new(|| std::array::from_fn(e4m3));
    // E5M2 is the upper byte of an f16.
    static E5M2: LazyLock<[f32; 256]> = LazyLock::new(|| {
        std::array::from_fn(|byte| half::f16::from_bits((byte as u16) << 8).to_f32())
    });
    match dtype {
        Dtype::F8_E4M3 => Some(&E4M3),
        Dtype::F8_E5M2 => Some(&E5M2),
        _ => None,
    }
}

/// E4M3 has a bias of 7, subnormals, no infinities and one NaN of each sign.
fn e4m3(byte: usize) -> f32 {
    let magnitude = match (byte >> 3 & 15, byte & 7) {
        (15, 7) => f32::NAN,
        (0, mantissa) => mantissa as f32 / 512.0,
        (exponent, mantissa) => ((8 + mantissa) << exponent) as f32 / 1024.0,
    };
    if byte < 128 { magnitude } else { -magnitude }
}

/// E8M0 is two to the power of `byte` − 127.
fn e8m0(byte: u8) -> f32 {
    match byte {
        0 => f32::MIN_POSITIVE / 2.0,
        _ => f32::from_bits(u32::from(byte) << 23),
    }
}
