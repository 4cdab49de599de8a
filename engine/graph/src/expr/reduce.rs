//! Functions of many values, each beside its derivative. All of them skip NaN.

const WHITEN_EPSILON: f64 = 1e-8;
/// The mean difference up to which two layouts' log-probabilities of the same weights may lie apart.
const ROUNDING: f64 = 1e-4;

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Reducer {
    Sum,
    Mean,
    Std,
    Min,
    Max,
    Count,
    First,
    Last,
    ExceedsRounding,
}

impl Reducer {
    pub(super) fn apply(self, xs: &[f64]) -> f64 {
        match self {
            Self::Sum => sum(known(xs)),
            Self::Mean => mean(xs),
            Self::Std => variance(xs).sqrt(),
            Self::Min => known(xs).fold(f64::NAN, f64::min),
            Self::Max => known(xs).fold(f64::NAN, f64::max),
            Self::Count => count(xs),
            Self::First => known(xs).next().unwrap_or(f64::NAN),
            Self::Last => known(xs).next_back().unwrap_or(f64::NAN),
            Self::ExceedsRounding => match sum(known(xs).map(f64::abs)) / count(xs) {
                size if size.is_nan() => f64::NAN,
                size => f64::from(size >= ROUNDING),
            },
        }
    }

    /// The derivative with respect to each of `xs`, where the result is `y`.
    pub(super) fn derivatives(self, xs: &[f64], y: f64) -> Vec<f64> {
        let count = count(xs);
        let mean = mean(xs);
        let ties = known(xs).filter(|&x| x == y).count() as f64;
        let first = xs.iter().position(|x| !x.is_nan());
        let last = xs.iter().rposition(|x| !x.is_nan());
        let derivative = |(i, &x): (usize, &f64)| match self {
            _ if x.is_nan() => 0.0,
            Self::Sum => 1.0,
            Self::Mean => 1.0 / count,
            Self::Std if y == 0.0 => 0.0,
            Self::Std => (x - mean) / ((count - 1.0) * y),
            Self::Min | Self::Max => f64::from(x == y) / ties,
            Self::Count | Self::ExceedsRounding => 0.0,
            Self::First => f64::from(Some(i) == first),
            Self::Last => f64::from(Some(i) == last),
        };
        xs.iter().enumerate().map(derivative).collect()
    }
}

pub(super) fn whiten(xs: &[f64]) -> Vec<f64> {
    let mean = mean(xs);
    let scale = whiten_scale(xs);
    xs.iter().map(|x| (x - mean) / scale).collect()
}

/// The gradient of `xs`, given `ys = whiten(xs)` and the gradient `grad_output` of `ys`.
pub(super) fn whiten_gradient(xs: &[f64], ys: &[f64], grad_output: &[f64]) -> Vec<f64> {
    let live = || (0..xs.len()).filter(|&i| !xs[i].is_nan() && grad_output[i] != 0.0);
    if live().next().is_none() {
        return vec![0.0; xs.len()];
    }
    let count = count(xs);
    let scale = whiten_scale(xs);
    let by_mean = sum(live().map(|i| grad_output[i])) / count;
    let by_scale = sum(live().map(|i| grad_output[i] * ys[i])) / (count - 1.0).max(1.0);
    let gradient = |i: usize| (grad_output[i] - by_mean - ys[i] * by_scale) / scale;
    (0..xs.len()).map(|i| if xs[i].is_nan() { 0.0 } else { gradient(i) }).collect()
}

fn whiten_scale(xs: &[f64]) -> f64 {
    (variance(xs) + WHITEN_EPSILON).sqrt()
}

fn known(xs: &[f64]) -> impl DoubleEndedIterator<Item = f64> {
    xs.iter().copied().filter(|x| !x.is_nan())
}

/// The sum of `xs`. Unlike `Iterator::sum`, it is +0 for no values.
pub(super) fn sum(xs: impl Iterator<Item = f64>) -> f64 {
    xs.fold(0.0, |total, x| total + x)
}

fn count(xs: &[f64]) -> f64 {
    known(xs).count() as f64
}

fn mean(xs: &[f64]) -> f64 {
    // Rounding in the sum would leave equal values a little off their mean, and dividing by their
    // tiny spread would then turn that noise into a signal.
    match known(xs).next() {
        Some(first) if known(xs).all(|x| x == first) => first,
        _ => sum(known(xs)) / count(xs),
    }
}

fn variance(xs: &[f64]) -> f64 {
    let mean = mean(xs);
    if known(xs).all(|x| x == mean) {
        return 0.0;
    }
    sum(known(xs).map(|x| (x - mean).powi(2))) / (count(xs) - 1.0)
}
