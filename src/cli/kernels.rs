//! The `kernels` command.

use std::path::PathBuf;

use clap::Args;
use rollgraph_cuda::{Module, source, write_kernels};
use rollgraph_error::{Result, say};

use crate::cli::print;

#[derive(Args)]
pub(crate) struct KernelsArgs {
    /// Write the built-in files here, to edit and then name in ROLLGRAPH_KERNELS
    #[arg(long, value_name = "DIR", conflicts_with = "head_dim")]
    out: Option<PathBuf>,
    /// Print the plain attention kernels for this head_dim [default: print all the others]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u16).range(1..=512))]
    head_dim: Option<u16>,
    /// Print the attention kernels as they are compiled for `--precision f32`
    #[arg(long, requires = "head_dim")]
    exact: bool,
    /// Print the fast attention kernels, which are for bf16
    #[arg(long, requires = "head_dim", conflicts_with = "exact")]
    fast: bool,
}

pub(crate) fn kernels(arguments: &KernelsArgs) -> Result<()> {
    if let Some(folder) = &arguments.out {
        write_kernels(folder)?;
        say!("edit them, then run any command with ROLLGRAPH_KERNELS set to that folder");
        return print(&format!("kernels: {}\n", folder.display()));
    }
    let module = match arguments.head_dim {
        Some(head_dim) if arguments.fast => Module::FlashAttention { head_dim: head_dim.into() },
        Some(head_dim) => Module::Attention { head_dim: head_dim.into(), exact: arguments.exact },
        None => Module::General,
    };
    print(&source(module)?.to_string_lossy())
}
