//! Finds a GPU, and holds its primary context, which cuBLAS and NCCL use too.

use std::ffi::CStr;
use std::ptr::null_mut;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};

use cudarc::driver::sys as cu;
use rollgraph_error::{Error, Result};

use super::apis::DRIVER;
use super::ffi::{call, status};

/// The first compute capability with bf16 and TF32 tensor cores.
const ARCHITECTURE_MIN: i32 = 80;

static OPEN_CONTEXTS: AtomicUsize = AtomicUsize::new(0);

/// The number of GPUs that this process can see.
pub fn visible_gpus() -> Result<usize> {
    // SAFETY: the call takes no pointer.
    let status = unsafe { status!(DRIVER, cu::cuInit(0)) }?;
    if status == cu::CUresult::CUDA_ERROR_NO_DEVICE as u32 {
        return Ok(0);
    }
    DRIVER.check("cuInit", status).map_err(|error| error.hint("check that `nvidia-smi` works"))?;
    let mut count = 0;
    // SAFETY: the call writes one integer.
    unsafe { call!(DRIVER, cu::cuDeviceGetCount(&mut count)) }?;
    Ok(count as usize)
}

/// Ends the process at once with `status`, if a failure has left a GPU open. CUDA's exit handlers
/// could wait for that GPU's work for ever.
pub fn exit_if_gpus_are_open(status: u8) {
    if OPEN_CONTEXTS.load(SeqCst) > 0 {
        // SAFETY: the call ends the process, and runs none of its code.
        unsafe { libc::_exit(status.into()) }
    }
}

/// A GPU that the back end can use, as far as is known without opening it.
pub(super) struct GpuInfo {
    device: cu::CUdevice,
    pub(super) ordinal: usize,
    pub(super) name: String,
    /// The compute capability without its point: 90 for 9.0.
    pub(super) architecture: i32,
    pub(super) total_bytes: usize,
}

impl GpuInfo {
    pub(super) fn find(ordinal: usize) -> Result<Self> {
        use cu::CUdevice_attribute::{
            CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR as MAJOR,
            CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR as MINOR,
        };
        let count = visible_gpus()?;
        if ordinal >= count {
            return Err(Error::input(format!("there is no cuda:{ordinal}: this process sees {count} GPUs"))
                .hint("GPUs count from 0; check `nvidia-smi`, CUDA_VISIBLE_DEVICES and what the launcher allocates"));
        }
        let [mut device, mut major, mut minor] = [0; 3];
        let mut total_bytes = 0;
        let mut name = [0u8; 256];
        // SAFETY: each writes only what it is given, and the name's last byte stays 0.
        unsafe {
            call!(DRIVER, cu::cuDeviceGet(&mut device, ordinal as i32))?;
            call!(DRIVER, cu::cuDeviceGetAttribute(&mut major, MAJOR, device))?;
            call!(DRIVER, cu::cuDeviceGetAttribute(&mut minor, MINOR, device))?;
            call!(DRIVER, cu::cuDeviceGetName(name.as_mut_ptr().cast(), 255, device))?;
            call!(DRIVER, cu::cuDeviceTotalMem_v2(&mut total_bytes, device))?;
        }
        let name = CStr::from_bytes_until_nul(&name).unwrap_or_default().to_string_lossy().into();
        let architecture = 10 * major + minor;
        if architecture < ARCHITECTURE_MIN {
            return Err(Error::input(format!(
                "cuda:{ordinal}, {name}, has compute capability {major}.{minor}"
            ))
            .hint("Rollgraph needs 8.0 or later: an A100, an RTX 30 or newer"));
        }
        Ok(Self { device, ordinal, name, architecture, total_bytes })
    }
}

/// An open GPU, with its two streams.
pub(super) struct CudaContext {
    pub(super) gpu: GpuInfo,
    context: cu::CUcontext,
    /// The compute stream.
    pub(super) stream: cu::CUstream,
    /// The stream for the collectives that overlap the compute stream's work.
    pub(super) second_stream: cu::CUstream,
}

// SAFETY: a context may be current on any number of threads, and any of them may use its streams.
unsafe impl Send for CudaContext {}
// SAFETY: as above.
unsafe impl Sync for CudaContext {}

impl CudaContext {
    pub(super) fn open(gpu: GpuInfo) -> Result<Self> {
        let mut context = null_mut();
        // SAFETY: the call writes the handle.
        unsafe { call!(DRIVER, cu::cuDevicePrimaryCtxRetain(&mut context, gpu.device)) }.map_err(
            |error| error.hint("see in `nvidia-smi` whether other processes have taken this GPU"),
        )?;
        OPEN_CONTEXTS.fetch_add(1, SeqCst);
        let mut this = Self { gpu, context, stream: null_mut(), second_stream: null_mut() };
        this.enter()?;
        let flags = cu::CUstream_flags::CU_STREAM_NON_BLOCKING as u32;
        // The higher priority lets NCCL's few blocks start while a GEMM's many are waiting.
        let higher = -1;
        // SAFETY: the context is current, and each call writes a handle.
        unsafe {
            call!(DRIVER, cu::cuStreamCreate(&mut this.stream, flags))?;
            call!(DRIVER, cu::cuStreamCreateWithPriority(&mut this.second_stream, flags, higher))?;
        }
        Ok(this)
    }

    /// Makes this the calling thread's current context.
    pub(super) fn enter(&self) -> Result<()> {
        // SAFETY: the context is retained.
        unsafe { call!(DRIVER, cu::cuCtxSetCurrent(self.context)) }
    }

    pub(super) fn free_bytes(&self) -> Result<usize> {
        self.enter()?;
        let [mut free, mut total] = [0; 2];
        // SAFETY: the call writes two integers.
        unsafe { call!(DRIVER, cu::cuMemGetInfo_v2(&mut free, &mut total)) }?;
        Ok(free)
    }

    /// Waits for the compute stream's work.
    pub(super) fn synchronize(&self) -> Result<()> {
        self.enter()?;
        // SAFETY: the stream is this context's.
        let status = unsafe { status!(DRIVER, cu::cuStreamSynchronize(self.stream)) }?;
        DRIVER.check("the GPU's work", status)
    }

    pub(super) fn synchronize_second_stream(&self) -> Result<()> {
        self.enter()?;
        // SAFETY: the stream is this context's.
        unsafe { call!(DRIVER, cu::cuStreamSynchronize(self.second_stream)) }
    }

    /// Whether the compute stream has work left.
    pub(super) fn is_busy(&self) -> bool {
        // SAFETY: the stream is this context's.
        let status =
            self.enter().and_then(|()| unsafe { status!(DRIVER, cu::cuStreamQuery(self.stream)) });
        status == Ok(cu::CUresult::CUDA_ERROR_NOT_READY as u32)
    }
}

impl Drop for CudaContext {
    fn drop(&mut self) {
        // SAFETY: whatever uses the stream or the context keeps this alive.
        unsafe {
            for stream in [self.second_stream, self.stream] {
                if self.enter().is_ok() && !stream.is_null() {
                    let _ = call!(DRIVER, cu::cuStreamDestroy_v2(stream));
                }
            }
            let _ = call!(DRIVER, cu::cuDevicePrimaryCtxRelease_v2(self.gpu.device));
        }
        OPEN_CONTEXTS.fetch_sub(1, SeqCst);
    }
}
