//! A model's files, whether they lie in a folder or on the hub.

use std::fs;
use std::io::ErrorKind;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use rollgraph_error::{Error, Result};
use serde_json::Value;

use crate::hub::Snapshot;
use crate::{Tokenizer, Weights};

const TOKENIZER_FILES: [&str; 10] = [
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "vocab.txt",
    "vocab.json",
    "merges.txt",
    "chat_template.jinja",
    "chat_template.json",
    "generation_config.json",
];

/// A model in a local folder or on the hub. Cloning it is cheap.
///
/// Hub files go to the cache that Python uses, under the same variables: `HF_HOME`, `HF_HUB_CACHE`,
/// `HF_ENDPOINT`, `HF_TOKEN` and `HF_HUB_OFFLINE`. A cached model is used as it is, with no check
/// for a newer revision.
#[derive(Clone, Debug)]
pub struct Pretrained {
    name: String,
    source: Source,
    config: Arc<Value>,
    config_only: bool,
}

#[derive(Clone, Debug)]
enum Source {
    Folder(PathBuf),
    Hub(Snapshot),
}

impl Pretrained {
    /// Opens a folder, or else a hub model named `owner/name` or `owner/name@revision`.
    /// Fetches `config.json` and nothing else.
    pub fn open(name_or_folder: &str) -> Result<Self> {
        let name = name_or_folder.to_owned();
        let source = locate(&name)?;
        let mut files = Self { name, source, config: Arc::default(), config_only: false };
        let config = files.json("config.json")?.ok_or_else(|| {
            Error::input(format!("`{name_or_folder}` has no config.json"))
                .hint("name a folder that `save_pretrained` wrote, or the `model` folder of a run")
        })?;
        files.config = Arc::new(config);
        Ok(files)
    }

    /// With `config_only`, the model stands for any of its shape: whoever loads it makes up weights,
    /// and its tokenizer only gives texts about their length. Nothing more is downloaded.
    #[must_use]
    pub fn with_config_only(self, config_only: bool) -> Self {
        Self { config_only, ..self }
    }

    /// Whether only the config is to be used.
    pub fn is_config_only(&self) -> bool {
        self.config_only
    }

    /// The name or folder, as it was given.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// The contents of `config.json`: always an object.
    pub fn config(&self) -> &Value {
        &self.config
    }

    /// Loads the tokenizer and its chat template.
    pub fn tokenizer(&self) -> Result<Tokenizer> {
        match self.config_only {
            true => Ok(Tokenizer::stand_in(self.config["vocab_size"].as_u64().unwrap_or(1) as u32)),
            false => Tokenizer::load(self),
        }
    }

    /// Maps the safetensors files into memory, after downloading them if need be.
    pub fn weights(&self) -> Result<Weights> {
        Weights::open(self)
    }

    /// Copies the tokenizer, chat template and generation config into the folder `to`, so that
    /// transformers can load a model exported there.
    pub fn copy_tokenizer_files(&self, to: &Path) -> Result<()> {
        fs::create_dir_all(to).map_err(|cause| Error::writing(to, cause))?;
        for name in TOKENIZER_FILES {
            let Some(from) = self.file(name)? else { continue };
            // `fs::copy` would keep a cache's read-only mode, and write through an old link.
            let bytes = fs::read(&from).map_err(|cause| Error::reading(&from, cause))?;
            let to = to.join(name);
            match fs::remove_file(&to) {
                Err(cause) if cause.kind() != ErrorKind::NotFound => Err(cause),
                _ => fs::write(&to, bytes),
            }
            .map_err(|cause| Error::writing(&to, cause))?;
        }
        Ok(())
    }

    /// The local path of a file, fetched if need be; `None` if the model has no such file.
    pub(crate) fn file(&self, name: &str) -> Result<Option<PathBuf>> {
        match &self.source {
            Source::Folder(_) => Ok(self.on_disk(name)),
            Source::Hub(snapshot) => snapshot.file(name),
        }
    }

    /// The path of a file that needs no download.
    pub(crate) fn on_disk(&self, name: &str) -> Option<PathBuf> {
        let folder = match &self.source {
            Source::Folder(folder) => folder,
            Source::Hub(snapshot) => snapshot.folder(),
        };
        Some(folder.join(name)).filter(|path| path.is_file())
    }

    pub(crate) fn text(&self, name: &str) -> Result<Option<String>> {
        self.file(name)?.as_deref().map(read_text).transpose()
    }

    pub(crate) fn json(&self, name: &str) -> Result<Option<Value>> {
        self.file(name)?.as_deref().map(read_object).transpose()
    }
}

fn read_text(path: &Path) -> Result<String> {
    fs::read_to_string(path).map_err(|cause| Error::reading(path, cause))
}

fn read_object(path: &Path) -> Result<Value> {
    match serde_json::from_str(&read_text(path)?) {
        Ok(object @ Value::Object(_)) => Ok(object),
        Ok(_) => Err(Error::reading(path, "it does not hold a JSON object")),
        Err(cause) => Err(Error::reading(path, format!("bad JSON: {cause}"))),
    }
}

fn locate(name: &str) -> Result<Source> {
    let path = Path::new(name);
    if path.is_dir() {
        return Ok(Source::Folder(path.to_owned()));
    }
    if path.exists() {
        return Err(Error::input(format!("the model `{name}` is a file, not a folder"))
            .hint("name the folder that holds config.json"));
    }
    let (repository, revision) = name.split_once('@').unwrap_or((name, "main"));
    let is_plain = |part: &str| {
        !part.is_empty()
            && !part.starts_with('.')
            && part.chars().all(|c| c.is_ascii_alphanumeric() || "-_.".contains(c))
    };
    let is_hub_name = repository.split('/').count() <= 2
        && repository.split('/').chain(revision.split('/')).all(is_plain);
    if !is_hub_name {
        return Err(Error::input(format!("the model folder `{name}` does not exist"))
            .hint("name a folder that holds config.json, or a hub model as `owner/name`"));
    }
    Snapshot::open(repository, revision).map(Source::Hub)
}
