use serde_json::json;

use super::*;

fn with_template(source: &str) -> Result<Tokenizer> {
    let folder = copy("gpt2");
    fs::write(folder.path().join("chat_template.jinja"), source).unwrap();
    open(&folder).tokenizer()
}

fn render(source: &str) -> Result<String> {
    let tokenizer = with_template(source)?;
    let data = json!({ "z": "<é>", "a": [1, 1e-5, {}] });
    let prompt = json!([{ "role": "user", "content": " Hi ", "data": data }]);
    tokenizer.decode(&tokenizer.encode_prompt(&prompt)?)
}

#[test]
fn templates_run_as_in_python() {
    for (source, expected) in [
        ("  {% if true %}\n{{ messages[0].content.strip().upper() }}\r\n  {% endif %}\n", "HI\n"),
        ("a {%- generation %}b{% endgeneration -%} c", "abc"),
        ("{{ tools is none }} {{ eos_token[2:5] }}", "True end"),
        ("{{ tools is iterable }} {{ messages is iterable }}", "False True"),
        ("{{ messages[0].data | tojson }}", r#"{"z": "<é>", "a": [1, 1e-05, {}]}"#),
        ("{{ [1, [2]] | tojson(indent=1) }}", "[\n 1,\n [\n  2\n ]\n]"),
        (
            "{{ messages[0].data | tojson(sort_keys=true, ensure_ascii=true, separators=(',', ':')) }}",
            r#"{"a":[1,1e-05,{}],"z":"<\u00e9>"}"#,
        ),
        ("{{ strftime_now('%d %b %Y') | length }}", "11"),
        (
            "{{ strftime_now('%A %-d %B')[:9] is lower }} {{ strftime_now('%z %%') }}",
            "False +0000 %",
        ),
    ] {
        assert_eq!(render(source).unwrap(), expected, "{source}");
    }
}

#[test]
fn a_failing_template_is_bad_input() {
    assert_refused(render("{{ raise_exception('roles must alternate') }}"), "roles must alternate");
    assert_refused(render("{% if %}"), "chat template");
    let endless = "{% for a in range(9999) %}{% for b in range(9999) %}{% set c = b %}{% endfor %}{% endfor %}";
    assert_refused(render(endless), "does not finish");
}

#[test]
fn a_template_is_found_wherever_it_is_kept() {
    let listed =
        json!([{ "name": "tools", "template": "B" }, { "name": "default", "template": "A" }]);
    for (file, template) in [
        ("tokenizer_config.json", json!("A")),
        ("tokenizer_config.json", listed),
        ("chat_template.json", json!("A")),
    ] {
        let folder = copy("gpt2");
        fs::write(folder.path().join(file), json!({ "chat_template": template }).to_string())
            .unwrap();
        let tokenizer = open(&folder).tokenizer().unwrap();
        assert_eq!(tokenizer.decode(&tokenizer.encode_prompt(&json!("Hi")).unwrap()).unwrap(), "A");
    }
}

#[test]
fn an_opening_that_finished_turns_lack_is_left_out_of_an_exchange() {
    let tokenizer = with_template(
        "{% for m in messages %}{{ m.role }}: {{ m.content }};{% endfor %}\
         {% if add_generation_prompt %}assistant: <think>{% endif %}",
    )
    .unwrap();
    let exchanges = ["the end", "<think>so", "?"].map(|reply| {
        let (before, after) = tokenizer.encode_exchange(&json!("Hi"), &json!(reply)).unwrap();
        let whole = tokenizer.decode(&[before.clone(), after].concat()).unwrap();
        assert_eq!(whole, format!("user: Hi;assistant: {reply};"));
        before
    });
    assert!(exchanges.iter().all(|prompt| *prompt == exchanges[0]));
}
