//! Checkpoints in FP8 and MXFP4, against the values that transformers gave them in
//! `tests/golden/published.py`.

use fastrand::Rng;
use safetensors::tensor::TensorView;
use safetensors::{Dtype, serialize_to_file};
use serde_json::json;

use super::*;

const FORMATS: [&str; 7] = [
    "fp8_block",
    "fp8_ue8m0",
    "fp8_tensor",
    "compressed_tensor",
    "compressed_channel",
    "compressed_block",
    "mxfp4",
];

#[test]
fn any_rectangle_of_a_quantised_tensor_has_the_values_of_transformers() {
    let mut rng = Rng::with_seed(1);
    for format in FORMATS {
        let folder = fixture(&format!("../quantized/{format}"));
        let files = open(&folder);
        assert!(files.config().get("quantization_config").is_none());
        let found = files.weights().unwrap();
        let due = WeightsReader::from_files("", &[folder.join("expected.safetensors")]).unwrap();
        assert!(found.names().eq(due.names()) && due.names().count() > 0, "{format}");
        for name in due.names() {
            assert_eq!(found.shape(name), due.shape(name));
            assert!(values(&found, name) == values(&due, name), "{format}: {name}");
            let (&width, leading) = due.shape(name).unwrap().split_last().unwrap();
            for _ in 0..10 {
                let [rows, cols] = [leading.iter().product(), width].map(|len: usize| {
                    let start = rng.usize(..len);
                    start..rng.usize(start..=len)
                });
                let [found, due] = [&found, &due].map(|reader| {
                    let mut out = vec![0.0; rows.len() * cols.len()];
                    reader.read(name, rows.clone(), cols.clone(), &mut out).unwrap();
                    out
                });
                assert!(found == due, "{format}: {name} {rows:?} {cols:?}");
            }
        }
    }
}

#[test]
fn other_quantisations_are_refused_by_name() {
    let compressed = |weights| {
        let groups = json!({"all": {"weights": weights}});
        json!({"quant_method": "compressed-tensors", "format": "naive-quantized", "config_groups": groups})
    };
    for (config, words) in [
        (json!({"quant_method": "gptq", "bits": 4}), r#"`quant_method` = "gptq""#),
        (json!({"quant_method": "bitsandbytes"}), "--set quantize=nf4"),
        (json!({"quant_method": "fp8", "weight_block_size": [0, 4]}), "`weight_block_size`"),
        (json!({"quant_method": "fp8", "expert_dtype": "fp4"}), "`expert_dtype`"),
        (json!({"quant_method": "compressed-tensors", "format": "pack-quantized"}), "`format`"),
        (compressed(json!({"type": "int", "num_bits": 8})), r#"`type` = "int""#),
        (compressed(json!({"type": "float", "num_bits": 8, "symmetric": false})), "`symmetric`"),
    ] {
        let folder = copy("../quantized/fp8_block");
        edit(&folder, "config.json", |own| own["quantization_config"] = config);
        assert_refused(Pretrained::open(folder.path().to_str().unwrap()), words);
    }

    // Codes are never taken for values.
    let folder = copy("../quantized/fp8_block");
    edit(&folder, "config.json", |own| own["quantization_config"] = Value::Null);
    let weights = open(&folder).weights().unwrap();
    let name = "model.layers.0.self_attn.k_proj.weight";
    assert_refused(weights.read(name, 0..1, 0..1, &mut [0.0]), "F8_E4M3");
}

#[test]
fn scales_of_any_shape_are_read_or_refused() {
    let mut rng = Rng::with_seed(2);
    let mut outcomes = [0; 2];
    for (format, names, dtype) in [
        ("fp8_block", ["w", "w_scale_inv"], Dtype::F8_E4M3),
        ("mxfp4", ["w_blocks", "w_scales"], Dtype::U8),
    ] {
        let folder = copy(&format!("../quantized/{format}"));
        let files = open(&folder);
        for _ in 0..400 {
            let size = |rng: &mut Rng| [0, 1, 1, 2, 2, 9, 16][rng.usize(..7)];
            let codes = Vec::from_iter((0..rng.usize(..5)).map(|_| size(&mut rng)));
            let scales = codes.iter().take(rng.usize(..5));
            let scales = scales.map(|own| if rng.u8(..3) == 0 { size(&mut rng) } else { *own });
            let shapes = [(dtype, codes.clone()), (Dtype::U8, scales.collect())];
            let bytes = vec![100; 1 << 16];
            let views = shapes.map(|(dtype, shape)| {
                let len: usize = shape.iter().product();
                TensorView::new(dtype, shape, &bytes[..len]).unwrap()
            });
            let path = folder.path().join("model.safetensors");
            serialize_to_file(names.into_iter().zip(views), None, &path).unwrap();
            let weights = files.weights();
            outcomes[usize::from(weights.is_ok())] += 1;
            match weights {
                Ok(weights) => assert!(values(&weights, "w").iter().all(|own| own.is_finite())),
                refused => assert_refused(refused, "do not fit"),
            }
        }
    }
    assert!(outcomes.iter().all(|count| *count > 50), "{outcomes:?}");
}
