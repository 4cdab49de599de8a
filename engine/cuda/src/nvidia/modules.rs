//! The compiled kernels that a GPU has loaded, and launching them.

use std::collections::HashMap;
use std::ffi::c_void;
use std::ptr::null_mut;
use std::sync::{Arc, Mutex};

use cudarc::driver::sys as cu;
use rollgraph_error::Result;

use super::apis::DRIVER;
use super::context::CudaContext;
use super::ffi::{call, status};
use super::nvrtc;
use crate::stream::lock;
use crate::{Grid, Kernel, Module};

/// The shared memory that a thread block may have without opting in to more.
const SHARED_BYTES_DEFAULT: u32 = 48 << 10;

pub(super) struct Modules {
    context: Arc<CudaContext>,
    modules: Mutex<HashMap<Module, cu::CUmodule>>,
    /// Each loaded kernel, with the bytes of shared memory that it has been allowed.
    functions: Mutex<HashMap<Kernel, (cu::CUfunction, u32)>>,
}

// SAFETY: the handles work on any thread whose current context is theirs.
unsafe impl Send for Modules {}
// SAFETY: as above, and they are behind locks.
unsafe impl Sync for Modules {}

impl Modules {
    /// Loads the general kernels, so that an NVRTC that does not suit the GPU is found at once.
    pub(super) fn new(context: &Arc<CudaContext>) -> Result<Self> {
        let context = Arc::clone(context);
        let this = Self { context, modules: Mutex::default(), functions: Mutex::default() };
        this.context.enter()?;
        this.module(Module::General)?;
        Ok(this)
    }

    fn module(&self, module: Module) -> Result<cu::CUmodule> {
        let mut modules = lock(&self.modules);
        if let Some(loaded) = modules.get(&module) {
            return Ok(*loaded);
        }
        let image = nvrtc::compile(module, self.context.gpu.architecture)?;
        let mut loaded = null_mut();
        // SAFETY: the image is a cubin, and the context is current.
        unsafe { call!(DRIVER, cu::cuModuleLoadData(&mut loaded, image.as_ptr().cast())) }
            .map_err(|error| error.context("loading the kernels"))?;
        modules.insert(module, loaded);
        Ok(loaded)
    }

    fn function(&self, kernel: Kernel, shared_bytes: u32) -> Result<cu::CUfunction> {
        use cu::CUfunction_attribute::CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES as LIMIT;
        let mut functions = lock(&self.functions);
        let (function, allowed) =
            functions.entry(kernel).or_insert((null_mut(), SHARED_BYTES_DEFAULT));
        // SAFETY: the module is loaded, and the kernel is one of its own.
        unsafe {
            if function.is_null() {
                let module = self.module(kernel.module)?;
                call!(DRIVER, cu::cuModuleGetFunction(function, module, kernel.name.as_ptr()))?;
            }
            if shared_bytes > *allowed {
                call!(
                    DRIVER,
                    cu::cuFuncSetAttribute(*function, LIMIT, shared_bytes.cast_signed())
                )?;
                *allowed = shared_bytes;
            }
        }
        Ok(*function)
    }

    /// # Safety
    /// As for [`Driver::launch`](crate::Driver::launch), with the context current.
    pub(super) unsafe fn launch(
        &self,
        kernel: Kernel,
        grid: Grid,
        arguments: &[u64],
    ) -> Result<()> {
        let Grid { blocks: [x, y], threads, shared_bytes, .. } = grid;
        let function = self.function(kernel, shared_bytes)?;
        let mut parameters = [arguments.as_ptr().cast_mut().cast::<c_void>()];
        // SAFETY: the caller vouches for the one parameter, which CUDA copies before it returns.
        let status = unsafe {
            status!(
                DRIVER,
                cu::cuLaunchKernel(
                    function,
                    x,
                    y,
                    1,
                    threads,
                    1,
                    1,
                    shared_bytes,
                    self.context.stream,
                    parameters.as_mut_ptr(),
                    null_mut(),
                )
            )
        }?;
        DRIVER.check(&kernel.name.to_string_lossy(), status)
    }
}

impl Drop for Modules {
    fn drop(&mut self) {
        if self.context.enter().is_ok() {
            for module in lock(&self.modules).values() {
                // SAFETY: the GPU's work is done, and nothing launches these kernels again.
                let _ = unsafe { call!(DRIVER, cu::cuModuleUnload(*module)) };
            }
        }
    }
}
