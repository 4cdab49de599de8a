//! Errors with the shape and the statuses of OpenAI's.

use std::fmt::Display;

use axum::Json;
use axum::http::StatusCode;
use axum::response::{IntoResponse, Response};
use serde_json::{Value, json};

/// The most characters of a client's own text that an error repeats.
const QUOTED_CHARS_MAX: usize = 100;

pub(crate) type ApiResult<T> = Result<T, ApiError>;

#[derive(Debug)]
pub(crate) struct ApiError {
    status: StatusCode,
    message: String,
    /// The request's parameter that is at fault.
    param: Option<String>,
    code: Option<&'static str>,
}

impl ApiError {
    pub(crate) fn new(status: StatusCode, code: &'static str, message: impl Display) -> Self {
        Self { status, message: message.to_string(), param: None, code: Some(code) }
    }

    /// A bad value of `param`. The message is its name followed by `fault`.
    pub(crate) fn invalid(param: &str, fault: impl Display) -> Self {
        let message = format!("`{}` {fault}", shortened(param));
        Self::new(StatusCode::BAD_REQUEST, "invalid_value", message).about(param)
    }

    /// A parameter, or a value of it, that the endpoint does not honour.
    pub(crate) fn unsupported(param: &str, advice: impl Display) -> Self {
        let fault = format!("is not supported{advice}");
        Self { code: Some("unsupported_parameter"), ..Self::invalid(param, fault) }
    }

    /// The sampler has gone, so the request will never be answered.
    pub(crate) fn stopping() -> Self {
        Self::new(StatusCode::SERVICE_UNAVAILABLE, "cancelled", "the server ended this request")
    }

    pub(crate) fn about(self, param: &str) -> Self {
        Self { param: Some(shortened(param).to_owned()), ..self }
    }

    pub(crate) fn body(&self) -> Value {
        let kind = match self.status {
            StatusCode::TOO_MANY_REQUESTS => "rate_limit_error",
            status if status.is_server_error() => "server_error",
            _ => "invalid_request_error",
        };
        let Self { message, param, code, .. } = self;
        json!({"error": {"message": message, "type": kind, "param": param, "code": code}})
    }
}

impl IntoResponse for ApiError {
    fn into_response(self) -> Response {
        (self.status, Json(self.body())).into_response()
    }
}

/// As much of a client's `text` as an error repeats.
pub(crate) fn shortened(text: &str) -> &str {
    text.char_indices().nth(QUOTED_CHARS_MAX).map_or(text, |(end, _)| &text[..end])
}
