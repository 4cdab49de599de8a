//! The real driver: NVIDIA's libraries through cudarc. They are loaded when first needed, so building
//! takes no toolkit and the binary also starts on a machine without them.

mod context;
mod nccl;
mod nvrtc;

use std::collections::HashMap;
use std::ffi::{c_int, c_void};
use std::ptr::null_mut;
use std::sync::{Arc, Mutex};

use cudarc::cublas::sys as blas;
use cudarc::driver::sys as cu;
use rollgraph_device::Precision;
use rollgraph_error::{Error, Result};

pub(crate) use self::context::count;
use self::context::{Context, check};
use crate::heap::{ALIGNMENT, Heap};
use crate::stream::lock;
use crate::{
    Address, Call, CommunicatorId, Driver, Factor, Gemm, Grid, HostValues, Kernel, Module,
};

const SLAB_BYTES: usize = 256 << 20;

struct Nvidia {
    context: Arc<Context>,
    stream: cu::CUstream,
    modules: Mutex<HashMap<Module, cu::CUmodule>>,
    blas: Mutex<blas::cublasHandle_t>,
    /// Each with the shared memory that it has been allowed.
    kernels: Mutex<HashMap<Kernel, (cu::CUfunction, u32)>>,
    heap: Mutex<Heap>,
    communicators: Mutex<Vec<nccl::Communicator>>,
}

// SAFETY: CUDA's handles work on any thread whose current context is theirs, which each method sees to.
unsafe impl Send for Nvidia {}
// SAFETY: as above, and the handles that two threads must not use at once are behind locks.
unsafe impl Sync for Nvidia {}

/// cudarc panics at the first call into a library that is missing, so each is looked for first.
fn require(library: &str, is_present: unsafe fn() -> bool, hint: &str) -> Result<()> {
    // SAFETY: it only tries to load the library.
    match unsafe { is_present() } {
        true => Ok(()),
        false => Err(Error::input(format!("cannot load {library}")).hint(hint)),
    }
}

const TOOLKIT: &str =
    "install the CUDA toolkit, 12 or 13, and put its lib folder in LD_LIBRARY_PATH";

fn check_blas(what: &str, status: blas::cublasStatus_t) -> Result<()> {
    status.result().map_err(|_| Error::run(format!("{what} failed: {status:?}")))
}

fn blas_version() -> Result<String> {
    require("cuBLAS (libcublas.so)", blas::is_culib_present, TOOLKIT)?;
    let [mut major, mut minor] = [0; 2];
    // SAFETY: each writes one integer.
    unsafe {
        check_blas(
            "cuBLAS",
            blas::cublasGetProperty(blas::libraryPropertyType::MAJOR_VERSION, &mut major),
        )?;
        check_blas(
            "cuBLAS",
            blas::cublasGetProperty(blas::libraryPropertyType::MINOR_VERSION, &mut minor),
        )?;
    }
    Ok(format!("{major}.{minor}"))
}

pub(crate) fn libraries() -> Vec<(&'static str, Result<String>)> {
    vec![
        ("CUDA driver", context::version()),
        ("cuBLAS", blas_version()),
        ("NVRTC", nvrtc::version()),
        ("NCCL", nccl::version()),
    ]
}

pub(crate) fn open(ordinal: usize) -> Result<Box<dyn Driver>> {
    let context = Context::open(ordinal)?;
    blas_version()?;
    context.enter()?;
    let (mut stream, mut handle) = (null_mut(), null_mut());
    // SAFETY: the context is current, and each call fills the handle that it gets.
    unsafe {
        let flags = cu::CUstream_flags::CU_STREAM_NON_BLOCKING as u32;
        check("cuStreamCreate", cu::cuStreamCreate(&mut stream, flags))?;
        check_blas("cublasCreate", blas::cublasCreate_v2(&mut handle))?;
        check_blas("cublasSetStream", blas::cublasSetStream_v2(handle, stream.cast()))?;
    }
    let ((modules, kernels, heap, communicators), blas) = (Default::default(), Mutex::new(handle));
    let gpu = Nvidia { context, stream, modules, blas, kernels, heap, communicators };
    // A toolkit that does not suit the GPU is found before any weights are loaded.
    gpu.module(Module::General)?;
    Ok(Box::new(gpu))
}

