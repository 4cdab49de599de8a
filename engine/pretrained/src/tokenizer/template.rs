//! Renders chat templates as transformers does.

use minijinja::syntax::SyntaxConfig;
use minijinja::value::Serde;
use minijinja::{Environment, ErrorKind, context};
use rollgraph_error::{Error, Result};
use serde_json::Value;

use super::python;
use super::text::open_turn;

const NAME: &str = "chat_template";
/// A template is code from the model's author. This many instructions take about a second.
const FUEL: u64 = 20_000_000;
/// Marks the end of a message to be continued, so that what closes its turn can be cut off.
/// Its last space shows whether the template trims contents.
const MARK: &str = "ROLLGRAPH_CONTINUES_HERE ";
const REASONING_KEYS: [&str; 3] = ["reasoning_content", "thinking", "reasoning"];

pub(super) struct Template {
    environment: Environment<'static>,
}

impl Template {
    /// `tokens` are the variables such as `bos_token`, with their texts.
    pub(super) fn new(source: &str, tokens: &[(&'static str, String)]) -> Result<Self> {
        let mut environment = Environment::new();
        let syntax = SyntaxConfig::builder().trim_blocks(true).lstrip_blocks(true).build();
        environment.set_syntax(syntax.map_err(Error::run)?);
        environment.set_fuel(Some(FUEL));
        python::install(&mut environment);
        for (name, text) in tokens {
            environment.add_global(*name, text.clone());
        }
        // Jinja reads every line ending as a newline.
        let source = without_generation_tags(&source.replace("\r\n", "\n"));
        environment.add_template_owned(NAME, source).map_err(failure)?;
        Ok(Self { environment })
    }

    pub(super) fn render(&self, messages: &[Value], add_generation_prompt: bool) -> Result<String> {
        self.render_with(messages, &[], add_generation_prompt)
    }

    pub(super) fn render_with(
        &self,
        messages: &[Value],
        tools: &[Value],
        add_generation_prompt: bool,
    ) -> Result<String> {
        let messages: Vec<Value> = messages.iter().map(with_reasoning_aliases).collect();
        let variables = context! {
            messages => minijinja::Value::from(Serde(&messages)),
            add_generation_prompt,
            tools => minijinja::Value::from(Serde((!tools.is_empty()).then_some(tools))),
            documents => (),
        };
        self.environment.get_template(NAME).and_then(|t| t.render(variables)).map_err(failure)
    }

    /// Renders a conversation up to where the assistant writes next.
    pub(super) fn open(&self, mut messages: Vec<Value>, tools: &[Value]) -> Result<String> {
        let Some(content) = open_turn(&mut messages) else {
            return self.render_with(&messages, tools, true);
        };
        content.push_str(MARK);
        let text = self.render_with(&messages, tools, false)?;
        let end = text.rfind(MARK.trim_end()).ok_or_else(|| {
            Error::input("the chat template drops the assistant's last message")
                .hint("end the prompt with a message from the user")
        })?;
        let (kept, cut) = text.split_at(end);
        Ok(if cut.starts_with(MARK) { kept } else { kept.trim_end() }.to_owned())
    }
}

fn failure(cause: minijinja::Error) -> Error {
    if cause.kind() == ErrorKind::OutOfFuel {
        return Error::input("the chat template does not finish");
    }
    Error::input(cause).context("the chat template fails")
}

/// Templates look for a message's reasoning under different names.
fn with_reasoning_aliases(message: &Value) -> Value {
    let mut aliased = message.clone();
    if let Some(reasoning) = REASONING_KEYS.iter().find_map(|key| message.get(key)) {
        aliased["reasoning_content"] = reasoning.clone();
        aliased["thinking"] = message.get("thinking").unwrap_or(reasoning).clone();
    }
    aliased
}

/// `{% generation %}` only marks text. An empty `with` has the same scope and whitespace rules.
fn without_generation_tags(source: &str) -> String {
    let rewrite = |piece: &str| {
        let tag = piece.split_once("%}").map_or("", |(tag, _)| tag);
        match tag.trim_matches(['-', '+']).trim() {
            "generation" | "endgeneration" => piece.replacen("generation", "with", 1),
            _ => piece.to_owned(),
        }
    };
    source.split("{%").map(rewrite).collect::<Vec<_>>().join("{%")
}
