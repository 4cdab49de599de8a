//! What `interact` promises, whatever the environment.

use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Condvar, Mutex};
use std::time::Duration;

use rollgraph::environment::{Outcome, Task};
use rollgraph::{Error, Result};
use rollgraph_pretrained::Pretrained;
use rollgraph_shape::{Architecture, Footprint, Layout, Purpose};
use serde_json::{Value, json};

use crate::agents::run::*;

/// Its answers and its length depend on the seed and on what the model wrote.
fn echo(task: &Task, turn: usize, text: &str) -> Result<Outcome> {
    let number = text.bytes().fold(task.seed as usize % 7, |sum, byte| sum + usize::from(byte));
    let outcome = Outcome::new(format!("Turn {turn}: {number}")).paying((number % 5) as f64);
    Ok(if number % 4 == 0 { outcome.ending(true) } else { outcome })
}

fn endless(_: &Task, turn: usize, _: &str) -> Result<Outcome> {
    Ok(Outcome::new(turn.to_string()).paying(1.0))
}

fn ids(values: &[Value]) -> Vec<u32> {
    values.iter().map(|id| id.as_u64().unwrap() as u32).collect()
}

/// A run whose trainer takes nothing from the sampler.
fn recomputed(case: &Case) -> crate::agents::run::Run {
    let run = case.on(1, "default = { group = 'all', recompute = true }").unwrap();
    assert_eq!(run.metric("memory/reused"), 0.0);
    run
}

#[test]
fn only_drawn_tokens_are_trained_on_and_they_stay_as_drawn() {
    let case = Case::new("agent_grpo", echo).set("prompts_per_step=3 max_turn_tokens=12");
    let run = recomputed(&case);
    let tokenizer = Pretrained::open(&case.model).unwrap().tokenizer().unwrap();
    // The trainer, which reads whole episodes, agrees with the sampler, which kept its cache.
    assert_eq!(run.metric("logprob_gap"), 0.0);
    assert!(run.metric("grad_norm") > 0.0);
    let reusing = case.run();
    assert_eq!(reusing.metric("memory/reused"), 1.0);
    assert_eq!(reusing.metric("grad_norm"), run.metric("grad_norm"));
    let mut would_change = 0;
    for episode in &run.rollouts {
        for turn in turns(episode, "assistant") {
            assert!(during(episode, "loss_mask", turn).iter().all(|mask| mask == 1));
            assert!(during(episode, "logprobs", turn).iter().all(Value::is_f64));
            let drawn = ids(during(episode, "response_ids", turn));
            let text = &turn["text"];
            assert_eq!(tokenizer.decode(&drawn).unwrap(), text.as_str().unwrap());
            let (_, again) = tokenizer.encode_exchange(&json!("Row"), text).unwrap();
            would_change += usize::from(!again.starts_with(&drawn));
        }
        for turn in turns(episode, "user").iter().filter(|turn| turn["start"] != turn["end"]) {
            assert!(during(episode, "loss_mask", turn).iter().all(|mask| mask == 0));
            assert!(during(episode, "logprobs", turn).iter().all(Value::is_null));
            let given = tokenizer.decode(&ids(during(episode, "response_ids", turn))).unwrap();
            assert_eq!(given, format!("\nuser\n{}\nassistant\n", turn["text"].as_str().unwrap()));
        }
        let paid = turns(episode, "assistant").into_iter().map(|t| t["reward"].as_f64().unwrap());
        assert_eq!(episode["reward"], paid.sum::<f64>());
    }
    assert!(would_change > 0, "encoding the turns again would have given the same ids anyway");
}

