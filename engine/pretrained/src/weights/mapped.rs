//! A read-only file mapping whose pages can be given back.

use std::fs::File;
use std::io;
use std::ops::Range;
use std::path::Path;

use memmap2::Mmap;

/// A fault maps the pages around it too, up to one page table's worth.
const FAULT_BYTES_MAX: usize = 2 << 20;

#[derive(Debug)]
pub(super) struct Mapped(Mmap);

#[allow(unsafe_code)]
impl Mapped {
    pub(super) fn open(path: &Path) -> io::Result<Self> {
        let file = File::open(path)?;
        // SAFETY: sound while nobody changes the file in place. The hub's cache never does, and
        // `WeightsWriter` replaces a file rather than overwriting it.
        unsafe { Mmap::map(&file) }.map(Self)
    }

    pub(super) fn bytes(&self) -> &[u8] {
        &self.0
    }

    /// Drops these bytes from the process's memory. Reading them again brings them back.
    pub(super) fn release(&self, bytes: Range<usize>) {
        let start = bytes.start.saturating_sub(FAULT_BYTES_MAX);
        let end = (bytes.end + FAULT_BYTES_MAX).min(self.0.len());
        // SAFETY: the range lies in a read-only mapping of a file, so a dropped page returns with
        // the same contents, also for a thread that is reading it now.
        #[cfg(unix)]
        let _ = unsafe {
            self.0.unchecked_advise_range(memmap2::UncheckedAdvice::DontNeed, start, end - start)
        };
    }
}