impl Nvidia {
    fn new_slab(&self, bytes: usize) -> Result<Option<Address>> {
        let mut address = 0;
        // SAFETY: it only writes the address.
        match unsafe { cu::cuMemAlloc_v2(&mut address, bytes) } {
            cu::CUresult::CUDA_ERROR_OUT_OF_MEMORY => Ok(None),
            status => check("cuMemAlloc", status).map(|()| Some(address)),
        }
    }

    fn free_unused_slabs(&self, heap: &mut Heap) -> Result<()> {
        self.finish()?;
        // SAFETY: nothing of these slabs is lent, and the work that used them is done.
        let free = |slab| check("cuMemFree", unsafe { cu::cuMemFree_v2(slab) });
        heap.unused_slabs().into_iter().try_for_each(free)
    }

    fn module(&self, module: Module) -> Result<cu::CUmodule> {
        let mut modules = lock(&self.modules);
        let loaded = modules.entry(module).or_insert(null_mut());
        if loaded.is_null() {
            let image = nvrtc::compile(module, self.context.architecture)?;
            // SAFETY: the image is a cubin, and the context is current.
            check("loading the kernels", unsafe {
                cu::cuModuleLoadData(loaded, image.as_ptr().cast())
            })
            .map_err(|error| {
                error.hint("use a CUDA toolkit of no later a major version than the driver")
            })?;
        }
        Ok(*loaded)
    }

    fn kernel(&self, wanted: Kernel, shared_bytes: u32) -> Result<cu::CUfunction> {
        let mut kernels = lock(&self.kernels);
        let (kernel, allowed) = kernels.entry(wanted).or_insert((null_mut(), 48 << 10));
        // SAFETY: the module is loaded, and the kernel is one of its own.
        unsafe {
            if kernel.is_null() {
                check(
                    "cuModuleGetFunction",
                    cu::cuModuleGetFunction(
                        kernel,
                        self.module(wanted.module)?,
                        wanted.name.as_ptr(),
                    ),
                )?;
            }
            if shared_bytes > *allowed {
                let limit =
                    cu::CUfunction_attribute::CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES;
                check(
                    "cuFuncSetAttribute",
                    cu::cuFuncSetAttribute(*kernel, limit, shared_bytes.cast_signed()),
                )?;
                *allowed = shared_bytes;
            }
        }
        Ok(*kernel)
    }
}

impl Driver for Nvidia {
    fn describe(&self) -> String {
        self.context.description.clone()
    }

    fn memory_bytes(&self) -> usize {
        self.context.free_bytes
    }

    fn finish(&self) -> Result<()> {
        self.context.enter()?;
        // SAFETY: the stream is this context's.
        check("the GPU's work", unsafe { cu::cuStreamSynchronize(self.stream) })
    }

    fn allocate(&self, bytes: usize) -> Result<Option<Address>> {
        let mut heap = lock(&self.heap);
        if let Some(address) = heap.take(bytes) {
            return Ok(Some(address));
        }
        self.context.enter()?;
        let least = bytes.next_multiple_of(ALIGNMENT);
        let mut size = least.max(SLAB_BYTES);
        let mut slab = self.new_slab(size)?;
        if slab.is_none() {
            self.free_unused_slabs(&mut heap)?;
            (size, slab) = (least, self.new_slab(least)?);
        }
        slab.into_iter().for_each(|slab| heap.add_slab(slab, size));
        Ok(heap.take(bytes))
    }

    unsafe fn free(&self, address: Address, bytes: usize) {
        lock(&self.heap).give_back(address, bytes);
    }

    fn pinned(&self, len: usize) -> Result<HostValues> {
        self.context.pinned(len)
    }

    unsafe fn upload(&self, to: Address, bytes: &[u8]) -> Result<()> {
        self.context.enter()?;
        // SAFETY: the caller vouches for `to`. Bytes that are not pinned are staged before it returns.
        let status = unsafe {
            cu::cuMemcpyHtoDAsync_v2(to, bytes.as_ptr().cast(), bytes.len(), self.stream)
        };
        check("a copy to the GPU", status)
    }

    unsafe fn download(&self, from: Address, bytes: &mut [u8]) -> Result<()> {
        self.context.enter()?;
        let (to, len) = (bytes.as_mut_ptr().cast(), bytes.len());
        // SAFETY: the caller vouches for `from`, and the bytes stay borrowed until the copy is done.
        check("a copy from the GPU", unsafe {
            cu::cuMemcpyDtoHAsync_v2(to, from, len, self.stream)
        })?;
        self.finish()
    }