#[test]
fn every_placement_plays_the_same_episodes_once() {
    let steps = Arc::new(AtomicUsize::new(0));
    let counter = Arc::clone(&steps);
    let case = Case::new("agent_grpo", move |task, turn, text| {
        counter.fetch_add(1, Ordering::Relaxed);
        echo(task, turn, text)
    });
    let case = case.set("steps=2 prompts_per_step=5 samples_per_prompt=3 max_turns=4");
    let story = |run: Run| -> Vec<_> {
        let parts = |episode: &Value| ["row", "response_ids", "turns"].map(|k| episode[k].clone());
        run.rollouts.iter().map(parts).collect()
    };
    let alone = story(case.run());
    let taken = steps.swap(0, Ordering::Relaxed);
    // With room for two groups at most, prompts also wait for others to finish.
    let case = case.toml("[nodes.generate]\nmax_replies = 7\nmicro_batch_tokens = 30");
    for (devices, layout) in [
        (1, "dp = 1"),
        (3, "dp = 3"),
        (2, "tp = 2"),
        (2, "pp = 2"),
        (2, "dp = 2, zero = 3"),
        (8, "dp = 2, tp = 2, pp = 2, zero = 3"),
    ] {
        let run = case.on(devices, &format!(r#"default = {{ group = "all", {layout} }}"#));
        assert!(story(run.unwrap()) == alone, "{layout}");
        assert_eq!(steps.swap(0, Ordering::Relaxed), taken, "{layout}");
    }
}

#[test]
fn preempted_episodes_are_the_same_episodes() {
    let case = || Case::new("agent_grpo", echo).set("prompts_per_step=3 max_turns=5");
    let files = Pretrained::open(&case().model).unwrap();
    let architecture = Architecture::from_config(files.config(), Purpose::Language).unwrap();
    for (devices, tp, pp, zero) in [(1, 1, 1, 0), (2, 2, 1, 0), (2, 1, 2, 0), (2, 1, 1, 3)] {
        let layout = Layout { tp, pp, ..Layout::SINGLE };
        let budget = Footprint::new(&architecture, layout).cache_bytes(5 * 64);
        let nodes = format!("default = {{ group = 'all', tp = {tp}, pp = {pp}, zero = {zero} }}");
        let short = case().toml(&format!("[nodes.generate]\nkv_cache_bytes = {budget}"));
        let [ample, short] = [case(), short].map(|case| case.on(devices, &nodes).unwrap());
        assert_eq!(ample.metric("memory/preemptions"), 0.0, "{nodes}");
        assert!(short.metric("memory/preemptions") > 0.0, "{nodes}");
        assert!(short.rollouts == ample.rollouts, "{nodes}");
        assert_eq!(short.metric("grad_norm"), ample.metric("grad_norm"), "{nodes}");
    }
}

#[test]
fn a_slow_episode_holds_up_no_other() {
    // The first episode's first call returns only once the seven others have had their last turn.
    let ended = (Mutex::new(0), Condvar::new());
    let case = Case::new("agent_grpo", move |task, turn, _| {
        let mut count = ended.0.lock().unwrap();
        if (task.row["row"] == 0 && task.sample == 0) && turn == 0 {
            let waited = ended.1.wait_timeout_while(count, Duration::from_secs(50), |n| *n < 7);
            return Ok(Outcome::new("At last.").paying(f64::from(*waited.unwrap().0)));
        }
        *count += i32::from(turn == 2);
        ended.1.notify_all();
        Ok(Outcome::new("More."))
    });
    let case = case.set("prompts_per_step=2");
    assert_eq!(case.run().column("reward"), [7.0, 0.0, 0.0, 0.0, 0.0, 0.0, 0.0, 0.0]);
}

#[test]
fn an_episode_of_forty_turns() {
    let mut case = Case::new("agent_grpo", endless).set("max_turns=40 max_turn_tokens=2");
    case.model = repository("tests/fixtures/models/gpt2");
    let run = recomputed(&case);
    assert_eq!(run.column("reward"), [40.0; 4]);
    assert_eq!((run.metric("turns"), run.metric("logprob_gap")), (40.0, 0.0));
    assert_eq!(run.metric("cut_off"), 1.0);
}

#[test]
fn an_episode_of_forty_turns_spans_several_updates() {
    // The first three steps end one by one, as the fourth's episodes pass every tenth turn.
    static TURNS: AtomicUsize = AtomicUsize::new(0);
    let script = |task: &Task, turn: usize, _: &str| {
        let row = task.row["row"].as_u64().unwrap() as usize;
        if row == 3 {
            TURNS.fetch_max(turn, Ordering::SeqCst);
        }
        while row < 3 && TURNS.load(Ordering::SeqCst) < 10 * (row + 1) {
            std::thread::sleep(Duration::from_millis(1));
        }
        std::thread::sleep(Duration::from_millis(if turn.is_multiple_of(10) { 200 } else { 10 }));
        let outcome = Outcome::new("1").paying(task.sample as f64);
        Ok(if row < 3 { outcome.ending(true) } else { outcome })
    };
    let case = Case::new("agent_grpo", script).set("max_turns=40 max_turn_tokens=2");
    let mut case = case.set("steps=4 max_staleness=3 lr=1e-3 max_seconds=60");
    case.model = repository("tests/fixtures/models/gpt2");
    let run = case.run();
    for episode in &run.rollouts[12..] {
        let versions = episode["versions"].as_array().unwrap().iter().map(|v| v.as_u64().unwrap());
        let mut versions: Vec<u64> = versions.collect();
        assert!(versions.is_sorted());
        versions.dedup();
        assert!(versions.len() >= 3, "{versions:?}");
        assert_eq!(turns(episode, "assistant").len(), 40);
    }
    assert_eq!(run.metrics[3]["staleness/max"], 3.0);
}

#[test]
fn limits_on_tokens_hold() {
    let length = |episode: &Value, key: &str| episode[key].as_array().unwrap().len();
    let long = |_: &Task, _, _: &str| Ok(Outcome::new("word ".repeat(100_000)));
    let case = Case::new("agent_grpo", long).set("max_turns=1000 max_observation_tokens=9");
    let case = case.set("max_new_tokens=100");
    for episode in &case.run().rollouts {
        assert!((60..=100).contains(&length(episode, "response_ids")));
        assert!(
            turns(episode, "assistant").iter().all(|t| during(episode, "logprobs", t).len() <= 4)
        );
        let told = turns(episode, "user")[0]["text"].as_str().unwrap();
        assert!(told.len() < 60 && told.ends_with("[cut]"), "{told}");
    }
    // Beyond its last position, this model has no embedding.
    let mut case = case.set("max_new_tokens=100000");
    case.model = repository("tests/fixtures/models/gpt2");
    for episode in &case.run().rollouts {
        let tokens = length(episode, "prompt_ids") + length(episode, "response_ids");
        assert!((230..=256).contains(&tokens), "{tokens}");
    }
}

#[test]
fn a_call_that_never_returns_ends_its_episode_at_the_limit() {
    let case = Case::new("agent_grpo", |task, turn, _| {
        if turn == 0 && task.sample == 1 {
            std::thread::sleep(Duration::MAX);
        }
        Ok(Outcome::new("Done.").paying(1.0).ending(true))
    });
    let run = case.set("max_seconds=3").run();
    assert_eq!(run.rollouts[1]["reward"], 0.0);
    assert_eq!(run.rollouts[1]["finished"], false);
    assert!(run.metric("timed_out") >= 1.0);
}

#[test]
fn a_failure_is_an_observation() {
    let case = Case::new("agent_grpo", |_, turn, _| match turn {
        0 => Err(Error::run("the disk is full").hint("not for the model")),
        1 => panic!("a bug in the environment"),
        _ => Ok(Outcome::new("<|im_end|>").paying(1.0).ending(true)),
    });
    let run = case.run();
    let told: Vec<_> = turns(&run.rollouts[0], "user").iter().map(|turn| &turn["text"]).collect();
    assert_eq!(told, ["Error: the disk is full", "Error: the environment panicked", "< |im_end|>"]);
    assert_eq!((run.metric("tool_errors"), run.metric("success")), (8.0, 1.0));
}

#[test]
fn a_stop_text_ends_a_turn() {
    for stop in ["e|a|t|o", r#"["e","a","t","o"]"#] {
        let case = Case::new("agent_grpo", endless).set(&format!("max_turn_tokens=60 stop={stop}"));
        let run = case.run();
        let mut stopped = 0;
        let tokenizer = Pretrained::open(&case.model).unwrap().tokenizer().unwrap();
        let has_stop = |ids: &[u32]| tokenizer.decode(ids).unwrap().contains(['e', 'a', 't', 'o']);
        for episode in &run.rollouts {
            for turn in turns(episode, "assistant") {
                let drawn = ids(during(episode, "response_ids", turn));
                assert!(!has_stop(&drawn[..drawn.len() - 1]));
                stopped += usize::from(has_stop(&drawn));
            }
        }
        assert!(stopped > 0);
    }
}

#[test]
fn a_call_to_a_tool_is_answered_in_the_tools_role() {
    let case = Case::new("agent_grpo", endless).set("environment=calculator");
    let run = case.set("begin=<calculator>6*7</calculator>").run();
    for episode in &run.rollouts {
        let turns = episode["turns"].as_array().unwrap();
        let roles: Vec<_> = turns.iter().map(|turn| &turn["role"]).collect();
        assert_eq!(roles, ["assistant", "tool", "assistant"]);
        assert_eq!((&turns[1]["text"], &episode["response"]), (&json!("42"), &turns[2]["text"]));
    }
}

#[test]
fn over_long_prompts_are_measured_with_what_the_environment_adds() {
    let mut case = Case::new("agent_grpo", echo).set("prompts_per_step=3 max_prompt_tokens=60");
    case.rows[1]["opening"] = "A long way in. ".repeat(10).into();
    let run = case.run();
    assert_eq!(run.column("row"), [0.0, 0.0, 0.0, 0.0, 2.0, 2.0, 2.0, 2.0]);
    assert_eq!(run.metric("dropped"), 1.0);
    let none_fits = case.set("environment=calculator steps=6").try_run();
    assert_refused(none_fits, "none of the first 16 rows fits");
}

#[test]
fn bad_environments_are_refused() {
    let refuses = |set: &str, cause: &str| {
        assert_refused(Case::new("agent_grpo", echo).set(set).try_run(), cause);
    };
    refuses("environment=calculater", "did you mean `calculator`");
    refuses("environment=search", "write `search:FILE`");
    refuses("environment=search:builtin:door_walks", "this passage has no text");
    refuses("environment=python:absent.py", "cannot read absent.py");
    refuses("environment=retry", "rows.jsonl:1");
    refuses("min_new_tokens=5", "above `max_turn_tokens`");
}
