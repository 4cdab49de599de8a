//! The operators that give the same tokens another context: `mismatch` and `unfold`.

use std::sync::Arc;

use rollgraph_error::Result;
use rollgraph_graph::{Key, Kind, Level, Output, Signature, Spread};
use rollgraph_runtime::{Context, Registry, Sequence};

pub(crate) fn register(registry: &mut Registry) {
    let responses = || Key::column("sequences", "The responses", Kind::Sequences);
    let signature =
        Signature::new("mismatch", "Gives each prompt the responses of the previous prompt")
            .key(responses())
            .output(Output::sequences(
                "mismatched",
                "The moved responses; the first prompt gets those of the last",
            ));
    registry.add(signature, |setup| {
        let positions = setup.positions();
        Ok(move |context: &mut Context| mismatch(context, positions))
    });

    let about = "Counts each prompt, but for its first token, as part of its responses, so that losses cover it";
    let signature = Signature::new("unfold", about)
        .spread(Spread::Groups)
        .key(responses())
        .output(Output::sequences("unfolded", "The responses, with their prompts' tokens in front"))
        .output(Output::number(
            "in_reply",
            "The response mask: 1 for the response's own tokens, 0 for the prompt's",
            Level::Token,
        ));
    registry.add(signature, |setup| {
        let tokenizer = setup.tokenizer()?;
        Ok(move |context: &mut Context| unfold(context, |ids| tokenizer.decode(ids)))
    });
}

fn mismatch(context: &mut Context, positions: usize) -> Result<()> {
    let mut groups = context.sequences("sequences")?;
    groups.iter().flatten().try_for_each(Sequence::require_one_part)?;
    let mut filled: Vec<&mut Vec<Sequence>> = groups.iter_mut().filter(|g| !g.is_empty()).collect();
    let mut previous = filled.last().map(|group| group.to_vec()).unwrap_or_default();
    for group in &mut filled {
        let prompt = Arc::clone(&group[0].prompt);
        let moved = |response: Sequence| {
            let mut ids = response.ids;
            ids.truncate(positions.saturating_sub(prompt.ids.len()));
            let mut sequence = Sequence::new(&prompt, ids, response.text);
            sequence.temperature = response.temperature;
            sequence
        };
        previous = std::mem::replace(*group, previous.into_iter().map(moved).collect());
    }
    context.put_sequences("mismatched", groups)
}

fn unfold(context: &mut Context, decode: impl Fn(&[u32]) -> Result<String>) -> Result<()> {
    let mut groups = context.sequences("sequences")?;
    let mut in_reply = Vec::new();
    for sequence in groups.iter_mut().flatten() {
        sequence.require_one_part()?;
        let mut prompt = (*sequence.prompt).clone();
        let mut ids = prompt.ids.split_off(1);
        in_reply.extend(ids.iter().map(|_| 0.0).chain(sequence.learned().map(f64::from)));
        ids.extend(&sequence.ids);
        let text = decode(&ids)?;
        let mut whole = Sequence::new(&Arc::new(prompt), ids, text);
        whole.finished = sequence.finished;
        whole.temperature = sequence.temperature;
        *sequence = whole;
    }
    context.put_sequences("unfolded", groups)?;
    context.put_numbers("in_reply", in_reply)
}
