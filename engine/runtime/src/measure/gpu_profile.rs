//! Times a job's GPUs and their links, for the cost model. It takes a second or two, so nothing is kept.

use std::thread;
use std::time::Instant;

use rollgraph_comm::{Group, Rendezvous};
use rollgraph_device::{Device, STACK_BYTES};
use rollgraph_error::{Error, Result};
use rollgraph_plan::Hardware;

use crate::measure::peaks::Peaks;
use crate::settings::Settings;

/// Work grows until it takes this long, so that launching it is a small part.
const LONG_ENOUGH_SECONDS: f64 = 0.005;
const FLOATS_MIN: usize = 1 << 12;
const FLOATS_MAX: usize = 1 << 26;
/// An estimate of how a model's GEMMs fare beside the large square one that is timed.
const COMPUTE_EFFICIENCY: f64 = 0.8;

/// What a GPU does in a second, and for collectives the slowest of those that take part.
struct Speeds {
    name: String,
    flops: f64,
    memory_bytes: f64,
    host_link_bytes: f64,
    node_link_bytes: f64,
    network_bytes: f64,
}

/// One node of GPUs like the job's, with their rates. Every process of the job must call it.
pub(crate) fn measure(settings: &Settings) -> Result<(Hardware, Peaks)> {
    let launch = settings.launch.as_ref();
    let rendezvous = Rendezvous::join(launch, "timing GPUs", settings.devices, settings.deadline)?;
    let on_host = settings.devices * launch.map_or(1, |launch| launch.on_host);
    let time_one = |index| {
        let timed = settings.open_device(index).and_then(|device| {
            let group = rendezvous.group(index);
            let speeds = time_gpu(&*device, &group, on_host)?;
            // No GPU closes its communicators while another is still using them.
            group.max(0.0).map(|_| speeds)
        });
        timed.map_err(|error| rendezvous.fail(error))
    };
    let all = thread::scope(|scope| {
        let start = |index| {
            let thread = thread::Builder::new().stack_size(STACK_BYTES);
            let thread = thread.spawn_scoped(scope, move || time_one(index));
            thread.map_err(|error| rendezvous.fail(Error::run(error)))
        };
        let threads = (0..settings.devices).map(start).collect::<Result<Vec<_>>>()?;
        let panicked = |_| Error::run("timing a GPU panicked");
        threads
            .into_iter()
            .map(|thread| thread.join().map_err(panicked)?)
            .collect::<Result<Vec<_>>>()
    })?;
    let speeds = &all[0];
    let giga = |rate: f64| (rate / 1e9).clamp(1e-3, 1e6);
    let cluster = toml::toml! {
        name = (speeds.name.as_str())
        nodes = 1
        gpus_per_node = (on_host as i64)
        memory_gb = 1
        bf16_tflops = (giga(speeds.flops) / 1e3)
        memory_gb_per_s = (giga(speeds.memory_bytes))
        node_link_gb_per_s = (giga(speeds.node_link_bytes))
        network_gb_per_s = (giga(speeds.network_bytes))
        host_link_gb_per_s = (giga(speeds.host_link_bytes))
        compute_efficiency = COMPUTE_EFFICIENCY
        bandwidth_efficiency = 1.0
    };
    let hardware = Hardware::from_toml(&cluster.to_string(), "the GPUs' profile", None)?;
    Ok((hardware, Peaks { flops: speeds.flops, bytes: speeds.memory_bytes }))
}

fn time_gpu(device: &dyn Device, all: &Group, on_host: usize) -> Result<Speeds> {
    let alone = Group::alone();
    let flops = rate(device, &alone, |len| {
        let side = len.isqrt();
        let values = Vec::from_iter((0..len).map(|at| (at % 61) as f32 / 30.0 - 1.0));
        let mut matrix = device.scratch_of(len, device.storage_dtype());
        device.write(&mut matrix, &values);
        let gemm = move || {
            device.linear(matrix.matrix(side), &[matrix.matrix(side)]);
            Ok(())
        };
        (2 * side.pow(3), gemm)
    })?;
    let memory_bytes = rate(device, &alone, |len| {
        let [mut sums, terms] = [(); 2].map(|()| device.zeros(len));
        let add = move || {
            device.add(&mut sums, terms.view());
            Ok(())
        };
        (3 * len * size_of::<f32>(), add)
    })?;
    let host_link_bytes = rate(device, &alone, |len| {
        let values = device.zeros(len);
        (len * size_of::<f32>(), move || device.pin(values.view()).map(drop))
    })?;
    let link_bytes = |group: &Group| match group.size() {
        1 => Ok(f64::INFINITY),
        ranks => rate(device, group, |len| {
            let mut values = device.zeros(len);
            let bytes_on_a_link = 2 * len * size_of::<f32>() * (ranks - 1) / ranks;
            (bytes_on_a_link, move || device.all_reduce(group, &mut values, 0..len))
        }),
    };
    let first = all.rank() / on_host * on_host;
    let node_link_bytes = link_bytes(&all.subgroup(first..all.size().min(first + on_host)))?;
    let network_bytes = if all.size() > on_host { link_bytes(all)? } else { node_link_bytes };
    let name = device.describe();
    Ok(Speeds { name, flops, memory_bytes, host_link_bytes, node_link_bytes, network_bytes })
}

/// The amount of work done in a second, at the first size that takes long enough. `prepare` gets a
/// square number of values, and gives the amount with the work. All the ranks of `group` use the same sizes.
fn rate<Work: FnMut() -> Result<()>>(
    device: &dyn Device,
    group: &Group,
    prepare: impl Fn(usize) -> (usize, Work),
) -> Result<f64> {
    let own_floats = device.own_bytes().unwrap_or(usize::MAX) / size_of::<f32>();
    let floats_max = -group.max(-(FLOATS_MAX.min(own_floats / 8) as f64))?;
    let mut len = FLOATS_MIN;
    loop {
        let (amount, mut work) = prepare(len);
        let mut seconds = f64::INFINITY;
        // The best of three, since the first may load kernels or connect ranks.
        for _ in 0..3 {
            device.synchronize()?;
            let started = Instant::now();
            work()?;
            device.synchronize()?;
            seconds = seconds.min(group.max(started.elapsed().as_secs_f64())?);
        }
        len *= 4;
        if seconds >= LONG_ENOUGH_SECONDS || len as f64 > floats_max {
            return Ok(amount as f64 / seconds);
        }
    }
}
