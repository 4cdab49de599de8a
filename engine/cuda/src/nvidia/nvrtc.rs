//! Compiles the kernels for the GPU at hand, once in a process.

use std::collections::BTreeMap;
use std::ffi::{CStr, CString};
use std::ptr::{null, null_mut};
use std::sync::{Arc, Mutex};
use std::thread;

use cudarc::nvrtc::sys as rtc;
use rollgraph_device::STACK_BYTES;
use rollgraph_error::{Error, Result};

use super::apis::NVRTC;
use super::ffi::call;
use crate::Module;
use crate::source::source;
use crate::stream::lock;

type Image = Arc<[u8]>;

/// Compiles the kernels for an A100 and an H100, which needs no GPU, and says so.
pub(super) fn compile_for_usual_gpus() -> Result<String> {
    let plain = Module::Attention { head_dim: 64, exact: true };
    for (architecture, attention) in [(80, plain), (90, Module::FlashAttention { head_dim: 128 })] {
        compile(Module::General, architecture)?;
        compile(attention, architecture)?;
    }
    Ok(", which compiles the kernels for sm_80 and sm_90".into())
}

/// Compiles `module` to machine code rather than PTX, which a driver that is older than the toolkit
/// would refuse.
pub(super) fn compile(module: Module, architecture: i32) -> Result<Image> {
    static IMAGES: Mutex<BTreeMap<(Module, i32), Result<Image>>> = Mutex::new(BTreeMap::new());
    let on_large_stack = || {
        let compiler = thread::Builder::new().name("NVRTC".into()).stack_size(STACK_BYTES);
        let compiler = compiler.spawn(move || build(module, architecture)).map_err(Error::run)?;
        compiler.join().map_err(|_| Error::run("compiling the kernels panicked"))?
    };
    lock(&IMAGES).entry((module, architecture)).or_insert_with(on_large_stack).clone()
}

fn build(module: Module, architecture: i32) -> Result<Image> {
    let source = source(module)?;
    let name = c"kernels.cu".as_ptr();
    let mut program = null_mut();
    // SAFETY: the source and the name end in a zero, and the program is destroyed after its last use.
    unsafe {
        call!(
            NVRTC,
            rtc::nvrtcCreateProgram(&mut program, source.as_ptr(), name, 0, null(), null())
        )?;
        let image = image_of(program, architecture);
        let _ = call!(NVRTC, rtc::nvrtcDestroyProgram(&mut program));
        image
    }
}

/// # Safety
/// `program` must be live.
unsafe fn image_of(program: rtc::nvrtcProgram, architecture: i32) -> Result<Image> {
    let target =
        CString::new(format!("--gpu-architecture=sm_{architecture}")).map_err(Error::run)?;
    let options = [target.as_ptr()];
    let mut len = 0;
    // SAFETY: each buffer has the size that NVRTC asks for.
    unsafe {
        if let Err(error) = call!(NVRTC, rtc::nvrtcCompileProgram(program, 1, options.as_ptr())) {
            call!(NVRTC, rtc::nvrtcGetProgramLogSize(program, &mut len))?;
            let mut log = vec![0u8; len];
            call!(NVRTC, rtc::nvrtcGetProgramLog(program, log.as_mut_ptr().cast()))?;
            let log = CStr::from_bytes_until_nul(&log).unwrap_or_default().to_string_lossy();
            return Err(Error::run(format!("{error}, for sm_{architecture}: {}", log.trim()))
                .hint("if the GPU is newer than NVRTC, run `pip install --upgrade 'rollgraph[cuda]'` or install a newer CUDA toolkit"));
        }
        call!(NVRTC, rtc::nvrtcGetCUBINSize(program, &mut len))?;
        let mut image = vec![0u8; len];
        call!(NVRTC, rtc::nvrtcGetCUBIN(program, image.as_mut_ptr().cast()))?;
        Ok(image.into())
    }
}
