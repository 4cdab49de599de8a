//! Which GPUs a process uses, and opening them.

use std::fmt::{self, Display};
use std::sync::Once;

use rollgraph_comm::Launch;
use rollgraph_device::{Device, Precision};
use rollgraph_error::{Error, Result, info, warn};

use crate::gpu::Gpu;
use crate::source::Kernels;
use crate::{Driver, nvidia, startup_check};

const ORDINAL_MAX: usize = 255;

/// Opens the GPU with this ordinal.
type Open = fn(usize) -> Result<Box<dyn Driver>>;

/// What `--devices cuda…` names. Nothing is opened until it is needed, so any machine can plan for it.
#[derive(Clone, Debug)]
pub struct Gpus {
    /// The GPUs' CUDA ordinals. Empty for a bare `cuda`: one GPU, chosen by the process's local
    /// rank.
    ordinals: Vec<usize>,
    /// The index in `ordinals` of the only GPU that this process opens, if each has a process of
    /// its own.
    own: Option<usize>,
    /// The most of each GPU's memory to use.
    limit_bytes: Option<usize>,
    batch_invariant: bool,
    /// The driver that opens the GPUs in place of NVIDIA's libraries.
    other_driver: Option<Open>,
}

impl Gpus {
    /// Reads `cuda`, `cuda:0`, `cuda:0-7` or `cuda:0,2,4-5`.
    pub fn parse(text: &str) -> Result<Self> {
        let wrong = |why: &str| {
            Error::input(format!("`{text}` {why}"))
                .hint("write `--devices cuda:0`, `cuda:0-7` or `cuda:0,2`; under a launcher, `cuda` gives each rank one GPU")
        };
        let lowered = text.trim().to_lowercase();
        let list = match lowered.split_once(':') {
            None if lowered == "cuda" => None,
            Some(("cuda", list)) => Some(list),
            _ => return Err(wrong("does not name GPUs")),
        };
        let mut ordinals = Vec::new();
        for item in list.iter().flat_map(|list| list.split(',')) {
            let (first, last) = item.split_once('-').unwrap_or((item, item));
            match (first.trim().parse(), last.trim().parse()) {
                (Ok(first), Ok(last @ ..=ORDINAL_MAX)) if first <= last => {
                    if ordinals.iter().any(|known| (first..=last).contains(known)) {
                        return Err(wrong("names a GPU twice"));
                    }
                    ordinals.extend(first..=last);
                }
                _ => return Err(wrong("does not name GPUs")),
            }
        }
        Ok(Self {
            ordinals,
            own: None,
            limit_bytes: None,
            batch_invariant: false,
            other_driver: None,
        })
    }

    /// Opens the GPUs through another driver, such as the tests' stand-in.
    #[must_use]
    pub fn with_driver(self, open: Open) -> Self {
        Self { other_driver: Some(open), ..self }
    }

    /// Takes each GPU to have no more than `limit_bytes` of memory.
    #[must_use]
    pub fn with_memory_limit(self, limit_bytes: Option<usize>) -> Self {
        Self { limit_bytes, ..self }
    }

    /// Has forward passes give a row the same bits whatever shares its batch, which is slower.
    #[must_use]
    pub fn with_batch_invariance(self, batch_invariant: bool) -> Self {
        Self { batch_invariant, ..self }
    }

    /// Makes this process open only the GPU at `index` in the list.
    #[must_use]
    pub fn only(self, index: usize) -> Self {
        Self { own: Some(index), ..self }
    }

    /// The number of GPUs that this process opens.
    pub fn count(&self) -> usize {
        if self.own.is_some() { 1 } else { self.ordinals.len().max(1) }
    }

    /// The memory for tensors on the smallest of the GPUs, if nothing else uses it. Asking takes
    /// none of their memory, and gives every process the same answer.
    pub fn memory_bytes(&self, launch: Option<&Launch>) -> Result<usize> {
        let mut least = usize::MAX;
        for ordinal in self.all_ordinals(launch)? {
            least = least.min(match self.other_driver {
                Some(open) => open(ordinal)?.memory_bytes(),
                None => nvidia::expected_arena_bytes(ordinal, self.limit_bytes)?,
            });
        }
        Ok(least)
    }

    /// Checks that the GPUs exist, and that this machine has the libraries which a job on them
    /// needs.
    pub fn require(&self, launch: Option<&Launch>) -> Result<()> {
        Kernels::chosen()?;
        if self.other_driver.is_some() {
            return Ok(());
        }
        let needs_nccl = self.ordinals.len() > 1 || launch.is_some();
        nvidia::require(&self.all_ordinals(launch)?, needs_nccl)
    }

    /// Opens the GPU at `index` among this process's GPUs. `launch` says which process this is.
    pub fn open(
        &self,
        index: usize,
        precision: Precision,
        launch: Option<&Launch>,
    ) -> Result<Box<dyn Device>> {
        self.require(launch)?;
        let ordinal = self.all_ordinals(launch)?[self.own.unwrap_or(index)];
        if self.count() > 1 && self.other_driver.is_none() {
            static WARNED: Once = Once::new();
            WARNED.call_once(|| {
                warn!("several GPUs in one process can hang in a pipeline or in resharding");
                info!("hint: start a process for each GPU, as `rollgraph run` and launchers do");
            });
        }
        let driver = match self.other_driver {
            Some(open) => open(ordinal)?,
            None => nvidia::open(ordinal, self.limit_bytes)?,
        };
        let kernels = Kernels::chosen()?;
        if launch.is_none_or(|launch| launch.rank_on_host == 0) {
            kernels.announce();
        }
        let name = format!("cuda:{ordinal}");
        let gpu = Gpu::new(driver, name, precision, self.count() > 1, kernels.tile_sizes);
        gpu.stream.switches.set_batch_invariant(self.batch_invariant);
        startup_check::turn_off_named(&gpu.stream.switches)?;
        Ok(Box::new(gpu))
    }

    fn all_ordinals(&self, launch: Option<&Launch>) -> Result<Vec<usize>> {
        Ok(match launch {
            _ if !self.ordinals.is_empty() => self.ordinals.clone(),
            // A launcher may show each rank only its own GPU.
            Some(launch) if nvidia::visible_gpus()? > 1 => vec![launch.rank_on_host],
            _ => vec![0],
        })
    }
}

impl Display for Gpus {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("cuda")?;
        for (index, consecutive) in self.ordinals.chunk_by(|a, b| a + 1 == *b).enumerate() {
            write!(f, "{}{}", if index == 0 { ':' } else { ',' }, consecutive[0])?;
            if let [_, .., last] = consecutive {
                write!(f, "-{last}")?;
            }
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn lists_of_gpus_are_read_and_written_back() {
        for (text, count) in [("cuda", 1), ("cuda:4", 1), ("cuda:0-7", 8), ("cuda:3,0-1,6", 4)] {
            let gpus = Gpus::parse(text).unwrap();
            assert_eq!((gpus.to_string().as_str(), gpus.count()), (text, count));
        }
        assert_eq!(Gpus::parse(" CUDA: 0, 1 ").unwrap().to_string(), "cuda:0-1");
        for text in
            ["cuda:", "cuda:3-1", "cuda:0,", "cuda:-1", "cuda:0-9999999999", "cuda:0-2,1", "gpu:0"]
        {
            let error = Gpus::parse(text).unwrap_err().to_string();
            assert!(error.contains(text) && error.contains("cuda:0-7"), "{error}");
        }
    }
}
