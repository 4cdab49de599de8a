//! Captures the compute stream's work as CUDA graphs, and launches them.

use std::ptr::{null_mut, with_exposed_provenance_mut};

use cudarc::driver::sys as cu;
use rollgraph_error::Result;

use super::Nvidia;
use super::apis::DRIVER;
use super::ffi::call;
use crate::{Cost, GraphId, Graphs};

impl Graphs for Nvidia {
    fn begin_capture(&self) -> Result<()> {
        // The other threads, NCCL's and the watchdog among them, may go on calling the driver.
        let mode = cu::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_THREAD_LOCAL;
        // SAFETY: the stream is the context's.
        self.with_context(|| unsafe {
            call!(DRIVER, cu::cuStreamBeginCapture_v2(self.context.stream, mode))
        })
    }

    fn end_capture(&self) -> Result<GraphId> {
        let mut graph = null_mut();
        let mut executable = null_mut();
        // SAFETY: the first two calls each write a handle. An executable graph does not need the
        // graph that it was made from.
        self.with_context(|| unsafe {
            call!(DRIVER, cu::cuStreamEndCapture(self.context.stream, &mut graph))?;
            let made = call!(DRIVER, cu::cuGraphInstantiateWithFlags(&mut executable, graph, 0));
            made.and(call!(DRIVER, cu::cuGraphDestroy(graph)))
        })?;
        Ok(GraphId(executable.expose_provenance()))
    }

    unsafe fn launch_graph(&self, graph: GraphId, _: &[Cost]) -> Result<()> {
        let executable = with_exposed_provenance_mut(graph.0);
        // SAFETY: the caller vouches for the graph and its memory.
        self.with_context(|| unsafe {
            call!(DRIVER, cu::cuGraphLaunch(executable, self.context.stream))
        })
    }

    unsafe fn destroy_graph(&self, graph: GraphId) {
        let executable = with_exposed_provenance_mut(graph.0);
        // SAFETY: the caller vouches for the graph. CUDA frees it once its launches have ended.
        let _ = self.with_context(|| unsafe { call!(DRIVER, cu::cuGraphExecDestroy(executable)) });
    }
}
