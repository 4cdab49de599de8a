//! Hidden states and their gradients between the stages of a pipeline.
//!
//! On a GPU a send lasts until its receiver asks. Two neighbours that each send and then receive
//! would wait for ever, so a send is held until the next pass starts, and joins that pass's receive.

use rollgraph_device::Buffer;
use rollgraph_error::Result;

use crate::mesh::Mesh;
use crate::ops::into_f32;

pub(crate) struct Pipe<'a> {
    mesh: &'a Mesh<'a>,
    unsent: Option<(usize, Buffer)>,
}

impl<'a> Pipe<'a> {
    pub(crate) fn new(mesh: &'a Mesh<'a>) -> Self {
        Self { mesh, unsent: None }
    }

    /// Holds `values` for stage `to`, until the next receive or flush.
    pub(crate) fn send(&mut self, to: usize, values: Buffer) {
        let values = into_f32(self.mesh.device, values);
        assert!(self.unsent.replace((to, values)).is_none(), "a pass starts with a flush");
    }

    pub(crate) fn flush(&mut self) -> Result<()> {
        match self.unsent {
            Some((to, _)) => self.exchange(to, None).map(drop),
            None => Ok(()),
        }
    }

    pub(crate) fn receive(&mut self, from: usize, len: usize) -> Result<Buffer> {
        if self.unsent.as_ref().is_some_and(|(to, _)| *to != from) {
            self.flush()?;
        }
        Ok(self.exchange(from, Some(len))?.expect("a receive was posted"))
    }

    fn exchange(&mut self, neighbour: usize, wanted: Option<usize>) -> Result<Option<Buffer>> {
        let device = self.mesh.device;
        let stage = self.mesh.rank.pp;
        let pair = self.mesh.pp.subgroup([stage.min(neighbour), stage.max(neighbour)]);
        let other = 1 - pair.rank();
        let unsent = self.unsent.take();
        let send = unsent.as_ref().map(|(_, values)| (other, values));
        let mut receive = wanted.map(|len| (other, device.scratch(len)));
        device.exchange(&pair, send.as_slice(), receive.as_mut_slice())?;
        Ok(receive.map(|(_, values)| values))
    }
}
