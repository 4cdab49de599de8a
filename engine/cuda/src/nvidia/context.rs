//! Finds a GPU and holds its primary context, which cuBLAS and NCCL use too, and its pinned memory.

use std::collections::HashMap;
use std::ffi::CStr;
use std::ops::{Deref, DerefMut};
use std::ptr::{NonNull, null_mut};
use std::sync::{Arc, Mutex};

use cudarc::driver::DriverError;
use cudarc::driver::sys as cu;
use rollgraph_error::{Error, Result};

use super::require;
use crate::HostValues;
use crate::stream::lock;

/// The first with bf16 and TF32 tensor cores.
const ARCHITECTURE_MIN: i32 = 80;

pub(super) struct Context {
    device: cu::CUdevice,
    context: cu::CUcontext,
    /// 90 for compute capability 9.0.
    pub(super) architecture: i32,
    /// When it was opened.
    pub(super) free_bytes: usize,
    pub(super) description: String,
    /// Pinned buffers that are not in use, by length. Pinning is slow, and every step needs the same.
    idle: Mutex<HashMap<usize, Vec<NonNull<f32>>>>,
}

// SAFETY: a context may be current on any number of threads, and an idle buffer is nobody's.
unsafe impl Send for Context {}
// SAFETY: as above.
unsafe impl Sync for Context {}

pub(super) fn check(what: &str, status: cu::CUresult) -> Result<()> {
    status.result().map_err(|error: DriverError| {
        let text = error.error_string().map(CStr::to_string_lossy).unwrap_or_default();
        Error::run(format!("{what} failed: {text} ({status:?})"))
    })
}

/// The GPUs that this process can see.
pub(crate) fn count() -> Result<usize> {
    let hint =
        "install NVIDIA's driver, and in a container pass the GPUs in; or use `--devices cpu:N`";
    require("NVIDIA's driver (libcuda.so.1)", cu::is_culib_present, hint)?;
    let mut count = 0;
    // SAFETY: the library is present, and the second call writes one integer.
    unsafe {
        match cu::cuInit(0) {
            cu::CUresult::CUDA_ERROR_NO_DEVICE => return Ok(0),
            status => check("starting CUDA", status)
                .map_err(|error| error.hint("check that `nvidia-smi` works"))?,
        }
        check("cuDeviceGetCount", cu::cuDeviceGetCount(&mut count))?;
    }
    Ok(count as usize)
}

pub(super) fn version() -> Result<String> {
    let (count, mut version) = (count()?, 0);
    // SAFETY: it writes one integer.
    check("cuDriverGetVersion", unsafe { cu::cuDriverGetVersion(&mut version) })?;
    Ok(format!("{}.{}, with {count} GPUs", version / 1000, version % 1000 / 10))
}

impl Context {
    pub(super) fn open(ordinal: usize) -> Result<Arc<Self>> {
        use cu::CUdevice_attribute::{
            CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR as MAJOR,
            CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR as MINOR,
        };
        let count = count()?;
        if ordinal >= count {
            return Err(Error::input(format!("there is no cuda:{ordinal}: this process sees {count} GPUs"))
                .hint("GPUs count from 0; check `nvidia-smi`, CUDA_VISIBLE_DEVICES and what the launcher allocates"));
        }
        let (mut device, mut major, mut minor, mut bytes, mut name) = (0, 0, 0, 0, [0u8; 256]);
        // SAFETY: each writes only what it is given, and the name's last byte stays 0.
        unsafe {
            check("cuDeviceGet", cu::cuDeviceGet(&mut device, ordinal as i32))?;
            check("cuDeviceGetAttribute", cu::cuDeviceGetAttribute(&mut major, MAJOR, device))?;
            check("cuDeviceGetAttribute", cu::cuDeviceGetAttribute(&mut minor, MINOR, device))?;
            check("cuDeviceGetName", cu::cuDeviceGetName(name.as_mut_ptr().cast(), 255, device))?;
        }
        let name = CStr::from_bytes_until_nul(&name).unwrap_or_default().to_string_lossy();
        let architecture = 10 * major + minor;
        if architecture < ARCHITECTURE_MIN {
            return Err(Error::input(format!(
                "cuda:{ordinal}, {name}, has compute capability {major}.{minor}"
            ))
            .hint("Rollgraph needs 8.0 or later: an A100, an RTX 30 or newer"));
        }
        let mut context = null_mut();
        // SAFETY: it writes the handle.
        check("opening the GPU", unsafe { cu::cuDevicePrimaryCtxRetain(&mut context, device) })?;
        let mut free_bytes = 0;
        // SAFETY: the context is retained, and the query writes only what it is given.
        unsafe {
            check("cuCtxSetCurrent", cu::cuCtxSetCurrent(context))?;
            check("cuMemGetInfo", cu::cuMemGetInfo_v2(&mut free_bytes, &mut bytes))?;
        }
        let description = format!("{name}, sm_{architecture}, {} GiB", bytes >> 30);
        Ok(Arc::new(Self {
            device,
            context,
            architecture,
            free_bytes,
            description,
            idle: Mutex::default(),
        }))
    }

    /// Makes it the calling thread's.
    pub(super) fn enter(&self) -> Result<()> {
        // SAFETY: the context is retained.
        check("cuCtxSetCurrent", unsafe { cu::cuCtxSetCurrent(self.context) })
    }

    pub(super) fn pinned(self: &Arc<Self>, len: usize) -> Result<HostValues> {
        let mut start = lock(&self.idle).get_mut(&len).and_then(Vec::pop);
        if start.is_none() && len > 0 {
            self.enter()?;
            let mut fresh = null_mut();
            // SAFETY: it writes the address of `len` values, which are then initialised.
            unsafe {
                check(
                    "pinning host memory",
                    cu::cuMemHostAlloc(&mut fresh, len * size_of::<f32>(), 0),
                )
                .map_err(|error| error.hint("offload less, or give the job more host memory"))?;
                fresh.cast::<f32>().write_bytes(0, len);
            }
            start = NonNull::new(fresh.cast());
        }
        Ok(match start {
            Some(start) => {
                Box::new(Pinned(NonNull::slice_from_raw_parts(start, len), Arc::clone(self)))
            }
            None => Box::new(Vec::new()),
        })
    }
}

impl Drop for Context {
    fn drop(&mut self) {
        let _ = self.enter();
        // SAFETY: every pinned buffer keeps the context alive, so all are idle now.
        unsafe {
            lock(&self.idle)
                .values()
                .flatten()
                .for_each(|start| _ = cu::cuMemFreeHost(start.as_ptr().cast()));
            cu::cuDevicePrimaryCtxRelease_v2(self.device);
        }
    }
}

struct Pinned(NonNull<[f32]>, Arc<Context>);

// SAFETY: it is the only owner of its values, as a `Vec` is.
unsafe impl Send for Pinned {}
// SAFETY: as above.
unsafe impl Sync for Pinned {}

impl Deref for Pinned {
    type Target = [f32];

    fn deref(&self) -> &[f32] {
        // SAFETY: the values are initialised, and live as long as the context.
        unsafe { self.0.as_ref() }
    }
}

impl DerefMut for Pinned {
    fn deref_mut(&mut self) -> &mut [f32] {
        // SAFETY: as for `deref`, and it is borrowed exclusively.
        unsafe { self.0.as_mut() }
    }
}

impl Drop for Pinned {
    fn drop(&mut self) {
        lock(&self.1.idle).entry(self.0.len()).or_default().push(self.0.cast());
    }
}
