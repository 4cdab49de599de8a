//! Grouped GEMMs. Each thread takes whole experts, so a layer is one job for the pool however many
//! experts it has, and an expert's weights are read once.

use std::cmp::Reverse;
use std::ops::Range;

use rollgraph_device::{Buffer, ExpertGroups, View};

use super::Table;
use crate::device::{mat, values_mut};
use crate::pool::ThreadPool;
use crate::quantized::NarrowMat;
use crate::{Cpu, Mat, MatMut};

/// An expert with fewer slots takes as long as one with this many: the time to read its weights.
const SLOTS_MIN: usize = 8;

/// One expert's part of a grouped GEMM, with the `output` that only it writes.
struct ExpertTask<T> {
    expert: usize,
    slots: Range<usize>,
    output: T,
}

impl<T> ExpertTask<T> {
    /// The expert's rows of `x`, which has one for each slot.
    fn rows<'a>(&self, x: Mat<'a>) -> Mat<'a> {
        x.part(self.slots.clone(), 0..x.cols)
    }

    /// The expert's matrix among those of `groups`.
    fn matrix<'a>(&self, groups: &ExpertGroups, stacked: View<'a>) -> View<'a> {
        let rows = stacked.rows() / groups.experts;
        stacked.part(self.expert * rows..(self.expert + 1) * rows, 0..stacked.cols())
    }

    fn work(&self) -> usize {
        self.slots.len().max(SLOTS_MIN)
    }
}

fn take<'a>(rest: &mut &'a mut [f32], len: usize) -> &'a mut [f32] {
    rest.split_off_mut(..len).expect("the output has a part for each expert")
}

impl Cpu {
    pub(super) fn experts_forward(
        &self,
        groups: &ExpertGroups,
        x: Mat,
        weights: &[View],
        ys: &mut [Buffer],
    ) {
        let mut rest = Vec::from_iter(ys.iter_mut().map(values_mut));
        let outputs = |slots: usize| {
            let widths = weights.iter().map(|w| w.rows() / groups.experts);
            let parts = rest.iter_mut().zip(widths);
            Vec::from_iter(parts.map(|(y, width)| MatMut::new(take(y, slots * width), width)))
        };
        self.each_expert(groups, outputs, |cpu, task| {
            let own = Vec::from_iter(weights.iter().map(|w| task.matrix(groups, *w)));
            let x = task.rows(x);
            let mut wide = Vec::new();
            let mut narrow = Vec::new();
            for (w, y) in own.into_iter().zip(task.output) {
                match NarrowMat::of(w) {
                    Some(w) => narrow.push((w, y)),
                    None => wide.push((mat(w), y)),
                }
            }
            cpu.linear(x, wide);
            cpu.linear_narrow(x, narrow);
        });
    }

    pub(super) fn experts_input_gradient(
        &self,
        groups: &ExpertGroups,
        dy: Mat,
        w: View,
        mut dx: &mut [f32],
        add: bool,
    ) {
        let outputs = |slots: usize| MatMut::new(take(&mut dx, slots * w.cols()), w.cols());
        self.each_expert(groups, outputs, |cpu, task| {
            let w = task.matrix(groups, w);
            match NarrowMat::of(w) {
                Some(w) => cpu.narrow_input_gradient(task.rows(dy), w, task.output, add),
                None => cpu.linear_input_gradient(task.rows(dy), mat(w), task.output, add),
            }
        });
    }

    pub(super) fn experts_weight_gradient(
        &self,
        groups: &ExpertGroups,
        dy: Mat,
        x: Mat,
        mut dw: &mut [f32],
    ) {
        let outputs = |_| MatMut::new(take(&mut dw, dy.cols * x.cols), x.cols);
        self.each_expert(groups, outputs, |cpu, task| {
            cpu.linear_weight_gradient(task.rows(dy), task.rows(x), task.output);
        });
    }

    /// Calls `run` for each expert that has slots, with the device that is to compute it. `output`
    /// gets every expert's number of slots in turn.
    fn each_expert<T: Send>(
        &self,
        groups: &ExpertGroups,
        mut output: impl FnMut(usize) -> T,
        run: impl Fn(&Self, ExpertTask<T>) + Sync,
    ) {
        let runs = Table::of(groups).runs().enumerate();
        let all =
            runs.map(|(expert, slots)| ExpertTask { expert, output: output(slots.len()), slots });
        let mut tasks = Vec::from_iter(all.filter(|task| !task.slots.is_empty()));
        tasks.sort_by_key(|task| Reverse(task.work()));
        // An expert with much of the work would keep one thread long after the others, so all share it.
        let share = tasks.iter().map(ExpertTask::work).sum::<usize>() / (2 * self.pool.threads());
        let small = tasks.split_off(tasks.partition_point(|task| task.work() > share));
        tasks.into_iter().for_each(|task| run(self, task));
        let one_thread = Self { pool: ThreadPool::new(1), memory: self.memory.clone(), ..*self };
        self.pool.each(small.into_iter(), |task| run(&one_thread, task));
    }
}
