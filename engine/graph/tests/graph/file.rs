//! Reading and writing files.

use std::path::Path;

use rollgraph_graph::{Graph, place};

use crate::toy::GRAPH;

#[test]
fn a_graph_is_written_as_a_person_would() {
    assert_eq!(Graph::from_toml(GRAPH, "toy.toml").unwrap().to_toml(), GRAPH);
}

#[test]
fn any_usual_encoding_is_read() {
    let windows = format!("\u{feff}{}", GRAPH.replace('\n', "\r\n"));
    let expected = Graph::from_toml(GRAPH, "toy.toml").unwrap();
    assert_eq!(Graph::from_toml(&windows, "toy.toml").unwrap(), expected);

    let name = format!("encoding-{}.toml", std::process::id());
    let path = Path::new(env!("CARGO_TARGET_TMPDIR")).join(name);
    let read = |bytes: Vec<u8>| {
        std::fs::write(&path, bytes).unwrap();
        Graph::read(&path, &[]).map_err(|error| error.to_string())
    };
    assert_eq!(read(windows.clone().into_bytes()).unwrap(), expected);
    for unit in [u16::to_le_bytes, u16::to_be_bytes] {
        assert_eq!(read(windows.encode_utf16().flat_map(unit).collect()).unwrap(), expected);
    }
    assert!(read(vec![0xff, 0xfe, 0x41]).unwrap_err().contains("not text"));
    assert!(read(vec![0xc3, 0x28]).unwrap_err().contains("not text"));
    assert!(read(vec![b'#'; 2 << 20]).unwrap_err().contains("larger than 1 MiB"));
    std::fs::remove_file(&path).unwrap();
    assert!(Graph::read(&path, &[]).unwrap_err().to_string().starts_with("cannot read"));
}

#[test]
fn places_count_characters() {
    let text = "\u{feff}a\r\néb";
    for (offset, expected) in
        [(0, "1:1"), (3, "1:1"), (6, "2:1"), (7, "2:1"), (8, "2:2"), (99, "2:3")]
    {
        assert_eq!(place(text, "f", offset), format!("f:{expected}"));
    }
}
