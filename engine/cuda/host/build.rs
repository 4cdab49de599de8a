//! Compiles the GPU's kernels for the host, as C.

fn main() {
    for file in ["shim.c", "shim_instructions.h", "shim_probes.h"] {
        println!("cargo::rerun-if-changed=src/{file}");
    }
    println!("cargo::rerun-if-changed=../kernels");
    cc::Build::new()
        .file("src/shim.c")
        .include("../kernels")
        .opt_level(2)
        // Both would take a jump between the stacks of two of the kernel's threads for an attack.
        .flag("-U_FORTIFY_SOURCE")
        .flag_if_supported("-fcf-protection=none")
        .flag("-fno-strict-aliasing")
        .compile("kernels");
}
