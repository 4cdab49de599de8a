//! From what `--data` says to rows.

use std::path::Path;

use rollgraph_data::Dataset;
use rollgraph_error::Result;
use rollgraph_pretrained::dataset_files;
use rollgraph_runtime::Registry;

/// Opens what `--data` names: files, `builtin:NAME`, or a data set on the hub.
pub fn open_data(source: &str, registry: &Registry) -> Result<Dataset> {
    if let Some(name) = source.strip_prefix("builtin:") {
        return Dataset::from_jsonl(source, registry.data(name)?);
    }
    // A slip in a path must not be sent to the hub: a name has no file's ending and no folder here.
    let is_plain =
        |part: &str| part.starts_with(char::is_alphanumeric) && !part.contains([',', ' ', '\\']);
    let ending = Path::new(source).extension().and_then(|ending| ending.to_str()).unwrap_or("0");
    let owner =
        source.split_once('/').map(|(owner, _)| owner).filter(|_| source.split('/').all(is_plain));
    if owner.is_none_or(|owner| Path::new(owner).exists())
        || ending.chars().all(char::is_alphabetic)
    {
        return Dataset::open(source);
    }
    let files: Vec<String> =
        dataset_files(source)?.iter().map(|file| file.display().to_string()).collect();
    Dataset::open(&files.join(","))
}
