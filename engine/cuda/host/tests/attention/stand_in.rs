//! The stand-in notices what a GPU would not forgive.

#![allow(unsafe_code)]

use std::ffi::CStr;

use rollgraph_cuda::{Driver, Grid};
use rollgraph_error::Result;

fn launch(driver: &dyn Driver, name: &'static CStr, arguments: &[u64]) -> Result<()> {
    let grid = Grid { blocks: [1, 1], threads: 32, shared_bytes: 8192, cost: None };
    // SAFETY: the arguments are the probe's, and the stand-in checks its addresses in shared memory.
    unsafe { driver.launch(name.into(), grid, arguments) }
}

/// What a thread reads of a copy of ones, before and after the point where it `waits`.
fn copy(from_bytes: u64, to_floats: u64, waits: bool) -> Result<[f32; 2]> {
    let driver = rollgraph_cuda_host::driver(1 << 20);
    let block = driver.allocate(64)?.unwrap();
    let mut seen = [0; 8];
    // SAFETY: the block holds these bytes.
    unsafe {
        driver.upload(block, &1.0_f32.to_ne_bytes().repeat(16))?;
        launch(&*driver, c"probe_copy", &[block, block + from_bytes, to_floats, waits.into()])?;
        driver.download(block, &mut seen)?;
    }
    Ok([0, 1].map(|at| f32::from_ne_bytes(seen.as_chunks().0[at])))
}

#[test]
fn an_asynchronous_copy_lands_only_at_its_wait() {
    let [before, after] = copy(16, 4, true).unwrap();
    assert!(before.is_nan() && after == 1.0);
    assert!(copy(16, 4, false).unwrap_err().to_string().contains("in flight"));
}

#[test]
fn misaligned_and_stray_addresses_are_refused() {
    for (from_bytes, to_floats, cause) in
        [(24, 4, "aligned"), (16, 2, "aligned"), (16, 2048, "outside")]
    {
        let error = copy(from_bytes, to_floats, true).unwrap_err().to_string();
        assert!(error.contains(cause), "{error}");
    }
    let error = launch(&*rollgraph_cuda_host::driver(0), c"probe_matrices", &[12]).unwrap_err();
    assert!(error.to_string().contains("aligned"));
}

#[test]
fn bank_conflicts_are_counted() {
    let driver = rollgraph_cuda_host::driver(0);
    // Each of four matrices takes 1, 2 or 8 passes.
    for (pitch, conflicts) in [(72, 0), (16, 4), (64, 28)] {
        launch(&*driver, c"probe_matrices", &[pitch]).unwrap();
        assert_eq!(rollgraph_cuda_host::take_bank_conflicts(), conflicts);
    }
}
