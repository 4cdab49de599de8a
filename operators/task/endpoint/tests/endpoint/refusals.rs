//! Requests that are wrong, too many or too slow.

use std::time::Instant;

use super::*;

#[test]
fn a_bad_or_unsupported_parameter_is_refused_by_name() {
    let server = Server::open();
    let image = json!([{"role": "user", "content": [{"type": "image_url"}]}]);
    for (name, value, param, status) in [
        ("temperature", json!(-1), "temperature", 400),
        ("n", json!(0), "n", 400),
        ("max_tokens", json!(1000), "max_tokens", 400),
        ("stop", json!([""]), "stop", 400),
        ("stop_token_ids", json!([301]), "stop_token_ids", 400),
        ("top_logprobs", json!(2), "top_logprobs", 400),
        ("presence_penalty", json!(0.5), "presence_penalty", 400),
        ("logit_bias", json!({"5": 1}), "logit_bias", 400),
        ("response_format", json!({"type": "json_object"}), "response_format", 400),
        ("tool_choice", json!("required"), "tool_choice", 400),
        ("tools", json!([{"type": "custom"}]), "tools[0].type", 400),
        ("reasoning_effort", json!("low"), "reasoning_effort", 400),
        ("chat_template_kwargs", json!({"mood": 1}), "chat_template_kwargs.mood", 400),
        ("stream_options", json!({"other": true}), "stream_options.other", 400),
        ("guided_regex", json!("a+"), "guided_regex", 400),
        ("messages", image, "messages[0].content", 400),
        ("messages", json!([{"role": "king", "content": ""}]), "messages[0].role", 400),
        ("messages", json!([{"role": "user", "content": "é".repeat(99_999)}]), "messages", 400),
        ("model", json!("other"), "model", 404),
    ] {
        let mut body = chat(&["Hi"], json!({}));
        body[name] = value;
        let (found, reply) = server.client.post(CHAT, &body);
        let error = &reply["error"];
        assert_eq!((found, &error["param"]), (status, &json!(param)), "{reply}");
        assert!(error["type"] == "invalid_request_error" && error["message"].is_string());
    }
    let neutral = json!({"presence_penalty": 0.0, "logit_bias": {}, "user": "me", "other": null});
    server.exchange(CHAT, &chat(&["Hi"], neutral), &server.ended(""));
}

#[test]
fn a_key_is_checked_and_a_web_page_needs_one() {
    let mut server = Server::start("llama", Access::Key("secret".into()), Limits::DEFAULT);
    let body = json!({"prompt": "Hi"});
    for key in ["", "secre", "secrets"] {
        server.client.key = key.into();
        assert_eq!(server.client.post(COMPLETIONS, &body).0, 401);
    }
    server.client.key = "secret".into();
    server.exchange(COMPLETIONS, &body, &server.ended(""));
    let open = Server::open();
    let status = |request: &str| reply(open.client.connect(request.as_bytes())).0;
    assert_eq!(status("GET /v1/models HTTP/1.0\r\n\r\n"), 200);
    assert_eq!(status("GET /v1/models HTTP/1.0\r\nOrigin: null\r\n\r\n"), 403);
    assert_eq!(status("GET /v1/completions HTTP/1.0\r\n\r\n"), 405);
    assert_eq!(status("GET /v1/responses HTTP/1.0\r\n\r\n"), 404);
}

#[test]
fn a_full_queue_refuses_until_a_client_leaves() {
    let server = Server::start("llama", Access::Open, Limits { requests: 1, ..Limits::DEFAULT });
    for stream in [false, true] {
        let body = json!({"prompt": "Hi", "stream": stream});
        let connection = server.client.send(COMPLETIONS, &body);
        let generation = server.next();
        assert_eq!(server.client.post(COMPLETIONS, &body).0, 429);
        assert!(!generation.choices[0].is_abandoned());
        drop(connection);
        let left = Instant::now();
        while !generation.choices[0].is_abandoned() {
            assert!(left.elapsed().as_secs() < 60, "the client's leaving was not noticed");
            std::thread::sleep(Duration::from_millis(1));
        }
    }
    let connection = server.client.send(COMPLETIONS, &json!({"prompt": "Hi"}));
    drop(server.next());
    assert_eq!(reply(connection).0, 503);
}

