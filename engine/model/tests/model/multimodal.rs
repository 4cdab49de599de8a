//! A language model within a multimodal checkpoint, whose other tensors an export carries over.

use safetensors::Dtype;
use safetensors::tensor::TensorView;

use super::*;

/// Writes the text-only `model` as the language model of a multimodal checkpoint, with `others` beside it.
fn write_multimodal(model: &Model, others: &[(&str, TensorView)], folder: &Path) {
    let original = Path::new(model.files.name());
    let bytes = fs::read(original.join("model.safetensors")).unwrap();
    let own = SafeTensors::deserialize(&bytes).unwrap().tensors().into_iter();
    let own = own.map(|(name, view)| (name.replace("model.", "model.language_model."), view));
    let others = others.iter().map(|(name, view)| ((*name).to_owned(), view.clone()));
    let tensors = safetensors::serialize(own.chain(others), None).unwrap();
    fs::write(folder.join("model.safetensors"), tensors).unwrap();
    let config = json!({"model_type": "qwen3_5", "text_config": model.files.config(),
        "architectures": ["Qwen3_5ForConditionalGeneration"]});
    fs::write(folder.join("config.json"), config.to_string()).unwrap();
    fs::write(folder.join("preprocessor_config.json"), "{}").unwrap();
}

#[test]
fn the_other_modules_are_exported_to_the_byte_even_if_the_original_has_gone() {
    for_each_model(Precision::F32, |model| {
        if model.name != "qwen3_5" {
            return;
        }
        let bytes = Vec::from_iter(0..48u8);
        let view = |dtype, shape: &[usize], len| {
            TensorView::new(dtype, shape.into(), &bytes[..len]).unwrap()
        };
        let others = [
            ("model.visual.blocks.0.norm1.bias", view(Dtype::BF16, &[3], 6)),
            ("model.visual.patch_embed.proj.weight", view(Dtype::F32, &[2, 1, 2, 3], 48)),
            ("mtp.fc.weight", view(Dtype::F16, &[2, 5], 20)),
            ("mtp.steps", view(Dtype::I64, &[], 8)),
        ];
        let [original, exported] = [(); 2].map(|()| tempfile::tempdir().unwrap());
        write_multimodal(model, &others, original.path());
        let files = open(original.path());
        let weights = load(&model.mesh, files.config(), &files);
        model.assert_scores_match(&weights);
        // transformers also writes these names under a text-only config.
        model.assert_scores_match(&load(&model.mesh, model.files.config(), &files));
        let names = Vec::from_iter(files.weights().unwrap().names().map(String::from));

        files.hold_tokenizer_files().unwrap();
        drop(original);
        export(&model.mesh, &weights, &files, exported.path()).unwrap();
        let files = open(exported.path());
        assert!(files.weights().unwrap().names().eq(&names));
        model.assert_scores_match(&load(&model.mesh, files.config(), &files));
        assert_eq!(files.text_config()["dtype"], "float32");
        assert!(exported.path().join("preprocessor_config.json").exists());
        let written = fs::read(exported.path().join("model.safetensors")).unwrap();
        let written = SafeTensors::deserialize(&written).unwrap();
        for (name, view) in others {
            assert_eq!(written.tensor(name).unwrap(), view, "{name}");
        }
    });
}
