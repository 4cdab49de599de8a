//! A small HTTP client. The product's tests use it too.

use std::io::{Read, Write};
use std::net::TcpStream;
use std::time::Duration;

use serde_json::Value;

#[derive(Clone)]
pub struct Client {
    address: String,
    pub key: String,
}

impl Client {
    pub fn new(base_url: &str, key: &str) -> Self {
        let address = base_url.strip_prefix("http://").and_then(|rest| rest.strip_suffix("/v1"));
        Self { address: address.unwrap_or_else(|| panic!("{base_url:?}")).into(), key: key.into() }
    }

    /// A connection on which `bytes` have been sent, as far as the server took them.
    pub fn connect(&self, bytes: &[u8]) -> TcpStream {
        let mut stream = TcpStream::connect(&self.address).unwrap();
        stream.set_read_timeout(Some(Duration::from_secs(120))).unwrap();
        let _ = stream.write_all(bytes);
        stream
    }

    /// The bytes of a request. With HTTP/1.0, its reply comes in one piece and ends the connection.
    pub fn request(&self, path: &str, body: &[u8]) -> Vec<u8> {
        let key = &self.key;
        let length = body.len();
        let head = format!(
            "POST /v1/{path} HTTP/1.0\r\nAuthorization: Bearer {key}\r\nContent-Length: {length}\r\n\r\n"
        );
        [head.as_bytes(), body].concat()
    }

    /// Sends a request, and does not wait for its reply.
    pub fn send(&self, path: &str, body: &Value) -> TcpStream {
        self.connect(&self.request(path, body.to_string().as_bytes()))
    }

    /// The status and the JSON of the reply to a request.
    pub fn post(&self, path: &str, body: &Value) -> (u16, Value) {
        let (status, text) = reply(self.send(path, body));
        (status, serde_json::from_str(&text).unwrap_or_else(|_| panic!("{status}: {text}")))
    }

    /// The JSON of a reply that must succeed.
    #[track_caller]
    pub fn ask(&self, path: &str, body: &Value) -> Value {
        let (status, reply) = self.post(path, body);
        assert_eq!(status, 200, "{reply}");
        reply
    }
}

/// The status and the body of the reply on `stream`; 0 if the server closes it without one.
pub fn reply(mut stream: TcpStream) -> (u16, String) {
    let mut text = String::new();
    stream.read_to_string(&mut text).unwrap();
    let Some((head, body)) = text.split_once("\r\n\r\n") else { return (0, text) };
    (head[9..12].parse().unwrap(), body.into())
}