#[test]
fn large_bodies_are_refused_and_silent_connections_closed() {
    let server =
        Server::start("llama", Access::Open, Limits { body_bytes: 100, ..Limits::DEFAULT });
    assert_eq!(server.client.post(COMPLETIONS, &json!({"prompt": "a".repeat(3 << 20)})).0, 413);
    let post = "POST /v1/completions HTTP/1.1\r\n";
    let chunked = format!("{post}Transfer-Encoding: chunked\r\n\r\nfff\r\n{}", "a".repeat(200));
    assert_eq!(reply(server.client.connect(chunked.as_bytes())).0, 413);

    let idle = Duration::from_millis(300);
    let server = Server::start("llama", Access::Open, Limits { idle, ..Limits::DEFAULT });
    let half_body = format!("{post}Content-Length: 50\r\n\r\n{{");
    let kept_alive = "GET /health HTTP/1.1\r\n\r\n";
    let streams =
        ["", post, &half_body, kept_alive].map(|own| server.client.connect(own.as_bytes()));
    assert_eq!(streams.map(|stream| reply(stream).0), [0, 0, 408, 200]);
}

/// The values in `value`, and itself.
fn count(value: &Value) -> usize {
    1 + match value {
        Value::Array(items) => items.iter().map(count).sum(),
        Value::Object(members) => members.values().map(count).sum(),
        _ => 0,
    }
}

/// Replaces the value that is number `at` of those that [`count`] counts.
fn replace(value: &mut Value, at: &mut usize, new: &Value) {
    *at = at.wrapping_sub(1);
    match value {
        _ if *at == usize::MAX => *value = new.clone(),
        Value::Array(items) => items.iter_mut().for_each(|item| replace(item, at, new)),
        Value::Object(members) => members.values_mut().for_each(|item| replace(item, at, new)),
        _ => {}
    }
}

#[test]
fn any_body_gets_a_reply_or_a_refusal() {
    let Server { endpoint, client, generations, .. } = Server::open();
    let sampler = std::thread::spawn(move || {
        let mut random = fastrand::Rng::with_seed(1);
        for mut choice in generations.iter().flat_map(|generation| generation.choices) {
            while choice.tokens().is_some() {
                choice.push(Token { id: random.u32(..301), ..Token::default() });
            }
        }
    });
    let call = json!({"id": "1", "function": {"name": "f", "arguments": "{}"}});
    let mut chat = json!({
        "messages": [
            {"role": "user", "content": [{"type": "text", "text": "Hi"}]},
            {"role": "assistant", "tool_calls": [call], "reasoning": "Hm"},
            {"role": "tool", "tool_call_id": "1", "content": "2"},
        ],
        "tools": [{"type": "function", "function": {"name": "f", "parameters": {}}}],
        "logprobs": true, "continue_final_message": false,
    });
    let mut completion = json!({"prompt": [[5, 6], "Hi"], "logprobs": 1, "echo": false});
    let common = json!({"max_tokens": 9, "min_tokens": 1, "n": 2, "stop": ["é", "ab"], "top_k": 2, "stream": false});
    for body in [&mut chat, &mut completion] {
        body.as_object_mut().unwrap().extend(common.as_object().unwrap().clone());
    }
    client.ask(CHAT, &chat);
    client.ask(COMPLETIONS, &completion);
    let odd = json!([null, true, 0, -1, 3, 1e300, u64::MAX, "", "é\0", "tool", [], [[]], {}, {"role": 1}]);
    let odd = odd.as_array().unwrap();
    let mut random = fastrand::Rng::with_seed(0);
    let mut answered = 0;
    for round in 0..400 {
        let (path, body) = [(CHAT, &chat), (COMPLETIONS, &completion)][round % 2];
        let mut body = body.clone();
        let mut at = random.usize(..count(&body));
        replace(&mut body, &mut at, &odd[random.usize(..odd.len())]);
        let (status, text) = reply(client.send(path, &body));
        let is_whole = text.ends_with('}') || text.ends_with("[DONE]\n\n");
        assert!(matches!(status, 200 | 400) && is_whole, "{body}: {status} {text}");
        answered += usize::from(status == 200);
    }
    assert!((40..360).contains(&answered), "{answered}");
    drop(endpoint);
    sampler.join().unwrap();
}
