//! NCCL between the stand-ins of one process. Nothing is buffered: joining, a collective and even a
//! send last until the other side takes part, so a schedule that could hang on GPUs times out here.

use std::collections::{BTreeMap, VecDeque};
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Condvar, Mutex, MutexGuard, Weak};
use std::time::Duration;

use rollgraph_cuda::{Address, CommunicatorId, NcclCall};
use rollgraph_error::{Error, Result};

use crate::memory::GuardedMemory;

const PATIENCE: Duration = Duration::from_secs(120);

static WORLDS: Mutex<BTreeMap<CommunicatorId, Weak<World>>> = Mutex::new(BTreeMap::new());

#[derive(Default)]
struct World {
    state: Mutex<WorldState>,
    changed: Condvar,
}

#[derive(Default)]
struct WorldState {
    joined: Vec<usize>,
    /// The sends that have been posted and not yet received, by sender and receiver.
    pending: BTreeMap<(usize, usize), VecDeque<PendingSend>>,
}

/// The description of a call, which both sides must agree on, and its bytes.
type PendingSend = (String, Vec<u8>);

pub(crate) struct Communicator {
    world: Arc<World>,
    pub(crate) size: usize,
    rank: usize,
}

pub(crate) fn unique_id() -> CommunicatorId {
    static NEXT: AtomicU64 = AtomicU64::new(1);
    let mut id = [0; _];
    id[..8].copy_from_slice(&NEXT.fetch_add(1, Ordering::SeqCst).to_le_bytes());
    id
}

impl Communicator {
    pub(crate) fn join(id: CommunicatorId, size: usize, rank: usize) -> Result<Self> {
        let mut worlds = WORLDS.lock().unwrap();
        let world = worlds.get(&id).and_then(Weak::upgrade).unwrap_or_default();
        worlds.insert(id, Arc::downgrade(&world));
        drop(worlds);
        let this = Self { world, size, rank };
        this.change(|state| state.joined.push(rank));
        drop(this.wait("joining", |state| (0..size).all(|rank| state.joined.contains(&rank)))?);
        Ok(this)
    }

    fn change(&self, change: impl FnOnce(&mut WorldState)) {
        change(&mut self.world.state.lock().unwrap());
        self.world.changed.notify_all();
    }

