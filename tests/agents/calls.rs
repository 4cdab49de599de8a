//! A turn's reasoning, content and calls, in each family's syntax, whole and streamed.

use rollgraph_environment::{AssistantMessage, MARKERS};
use serde_json::{Value, json};

use crate::agents::tools::{start, told};

fn tools() -> [Value; 1] {
    let properties = json!({
        "s": {"type": "string"},
        "b": {"type": "boolean"},
        "l": {"anyOf": [{"type": "array"}, {"type": "null"}]},
    });
    [json!({"function": {"name": "f", "parameters": {"properties": properties}}})]
}

/// Parses `text`, and checks that each of its beginnings streams only what the whole turn has.
fn streamed(text: &str, tools: &[Value]) -> AssistantMessage {
    let whole = AssistantMessage::parse(text, tools);
    for end in (0..=text.len()).filter(|end| text.is_char_boundary(*end)) {
        let part = AssistantMessage::parse_partial(&text[..end], tools);
        let is_prefix = whole.content.starts_with(&part.content)
            && whole.reasoning.starts_with(&part.reasoning);
        assert!(is_prefix, "{text:?} up to {end}: {part:?}, then {whole:?}");
    }
    whole
}

#[test]
fn each_family_reasons_speaks_and_calls() {
    let arguments = json!({"s": "a, \"b\"\nc", "b": true, "l": [1.5, {"k": null}]});
    let call = json!({"name": "f", "arguments": arguments});
    let xml = "<function=f>\n<parameter=s>\na, \"b\"\nc\n</parameter>\n<parameter=b>\nTrue\n\
        </parameter>\n<parameter=l>\n[1.5, {\"k\": null}]\n</parameter>\n</function>";
    let python = r#"f(s='a, "b"\nc', b=True, l=[1.5, {'k': None}])"#;
    let gemma = "call:f{s:<|\"|>a, \"b\"\nc<|\"|>,b:true,l:[1.5,{k:null}]}";
    for (text, calls) in [
        (format!("<think>\nHm.\n</think>\n\nWait,\n<tool_call>\n{call}\n</tool_call>"), 1),
        (format!("<think>Hm.</think>Wait, <|tool_call|>[{call}, {call}]<|/tool_call|>"), 2),
        (format!("<think>Hm.</think>Wait,\n\n<tool_call>\n{xml}\n</tool_call>"), 1),
        (format!("<think>Hm.</think>Wait, [{python}, {python}]"), 2),
        (format!("<think>Hm.</think>Wait,<function_calls>{python}\n{python}</function_calls>"), 2),
        (format!("[THINK]Hm.[/THINK]Wait,[TOOL_CALLS]f[ARGS]{arguments}"), 1),
        (format!("[THINK]Hm.[/THINK]Wait,[TOOL_CALLS]f[CALL_ID]a1b2c3d4e[ARGS]{arguments}"), 1),
        (format!("<|channel>thought\nHm.\n<channel|>Wait,<|tool_call>{gemma}<tool_call|>"), 1),
        (
            format!(
                "<|channel|>analysis<|message|>Hm.<|start|>assistant<|channel|>commentary<|message|>\
                 Wait,<|start|>assistant<|channel|>commentary to=functions.f <|constrain|>json\
                 <|message|>{arguments}"
            ),
            1,
        ),
    ] {
        let AssistantMessage { reasoning, content, tool_calls } = streamed(&text, &tools());
        let due = json!(["Hm.", "Wait,", vec![json!(["f", arguments]); calls]]);
        assert_eq!(json!([reasoning, content, tool_calls]), due, "{text}");
    }
}

#[test]
fn text_that_is_no_call_stays_whole() {
    let call = r#"{"name": "f", "arguments": {}}"#;
    assert_eq!(streamed(call, &[]).content, call);
    for text in
        [" Hi \n", "[g(x=1)]", "<tool_call>{\"name\": \"f\"", r#"{"name":"f","arguments":1}"#]
    {
        assert_eq!(
            streamed(text, &tools()),
            AssistantMessage { content: text.into(), ..Default::default() }
        );
    }
    assert_eq!(
        streamed(&format!("Before {call} and after."), &tools()).content,
        "Before\nand after."
    );
    let unfinished = streamed(&format!("<think>{call}"), &tools());
    assert_eq!(unfinished, AssistantMessage { reasoning: call.into(), ..Default::default() });
    assert_eq!(AssistantMessage::parse_partial("It is sunny to", &tools()).content, "It is sunny");
    assert_eq!(AssistantMessage::parse_partial("<think>So {1} </th", &[]).reasoning, "So {1}");
}

#[test]
fn an_episode_reads_calls_from_the_marked_text() {
    let (mut play, _) = start("calculator", json!({})).unwrap();
    for (marked, due) in [
        (
            r#" to=functions.calculator<|channel|>commentary json<|message|>{"expression": "6*7"}"#,
            "42",
        ),
        (
            "<|channel|>commentary to=functions.calculator<|message|>6*7",
            "Error: the arguments must be a JSON object",
        ),
        ("<|tool_call>call:calculator{expression:<|\"|>6*7<|\"|>}<tool_call|>", "42"),
        (
            "<|tool_call>call:calculator{expression:6*7}<tool_call|>",
            "Error: the call cannot be read",
        ),
    ] {
        assert_eq!(told(&play.marked_turn("", marked)), due);
    }
    assert!(play.marked_turn("", "<|channel|>analysis<|message|><calculator>1</calculator>").done);
}

/// `FUZZ_INPUTS` raises the number of turns.
#[test]
fn a_streamed_turn_takes_nothing_back() {
    let pieces = r#"{"name": "f", "arguments": {}}§f§f(§s=§'§"§\§call:f§{§}§{}§[§]§(§)§,§:§ §
§é§word§1§<§thought§analysis§final§to=§functions.f§<function=f>§</function>"#;
    let pieces: Vec<&str> = pieces.split('§').chain(MARKERS.iter().copied()).collect();
    let mut rng = fastrand::Rng::with_seed(1);
    let mut calls = 0;
    for _ in 0..std::env::var("FUZZ_INPUTS").map_or(2000, |count| count.parse().unwrap()) {
        let text: String = (0..rng.usize(..9)).map(|_| *rng.choice(&pieces).unwrap()).collect();
        calls += streamed(&text, &tools()[..rng.usize(..2)]).tool_calls.len();
    }
    assert!(calls > 20, "{calls}");
    let deep = format!("[f(l={}", "[".repeat(5000));
    assert_eq!(AssistantMessage::parse(&deep, &tools()).content, deep);
}

#[test]
fn a_tagged_string_keeps_its_line_breaks_and_its_type() {
    let properties = json!({"s": {"type": "string"}, "o": {"type": ["string", "null"]}});
    let tools = [json!({"function": {"name": "f", "parameters": {"properties": properties}}})];
    let text =
        "<function=f><parameter=s>\n\na\n\n</parameter><parameter=o>\n12\n</parameter></function>";
    let calls = AssistantMessage::parse(text, &tools).tool_calls;
    assert_eq!(json!(calls), json!([["f", {"s": "\na\n", "o": "12"}]]));
}
