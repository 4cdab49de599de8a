//! The operator behind `rollgraph serve`. Each step of its graph answers requests for a moment, and
//! those in progress carry on in the next.

use std::net::TcpListener;
use std::sync::mpsc::{self, Receiver};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use rollgraph_endpoint::{Access, Endpoint, Generation, Limits, ServedModel};
use rollgraph_error::{Error, Result};
use rollgraph_graph::Key;
use rollgraph_model::{Decoder, Sampling};
use rollgraph_pretrained::Tokenizer;
use rollgraph_runtime::{Context, Operator, Registry};

use super::requests::{Order, Requests, filters};
use crate::sampling::{self, GroupId, RunningRollouts};

/// How long a step lasts, and so how long the server may take to stop.
const STEP_TIME: Duration = Duration::from_millis(500);
/// The prefix cache's default size on CPUs, whose memory other programs need too.
const PREFIX_CACHE_TOKENS_ON_CPUS: usize = 16_384;

/// Where a server listens, and for whom.
pub struct Listening {
    /// The socket, which is bound already.
    pub listener: TcpListener,
    /// The key that requests must bring, if any.
    pub api_key: Option<String>,
    /// The name by which requests ask for the model.
    pub model_name: String,
}

/// Adds the operator `serve`. The process that has its first rank must set `listening` before the
/// first step.
pub fn add_server(registry: &mut Registry, listening: Arc<OnceLock<Listening>>) {
    let Limits { requests, body_bytes, idle } = Limits::DEFAULT;
    let signature =
        sampling::signature("serve", "Answers requests to an OpenAI-compatible endpoint")
            .key(
                Key::integer(
                    "prefix_cache_tokens",
                    "The most tokens that are kept of finished requests",
                )
                .default(0)
                .range(0.0, 1e9),
            )
            .key(
                Key::integer("max_requests", "The most requests that run or wait")
                    .default(requests as i32)
                    .range(1.0, 1e6),
            )
            .key(
                Key::integer("max_body_bytes", "The most bytes in a request's body")
                    .default(body_bytes as i32)
                    .range(1.0, 1e9),
            )
            .key(
                Key::number("idle_timeout", "Seconds after which a silent connection is closed")
                    .default(idle.as_secs_f64())
                    .range(0.001, 1e6),
            );
    registry.add(signature, move |setup| {
        let args = setup.args();
        Ok(Serve {
            listening: Arc::clone(&listening),
            sampling: sampling::settings(args)?,
            limits: Limits {
                requests: args.integer("max_requests")?,
                body_bytes: args.integer("max_body_bytes")?,
                idle: Duration::from_secs_f64(args.number("idle_timeout")?),
            },
            tokenizer: setup.tokenizer()?,
            server: None,
        })
    });
}

struct Serve {
    listening: Arc<OnceLock<Listening>>,
    sampling: Sampling<'static>,
    limits: Limits,
    tokenizer: Arc<Tokenizer>,
    /// `None` until the first step, which tells how much memory the KV cache has.
    server: Option<Server>,
}

struct Server {
    requests: Requests,
    /// On the first rank, the endpoint and the prompts that it has admitted.
    endpoint: Option<(Endpoint, Receiver<Generation>)>,
    /// Stays empty, since no prompt of a graph is answered.
    finished: Vec<GroupId>,
}

impl Serve {
    fn open(&self, context: &Context) -> Result<Server> {
        let mesh = context.mesh();
        let architecture = context.weights()?.architecture();
        let mut decoder = Decoder::new(mesh, architecture, self.sampling);
        sampling::fit_to_memory(&mut decoder, context)?;
        let bytes_of = |tokens| mesh.footprint(architecture).cache_bytes(tokens);
        decoder.set_prefix_cache_bytes(match context.args().integer("prefix_cache_tokens")? {
            0 if mesh.device.is_host() => bytes_of(PREFIX_CACHE_TOKENS_ON_CPUS),
            0 => usize::MAX,
            tokens => bytes_of(tokens),
        });
        let context_tokens = decoder.max_sequence_tokens()?;
        let start = || {
            let Listening { listener, api_key, model_name } =
                self.listening.get().ok_or_else(|| Error::run("the server has no socket"))?;
            let model = ServedModel {
                name: model_name.clone(),
                tokenizer: Arc::clone(&self.tokenizer),
                vocab: architecture.vocab,
                context_tokens,
                filters: filters(self.sampling),
            };
            let listener = listener.try_clone().map_err(Error::run)?;
            let access = api_key.clone().map_or(Access::Open, Access::Key);
            let (sender, arrivals) = mpsc::channel();
            let submit = move |generation| drop(sender.send(generation));
            Ok::<_, Error>((
                Endpoint::start(listener, model, access, self.limits, submit)?,
                arrivals,
            ))
        };
        let endpoint = mesh.is_first().then(start).transpose()?;
        Ok(Server { requests: Requests::new(decoder), endpoint, finished: Vec::new() })
    }
}

impl Operator for Serve {
    fn run(&mut self, context: &mut Context) -> Result<()> {
        let server = match self.server.take() {
            Some(server) => server,
            None => self.open(context)?,
        };
        sampling::advance(self.server.insert(server), context.policy()?, Some(STEP_TIME)).map(drop)
    }
}

impl RunningRollouts for Server {
    fn decoder(&mut self) -> &mut Decoder {
        &mut self.requests.decoder
    }

    fn is_unfinished(&self) -> bool {
        true
    }

    fn finished(&mut self) -> &mut Vec<GroupId> {
        &mut self.finished
    }

    fn stopped(&mut self, response: usize) -> Result<()> {
        self.requests.stopped(response);
        Ok(())
    }

    fn poll_events(&mut self, timeout: Duration) -> Result<Vec<u8>> {
        let (_, arrivals) = self.endpoint.as_ref().expect("the first rank has the endpoint");
        let mut orders = self.requests.forward_tokens();
        let generations =
            arrivals.recv_timeout(timeout).ok().into_iter().chain(arrivals.try_iter());
        orders.extend(generations.filter_map(|generation| self.requests.admit(generation)));
        sampling::encode_events(&orders)
    }

    fn apply_events(&mut self, events: &[u8]) -> Result<()> {
        let orders: Vec<Order> = sampling::decode_events(events)?;
        orders.into_iter().for_each(|order| self.requests.apply(order));
        Ok(())
    }
}