    unsafe fn clear(&self, address: Address, len: usize) -> Result<()> {
        self.context.enter()?;
        // SAFETY: the caller vouches for the range.
        check("cuMemsetD32Async", unsafe { cu::cuMemsetD32Async(address, 0, len, self.stream) })
    }

    unsafe fn launch(&self, kernel: Kernel, grid: Grid, arguments: &[u64]) -> Result<()> {
        self.context.enter()?;
        let Grid { blocks: [x, y], threads, shared_bytes } = grid;
        let function = self.kernel(kernel, shared_bytes)?;
        let mut parameters = [arguments.as_ptr().cast_mut().cast::<c_void>()];
        // SAFETY: the caller vouches for the one parameter, which CUDA copies before it returns.
        let status = unsafe {
            let parameters = parameters.as_mut_ptr();
            cu::cuLaunchKernel(
                function,
                x,
                y,
                1,
                threads,
                1,
                1,
                shared_bytes,
                self.stream,
                parameters,
                null_mut(),
            )
        };
        check(&kernel.name.to_string_lossy(), status)
    }

    unsafe fn gemm(&self, Gemm { m, n, k, a, b, factors, c, add }: Gemm) -> Result<()> {
        use blas::cublasOperation_t::{CUBLAS_OP_N, CUBLAS_OP_T};
        use blas::cudaDataType::{CUDA_R_16BF, CUDA_R_32F};
        self.context.enter()?;
        let [m, n, k, lda, ldb] = [m, n, k, a.leading, b.leading]
            .map(|size| c_int::try_from(size).expect("no side of a matrix is that long"));
        let op = |factor: Factor| if factor.transposed { CUBLAS_OP_T } else { CUBLAS_OP_N };
        let format = if factors == Precision::Bf16 { CUDA_R_16BF } else { CUDA_R_32F };
        let (alpha, beta) = (1.0f32, f32::from(add));
        // SAFETY: the caller vouches for the matrices. With f32 sums the two scalars are f32, and they
        // are read from the host before it returns.
        let status = unsafe {
            blas::cublasGemmEx(
                *lock(&self.blas),
                op(a),
                op(b),
                m,
                n,
                k,
                (&raw const alpha).cast(),
                a.address as *const c_void,
                format,
                lda,
                b.address as *const c_void,
                format,
                ldb,
                (&raw const beta).cast(),
                c as *mut c_void,
                CUDA_R_32F,
                m,
                blas::cublasComputeType_t::CUBLAS_COMPUTE_32F,
                blas::cublasGemmAlgo_t::CUBLAS_GEMM_DEFAULT,
            )
        };
        check_blas("cublasGemmEx", status)
    }

    fn unique_id(&self) -> Result<CommunicatorId> {
        nccl::unique_id()
    }

    fn join(&self, id: CommunicatorId, size: usize, rank: usize) -> Result<usize> {
        // NCCL allocates buffers of its own, and cannot take them from the heap.
        self.free_unused_slabs(&mut lock(&self.heap))?;
        let mut communicators = lock(&self.communicators);
        communicators.push(nccl::Communicator::join(id, size, rank)?);
        Ok(communicators.len() - 1)
    }

    unsafe fn communicate(&self, communicator: usize, calls: &[Call]) -> Result<()> {
        self.context.enter()?;
        // SAFETY: the caller vouches for the calls, and the stream is this context's.
        unsafe { lock(&self.communicators)[communicator].run(calls, self.stream) }
    }
}

impl Drop for Nvidia {
    fn drop(&mut self) {
        if self.context.enter().is_err() {
            return;
        }
        // First, because that ends a collective that waits for a rank that has failed.
        lock(&self.communicators).clear();
        let _ = self.free_unused_slabs(&mut lock(&self.heap));
        // SAFETY: the work is done, and nothing uses these again.
        unsafe {
            blas::cublasDestroy_v2(*lock(&self.blas));
            for module in lock(&self.modules).values().filter(|module| !module.is_null()) {
                cu::cuModuleUnload(*module);
            }
            cu::cuStreamDestroy_v2(self.stream);
        }
    }
}
