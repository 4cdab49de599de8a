use super::stream::SLICES_BETWEEN_PASSES;
use super::*;
use crate::{StreamingPlan, TaskSchedule};

fn task(devices: Vec<usize>, after: Vec<usize>) -> StepTask {
    StepTask { work: Work::Node(0), devices, after, schedule: Default::default() }
}

fn one_step(tasks: &[StepTask]) -> Scheduler<'_> {
    let mut scheduler = Scheduler::new(1, 5, 0);
    scheduler.admit(tasks);
    scheduler
}

fn next(scheduler: &mut Scheduler) -> Option<usize> {
    scheduler.start_next(&|_, _| 0).map(|item| item.task)
}

#[test]
fn any_order_of_events_finishes_in_order_with_no_device_shared() {
    for seed in 0..500 {
        let mut rng = fastrand::Rng::with_seed(seed);
        let tasks: Vec<StepTask> = (0..rng.usize(1..12))
            .map(|index| {
                let after = (0..index).filter(|_| rng.u8(..4) == 0).collect();
                let size = rng.usize(1..4);
                task(rng.choose_multiple(0..5, size), after)
            })
            .collect();
        let mut scheduler = one_step(&tasks);
        let mut at_work = Vec::<(usize, usize)>::new();
        let mut started = Vec::new();
        while !scheduler.is_done() {
            while let Some(task) = next(&mut scheduler) {
                let StepTask { devices, after, .. } = &tasks[task];
                assert!(after.iter().all(|earlier| started.contains(earlier)), "seed {seed}");
                assert!(
                    at_work.iter().all(|(t, d)| !after.contains(t) && !devices.contains(d)),
                    "seed {seed}"
                );
                at_work.extend(devices.iter().map(|device| (task, *device)));
                started.push(task);
            }
            assert!(!at_work.is_empty(), "deadlock, seed {seed}");
            scheduler.finish(at_work.swap_remove(rng.usize(..at_work.len())).1);
        }
        assert_eq!(started.len(), tasks.len(), "seed {seed}");
    }
}

#[test]
fn disjoint_groups_run_at_once_and_overlapping_ones_take_turns() {
    let tasks = [vec![0, 1], vec![1, 2], vec![3]].map(|devices| task(devices, vec![]));
    let mut scheduler = one_step(&tasks);
    assert_eq!([(); 3].map(|()| next(&mut scheduler)), [Some(0), Some(2), None]);
    scheduler.finish(1);
    assert_eq!(next(&mut scheduler), Some(1));
}

/// The time slices between an update's part and its end, while the next step's prompt is being sampled
/// on the same device. `waited` and `waits` are what the sampler reports before that part, and after it.
fn slices_within_an_update(waited: bool, waits: bool) -> usize {
    let streaming = |from: Vec<usize>| {
        let is_sampler = from.is_empty();
        let stream = StreamingPlan {
            replicas: vec![vec![0]],
            needs: Vec::new(),
            from: from.clone(),
            max_prompts_in_flight: is_sampler.then_some(2),
            batches: !is_sampler,
        };
        let schedule =
            TaskSchedule { runs_ahead: is_sampler, stream: Some(stream), ..Default::default() };
        StepTask { schedule, ..task(vec![0], from) }
    };
    let tasks = [streaming(vec![]), streaming(vec![0])];
    let mut scheduler = Scheduler::new(1, 1, 1);
    (0..2).for_each(|_| scheduler.admit(&tasks[..]));
    let (mut submitted, mut has_trained, mut slices) = (0, false, 0);
    loop {
        let item = scheduler.start_next(&|_, _| 1).expect("there is work until the update ends");
        match (item.task, item.action) {
            (0, Action::Submit) => submitted += 1,
            (0, Action::Advance) if has_trained => {
                slices += 1;
                scheduler.advanced(0, &[], waits);
            }
            // The second step is submitted only while the first waits, or once it is sampled.
            (0, Action::Advance) if waited && submitted == 1 => scheduler.advanced(0, &[], true),
            (0, Action::Advance) => scheduler.advanced(0, &[(1, 0)], false),
            (1, Action::Part) => has_trained = true,
            (1, _) => return slices,
            _ => {}
        }
        scheduler.finish(0);
    }
}

#[test]
fn episodes_get_a_bounded_turn_between_passes_and_plain_decoding_gets_none() {
    assert_eq!(slices_within_an_update(true, true), 1);
    assert_eq!(slices_within_an_update(true, false), SLICES_BETWEEN_PASSES);
    assert_eq!(slices_within_an_update(false, false), 0);
}
