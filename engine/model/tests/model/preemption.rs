//! A KV cache with few pages preempts responses, and they come out the same.

use rollgraph_shape::{Footprint, Layout};

use super::*;

/// The bytes of `pages`, and of the recurrent states that one sequence needs.
fn bytes_of_pages(model: &Model, pages: usize) -> usize {
    let footprint = Footprint::new(model.weights.architecture(), Layout::SINGLE);
    footprint.cache_bytes((pages + 3 * footprint.kv().state_pages()) * PAGE_TOKENS)
}

#[test]
fn responses_are_the_same_to_the_bit_and_the_cache_keeps_to_its_budget() {
    for precision in [Precision::F32, Precision::Bf16] {
        for_each_model(precision, |model| {
            let Model { mesh, weights, ids, .. } = model;
            // The first two prompts share pages.
            let requests = requests(&[&ids[..20], &ids[..30], &ids[4..9]]);
            let ample = Sampling { min_new_tokens: PAGE_TOKENS + 3, ..sampling(128) };
            let expected = model.generate(&requests, ample).concat();
            // Three pages hold one sequence, and then a response is recomputed in two chunks.
            for (pages, max_batch_tokens) in [(3, 8), (10, 2048)] {
                let kv_cache_bytes = bytes_of_pages(model, pages);
                let short = Sampling { kv_cache_bytes, max_batch_tokens, ..ample };
                let mut decoder = Decoder::new(mesh, weights.architecture(), short);
                for request in &requests {
                    decoder.add(request);
                }
                let idle_bytes = mesh.device.used_and_peak_bytes().0;
                let mut found = vec![Response::default(); expected.len()];
                let mut most = 0;
                while decoder.is_busy() {
                    let stopped = decoder.step(&mut Policy::new(mesh, weights, 0)).unwrap();
                    most = most.max(mesh.device.used_and_peak_bytes().0 - idle_bytes);
                    stopped
                        .into_iter()
                        .for_each(|response| found[response] = decoder.take(response));
                }
                let what = format!("{} {precision:?} in {pages} pages", model.name);
                assert!(found == expected && most <= kv_cache_bytes, "{what}");
                // What a sliding window frees leaves room; `windows.rs` has those models preempt.
                if weights.architecture().window_max().is_none() {
                    // A recurrent state counts as whole pages.
                    let is_hybrid = weights.architecture().convolution_taps().is_some();
                    assert!(
                        decoder.take_preemptions() > 0 && (most == kv_cache_bytes || is_hybrid),
                        "{what}"
                    );
                }
                assert_eq!(mesh.device.used_and_peak_bytes().0, idle_bytes, "{what}");
            }
        });
    }
}

#[test]
fn a_sequence_that_cannot_fit_alone_is_an_error() {
    for_each_model(Precision::F32, |model| {
        let requests = requests(&[&model.ids[..20]]);
        for (pages, response_tokens) in [(0, 0), (1, 1), (2, PAGE_TOKENS + 1)] {
            let kv_cache_bytes = bytes_of_pages(model, pages);
            let short = Sampling { kv_cache_bytes, min_new_tokens: PAGE_TOKENS + 3, ..sampling(4) };
            let error = generate(Policy::new(&model.mesh, &model.weights, 0), &requests, short)
                .unwrap_err();
            let cause = format!("20 tokens of prompt and {response_tokens} of response need");
            assert!(error.to_string().contains(&cause), "{error}");
        }
    });
}
