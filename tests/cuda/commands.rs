//! The commands besides `run`, on several GPUs and under a launcher.

use std::fs;
use std::process::Command;

use serde_json::Value;

use crate::cuda::stand_ins::{Watched, calls, launched, on_stand_ins, one_step};
use crate::placement::results::Results;
use crate::resume::run::{BINARY, Run, assert_says, exits};

const TASK: &str = "--model base --data data.jsonl --reward regex:e --set max_new_tokens=3";
const SMALL: &str = "--set prompts_per_step=2 --set samples_per_prompt=2";

fn command(run: &Run, line: &str) -> Command {
    let mut command = on_stand_ins(run, Command::new(BINARY));
    command.args(line.split_whitespace());
    command
}

fn stdout(run: &Run, line: &str) -> String {
    let output = command(run, line).output().unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8(output.stdout).unwrap()
}

fn assert_each_placement_was_timed(run: &Run) {
    let rows: Vec<Value> =
        serde_json::from_slice(&fs::read(run.path("out/bench.json")).unwrap()).unwrap();
    assert_eq!(
        Vec::from_iter(rows.iter().map(|row| &row["placement"])),
        ["colocated", "split", "auto"]
    );
    for row in rows {
        let is_positive = |key: &str| row[key].as_f64().is_some_and(|value| value > 0.0);
        assert!(
            ["step_seconds", "predicted_seconds", "peak_bytes"].into_iter().all(is_positive),
            "{row}"
        );
    }
}

#[test]
fn doctor_checks_each_gpu_in_its_own_process() {
    let run = Run::new("grpo");
    let text = stdout(&run, "doctor --devices cuda:0-1 --parts collectives --precision f32");
    assert_says(&text, &["device 0", "device 1", "stand-in", "all-reduce", "all 6 checks passed"]);
    let closed = calls(&run, "closed");
    assert!(closed.len() == 2 && closed[0].0 != closed[1].0, "{closed:?}");
}

#[test]
fn doctor_takes_no_more_of_a_gpu_than_it_is_given() {
    let run = Run::new("grpo");
    let text = stdout(&run, "doctor --devices cuda:0 --parts libraries --memory 400MB --json");
    let lines = text.lines().map(|line| serde_json::from_str::<Value>(line).unwrap());
    let free_bytes = Vec::from_iter(lines.filter_map(|line| line["free_bytes"].as_u64()));
    assert!(matches!(free_bytes[..], [300_000_000..=400_000_000]), "{text}");
    let refusal = exits(2, Command::new(BINARY).args(["doctor", "--memory", "400MB"]));
    assert_says(&refusal, &["`--memory` limits what is taken of GPUs"]);
}

#[test]
fn eval_gives_on_two_gpus_what_it_does_on_the_cpu() {
    let run = Run::new("grpo");
    let line = format!("eval {TASK} --precision f32 --json");
    assert_eq!(stdout(&run, &format!("{line} --devices cuda:0-1")), stdout(&run, &line));
    assert_eq!(calls(&run, "closed").len(), 2);
}

#[test]
fn bench_times_each_placement_on_gpus() {
    let run = Run::new("grpo");
    let text =
        stdout(&run, &format!("bench grpo {TASK} {SMALL} --devices cuda:0-1 --steps 1 --out out"));
    assert_eq!(text.matches("step s").count(), 1, "{text}");
    assert_each_placement_was_timed(&run);
}

#[test]
fn auto_plans_for_gpus() {
    let run = Run::new("grpo");
    Watched::start(&mut one_step(&run, "--devices cuda:0-1 --placement auto")).exits(0);
    Results::read(&run.path("out")).assert_agrees_with(&run.finish("cpu", "--steps 1"), "auto");
    let plan = stdout(&run, &format!("plan grpo {TASK} {SMALL} --devices cuda:0-1"));
    assert_says(&plan, &["2 × a stand-in for a GPU", "[groups]"]);
}

#[test]
fn bench_and_auto_work_under_a_launcher() {
    // On CPUs, the machine's profile is shared with the other tests that need it.
    let cache = env!("CARGO_TARGET_TMPDIR");
    for devices in ["cuda", "cpu:1"] {
        let run = Run::new("grpo");
        let bench = |_| {
            // In the precision of `auto` below, since each precision has a profile of its own.
            let flags = format!("--devices {devices} --precision f32 --steps 1 --out out");
            let line = format!("bench grpo {TASK} {SMALL} {flags}");
            let mut command = command(&run, &line);
            command.env("XDG_CACHE_HOME", cache);
            command
        };
        launched(2, bench).into_iter().for_each(|rank| drop(rank.exits(0)));
        assert_each_placement_was_timed(&run);

        fs::remove_dir_all(run.path("out")).unwrap();
        let auto = |_| {
            let mut command = one_step(&run, &format!("--devices {devices} --placement auto"));
            command.env("XDG_CACHE_HOME", cache);
            command
        };
        launched(2, auto).into_iter().for_each(|rank| drop(rank.exits(0)));
        Results::read(&run.path("out"))
            .assert_agrees_with(&run.finish("cpu", "--steps 1"), devices);
    }
}
