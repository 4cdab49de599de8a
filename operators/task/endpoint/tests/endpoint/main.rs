//! The endpoint over real connections, with the tests in the sampler's place.

mod client;
mod episodes;
mod refusals;
mod replies;

use std::net::Ipv4Addr;
use std::sync::Arc;
use std::sync::mpsc::{self, Receiver};
use std::time::Duration;

use rollgraph_endpoint::{Access, Endpoint, Filters, Generation, Limits, ServedModel, Token};
use rollgraph_pretrained::{Pretrained, Tokenizer};
use serde_json::{Value, json};

use self::client::{Client, reply};

const CHAT: &str = "chat/completions";
const COMPLETIONS: &str = "completions";
const FILTERS: Filters =
    Filters { temperature: 1.0, top_p: 1.0, top_k: 0, min_p: 0.0, repetition_penalty: 1.0 };

struct Server {
    endpoint: Endpoint,
    client: Client,
    tokenizer: Arc<Tokenizer>,
    generations: Receiver<Generation>,
}

impl Server {
    /// An endpoint for the tiny model called `name`.
    fn start(name: &str, access: Access, limits: Limits) -> Self {
        Self::with_template(name, None, access, limits)
    }

    fn with_template(name: &str, template: Option<&str>, access: Access, limits: Limits) -> Self {
        let folder =
            format!("{}/../../../tests/fixtures/models/{name}", env!("CARGO_MANIFEST_DIR"));
        let files = Pretrained::open(&folder).unwrap();
        let mut tokenizer = files.tokenizer().unwrap();
        template.into_iter().for_each(|source| tokenizer.set_chat_template(source).unwrap());
        let tokenizer = Arc::new(tokenizer);
        let model = ServedModel {
            name: "tiny".into(),
            tokenizer: Arc::clone(&tokenizer),
            vocab: files.config()["vocab_size"].as_u64().unwrap() as usize,
            context_tokens: 1000,
            filters: FILTERS,
        };
        let (sender, generations) = mpsc::channel();
        let listener = Endpoint::listen((Ipv4Addr::LOCALHOST, 0).into()).unwrap();
        let submit = move |generation| drop(sender.send(generation));
        let endpoint = Endpoint::start(listener, model, access, limits, submit).unwrap();
        Self { client: Client::new(endpoint.base_url(), ""), endpoint, tokenizer, generations }
    }

    fn open() -> Self {
        Self::start("llama", Access::Open, Limits::DEFAULT)
    }

    fn next(&self) -> Generation {
        self.generations.recv_timeout(Duration::from_secs(60)).unwrap()
    }

    /// The ids of `text` and an end token.
    fn ended(&self, text: &str) -> Vec<u32> {
        [&self.tokenizer.encode_text(text).unwrap(), &self.tokenizer.end_ids()[..1]].concat()
    }

    /// Sends a request whose responses are all `ids`. Returns its prompt's ids and its reply's body.
    fn exchange(&self, path: &str, body: &Value, ids: &[u32]) -> (Vec<u32>, String) {
        let stream = self.client.send(path, body);
        let mut generation = self.next();
        for id in ids {
            let token = Token { id: *id, logprob: -(*id as f32), ..Token::default() };
            generation.choices.iter_mut().for_each(|choice| choice.push(token.clone()));
        }
        let (status, text) = reply(stream);
        assert_eq!(status, 200, "{text}");
        (generation.prompt, text)
    }
}

/// A chat of `turns`, which are the user's and the assistant's in turn, with the members of `more`.
fn chat(turns: &[&str], mut more: Value) -> Value {
    let roles = ["user", "assistant"].into_iter().cycle();
    let message = |(role, content)| json!({"role": role, "content": content});
    more["messages"] = roles.zip(turns).map(message).collect();
    more
}
