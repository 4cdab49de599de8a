//! A GPU's cuBLAS handle.

use std::ffi::{c_int, c_void};
use std::ptr::null_mut;
use std::sync::{Arc, Mutex, OnceLock};

use cudarc::cublas::sys as blas;
use cudarc::driver::sys as cu;
use rollgraph_device::{DType, Precision};
use rollgraph_error::Result;

use super::apis::{CUBLAS, DRIVER};
use super::context::CudaContext;
use super::ffi::call;
use crate::stream::lock;
use crate::{Address, Gemm, GemmMatrix};

/// The workspace that cuBLAS's manual advises for an H100.
const WORKSPACE_BYTES: usize = 32 << 20;

pub(super) struct Cublas {
    context: Arc<CudaContext>,
    handle: Mutex<blas::cublasHandle_t>,
    workspace: OnceLock<Address>,
}

// SAFETY: a handle works on any thread whose current context is its own.
unsafe impl Send for Cublas {}
// SAFETY: as above, and the lock keeps two threads from using it at once.
unsafe impl Sync for Cublas {}

impl Cublas {
    pub(super) fn new(context: &Arc<CudaContext>) -> Result<Self> {
        context.enter()?;
        let mut handle = null_mut();
        // SAFETY: the context is current, and the call writes the handle.
        unsafe { call!(CUBLAS, blas::cublasCreate_v2(&mut handle)) }?;
        let this = Self {
            context: Arc::clone(context),
            handle: Mutex::new(handle),
            workspace: OnceLock::new(),
        };
        // SAFETY: the stream is of the handle's context.
        unsafe { call!(CUBLAS, blas::cublasSetStream_v2(handle, context.stream.cast())) }?;
        // By default, a GEMM that splits its inner dimension may add the parts in the result's bf16.
        let mode = blas::cublasMath_t::CUBLAS_MATH_DISALLOW_REDUCED_PRECISION_REDUCTION;
        // SAFETY: the handle is live.
        unsafe { call!(CUBLAS, blas::cublasSetMathMode(handle, mode)) }?;
        Ok(this)
    }

    /// Gives cuBLAS a workspace, from the memory outside the arena. Without one, it would add
    /// allocations to the graphs that it is captured in.
    pub(super) fn give_workspace(&self) -> Result<()> {
        self.context.enter()?;
        let mut address = 0;
        // SAFETY: the first call writes the address of that many bytes, which outlast the handle.
        unsafe {
            call!(DRIVER, cu::cuMemAlloc_v2(&mut address, WORKSPACE_BYTES))?;
            let workspace = *self.workspace.get_or_init(|| address) as *mut c_void;
            call!(
                CUBLAS,
                blas::cublasSetWorkspace_v2(*lock(&self.handle), workspace, WORKSPACE_BYTES)
            )
        }
    }

    /// # Safety
    /// As for [`Driver::gemm`](crate::Driver::gemm), with the context current.
    pub(super) unsafe fn gemm(&self, gemm: Gemm) -> Result<()> {
        use blas::cublasOperation_t::{CUBLAS_OP_N, CUBLAS_OP_T};
        use blas::cudaDataType::{CUDA_R_16BF, CUDA_R_32F};
        let Gemm { m, n, k, a, b, precision, c, c_dtype, c_leading, add } = gemm;
        let [m, n, k, lda, ldb, ldc] = [m, n, k, a.leading, b.leading, c_leading]
            .map(|size| c_int::try_from(size).expect("no side of a matrix is that long"));
        let op = |matrix: GemmMatrix| if matrix.transposed { CUBLAS_OP_T } else { CUBLAS_OP_N };
        let format = if precision == Precision::Bf16 { CUDA_R_16BF } else { CUDA_R_32F };
        let c_format = if c_dtype == DType::Bf16 { CUDA_R_16BF } else { CUDA_R_32F };
        let alpha = 1.0_f32;
        let beta = f32::from(add);
        let handle = lock(&self.handle);
        // SAFETY: the caller vouches for the matrices. With f32 sums the two scalars are f32, and they
        // are read from the host before it returns.
        unsafe {
            call!(
                CUBLAS,
                blas::cublasGemmEx(
                    *handle,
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
                    c_format,
                    ldc,
                    blas::cublasComputeType_t::CUBLAS_COMPUTE_32F,
                    blas::cublasGemmAlgo_t::CUBLAS_GEMM_DEFAULT,
                )
            )
        }
    }
}

impl Drop for Cublas {
    fn drop(&mut self) {
        if self.context.enter().is_ok() {
            // SAFETY: nothing uses the handle again.
            let _ = unsafe { call!(CUBLAS, blas::cublasDestroy_v2(*lock(&self.handle))) };
            if let Some(workspace) = self.workspace.get() {
                // SAFETY: the GPU's work is done, and the handle is gone.
                let _ = unsafe { call!(DRIVER, cu::cuMemFree_v2(*workspace)) };
            }
        }
    }
}
