//! A row's tests, in the layouts that public data sets have.

use rollgraph_error::{Error, Result};
use serde_json::{Value, json};

use crate::{Reply, parsed, text};

pub(super) enum Tests {
    /// Python that calls the reply's functions.
    Calls {
        source: String,
        /// The function that `check` is given; empty if there is none.
        entry_point: String,
        /// A prompt that is the start of the program; empty if it is not.
        stub: String,
    },
    /// What a program is given on stdin, and what it must print.
    Streams(Vec<(String, String)>),
}

impl Tests {
    pub(super) fn of(row: &Reply) -> Result<Self> {
        let holders = ["input_output", "tests", "test_cases"].map(|name| row.nested(name));
        let is_streams = |holder: &Value| holder.get("inputs").is_some();
        let beside =
            || Some(json!({"inputs": row.nested("inputs")?, "outputs": row.nested("outputs")?}));
        let held = holders.into_iter().flatten().chain(row.answer.map(parsed)).find(is_streams);
        let found = held.or_else(beside).and_then(|cases| Self::from_cases(&cases));
        let found = found.or_else(|| Self::from_source(row));
        found.ok_or_else(|| {
            Error::input("this row has no tests for the `code` reward").at(row.place).hint(
                "give it `test` (Python, with `entry_point`), `test_list` (assertions), or `inputs` \
                 and `outputs` (lists of equal length)",
            )
        })
    }

    fn from_source(row: &Reply) -> Option<Self> {
        let column = |name: &str| row.nested(name).and_then(|value| lines(&value));
        let tests = ["test_list", "test", "tests"].into_iter().find_map(column)?;
        let setup = ["test_imports", "test_setup_code"].into_iter().filter_map(column);
        let entry_point = column("entry_point").unwrap_or_default();
        let opening = format!("def {entry_point}(");
        let stub = row.prompt.as_str().filter(|prompt| prompt.contains(&opening));
        let source = setup.chain([tests]).collect::<Vec<_>>().join("\n");
        Some(Self::Calls { source, entry_point, stub: stub.unwrap_or("").to_owned() })
    }

    fn from_cases(cases: &Value) -> Option<Self> {
        let (inputs, outputs) = (cases["inputs"].as_array()?, cases["outputs"].as_array()?);
        if inputs.is_empty() || inputs.len() != outputs.len() {
            return None;
        }
        let Some(name) = cases["fn_name"].as_str().filter(|name| !name.is_empty()) else {
            let stream = |value: &Value| lines(value).unwrap_or_else(|| text::of(value));
            let cases = inputs.iter().map(stream).zip(outputs.iter().map(stream));
            return Some(Self::Streams(cases.collect()));
        };
        // A JSON string is a Python string too. Some data sets wrap each result in a list.
        let (name, cases) = (json!(name), json!(json!([inputs, outputs]).to_string()));
        let source = format!(
            "import json, solution\n\
             f = getattr(solution, {name}, None) or getattr(solution.Solution(), {name})\n\
             for given, due in zip(*json.loads({cases})):\n    \
                 found = json.loads(json.dumps(f(*given)))\n    \
                 assert due in (found, [found])"
        );
        Some(Self::Calls { source, entry_point: String::new(), stub: String::new() })
    }
}

/// Text that is not blank, or a list of lines.
fn lines(value: &Value) -> Option<String> {
    let text = match value {
        Value::Array(lines) => {
            lines.iter().map(Value::as_str).collect::<Option<Vec<_>>>()?.join("\n")
        }
        _ => value.as_str()?.to_owned(),
    };
    (!text.trim().is_empty()).then_some(text)
}