    fn wait(
        &self,
        what: &str,
        done: impl Fn(&WorldState) -> bool,
    ) -> Result<MutexGuard<'_, WorldState>> {
        let World { state, changed } = &*self.world;
        match changed.wait_timeout_while(state.lock().unwrap(), PATIENCE, |s| !done(s)).unwrap() {
            (_, waited) if waited.timed_out() => {
                Err(Error::run(format!("NCCL would hang in {what}")))
            }
            (state, _) => Ok(state),
        }
    }

    fn post(&self, to: usize, what: &str, values: Vec<u8>) {
        let post = (what.to_owned(), values);
        self.change(|state| state.pending.entry((self.rank, to)).or_default().push_back(post));
    }

    fn take(&self, from: usize, what: &str) -> Result<Vec<u8>> {
        let route = (from, self.rank);
        let mut state =
            self.wait(what, |s| s.pending.get(&route).is_some_and(|q| !q.is_empty()))?;
        let (theirs, values) = state.pending.get_mut(&route).and_then(VecDeque::pop_front).unwrap();
        self.world.changed.notify_all();
        match theirs == what {
            true => Ok(values),
            false => Err(Error::run(format!("one rank called {what}, and another {theirs}"))),
        }
    }

    /// Every rank's `values`, if they all make the same call.
    fn all_gather(&self, what: &str, values: &[u8]) -> Result<Vec<Vec<u8>>> {
        (0..self.size).for_each(|to| self.post(to, what, values.to_vec()));
        (0..self.size).map(|from| self.take(from, what)).collect()
    }

    /// The sum of every rank's f32 `values`.
    fn sum(&self, what: &str, values: &[u8]) -> Result<Vec<u8>> {
        let all = self.all_gather(what, values)?;
        let value = |bytes: &Vec<u8>, at: usize| f32::from_ne_bytes(bytes.as_chunks().0[at]);
        let sum = |at| all.iter().map(|bytes| value(bytes, at)).sum::<f32>().to_ne_bytes();
        Ok((0..values.len() / size_of::<f32>()).flat_map(sum).collect())
    }

    /// The latest of the times at which this rank, and those that `calls` get values from, are
    /// `ready` for them.
    pub(crate) fn latest(&self, calls: &[NcclCall], ready: f64) -> Result<f64> {
        let own = ready.to_ne_bytes();
        let mut times = Vec::new();
        let mut is_collective = false;
        for call in calls {
            match *call {
                NcclCall::Send { to, .. } => self.post(to, "a transfer", own.to_vec()),
                NcclCall::Receive { .. } => {}
                _ => is_collective = true,
            }
        }
        for call in calls {
            if let NcclCall::Receive { from, .. } = *call {
                times.push(self.take(from, "a transfer")?);
            }
        }
        if is_collective {
            times.extend(self.all_gather("a collective", &own)?);
        }
        Ok(times.iter().map(|time| f64::from_ne_bytes(time.as_chunks().0[0])).fold(ready, f64::max))
    }

    /// A rank's part may overlap the whole only if it is its own part of it.
    fn check_in_place(&self, whole: Address, part: Address, bytes: usize) -> Result<()> {
        let bytes = bytes as u64;
        let apart = part + bytes <= whole || part >= whole + self.size as u64 * bytes;
        match apart || part == whole + self.rank as u64 * bytes {
            true => Ok(()),
            false => Err(Error::run("the buffers overlap, and are not in place")),
        }
    }

    /// The calls between `ncclGroupStart` and `ncclGroupEnd`.
    pub(crate) fn run(&self, memory: &GuardedMemory, calls: &[NcclCall]) -> Result<()> {
        let read = |at, bytes| {
            let start = memory.at::<u8>(at, bytes)?;
            // SAFETY: the range was checked.
            Ok::<_, Error>(unsafe { std::slice::from_raw_parts(start, bytes) }.to_vec())
        };
        let read_f32 = |at, count| memory.at::<f32>(at, count).and_then(|_| read(at, 4 * count));
        let write = |at, bytes: &[u8]| {
            // SAFETY: as above.
            unsafe { memory.at::<u8>(at, bytes.len())?.copy_from(bytes.as_ptr(), bytes.len()) };
            Ok::<_, Error>(())
        };
        for call in calls {
            if let NcclCall::Send { values, bytes, to } = *call {
                self.post(to, &format!("a transfer of {bytes} bytes"), read(values, bytes)?);
            }
        }
        for call in calls {
            match *call {
                NcclCall::Send { .. } => {}
                NcclCall::Receive { values, bytes, from } => {
                    write(values, &self.take(from, &format!("a transfer of {bytes} bytes"))?)?
                }
                NcclCall::AllReduce { values, count } => {
                    let what = format!("all-reduce of {count}");
                    write(values, &self.sum(&what, &read_f32(values, count)?)?)?
                }
                NcclCall::Reduce { values, count, root } => {
                    let what = format!("reduce of {count} to {root}");
                    let sum = self.sum(&what, &read_f32(values, count)?)?;
                    if root == self.rank {
                        write(values, &sum)?;
                    }
                }
                NcclCall::Broadcast { values, bytes, root } => {
                    let what = format!("broadcast of {bytes} bytes from {root}");
                    write(values, &self.all_gather(&what, &read(values, bytes)?)?[root])?;
                }
                NcclCall::ReduceScatter { whole, part, count } => {
                    let bytes = 4 * count;
                    self.check_in_place(whole, part, bytes)?;
                    let what = format!("reduce-scatter of {count}");
                    let sum = self.sum(&what, &read_f32(whole, count * self.size)?)?;
                    write(part, &sum[self.rank * bytes..][..bytes])?;
                }
                NcclCall::AllGather { whole, part, bytes } => {
                    self.check_in_place(whole, part, bytes)?;
                    let what = format!("all-gather of {bytes} bytes");
                    write(whole, &self.all_gather(&what, &read(part, bytes)?)?.concat())?;
                }
            }
        }
        let taken = |state: &WorldState| {
            state
                .pending
                .iter()
                .all(|((from, _), pending)| *from != self.rank || pending.is_empty())
        };
        self.wait("a send", taken).map(drop)
    }
}
