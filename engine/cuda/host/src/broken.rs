//! Stand-ins with a broken kernel or a fickle cuBLAS, for tests of what the back end does about those.

use std::cell::Cell;
use std::ffi::CStr;

use rollgraph_cuda::{Grid, Kernel};

/// What goes wrong with a broken kernel.
#[derive(Clone, Copy, Debug)]
pub enum Fault {
    /// Its last thread block never runs, so some results are wrong.
    LosesBlock,
    /// It asks for more threads than a GPU has, so its launch fails.
    DoesNotLaunch,
}

#[derive(Clone, Copy)]
pub(crate) struct BrokenKernel {
    name: &'static CStr,
    fault: Fault,
}

thread_local!(static BROKEN: Cell<Option<BrokenKernel>> = const { Cell::new(None) });

thread_local!(pub(crate) static GEMMS_VARY: Cell<bool> = const { Cell::new(false) });

/// Calls `run`. In each stand-in that this thread opens meanwhile, the order of a GEMM's sums depends
/// on its number of rows, as cuBLAS's may.
pub fn with_batch_dependent_gemms<T>(run: impl FnOnce() -> T) -> T {
    let before = GEMMS_VARY.replace(true);
    let result = run();
    GEMMS_VARY.set(before);
    result
}

/// Calls `run`. In each stand-in that this thread opens meanwhile, the kernel `name` has `fault`.
pub fn with_broken_kernel<T>(name: &'static CStr, fault: Fault, run: impl FnOnce() -> T) -> T {
    let before = BROKEN.replace(Some(BrokenKernel { name, fault }));
    let result = run();
    BROKEN.set(before);
    result
}

pub(crate) fn current() -> Option<BrokenKernel> {
    BROKEN.get()
}

impl BrokenKernel {
    /// The grid with which `kernel` really runs.
    pub(crate) fn spoil(self, kernel: Kernel, grid: Grid) -> Grid {
        let [x, y] = grid.blocks;
        match self.fault {
            _ if kernel.name != self.name => grid,
            Fault::LosesBlock => Grid { blocks: [(x - 1).max(1), y], ..grid },
            Fault::DoesNotLaunch => Grid { threads: 2048, ..grid },
        }
    }
}
