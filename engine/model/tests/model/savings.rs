//! Each way of doing less work, against the plain passes that are held against transformers.

use rollgraph_shape::{Footprint, Layout, Tokens};

use super::*;

/// Prompts that begin alike, with replies that do so too.
fn tree(ids: &[u32]) -> Vec<(Vec<u32>, Vec<u32>)> {
    let (long, short) = (ids.repeat(2), [&ids[..20], &[9, 9]].concat());
    let pairs: [(&[u32], &[u32]); 6] = [
        (&long[..70], &[5, 6, 7, 8, 9]),
        (&long[..70], &[5, 6, 4, 4]),
        (&long[..70], &[5, 6, 4, 4]),
        (&short, &[1, 2, 3]),
        (&long[..66], &long[66..73]),
        (&[3], &[4]),
    ];
    pairs.map(|(prompt, reply)| (prompt.to_vec(), reply.to_vec())).into()
}

fn sequences(texts: &[(Vec<u32>, Vec<u32>)]) -> Vec<Sequence<'_>> {
    let each = texts.iter();
    each.map(|(prompt, response)| Sequence { prompt, response, temperature: TEMPERATURE }).collect()
}

/// The gradient of a loss with `slope` for each token, and the rows that were reused and in all.
fn gradient(
    (model, weights): (&Model, &mut Weights),
    batches: &[Vec<Sequence>],
    room: usize,
    slope: impl Fn(usize) -> f32,
) -> (Vec<f64>, (usize, usize)) {
    let (mut optimizer, mut tokens) = (Optimizer::new(&model.mesh, weights), 0..);
    let loss = |_, scores: &Scores| {
        let logprob = Vec::from_iter(tokens.by_ref().take(scores.logprob.len()).map(&slope));
        Ok(Scores { entropy: logprob.clone(), logprob, value: Vec::new() })
    };
    let rows = accumulate_gradients(&model.mesh, (weights, &mut optimizer), batches, room, loss);
    model.step(weights, &mut optimizer, 0.0);
    (model.first_moments(weights, &optimizer).concat(), rows.unwrap())
}

fn wavy(token: usize) -> f32 {
    (token as f32 + 0.5).sin()
}

#[track_caller]
fn assert_alike(found: &[f64], due: &[f64]) {
    let error = norm(&Vec::from_iter(found.iter().zip(due).map(|(found, due)| found - due)));
    assert!(error < 1e-5 * norm(due), "{error} of {}", norm(due));
}

#[test]
fn a_shared_beginning_is_computed_once() {
    for_each_model(Precision::F32, |model| {
        let (texts, mut weights) = (tree(&model.ids), model.copy());
        let together = [sequences(&texts)];
        let apart = Vec::from_iter(together[0].iter().map(|sequence| vec![*sequence]));
        let scores = |batches| score(&model.mesh, &model.weights, batches).unwrap().logprob;
        assert_eq!(scores(&together), scores(&apart));
        let (shared, (_, rows)) = gradient((model, &mut weights), &together, usize::MAX, wavy);
        assert_eq!(rows, 74 + 1 + 4 + 2 + 1);
        assert_alike(&shared, &gradient((model, &mut weights), &apart, usize::MAX, wavy).0);
    });
}

#[test]
fn tokens_that_do_not_matter_are_left_out_of_the_backward_pass() {
    for_each_model(Precision::F32, |model| {
        let (texts, mut weights) = (tree(&model.ids), model.copy());
        let batches = [sequences(&texts)];
        for (live, room) in [(&[1, 7, 14][..], usize::MAX), (&[13, 15, 23], 0)] {
            // A slope this small changes nothing, but is not skipped.
            let [skipped, whole] = [0.0, 1e-12].map(|dead| {
                let slope = |token| if live.contains(&token) { wavy(token) } else { dead };
                gradient((model, &mut weights), &batches, room, slope).0
            });
            assert_alike(&skipped, &whole);
        }
        assert_eq!(norm(&gradient((model, &mut weights), &batches, 0, |_| 0.0).0), 0.0);
    });
}

#[test]
fn reused_activations_give_the_same_gradient_bit_for_bit() {
    for precision in [Precision::F32, Precision::Bf16] {
        for_each_model(precision, |model| {
            let (ids, mut weights) = (&model.ids, model.copy());
            let requests = requests(&[&ids[..30], &ids[..9], &ids[4..]]);
            let sampling = Sampling { max_new_tokens: 12, ..sampling(4) };
            let replies = requests.iter().zip(model.generate(&requests, sampling));
            let texts = Vec::from_iter(replies.flat_map(|(request, group)| {
                group.into_iter().map(|reply| (request.prompt.to_vec(), reply.ids))
            }));
            let batches = Vec::from_iter(sequences(&texts).chunks(3).map(Vec::from));
            let slope = |token| if token < 14 { 0.0 } else { wavy(token) };
            let (due, _) = gradient((model, &mut weights), &batches, usize::MAX, slope);

            // From room for everything, through room for some layers, to none.
            let footprint = Footprint::new(weights.architecture(), Layout::SINGLE);
            let all = footprint.bytes(Tokens { rows: 150, outputs: 72 }, footprint.all());
            let mut shares = Vec::new();
            for room in
                [20 * all, all * 3 / 2, all, all / 20].map(|room| room + footprint.cache_bytes(400))
            {
                weights.record(&model.mesh, room);
                generate(&model.mesh, &weights, &requests, sampling).unwrap();
                let (found, (reused, rows)) =
                    gradient((model, &mut weights), &batches, room, slope);
                assert!(found == due, "{} {precision:?} in {room} bytes", model.name);
                shares.push(reused as f64 / rows as f64);
            }
            assert_eq!(shares, [1.0, 1.0, 1.0, 0.0], "{}", model.name);

            // An update makes them stale.
            weights.record(&model.mesh, usize::MAX);
            generate(&model.mesh, &weights, &requests, sampling).unwrap();
            let mut reused = || gradient((model, &mut weights), &batches, usize::MAX, slope).1.0;
            assert!(reused() > 0 && reused() == 0);
        });
    }
}
