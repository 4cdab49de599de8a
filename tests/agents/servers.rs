//! MCP and OpenEnv servers. The ignored tests run servers made with the official packages, which
//! `requirements.txt` lists, under the interpreter that `ROLLGRAPH_PYTHON` names.

use std::io::{BufRead, BufReader};
use std::net::TcpListener;
use std::process::{Child, Command, Stdio};
use std::time::Duration;

use rollgraph_environment::{Environment, Feedback, Play, Task};
use serde_json::{Value, json};

use crate::agents::run::*;
use crate::agents::tools::{start, started, told};

fn python() -> String {
    std::env::var("ROLLGRAPH_PYTHON").unwrap_or("python3".into())
}

/// A script of `servers/` that serves HTTP at `address` until this is dropped.
struct Server {
    child: Child,
    address: String,
}

impl Server {
    fn start(script: &str) -> Self {
        let mut child = Command::new(python())
            .args([&repository(&format!("tests/agents/servers/{script}")), "http"])
            .envs([("GRADIO_ANALYTICS_ENABLED", "False"), ("FASTMCP_CHECK_FOR_UPDATES", "off")])
            .stdout(Stdio::piped())
            .spawn()
            .unwrap();
        let mut address = String::new();
        BufReader::new(child.stdout.as_mut().unwrap()).read_line(&mut address).unwrap();
        Self { child, address: address.trim().into() }
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        self.child.kill().unwrap();
        self.child.wait().unwrap();
    }
}

fn play(environment: &dyn Environment) -> Play {
    Play::start(environment, &Task::default()).unwrap().0
}

fn call(play: &mut Play, tool: &str, arguments: Value) -> Feedback {
    play.turn(&json!({"name": tool, "arguments": arguments}).to_string())
}

fn is_unscored(feedback: &Feedback) -> bool {
    feedback.done && feedback.reward.is_nan()
}

#[test]
fn a_server_that_is_not_there_is_named() {
    let closed = TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap();
    for (spec, cause) in [
        ("mcp:".into(), "`mcp` needs a server"),
        ("mcp:echo Hello".into(), "cannot use the MCP server `echo Hello`"),
        (format!("mcp:http://{closed}/mcp"), "cannot use the MCP server at http://127.0.0.1:"),
        (format!("mcp:http(http://{closed}, key_env=NO_SUCH_KEY)"), "holds no key"),
        (format!("mcp:http://me:secret@{closed}"), "the address holds a key"),
        (format!("openenv:ws://{closed}"), "cannot use the OpenEnv server at http://127.0.0.1:"),
        ("openenv:".into(), "the address is not valid"),
    ] {
        assert_refused(started(&spec, 5), cause);
    }
}

/// Checks the tools of `mcp_tools.py`, and ends with a call that crashes it.
fn check_mcp_tools(environment: &dyn Environment) {
    let (mut first, opening) = Play::start(environment, &Task::default()).unwrap();
    let add = &opening.tools[0]["function"];
    assert_eq!((&add["name"], &add["description"]), (&json!("add"), &json!("Adds two numbers.")));
    assert_eq!(add["parameters"]["required"], json!(["a", "b"]));
    let refused = call(&mut first, "add", json!({"a": "x", "b": 1}));
    assert!(refused.invalid && told(&refused).starts_with("Error: "), "{refused:?}");
    std::thread::scope(|scope| {
        let waiting = scope.spawn(|| call(&mut first, "wait", json!({"seconds": 600})));
        for a in 0..8 {
            scope.spawn(move || {
                let sum = call(&mut play(environment), "add", json!({"a": a, "b": 40}));
                assert_eq!(told(&sum), (a + 40).to_string());
            });
        }
        assert!(told(&waiting.join().unwrap()).contains("no answer came within 3s"));
    });
    assert_eq!(told(&call(&mut first, "wait", json!({"seconds": 0}))), "awake");
    let crashed = call(&mut first, "crash", json!({}));
    assert!(is_unscored(&crashed), "{crashed:?}");
}

#[test]
#[ignore = "needs Python, with mcp"]
fn official_mcp_server_over_stdio() {
    // A launcher may write to stdout before the server does.
    let script = repository("tests/agents/servers/mcp_tools.py");
    let environment = started(&format!("mcp:echo Starting; '{}' '{script}'", python()), 3).unwrap();
    check_mcp_tools(&*environment);
    assert_eq!(told(&call(&mut play(&*environment), "add", json!({"a": 1, "b": 2}))), "3");
}

#[test]
#[ignore = "needs Python, with mcp"]
fn official_mcp_server_over_http() {
    let server = Server::start("mcp_tools.py");
    let spec = format!("mcp:{}/mcp", server.address);
    assert_refused(started(&format!("mcp:{}/other", server.address), 3), "ends in `/mcp`");
    let environment = started(&spec, 3).unwrap();
    check_mcp_tools(&*environment);
    assert_refused(Play::start(&*environment, &Task::default()), "cannot use the MCP server at");
}

#[test]
#[ignore = "needs Python, with openenv"]
fn official_openenv_servers() {
    let server = Server::start("openenv_games.py");
    let spec = |path: &str| format!("openenv:{}/{path}", server.address);

    let (mut counting, opening) = start(&spec("text"), json!({"level": 3, "other": 1})).unwrap();
    assert_eq!((&opening.observation[..], opening.tools.len()), ("Level 3.", 0));
    assert_eq!(counting.turn("raise").errors, ["not now"]);
    // The model's turn outlasts the server's patience for the answer to a ping.
    std::thread::sleep(Duration::from_secs(3));
    let first = counting.turn("one");
    assert_eq!((told(&first), first.reward, first.done), ("Turn 1.".into(), 0.0, false));
    let last = counting.turn("two");
    assert_eq!((last.reward, last.done, last.success), (3.0, true, true));
    drop(counting);

    let (mut grid, opening) = start(&spec("grid"), json!({})).unwrap();
    assert_eq!(opening.observation, r#"{"x":0,"y":0}"#);
    assert_eq!(opening.tools[0]["function"]["description"], "Moves on the grid.");
    assert!(
        told(&call(&mut grid, "act", json!({"x": "far", "y": 0}))).contains("`x`: Input should")
    );
    assert!(grid.turn("North.").invalid);
    assert_eq!(told(&grid.turn(r#"{"x": 1, "y": 5}"#)), r#"{"x":1,"y":5}"#);
    assert_eq!(call(&mut grid, "act", json!({"x": 2, "y": 0})).reward, 1.0);

    let (mut shouting, opening) = start(&spec("tools"), json!({})).unwrap();
    assert_eq!(opening.observation, "Shout.");
    assert_eq!(opening.tools[0]["function"]["parameters"]["required"], json!(["text"]));
    assert_eq!(told(&call(&mut shouting, "shout", json!({"text": "hi"}))), "HI");
    assert!(call(&mut shouting, "shout", json!({"text": 1})).invalid);

    // Two replicas share the server's one session.
    let mut case = Case::new("agent_grpo", |_, _, _| unreachable!());
    case.rows = (1..3).map(|level| json!({"prompt": "Count.", "level": level})).collect();
    let case = case.set(&format!("environment={} prompts_per_step=2", spec("text")));
    let run = case.on(2, r#"default = { group = "all" }"#).unwrap();
    assert_eq!(run.column("reward"), [1.0, 1.0, 1.0, 1.0, 2.0, 2.0, 2.0, 2.0]);

    let impatient = started(&spec("text"), 1).unwrap();
    assert!(is_unscored(&play(&*impatient).turn("hang")));
}
