//! How an episode's calls are recorded and joined.

use rollgraph_endpoint::{Episode, EpisodeLimits};

use super::*;

fn start(name: &str) -> (Server, Arc<Episode>) {
    let mut server = Server::start(name, Access::Episodes, Limits::DEFAULT);
    let limits = EpisodeLimits { turns: 4, min_turn_tokens: 0, max_turn_tokens: 50 };
    let episode = server.endpoint.open_episode(7, limits, Default::default()).unwrap();
    server.client.key = episode.api_key().into();
    (server, episode)
}

#[test]
fn a_history_keeps_the_ids_that_were_drawn_though_its_text_encodes_otherwise() {
    for name in ["llama", "llama3", "gemma3", "gpt2"] {
        let (server, episode) = start(name);
        let text = " the other ";
        let spelt =
            text.chars().flat_map(|c| server.tokenizer.encode_text(&c.to_string()).unwrap());
        let end = server.tokenizer.end_of_turn().unwrap_or(server.tokenizer.end_ids()[0]);
        let drawn = Vec::from_iter(spelt.chain([end]));
        assert_ne!(drawn.len(), server.ended(text).len(), "{name}");
        let (first, reply) = server.exchange(CHAT, &chat(&["Hi"], json!({})), &drawn);
        let reply: Value = serde_json::from_str(&reply).unwrap();
        let said = reply["choices"][0]["message"]["content"].as_str().unwrap();
        let last = server.ended("Bye");
        let (second, _) = server.exchange(CHAT, &chat(&["Hi", said, "More"], json!({})), &last);

        let between = second.strip_prefix(&[&first[..], &drawn].concat()[..]).expect(name);
        let between_text = server.tokenizer.decode_with_special(between).unwrap();
        assert!(between[0] != end && between_text.contains("More"), "{name}: {between_text}");
        let [sequence] = &episode.sequences()[..] else { panic!("{name}") };
        assert_eq!(sequence.prompt, first);
        assert_eq!(sequence.ids, [&drawn, between, &last].concat());
        assert_eq!(
            sequence.turns,
            [0..drawn.len(), drawn.len() + between.len()..sequence.ids.len()]
        );
        for (at, (id, logprob)) in sequence.ids.iter().zip(&sequence.logprobs).enumerate() {
            let is_drawn = sequence.turns.iter().any(|turn| turn.contains(&at));
            assert!(if is_drawn { *logprob == -(*id as f32) } else { logprob.is_nan() });
        }
    }
}

#[test]
fn a_changed_or_branching_history_starts_another_sequence() {
    let (server, episode) = start("llama");
    let say = |turns: &[&str], text| {
        server.exchange(CHAT, &chat(turns, json!({})), &server.ended(text)).0
    };
    say(&["Hi"], "4");
    let changed = say(&["Hi", "42", "Sure?"], "a");
    say(&["Hi", "4", "Sure?"], "b");
    let branch = say(&["Hi", "4", "Why?"], "c");
    let messages = &chat(&["Hi", "42", "Sure?"], json!({}))["messages"];
    assert_eq!(changed, server.tokenizer.encode_prompt(messages).unwrap());
    let sequences = episode.sequences();
    assert_eq!(Vec::from_iter(sequences.iter().map(|own| own.turns.len())), [1, 2, 1]);
    assert_eq!([&sequences[0].prompt, &sequences[2].prompt], [&changed, &branch]);

    let (status, reply) = server.client.post(CHAT, &chat(&["Hi"], json!({})));
    assert_eq!((status, &reply["error"]["code"]), (400, &json!("max_turns_exceeded")));
    server.endpoint.close_episode(&episode);
    assert_eq!(server.client.post(CHAT, &chat(&["Hi"], json!({}))).0, 401);
}

#[test]
fn the_run_s_settings_replace_the_agent_s_and_a_repeated_prompt_draws_anew() {
    let (server, _episode) = start("llama");
    let body =
        chat(&["Hi"], json!({"model": "any", "temperature": 0, "seed": 1, "max_tokens": 9999}));
    let _connections = [0, 1].map(|_| server.client.send(CHAT, &body));
    let [first, second] = [0, 1].map(|_| server.next());
    assert_eq!((first.settings.filters, first.settings.max_tokens), (FILTERS, 50));
    assert_ne!(first.choices[0].key(), second.choices[0].key());
}

#[test]
fn the_template_gets_the_run_s_variables_and_may_open_the_model_s_thinking() {
    let template = "{{ mood }}{{ messages[0].content }}<think>\n";
    let mut server =
        Server::with_template("llama", Some(template), Access::Episodes, Limits::DEFAULT);
    let limits = EpisodeLimits { turns: 2, min_turn_tokens: 0, max_turn_tokens: 50 };
    let kwargs = [("mood".to_owned(), json!("calm "))].into_iter().collect();
    server.client.key = server.endpoint.open_episode(7, limits, kwargs).unwrap().api_key().into();
    let own = json!({"chat_template_kwargs": {"mood": "wild "}});
    for (more, start) in [(json!({}), "calm Hi"), (own, "wild Hi")] {
        let (prompt, reply) =
            server.exchange(CHAT, &chat(&["Hi"], more), &server.ended("Hm</think>Ho"));
        assert!(server.tokenizer.decode(&prompt).unwrap().starts_with(start));
        let message = &serde_json::from_str::<Value>(&reply).unwrap()["choices"][0]["message"];
        assert_eq!([&message["reasoning"], &message["content"]], ["Hm", "Ho"]);
    }
}

#[test]
fn the_template_gets_earlier_reasoning_under_the_name_that_it_reads() {
    let template = "{% for m in messages %}{{ m.content }}{% if m.tool_calls %}\
        {{ m.reasoning_content }}+{{ m.thinking }}{% endif %}{% endfor %}";
    let server = Server::with_template("llama", Some(template), Access::Open, Limits::DEFAULT);
    let call = json!({"id": "a", "function": {"name": "f", "arguments": "{}"}});
    let body = json!({"messages": [
        {"role": "user", "content": "Hi"},
        {"role": "assistant", "tool_calls": [call], "reasoning": "Hm"},
        {"role": "user", "content": "Go"},
    ]});
    let (prompt, _) = server.exchange(CHAT, &body, &server.ended("Ho"));
    assert!(server.tokenizer.decode(&prompt).unwrap().contains("HiHm+HmGo"));
}
