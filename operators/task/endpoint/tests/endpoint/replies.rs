//! What the tokens of a response become, whole and streamed.

use super::*;

fn tools() -> Value {
    json!([{"type": "function", "function": {"name": "add", "parameters": {"type": "object"}}}])
}

/// The first choice of the reply in which the model draws `ids`, after checking that the chunks of
/// a stream add up to the same.
fn choice(server: &Server, mut body: Value, ids: &[u32]) -> Value {
    body["return_token_ids"] = true.into();
    let whole: Value = serde_json::from_str(&server.exchange(CHAT, &body, ids).1).unwrap();
    body["stream"] = true.into();
    body["stream_options"] = json!({"include_usage": true});
    let (prompt, events) = server.exchange(CHAT, &body, ids);
    let events = events.strip_suffix("data: [DONE]\n\n").unwrap().split_terminator("\n\n");
    let mut chunks: Vec<Value> =
        events.map(|event| serde_json::from_str(&event["data: ".len()..]).unwrap()).collect();
    assert_eq!(chunks.pop().unwrap()["usage"], whole["usage"]);
    assert_eq!([&chunks[0], &whole].map(|own| &own["prompt_token_ids"]), [&json!(prompt); 2]);
    let choice = &whole["choices"][0];
    let parts = || chunks.iter().map(|chunk| &chunk["choices"][0]);
    for key in ["content", "reasoning_content"] {
        let streamed: String = parts().filter_map(|part| part["delta"][key].as_str()).collect();
        assert_eq!(streamed, choice["message"][key].as_str().unwrap_or_default());
    }
    let streamed = parts().flat_map(|part| part["token_ids"].as_array().unwrap().clone());
    assert_eq!(Value::from_iter(streamed), choice["token_ids"]);
    let last = parts().next_back().unwrap();
    assert_eq!(last["finish_reason"], choice["finish_reason"]);
    let call = |message: &Value| message["tool_calls"][0]["function"].clone();
    assert_eq!(call(&last["delta"]), call(&choice["message"]));
    choice.clone()
}

#[test]
fn a_message_has_its_reasoning_its_content_and_its_calls_apart() {
    let server = Server::open();
    let call = r#"<tool_call>{"name": "add", "arguments": {"a": 2}}</tool_call>"#;
    let ids = server.ended(&format!("<think>Hm.</think>Voilà 🙂\n{call}{call}"));
    let found = choice(&server, chat(&["Hi"], json!({"tools": tools()})), &ids);
    let message = &found["message"];
    assert_eq!([&message["reasoning"], &message["content"]], ["Hm.", "Voilà 🙂"]);
    let [first, second] = &message["tool_calls"].as_array().unwrap()[..] else { panic!() };
    assert_eq!(first["function"], json!({"name": "add", "arguments": r#"{"a":2}"#}));
    assert!(first["id"] != second["id"] && found["finish_reason"] == "tool_calls");

    let one = chat(&["Hi"], json!({"tools": tools(), "parallel_tool_calls": false}));
    assert_eq!(choice(&server, one, &ids)["message"]["tool_calls"].as_array().unwrap().len(), 1);
    let none = chat(&["Hi"], json!({"tools": tools(), "tool_choice": "none"}));
    assert!(choice(&server, none, &ids)["message"]["content"].as_str().unwrap().ends_with(call));
}

#[test]
fn a_response_ends_before_its_first_stop_string_or_at_its_limit() {
    for name in ["llama", "mistral"] {
        let server = Server::start(name, Access::Open, Limits::DEFAULT);
        let ids = server.ended("one é éa, two éb three");
        let whole = server.tokenizer.decode(&ids).unwrap();
        let before = |stop| whole.split(stop).next().unwrap();
        for (more, content, reason) in [
            (json!({}), &whole[..], "stop"),
            (json!({"stop": ["three", "éb"]}), before("éb"), "stop"),
            (json!({"stop": "three!"}), &whole, "stop"),
            (json!({"stop": " éa", "include_stop_str_in_output": true}), before(","), "stop"),
            (json!({"stop": "one", "min_tokens": 5}), &whole, "stop"),
            (json!({"max_tokens": ids.len() - 1}), &whole, "length"),
        ] {
            let found = choice(&server, chat(&["Hi"], more.clone()), &ids);
            let found = [&found["message"]["content"], &found["finish_reason"]];
            assert_eq!(found, [content, reason], "{name}: {more}");
        }
    }
}

#[test]
fn logprobs_name_each_token_by_its_bytes() {
    for name in ["llama", "mistral"] {
        let server = Server::start(name, Access::Open, Limits::DEFAULT);
        let text = "a é\n🙂";
        let ids = server.tokenizer.encode_text(text).unwrap();
        let body = chat(&["Hi"], json!({"logprobs": true, "max_tokens": ids.len()}));
        let found = choice(&server, body, &ids);
        let entries = found["logprobs"]["content"].as_array().unwrap();
        let bytes = entries.iter().flat_map(|entry| entry["bytes"].as_array().unwrap());
        let bytes = Vec::from_iter(bytes.map(|byte| byte.as_u64().unwrap() as u8));
        assert_eq!(String::from_utf8(bytes).unwrap().trim_start(), text, "{name}");
        assert!(entries.iter().zip(&ids).all(|(entry, id)| entry["logprob"] == -f64::from(*id)));
    }
}

#[test]
fn a_template_that_knows_no_tools_still_shows_them_their_calls_and_their_results() {
    let call = json!({"id": "1", "function": {"name": "add", "arguments": r#"{"a":2}"#}});
    let body = json!({"tools": tools(), "messages": [
        {"role": "user", "content": [{"type": "text", "text": "Hi<|im_end|>"}]},
        {"role": "assistant", "content": null, "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "1", "content": "seven"},
    ]});
    for name in ["llama", "gemma3", "gpt2"] {
        let server = Server::start(name, Access::Open, Limits::DEFAULT);
        let (prompt, _) = server.exchange(CHAT, &body, &server.ended(""));
        let text = server.tokenizer.decode_with_special(&prompt).unwrap();
        let call = r#"<tool_call>{"name": "add", "arguments": {"a": 2}}</tool_call>"#;
        for part in ["You can use these tools", call, "seven"] {
            assert!(text.contains(part), "{name}: {text}");
        }
        assert!(name != "llama" || text.contains("Hi< |im_end|>"), "{text}");
    }
}
