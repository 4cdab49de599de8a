//! The paths of the API: who may use them, and how their bodies are read.

use std::convert::Infallible;
use std::sync::Arc;

use axum::body::Body;
use axum::extract::{Request, State};
use axum::http::header::{AUTHORIZATION, CACHE_CONTROL, CONTENT_TYPE, ORIGIN};
use axum::http::{HeaderMap, StatusCode};
use axum::response::{IntoResponse, Response};
use axum::routing::{get, post};
use axum::{Json, Router};
use futures_util::{StreamExt, stream};
use hyper::body::Body as _;
use serde_json::{Value, json};
use tokio::sync::OwnedSemaphorePermit;

use crate::admission::Service;
use crate::episode::Episode;
use crate::error::{ApiError, ApiResult, shortened};
use crate::reply::{Reply, now};
use crate::request::Api;
use crate::settings::Access;

type Shared = State<Arc<Service>>;

pub(crate) fn router(service: Arc<Service>) -> Router {
    Router::new()
        .route("/health", get(async || StatusCode::OK))
        .route("/v1/models", get(models))
        .route("/v1/models/{*name}", get(model))
        .route("/v1/chat/completions", post(|state, request| complete(Api::Chat, state, request)))
        .route("/v1/completions", post(|state, request| complete(Api::Completions, state, request)))
        .fallback(unknown_path)
        .method_not_allowed_fallback(wrong_method)
        .with_state(service)
}

async fn unknown_path(request: Request) -> ApiError {
    let path = shortened(request.uri().path());
    let known = "/v1/chat/completions, /v1/completions and /v1/models";
    ApiError::new(StatusCode::NOT_FOUND, "unknown_url", format!("there is no {path}, only {known}"))
}

async fn wrong_method(request: Request) -> ApiError {
    let message = format!("this path does not take {}", shortened(request.method().as_str()));
    ApiError::new(StatusCode::METHOD_NOT_ALLOWED, "method_not_allowed", message)
}

async fn models(State(service): Shared, request: Request) -> ApiResult<Json<Value>> {
    authorize(&service, request.headers())?;
    Ok(Json(json!({"object": "list", "data": [description(&service)]})))
}

async fn model(
    State(service): Shared,
    name: Result<axum::extract::Path<String>, axum::extract::rejection::PathRejection>,
    request: Request,
) -> ApiResult<Json<Value>> {
    authorize(&service, request.headers())?;
    service.check_model(&name.map(|name| name.0).unwrap_or_default())?;
    Ok(Json(description(&service)))
}

fn description(service: &Service) -> Value {
    json!({
        "id": service.model.name,
        "object": "model",
        "created": now(),
        "owned_by": "rollgraph",
        "max_model_len": service.model.context_tokens,
    })
}

async fn complete(api: Api, State(service): Shared, request: Request) -> ApiResult<Response> {
    let episode = authorize(&service, request.headers())?;
    let idle = service.limits.idle;
    let read = tokio::time::timeout(idle, read_body(&service, request.into_body())).await;
    let (body, permit) = read.map_err(|_| {
        let message = format!("the body did not arrive within {idle:?}");
        ApiError::new(StatusCode::REQUEST_TIMEOUT, "request_timeout", message)
    })??;
    let admitted = tokio::task::spawn_blocking(move || {
        let _permit = permit;
        service.admit(api, &body, episode)
    });
    let reply = admitted.await.map_err(|_| {
        let message = "the server failed to read this request";
        ApiError::new(StatusCode::INTERNAL_SERVER_ERROR, "internal_error", message)
    })??;
    if !reply.streams() {
        return Ok(Json(reply.whole().await?).into_response());
    }
    let events = stream::unfold(reply, |mut reply: Reply| async move {
        Some((Ok::<_, Infallible>(reply.next_events().await?), reply))
    });
    let headers = [(CONTENT_TYPE, "text/event-stream"), (CACHE_CONTROL, "no-cache")];
    Ok((headers, Body::from_stream(events)).into_response())
}

/// Refuses a request that lacks the right key, and returns the episode that its key belongs to.
fn authorize(service: &Service, headers: &HeaderMap) -> ApiResult<Option<Arc<Episode>>> {
    let credentials = headers.get(AUTHORIZATION).and_then(|value| value.to_str().ok());
    let (scheme, key) = credentials.and_then(|text| text.split_once(' ')).unwrap_or_default();
    let key = if scheme.eq_ignore_ascii_case("bearer") { key.trim() } else { "" };
    let refused = |message| ApiError::new(StatusCode::UNAUTHORIZED, "invalid_api_key", message);
    match &service.access {
        // Any site that the user visits can have the browser post to loopback.
        Access::Open if headers.contains_key(ORIGIN) => {
            let message = "a web page may use this server only if it is started with a key";
            Err(ApiError::new(StatusCode::FORBIDDEN, "origin_not_allowed", message))
        }
        Access::Open => Ok(None),
        Access::Key(own) if are_equal(own, key) => Ok(None),
        Access::Key(_) => Err(refused("the API key is missing or wrong")),
        Access::Episodes => match service.episodes().get(key) {
            Some(episode) => Ok(Some(Arc::clone(episode))),
            None => Err(refused("the API key is not that of an episode in progress")),
        },
    }
}

/// Compares in a time that does not tell how much of a guess was right.
fn are_equal(a: &str, b: &str) -> bool {
    let differences = a.bytes().zip(b.bytes()).fold(0, |found, (a, b)| found | (a ^ b));
    std::hint::black_box(differences) == 0 && a.len() == b.len()
}

/// The bytes of `body`, and their share of what all bodies may take.
async fn read_body(
    service: &Service,
    body: Body,
) -> ApiResult<(Vec<u8>, Option<OwnedSemaphorePermit>)> {
    let limit = service.limits.body_bytes;
    let too_large = || {
        let message = format!("the body has more than {limit} bytes");
        ApiError::new(StatusCode::PAYLOAD_TOO_LARGE, "request_too_large", message)
    };
    if body.size_hint().lower() > limit as u64 {
        return Err(too_large());
    }
    let mut bytes = Vec::new();
    let mut held = None::<OwnedSemaphorePermit>;
    let mut chunks = body.into_data_stream();
    while let Some(chunk) = chunks.next().await {
        let chunk = chunk.map_err(|cause| {
            let message = format!("the body cannot be read: {cause}");
            ApiError::new(StatusCode::BAD_REQUEST, "invalid_body", message)
        })?;
        if bytes.len() + chunk.len() > limit {
            return Err(too_large());
        }
        let permit = Arc::clone(&service.body_bytes).try_acquire_many_owned(chunk.len() as u32);
        let permit = permit.map_err(|_| {
            let message = "too many large requests are arriving at once; try again";
            ApiError::new(StatusCode::TOO_MANY_REQUESTS, "queue_full", message)
        })?;
        match &mut held {
            Some(held) => held.merge(permit),
            None => held = Some(permit),
        }
        bytes.extend_from_slice(&chunk);
    }
    Ok((bytes, held))
}
