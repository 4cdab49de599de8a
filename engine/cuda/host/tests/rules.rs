//! The stand-in for the driver and the dry run refuse what CUDA does not allow, and the dry run's clock
//! adds up as its rates say.

#![allow(unsafe_code, clippy::undocumented_unsafe_blocks)]

use rollgraph_cuda::{Address, Cost, Driver, Grid, Math, NcclCall};
use rollgraph_cuda_host::dry_run;
use rollgraph_error::Result;

const CARD_BYTES: usize = 80_000_000_000;

fn drivers() -> [Box<dyn Driver>; 2] {
    [rollgraph_cuda_host::driver(CARD_BYTES), dry_run::driver(0, CARD_BYTES)]
}

fn block(driver: &dyn Driver) -> Address {
    driver.allocate(4).unwrap().unwrap()
}

#[track_caller]
fn assert_refused<T>(outcome: Result<T>, cause: &str) {
    let error = outcome.err().expect("it was allowed").to_string();
    assert!(error.contains(cause), "{error}");
}

#[test]
fn a_capture_allows_no_wait_or_copy_and_its_graph_needs_its_memory() {
    for driver in drivers() {
        let graphs = driver.graphs().unwrap();
        let values = block(&*driver);
        let read = || {
            let mut bytes = [9; 4];
            unsafe { driver.download(values, &mut bytes) }.map(|()| bytes)
        };
        unsafe {
            driver.upload(values, &[7; 4]).unwrap();
            graphs.begin_capture().unwrap();
            driver.clear(values, 1).unwrap();
            assert_refused(driver.synchronize(), "the host waits while a CUDA graph is captured");
            assert_refused(driver.upload(values, &[1; 4]), "the host uploads");
            assert_refused(read(), "the host downloads");
            let graph = graphs.end_capture().unwrap();
            assert!(driver.is_meta() || read().unwrap() == [7; 4], "captured work has run");
            graphs.launch_graph(graph, &[]).unwrap();
            assert!(driver.is_meta() || read().unwrap() == [0; 4]);
            driver.free(values, 4);
            assert_refused(graphs.launch_graph(graph, &[]), "after its memory was freed");
        }
    }
}

#[test]
fn a_buffer_of_the_second_stream_is_neither_used_nor_freed_before_its_event() {
    for driver in drivers() {
        let alone = driver.join(driver.unique_id().unwrap(), 1, 0).unwrap();
        let [values, other] = [(); 2].map(|()| block(&*driver));
        let calls = [NcclCall::AllReduce { values, count: 1 }];
        unsafe {
            let event = driver.start_collectives(alone, &calls).unwrap();
            driver.clear(other, 1).unwrap();
            assert_refused(driver.clear(values, 1), "used while the second stream has it");
            driver.wait_for(event).unwrap();
            driver.clear(values, 1).unwrap();
            driver.start_collectives(alone, &calls).unwrap();
            driver.free(values, 4);
        }
        assert_refused(driver.synchronize(), "freed while the second stream has it");
    }
}

#[test]
fn a_kernel_takes_as_long_as_its_bytes_its_arithmetic_or_its_largest_block() {
    let driver = dry_run::driver(0, CARD_BYTES);
    let seconds = |cost| {
        let grid = Grid { blocks: [1320, 1], threads: 256, shared_bytes: 0, cost };
        unsafe { driver.launch(c"any".into(), grid, &[]) }?;
        driver.synchronize().map(|()| dry_run::take_counts()[0].seconds)
    };
    assert_refused(seconds(None), "`any` declares no cost");
    let arithmetic = Cost::bytes(1000).flops(700_000_000_000_000, Math::Bf16);
    // One block does half of the work, on one of 132 multiprocessors.
    let uneven = arithmetic.blocks([1319].into_iter().chain([1; 1319]));
    for (cost, due) in [(Cost::bytes(2_400_000_000_000), 1.0), (arithmetic, 2.0), (uneven, 132.0)] {
        let found = seconds(Some(cost)).unwrap();
        assert!((found - due).abs() < 1e-4, "{found} s for {cost:?}");
    }
}
