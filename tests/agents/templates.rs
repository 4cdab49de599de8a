//! Multi-turn contexts against what chat templates render for the whole conversation.

use std::fs;
use std::path::Path;
use std::process::Command;

use rollgraph_environment::{AssistantMessage, MARKERS};
use rollgraph_pretrained::{Pretrained, Tokenizer};
use serde_json::{Value, json};
use tempfile::TempDir;

use crate::agents::run::repository;

fn tokenizer(folder: &Path) -> Tokenizer {
    Pretrained::open(folder.to_str().unwrap()).unwrap().tokenizer().unwrap()
}

/// The context after a call to a tool, whose turn is just an end token and so shows as nothing.
fn after_a_call(settings: Value) -> String {
    let folder = TempDir::new().unwrap();
    for file in ["config.json", "tokenizer.json"] {
        let from = repository(&format!("tests/fixtures/models/gpt2/{file}"));
        fs::copy(from, folder.path().join(file)).unwrap();
    }
    fs::write(folder.path().join("tokenizer_config.json"), settings.to_string()).unwrap();
    let tokenizer = tokenizer(folder.path());
    let tools = [json!({"function": {"name": "f"}})];
    let (conversation, mut ids) = tokenizer.converse(&json!("Hi"), "Dark.", "", &tools).unwrap();
    ids.push(tokenizer.end_ids()[0]);
    ids.extend(conversation.after(&ids, &[(Some("f".into()), "seven".into())]).unwrap());
    assert_eq!(ids.iter().filter(|id| tokenizer.end_ids().contains(id)).count(), 1);
    tokenizer.decode(&ids).unwrap()
}

#[test]
fn tools_reach_the_model_whatever_its_template_knows_of_them() {
    let turns = |body: &str| {
        format!(
            "{{% for m in messages %}}{body}{{% if m.role == 'assistant' %}}{{{{ eos_token }}}}\
             {{% endif %}};{{% endfor %}}assistant:"
        )
    };
    let plain = turns("{{ m.role }}:{{ m.content }}");
    let knowing = format!("{{% if tools %}}{{{{ tools | tojson }}}}{{% endif %}}{plain}");
    let own = r#"[{"function": {"name": "f"}}]user:Hi

Dark.;assistant:;tool:seven;assistant:"#;
    assert_eq!(after_a_call(json!({"chat_template": knowing})), own);
    let both = json!({"default": plain, "tool_use": knowing});
    assert_eq!(after_a_call(json!({"chat_template": both})), own);

    let described = "You can use these tools:\n{\"name\":\"f\"}\nTo use one, write \
        <tool_call>{\"name\": \"NAME\", \"arguments\": {...}}</tool_call>\n\nHi\n\nDark.";
    let response = "<tool_response>\nseven\n</tool_response>";
    for other in ["", "{{ raise_exception('no such role') }}"] {
        let body = format!(
            "{{% if m.role == 'tool' %}}{other}{{% else %}}{{{{ m.role }}}}:{{{{ m.content }}}}{{% endif %}}"
        );
        let found = after_a_call(json!({"chat_template": turns(&body)}));
        assert_eq!(found, format!("user:{described};assistant:;user:{response};assistant:"));
    }
    assert_eq!(after_a_call(json!({})), format!("{described}\n{response}\n"));
}

#[test]
#[ignore = "needs Python, with transformers and TRL"]
fn published_templates_agree_with_transformers() {
    let folder = TempDir::new().unwrap();
    let python = std::env::var("ROLLGRAPH_PYTHON");
    let mut script = Command::new(python.as_deref().unwrap_or("python3"));
    script.arg(repository("tests/golden/conversations.py")).arg(folder.path());
    assert!(script.status().unwrap().success());
    let cases = fs::read_to_string(folder.path().join("cases.json")).unwrap();
    let cases = serde_json::from_str::<Vec<Value>>(&cases).unwrap();
    let mut wrong = Vec::new();
    assert!(cases.len() >= 10);
    for case in &cases {
        let tokenizer = tokenizer(&folder.path().join(case["template"].as_str().unwrap()));
        let tools = case["tools"].as_array().unwrap();
        let (conversation, mut ids) = tokenizer.converse(&case["prompt"], "", "", tools).unwrap();
        let turns: Vec<(Vec<u32>, Vec<_>)> = serde_json::from_value(case["turns"].clone()).unwrap();
        for ((turn, observations), city) in turns.into_iter().zip(["Oslo", "Tromsø"]) {
            let text = tokenizer.decode_keeping(&turn, MARKERS).unwrap();
            let message = AssistantMessage::parse(&text, tools);
            if !tools.is_empty() {
                let due = json!(["", [["weather", {"city": city}]]]);
                assert_eq!(json!([message.content, message.tool_calls]), due, "{text}");
            }
            ids.extend([turn.clone(), conversation.after(&turn, &observations).unwrap()].concat());
        }
        if case["ids"] != json!(ids) {
            let due: Vec<u32> = serde_json::from_value(case["ids"].clone()).unwrap();
            wrong.push((&case["template"], [ids, due].map(|ids| tokenizer.decode(&ids).unwrap())));
        }
    }
    assert!(wrong.is_empty(), "{wrong:#?}");
}
