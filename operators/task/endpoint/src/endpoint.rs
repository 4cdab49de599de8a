//! A running endpoint, on a thread of its own.

use std::io;
use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr, TcpListener};
use std::sync::Arc;
use std::thread::JoinHandle;

use rollgraph_error::{Error, Result};
use rollgraph_pretrained::TemplateKwargs;
use tokio::sync::oneshot;

use crate::admission::{Service, random_bits};
use crate::choice::Generation;
use crate::episode::{Episode, EpisodeLimits};
use crate::settings::{Access, Limits, ServedModel};
use crate::{connection, routes};

/// The threads that parse and tokenize requests. The cores belong to the sampler.
const TOKENIZER_THREADS: usize = 2;

/// An HTTP server. Dropping it closes its socket and its connections.
pub struct Endpoint {
    service: Arc<Service>,
    base_url: String,
    /// The thread, which ends when the sender is dropped.
    thread: Option<(oneshot::Sender<()>, JoinHandle<()>)>,
}

impl Endpoint {
    /// Serves `model` on `listener`. Each prompt that is admitted goes to `submit`, which must not wait.
    pub fn start(
        listener: TcpListener,
        model: ServedModel,
        access: Access,
        limits: Limits,
        submit: impl Fn(Generation) + Send + Sync + 'static,
    ) -> Result<Self> {
        let service = Arc::new(Service::new(model, access, limits, Box::new(submit)));
        let router = routes::router(Arc::clone(&service));
        let (stop, stopped) = oneshot::channel::<()>();
        let start = || -> io::Result<_> {
            let base_url = Self::base_url_at(listener.local_addr()?);
            let runtime = tokio::runtime::Builder::new_current_thread()
                .max_blocking_threads(TOKENIZER_THREADS)
                .enable_all()
                .build()?;
            listener.set_nonblocking(true)?;
            let inside = runtime.enter();
            let listener = tokio::net::TcpListener::from_std(listener)?;
            drop(inside);
            runtime.spawn(connection::accept(listener, router, limits.requests, limits.idle));
            let thread = std::thread::Builder::new().name("endpoint".into());
            Ok((base_url, thread.spawn(move || drop(runtime.block_on(stopped)))?))
        };
        let (base_url, thread) =
            start().map_err(|cause| Error::run(format!("cannot start the endpoint: {cause}")))?;
        Ok(Self { service, base_url, thread: Some((stop, thread)) })
    }

    /// A socket that listens on `address`, with a backlog that holds a crowd of clients.
    pub fn listen(address: SocketAddr) -> io::Result<TcpListener> {
        let runtime = tokio::runtime::Builder::new_current_thread().enable_io().build()?;
        let _inside = runtime.enter();
        let socket = match address {
            SocketAddr::V4(_) => tokio::net::TcpSocket::new_v4()?,
            SocketAddr::V6(_) => tokio::net::TcpSocket::new_v6()?,
        };
        socket.set_reuseaddr(true)?;
        socket.bind(address)?;
        socket.listen(4096)?.into_std()
    }

    /// The URL that clients on this machine reach a listener on `address` by. It ends in `/v1`.
    pub fn base_url_at(mut address: SocketAddr) -> String {
        match address {
            _ if !address.ip().is_unspecified() => {}
            SocketAddr::V4(_) => address.set_ip(Ipv4Addr::LOCALHOST.into()),
            SocketAddr::V6(_) => address.set_ip(Ipv6Addr::LOCALHOST.into()),
        }
        format!("http://{address}/v1")
    }

    /// The URL that clients are given.
    pub fn base_url(&self) -> &str {
        &self.base_url
    }

    /// Opens an episode with a new key. Its responses depend on `seed` and on their prompts.
    /// The chat template gets `template_kwargs` in the calls that do not set those.
    pub fn open_episode(
        &self,
        seed: u64,
        limits: EpisodeLimits,
        template_kwargs: TemplateKwargs,
    ) -> Result<Arc<Episode>> {
        let api_key = format!("{:032x}", random_bits()?);
        let episode = Arc::new(Episode::new(api_key, seed, limits, template_kwargs));
        self.service.episodes().insert(episode.api_key().to_owned(), Arc::clone(&episode));
        Ok(episode)
    }

    /// Revokes the key of `episode`, and abandons its responses in progress.
    pub fn close_episode(&self, episode: &Episode) {
        self.service.episodes().remove(episode.api_key());
        episode.close();
    }
}

impl Drop for Endpoint {
    fn drop(&mut self) {
        if let Some((stop, thread)) = self.thread.take() {
            drop(stop);
            let _ = thread.join();
        }
    }
}
